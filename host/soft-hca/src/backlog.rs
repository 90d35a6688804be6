//! A FIFO of work requests that must wait. Their WQEs lie back to back in one vector, so queueing
//! one needs no allocation of its own.

use verbring_abi::entry::{HEAD_WORDS, Head, Plain};
use verbring_host::hca::{Batch, Request};

/// The vector is not compacted until at least this many words at its front have been consumed.
const SLACK: usize = 1024;

#[derive(Default)]
pub struct Backlog {
    words: Vec<u64>,
    start: usize,
    /// Counts the ring slots of the requests that [`Backlog::pop`] has removed.
    pub position: u32,
}

/// The words that a request takes in a backlog. Short bodies are padded, as in a ring.
#[inline(always)]
pub fn size(head: Head) -> usize {
    8 + head.extra_words()
}

impl Backlog {
    pub fn starting_at(position: u32) -> Self {
        Self { position, ..Self::default() }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.start == self.words.len()
    }

    #[inline(always)]
    fn reclaim(&mut self) {
        if self.start >= SLACK && self.start * 2 >= self.words.len() {
            self.words.drain(..std::mem::take(&mut self.start));
        }
    }

    /// Appends the first `count` requests of `batch`.
    #[inline(always)]
    pub fn extend(&mut self, batch: &Batch, count: usize) {
        let Some(plain) = batch.plain().get(..count) else {
            for request in batch.iter().take(count) {
                self.push(request);
            }
            return;
        };
        self.reclaim();
        let slots: &[[u64; 8]] = zerocopy::transmute_ref!(plain);
        match slots {
            [only] => self.words.extend_from_slice(only),
            _ => self.words.extend_from_slice(slots.as_flattened()),
        }
    }

    /// The backlog viewed as an array of `Plain` WQEs. The view is meaningless from the first
    /// work request that is not plain.
    #[inline(always)]
    pub fn slots(&self) -> &[Plain] {
        let slots: &[[u64; 8]] = self.words[self.start..].as_chunks().0;
        zerocopy::transmute_ref!(slots)
    }

    /// Removes the oldest requests, which must be plain.
    #[inline(always)]
    pub fn pop_plain(&mut self, count: usize) {
        self.start += 8 * count;
    }

    #[inline(always)]
    pub fn push(&mut self, request: Request) {
        self.reclaim();
        let (first, extra) = request.words().split_at(8);
        self.words.extend_from_slice(first);
        if !extra.is_empty() {
            self.words.extend_from_slice(extra);
        }
    }

    /// The work request that starts `offset` words after the start of the oldest.
    #[inline(always)]
    pub fn at(&self, offset: usize) -> Option<Request<'_>> {
        Request::first_in(&self.words[self.start + offset..])
    }

    /// Removes the oldest request.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Head> {
        let head = Head::from_words(*self.words[self.start..].first_chunk::<HEAD_WORDS>()?);
        self.start += size(head);
        self.position = self.position.wrapping_add(head.slots());
        if self.is_empty() {
            self.words.clear();
            self.start = 0;
        }
        Some(head)
    }
}
