//! The record of each queue's outstanding work requests.
//!
//! The adapter gets a cookie in place of each `wr_id`, as [`verbring_abi::wr_ids`] explains. From
//! this the back end can tell how full a queue is, when a request's resources can be released,
//! which completions belong to a queue that was reset or destroyed, and which requests to flush when
//! the device is removed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use parking_lot::Mutex;
use slab::Slab;
use verbring_abi::Errno;
use verbring_abi::wr_ids::{WrIds, cookie};

use crate::addresses::Address;
use crate::memory::WindowKey;

fn new_tag() -> u32 {
    static TAGS: AtomicU32 = AtomicU32::new(0);
    TAGS.fetch_add(1, Relaxed)
}

/// An object that must stay alive until its request has completed.
pub enum Kept {
    /// The address handle of a UD send. Some adapters read it only when they transmit.
    Address(Arc<Address>),
    /// The key that a window has if the bind succeeds.
    Binding(Arc<WindowKey>, u32),
}

/// The `wr_id` table of a send or receive queue, whose requests complete in order. One thread may post
/// while another polls, but no two may do the same at once.
pub struct WrIdTable {
    pub tag: u32,
    /// The `qp_num` of its completions.
    pub number: u32,
    pub is_for_receives: bool,
    depth: u32,
    ids: WrIds,
    posted: AtomicU32,
    /// The value of `posted` at the last [`WrIdTable::give_up`].
    given_up: AtomicU32,
    /// Each kept object, with the sequence number of the last request that needs it.
    kept: Mutex<VecDeque<(u32, Kept)>>,
    has_kept: AtomicBool,
}

impl WrIdTable {
    pub fn new(number: u32, depth: u32, is_for_receives: bool) -> Arc<Self> {
        Arc::new(Self {
            tag: new_tag(),
            number,
            is_for_receives,
            depth,
            ids: WrIds::new(depth),
            posted: 0.into(),
            given_up: 0.into(),
            kept: Mutex::default(),
            has_kept: false.into(),
        })
    }

    /// An empty `wr_id` table for the same queue.
    pub fn successor(&self) -> Arc<Self> {
        Self::new(self.number, self.depth, self.is_for_receives)
    }

    #[inline]
    pub fn room(&self) -> u32 {
        self.depth.saturating_sub(self.posted.load(Relaxed).wrapping_sub(self.ids.retired()))
    }

    /// Takes a slot, and returns the request's cookie.
    #[inline]
    pub fn enter(&self, wr_id: u64) -> Result<u64, Errno> {
        if self.room() == 0 {
            return Err(Errno::ENOMEM);
        }
        let sequence = self.posted.load(Relaxed);
        self.ids.store(sequence, wr_id);
        // Release pairs with the acquire load in `retire`, which could otherwise read the slot's
        // previous `wr_id`.
        self.posted.store(sequence.wrapping_add(1), Release);
        Ok(cookie(self.tag, sequence))
    }

    /// Keeps something for the request that was entered last.
    pub fn keep(&self, what: Kept) {
        self.kept.lock().push_back((self.posted.load(Relaxed).wrapping_sub(1), what));
        self.has_kept.store(true, Relaxed);
    }

    /// Takes back the request with this cookie and those after it, which the adapter never had.
    #[cold]
    pub fn withdraw_from(&self, cookie: u64) {
        let first = cookie as u32;
        let count = self.posted.swap(first, Relaxed).wrapping_sub(first);
        self.kept.lock().retain(|(sequence, _)| sequence.wrapping_sub(first) >= count);
    }

    /// Frees the slot of the request with this cookie, and those of all earlier requests. Returns
    /// its `wr_id`, or `None` if the request is not outstanding.
    #[inline]
    pub fn retire(&self, cookie: u64, succeeded: bool) -> Option<u64> {
        let last = cookie as u32;
        let first = self.ids.retired();
        if last.wrapping_sub(first) >= self.posted.load(Acquire).wrapping_sub(first) {
            return None;
        }
        if self.has_kept.load(Relaxed) {
            self.let_go(first, last, succeeded);
        }
        Some(self.ids.retire(last))
    }

    /// Releases what was kept for the requests from `first` to `last`. `succeeded` is the outcome
    /// of `last`. The earlier ones had no completion of their own, so they were unsignalled and
    /// succeeded.
    fn let_go(&self, first: u32, last: u32, succeeded: bool) {
        let mut kept = self.kept.lock();
        let finished = |sequence: u32| sequence.wrapping_sub(first) <= last.wrapping_sub(first);
        while let Some((sequence, what)) = kept.pop_front_if(|(sequence, _)| finished(*sequence)) {
            match what {
                Kept::Binding(window, key) => {
                    window.settle((succeeded || sequence != last).then_some(key));
                }
                Kept::Address(handle) => drop(handle),
            }
        }
    }

    /// The cookies of the outstanding requests, oldest first, so that the caller can flush them.
    /// Those that an earlier call returned are left out.
    pub fn give_up(&self) -> impl Iterator<Item = u64> {
        let end = self.posted.load(Acquire);
        let outstanding = end.wrapping_sub(self.ids.retired());
        let count = outstanding.min(end.wrapping_sub(self.given_up.swap(end, Relaxed)));
        (1..=count).rev().map(move |back| cookie(self.tag, end.wrapping_sub(back)))
    }
}

/// The `wr_id` table of an SRQ, whose receives complete in any order and on any CQ. The guest
/// library searches for a free slot, to avoid a lock. Here a guest could make that search long, so
/// the slab's free list is worth one.
pub struct SrqWrIdTable {
    pub tag: u32,
    depth: usize,
    ids: Mutex<Slab<u64>>,
}

impl SrqWrIdTable {
    pub fn new(depth: u32) -> Arc<Self> {
        Arc::new(Self { tag: new_tag(), depth: depth as usize, ids: Mutex::default() })
    }

    pub fn enter(&self, wr_id: u64) -> Result<u64, Errno> {
        let mut ids = self.ids.lock();
        let slot = (ids.len() < self.depth).then(|| ids.insert(wr_id)).ok_or(Errno::ENOMEM)?;
        Ok(cookie(self.tag, slot as u32))
    }

    /// Frees a slot, and returns its `wr_id` if it was taken.
    pub fn retire(&self, cookie: u64) -> Option<u64> {
        self.ids.lock().try_remove(cookie as u32 as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_come_back_in_order_across_the_wrap_of_the_sequence() {
        let wr_ids = WrIdTable::new(1, 3, false);
        wr_ids.posted.store(u32::MAX - 1, Relaxed);
        wr_ids.ids.retire(u32::MAX - 2);
        wr_ids.given_up.store(u32::MAX - 1, Relaxed);
        let cookies = [7, 8, 9].map(|wr_id| wr_ids.enter(wr_id).unwrap());
        assert_eq!(wr_ids.enter(10), Err(Errno::ENOMEM));
        assert_eq!(Vec::from_iter(wr_ids.give_up()), cookies);
        assert_eq!(wr_ids.give_up().count(), 0);
        assert_eq!((wr_ids.retire(cookies[1], true), wr_ids.room()), (Some(8), 2));
        assert_eq!(wr_ids.retire(cookies[0], true), None);
        wr_ids.withdraw_from(cookies[2]);
        assert_eq!((wr_ids.retire(cookies[2], true), wr_ids.room()), (None, 3));
    }
}
