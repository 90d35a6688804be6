//! Batches of work requests on their way to an adapter. They are the host's private copies, which
//! the guest cannot change, and keep the WQE format of the rings.

use verbring_abi::Errno;
use verbring_abi::entry::{HEAD_WORDS, Head, MAX_REQUEST_WORDS, Operands, Plain, TO_SHARED_QUEUE};
use verbring_abi::ring::Consumer;
use verbring_abi::validate::{Rules, encode};
use verbring_abi::verbs::ibv_sge;
use zerocopy::{FromBytes, IntoBytes};

const WORDS: usize = Batch::CAPACITY * MAX_REQUEST_WORDS;

#[repr(align(64))]
struct Words([u64; WORDS]);

/// The requests of one post call, in order.
pub struct Batch {
    words: Box<Words>,
    used: usize,
    len: usize,
    /// How many requests at the start are known to be plain: not inline, with one SGE and no
    /// operands.
    plain: usize,
}

impl Default for Batch {
    fn default() -> Self {
        Self { words: Box::new(Words([0; WORDS])), used: 0, len: 0, plain: 0 }
    }
}

impl Batch {
    /// The most requests in a batch.
    pub const CAPACITY: usize = 32;

    /// The number of requests.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no requests.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether no more requests fit.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.len == Self::CAPACITY
    }

    /// Removes all requests.
    #[inline]
    pub fn clear(&mut self) {
        self.used = 0;
        self.len = 0;
        self.plain = 0;
    }

    /// Appends a request whose `head` came from [`Rules`] for the same `sges`. `read` fetches
    /// inline data. Panics if the batch is full.
    #[inline(always)]
    pub fn push(
        &mut self,
        head: Head,
        operands: impl Into<Operands>,
        sges: &[ibv_sge],
        read: impl FnMut(u64, &mut [u8]) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        if let ([only], true) = (sges, head.is_plain()) {
            self.push_plain(head, *only);
            return Ok(());
        }
        assert!(!self.is_full());
        let end = self.used + 8 + head.extra_words();
        encode(head, operands.into(), sges, &mut self.words.0[self.used..end], read)?;
        self.used = end;
        self.len += 1;
        Ok(())
    }

    /// Appends a request with a [plain](Head::is_plain) head. Panics if the batch is full.
    #[inline(always)]
    pub fn push_plain(&mut self, head: Head, only: ibv_sge) {
        let Self { used, len, plain, .. } = *self;
        assert!(len < Self::CAPACITY);
        let [a, b, c, d] = head.to_words();
        let [e, f] = only.to_words();
        self.words.0[used..][..6].copy_from_slice(&[a, b, c, d, e, f]);
        self.used = used + 8;
        self.len = len + 1;
        self.plain = plain + usize::from(plain == len);
    }

    /// Replaces the batch's requests with as many as fit of those published in `ring`, and returns
    /// the last one's flags. At a request that breaks `rules` it stops with an error, and the batch
    /// keeps the requests before it.
    #[inline]
    pub(crate) fn refill(&mut self, ring: &mut Consumer, rules: &Rules) -> Result<u8, Errno> {
        let slots = &mut self.words.0.as_chunks_mut().0[..Self::CAPACITY];
        let (plain, more) = ring.take_while(slots, |first_word| rules.allows_plain(first_word));
        let flags = plain
            .checked_sub(1)
            .map_or(0, |last| Head::from_words([slots[last][0], 0, 0, 0]).flags);
        self.used = 8 * plain;
        self.len = plain;
        self.plain = plain;
        if more { self.append_any(ring, rules) } else { Ok(flags) }
    }

    #[inline(never)]
    fn append_any(&mut self, ring: &mut Consumer, rules: &Rules) -> Result<u8, Errno> {
        let mut flags = 0;
        while !self.is_full() {
            let Some(first @ [a, b, c, d, ..]) = ring.peek() else { break };
            let head = Head::from_words([a, b, c, d]);
            rules.check(head)?;
            let (slot, extra) = self.words.0[self.used..][..8 + head.extra_words()].split_at_mut(8);
            slot.copy_from_slice(&first);
            ring.advance(extra);
            self.used += 8 + extra.len();
            self.len += 1;
            flags = head.flags;
        }
        Ok(flags)
    }

    /// The leading requests that are known to be [plain](Head::is_plain). In the common case that
    /// is the whole batch.
    #[inline(always)]
    pub fn plain(&self) -> &[Plain] {
        let slots: &[[u64; 8]] = &self.words.0.as_chunks().0[..self.plain];
        zerocopy::transmute_ref!(slots)
    }

    /// The requests, in order.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Request<'_>> {
        let mut rest = &self.words.0[..self.used];
        std::iter::from_fn(move || {
            Request::first_in(rest).inspect(|request| rest = &rest[request.words.len()..])
        })
    }
}

/// One send or receive request.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    head: Head,
    words: &'a [u64],
}

impl<'a> Request<'a> {
    /// The request that `words` begin with, if they hold all of it.
    #[inline(always)]
    pub fn first_in(words: &'a [u64]) -> Option<Self> {
        let head = Head::from_words(*words.first_chunk()?);
        Some(Self { head, words: words.get(..8 + head.extra_words())? })
    }

    /// The whole request, for an adapter that must keep it for later.
    #[inline(always)]
    pub fn words(&self) -> &'a [u64] {
        self.words
    }

    /// The fixed part.
    #[inline(always)]
    pub fn head(&self) -> Head {
        self.head
    }

    /// The data of an inline request.
    #[inline(always)]
    pub fn inline_data(&self) -> &'a [u8] {
        let body = self.words[HEAD_WORDS..].as_bytes();
        body.get(self.head.operands_len()..self.head.body_len.into()).unwrap_or_default()
    }

    /// The scatter/gather list of a request that is not inline.
    #[inline(always)]
    pub fn sges(&self) -> &'a [ibv_sge] {
        let list = self.inline_data();
        let count = list.len() / size_of::<ibv_sge>();
        <[ibv_sge]>::ref_from_prefix_with_elems(list, count).map_or(&[], |(sges, _)| sges)
    }

    /// The request's SGE, if its body is exactly one SGE. That is the most common case.
    #[inline(always)]
    pub fn only_sge(&self) -> Option<ibv_sge> {
        let only = || zerocopy::transmute!([self.words[HEAD_WORDS], self.words[HEAD_WORDS + 1]]);
        self.head.is_plain().then(only)
    }

    /// The operands. Those that the request does not have are meaningless.
    pub fn operands(&self) -> Operands {
        let body = &self.words[HEAD_WORDS..];
        let values = &body[usize::from(self.head.flags & TO_SHARED_QUEUE != 0)..];
        Operands { shared_queue: body[0] as u32, values: [values[0], values[1]] }
    }
}
