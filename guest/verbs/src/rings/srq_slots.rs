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
    /// The index of every slot. From `next` on, and around the end, they are in the order in which
    /// they were last taken. An SRQ's receives are consumed in that order too. So the search for a
    /// free slot passes only the receives that a later one has overtaken, however deep the SRQ is.
    order: Box<[u32]>,
    next: usize,
    wr_ids: Arc<SrqWrIds>,
}

impl SrqSlots {
    pub fn new(wr_ids: Arc<SrqWrIds>) -> Self {
        Self { order: (0..wr_ids.slots.len() as u32).collect(), next: 0, wr_ids }
    }

    #[inline(always)]
    fn is_taken(&self, index: u32) -> bool {
        // Pairs with the release in `retire`: the poller has read a slot's `wr_id` before we see the
        // slot as free and overwrite it.
        self.wr_ids.slots[index as usize].is_taken.load(Acquire)
    }

    /// The position in `order` of the free slot that was taken longest ago.
    fn find_free(&self) -> Option<usize> {
        let mut positions = (self.next..self.order.len()).chain(0..self.next);
        positions.find(|position| !self.is_taken(self.order[*position]))
    }

    /// Moves a free slot to `next`, and returns its index. The overtaken receive that was there
    /// takes its place, so that the next search looks at that one again.
    #[cold]
    fn bring_free_forward(&mut self) -> Option<u32> {
        let position = self.find_free()?;
        self.order.swap(self.next, position);
        Some(self.order[self.next])
    }
}

impl Slots for SrqSlots {
    #[inline(always)]
    fn take(&mut self, wr_id: u64) -> Option<(u64, u32)> {
        let mut index = *self.order.get(self.next)?;
        if self.is_taken(index) {
            index = self.bring_free_forward()?;
        }
        let slot = &self.wr_ids.slots[index as usize];
        // The stamps of the WQE and of its CQE order these stores before `retire`.
        slot.wr_id.store(wr_id, Relaxed);
        slot.is_taken.store(true, Relaxed);
        self.next = if self.next + 1 < self.order.len() { self.next + 1 } else { 0 };
        Some((cookie(self.wr_ids.tag, index), self.order.len() as u32))
    }

    fn has_room(&self, count: u32) -> bool {
        self.order.iter().filter(|index| !self.is_taken(**index)).count() >= count as usize
    }

    /// Checks only the `count` slots that were taken last, so it may return false although enough
    /// other slots are taken.
    fn holds(&self, count: u32) -> bool {
        let (newer, older) = self.order.split_at(self.next);
        let mut latest = older.iter().chain(newer).rev().take(count as usize);
        self.order.len() >= count as usize && latest.all(|index| self.is_taken(*index))
    }
}

#[cfg(test)]
mod tests {
    use alloc::collections::VecDeque;

    use super::*;

    #[test]
    fn the_search_stays_short_in_a_full_queue_whose_receives_complete_out_of_order() {
        const DEPTH: usize = 1000;
        let wr_ids = SrqWrIds::new(DEPTH as u32);
        let mut slots = SrqSlots::new(wr_ids.clone());
        let mut posted = VecDeque::new();
        for id in 0..DEPTH as u64 {
            posted.push_back((slots.take(id).unwrap().0, id));
        }
        // Each completion overtakes this many earlier receives.
        let overtaken = [0, 2, 1, 3, 0, 0, 1].into_iter().cycle();
        for (id, overtaken) in (DEPTH as u64..50 * DEPTH as u64).zip(overtaken) {
            assert_eq!(slots.take(id), None);
            let (cookie, posted_id) = posted.remove(overtaken).unwrap();
            assert_eq!(wr_ids.retire(cookie), Some(posted_id));
            let passed = (slots.find_free().unwrap() + DEPTH - slots.next) % DEPTH;
            assert!(passed <= 3, "{passed} slots passed for receive {id}");
            posted.push_back((slots.take(id).unwrap().0, id));
        }
    }
}
