//! Completion queues.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::verbs::{ibv_wc, wc_opcode};
use verbring_host::hca::Cq;

use crate::Lock;
use crate::adapter::Adapter;
use crate::attributes::MAX_CQE;
use crate::numbers::Number;

/// A completion, in half the space of the public form.
#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub wr_id: u64,
    /// How many requests of its queue have finished, counting this one.
    pub finished: u32,
    pub qp: u32,
    pub byte_len: u32,
    pub imm_data: u32,
    pub slid: u16,
    pub status: u8,
    /// Set on errors too, since it tells which queue gets its slots back.
    pub opcode: u8,
    pub flags: u32,
}

#[repr(align(128))]
pub struct CompletionQueue {
    state: Lock<State>,
    /// Spares an empty poll the lock.
    has_news: AtomicBool,
    capacity: u32,
    adapter: Arc<Adapter>,
    number: Number,
}

#[derive(Default)]
struct State {
    entries: VecDeque<Entry>,
    overrun: bool,
    waker: Option<Waker>,
}

impl CompletionQueue {
    pub fn new(adapter: &Arc<Adapter>, capacity: u32) -> Result<Self, Errno> {
        if !(1..=MAX_CQE).contains(&capacity) {
            return Err(Errno::EINVAL);
        }
        let number = adapter.cq_numbers.lock().take()?;
        let (state, has_news) = (Lock::new(State::default()), AtomicBool::new(false));
        Ok(Self { state, has_news, capacity, adapter: adapter.clone(), number })
    }

    pub fn belongs_to(&self, adapter: &Arc<Adapter>) -> bool {
        Arc::ptr_eq(adapter, &self.adapter)
    }

    /// Moves `staged` here. What does not fit overruns the queue, which is final.
    #[inline]
    pub fn append(&self, staged: &mut Vec<Entry>) {
        if staged.is_empty() {
            return;
        }
        let mut state = self.state.lock();
        let room = if state.overrun { 0 } else { self.capacity as usize - state.entries.len() };
        state.overrun |= staged.len() > room;
        match staged[..staged.len().min(room)] {
            [only] => state.entries.push_back(only),
            ref several => state.entries.extend(several),
        }
        self.has_news.store(true, Relaxed);
        let waker = state.waker.take();
        drop(state);
        staged.clear();
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Forgets the completions of a queue pair.
    pub fn purge(&self, qp: u32) {
        self.state.lock().entries.retain(|entry| entry.qp != qp);
    }
}

impl Cq for CompletionQueue {
    fn capacity(&self) -> u32 {
        self.capacity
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
            let record = self.adapter.node.qp(entry.qp);
            let receive = u32::from(entry.opcode) & wc_opcode::RECV != 0;
            // As on hardware, a queue's slots come back when their completion is polled.
            record.polled[usize::from(receive)].store(entry.finished, Relaxed);
            *place = Completion::from(ibv_wc {
                wr_id: entry.wr_id,
                status: entry.status.into(),
                opcode: entry.opcode.into(),
                byte_len: entry.byte_len,
                imm_data: entry.imm_data,
                qp_num: entry.qp,
                wc_flags: entry.flags,
                slid: entry.slid,
                ..ibv_wc::default()
            });
            count += 1;
        }
        self.has_news.store(!state.entries.is_empty() || state.overrun, Relaxed);
        Ok(count)
    }

    fn arm(&self, waker: &Waker) {
        self.state.lock().waker = Some(waker.clone());
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.adapter.cq_numbers.lock().give_back(self.number);
    }
}
