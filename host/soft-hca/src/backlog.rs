//! Requests that must wait, kept back to back so that keeping one allocates nothing.

use verbring_abi::entry::{HEAD_WORDS, Head};
use verbring_host::hca::Request;

/// Dead words that are not yet worth moving the living ones for.
const SLACK: usize = 1024;

#[derive(Default)]
pub struct Backlog {
    words: Vec<u64>,
    start: usize,
}

/// The words that a request takes in a backlog. Short bodies are padded, as in a ring.
#[inline(always)]
pub fn size(head: Head) -> usize {
    8 + head.extra_words()
}

impl Backlog {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.start == self.words.len()
    }

    #[inline(always)]
    pub fn push(&mut self, request: Request) {
        if self.start >= SLACK && self.start * 2 >= self.words.len() {
            self.words.drain(..std::mem::take(&mut self.start));
        }
        let (first, extra) = request.words().split_at(8);
        self.words.extend_from_slice(first);
        if !extra.is_empty() {
            self.words.extend_from_slice(extra);
        }
    }

    /// The request that begins `offset` words behind the oldest.
    #[inline(always)]
    pub fn at(&self, offset: usize) -> Option<Request<'_>> {
        Request::first_in(&self.words[self.start + offset..])
    }

    /// Removes the oldest request.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Head> {
        let head = Head::from_words(*self.words[self.start..].first_chunk::<HEAD_WORDS>()?);
        self.start += size(head);
        if self.is_empty() {
            self.words.clear();
            self.start = 0;
        }
        Some(head)
    }
}
