//! Keeps the `wr_id`s of a queue's outstanding work requests, while *cookies* travel in their place.
//!
//! A cookie's high half is a *tag* that identifies the queue. Its low half is the work request's
//! sequence number or, on an SRQ, its slot. So every CQE says which slots of its queue it frees, even
//! one with an error status, and a CQE of a queue that was reset or destroyed matches no tag.
//!
//! The guest library does this towards the host, and the back end for real adapters does it towards
//! the adapter. The tables are private to each, and are not part of the ABI. One thread may post
//! while another polls.

use alloc::sync::Arc;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU64};

/// The cookie of the request with this sequence number or SRQ slot.
#[inline(always)]
pub fn cookie(tag: u32, index: u32) -> u64 {
    u64::from(tag) << 32 | u64::from(index)
}

/// The tag in a cookie.
#[inline(always)]
pub fn tag_of(cookie: u64) -> u32 {
    (cookie >> 32) as u32
}

/// The `wr_id`s of a send or receive queue, whose requests complete in order. Clones share them.
//
// Word 0 is `retired`, and the others are indexed by sequence number. They share one allocation so
// that either is a single load away.
#[derive(Clone)]
pub struct WrIds(Arc<[AtomicU64]>);

impl WrIds {
    /// A table for `depth` outstanding requests.
    pub fn new(depth: u32) -> Self {
        Self((0..=depth.next_power_of_two()).map(|_| AtomicU64::new(0)).collect())
    }

    #[inline(always)]
    fn slot(&self, sequence: u32) -> &AtomicU64 {
        &self.0[1 + (sequence as usize & (self.0.len() - 2))]
    }

    /// The sequence number of the oldest request whose slot has not been freed.
    #[inline(always)]
    pub fn retired(&self) -> u32 {
        // Pairs with the release in `retire`: the poller has read a slot's `wr_id` before the poster
        // sees the slot as free and overwrites it.
        self.0[0].load(Acquire) as u32
    }

    /// Poster: stores a request's `wr_id`. The caller must have checked that its slot is free.
    #[inline(always)]
    pub fn store(&self, sequence: u32, wr_id: u64) {
        self.slot(sequence).store(wr_id, Relaxed);
    }

    /// Poller: frees the slots of a request and of all earlier ones, and returns its `wr_id`.
    #[inline(always)]
    pub fn retire(&self, sequence: u32) -> u64 {
        let wr_id = self.slot(sequence).load(Relaxed);
        self.0[0].store(sequence.wrapping_add(1).into(), Release);
        wr_id
    }
}

#[derive(Default)]
struct SrqSlot {
    is_taken: AtomicBool,
    wr_id: AtomicU64,
}

/// The `wr_id`s of an SRQ, whose receives complete in any order and on any CQ. Clones share them.
#[derive(Clone)]
pub struct SrqWrIds {
    /// The tag of its cookies.
    pub tag: u32,
    slots: Arc<[SrqSlot]>,
    /// Where the poster starts looking for a free slot. Receives are usually consumed in order, so
    /// the slot after the last one taken is usually free.
    next: usize,
}

impl SrqWrIds {
    /// A table for `depth` outstanding receives.
    pub fn new(tag: u32, depth: u32) -> Self {
        Self { tag, slots: (0..depth).map(|_| SrqSlot::default()).collect(), next: 0 }
    }

    /// How many receives may be outstanding.
    #[inline(always)]
    pub fn depth(&self) -> u32 {
        self.slots.len() as u32
    }

    /// Poster: takes a slot for a receive and returns its cookie, or `None` if the SRQ is full. Use
    /// only one of the clones for this.
    #[inline(always)]
    pub fn take(&mut self, wr_id: u64) -> Option<u64> {
        let mut indices = (self.next..self.slots.len()).chain(0..self.next);
        // Pairs with the release in `retire`: the poller has read a slot's `wr_id` before we see the
        // slot as free and overwrite it.
        let index = indices.find(|index| !self.slots[*index].is_taken.load(Acquire))?;
        self.slots[index].wr_id.store(wr_id, Relaxed);
        // Pairs with the acquire in `retire`, which could otherwise read the previous `wr_id`.
        self.slots[index].is_taken.store(true, Release);
        self.next = index + 1;
        Some(cookie(self.tag, index as u32))
    }

    /// Poster: how many slots are free.
    pub fn room(&self) -> u32 {
        self.slots.iter().filter(|slot| !slot.is_taken.load(Acquire)).count() as u32
    }

    /// Poster: whether at least `count` slots are taken. It checks only the `count` slots before the
    /// next one to take, so it may return false although enough other slots are taken.
    pub fn holds(&self, count: u32) -> bool {
        let (newer, older) = self.slots.split_at(self.next);
        let mut latest = older.iter().chain(newer).rev().take(count as usize);
        self.depth() >= count && latest.all(|slot| slot.is_taken.load(Relaxed))
    }

    /// Poller: frees the slot that `cookie` names, and returns its `wr_id` if it was taken.
    pub fn retire(&self, cookie: u64) -> Option<u64> {
        let slot = self.slots.get(cookie as u32 as usize)?;
        let wr_id = slot.is_taken.load(Acquire).then(|| slot.wr_id.load(Relaxed))?;
        slot.is_taken.store(false, Release);
        Some(wr_id)
    }
}
