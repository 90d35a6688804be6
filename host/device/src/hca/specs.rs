//! Descriptions of the objects that an adapter is asked to create. The device has already checked
//! that each has the parts that its type needs, such as a queue pair's CQs.

use std::sync::Arc;

use verbring_abi::verbs::{ibv_flow_attr, ibv_qp_cap, ibv_srq_attr};

use super::{Cq, Events, IndirectionTable, Pd, Srq, Xrcd};

/// A completion queue.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct CqSpec {
    /// The minimum number of CQEs.
    pub entries: u32,
    /// The `IBV_WC_EX_WITH_*` fields to report beyond the standard ones.
    pub fields: u32,
    /// The standard fields that the guest asked for explicitly. The adapter may omit the other
    /// standard fields if it cannot report them.
    pub standard_fields: u32,
    /// Whether the guest can ask for events.
    pub has_channel: bool,
    /// Whether completions that do not fit are just dropped.
    pub ignore_overrun: bool,
    /// Where to report an overrun.
    pub events: Events,
}

impl CqSpec {
    /// An ordinary queue.
    pub fn new(entries: u32) -> Self {
        Self { entries, ..Self::default() }
    }
}

/// A queue pair.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct QpSpec {
    /// An `IBV_QPT_*` type.
    pub kind: u32,
    /// Its protection domain. A receiving XRC queue pair has none.
    pub pd: Option<Arc<dyn Pd>>,
    /// The domain of a receiving XRC queue pair.
    pub xrcd: Option<Arc<dyn Xrcd>>,
    /// Where sends complete, if it sends.
    pub send_cq: Option<Arc<dyn Cq>>,
    /// Where receives complete, unless XRC queues or work queues decide that.
    pub recv_cq: Option<Arc<dyn Cq>>,
    /// Takes the place of its own receive queue.
    pub srq: Option<Arc<dyn Srq>>,
    /// Spreads what it receives over work queues.
    pub rss: Option<Rss>,
    /// The minimum capacities.
    pub cap: ibv_qp_cap,
    /// Whether every send is signalled.
    pub signal_all: bool,
    /// `IBV_QP_CREATE_*` flags.
    pub create_flags: u32,
    /// The number for `IBV_QP_CREATE_SOURCE_QPN`.
    pub source_qpn: u32,
    /// Where to report its asynchronous events.
    pub events: Events,
}

impl QpSpec {
    /// An ordinary queue pair whose sends are signalled only on request.
    pub fn new(
        pd: Arc<dyn Pd>,
        send_cq: Arc<dyn Cq>,
        recv_cq: Arc<dyn Cq>,
        kind: u32,
        cap: ibv_qp_cap,
    ) -> Self {
        Self {
            pd: Some(pd),
            send_cq: Some(send_cq),
            recv_cq: Some(recv_cq),
            kind,
            cap,
            ..Self::default()
        }
    }
}

/// Receive-side scaling.
#[derive(Clone)]
#[non_exhaustive]
pub struct Rss {
    /// The queues that the hash chooses from.
    pub table: Arc<dyn IndirectionTable>,
    /// An `IBV_RX_HASH_FUNC_*` function.
    pub function: u8,
    /// Its key.
    pub key: Vec<u8>,
    /// The `IBV_RX_HASH_*` fields to hash.
    pub fields: u64,
}

impl Rss {
    /// From all its parts.
    pub fn new(table: Arc<dyn IndirectionTable>, function: u8, key: Vec<u8>, fields: u64) -> Self {
        Self { table, function, key, fields }
    }
}

/// A shared receive queue.
#[derive(Clone)]
#[non_exhaustive]
pub struct SrqSpec {
    /// Its protection domain.
    pub pd: Arc<dyn Pd>,
    /// The minimum capacities. `srq_limit` is ignored.
    pub attr: ibv_srq_attr,
    /// For an XRC queue, its domain and where its receives complete.
    pub xrc: Option<(Arc<dyn Xrcd>, Arc<dyn Cq>)>,
    /// Where to report `IBV_EVENT_SRQ_LIMIT_REACHED`.
    pub events: Events,
}

/// A work queue for receives.
#[derive(Clone)]
#[non_exhaustive]
pub struct WqSpec {
    /// Its protection domain.
    pub pd: Arc<dyn Pd>,
    /// Where its receives complete.
    pub cq: Arc<dyn Cq>,
    /// The minimum `max_wr` and `max_sge`.
    pub cap: (u32, u32),
    /// `IBV_WQ_FLAGS_*` flags.
    pub flags: u32,
    /// Where to report its failure.
    pub events: Events,
}

impl WqSpec {
    /// A queue with no flags.
    pub fn new(pd: Arc<dyn Pd>, cq: Arc<dyn Cq>, cap: (u32, u32)) -> Self {
        Self { pd, cq, cap, flags: 0, events: Events::default() }
    }
}

/// A flow rule.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FlowRule {
    /// The fixed part.
    pub attr: ibv_flow_attr,
    /// The bytes of each `ibv_flow_spec_*`. The device has checked that its type is known and holds
    /// no pointer, and that its size is right for the type.
    pub specs: Vec<Vec<u8>>,
}

impl FlowRule {
    /// A rule with no specification.
    pub fn new(attr: ibv_flow_attr) -> Self {
        Self { attr, specs: Vec::new() }
    }
}
