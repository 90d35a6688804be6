//! Shared receive queues, and the XRC domains that some belong to.

use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::entry::MAX_SGE;
use verbring_abi::ports::{
    CloseXrcd, CreateSrq, CreateSrqEx, DestroySrq, GetSrqNum, ModifySrq, OpenXrcd, QuerySrq,
};
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{
    ibv_srq, ibv_srq_attr, ibv_srq_init_attr, ibv_srq_init_attr_ex, ibv_xrcd, ibv_xrcd_init_attr,
    srq_attr_mask, srq_init_mask, xrcd_init_mask,
};

use super::Handlers;
use super::completion_queues::CompletionQueue;
use super::discovery::Context;
use super::posting::RequestQueue;
use crate::events::Subscription;
use crate::hca::{Pd, Srq, SrqSpec, Xrcd};
use crate::limits::{Charge, Limit};
use crate::memory::{LegacyPointer, field};
use crate::workers::{Sink, Target};

pub(super) struct SharedQueue {
    pub receives: RequestQueue,
    pub srq: Arc<dyn Srq>,
    pub events: Subscription,
    _bytes: Charge,
}

impl SharedQueue {
    pub fn is_xrc(&self) -> bool {
        self.receives.cq != 0
    }
}

fn query(srq: &dyn Srq) -> Result<ibv_srq_attr, Errno> {
    srq.query().map(|attr| ibv_srq_attr { max_sge: attr.max_sge.min(MAX_SGE), ..attr })
}

impl Handlers {
    pub(super) fn open_xrcd(&self, call: OpenXrcd) -> Result<u64, Errno> {
        let OpenXrcd { context, init_attr } = call;
        let ibv_xrcd_init_attr { comp_mask, fd, oflags } =
            self.memory.read(LegacyPointer(init_attr))?;
        if comp_mask != xrcd_init_mask::FD | xrcd_init_mask::OFLAGS
            || fd == -1 && oflags & libc::O_CREAT == 0
        {
            return Err(Errno::EINVAL);
        }
        let charge = self.budget.charge(Limit::XrcDomains, 1)?;
        let mut objects = self.objects.write();
        objects.get::<Context>(context)?;
        let file = (fd != -1).then(|| self.open_descriptor(fd)).transpose()?;
        let xrcd = self.hca.open_xrcd(file, oflags & (libc::O_CREAT | libc::O_EXCL))?;
        objects.create(&self.memory, charge, &[context], |_| Ok((xrcd, ibv_xrcd { context })))
    }

    pub(super) fn close_xrcd(&self, call: CloseXrcd) -> Result<(), Errno> {
        self.objects.write().destroy::<Arc<dyn Xrcd>>(call.xrcd)
    }

    pub(super) fn create_srq(&self, CreateSrq { pd, init_attr }: CreateSrq) -> Result<u64, Errno> {
        let ibv_srq_init_attr { srq_context, attr, .. } =
            self.memory.read(LegacyPointer(init_attr))?;
        let comp_mask = srq_init_mask::PD;
        let init = ibv_srq_init_attr_ex { srq_context, attr, comp_mask, pd, ..Default::default() };
        let context = self.objects.read().context_of(pd)?;
        self.create_any_srq(context, init, init_attr)
    }

    pub(super) fn create_srq_ex(&self, call: CreateSrqEx) -> Result<u64, Errno> {
        let init = self.memory.read(LegacyPointer(call.init_attr))?;
        self.create_any_srq(call.context, init, call.init_attr)
    }

    /// Creates an SRQ and returns its handle. `origin` is the address of the guest's attributes, to
    /// which the granted capacities are written back.
    fn create_any_srq(
        &self,
        context: u64,
        init: ibv_srq_init_attr_ex,
        origin: u64,
    ) -> Result<u64, Errno> {
        let ibv_srq_init_attr_ex { srq_context, attr, pd, xrcd, cq, .. } = init.checked()?;
        let charge = self.budget.charge(Limit::SharedQueues, 1)?;
        let mut objects = self.objects.write();
        let queue = objects.get::<Context>(context)?.events.0.clone();
        let domain = objects.get_in::<Arc<dyn Pd>>(context, pd)?.clone();
        let xrc_domain = objects.get_optional::<Arc<dyn Xrcd>>(context, xrcd)?.cloned();
        let xrc_cq = objects.get_optional::<CompletionQueue>(context, cq)?;
        let xrc = xrc_domain.zip(xrc_cq.map(|queue| queue.cq.clone()));
        let receives = (attr.max_wr, attr.max_sge, Rules::for_receives(attr.max_sge));
        let _bytes = self.charge_queues(&[receives], |attr| attr.max_srq_wr)?;
        objects.create(&self.memory, charge, &[context, pd, xrcd, cq], |handle| {
            let events = Subscription::new(&queue, handle, 0);
            let srq =
                self.hca.create_srq(&SrqSpec { pd: domain, attr, xrc, events: events.events() })?;
            let ibv_srq_attr { max_wr, max_sge, .. } = query(&*srq)?;
            self.memory.write(field!(origin, ibv_srq_init_attr, attr), &[max_wr, max_sge])?;
            let sink = Sink::Srq(srq.clone());
            let rules = Rules::for_receives(max_sge);
            let receives = RequestQueue::new(Target { sink, rules, events: events.events() }, cq);
            let shown = ibv_srq { context, srq_context, pd, ..ibv_srq::default() };
            Ok((SharedQueue { receives, srq, events, _bytes }, shown))
        })
    }

    pub(super) fn modify_srq(&self, call: ModifySrq) -> Result<(), Errno> {
        let attr: ibv_srq_attr = self.memory.read(LegacyPointer(call.attr))?;
        let objects = self.after_submitting();
        let srq = &objects.get::<SharedQueue>(call.srq)?.srq;
        match call.attr_mask {
            0 => Ok(()),
            srq_attr_mask::LIMIT => srq.set_limit(attr.srq_limit),
            // This also refuses a resize, because the ring was sized for the depth granted at
            // creation.
            _ => Err(Errno::EINVAL),
        }
    }

    pub(super) fn query_srq(&self, call: QuerySrq) -> Result<(), Errno> {
        let attr = query(&*self.after_submitting().get::<SharedQueue>(call.srq)?.srq)?;
        self.memory.write(LegacyPointer(call.attr), &attr)
    }

    pub(super) fn get_srq_num(&self, call: GetSrqNum) -> Result<(), Errno> {
        let objects = self.objects.read();
        let queue = Some(objects.get::<SharedQueue>(call.srq)?).filter(|queue| queue.is_xrc());
        self.memory
            .write(LegacyPointer(call.srq_num), &queue.ok_or(Errno::EOPNOTSUPP)?.srq.number())
    }

    pub(super) fn destroy_srq(&self, call: DestroySrq) -> Result<(), Errno> {
        let mut objects = self.after_submitting();
        objects.get::<SharedQueue>(call.srq)?.events.check_acknowledged()?;
        objects.destroy::<SharedQueue>(call.srq)
    }
}
