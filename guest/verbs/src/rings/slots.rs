//! Matches each CQE with its work request, and tracks how many slots of each queue are in use.
//! [`verbring_abi::wr_ids`] explains the cookies and tags that this relies on.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use verbring_abi::Errno;
use verbring_abi::verbs::ibv_wc;
use verbring_abi::wr_ids::{WrIds, cookie, tag_of};

use super::Completions;
use super::srq_slots::{SRQ_TAG, SrqWrIds};

/// The most queues in one `QueueTable`. A tag is the queue's index there, plus a generation number
/// times this constant. The generation changes when the queue is reset or destroyed.
const MAX_QUEUES: u32 = 1 << 18;

/// Tracks a queue's outstanding work requests, for the thread that posts.
pub(crate) trait Slots {
    /// Takes a slot for a work request, or returns `None` if the queue is full. Returns the cookie,
    /// and how many other slots are taken. An SRQ does not count them, and gives its depth.
    fn take(&mut self, wr_id: u64) -> Option<(u64, u32)>;
    fn has_room(&self, count: u32) -> bool;
    /// Whether at least `count` slots are taken.
    fn holds(&self, count: u32) -> bool;
}

/// The `Slots` of a queue that completes in order to one CQ, which is any queue but an SRQ.
pub(crate) struct OrderedSlots {
    posted: u32,
    depth: u32,
    tag: u32,
    wr_ids: WrIds,
}

impl OrderedSlots {
    pub fn open(depth: u32, completions: &mut Completions) -> Result<Self, Errno> {
        let wr_ids = WrIds::new(depth);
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
        self.posted.wrapping_sub(self.wr_ids.retired())
    }

    /// Frees every slot, and moves to a new tag so that CQEs of the old work requests are dropped.
    pub fn forget_requests(&mut self, completions: &mut Completions) {
        self.tag = self.tag.wrapping_add(MAX_QUEUES) & !SRQ_TAG;
        completions.queues.entries[(self.tag % MAX_QUEUES) as usize].0 = self.tag;
        if self.outstanding() > 0 {
            self.wr_ids.retire(self.posted.wrapping_sub(1));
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
            self.wr_ids.store(sequence, wr_id);
            self.posted = sequence.wrapping_add(1);
            (cookie(self.tag, sequence), outstanding)
        })
    }

    fn has_room(&self, count: u32) -> bool {
        self.depth - self.outstanding() >= count
    }

    fn holds(&self, count: u32) -> bool {
        self.outstanding() >= count
    }
}

/// The table of the queues that complete to one CQ, looked up by tag.
#[derive(Default)]
pub(crate) struct QueueTable {
    /// For each index, the current tag, and the queue if there is one.
    entries: Vec<(u32, Option<WrIds>)>,
    /// The indices that have no queue.
    free: Vec<u32>,
    srqs: Vec<Arc<SrqWrIds>>,
}

impl QueueTable {
    pub fn add_srq(&mut self, srq: &Arc<SrqWrIds>) {
        self.srqs.retain(|known| !Arc::ptr_eq(known, srq) && !known.is_destroyed.load(Relaxed));
        self.srqs.push(srq.clone());
    }

    #[inline(always)]
    fn own(&self, tag: u32) -> Option<&WrIds> {
        let (current, wr_ids) = self.entries.get((tag % MAX_QUEUES) as usize)?;
        wr_ids.as_ref().filter(|_| *current == tag)
    }

    fn srq(&self, tag: u32) -> Option<&Arc<SrqWrIds>> {
        self.srqs.iter().find(|srq| srq.tag == tag && !srq.is_destroyed.load(Relaxed))
    }

    /// Frees the slot of a CQE's work request and, except on an SRQ, those of all earlier ones.
    /// Returns the program's `wr_id`, or `None` if the CQE is to be dropped.
    #[inline(always)]
    pub fn retire(&self, wc: &ibv_wc) -> Option<u64> {
        match self.own(tag_of(wc.wr_id)) {
            Some(wr_ids) => Some(wr_ids.retire(wc.wr_id as u32)),
            None => self.retire_in_srq(wc.wr_id).filter(|_| wc.qp_num != 0),
        }
    }

    #[inline(never)]
    fn retire_in_srq(&self, cookie: u64) -> Option<u64> {
        self.srq(tag_of(cookie))?.retire(cookie)
    }

    /// Whether the program should still see a CQE. It should not if the queue was reset or
    /// destroyed, or if this is an SRQ receive of queue pair `gone` or of no queue pair. Such a
    /// receive's slot is freed here.
    pub fn keeps(&self, wc: &ibv_wc, gone: Option<u32>) -> bool {
        let tag = tag_of(wc.wr_id);
        if tag & SRQ_TAG != 0 && (wc.qp_num == 0 || Some(wc.qp_num) == gone) {
            self.retire_in_srq(wc.wr_id);
            return false;
        }
        self.own(tag).is_some() || self.srq(tag).is_some()
    }
}
