//! What only Ethernet ports have: work queues, indirection tables and flow rules.

use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::entry::MAX_SGE;
use verbring_abi::ports::{
    CreateFlow, CreateRwqIndTable, CreateWq, DestroyFlow, DestroyRwqIndTable, DestroyWq, ModifyWq,
};
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{
    flow_flags, flow_spec_type, flow_type, ibv_flow, ibv_flow_attr, ibv_flow_spec,
    ibv_qp_init_attr_ex, ibv_rwq_ind_table, ibv_rwq_ind_table_init_attr, ibv_wq, ibv_wq_attr,
    ibv_wq_init_attr, qp_type, wq_attr_mask, wq_state,
};
use zerocopy::IntoBytes;

use super::Handlers;
use super::completion_queues::CompletionQueue;
use super::discovery::Context;
use super::posting::RequestQueue;
use super::queue_pairs::QueuePair;
use crate::events::Subscription;
use crate::hca::{Flow, FlowRule, IndirectionTable, Pd, Rss, Wq, WqSpec};
use crate::limits::{Charge, Limit};
use crate::memory::{LegacyPointer, field};
use crate::objects::Objects;
use crate::workers::{Sink, Target};

/// The kernel's limit on the size of an indirection table, as a power of two.
const MAX_TABLE_LOG: u32 = 13;
/// The kernel's limit on the specifications of one rule.
const MAX_SPECS: u8 = 10;

pub(super) struct WorkQueue {
    pub receives: RequestQueue,
    wq: Arc<dyn Wq>,
    pub events: Subscription,
    _bytes: Charge,
}

/// The size of an `ibv_flow_spec_*` of this type.
fn spec_len(spec_type: u32) -> Result<usize, Errno> {
    use flow_spec_type::*;
    match spec_type {
        ACTION_TAG => Ok(12),
        ACTION_DROP => Ok(8),
        // These point to objects.
        ACTION_HANDLE | ACTION_COUNT => Err(Errno::EOPNOTSUPP),
        _ => match spec_type & !INNER {
            ETH => Ok(40),
            IPV4 | ESP | GRE => Ok(24),
            IPV6 => Ok(88),
            IPV4_EXT => Ok(32),
            TCP | UDP | VXLAN_TUNNEL | MPLS => Ok(16),
            _ => Err(Errno::EINVAL),
        },
    }
}

impl Handlers {
    pub(super) fn create_wq(&self, call: CreateWq) -> Result<u64, Errno> {
        const WITH_FLAGS: u32 = 1;
        let CreateWq { context, init_attr } = call;
        let init: ibv_wq_init_attr = self.memory.read(LegacyPointer(init_attr))?;
        let ibv_wq_init_attr { wq_context, pd, cq, .. } = init;
        if init.wq_type != 0 || init.comp_mask & !WITH_FLAGS != 0 {
            return Err(Errno::EINVAL);
        }
        let charge = self.budget.charge(Limit::WorkQueues, 1)?;
        let mut objects = self.objects.write();
        let queue = objects.get::<Context>(context)?.events.0.clone();
        let spec = WqSpec {
            pd: objects.get_in::<Arc<dyn Pd>>(context, pd)?.clone(),
            cq: objects.get_in::<CompletionQueue>(context, cq)?.cq.clone(),
            cap: (init.max_wr, init.max_sge),
            flags: if init.comp_mask == 0 { 0 } else { init.create_flags },
            events: Default::default(),
        };
        let receives = (init.max_wr, init.max_sge, Rules::for_receives(init.max_sge));
        let _bytes = self.charge_queues(&[receives], |attr| attr.max_qp_wr)?;
        objects.create(&self.memory, charge, &[context, pd, cq], |handle| {
            let events = Subscription::new(&queue, handle, 0);
            let wq = self.hca.create_wq(&WqSpec { events: events.events(), ..spec })?;
            let cap = [wq.cap().0, wq.cap().1.min(MAX_SGE)];
            self.memory.write(field!(init_attr, ibv_wq_init_attr, max_wr), &cap)?;
            let sink = Sink::Work(wq.clone());
            let rules = Rules::for_receives(cap[1]);
            let receives = RequestQueue::new(Target { sink, rules, events: events.events() }, cq);
            let shown =
                ibv_wq { context, wq_context, pd, cq, wq_num: wq.number(), ..ibv_wq::default() };
            Ok((WorkQueue { receives, wq, events, _bytes }, shown))
        })
    }

    pub(super) fn modify_wq(&self, call: ModifyWq) -> Result<(), Errno> {
        use wq_attr_mask::{CURR_STATE, FLAGS, STATE};
        let attr: ibv_wq_attr = self.memory.read(LegacyPointer(call.attr))?;
        let changes_state = attr.attr_mask & STATE != 0;
        if attr.attr_mask & !(STATE | CURR_STATE | FLAGS) != 0
            || changes_state && attr.wq_state > wq_state::ERR
        {
            return Err(Errno::EINVAL);
        }
        let objects = self.after_submitting();
        objects.get::<WorkQueue>(call.wq)?.wq.modify(&attr)?;
        self.workers.submit_published();
        let state = field!(call.wq, ibv_wq, state);
        if changes_state { self.memory.write(state, &attr.wq_state) } else { Ok(()) }
    }

    pub(super) fn destroy_wq(&self, call: DestroyWq) -> Result<(), Errno> {
        let mut objects = self.after_submitting();
        objects.get::<WorkQueue>(call.wq)?.events.check_acknowledged()?;
        objects.destroy::<WorkQueue>(call.wq)
    }

    pub(super) fn create_rwq_ind_table(&self, call: CreateRwqIndTable) -> Result<u64, Errno> {
        let init: ibv_rwq_ind_table_init_attr = self.memory.read(LegacyPointer(call.init_attr))?;
        if init.comp_mask != 0 || init.log_ind_tbl_size > MAX_TABLE_LOG {
            return Err(Errno::EINVAL);
        }
        let context = call.context;
        let mut parents = vec![context; 1 + (1 << init.log_ind_tbl_size)];
        self.memory.read_into(LegacyPointer(init.ind_tbl), &mut parents[1..])?;
        let charge = self.budget.charge(Limit::IndirectionTables, 1)?;
        let mut objects = self.objects.write();
        let queues =
            parents[1..].iter().map(|wq| Ok(objects.get_in::<WorkQueue>(context, *wq)?.wq.clone()));
        let table =
            self.hca.create_indirection_table(&queues.collect::<Result<Vec<_>, Errno>>()?)?;
        let shown =
            ibv_rwq_ind_table { context, ind_tbl_num: table.number(), ..Default::default() };
        objects.create(&self.memory, charge, &parents, |_| Ok((table, shown)))
    }

    pub(super) fn destroy_rwq_ind_table(&self, call: DestroyRwqIndTable) -> Result<(), Errno> {
        self.objects.write().destroy::<Arc<dyn IndirectionTable>>(call.table)
    }

    pub(super) fn describe_rss(
        &self,
        objects: &Objects,
        context: u64,
        init: &ibv_qp_init_attr_ex,
    ) -> Result<Rss, Errno> {
        let hash = init.rx_hash_conf;
        let mut key = vec![0; hash.key_len.into()];
        self.memory.read_into(LegacyPointer(hash.key), &mut key[..])?;
        let table = objects.get_in::<Arc<dyn IndirectionTable>>(context, init.rwq_ind_tbl)?.clone();
        Ok(Rss { table, function: hash.function, key, fields: hash.fields_mask })
    }

    fn read_rule(&self, address: u64) -> Result<FlowRule, Errno> {
        use flow_flags::{DONT_TRAP, EGRESS};
        let attr: ibv_flow_attr = self.memory.read(LegacyPointer(address))?;
        let unknown = attr.comp_mask != 0 || attr.flags & !(DONT_TRAP | EGRESS) != 0;
        if unknown || attr.flow_type > flow_type::SNIFFER || attr.num_of_specs > MAX_SPECS {
            return Err(Errno::EINVAL);
        }
        let mut next = address + size_of_val(&attr) as u64;
        let specs = (0..attr.num_of_specs).map(|_| {
            let start: ibv_flow_spec = self.memory.read(LegacyPointer(next))?;
            let mut spec = vec![0; spec_len(start.spec_type)?];
            self.memory.read_into(LegacyPointer(next), &mut spec[..])?;
            next += spec.len() as u64;
            // Check the header again, since the guest may have changed it between the two reads.
            let sound = usize::from(start.size) == spec.len() && spec.starts_with(start.as_bytes());
            if sound { Ok(spec) } else { Err(Errno::EINVAL) }
        });
        Ok(FlowRule { attr, specs: specs.collect::<Result<_, Errno>>()? })
    }

    pub(super) fn create_flow(&self, CreateFlow { qp, attr }: CreateFlow) -> Result<u64, Errno> {
        let rule = self.read_rule(attr)?;
        let charge = self.budget.charge(Limit::Flows, 1)?;
        let mut objects = self.after_submitting();
        let context = objects.context_of(qp)?;
        let pair = objects.get::<QueuePair>(qp)?;
        if !matches!(pair.init.qp_type, qp_type::UD | qp_type::RAW_PACKET) {
            return Err(Errno::EINVAL);
        }
        let flow = pair.qp.create_flow(&rule)?;
        let shown = ibv_flow { context, ..ibv_flow::default() };
        objects.create(&self.memory, charge, &[context, qp], |_| Ok((flow, shown)))
    }

    pub(super) fn destroy_flow(&self, call: DestroyFlow) -> Result<(), Errno> {
        self.objects.write().destroy::<Box<dyn Flow>>(call.flow)
    }
}
