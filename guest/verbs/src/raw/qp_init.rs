//! Creating queue pairs.

use alloc::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::ports::{CreateQp, CreateQpEx, DestroyQp, OpenQp, ring_kind};
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{
    ibv_qp, ibv_qp_cap, ibv_qp_init_attr_ex, ibv_qp_open_attr, ibv_rx_hash_conf, qp_init_mask,
    qp_type,
};

use super::qp::QpState;
use super::{Context, Cq, IndirectionTable, Offsets, Pd, Qp, Srq, Xrcd};
use crate::handle::Handle;
use crate::queue::Queue;
use crate::request::Pointers;

/// The attributes of a queue pair to create. Fields that do not apply to its type are ignored.
#[derive(Default)]
#[non_exhaustive]
pub struct QpInit<'a> {
    /// An `IBV_QPT_*` type.
    pub kind: u32,
    /// Where sends complete.
    pub send_cq: Option<&'a Cq>,
    /// Where receives complete.
    pub recv_cq: Option<&'a Cq>,
    /// An SRQ to use instead of a receive queue of its own.
    pub srq: Option<&'a Srq>,
    /// Spreads what it receives over work queues.
    pub rss: Option<Rss<'a>>,
    /// The minimum capacities. The adapter may grant more.
    pub cap: ibv_qp_cap,
    /// Whether every send is signalled.
    pub signal_all: bool,
    /// `IBV_QP_CREATE_*` flags.
    pub create_flags: u32,
    /// The number for `IBV_QP_CREATE_SOURCE_QPN`.
    pub source_qpn: u32,
    /// Where this library's objects lie, relative to the pointers in its send work requests.
    pub offsets: Offsets,
}

/// Receive-side scaling.
#[derive(Clone, Copy)]
pub struct Rss<'a> {
    /// The queues that the hash chooses from.
    pub table: &'a IndirectionTable,
    /// An `IBV_RX_HASH_FUNC_*` function.
    pub function: u8,
    /// Its key.
    pub key: &'a [u8],
    /// The `IBV_RX_HASH_*` fields to hash.
    pub fields: u64,
}

impl<'a> QpInit<'a> {
    /// An ordinary queue pair whose sends are signalled only on request.
    pub fn new(send_cq: &'a Cq, recv_cq: &'a Cq, kind: u32, cap: ibv_qp_cap) -> Self {
        Self { send_cq: Some(send_cq), recv_cq: Some(recv_cq), kind, cap, ..Self::default() }
    }
}

impl Context {
    /// The `IBV_WR_*` opcodes that a queue pair of this type accepts on this adapter, one bit each.
    pub fn send_opcodes(&self, kind: u32) -> u32 {
        let rules = Rules::for_sends(kind, &ibv_qp_cap::default());
        rules.without(self.0.host.missing_opcodes).opcodes()
    }
}

impl Pd {
    /// `ibv_create_qp` and `ibv_create_qp_ex`.
    pub fn create_qp(&self, init: &QpInit) -> Result<Qp, Errno> {
        create(&self.0, init, ibv_qp_init_attr_ex::basic(self.0.get(), Default::default()))
    }
}

impl Xrcd {
    /// `ibv_create_qp_ex` for `IBV_QPT_XRC_RECV`.
    pub fn create_qp(&self) -> Result<Qp, Errno> {
        let comp_mask = qp_init_mask::XRCD;
        let attr = ibv_qp_init_attr_ex { comp_mask, xrcd: self.0.get(), ..Default::default() };
        create(&self.0, &QpInit { kind: qp_type::XRC_RECV, ..QpInit::default() }, attr)
    }

    /// `ibv_open_qp`.
    pub fn open_qp(&self, qp_num: u32) -> Result<Qp, Errno> {
        let attr = ibv_qp_open_attr::new(self.0.get(), qp_num);
        let mut mailbox = self.0.mailbox()?;
        let call = OpenQp { context: self.0.context().get(), open_attr: mailbox.put(&attr) };
        adopt(&self.0, mailbox.create(call)?, &QpInit::default(), ibv_qp_cap::default())
    }
}

/// Writes `init` to a mailbox as the C structure, with the host's handles for pointers, and makes
/// the VM exit. `domain` is the protection domain or XRC domain, which `attr` already names.
fn create(domain: &Arc<Handle>, init: &QpInit, mut attr: ibv_qp_init_attr_ex) -> Result<Qp, Errno> {
    let mut mailbox = domain.mailbox()?;
    attr.send_cq = domain.optional(init.send_cq.map(|cq| &cq.0.handle))?;
    attr.recv_cq = domain.optional(init.recv_cq.map(|cq| &cq.0.handle))?;
    attr.srq = domain.optional(init.srq.map(|srq| &srq.0.handle))?;
    attr.cap = init.cap;
    attr.qp_type = init.kind;
    attr.sq_sig_all = init.signal_all.into();
    if init.create_flags != 0 {
        attr.comp_mask |= qp_init_mask::CREATE_FLAGS;
        attr.create_flags = init.create_flags;
        attr.source_qpn = init.source_qpn;
    }
    if let Some(Rss { table, function, key, fields: fields_mask }) = init.rss {
        let key_len = key.len().try_into().map_err(|_| Errno::EINVAL)?;
        attr.comp_mask |= qp_init_mask::IND_TABLE | qp_init_mask::RX_HASH;
        attr.rwq_ind_tbl = domain.optional(Some(&table.0.handle))?;
        let key = mailbox.put(key);
        attr.rx_hash_conf =
            ibv_rx_hash_conf { function, key_len, key, fields_mask, ..Default::default() };
    }
    // `ibv_qp_init_attr_ex` begins with `ibv_qp_init_attr`, so one copy serves either verb.
    let init_attr = mailbox.put(&attr);
    let qp = match attr.comp_mask {
        qp_init_mask::PD => mailbox.create(CreateQp { pd: attr.pd, init_attr }),
        _ => mailbox.create(CreateQpEx { context: domain.context().get(), init_attr }),
    }?;
    let cap = mailbox.get::<ibv_qp_init_attr_ex>(init_attr).cap;
    drop(mailbox);
    adopt(domain, qp, init, cap)
}

/// Builds the guest's state for the queue pair that the host has just created, and attaches its
/// rings. Of the CQs and the SRQ in `init`, it keeps only those that the host's `ibv_qp` shows to
/// be in use.
fn adopt(domain: &Arc<Handle>, qp: u64, init: &QpInit, cap: ibv_qp_cap) -> Result<Qp, Errno> {
    let handle = domain.child(qp, |mailbox, qp| mailbox.call(DestroyQp { qp }));
    let shown: ibv_qp = handle.shown();
    let used = |cq: Option<&Cq>, shown: u64| cq.filter(|_| shown != 0).map(|cq| cq.0.clone());
    let send_cq = used(init.send_cq, shown.send_cq);
    let recv_cq = used(init.recv_cq, shown.recv_cq);
    let srq = init.srq.filter(|_| shown.srq != 0);
    if let (Some(srq), Some(cq)) = (srq, &recv_cq) {
        srq.0.complete_to(cq);
    }

    let send_rules = send_cq
        .as_ref()
        .map(|_| Rules::for_sends(init.kind, &cap).without(domain.host.missing_opcodes));
    let receive_rules =
        (recv_cq.is_some() && srq.is_none()).then(|| Rules::for_receives(cap.max_recv_sge));
    let mut state = QpState {
        handle,
        send: Queue::new(send_rules.unwrap_or_default(), send_cq),
        receive: Queue::new(receive_rules.unwrap_or_default(), recv_cq),
        pointers: Pointers::posted(init.offsets),
        number: shown.qp_num,
        kind: init.kind,
        signal_all: init.signal_all,
        cap,
        srq: srq.map(|srq| srq.0.clone()),
        groups: Default::default(),
        _table: init.rss.map(|rss| rss.table.0.clone() as _),
    };
    state.send.attach(&state.handle, ring_kind::SEND, cap.max_send_wr)?;
    state.receive.attach(&state.handle, ring_kind::RECEIVE, cap.max_recv_wr)?;
    if matches!(init.kind, qp_type::UC | qp_type::UD) {
        state.beware_of_late_receives();
    }
    Ok(Qp(Arc::new(state)))
}
