//! The verbs that create, open, modify, query and destroy queue pairs.

use std::collections::HashMap;
use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::ports::{CreateQp, CreateQpEx, DestroyQp, ModifyQp, OpenQp, QueryQp};
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{
    ibv_qp, ibv_qp_attr, ibv_qp_init_attr_ex, ibv_qp_open_attr, qp_attr_mask,
};

use super::Handlers;
use super::completion_queues::CompletionQueue;
use super::discovery::Context;
use super::posting::RequestQueue;
use super::shared_queues::SharedQueue;
use crate::cm::{OwnQueuePairs, Ownership};
use crate::events::Subscription;
use crate::hca::{Pd, Qp, QpSpec, Xrcd};
use crate::limits::{Charge, Limit};
use crate::memory::{LegacyPointer, field};
use crate::objects::Objects;
use crate::workers::{Sink, Target};

pub(super) struct QueuePair {
    pub sends: RequestQueue,
    pub receives: RequestQueue,
    pub qp: Arc<dyn Qp>,
    /// The multicast groups that it is attached to.
    pub groups: HashMap<([u8; 16], u16), Charge>,
    /// The creation attributes, with the granted capacities in place of the requested ones.
    pub init: ibv_qp_init_attr_ex,
    pub events: Subscription,
    _bytes: Charge,
    _number: Ownership,
}

impl QueuePair {
    fn new(
        context: u64,
        qp: Arc<dyn Qp>,
        init: ibv_qp_init_attr_ex,
        events: Subscription,
        _bytes: Charge,
        own: &OwnQueuePairs,
    ) -> (Self, ibv_qp) {
        let ibv_qp_init_attr_ex { send_cq, recv_cq, srq, qp_type, .. } = init;
        let cap = qp.cap().within_wqe_limits();
        let qp_num = qp.number();
        // A queue that the queue pair lacks gets the default rules, which refuse every request.
        let send_rules = (send_cq != 0).then(|| Rules::for_sends(qp_type, &cap));
        let has_receives = recv_cq != 0 && srq == 0;
        let receive_rules = has_receives.then(|| Rules::for_receives(cap.max_recv_sge));
        let queue = |sink, rules: Option<Rules>, cq| {
            let rules = rules.unwrap_or_default();
            RequestQueue::new(Target { sink, rules, events: events.events() }, cq)
        };
        let pair = Self {
            sends: queue(Sink::Sends(qp.clone()), send_rules, send_cq),
            receives: queue(Sink::Receives(qp.clone()), receive_rules, recv_cq),
            qp,
            groups: HashMap::new(),
            init: ibv_qp_init_attr_ex { cap, ..init },
            events,
            _bytes,
            _number: own.add(qp_num),
        };
        (pair, init.to_qp(context, qp_num))
    }
}

impl Handlers {
    pub(super) fn create_qp(&self, CreateQp { pd, init_attr }: CreateQp) -> Result<u64, Errno> {
        let context = self.objects.read().context_of(pd)?;
        let init = ibv_qp_init_attr_ex::basic(pd, self.memory.read(LegacyPointer(init_attr))?);
        self.create_any_qp(context, init, init_attr)
    }

    pub(super) fn create_qp_ex(&self, call: CreateQpEx) -> Result<u64, Errno> {
        let init = self.memory.read(LegacyPointer(call.init_attr))?;
        self.create_any_qp(call.context, init, call.init_attr)
    }

    /// Looks up the handles in `init`, which must all belong to `context`, to build the adapter's
    /// description of the queue pair.
    fn describe(
        &self,
        objects: &Objects,
        context: u64,
        init: &ibv_qp_init_attr_ex,
    ) -> Result<QpSpec, Errno> {
        let cq = |handle| objects.get_optional::<CompletionQueue>(context, handle);
        let srq = objects.get_optional::<SharedQueue>(context, init.srq)?;
        if srq.is_some_and(SharedQueue::is_xrc) {
            return Err(Errno::EINVAL);
        }
        Ok(QpSpec {
            kind: init.qp_type,
            pd: objects.get_optional::<Arc<dyn Pd>>(context, init.pd)?.cloned(),
            xrcd: objects.get_optional::<Arc<dyn Xrcd>>(context, init.xrcd)?.cloned(),
            send_cq: cq(init.send_cq)?.map(|queue| queue.cq.clone()),
            recv_cq: cq(init.recv_cq)?.map(|queue| queue.cq.clone()),
            srq: srq.map(|queue| queue.srq.clone()),
            rss: (init.rwq_ind_tbl != 0)
                .then(|| self.describe_rss(objects, context, init))
                .transpose()?,
            cap: init.cap,
            signal_all: init.sq_sig_all != 0,
            create_flags: init.create_flags,
            source_qpn: init.source_qpn,
            events: Default::default(),
        })
    }

    /// Creates a queue pair and returns its handle. `origin` is the address of the guest's
    /// attributes, to which the granted capacities are written back.
    fn create_any_qp(
        &self,
        context: u64,
        init: ibv_qp_init_attr_ex,
        origin: u64,
    ) -> Result<u64, Errno> {
        let init = init.checked()?;
        let charge = self.budget.charge(Limit::QueuePairs, 1)?;
        let mut objects = self.objects.write();
        let queue = objects.get::<Context>(context)?.events.0.clone();
        let spec = self.describe(&objects, context, &init)?;
        let cap = init.cap;
        let sends = (cap.max_send_wr, cap.max_send_sge, Rules::for_sends(init.qp_type, &cap));
        let receives = (cap.max_recv_wr, cap.max_recv_sge, Rules::for_receives(cap.max_recv_sge));
        let bytes = self.charge_queues(&[sends, receives], |attr| attr.max_qp_wr)?;
        let parents =
            [context, init.pd, init.xrcd, init.send_cq, init.recv_cq, init.srq, init.rwq_ind_tbl];
        objects.create(&self.memory, charge, &parents, |handle| {
            let events = Subscription::new(&queue, handle, 0);
            let qp = self.hca.create_qp(&QpSpec { events: events.events(), ..spec })?;
            let own = &self.connections.queue_pairs;
            let (pair, shown) = QueuePair::new(context, qp, init, events, bytes, own);
            self.memory.write(field!(origin, ibv_qp_init_attr_ex, cap), &pair.init.cap)?;
            Ok((pair, shown))
        })
    }

    pub(super) fn open_qp(&self, OpenQp { context, open_attr }: OpenQp) -> Result<u64, Errno> {
        let attr: ibv_qp_open_attr = self.memory.read(LegacyPointer(open_attr))?;
        let init = attr.checked()?;
        let charge = self.budget.charge(Limit::QueuePairs, 1)?;
        let mut objects = self.objects.write();
        let queue = objects.get::<Context>(context)?.events.0.clone();
        let qp = self.hca.open_qp(objects.get_in(context, init.xrcd)?, attr.qp_num)?;
        let state = qp.query()?.qp_state;
        objects.create(&self.memory, charge, &[context, init.xrcd], |handle| {
            let events = Subscription::new(&queue, handle, 0);
            let bytes = self.budget.charge(Limit::QueueBytes, 0)?;
            let own = &self.connections.queue_pairs;
            let (pair, shown) = QueuePair::new(context, qp, init, events, bytes, own);
            Ok((pair, ibv_qp { state, ..shown }))
        })
    }

    pub(super) fn modify_qp(&self, call: ModifyQp) -> Result<(), Errno> {
        let attr: ibv_qp_attr = self.memory.read(LegacyPointer(call.attr))?;
        self.workers.take_over();
        let objects = self.after_submitting();
        // The rings were sized for the capacities granted at creation, so those cannot change.
        if call.attr_mask & qp_attr_mask::CAP != 0 {
            return Err(Errno::EINVAL);
        }
        objects.get::<QueuePair>(call.qp)?.qp.modify(&attr, call.attr_mask)?;
        // Forward the completions that the change has flushed, so that the guest's next poll finds
        // them as it would with native verbs.
        self.workers.submit_published();
        if call.attr_mask & qp_attr_mask::STATE != 0 {
            self.show_state(call.qp, attr.qp_state)?;
        }
        Ok(())
    }

    pub(super) fn query_qp(&self, call: QueryQp) -> Result<(), Errno> {
        self.workers.take_over();
        let objects = self.after_submitting();
        let pair = objects.get::<QueuePair>(call.qp)?;
        let attr = ibv_qp_attr { cap: pair.init.cap, ..pair.qp.query()? };
        self.show_state(call.qp, attr.qp_state)?;
        self.memory.write(LegacyPointer(call.attr), &attr)?;
        self.memory.write(LegacyPointer(call.init_attr), &pair.init.to_basic())
    }

    fn show_state(&self, qp: u64, state: u32) -> Result<(), Errno> {
        self.memory.write(field!(qp, ibv_qp, state), &state)
    }

    pub(super) fn destroy_qp(&self, call: DestroyQp) -> Result<(), Errno> {
        let mut objects = self.after_submitting();
        let pair = objects.get::<QueuePair>(call.qp)?;
        pair.events.check_acknowledged()?;
        if !pair.groups.is_empty() {
            return Err(Errno::EBUSY);
        }
        objects.destroy::<QueuePair>(call.qp)?;
        // Forward the completions that a worker was about to, so that the guest finds them in its
        // ring when the verb returns.
        self.workers.submit_published();
        Ok(())
    }
}
