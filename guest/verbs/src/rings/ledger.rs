//! What connects a completion with its request.
//!
//! In place of a `wr_id` the host gets a *cookie*: the queue's tag above the request's sequence
//! number, or for a shared queue above its slot. So a completion says which slots it frees, even
//! when it is an error, and one that outlived its queue matches no tag.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use verbring_abi::Errno;
use verbring_abi::verbs::ibv_wc;

use super::Completions;

/// A tag is a place in the directory, under a count of that place's uses.
const PLACES: u32 = 1 << 18;
/// Marks the tags of shared queues, which are the same in every directory.
const SHARED: u32 = 1 << 31;

/// The poster's side of a queue's outstanding requests.
pub(crate) trait Book {
    /// Takes a slot for a request. Returns its cookie, and how many others are known to be taken.
    fn enter(&mut self, wr_id: u64) -> Option<(u64, u32)>;
    fn has_room(&self, count: u32) -> bool;
    /// Whether at least `count` slots are taken.
    fn holds(&self, count: u32) -> bool;
}

/// The outstanding requests of a queue that completes in order: how many have their slots back,
/// and then the `wr_id`s by sequence number. One allocation, so that reaching either is one load.
#[derive(Clone)]
struct Ledger(Arc<[AtomicU64]>);

impl Ledger {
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

pub(crate) struct OwnBook {
    posted: u32,
    depth: u32,
    tag: u32,
    ledger: Ledger,
}

impl OwnBook {
    pub fn open(depth: u32, completions: &mut Completions) -> Result<Self, Errno> {
        let ledger = Ledger::new(depth);
        let Directory { places, free, .. } = &mut completions.directory;
        let place = free.pop().unwrap_or(places.len() as u32);
        if place == PLACES {
            return Err(Errno::ENOMEM);
        }
        places.resize_with(places.len().max(place as usize + 1), || (place, None));
        places[place as usize].1 = Some(ledger.clone());
        Ok(Self { posted: 0, depth, tag: places[place as usize].0, ledger })
    }

    #[inline(always)]
    fn outstanding(&self) -> u32 {
        // Pairs with `Directory::retire`, which must have read a `wr_id` before it is replaced.
        self.posted.wrapping_sub(self.ledger.retired().load(Acquire) as u32)
    }

    /// Frees every slot, and disowns the completions that are still on their way.
    pub fn forget_requests(&mut self, completions: &mut Completions) {
        self.tag = self.tag.wrapping_add(PLACES) & !SHARED;
        completions.directory.places[(self.tag % PLACES) as usize].0 = self.tag;
        if self.ledger.retired().swap(self.posted.into(), Release) != self.posted.into() {
            completions.compact(None);
        }
    }

    pub fn close(mut self, completions: &mut Completions) {
        self.forget_requests(completions);
        completions.directory.places[(self.tag % PLACES) as usize].1 = None;
        completions.directory.free.push(self.tag % PLACES);
    }
}

impl Book for OwnBook {
    #[inline(always)]
    fn enter(&mut self, wr_id: u64) -> Option<(u64, u32)> {
        let (outstanding, sequence) = (self.outstanding(), self.posted);
        (outstanding < self.depth).then(|| {
            self.ledger.wr_id(sequence).store(wr_id, Relaxed);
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

/// The outstanding receives of a shared queue, which complete in any order and place.
pub(crate) struct SharedLedger {
    tag: u32,
    /// Whether each is taken, and its `wr_id`.
    slots: Box<[(AtomicBool, AtomicU64)]>,
    closed: AtomicBool,
}

impl SharedLedger {
    pub fn new(depth: u32) -> Arc<Self> {
        static CREATED: AtomicU32 = AtomicU32::new(0);
        let (tag, slots) = (
            CREATED.fetch_add(1, Relaxed) | SHARED,
            (0..depth).map(|_| Default::default()).collect(),
        );
        Arc::new(Self { tag, slots, closed: AtomicBool::new(false) })
    }

    /// Disowns the completions that are still on their way.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
    }
}

pub(crate) struct SharedBook {
    /// Receives are mostly used in order, so the slot after the last one taken is mostly free.
    next: usize,
    ledger: Arc<SharedLedger>,
}

impl SharedBook {
    pub fn new(ledger: Arc<SharedLedger>) -> Self {
        Self { next: 0, ledger }
    }
}

impl Book for SharedBook {
    #[inline(always)]
    fn enter(&mut self, wr_id: u64) -> Option<(u64, u32)> {
        let SharedLedger { tag, slots, .. } = &*self.ledger;
        // Pairs with `Directory::retire`, which must have read a `wr_id` before it is replaced.
        let slot = (self.next..slots.len())
            .chain(0..self.next)
            .find(|slot| !slots[*slot].0.load(Acquire))?;
        slots[slot].1.store(wr_id, Relaxed);
        slots[slot].0.store(true, Relaxed);
        self.next = slot + 1;
        Some((u64::from(*tag) << 32 | slot as u64, slots.len() as u32))
    }

    fn has_room(&self, count: u32) -> bool {
        self.ledger.slots.iter().filter(|slot| !slot.0.load(Acquire)).count() >= count as usize
    }

    /// Looks only at the slots that were taken last, so it may say no wrongly.
    fn holds(&self, count: u32) -> bool {
        let (newer, older) = self.ledger.slots.split_at(self.next);
        let mut latest = older.iter().chain(newer).rev().take(count as usize);
        self.ledger.slots.len() >= count as usize && latest.all(|slot| slot.0.load(Relaxed))
    }
}

/// The queues that complete to one completion queue.
#[derive(Default)]
pub(crate) struct Directory {
    places: Vec<(u32, Option<Ledger>)>,
    free: Vec<u32>,
    shared: Vec<Arc<SharedLedger>>,
}

impl Directory {
    pub fn add_shared(&mut self, ledger: &Arc<SharedLedger>) {
        self.shared.retain(|known| known.tag != ledger.tag && !known.closed.load(Relaxed));
        self.shared.push(ledger.clone());
    }

    #[inline(always)]
    fn own(&self, tag: u32) -> Option<&Ledger> {
        let (current, ledger) = self.places.get((tag % PLACES) as usize)?;
        ledger.as_ref().filter(|_| *current == tag)
    }

    fn shared(&self, tag: u32) -> Option<&SharedLedger> {
        self.shared
            .iter()
            .map(|ledger| &**ledger)
            .find(|ledger| ledger.tag == tag && !ledger.closed.load(Relaxed))
    }

    /// Frees the slots up to a completion's request, and returns its `wr_id` unless it is disowned.
    #[inline(always)]
    pub fn retire(&self, wc: &ibv_wc) -> Option<u64> {
        let (tag, sequence) = ((wc.wr_id >> 32) as u32, wc.wr_id as u32);
        let Some(ledger) = self.own(tag) else {
            return self.retire_shared(wc.wr_id).filter(|_| wc.qp_num != 0);
        };
        let wr_id = ledger.wr_id(sequence).load(Relaxed);
        ledger.retired().store(sequence.wrapping_add(1).into(), Release);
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

    /// Whether a completion is still wanted. A shared receive of the queue pair `gone` is not, and
    /// gets its slot back here.
    pub fn keeps(&self, wc: &ibv_wc, gone: Option<u32>) -> bool {
        let tag = (wc.wr_id >> 32) as u32;
        if tag & SHARED != 0 && (wc.qp_num == 0 || Some(wc.qp_num) == gone) {
            self.retire_shared(wc.wr_id);
            return false;
        }
        self.own(tag).is_some() || self.shared(tag).is_some()
    }
}
