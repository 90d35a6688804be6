//! Requests that the adapter has, as futures.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem::{self, MaybeUninit};
use core::pin::Pin;
use core::sync::atomic::Ordering::Relaxed;
use core::task::{Context, Poll, Waker};

use slab::Slab;
use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_qp_attr, ibv_sge, ibv_wc, qp_attr_mask, qp_state, wc_flags, wc_opcode,
};

use super::{Buffer, Device, Error};
use crate::lock::{Guard, Lock};
use crate::raw::{Cq, Qp};

/// After so many polls without a completion, one asks whether a peer has disconnected. That is an exit.
const POLLS_PER_CHECK: u32 = 1 << 13;

/// A send, receive, read or write that has been posted.
///
/// It resolves to the number of bytes, or a [`Message`], or an error, and to its buffer either way.
/// Dropping it does not cancel it: the buffer is then freed once the adapter is done.
#[must_use = "the buffer and the outcome come back through it"]
pub struct Operation<T = usize>(Stage, fn(Message) -> T);

/// What has taken a receive.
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
    Posted(Arc<Outstanding>, usize),
    Over,
}

struct Request {
    buffer: Buffer,
    len: u32,
    outcome: Option<Result<Message, Error>>,
    waker: Option<Waker>,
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
    requests: Slab<Request>,
    armed: bool,
    empty_polls: u32,
    /// The queue pair has been reset for good.
    ended: bool,
}

/// What must wait until the lock is free, since it may run any code.
#[derive(Default)]
struct Aftermath(Vec<Waker>, Vec<Request>, Option<Waker>);

impl Drop for Aftermath {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Waker::wake);
    }
}

impl State {
    fn finish(&mut self, index: usize, outcome: Result<Message, Error>, after: &mut Aftermath) {
        let request = &mut self.requests[index];
        request.outcome = Some(outcome);
        after.0.extend(request.waker.take());
        if request.abandoned {
            after.1.push(self.requests.remove(index));
        }
    }

    fn complete(&mut self, wc: &ibv_wc, after: &mut Aftermath) {
        let index = wc.wr_id as usize;
        self.empty_polls = 0;
        let len =
            if wc.opcode & wc_opcode::RECV != 0 { wc.byte_len } else { self.requests[index].len };
        let message = Message {
            len: len as usize,
            immediate: (wc.wc_flags & wc_flags::WITH_IMM != 0).then_some(u32::from_be(wc.imm_data)),
            is_write: wc.opcode == wc_opcode::RECV_RDMA_WITH_IMM,
        };
        self.finish(index, Error::check(wc.status).map(|()| message), after);
    }
}

impl Outstanding {
    pub fn new(device: Device, qp: Qp, cq: Cq) -> Arc<Self> {
        let new = Arc::new(Self { qp, cq, device, state: Lock::default() });
        let open = &new.device.0;
        open.pd.link().lock(&open.queues).insert(new.cq.id(), Arc::downgrade(&new));
        new
    }

    fn lock(&self) -> Guard<'_, State> {
        self.device.0.pd.link().lock(&self.state)
    }

    /// Has `post` post `sge` of `buffer`, under the identifier that it is given. `show` makes
    /// the outcome.
    pub fn start<T>(
        self: &Arc<Self>,
        buffer: Buffer,
        sge: Result<ibv_sge, Error>,
        show: fn(Message) -> T,
        post: impl FnOnce(u64, &ibv_sge) -> Result<(), Error>,
    ) -> Operation<T> {
        let mut after = Aftermath::default();
        let mut state = self.lock();
        // The places of abandoned requests would otherwise never come back.
        let cap = self.qp.cap();
        if state.requests.len() >= cap.max_send_wr.min(cap.max_recv_wr) as usize / 2 {
            self.collect(&mut state, &mut after);
        }
        let id = state.requests.vacant_key();
        let sge = if state.ended { Err(Error::Flushed) } else { sge };
        let stage = match sge.and_then(|sge| post(id as u64, &sge).map(|()| sge)) {
            Err(error) => Stage::Refused(error, buffer),
            Ok(ibv_sge { length: len, .. }) => {
                let request = Request { buffer, len, outcome: None, waker: None, abandoned: false };
                Stage::Posted(self.clone(), state.requests.insert(request))
            }
        };
        Operation(stage, show)
    }

    fn collect(&self, state: &mut State, after: &mut Aftermath) {
        let mut room = [MaybeUninit::uninit(); 16];
        while !state.ended {
            match self.cq.poll(&mut room) {
                Ok([]) => return,
                Ok(found) => found.iter().for_each(|wc| state.complete(wc, after)),
                Err(errno) => self.end(state, errno.into(), after),
            }
        }
    }

    /// Takes the buffers back from the adapter, and fails their requests.
    fn end(&self, state: &mut State, error: Error, after: &mut Aftermath) {
        let reset = ibv_qp_attr { qp_state: qp_state::RESET, ..Default::default() };
        // An adapter that cannot do even that has been removed, and touches no memory. Only the want
        // of a mailbox passes.
        while self.qp.modify(&reset, qp_attr_mask::STATE) == Err(Errno::ENOMEM) {}
        state.ended = true;
        let open = state.requests.iter().filter(|(_, request)| request.outcome.is_none());
        for index in Vec::from_iter(open.map(|(index, _)| index)) {
            state.finish(index, Err(error), after);
        }
    }

    /// Lets what has completed keep its outcome, and flushes the rest.
    pub fn close(&self) {
        let mut after = Aftermath::default();
        let mut state = self.lock();
        self.collect(&mut state, &mut after);
        self.end(&mut state, Error::Flushed, &mut after);
    }

    /// After an event: has every waiter look, since only one that does arms the queue again.
    pub fn take_news(&self) {
        let mut after = Aftermath::default();
        let mut state = self.lock();
        state.armed = false;
        after.0.extend(state.requests.iter_mut().filter_map(|(_, request)| request.waker.take()));
    }

    fn poll(&self, index: usize, waker: &Waker) -> Option<Request> {
        let mut after = Aftermath::default();
        let waker = waker.clone();
        let mut state = self.lock();
        if state.requests[index].outcome.is_none() {
            self.collect(&mut state, &mut after);
        }
        let sleeps = self.device.0.has_interrupt.load(Relaxed);
        if state.requests[index].outcome.is_none() && sleeps && !state.armed {
            state.armed = self.cq.notify(false).is_ok();
            self.collect(&mut state, &mut after);
        }
        let armed = state.armed;
        match &mut state.requests[index] {
            Request { outcome: Some(_), .. } => return Some(state.requests.remove(index)),
            // Even dropping a waker may run any code.
            request if armed => after.2 = request.waker.replace(waker),
            _ => after.0.push(waker),
        }
        state.empty_polls = (state.empty_polls + 1) % POLLS_PER_CHECK;
        if state.empty_polls == 0 {
            drop(state);
            // After an error the next check finds the same events.
            let _ = self.device.fetch_cm_events();
        }
        None
    }
}

impl Drop for Outstanding {
    fn drop(&mut self) {
        let open = &self.device.0;
        open.pd.link().lock(&open.queues).remove(&self.cq.id());
    }
}

impl<T> Future for Operation<T> {
    type Output = (Result<T, Error>, Buffer);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match mem::replace(&mut self.0, Stage::Over) {
            Stage::Refused(error, buffer) => Poll::Ready((Err(error), buffer)),
            Stage::Posted(queue, index) => match queue.poll(index, context.waker()) {
                Some(Request { outcome: Some(outcome), buffer, .. }) => {
                    Poll::Ready((outcome.map(self.1), buffer))
                }
                _ => {
                    self.0 = Stage::Posted(queue, index);
                    Poll::Pending
                }
            },
            Stage::Over => panic!("an operation was polled after it had resolved"),
        }
    }
}

impl<T> Drop for Operation<T> {
    fn drop(&mut self) {
        if let Stage::Posted(queue, index) = &self.0 {
            let mut after = Aftermath::default();
            let mut state = queue.lock();
            state.requests[*index].abandoned = true;
            if let Some(outcome) = state.requests[*index].outcome {
                state.finish(*index, outcome, &mut after);
            }
        }
    }
}
