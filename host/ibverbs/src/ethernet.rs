//! What only Ethernet ports have: work queues, indirection tables and flow rules.

use std::mem::transmute;
use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_flow, ibv_flow_attr, ibv_flow_spec, ibv_qp, ibv_recv_wr, ibv_rwq_ind_table,
    ibv_rwq_ind_table_init_attr, ibv_wq, ibv_wq_attr, ibv_wq_init_attr, wq_attr_mask, wq_state,
};
use verbring_host::hca::{Batch, Flow, FlowRule, IndirectionTable, Refused, Wq, WqSpec};
use zerocopy::{FromBytes, IntoBytes};

use crate::context::{Context, Owned, own, provided};
use crate::cq::CompletionQueue;
use crate::events::Listed;
use crate::library::{address_of, done};
use crate::memory::Domain;
use crate::operations::Post;
use crate::posting::post_receives;
use crate::qp::OwnQueue;
use crate::wr_ids::WrIdTable;

pub struct WorkQueue {
    _listed: Listed,
    wq: Owned<ibv_wq>,
    post: Post<ibv_wq, ibv_recv_wr>,
    number: u32,
    cap: (u32, u32),
    receives: OwnQueue,
    _pd: Arc<Domain>,
}

impl WorkQueue {
    pub fn new(context: &Arc<Context>, spec: &WqSpec) -> Result<Self, Errno> {
        let create = provided(context.extended.create_wq)?;
        let destroy = provided(context.extended.destroy_wq)?;
        let pd = own::<Domain>(spec.pd.clone())?;
        let cq = own::<CompletionQueue>(spec.cq.clone())?;
        let mut init = ibv_wq_init_attr {
            max_wr: spec.cap.0,
            max_sge: spec.cap.1,
            pd: pd.0.raw.address(),
            cq: cq.raw.address(),
            comp_mask: (spec.flags != 0).into(),
            create_flags: spec.flags,
            ..Default::default()
        };
        // SAFETY: `pd` and `cq` keep the PD and the CQ alive, and `destroy_wq` is the destructor
        // for the result.
        let wq = unsafe { context.create(destroy, || create(context.device.raw, &mut init)) }?;
        // SAFETY: `wq` owns the new work queue, and no other thread has it yet.
        let fields = unsafe { &mut *wq.raw.as_ptr() };
        // `ibv_create_wq` in `verbs.h` initialises the mutex and the condition variable at this
        // point, and zeros are their initial state.
        fields.sync = Default::default();
        fields.events_completed = 0;
        // SAFETY: `post_recv` holds the provider's post function or null.
        let post = provided(unsafe { transmute::<u64, Option<Post<_, _>>>(fields.post_recv) })?;
        let number = fields.wq_num;
        let receives = OwnQueue::new(cq, WrIdTable::new(number, init.max_wr, true), None);
        let _listed = Listed::new(context, wq.raw, Arc::new(spec.events.clone()));
        Ok(Self { _listed, wq, post, number, cap: (init.max_wr, init.max_sge), receives, _pd: pd })
    }
}

impl Wq for WorkQueue {
    fn number(&self) -> u32 {
        self.number
    }

    fn cap(&self) -> (u32, u32) {
        self.cap
    }

    fn modify(&self, attr: &ibv_wq_attr) -> Result<(), Errno> {
        let modify = provided(self.wq.context.extended.modify_wq)?;
        let mut wr_ids = self.receives.wr_ids.lock();
        // SAFETY: `self.wq` owns the work queue.
        done(|| unsafe { modify(self.wq.raw, &mut { *attr }) })?;
        if attr.attr_mask & wq_attr_mask::STATE != 0 && attr.wq_state == wq_state::RESET {
            self.receives.forget_requests(&mut wr_ids);
        }
        Ok(())
    }

    fn post_recv(&self, batch: &Batch) -> Result<(), Refused> {
        if self.wq.context.listener.is_gone() {
            return Err(Refused { index: 0, errno: Errno::EIO });
        }
        let wr_ids = self.receives.wr_ids.lock();
        let target = (self.post, self.wq.raw);
        // SAFETY: `self.wq` owns the work queue.
        unsafe {
            post_receives(target, batch, |id| wr_ids.enter(id), |its| wr_ids.withdraw_from(its))
        }
    }
}

impl Drop for WorkQueue {
    fn drop(&mut self) {
        // Unlike a queue pair, this purges the CQ before the adapter's queue is destroyed, which
        // happens when `wq` is dropped. A completion that arrives in between does no harm. The
        // provider removes it when it destroys the work queue, a poll would drop it because its tag
        // matches no member, and a work queue has no SRQ slots to give back.
        self.receives.close();
        self.receives.cq.purge(None);
    }
}

pub struct Table {
    pub table: Owned<ibv_rwq_ind_table>,
    _queues: Vec<Arc<WorkQueue>>,
}

impl Table {
    pub fn new(context: &Arc<Context>, queues: &[Arc<dyn Wq>]) -> Result<Self, Errno> {
        let create = provided(context.extended.create_rwq_ind_table)?;
        let destroy = provided(context.extended.destroy_rwq_ind_table)?;
        let queues: Vec<Arc<WorkQueue>> =
            queues.iter().map(|wq| own(wq.clone())).collect::<Result<_, _>>()?;
        let pointers = Vec::from_iter(queues.iter().map(|queue| queue.wq.raw));
        let mut init = ibv_rwq_ind_table_init_attr {
            log_ind_tbl_size: pointers.len().checked_ilog2().ok_or(Errno::EINVAL)?,
            ind_tbl: address_of(&pointers[..]),
            ..Default::default()
        };
        // SAFETY: `pointers` has at least `2^log_ind_tbl_size` entries, which `queues` keeps alive.
        // `destroy` is the destructor for the result.
        let table = unsafe { context.create(destroy, || create(context.device.raw, &mut init)) }?;
        Ok(Self { table, _queues: queues })
    }
}

impl IndirectionTable for Table {
    fn number(&self) -> u32 {
        // SAFETY: `self.table` owns the table, and its number does not change after creation.
        unsafe { (*self.table.raw.as_ptr()).ind_tbl_num }
    }
}

pub fn create_flow(qp: &Owned<ibv_qp>, rule: &FlowRule) -> Result<Owned<ibv_flow>, Errno> {
    let create = provided(qp.context.extended.ibv_create_flow)?;
    let destroy = provided(qp.context.extended.ibv_destroy_flow)?;
    if rule.specs.len() > u8::MAX.into() || !rule.specs.iter().all(|spec| is_plain_data(spec)) {
        return Err(Errno::EINVAL);
    }
    let specs = rule.specs.concat();
    let size = size_of::<ibv_flow_attr>() + specs.len();
    let attr =
        ibv_flow_attr { size: size as u16, num_of_specs: rule.specs.len() as u8, ..rule.attr };
    let mut words = vec![0_u64; size.div_ceil(8)];
    words.as_mut_bytes()[..size].copy_from_slice(&[attr.as_bytes(), &specs].concat());
    // SAFETY: `qp` owns the queue pair. `is_plain_data` has shown that each specification is as
    // long as it claims and holds no pointer. `destroy` is the destructor for the result.
    unsafe { qp.context.create(destroy, || create(qp.raw, words.as_mut_ptr())) }
}

impl Flow for Owned<ibv_flow> {}

/// Whether `spec` is as long as it says, and is none of the two actions that point to an object.
fn is_plain_data(spec: &[u8]) -> bool {
    ibv_flow_spec::read_from_prefix(spec).is_ok_and(|(ibv_flow_spec { spec_type, size }, _)| {
        usize::from(size) == spec.len() && !matches!(spec_type, 0x1002 | 0x1003)
    })
}
