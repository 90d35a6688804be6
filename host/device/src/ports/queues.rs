//! The life of completion queues and queue pairs.

use std::mem::offset_of;
use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::entry::{MAX_INLINE, MAX_SGE};
use verbring_abi::ports::{CreateCq, CreateQp, DestroyCq, DestroyQp, ModifyQp, QueryQp};
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{
    ibv_cq, ibv_qp, ibv_qp_attr, ibv_qp_cap, ibv_qp_init_attr, qp_attr_mask,
};

use super::Handlers;
use super::discovery::Context;
use crate::hca::{Cq, Pd, Qp, QpSpec};
use crate::memory::Window;
use crate::workers::{Attachment, Direction};

pub(super) struct CompletionQueue {
    pub ring: Option<Attachment>,
    pub cq: Arc<dyn Cq>,
}

pub(super) struct QueuePair {
    /// By [`Direction`].
    pub rings: [Option<Attachment>; 2],
    pub qp: Arc<dyn Qp>,
    /// As asked for, with the capacities that were granted.
    pub init: ibv_qp_init_attr,
}

impl QueuePair {
    pub fn rules(&self, direction: Direction) -> Rules {
        match direction {
            Direction::Send => Rules::for_sends(self.init.qp_type, &self.init.cap),
            Direction::Receive => Rules::for_receives(self.init.cap.max_recv_sge),
        }
    }
}

/// The part of `cap` that a ring entry can hold.
fn within_entry_limits(cap: ibv_qp_cap) -> ibv_qp_cap {
    ibv_qp_cap {
        max_send_sge: cap.max_send_sge.min(MAX_SGE),
        max_recv_sge: cap.max_recv_sge.min(MAX_SGE),
        max_inline_data: cap.max_inline_data.min(MAX_INLINE),
        ..cap
    }
}

impl Handlers {
    pub(super) fn create_cq(&self, call: CreateCq) -> Result<u64, Errno> {
        let CreateCq { context, cqe, cq_context, channel, comp_vector } = call;
        let mut objects = self.objects.write();
        objects.get::<Context>(context)?;
        if cqe < 1 || channel != 0 || comp_vector != 0 {
            return Err(Errno::EINVAL);
        }
        let cq = self.hca.create_cq(cqe as u32)?;
        let cqe = cq.capacity() as i32;
        let show = |handle| ibv_cq { context, cq_context, handle, cqe, ..ibv_cq::default() };
        objects.insert(&self.memory, CompletionQueue { ring: None, cq }, &[context], show)
    }

    pub(super) fn destroy_cq(&self, call: DestroyCq) -> Result<(), Errno> {
        self.objects.write().destroy::<CompletionQueue>(call.cq)
    }

    pub(super) fn create_qp(&self, CreateQp { pd, init_attr }: CreateQp) -> Result<u64, Errno> {
        let mut init: ibv_qp_init_attr = self.memory.read(Window(init_attr))?;
        let mut objects = self.objects.write();
        let context = objects.context_of(pd)?;
        let [send_cq, recv_cq] = [init.send_cq, init.recv_cq].map(|handle| {
            let queue = objects.get::<CompletionQueue>(handle)?;
            let own = objects.context_of(handle)? == context;
            own.then(|| queue.cq.clone()).ok_or(Errno::EINVAL)
        });
        if init.srq != 0 || within_entry_limits(init.cap) != init.cap {
            return Err(Errno::EINVAL);
        }
        let domain = objects.get::<Arc<dyn Pd>>(pd)?.clone();
        let mut spec = QpSpec::new(domain, send_cq?, recv_cq?, init.qp_type, init.cap);
        spec.signal_all = init.sq_sig_all != 0;
        let qp = self.hca.create_qp(&spec)?;

        init.cap = within_entry_limits(qp.cap());
        let cap_address = init_attr + offset_of!(ibv_qp_init_attr, cap) as u64;
        self.memory.write(Window(cap_address), &init.cap)?;
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, qp_type, .. } = init;
        let qp_num = qp.number();
        let pair = QueuePair { rings: [None, None], qp, init };
        objects.insert(&self.memory, pair, &[context, pd, send_cq, recv_cq], |handle| ibv_qp {
            context,
            qp_context,
            pd,
            send_cq,
            recv_cq,
            handle,
            qp_num,
            qp_type,
            ..ibv_qp::default()
        })
    }

    pub(super) fn modify_qp(&self, call: ModifyQp) -> Result<(), Errno> {
        let attr: ibv_qp_attr = self.memory.read(Window(call.attr))?;
        let objects = self.after_submitting();
        // The rings were sized for the capacities of the creation.
        if call.attr_mask & qp_attr_mask::CAP != 0 {
            return Err(Errno::EINVAL);
        }
        objects.get::<QueuePair>(call.qp)?.qp.modify(&attr, call.attr_mask)?;
        // What the change flushed is there for the next poll, as it is after a synchronous verb.
        self.workers.submit_published();
        if call.attr_mask & qp_attr_mask::STATE != 0 {
            self.show_state(call.qp, attr.qp_state)?;
        }
        Ok(())
    }

    pub(super) fn query_qp(&self, call: QueryQp) -> Result<(), Errno> {
        let objects = self.after_submitting();
        let pair = objects.get::<QueuePair>(call.qp)?;
        let attr = ibv_qp_attr { cap: pair.init.cap, ..pair.qp.query()? };
        self.show_state(call.qp, attr.qp_state)?;
        self.memory.write(Window(call.attr), &attr)?;
        self.memory.write(Window(call.init_attr), &pair.init)
    }

    fn show_state(&self, qp: u64, state: u32) -> Result<(), Errno> {
        self.memory.write(Window(qp + offset_of!(ibv_qp, state) as u64), &state)
    }

    pub(super) fn destroy_qp(&self, call: DestroyQp) -> Result<(), Errno> {
        self.after_submitting().destroy::<QueuePair>(call.qp)
    }
}
