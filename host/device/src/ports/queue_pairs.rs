//! The verbs that create, open, modify, query and destroy queue pairs.

use std::collections::HashMap;
use std::mem::offset_of;
use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::entry::{MAX_INLINE, MAX_SGE};
use verbring_abi::ports::{CreateQp, CreateQpEx, DestroyQp, ModifyQp, OpenQp, QueryQp};
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{
    ibv_qp, ibv_qp_attr, ibv_qp_cap, ibv_qp_init_attr_ex, ibv_qp_open_attr, qp_attr_mask,
    qp_init_mask, qp_open_mask, qp_type,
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
use crate::memory::LegacyPointer;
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
        let cap = within_entry_limits(qp.cap());
        let qp_num = qp.number();
        let queue = |sink, exists: bool, rules, cq| {
            let rules = if exists { rules } else { Rules::default() };
            RequestQueue::new(Target { sink, rules, events: events.events() }, cq)
        };
        let own_receives = recv_cq != 0 && srq == 0;
        let pair = Self {
            sends: queue(
                Sink::Sends(qp.clone()),
                send_cq != 0,
                Rules::for_sends(qp_type, &cap),
                send_cq,
            ),
            receives: queue(
                Sink::Receives(qp.clone()),
                own_receives,
                Rules::for_receives(cap.max_recv_sge),
                recv_cq,
            ),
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

/// `cap`, reduced to the SGEs and inline data that a WQE in a ring can hold.
fn within_entry_limits(cap: ibv_qp_cap) -> ibv_qp_cap {
    ibv_qp_cap {
        max_send_sge: cap.max_send_sge.min(MAX_SGE),
        max_recv_sge: cap.max_recv_sge.min(MAX_SGE),
        max_inline_data: cap.max_inline_data.min(MAX_INLINE),
        ..cap
    }
}

/// Checks `init`, and zeroes the handles, flags and capacities that its `comp_mask` or queue pair
/// type leaves unused. Fails if a handle that the type needs is missing, or if a WQE could not hold
/// the SGEs or inline data asked for.
fn normalised(mut init: ibv_qp_init_attr_ex) -> Result<ibv_qp_init_attr_ex, Errno> {
    use qp_init_mask::{CREATE_FLAGS, IND_TABLE, MAX_TSO_HEADER, PD, RX_HASH, XRCD};
    let has = |bits: u32| init.comp_mask & bits != 0;
    if has(!(PD | XRCD | CREATE_FLAGS | MAX_TSO_HEADER | IND_TABLE | RX_HASH))
        || has(MAX_TSO_HEADER) && init.max_tso_header != 0
    {
        return Err(Errno::EOPNOTSUPP);
    }
    let scaled = has(IND_TABLE | RX_HASH);
    let (sends, receives) = match init.qp_type {
        qp_type::RAW_PACKET | qp_type::UD if scaled => (init.cap.max_send_wr != 0, false),
        _ if scaled => return Err(Errno::EINVAL),
        qp_type::RC | qp_type::UC | qp_type::UD | qp_type::RAW_PACKET => (true, true),
        qp_type::XRC_SEND => (true, false),
        qp_type::XRC_RECV => (false, false),
        _ => return Err(Errno::EINVAL),
    };
    let target = init.qp_type == qp_type::XRC_RECV;
    let part = |used: bool, given: bool, handle: u64| match handle {
        _ if !used => Ok(0),
        1.. if given => Ok(handle),
        _ => Err(Errno::EINVAL),
    };
    (init.pd, init.xrcd, init.rwq_ind_tbl, init.create_flags) = (
        part(!target, has(PD), init.pd)?,
        part(target, has(XRCD), init.xrcd)?,
        part(scaled, has(IND_TABLE) && has(RX_HASH), init.rwq_ind_tbl)?,
        if has(CREATE_FLAGS) { init.create_flags } else { 0 },
    );
    (init.send_cq, init.recv_cq) =
        (part(sends, true, init.send_cq)?, part(receives, true, init.recv_cq)?);
    if !receives {
        init.srq = 0;
    }
    if !receives || init.srq != 0 {
        (init.cap.max_recv_wr, init.cap.max_recv_sge) = (0, 0);
    }
    if !sends {
        (init.cap.max_send_wr, init.cap.max_send_sge, init.cap.max_inline_data) = (0, 0, 0);
    }
    if within_entry_limits(init.cap) == init.cap { Ok(init) } else { Err(Errno::EINVAL) }
}

impl Handlers {
    pub(super) fn create_qp(&self, CreateQp { pd, init_attr }: CreateQp) -> Result<u64, Errno> {
        let context = self.objects.read().context_of(pd)?;
        self.create_any_qp(
            context,
            ibv_qp_init_attr_ex::basic(pd, self.memory.read(LegacyPointer(init_attr))?),
            init_attr,
        )
    }

    pub(super) fn create_qp_ex(&self, call: CreateQpEx) -> Result<u64, Errno> {
        self.create_any_qp(
            call.context,
            self.memory.read(LegacyPointer(call.init_attr))?,
            call.init_attr,
        )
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
        let init = normalised(init)?;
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
            self.memory.write(
                LegacyPointer(origin + offset_of!(ibv_qp_init_attr_ex, cap) as u64),
                &pair.init.cap,
            )?;
            Ok((pair, shown))
        })
    }

    pub(super) fn open_qp(&self, OpenQp { context, open_attr }: OpenQp) -> Result<u64, Errno> {
        use qp_open_mask::{CONTEXT, NUM, TYPE, XRCD};
        let ibv_qp_open_attr { comp_mask, qp_num, xrcd, qp_context, qp_type, .. } =
            self.memory.read(LegacyPointer(open_attr))?;
        if comp_mask | CONTEXT != NUM | XRCD | CONTEXT | TYPE || qp_type != qp_type::XRC_RECV {
            return Err(Errno::EINVAL);
        }
        let charge = self.budget.charge(Limit::QueuePairs, 1)?;
        let mut objects = self.objects.write();
        let queue = objects.get::<Context>(context)?.events.0.clone();
        let qp = self.hca.open_qp(objects.get_in(context, xrcd)?, qp_num)?;
        let state = qp.query()?.qp_state;
        let qp_context = if comp_mask & CONTEXT == 0 { 0 } else { qp_context };
        let init = ibv_qp_init_attr_ex { qp_context, qp_type, xrcd, ..Default::default() };
        objects.create(&self.memory, charge, &[context, xrcd], |handle| {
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
        self.memory.write(LegacyPointer(qp + offset_of!(ibv_qp, state) as u64), &state)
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
