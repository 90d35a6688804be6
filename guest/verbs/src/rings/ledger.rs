//! What connects a completion with its request.
//!
//! In place of a `wr_id` the host gets a *cookie*: the queue's tag above the request's sequence
//! number. So a completion says which slots it frees, even when it is an error, and one that
//! outlived its queue matches no tag.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};

use verbring_abi::Errno;

/// A tag is a place in the directory, under a count of that place's uses.
const PLACES: u32 = 1 << 18;

/// The outstanding requests of one queue.
pub(crate) struct Ledger {
    /// How many requests have their slots back.
    retired: AtomicU32,
    /// By sequence number. The length is a power of two.
    wr_ids: Box<[AtomicU64]>,
}

impl Ledger {
    pub fn new(depth: u32) -> Arc<Self> {
        let wr_ids = (0..depth.next_power_of_two()).map(|_| AtomicU64::new(0)).collect();
        Arc::new(Self { retired: AtomicU32::new(0), wr_ids })
    }

    #[inline(always)]
    fn wr_id(&self, sequence: u32) -> &AtomicU64 {
        &self.wr_ids[sequence as usize & (self.wr_ids.len() - 1)]
    }

    /// How many of `posted` requests still hold a slot.
    #[inline(always)]
    pub fn outstanding(&self, posted: u32) -> u32 {
        // Pairs with `Directory::retire`, which must have read a `wr_id` before it is replaced.
        posted.wrapping_sub(self.retired.load(Acquire))
    }

    /// Keeps a request's `wr_id`, and returns its cookie.
    #[inline(always)]
    pub fn enter(&self, tag: u32, sequence: u32, wr_id: u64) -> u64 {
        self.wr_id(sequence).store(wr_id, Relaxed);
        u64::from(tag) << 32 | u64::from(sequence)
    }
}

/// The queues that complete to one completion queue.
#[derive(Default)]
pub(crate) struct Directory {
    places: Vec<(u32, Option<Arc<Ledger>>)>,
    free: Vec<u32>,
}

impl Directory {
    /// Returns the queue's tag.
    pub fn add(&mut self, ledger: Arc<Ledger>) -> Result<u32, Errno> {
        let place = match self.free.pop() {
            Some(place) => place as usize,
            None if self.places.len() == PLACES as usize => return Err(Errno::ENOMEM),
            None => {
                self.places.push((self.places.len() as u32, None));
                self.places.len() - 1
            }
        };
        self.places[place].1 = Some(ledger);
        Ok(self.places[place].0)
    }

    /// Disowns the completions of a queue's first `posted` requests, frees their slots and returns
    /// its new tag.
    pub fn renew(&mut self, tag: u32, posted: u32) -> u32 {
        let (current, ledger) = &mut self.places[(tag % PLACES) as usize];
        ledger.as_ref().inspect(|ledger| ledger.retired.store(posted, Release));
        *current = tag.wrapping_add(PLACES);
        *current
    }

    /// Forgets a queue whose tag has not been used since it was renewed.
    pub fn remove(&mut self, tag: u32) {
        self.places[(tag % PLACES) as usize].1 = None;
        self.free.push(tag % PLACES);
    }

    #[inline(always)]
    pub fn find(&self, cookie: u64) -> Option<&Ledger> {
        let tag = (cookie >> 32) as u32;
        let (current, ledger) = self.places.get((tag % PLACES) as usize)?;
        ledger.as_deref().filter(|_| *current == tag)
    }

    /// Frees the slots up to the request with this cookie, and returns its `wr_id`.
    #[inline(always)]
    pub fn retire(&self, cookie: u64) -> Option<u64> {
        let (ledger, sequence) = (self.find(cookie)?, cookie as u32);
        let wr_id = ledger.wr_id(sequence).load(Relaxed);
        ledger.retired.store(sequence.wrapping_add(1), Release);
        Some(wr_id)
    }
}
