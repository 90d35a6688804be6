//! Queue pairs.

use alloc::sync::Arc;

use spin::mutex::SpinMutex;
use verbring_abi::Errno;
use verbring_abi::ports::{CreateQp, DestroyQp, ModifyQp, QueryQp, ring_kind};
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{
    ibv_qp, ibv_qp_attr, ibv_qp_cap, ibv_qp_init_attr, ibv_recv_wr, ibv_send_wr, qp_attr_mask,
    qp_state,
};

use super::{Cq, Pd, cq};
use crate::exits;
use crate::handle::Handle;
use crate::link::Link;
use crate::request::{List, Refused, WorkRequest};
use crate::rings::{Completions, Requests};

/// The queue pair to create.
#[non_exhaustive]
pub struct QpInit<'a> {
    /// Where sends complete.
    pub send_cq: &'a Cq,
    /// Where receives complete.
    pub recv_cq: &'a Cq,
    /// An `IBV_QPT_*` type.
    pub kind: u32,
    /// The least capacities.
    pub cap: ibv_qp_cap,
    /// Whether every send is signalled.
    pub signal_all: bool,
}

impl<'a> QpInit<'a> {
    /// A queue pair whose sends are signalled only on request.
    pub fn new(send_cq: &'a Cq, recv_cq: &'a Cq, kind: u32, cap: ibv_qp_cap) -> Self {
        Self { send_cq, recv_cq, kind, cap, signal_all: false }
    }
}

/// A queue pair.
pub struct Qp {
    handle: Handle,
    send: Queue,
    receive: Queue,
    number: u32,
    cap: ibv_qp_cap,
}

/// On cache lines of its own, since another thread may use the other queue.
#[repr(align(64))]
struct Queue {
    /// Empty on the exit transport, and after destruction.
    ring: SpinMutex<Option<Requests>>,
    rules: Rules,
    cq: Arc<cq::Queue>,
}

impl Queue {
    fn new(cq: &Cq, rules: Rules) -> Self {
        Self { ring: SpinMutex::new(None), rules, cq: cq.0.clone() }
    }

    /// Locks the completion ring, if there is one. That comes after locking request rings.
    fn with_completions<T>(
        &self,
        link: &Link,
        job: impl FnOnce(&mut Completions) -> T,
    ) -> Option<T> {
        self.cq.ring.as_ref().map(|ring| job(&mut link.lock(ring)))
    }

    fn attach(&mut self, qp: &Handle, kind: u32, depth: u32) -> Result<(), Errno> {
        let attach =
            |completions: &mut _| Requests::attach((qp, kind), depth, &self.rules, completions);
        *self.ring.get_mut() = self.with_completions(&qp.link, attach).transpose()?;
        Ok(())
    }

    #[inline(always)]
    fn post<W: WorkRequest>(&self, qp: &Handle, list: List<W>) -> Result<(), Refused<W>> {
        // Exits hold the lock too, or another thread's requests could land inside a long list.
        match &mut *qp.link.lock(&self.ring) {
            Some(ring) => ring.post(&qp.link, &self.rules, list),
            None => exits::post(qp, &self.rules, list),
        }
    }
}

impl Pd {
    /// `ibv_create_qp`.
    pub fn create_qp(&self, init: &QpInit) -> Result<Qp, Errno> {
        if ![init.send_cq, init.recv_cq]
            .iter()
            .all(|cq| Arc::ptr_eq(&cq.0.handle.link, &self.0.link))
        {
            return Err(Errno::EINVAL);
        }
        let mut mailbox = self.0.mailbox()?;
        let init_attr = mailbox.put(&ibv_qp_init_attr {
            send_cq: init.send_cq.0.handle.get(),
            recv_cq: init.recv_cq.0.handle.get(),
            cap: init.cap,
            qp_type: init.kind,
            sq_sig_all: init.signal_all.into(),
            ..ibv_qp_init_attr::default()
        });
        let qp = mailbox.create(CreateQp { pd: self.0.get(), init_attr })?;
        let cap = mailbox.get::<ibv_qp_init_attr>(init_attr).cap;
        drop(mailbox);

        let handle = self.0.child(qp, |mailbox, qp| mailbox.call(DestroyQp { qp }));
        let mut qp = Qp {
            number: handle.shown::<ibv_qp>().qp_num,
            handle,
            send: Queue::new(init.send_cq, Rules::for_sends(init.kind, &cap)),
            receive: Queue::new(init.recv_cq, Rules::for_receives(cap.max_recv_sge)),
            cap,
        };
        qp.send.attach(&qp.handle, ring_kind::SEND, cap.max_send_wr)?;
        qp.receive.attach(&qp.handle, ring_kind::RECEIVE, cap.max_recv_wr)?;
        Ok(qp)
    }
}

impl Qp {
    /// The queue pair number.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The capacities that were granted.
    pub fn cap(&self) -> ibv_qp_cap {
        self.cap
    }

    /// `ibv_post_send`.
    ///
    /// # Safety
    ///
    /// The requests from `first` on, their lists and their inline data must be readable. Their
    /// other buffers belong to the adapter until they complete.
    #[inline(always)]
    pub unsafe fn post_send(&self, first: *const ibv_send_wr) -> Result<(), Refused<ibv_send_wr>> {
        // SAFETY: the caller's promise.
        self.send.post(&self.handle, unsafe { List::new(first) })
    }

    /// `ibv_post_recv`.
    ///
    /// # Safety
    ///
    /// As for [`Qp::post_send`].
    #[inline(always)]
    pub unsafe fn post_recv(&self, first: *const ibv_recv_wr) -> Result<(), Refused<ibv_recv_wr>> {
        // SAFETY: the caller's promise.
        self.receive.post(&self.handle, unsafe { List::new(first) })
    }

    /// Runs a verb that may tell the state, with no post under way, and follows that state.
    fn follow_state<T>(
        &self,
        verb: impl FnOnce() -> Result<(T, Option<u32>), Errno>,
    ) -> Result<T, Errno> {
        let link = &self.handle.link;
        let mut rings = [&self.send, &self.receive].map(|queue| (queue, link.lock(&queue.ring)));
        let (result, state) = verb()?;
        for ((queue, ring), lowest) in rings.iter_mut().zip([qp_state::RTS, qp_state::INIT]) {
            let (Some(ring), Some(state)) = (&mut **ring, state) else { continue };
            ring.open = state >= lowest;
            if state == qp_state::RESET {
                queue.with_completions(link, |completions| ring.forget_requests(completions));
            }
        }
        Ok(result)
    }

    /// `ibv_modify_qp`.
    pub fn modify(&self, attr: &ibv_qp_attr, attr_mask: u32) -> Result<(), Errno> {
        let mut mailbox = self.handle.mailbox()?;
        let call = ModifyQp { qp: self.handle.get(), attr: mailbox.put(attr), attr_mask };
        let state = (attr_mask & qp_attr_mask::STATE != 0).then_some(attr.qp_state);
        self.follow_state(|| Errno::check(mailbox.call(call)).map(|()| ((), state)))
    }

    /// `ibv_query_qp`, for all attributes.
    pub fn query(&self) -> Result<ibv_qp_attr, Errno> {
        let mut mailbox = self.handle.mailbox()?;
        let (qp, init_attr) = (self.handle.get(), mailbox.reserve(size_of::<ibv_qp_init_attr>()));
        self.follow_state(|| {
            let attr: ibv_qp_attr =
                mailbox.query(|attr| QueryQp { qp, attr, attr_mask: !0, init_attr })?;
            Ok((attr, Some(attr.qp_state)))
        })
    }

    /// `ibv_destroy_qp`.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.handle.destroy().inspect(|()| self.detach())
    }

    /// Frees the rings, which the host must have let go of.
    fn detach(&self) {
        let link = &self.handle.link;
        for queue in [&self.send, &self.receive] {
            let ring = link.lock(&queue.ring).take();
            ring.and_then(|ring| {
                queue.with_completions(link, |completions| ring.detach(completions))
            });
        }
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        self.handle.release();
        self.detach();
    }
}
