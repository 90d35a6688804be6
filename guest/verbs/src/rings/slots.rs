//! Matches each CQE with its work request, and tracks how many slots of each queue are in use.
//!
//! The program's `wr_id` stays in the guest, and the WQE carries a *cookie* instead. The cookie's
//! high half is a *tag* that identifies the queue. Its low half is the work request's sequence
//! number or, on an SRQ, its slot. So every CQE says which slots it frees, even one with an error
//! status, and a CQE for a queue that was reset or destroyed matches no tag.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use verbring_abi::Errno;
use verbring_abi::verbs::ibv_wc;

use super::Completions;

/// The most queues in one `QueueTable`. A tag is the queue's index there, plus a generation number
/// times this constant. The generation changes when the queue is reset or destroyed.
const MAX_QUEUES: u32 = 1 << 18;
/// Set in the tag of an SRQ. An SRQ may complete to several CQs, and has the same tag in each.
const SHARED: u32 = 1 << 31;

/// Tracks a queue's outstanding work requests, for the thread that posts.
pub(crate) trait Slots {
    /// Takes a slot for a work request, or returns `None` if the queue is full. Returns the cookie,
    /// and how many other slots are taken. An SRQ does not count them, and gives its depth.
    fn take(&mut self, wr_id: u64) -> Option<(u64, u32)>;
    fn has_room(&self, count: u32) -> bool;
    /// Whether at least `count` slots are taken.
    fn holds(&self, count: u32) -> bool;
}

/// The state that poster and poller share for a queue that completes in order. Word 0 counts the
/// work requests whose slots have been freed. The other words hold the `wr_id`s, indexed by
/// sequence number. They share one allocation so that either is a single load away.
#[derive(Clone)]
struct WrIdTable(Arc<[AtomicU64]>);

impl WrIdTable {
    fn new(depth: u32) -> Self {
        Self((0..=depth.next_power_of_two()).map(|_| AtomicU64::new(0)).collect())
    }

    #[inline(always)]
    fn retired(&self) -> &AtomicU64 {
        &self.0[0]
    }

    #[inline(always)]
    fn wr_id(&self, sequence: u32) -> &AtomicU64 {
        &self.0[1 + (sequence as usize & (self.0.len() - 2))]
    }
}

/// The `Slots` of a queue that completes in order to one CQ, which is any queue but an SRQ.
pub(crate) struct OrderedSlots {
    posted: u32,
    depth: u32,
    tag: u32,
    wr_ids: WrIdTable,
}

impl OrderedSlots {
    pub fn open(depth: u32, completions: &mut Completions) -> Result<Self, Errno> {
        let wr_ids = WrIdTable::new(depth);
        let QueueTable { entries, free, .. } = &mut completions.queues;
        let index = free.pop().unwrap_or(entries.len() as u32);
        if index == MAX_QUEUES {
            return Err(Errno::ENOMEM);
        }
        entries.resize_with(entries.len().max(index as usize + 1), || (index, None));
        entries[index as usize].1 = Some(wr_ids.clone());
        Ok(Self { posted: 0, depth, tag: entries[index as usize].0, wr_ids })
    }

    #[inline(always)]
    fn outstanding(&self) -> u32 {
        // Pairs with the release under `QueueTable::retire`: the poller has read a slot's `wr_id`
        // before we see the slot as free and overwrite it.
        self.posted.wrapping_sub(self.wr_ids.retired().load(Acquire) as u32)
    }

    /// Frees every slot, and moves to a new tag so that CQEs of the old work requests are dropped.
    pub fn forget_requests(&mut self, completions: &mut Completions) {
        self.tag = self.tag.wrapping_add(MAX_QUEUES) & !SHARED;
        completions.queues.entries[(self.tag % MAX_QUEUES) as usize].0 = self.tag;
        if self.wr_ids.retired().swap(self.posted.into(), Release) != self.posted.into() {
            completions.compact(None);
        }
    }

    pub fn close(mut self, completions: &mut Completions) {
        self.forget_requests(completions);
        completions.queues.entries[(self.tag % MAX_QUEUES) as usize].1 = None;
        completions.queues.free.push(self.tag % MAX_QUEUES);
    }
}

impl Slots for OrderedSlots {
    #[inline(always)]
    fn take(&mut self, wr_id: u64) -> Option<(u64, u32)> {
        let outstanding = self.outstanding();
        let sequence = self.posted;
        (outstanding < self.depth).then(|| {
            self.wr_ids.wr_id(sequence).store(wr_id, Relaxed);
            self.posted = sequence.wrapping_add(1);
            (u64::from(self.tag) << 32 | u64::from(sequence), outstanding)
        })
    }

    fn has_room(&self, count: u32) -> bool {
        self.depth - self.outstanding() >= count
    }

    fn holds(&self, count: u32) -> bool {
        self.outstanding() >= count
    }
}

/// The outstanding receives of an SRQ, which may complete in any order and on any CQ.
pub(crate) struct SrqWrIdTable {
    tag: u32,
    /// For each slot, whether it is taken, and its `wr_id`.
    slots: Box<[(AtomicBool, AtomicU64)]>,
    closed: AtomicBool,
}

impl SrqWrIdTable {
    pub fn new(depth: u32) -> Arc<Self> {
        static CREATED: AtomicU32 = AtomicU32::new(0);
        let tag = CREATED.fetch_add(1, Relaxed) | SHARED;
        let slots = (0..depth).map(|_| Default::default()).collect();
        Arc::new(Self { tag, slots, closed: AtomicBool::new(false) })
    }

    /// Marks the SRQ as destroyed, so that its remaining CQEs are dropped.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
    }
}

pub(crate) struct SrqSlots {
    /// Where to start looking for a free slot. Receives are usually consumed in order, so the slot
    /// after the last one taken is usually free.
    next: usize,
    wr_ids: Arc<SrqWrIdTable>,
}

impl SrqSlots {
    pub fn new(wr_ids: Arc<SrqWrIdTable>) -> Self {
        Self { next: 0, wr_ids }
    }
}

impl Slots for SrqSlots {
    #[inline(always)]
    fn take(&mut self, wr_id: u64) -> Option<(u64, u32)> {
        let SrqWrIdTable { tag, slots, .. } = &*self.wr_ids;
        // Pairs with the release under `QueueTable::retire`: the poller has read a slot's `wr_id`
        // before we see the slot as free and overwrite it.
        let slot = (self.next..slots.len())
            .chain(0..self.next)
            .find(|slot| !slots[*slot].0.load(Acquire))?;
        slots[slot].1.store(wr_id, Relaxed);
        slots[slot].0.store(true, Relaxed);
        self.next = slot + 1;
        Some((u64::from(*tag) << 32 | slot as u64, slots.len() as u32))
    }

    fn has_room(&self, count: u32) -> bool {
        self.wr_ids.slots.iter().filter(|slot| !slot.0.load(Acquire)).count() >= count as usize
    }

    /// Checks only the `count` slots before `next`, so it may return false although enough other
    /// slots are taken.
    fn holds(&self, count: u32) -> bool {
        let (newer, older) = self.wr_ids.slots.split_at(self.next);
        let mut latest = older.iter().chain(newer).rev().take(count as usize);
        self.wr_ids.slots.len() >= count as usize && latest.all(|slot| slot.0.load(Relaxed))
    }
}

/// The table of the queues that complete to one CQ, looked up by tag.
#[derive(Default)]
pub(crate) struct QueueTable {
    entries: Vec<(u32, Option<WrIdTable>)>,
    free: Vec<u32>,
    shared: Vec<Arc<SrqWrIdTable>>,
}

impl QueueTable {
    pub fn add_shared(&mut self, wr_ids: &Arc<SrqWrIdTable>) {
        self.shared.retain(|known| known.tag != wr_ids.tag && !known.closed.load(Relaxed));
        self.shared.push(wr_ids.clone());
    }

    #[inline(always)]
    fn own(&self, tag: u32) -> Option<&WrIdTable> {
        let (current, wr_ids) = self.entries.get((tag % MAX_QUEUES) as usize)?;
        wr_ids.as_ref().filter(|_| *current == tag)
    }

    fn shared(&self, tag: u32) -> Option<&SrqWrIdTable> {
        self.shared
            .iter()
            .map(|wr_ids| &**wr_ids)
            .find(|wr_ids| wr_ids.tag == tag && !wr_ids.closed.load(Relaxed))
    }

    /// Frees the slot of a CQE's work request and, except on an SRQ, those of all earlier ones.
    /// Returns the program's `wr_id`, or `None` if the CQE is to be dropped.
    #[inline(always)]
    pub fn retire(&self, wc: &ibv_wc) -> Option<u64> {
        let tag = (wc.wr_id >> 32) as u32;
        let sequence = wc.wr_id as u32;
        let Some(wr_ids) = self.own(tag) else {
            return self.retire_shared(wc.wr_id).filter(|_| wc.qp_num != 0);
        };
        let wr_id = wr_ids.wr_id(sequence).load(Relaxed);
        wr_ids.retired().store(sequence.wrapping_add(1).into(), Release);
        Some(wr_id)
    }

    #[inline(never)]
    fn retire_shared(&self, cookie: u64) -> Option<u64> {
        let (taken, wr_id) =
            self.shared((cookie >> 32) as u32)?.slots.get(cookie as u32 as usize)?;
        let wr_id = wr_id.load(Relaxed);
        taken.store(false, Release);
        Some(wr_id)
    }

    /// Whether the program should still see a CQE. It should not if the queue was reset or
    /// destroyed, or if this is an SRQ receive of queue pair `gone` or of no queue pair. Such a
    /// receive's slot is freed here.
    pub fn keeps(&self, wc: &ibv_wc, gone: Option<u32>) -> bool {
        let tag = (wc.wr_id >> 32) as u32;
        if tag & SHARED != 0 && (wc.qp_num == 0 || Some(wc.qp_num) == gone) {
            self.retire_shared(wc.wr_id);
            return false;
        }
        self.own(tag).is_some() || self.shared(tag).is_some()
    }
}
