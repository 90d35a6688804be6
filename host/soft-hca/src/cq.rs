//! Completion queues, which hold CQEs until the device polls them, and raise completion events.
//!
//! An *orphan* is a CQE whose queue pair was reset or destroyed after it took a receive from an
//! SRQ. It has queue pair number zero, and is kept so that the guest gets the SRQ's slot back.

mod entries;

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::Waker;

use rustix::time::{ClockId, clock_gettime};
use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::verbs::{event_type, wc_fields, wc_opcode};
use verbring_host::hca::{Cq, CqSpec, Events};

use crate::adapter::{Adapter, owned};
use crate::attributes::{MAX_CQE, MAX_QP};
use crate::numbers::Number;
use crate::{Guard, Lock};
use entries::Entries;
pub use entries::Entry;

/// The adapter's clock, in nanoseconds.
pub fn clock() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

#[repr(align(128))]
pub struct CompletionQueue {
    state: Lock<State>,
    /// Whether there are CQEs or an overrun to report. It lets an empty poll skip the lock.
    has_news: AtomicBool,
    capacity: AtomicU32,
    pub stamps: bool,
    ignore_overrun: bool,
    events: Events,
    adapter: Arc<Adapter>,
    number: Number,
}

#[derive(Default)]
struct State {
    entries: Entries,
    overrun: bool,
    waker: Option<Waker>,
    /// While the CQ is armed: the channel for its event, and whether only solicited CQEs raise it.
    armed: Option<(Events, bool)>,
    /// How many of the oldest CQEs the last event covered, so that arming again raises no event for
    /// them. A poll resets it to zero, so the CQEs that it leaves behind count again.
    announced: usize,
    /// How many entries have been polled.
    polled: u32,
    /// The classes of the queue pairs that have used it.
    classes: u64,
    /// The guest may be asleep until the next entry.
    awaited: bool,
}

impl State {
    /// The number of CQEs, not counting orphans.
    fn held(&self) -> usize {
        self.entries.iter_from(0).filter(|entry| entry.qp != 0).count()
    }

    /// If the CQ is armed, raises its event if any CQE from index `first` on qualifies.
    fn announce(&mut self, first: usize) {
        let mut entries = self.entries.iter_from(first).filter(|entry| entry.qp != 0);
        let due = |(_, only): &mut (Events, bool)| {
            entries.any(|entry| !*only || entry.solicited != 0 || entry.status != 0)
        };
        if let Some((channel, _)) = self.armed.take_if(due) {
            self.announced = self.entries.len();
            channel.raise(0);
        }
    }
}

impl CompletionQueue {
    pub fn new(adapter: &Arc<Adapter>, spec: &CqSpec) -> Result<Self, Errno> {
        if !(1..=MAX_CQE).contains(&spec.entries) {
            return Err(Errno::EINVAL);
        }
        let of_frames = wc_fields::CVLAN | wc_fields::FLOW_TAG;
        let offered = wc_fields::TIMESTAMP | if adapter.port.is_ethernet { of_frames } else { 0 };
        if spec.fields & !offered != 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        Ok(Self {
            number: adapter.cq_numbers.lock().take()?,
            state: Lock::default(),
            has_news: AtomicBool::new(false),
            capacity: spec.entries.into(),
            stamps: spec.fields & wc_fields::TIMESTAMP != 0,
            ignore_overrun: spec.ignore_overrun,
            events: spec.events.clone(),
            adapter: adapter.clone(),
        })
    }

    /// How many CQEs the guest's ring will have received in all, once those held here have reached
    /// it.
    pub fn total(&self) -> u32 {
        let state = self.state.lock();
        state.polled.wrapping_add(state.entries.len() as u32)
    }

    /// Notes that queue pairs of `classes` complete here.
    pub fn serve(&self, classes: u64) {
        let mut state = self.state.lock();
        if state.awaited {
            self.adapter.guest.set_awaited(classes & !state.classes, true);
        }
        state.classes |= classes;
    }

    /// Moves `staged` here.
    #[inline(always)]
    pub fn append(&self, staged: &mut Vec<Entry>) {
        if !staged.is_empty() {
            self.add_staged(staged);
        }
    }

    #[inline(never)]
    fn add_staged(&self, staged: &mut Vec<Entry>) {
        self.add(staged.len(), |index| staged[index]);
        staged.clear();
    }

    /// Adds `count` CQEs, each built by `entry` from its index. Those that do not fit are lost.
    /// Unless the CQ ignores overruns, it then stays in the error state for good.
    #[inline(always)]
    pub fn add(&self, mut count: usize, entry: impl Fn(usize) -> Entry) {
        let mut state = self.state.lock();
        if state.entries.len() + count > self.capacity() as usize || state.overrun {
            count = self.overrun(&mut state, count);
        }
        state.entries.extend(count, entry);
        self.has_news.store(true, Relaxed);
        if self.stamps || state.armed.is_some() || state.waker.is_some() {
            self.report(state, count);
        }
    }

    /// The slow part of `add`: timestamps the newest `count` CQEs, raises the completion event and
    /// wakes the waker.
    #[inline(never)]
    fn report(&self, mut state: Guard<State>, count: usize) {
        let first = state.entries.len() - count;
        if self.stamps {
            let now = clock();
            for index in first..first + count {
                state.entries.at(index).timestamp = now;
            }
        }
        state.announce(first);
        let waker = state.waker.take();
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Returns how many of `wanted` new CQEs fit, and reports an overrun if not all do. Orphans do
    /// not count against the capacity.
    #[cold]
    fn overrun(&self, state: &mut State, wanted: usize) -> usize {
        let room =
            if state.overrun { 0 } else { (self.capacity() as usize).saturating_sub(state.held()) };
        if wanted > room && !self.ignore_overrun && !std::mem::replace(&mut state.overrun, true) {
            self.events.raise(event_type::CQ_ERR);
        }
        wanted.min(room)
    }

    /// Removes a queue pair's CQEs. Those for receives from an SRQ stay, as orphans.
    pub fn purge_qp(&self, qp: u32) {
        // Keep at most twice the capacity in orphans, so that a guest that never polls cannot pile
        // them up. One that wants its SRQ slots back polls a CQ's worth between two purges.
        let mut orphans = 0..2 * self.capacity();
        self.purge(|entry| {
            if entry.qp == qp {
                entry.qp = 0;
            }
            entry.qp == 0 && (entry.srq == 0 || orphans.next().is_none())
        });
    }

    pub fn purge(&self, mut doomed: impl FnMut(&mut Entry) -> bool) {
        let State { entries, announced, .. } = &mut *self.state.lock();
        let mut kept = 0;
        entries.retain(|entry| {
            let keep = !doomed(entry);
            kept += usize::from(keep);
            *announced -= usize::from(!keep && kept < *announced);
            keep
        });
    }
}

owned!(CompletionQueue, adapter);

impl Cq for CompletionQueue {
    #[inline]
    fn capacity(&self) -> u32 {
        self.capacity.load(Relaxed)
    }

    #[inline]
    fn poll(&self, out: &mut [Completion]) -> Result<usize, Errno> {
        if !self.has_news.load(Relaxed) {
            return Ok(0);
        }
        let mut state = self.state.lock();
        if state.entries.len() == 0 && state.overrun {
            return Err(Errno::EIO);
        }
        let count = out.len().min(state.entries.len());
        let records = &self.adapter.node.segment.qps;
        let out: &mut [Entry] = zerocopy::transmute_mut!(&mut out[..count]);
        state.entries.move_to(out);
        for entry in &mut *out {
            let finished = take(&mut entry.finished);
            let srq = take(&mut entry.srq);
            if srq == 0 {
                // As on hardware, a queue's slots come back when their completion is polled.
                let polled = &records[(entry.qp % MAX_QP) as usize].polled.0;
                polled[usize::from(entry.opcode & wc_opcode::RECV != 0)].store(finished, Relaxed);
            }
        }
        if self.adapter.port.is_ethernet {
            for entry in out {
                entry.finish_for_ethernet();
            }
        }
        state.announced = 0;
        state.polled = state.polled.wrapping_add(count as u32);
        self.has_news.store(state.entries.len() > 0 || state.overrun, Relaxed);
        Ok(count)
    }

    fn arm(&self, waker: &Waker) {
        self.state.lock().waker = Some(waker.clone());
    }

    fn notify(&self, solicited_only: bool, channel: &Events) -> Result<(), Errno> {
        let state = &mut *self.state.lock();
        let only = solicited_only && state.armed.as_ref().is_none_or(|(_, only)| *only);
        state.armed = Some((channel.clone(), only));
        state.announce(state.announced);
        Ok(())
    }

    fn set_awaited(&self, awaited: bool) {
        let mut state = self.state.lock();
        if awaited != std::mem::replace(&mut state.awaited, awaited) {
            self.adapter.guest.set_awaited(state.classes, awaited);
        }
    }

    fn resize(&self, entries: u32) -> Result<(), Errno> {
        let state = self.state.lock();
        if !(state.held().max(1) as u32..=MAX_CQE).contains(&entries) {
            return Err(Errno::EINVAL);
        }
        self.capacity.store(entries, Relaxed);
        Ok(())
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.set_awaited(false);
        self.adapter.cq_numbers.lock().give_back(self.number);
    }
}
