//! Completion queues.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::Waker;

use rustix::time::{ClockId, clock_gettime};
use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::verbs::{event_type, ibv_wc, wc_fields, wc_opcode};
use verbring_host::hca::{Cq, CqSpec, Events};

use crate::Lock;
use crate::adapter::{Adapter, Owned};
use crate::attributes::MAX_CQE;
use crate::numbers::Number;

/// A completion, in less space than the public form.
#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub wr_id: u64,
    pub timestamp: u64,
    /// How many requests of its queue have finished, counting this one.
    pub finished: u32,
    pub qp: u32,
    pub byte_len: u32,
    pub imm_data: u32,
    pub src_qp: u32,
    /// The shared queue that it took its receive from, or zero.
    pub srq: u32,
    pub slid: u16,
    pub sl: u8,
    pub status: u8,
    /// Set on errors too, since it tells which queue gets its slots back.
    pub opcode: u8,
    pub flags: u8,
    pub solicited: bool,
}

/// The adapter's clock, in nanoseconds.
pub fn clock() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

#[repr(align(128))]
pub struct CompletionQueue {
    state: Lock<State>,
    /// Spares an empty poll the lock.
    has_news: AtomicBool,
    capacity: AtomicU32,
    stamps: bool,
    ignore_overrun: bool,
    events: Events,
    adapter: Arc<Adapter>,
    number: Number,
}

#[derive(Default)]
struct State {
    entries: VecDeque<Entry>,
    overrun: bool,
    waker: Option<Waker>,
    /// Where the next event goes, and whether only solicited entries count.
    armed: Option<(Events, bool)>,
    /// How many of the entries came before the last event.
    announced: usize,
}

impl State {
    /// Raises the event that is asked for, if an entry from `first` on calls for it.
    fn announce(&mut self, first: usize) {
        let mut entries = self.entries.range(first..).filter(|entry| entry.qp != 0);
        let due = |(_, only): &mut (Events, bool)| {
            entries.any(|entry| !*only || entry.solicited || entry.status != 0)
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
        if spec.fields & !wc_fields::TIMESTAMP != 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        Ok(Self {
            number: adapter.cq_numbers.lock().take()?,
            state: Lock::new(State::default()),
            has_news: AtomicBool::new(false),
            capacity: spec.entries.into(),
            stamps: spec.fields != 0,
            ignore_overrun: spec.ignore_overrun,
            events: spec.events.clone(),
            adapter: adapter.clone(),
        })
    }

    /// Moves `staged` here. What does not fit overruns the queue, which is final.
    #[inline]
    pub fn append(&self, staged: &mut Vec<Entry>) {
        if staged.is_empty() {
            return;
        }
        let mut state = self.state.lock();
        if self.stamps {
            let now = clock();
            staged.iter_mut().for_each(|entry| entry.timestamp = now);
        }
        let before = state.entries.len();
        if before + staged.len() > self.capacity() as usize || state.overrun {
            self.overrun(&mut state, staged);
        }
        match staged[..] {
            [only] => state.entries.push_back(only),
            ref several => state.entries.extend(several),
        }
        self.has_news.store(true, Relaxed);
        if state.armed.is_some() {
            state.announce(before);
        }
        let waker = state.waker.take();
        drop(state);
        staged.clear();
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Cuts `staged` down to what fits. Orphans take no room from the others.
    #[cold]
    fn overrun(&self, state: &mut State, staged: &mut Vec<Entry>) {
        let held = || state.entries.iter().filter(|entry| entry.qp != 0).count();
        let room =
            if state.overrun { 0 } else { (self.capacity() as usize).saturating_sub(held()) };
        if staged.len() > room
            && !self.ignore_overrun
            && !std::mem::replace(&mut state.overrun, true)
        {
            self.events.raise(event_type::CQ_ERR);
        }
        staged.truncate(room);
    }

    /// Forgets the completions of a queue pair. Those from a shared queue stay, as orphans.
    pub fn purge_qp(&self, qp: u32) {
        self.purge(|entry| {
            let own = entry.qp == qp;
            if own {
                entry.qp = 0;
            }
            own && entry.srq == 0
        });
    }

    pub fn purge(&self, mut doomed: impl FnMut(&mut Entry) -> bool) {
        let State { entries, announced, .. } = &mut *self.state.lock();
        let mut kept = 0;
        entries.retain_mut(|entry| {
            let keep = !doomed(entry);
            kept += usize::from(keep);
            *announced -= usize::from(!keep && kept < *announced);
            keep
        });
    }
}

impl Owned for CompletionQueue {
    fn adapter(&self) -> &Adapter {
        &self.adapter
    }
}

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
        if state.entries.is_empty() && state.overrun {
            return Err(Errno::EIO);
        }
        let mut count = 0;
        for place in out {
            let Some(entry) = state.entries.pop_front() else { break };
            if entry.srq == 0 {
                let receive = u32::from(entry.opcode) & wc_opcode::RECV != 0;
                // As on hardware, a queue's slots come back when their completion is polled.
                self.adapter.node.qp(entry.qp).polled[usize::from(receive)]
                    .store(entry.finished, Relaxed);
            }
            let wc = ibv_wc {
                wr_id: entry.wr_id,
                status: entry.status.into(),
                opcode: entry.opcode.into(),
                byte_len: entry.byte_len,
                imm_data: entry.imm_data,
                qp_num: entry.qp,
                src_qp: entry.src_qp,
                wc_flags: entry.flags.into(),
                slid: entry.slid,
                sl: entry.sl,
                ..ibv_wc::default()
            };
            *place = Completion {
                solicited: entry.solicited.into(),
                flow_tag: 0,
                wc,
                timestamp: entry.timestamp,
            };
            count += 1;
        }
        state.announced = state.announced.saturating_sub(count);
        self.has_news.store(!state.entries.is_empty() || state.overrun, Relaxed);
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

    fn resize(&self, entries: u32) -> Result<(), Errno> {
        let state = self.state.lock();
        let held = state.entries.iter().filter(|entry| entry.qp != 0).count();
        if !(held.max(1) as u32..=MAX_CQE).contains(&entries) {
            return Err(Errno::EINVAL);
        }
        self.capacity.store(entries, Relaxed);
        Ok(())
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.adapter.cq_numbers.lock().give_back(self.number);
    }
}
