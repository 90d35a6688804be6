//! Keeps the `wr_id`s of a queue's outstanding work requests, while *cookies* travel in their place.
//!
//! A cookie's high half is a *tag* that identifies the queue. Its low half is the work request's
//! sequence number or, on an SRQ, its slot. So every CQE says which slots of its queue it frees, even
//! one with an error status, and a CQE of a queue that was reset or destroyed matches no tag.
//!
//! The guest library does this towards the host, and the back end for real adapters does it towards
//! the adapter. Each has its own `WrIds`, so they are not part of the ABI. One thread may post
//! while another polls.

use alloc::sync::Arc;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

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
    #[allow(unsafe_code)]
    fn slot(&self, sequence: u32) -> &AtomicU64 {
        // SAFETY: `new` makes at least two words, so the masked index is at most their number
        // minus two.
        unsafe { self.0.get_unchecked(1 + (sequence as usize & (self.0.len() - 2))) }
    }

    /// The sequence number of the oldest request whose slot has not been freed.
    #[inline(always)]
    pub fn retired(&self) -> u32 {
        // Pairs with the release in `retire`: the poller has read a slot's `wr_id` before the poster
        // sees the slot as free and overwrites it.
        self.0[0].load(Acquire) as u32
    }

    /// Poster: stores a request's `wr_id`. The caller must have checked that its slot is free. The
    /// store is relaxed, so the caller must then publish the request with a release.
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
