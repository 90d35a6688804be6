//! Queue pairs: their creation, their states, and their end.

mod creation;
mod inline;
mod sends;
mod status;

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_gid, ibv_qp, ibv_qp_attr, ibv_qp_cap, ibv_recv_wr, qp_attr_mask, qp_state,
};
use verbring_host::hca::{Batch, Flow, FlowRule, Qp, Refused};

use crate::addresses::Address;
use crate::context::Owned;
use crate::cq::{CompletionQueue, Member};
use crate::ethernet::Rule;
use crate::events::Listed;
use crate::ledger::Ledger;
use crate::library::{Object, done};
use crate::posting::post_receives;
use creation::Parts;
use inline::InlineCopies;
pub use status::Status;

/// A queue's ledger, which is locked for as long as a post lasts, and where it completes.
pub struct OwnQueue {
    pub ledger: Mutex<Arc<Ledger>>,
    pub cq: Arc<CompletionQueue>,
    status: Option<Arc<Status>>,
}

impl OwnQueue {
    pub fn new(cq: Arc<CompletionQueue>, ledger: Arc<Ledger>, status: Option<Arc<Status>>) -> Self {
        cq.admit(Member::Own(ledger.clone(), status.clone()));
        Self { ledger: Mutex::new(ledger), cq, status }
    }

    /// Starts afresh after a reset. `ledger` is the queue's own, which the caller has locked.
    pub fn forget_requests(&self, ledger: &mut Arc<Ledger>) {
        self.cq.dismiss(ledger.tag);
        *ledger = ledger.successor();
        self.cq.admit(Member::Own(ledger.clone(), self.status.clone()));
        self.cq.purge(None);
    }

    /// Before the adapter's queue is destroyed. Purge the completion queue after that.
    pub fn close(&self) {
        self.cq.dismiss(self.ledger.lock().tag);
    }
}

pub struct QueuePair {
    listed: Option<Listed>,
    qp: Owned<ibv_qp>,
    /// Refers to `qp`, so the drop takes it from everybody else first.
    status: Arc<Status>,
    kind: u32,
    number: u32,
    cap: ibv_qp_cap,
    sends: Option<OwnQueue>,
    receives: Option<OwnQueue>,
    groups: Mutex<Vec<(ibv_gid, u16)>>,
    /// For datagrams that are only to be flushed, and have no address of their own.
    nowhere: OnceLock<Result<Arc<Address>, Errno>>,
    /// The same for raw packets that have no content.
    blank: OnceLock<Result<InlineCopies, Errno>>,
    inline_copies: Option<InlineCopies>,
    parts: Parts,
}

impl QueuePair {
    fn own_queues(&self) -> impl Iterator<Item = &OwnQueue> {
        self.sends.iter().chain(&self.receives)
    }

    /// Where the receives that it takes from a shared queue complete, if it does.
    fn shared_completions(&self) -> Option<&CompletionQueue> {
        self.parts.srq.as_ref().and(self.parts.recv_cq.as_deref())
    }

    /// Before a reset or the end. A provider may then drop the queue pair's completions unseen, and
    /// the shared queue's slots would never come back.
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
            // Not every provider checks, and Soft-RoCE's keeps a send that it has refused.
            state if state < from_state => Errno::EINVAL,
            _ => return Ok(()),
        };
        Err(Refused { index: 0, errno })
    }
}

extern "C" fn post_nothing(
    _: Object<ibv_qp>,
    _: *mut ibv_recv_wr,
    _: &mut *mut ibv_recv_wr,
) -> c_int {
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
        let mut ledgers = Vec::from_iter(self.own_queues().map(|queue| queue.ledger.lock()));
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
            for (queue, ledger) in self.own_queues().zip(&mut ledgers) {
                queue.forget_requests(ledger);
            }
            self.shared_completions().inspect(|cq| cq.purge(Some(self.number)));
        }
        Ok(())
    }

    fn query(&self) -> Result<ibv_qp_attr, Errno> {
        self.status.query()
    }

    fn post_send(&self, batch: &Batch) -> Result<(), Refused> {
        let queue = self.sends.as_ref().ok_or(NO_QUEUE)?;
        let ledger = queue.ledger.lock();
        self.check_open(qp_state::RTS)?;
        self.status.learn_of_failure();
        let outcome = self.send(&ledger, batch);
        self.status.flush_late_requests();
        self.look_for_flushes();
        // The completion, and often a reply, will come sooner than an interrupt could tell.
        self.status.wake_queues();
        outcome
    }

    fn post_recv(&self, batch: &Batch) -> Result<(), Refused> {
        let ledger = self.receives.as_ref().ok_or(NO_QUEUE)?.ledger.lock();
        self.check_open(qp_state::INIT)?;
        let strands = self.status.learn_of_failure();
        let post = if strands { post_nothing } else { self.qp.context.basic.post_recv };
        let target = (post, self.qp.raw);
        // SAFETY: the queue pair exists.
        let outcome = unsafe {
            post_receives(target, batch, |id| ledger.enter(id), |its| ledger.withdraw_from(its))
        };
        self.status.flush_late_receives();
        self.look_for_flushes();
        outcome
    }

    fn send_room(&self) -> Result<u32, Errno> {
        Ok(self.sends.as_ref().map_or(0, |queue| queue.ledger.lock().room()))
    }

    fn join(&self, gid: ibv_gid, lid: u16) -> Result<(), Errno> {
        // SAFETY: the queue pair exists.
        done(|| unsafe { (self.qp.context.verbs.ibv_attach_mcast)(self.qp.raw, &gid, lid) })?;
        self.groups.lock().push((gid, lid));
        Ok(())
    }

    fn leave(&self, gid: ibv_gid, lid: u16) -> Result<(), Errno> {
        // SAFETY: the queue pair exists.
        match done(|| unsafe { (self.qp.context.verbs.ibv_detach_mcast)(self.qp.raw, &gid, lid) }) {
            Err(errno) if !self.qp.context.listener.is_gone() => return Err(errno),
            _ => self.groups.lock().retain(|group| *group != (gid, lid)),
        }
        Ok(())
    }

    fn create_flow(&self, rule: &FlowRule) -> Result<Box<dyn Flow>, Errno> {
        Ok(Box::new(Rule::new(&self.qp, rule)?))
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        for (gid, lid) in std::mem::take(self.groups.get_mut()) {
            // A group that cannot be left keeps the queue pair, which is then reset below.
            let _ = self.leave(gid, lid);
        }
        self.return_shared_receives();
        self.own_queues().for_each(OwnQueue::close);
        self.listed = None;
        // SAFETY: nobody else has `status` any more, and it is used only after a failure.
        if unsafe { self.qp.destroy() }.is_err() {
            self.status.enter(qp_state::RESET);
        }
        self.own_queues().for_each(|queue| queue.cq.purge(None));
        if let (Some(cq), Some(srq)) = (self.shared_completions(), &self.parts.srq) {
            cq.purge(Some(self.number));
            cq.dismiss(srq.ledger.tag);
        }
    }
}
