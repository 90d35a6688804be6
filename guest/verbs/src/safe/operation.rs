//! Posted work requests, as futures.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem::{self, MaybeUninit};
use core::pin::Pin;
use core::sync::atomic::Ordering::Relaxed;
use core::task::{Context, Poll};

use event_listener::{Event, EventListener};
use slab::Slab;
use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_qp_attr, ibv_sge, ibv_wc, qp_attr_mask, qp_state, wc_flags, wc_opcode,
};

use super::waiting::listen;
use super::{Buffer, Device, Error};
use crate::lock::{Guard, Lock};
use crate::raw::{Cq, Qp};

/// After this many polls without a completion, ask the host whether a peer has disconnected. That
/// costs a VM exit.
const POLLS_PER_CHECK: u32 = 1 << 13;

/// A send, receive, read or write that has been posted.
///
/// It resolves to a pair. The first part is the number of bytes or a [`Message`], or an error. The
/// second is the buffer, which always comes back.
/// Dropping it does not cancel it: the buffer is then freed once the adapter is done.
#[must_use = "the buffer and the outcome come back through it"]
pub struct Operation<T = usize>(Stage, fn(Message) -> T);

/// The send or RDMA write that has consumed a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// How many bytes were sent or written.
    pub len: usize,
    /// The peer's immediate data, if it gave any.
    pub immediate: Option<u32>,
    /// It was a write with immediate data. Its bytes are in exposed memory, and not in the buffer.
    pub is_write: bool,
}

enum Stage {
    Refused(Error, Buffer),
    /// The queue pair, and the request's `wr_id`.
    Posted(Arc<Outstanding>, usize),
    Over,
}

struct Request {
    buffer: Buffer,
    len: u32,
    outcome: Option<Result<Message, Error>>,
    /// Present while its task sleeps.
    listener: Option<EventListener>,
    /// Its future has been dropped.
    abandoned: bool,
}

/// A queue pair and its requests, which keep their buffers here until they complete.
pub(super) struct Outstanding {
    pub qp: Qp,
    cq: Cq,
    pub device: Device,
    state: Lock<State>,
}

#[derive(Default)]
struct State {
    /// By `wr_id`.
    requests: Slab<Request>,
    /// The CQ will raise an interrupt for its next completion. Tasks sleep only while this is set.
    armed: bool,
    /// Wakes the sleeping tasks.
    changed: Event,
    empty_polls: u32,
    /// The queue pair has been reset for good.
    ended: bool,
}

/// Abandoned requests that have finished. Dropping a buffer runs the program's code, which may use
/// the queue pair. So declare this before the lock's guard, and it is dropped after the guard.
type Discarded = Vec<Request>;

impl State {
    fn finish(&mut self, index: usize, outcome: Result<Message, Error>, discarded: &mut Discarded) {
        let request = &mut self.requests[index];
        request.outcome = Some(outcome);
        if let Some(_listener) = request.listener.take() {
            self.changed.notify(usize::MAX);
        }
        if request.abandoned {
            discarded.push(self.requests.remove(index));
        }
    }

    fn complete(&mut self, wc: &ibv_wc, discarded: &mut Discarded) {
        let index = wc.wr_id as usize;
        self.empty_polls = 0;
        let len =
            if wc.opcode & wc_opcode::RECV != 0 { wc.byte_len } else { self.requests[index].len };
        let message = Message {
            len: len as usize,
            immediate: (wc.wc_flags & wc_flags::WITH_IMM != 0).then_some(u32::from_be(wc.imm_data)),
            is_write: wc.opcode == wc_opcode::RECV_RDMA_WITH_IMM,
        };
        self.finish(index, Error::check(wc.status).map(|()| message), discarded);
    }
}

impl Outstanding {
    pub fn new(device: Device, qp: Qp, cq: Cq) -> Arc<Self> {
        let new = Arc::new(Self { qp, cq, device, state: Lock::default() });
        let open = &new.device.0;
        open.pd.host().lock(&open.queues).insert(new.cq.id(), Arc::downgrade(&new));
        new
    }

    fn lock(&self) -> Guard<'_, State> {
        self.device.0.pd.host().lock(&self.state)
    }

    /// Calls `post` with a new `wr_id` and with `sge`, which lies in `buffer`. When the request has
    /// completed, `show` converts its completion to what the operation resolves to.
    pub fn start<T>(
        self: &Arc<Self>,
        buffer: Buffer,
        sge: Result<ibv_sge, Error>,
        show: fn(Message) -> T,
        post: impl FnOnce(u64, &ibv_sge) -> Result<(), Error>,
    ) -> Operation<T> {
        let mut discarded = Discarded::new();
        let mut state = self.lock();
        // Nobody polls for abandoned requests, so their queue slots are freed only here.
        let cap = self.qp.cap();
        if state.requests.len() >= cap.max_send_wr.min(cap.max_recv_wr) as usize / 2 {
            self.collect(&mut state, &mut discarded);
        }
        let id = state.requests.vacant_key();
        let sge = if state.ended { Err(Error::Flushed) } else { sge };
        let stage = match sge.and_then(|sge| post(id as u64, &sge).map(|()| sge)) {
            Err(error) => Stage::Refused(error, buffer),
            Ok(ibv_sge { length: len, .. }) => {
                let request =
                    Request { buffer, len, outcome: None, listener: None, abandoned: false };
                Stage::Posted(self.clone(), state.requests.insert(request))
            }
        };
        Operation(stage, show)
    }

    /// Polls the CQ until it is empty, and gives each request its outcome.
    fn collect(&self, state: &mut State, discarded: &mut Discarded) {
        let mut room = [MaybeUninit::uninit(); 16];
        while !state.ended {
            match self.cq.poll(&mut room) {
                Ok([]) => return,
                Ok(found) => found.iter().for_each(|wc| state.complete(wc, discarded)),
                Err(errno) => self.end(state, errno.into(), discarded),
            }
        }
    }

    /// Takes the buffers back from the adapter, and fails their requests.
    fn end(&self, state: &mut State, error: Error, discarded: &mut Discarded) {
        let reset = ibv_qp_attr { qp_state: qp_state::RESET, ..Default::default() };
        // Retry only if no mailbox was free. Any other error means that the adapter has been
        // removed, and so touches no memory.
        while self.qp.modify(&reset, qp_attr_mask::STATE) == Err(Errno::ENOMEM) {}
        state.ended = true;
        let open = state.requests.iter().filter(|(_, request)| request.outcome.is_none());
        for index in Vec::from_iter(open.map(|(index, _)| index)) {
            state.finish(index, Err(error), discarded);
        }
    }

    /// Flushes the requests that have not completed. The others keep their outcomes.
    pub fn close(&self) {
        let mut discarded = Discarded::new();
        let mut state = self.lock();
        self.collect(&mut state, &mut discarded);
        self.end(&mut state, Error::Flushed, &mut discarded);
    }

    /// Call this after a completion event, which has disarmed the CQ. It wakes every task, since
    /// only a poll arms the CQ again.
    pub fn wake_all(&self) {
        let mut state = self.lock();
        state.armed = false;
        state.changed.notify(usize::MAX);
    }

    /// Returns the request if it has finished. Otherwise the task will be woken: at once, or
    /// through its listener if it may sleep.
    fn poll(&self, index: usize, context: &mut Context) -> Option<Request> {
        let mut discarded = Discarded::new();
        let mut state = self.lock();
        if state.requests[index].outcome.is_none() {
            self.collect(&mut state, &mut discarded);
        }
        let sleeps = self.device.0.has_interrupt.load(Relaxed);
        if state.requests[index].outcome.is_none() && sleeps && !state.armed {
            state.armed = self.cq.notify(false).is_ok();
            self.collect(&mut state, &mut discarded);
        }
        if state.requests[index].outcome.is_some() {
            return Some(state.requests.remove(index));
        }
        let State { requests, armed, changed, empty_polls, .. } = &mut *state;
        if *armed {
            listen(changed, &mut requests[index].listener, context);
        }
        *empty_polls = (*empty_polls + 1) % POLLS_PER_CHECK;
        let is_awake = !*armed;
        let is_check_due = *empty_polls == 0;
        drop(state);
        if is_awake {
            context.waker().wake_by_ref();
        }
        if is_check_due {
            // If this fails, the events stay with the host for the next check.
            let _ = self.device.fetch_cm_events();
        }
        None
    }
}

impl Drop for Outstanding {
    fn drop(&mut self) {
        let open = &self.device.0;
        open.pd.host().lock(&open.queues).remove(&self.cq.id());
    }
}

impl<T> Future for Operation<T> {
    type Output = (Result<T, Error>, Buffer);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match mem::replace(&mut self.0, Stage::Over) {
            Stage::Refused(error, buffer) => Poll::Ready((Err(error), buffer)),
            Stage::Posted(queue, index) => {
                let finished = queue.poll(index, context);
                if let Some(Request { outcome: Some(outcome), buffer, .. }) = finished {
                    return Poll::Ready((outcome.map(self.1), buffer));
                }
                self.0 = Stage::Posted(queue, index);
                Poll::Pending
            }
            Stage::Over => panic!("an operation was polled after it had resolved"),
        }
    }
}

impl<T> Drop for Operation<T> {
    fn drop(&mut self) {
        if let Stage::Posted(queue, index) = &self.0 {
            let mut discarded = Discarded::new();
            let mut state = queue.lock();
            state.requests[*index].listener = None;
            state.requests[*index].abandoned = true;
            if let Some(outcome) = state.requests[*index].outcome {
                state.finish(*index, outcome, &mut discarded);
            }
        }
    }
}
