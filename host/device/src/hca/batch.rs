//! Requests on their way to an adapter: the host's private copies, still in the rings' format.

use verbring_abi::Errno;
use verbring_abi::entry::{HEAD_WORDS, Head, MAX_REQUEST_WORDS, Operands, TO_SHARED_QUEUE};
use verbring_abi::ring::Consumer;
use verbring_abi::validate::{Rules, encode};
use verbring_abi::verbs::{ibv_sge, send_flags};
use zerocopy::{FromBytes, IntoBytes};

const WORDS: usize = Batch::CAPACITY * MAX_REQUEST_WORDS;

#[repr(align(64))]
struct Words([u64; WORDS]);

/// The requests of one post call, in order.
pub struct Batch {
    words: Box<Words>,
    used: usize,
    len: usize,
}

impl Default for Batch {
    fn default() -> Self {
        Self { words: Box::new(Words([0; WORDS])), used: 0, len: 0 }
    }
}

impl Batch {
    pub(crate) const CAPACITY: usize = 32;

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

    /// Whether no more requests fit. At least 32 always do.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.len == Self::CAPACITY
    }

    /// Removes all requests.
    #[inline]
    pub fn clear(&mut self) {
        (self.used, self.len) = (0, 0);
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
        assert!(!self.is_full());
        let end = self.used + 8 + head.extra_words();
        encode(head, operands.into(), sges, &mut self.words.0[self.used..end], read)?;
        (self.used, self.len) = (end, self.len + 1);
        Ok(())
    }

    /// Replaces the requests with those published in `ring`, as far as they fit, and returns the
    /// last one's flags. Stops with an error before a request that breaks `rules`.
    #[inline]
    pub(crate) fn refill(&mut self, ring: &mut Consumer, rules: &Rules) -> Result<u8, Errno> {
        let (mut used, mut len, mut outcome) = (0, 0, Ok(0));
        while len < Self::CAPACITY {
            let Some(first @ [a, b, c, d, ..]) = ring.peek() else { break };
            let head = Head::from_words([a, b, c, d]);
            outcome = rules.check(head).map(|()| head.flags);
            if outcome.is_err() {
                break;
            }
            let (slot, extra) = self.words.0[used..][..8 + head.extra_words()].split_at_mut(8);
            slot.copy_from_slice(&first);
            ring.advance(extra);
            (used, len) = (used + 8 + extra.len(), len + 1);
        }
        (self.used, self.len) = (used, len);
        outcome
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

    /// The element of a request whose body is exactly one, which is the commonest shape.
    #[inline(always)]
    pub fn only_sge(&self) -> Option<ibv_sge> {
        let Head { flags, body_len, .. } = self.head;
        let odd = send_flags::INLINE as u8 | TO_SHARED_QUEUE;
        let plain = usize::from(body_len) == size_of::<ibv_sge>()
            && flags & odd == 0
            && !self.head.has_values();
        plain.then(|| zerocopy::transmute!([self.words[HEAD_WORDS], self.words[HEAD_WORDS + 1]]))
    }

    /// The operands. Those that the request does not have are meaningless.
    pub fn operands(&self) -> Operands {
        let body = &self.words[HEAD_WORDS..];
        let values = &body[usize::from(self.head.flags & TO_SHARED_QUEUE != 0)..];
        Operands { shared_queue: body[0] as u32, values: [values[0], values[1]] }
    }
}
