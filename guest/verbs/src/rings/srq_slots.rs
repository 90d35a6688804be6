//! The outstanding receives of an SRQ, which complete in any order and on any CQ. Several threads
//! may poll those CQs while one posts, and none needs a locked instruction.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use verbring_abi::wr_ids::cookie;

use super::Slots;

/// Set in the tag of an SRQ. An SRQ may complete to several CQs, and has the same tag in each.
pub(super) const SRQ_TAG: u32 = 1 << 31;

#[derive(Default)]
struct Slot {
    is_taken: AtomicBool,
    wr_id: AtomicU64,
}

/// What the poster and the pollers share.
pub(crate) struct SrqWrIds {
    pub tag: u32,
    slots: Box<[Slot]>,
    /// Once this is set, the SRQ's remaining CQEs are dropped.
    pub is_destroyed: AtomicBool,
}

impl SrqWrIds {
    pub fn new(depth: u32) -> Arc<Self> {
        static CREATED: AtomicU32 = AtomicU32::new(0);
        let tag = CREATED.fetch_add(1, Relaxed) | SRQ_TAG;
        let slots = (0..depth).map(|_| Slot::default()).collect();
        Arc::new(Self { tag, slots, is_destroyed: AtomicBool::new(false) })
    }

    /// Frees the slot that `cookie` names, and returns its `wr_id`.
    pub fn retire(&self, cookie: u64) -> Option<u64> {
        let slot = self.slots.get(cookie as u32 as usize)?;
        let wr_id = slot.wr_id.load(Relaxed);
        slot.is_taken.store(false, Release);
        Some(wr_id)
    }
}

/// The poster's side.
pub(crate) struct SrqSlots {
    /// Where to start looking for a free slot. Receives are usually consumed in order, so the slot
    /// after the last one taken is usually free.
    pub next: usize,
    pub wr_ids: Arc<SrqWrIds>,
}

impl Slots for SrqSlots {
    #[inline(always)]
    fn take(&mut self, wr_id: u64) -> Option<(u64, u32)> {
        let SrqWrIds { tag, slots, .. } = &*self.wr_ids;
        let mut indices = (self.next..slots.len()).chain(0..self.next);
        // Pairs with the release in `retire`: the poller has read a slot's `wr_id` before we see the
        // slot as free and overwrite it.
        let index = indices.find(|index| !slots[*index].is_taken.load(Acquire))?;
        // The stamps of the WQE and of its CQE order these stores before `retire`.
        slots[index].wr_id.store(wr_id, Relaxed);
        slots[index].is_taken.store(true, Relaxed);
        self.next = index + 1;
        Some((cookie(*tag, index as u32), slots.len() as u32))
    }

    fn has_room(&self, count: u32) -> bool {
        let free = self.wr_ids.slots.iter().filter(|slot| !slot.is_taken.load(Acquire));
        free.count() >= count as usize
    }

    /// Checks only the `count` slots before `next`, so it may return false although enough other
    /// slots are taken.
    fn holds(&self, count: u32) -> bool {
        let (newer, older) = self.wr_ids.slots.split_at(self.next);
        let mut latest = older.iter().chain(newer).rev().take(count as usize);
        self.wr_ids.slots.len() >= count as usize && latest.all(|slot| slot.is_taken.load(Relaxed))
    }
}
