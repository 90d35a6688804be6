//! Work queues and indirection tables. A work queue is built as the receiving half of a raw-packet
//! queue pair.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_qp_attr, ibv_wq_attr, qp_attr_mask, qp_state, qp_type, wq_attr_mask, wq_flags, wq_state,
};
use verbring_host::hca::{Batch, IndirectionTable, Qp, QpSpec, Refused, Wq, WqSpec};

use crate::adapter::{Adapter, owned};
use crate::attributes::{MAX_TABLE_SIZE, PORT};
use crate::qp::{Handle, QueuePair};

pub struct WorkQueue {
    handle: Arc<Handle>,
}

fn check_flags(flags: u32) -> Result<(), Errno> {
    if flags & !wq_flags::CVLAN_STRIPPING == 0 { Ok(()) } else { Err(Errno::EOPNOTSUPP) }
}

impl WorkQueue {
    pub fn new(adapter: &Arc<Adapter>, spec: &WqSpec) -> Result<Self, Errno> {
        check_flags(spec.flags)?;
        let mut pair = QpSpec::default();
        pair.kind = qp_type::RAW_PACKET;
        pair.pd = Some(spec.pd.clone());
        pair.recv_cq = Some(spec.cq.clone());
        (pair.cap.max_recv_wr, pair.cap.max_recv_sge) = spec.cap;
        pair.events = spec.events.clone();
        let handle = Handle::new(adapter, &pair)?;
        handle.qp.strips_vlan.store(spec.flags != 0, Relaxed);
        Ok(Self { handle })
    }

    fn enter(&self, qp_state: u32, mask: u32) -> Result<(), Errno> {
        let attr = ibv_qp_attr { qp_state, port_num: PORT, ..ibv_qp_attr::default() };
        self.handle.modify(&attr, qp_attr_mask::STATE | mask)
    }
}

owned!(WorkQueue, handle.qp.adapter);

impl Wq for WorkQueue {
    fn number(&self) -> u32 {
        self.handle.number()
    }

    fn cap(&self) -> (u32, u32) {
        let cap = self.handle.cap();
        (cap.max_recv_wr, cap.max_recv_sge)
    }

    fn modify(&self, attr: &ibv_wq_attr) -> Result<(), Errno> {
        let has = |bit: u32| attr.attr_mask & bit != 0;
        let from = match self.handle.query()?.qp_state {
            qp_state::RESET => wq_state::RESET,
            qp_state::ERR => wq_state::ERR,
            _ => wq_state::RDY,
        };
        if has(wq_attr_mask::CURR_STATE) && attr.curr_wq_state != from {
            return Err(Errno::EINVAL);
        }
        let changed_flags = if has(wq_attr_mask::FLAGS) { attr.flags_mask } else { 0 };
        check_flags(changed_flags & attr.flags)?;
        match (from, if has(wq_attr_mask::STATE) { attr.wq_state } else { from }) {
            (from, to) if from == to => {}
            (_, wq_state::RESET) => self.enter(qp_state::RESET, 0)?,
            (wq_state::RDY, wq_state::ERR) => self.enter(qp_state::ERR, 0)?,
            (wq_state::RESET, wq_state::RDY) => {
                self.enter(qp_state::INIT, qp_attr_mask::PORT)?;
                self.enter(qp_state::RTR, 0)?;
            }
            _ => return Err(Errno::EINVAL),
        }
        if changed_flags & wq_flags::CVLAN_STRIPPING != 0 {
            self.handle.qp.strips_vlan.store(attr.flags & wq_flags::CVLAN_STRIPPING != 0, Relaxed);
        }
        Ok(())
    }

    fn post_recv(&self, batch: &Batch) -> Result<(), Refused> {
        self.handle.post_recv(batch)
    }
}

pub struct Table {
    pub queues: Arc<[Arc<QueuePair>]>,
    number: u32,
    adapter: Arc<Adapter>,
}

impl Table {
    pub fn new(adapter: &Arc<Adapter>, queues: &[Arc<dyn Wq>]) -> Result<Self, Errno> {
        static NUMBERS: AtomicU32 = AtomicU32::new(1);
        if !(1..=MAX_TABLE_SIZE as usize).contains(&queues.len()) {
            return Err(Errno::EINVAL);
        }
        let own = |wq: &Arc<dyn Wq>| Ok(adapter.own::<WorkQueue>(wq.clone())?.handle.qp.clone());
        let queues = queues.iter().map(own).collect::<Result<_, Errno>>()?;
        Ok(Self { queues, number: NUMBERS.fetch_add(1, Relaxed), adapter: adapter.clone() })
    }
}

owned!(Table, adapter);

impl IndirectionTable for Table {
    fn number(&self) -> u32 {
        self.number
    }
}
