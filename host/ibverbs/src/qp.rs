//! Queue pairs on a real adapter: state changes, posting and destruction.

mod creation;
mod inline;
mod sends;
mod status;

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_gid, ibv_qp, ibv_qp_attr, ibv_qp_cap, qp_attr_mask, qp_state};
use verbring_host::hca::{Batch, Flow, FlowRule, Qp, Refused};

use crate::addresses::Address;
use crate::context::Owned;
use crate::cq::{CompletionQueue, Member};
use crate::ethernet;
use crate::events::Listed;
use crate::library::{Object, done};
use crate::posting::post_receives;
use crate::wr_ids::WrIdTable;
use creation::Parts;
use inline::InlineCopies;
pub use status::Status;

/// A send or receive queue that belongs to one queue pair or work queue, unlike an SRQ. It has the
/// `wr_id` table of outstanding requests, which stays locked throughout a post, and the queue's CQ.
pub struct OwnQueue {
    pub wr_ids: Mutex<Arc<WrIdTable>>,
    pub cq: Arc<CompletionQueue>,
    status: Option<Arc<Status>>,
}

impl OwnQueue {
    pub fn new(
        cq: Arc<CompletionQueue>,
        wr_ids: Arc<WrIdTable>,
        status: Option<Arc<Status>>,
    ) -> Self {
        cq.admit(Member::Own(wr_ids.clone(), status.clone()));
        Self { wr_ids: Mutex::new(wr_ids), cq, status }
    }

    /// Replaces the table after a reset. The new one has another tag, so completions from before
    /// the reset are dropped. `wr_ids` is the queue's own, which the caller has locked.
    pub fn forget_requests(&self, wr_ids: &mut Arc<WrIdTable>) {
        self.cq.dismiss(wr_ids.tag);
        *wr_ids = wr_ids.successor();
        self.cq.admit(Member::Own(wr_ids.clone(), self.status.clone()));
        self.cq.purge(None);
    }

    /// Removes the queue from its CQ, which drops its completions from then on. Call this before
    /// destroying the adapter's queue, and before purging the CQ.
    pub fn close(&self) {
        self.cq.dismiss(self.wr_ids.lock().tag);
    }
}

pub struct QueuePair {
    listed: Option<Listed>,
    qp: Owned<ibv_qp>,
    /// Holds a raw pointer to `qp`. So `drop` takes it away from the CQs and the listener before it
    /// destroys `qp`.
    status: Arc<Status>,
    kind: u32,
    number: u32,
    cap: ibv_qp_cap,
    sends: Option<OwnQueue>,
    receives: Option<OwnQueue>,
    groups: Mutex<Vec<(ibv_gid, u16)>>,
    /// A placeholder address handle, for UD sends that are posted in the error state with no valid
    /// handle and will only be flushed.
    nowhere: OnceLock<Result<Arc<Address>, Errno>>,
    /// A placeholder payload, for empty raw packets that will only be flushed.
    blank: OnceLock<Result<InlineCopies, Errno>>,
    inline_copies: Option<InlineCopies>,
    parts: Parts,
}

impl QueuePair {
    fn own_queues(&self) -> impl Iterator<Item = &OwnQueue> {
        self.sends.iter().chain(&self.receives)
    }

    /// The CQ of its receives, if it takes them from an SRQ.
    fn shared_completions(&self) -> Option<&CompletionQueue> {
        self.parts.srq.as_ref().and(self.parts.recv_cq.as_deref())
    }

    /// Collects the completions of the receives that it has taken from its SRQ. Call this before a
    /// reset or destruction, in which a provider may discard them. Their SRQ slots would then never
    /// be freed.
    fn return_shared_receives(&self) {
        if let Some(cq) = self.shared_completions() {
            self.status.stop_receiving();
            cq.purge(Some(self.number));
        }
    }

    fn look_for_flushes(&self) {
        if self.status.may_have_failed() {
            self.own_queues().for_each(|queue| queue.cq.look_again());
        }
    }

    fn check_open(&self, from_state: u32) -> Result<(), Refused> {
        let errno = match self.status.state() {
            _ if self.qp.context.listener.is_gone() => Errno::EIO,
            // Not every provider checks the state, and Soft-RoCE's keeps a send that it has
            // refused.
            state if state < from_state => Errno::EINVAL,
            _ => return Ok(()),
        };
        Err(Refused { index: 0, errno })
    }
}

/// Stands in for the provider's post function when the back end will flush the requests itself.
extern "C" fn post_nothing<Q, W>(_: Object<Q>, _: *mut W, _: &mut *mut W) -> c_int {
    0
}

const NO_QUEUE: Refused = Refused { index: 0, errno: Errno::EINVAL };

impl Qp for QueuePair {
    fn number(&self) -> u32 {
        self.number
    }

    fn cap(&self) -> ibv_qp_cap {
        self.cap
    }

    fn modify(&self, attr: &ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        let mut tables = Vec::from_iter(self.own_queues().map(|queue| queue.wr_ids.lock()));
        let resets = mask & qp_attr_mask::STATE != 0 && attr.qp_state == qp_state::RESET;
        if resets {
            if mask & !(qp_attr_mask::STATE | qp_attr_mask::CUR_STATE) != 0 {
                return Err(Errno::EINVAL);
            }
            self.return_shared_receives();
        }
        self.status.modify(attr, mask)?;
        self.look_for_flushes();
        if resets {
            for (queue, wr_ids) in self.own_queues().zip(&mut tables) {
                queue.forget_requests(wr_ids);
            }
            if let Some(cq) = self.shared_completions() {
                cq.purge(Some(self.number));
            }
        }
        Ok(())
    }

    fn query(&self) -> Result<ibv_qp_attr, Errno> {
        self.status.query()
    }

    fn post_send(&self, batch: &Batch) -> Result<(), Refused> {
        let queue = self.sends.as_ref().ok_or(NO_QUEUE)?;
        let wr_ids = queue.wr_ids.lock();
        self.check_open(qp_state::RTS)?;
        self.status.learn_of_failure();
        let outcome = self.send(&wr_ids, batch);
        self.status.flush_late_requests();
        self.look_for_flushes();
        // Make the worker poll the CQs: the completion, and often a reply, will arrive sooner than
        // an interrupt could report it.
        self.status.wake_queues();
        outcome
    }

    fn post_recv(&self, batch: &Batch) -> Result<(), Refused> {
        let wr_ids = self.receives.as_ref().ok_or(NO_QUEUE)?.wr_ids.lock();
        self.check_open(qp_state::INIT)?;
        let strands = self.status.learn_of_failure();
        let post = if strands { post_nothing } else { self.qp.context.basic.post_recv };
        let target = (post, self.qp.raw);
        // SAFETY: `self.qp` owns the queue pair, which is not destroyed before the end of `drop`.
        let outcome = unsafe {
            post_receives(target, batch, |id| wr_ids.enter(id), |its| wr_ids.withdraw_from(its))
        };
        self.status.flush_late_receives();
        self.look_for_flushes();
        outcome
    }

    fn send_room(&self) -> Result<u32, Errno> {
        Ok(self.sends.as_ref().map_or(0, |queue| queue.wr_ids.lock().room()))
    }

    fn join(&self, gid: ibv_gid, lid: u16) -> Result<(), Errno> {
        // SAFETY: `self.qp` owns the queue pair, which is not destroyed before the end of `drop`.
        done(|| unsafe { (self.qp.context.verbs.ibv_attach_mcast)(self.qp.raw, &gid, lid) })?;
        self.groups.lock().push((gid, lid));
        Ok(())
    }

    fn leave(&self, gid: ibv_gid, lid: u16) -> Result<(), Errno> {
        // SAFETY: `self.qp` owns the queue pair, which is not destroyed before the end of `drop`.
        match done(|| unsafe { (self.qp.context.verbs.ibv_detach_mcast)(self.qp.raw, &gid, lid) }) {
            Err(errno) if !self.qp.context.listener.is_gone() => return Err(errno),
            _ => self.groups.lock().retain(|group| *group != (gid, lid)),
        }
        Ok(())
    }

    fn create_flow(&self, rule: &FlowRule) -> Result<Box<dyn Flow>, Errno> {
        Ok(Box::new(ethernet::create_flow(&self.qp, rule)?))
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        for (gid, lid) in std::mem::take(self.groups.get_mut()) {
            // If detaching fails, the adapter refuses to destroy the queue pair, and it is reset
            // below instead.
            let _ = self.leave(gid, lid);
        }
        self.return_shared_receives();
        self.own_queues().for_each(OwnQueue::close);
        self.listed = None;
        // SAFETY: `status` holds the only other copy of the pointer. The CQs and the listener have
        // just given up `status`, and the code below uses it only if the destruction fails.
        if unsafe { self.qp.destroy() }.is_err() {
            self.status.enter(qp_state::RESET);
        }
        self.own_queues().for_each(|queue| queue.cq.purge(None));
        if let (Some(cq), Some(srq)) = (self.shared_completions(), &self.parts.srq) {
            cq.purge(Some(self.number));
            cq.dismiss(srq.wr_ids.tag);
        }
    }
}
