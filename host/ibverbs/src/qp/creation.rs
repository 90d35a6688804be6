//! Creates queue pairs of every type on a real adapter, and opens existing XRC receive queue pairs.

use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::entry::MAX_INLINE;
use verbring_abi::verbs::{
    ibv_qp, ibv_qp_cap, ibv_qp_init_attr_ex, ibv_qp_open_attr, ibv_rx_hash_conf, qp_init_mask,
    qp_type,
};
use verbring_host::hca::QpSpec;

use super::{InlineCopies, OwnQueue, QueuePair, Status};
use crate::context::{Context, Owned, own, provided};
use crate::cq::{CompletionQueue, Member};
use crate::ethernet::Table;
use crate::events::Listed;
use crate::library::{Grown, address_of};
use crate::memory::Domain;
use crate::srq::{SharedQueue, XrcDomain};
use crate::wr_ids::WrIdTable;

/// The `IBV_QP_CREATE_*` flags that are passed to the provider: `BLOCK_SELF_MCAST_LB`,
/// `SCATTER_FCS`, `CVLAN_STRIPPING` and `PCI_WRITE_END_PADDING`. `SOURCE_QPN` is refused, because
/// mlx5 then reads the start of each send through the address in the request, which the guest
/// chooses.
const SAFE_FLAGS: u32 = 1 << 1 | 1 << 8 | 1 << 9 | 1 << 11;

/// The objects that a queue pair refers to, and keeps alive.
#[derive(Default)]
pub struct Parts {
    pub srq: Option<Arc<SharedQueue>>,
    table: Option<Arc<Table>>,
    send_cq: Option<Arc<CompletionQueue>>,
    pub recv_cq: Option<Arc<CompletionQueue>>,
    xrcd: Option<Arc<XrcDomain>>,
    pub pd: Option<Arc<Domain>>,
}

impl Parts {
    fn of(spec: &QpSpec) -> Result<Self, Errno> {
        Ok(Self {
            srq: spec.srq.clone().map(|srq| own(srq)).transpose()?,
            table: spec.rss.as_ref().map(|rss| own(rss.table.clone())).transpose()?,
            send_cq: spec.send_cq.clone().map(|cq| own(cq)).transpose()?,
            recv_cq: spec.recv_cq.clone().map(|cq| own(cq)).transpose()?,
            xrcd: spec.xrcd.clone().map(|xrcd| own(xrcd)).transpose()?,
            pd: spec.pd.clone().map(|pd| own(pd)).transpose()?,
        })
    }

    fn attributes(&self, spec: &QpSpec) -> ibv_qp_init_attr_ex {
        use qp_init_mask::{CREATE_FLAGS, IND_TABLE, PD, RX_HASH, XRCD};
        let flag = |given: bool, bits: u32| if given { bits } else { 0 };
        // Inline data is passed to the provider as one SGE, so the queue must allow at least one.
        let max_send_sge = spec.cap.max_send_sge.max((spec.cap.max_inline_data > 0).into());
        let rx_hash_conf = spec.rss.as_ref().map(|rss| ibv_rx_hash_conf {
            function: rss.function,
            key_len: rss.key.len().min(u8::MAX.into()) as u8,
            key: address_of(&rss.key[..]),
            fields_mask: rss.fields,
            ..Default::default()
        });
        ibv_qp_init_attr_ex {
            send_cq: self.send_cq.as_ref().map_or(0, |cq| cq.raw.address()),
            recv_cq: self.recv_cq.as_ref().map_or(0, |cq| cq.raw.address()),
            srq: self.srq.as_ref().map_or(0, |srq| srq.queue.raw.address()),
            pd: self.pd.as_ref().map_or(0, |pd| pd.0.raw.address()),
            xrcd: self.xrcd.as_ref().map_or(0, |xrcd| xrcd.0.raw.address()),
            rwq_ind_tbl: self.table.as_ref().map_or(0, |table| table.table.raw.address()),
            comp_mask: flag(self.pd.is_some(), PD)
                | flag(self.xrcd.is_some(), XRCD)
                | flag(self.table.is_some(), IND_TABLE | RX_HASH)
                | flag(spec.create_flags != 0, CREATE_FLAGS),
            cap: ibv_qp_cap { max_send_sge, ..spec.cap },
            qp_type: spec.kind,
            sq_sig_all: spec.signal_all.into(),
            create_flags: spec.create_flags,
            rx_hash_conf: rx_hash_conf.unwrap_or_default(),
            ..Default::default()
        }
    }
}

impl QueuePair {
    pub fn new(context: &Arc<Context>, spec: &QpSpec) -> Result<Self, Errno> {
        if spec.create_flags & !SAFE_FLAGS != 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        let parts = Parts::of(spec)?;
        let verbs = context.verbs;
        let mut init = parts.attributes(spec);
        let most_inline = spec.cap.max_inline_data;
        if !context.provider.copies_inline_data {
            if most_inline > MAX_INLINE {
                return Err(Errno::EINVAL);
            }
            init.cap.max_inline_data = 0;
        }
        let mut basic = init.to_basic();
        let mut extended = Grown::from(init);
        // SAFETY: `parts` and `spec` keep alive everything that the attributes point to, and
        // `ibv_destroy_qp` is the destructor for what either call creates.
        let (qp, cap) = unsafe {
            match &parts.pd {
                Some(pd) if init.comp_mask == qp_init_mask::PD => {
                    let create = || (verbs.ibv_create_qp)(pd.0.raw, &mut basic);
                    (context.create(verbs.ibv_destroy_qp, create)?, basic.cap)
                }
                _ => {
                    let create = provided(context.extended.create_qp_ex)?;
                    let create = || create(context.device.raw, &mut extended);
                    (context.create(verbs.ibv_destroy_qp, create)?, extended.known.cap)
                }
            }
        };
        let mut pair = Self::wrap(qp, spec, cap, parts);
        if !context.provider.copies_inline_data {
            pair.cap.max_inline_data = most_inline;
            let pd = pair.parts.pd.clone().filter(|_| most_inline > 0);
            let copies = pd.map(|pd| InlineCopies::new(pd, cap.max_send_wr, most_inline));
            pair.inline_copies = copies.transpose()?;
        }
        Ok(pair)
    }

    pub fn open(xrcd: Arc<XrcDomain>, qp_num: u32) -> Result<Self, Errno> {
        let context = xrcd.0.context.clone();
        let open = provided(context.extended.open_qp)?;
        let mut attr = ibv_qp_open_attr::new(xrcd.0.raw.address(), qp_num);
        // SAFETY: `xrcd` keeps the domain and its context alive, and `ibv_destroy_qp` is the
        // destructor for an opened queue pair.
        let qp = unsafe {
            context.create(context.verbs.ibv_destroy_qp, || open(context.device.raw, &mut attr))
        }?;
        let mut spec = QpSpec::default();
        let parts = Parts { xrcd: Some(xrcd), ..Parts::default() };
        spec.kind = qp_type::XRC_RECV;
        Ok(Self::wrap(qp, &spec, ibv_qp_cap::default(), parts))
    }

    /// Wraps the provider's queue pair, and registers it with its CQs and the event listener. `cap`
    /// is what the adapter granted, which may be more than `spec` asked for.
    fn wrap(qp: Owned<ibv_qp>, spec: &QpSpec, mut cap: ibv_qp_cap, parts: Parts) -> Self {
        // SAFETY: `qp` owns the queue pair, and `qp_num` does not change after creation.
        let number = unsafe { (*qp.raw.as_ptr()).qp_num };
        let queues = parts.send_cq.iter().chain(&parts.recv_cq);
        let alerts = queues.map(|cq| cq.alert.clone()).collect();
        let origin = (qp.context.clone(), qp.raw);
        let status = Arc::new(Status::new(origin, alerts, spec.events.clone()));
        let queue = |cq, depth, is_for_receives| {
            OwnQueue::new(cq, WrIdTable::new(number, depth, is_for_receives), Some(status.clone()))
        };
        let sends = parts.send_cq.clone().map(|cq| queue(cq, cap.max_send_wr, false));
        let receives = parts.recv_cq.clone().filter(|_| parts.srq.is_none());
        let receives = receives.map(|cq| queue(cq, cap.max_recv_wr, true));
        if let (Some(srq), Some(cq)) = (&parts.srq, &parts.recv_cq) {
            cq.admit(Member::Shared(srq.wr_ids.clone(), 0));
        }
        if receives.is_none() {
            cap = ibv_qp_cap { max_recv_wr: 0, max_recv_sge: 0, ..cap };
        }
        Self {
            listed: Some(Listed::new(&qp.context, qp.raw, status.clone())),
            qp,
            status,
            kind: spec.kind,
            number,
            cap,
            sends,
            receives,
            groups: Default::default(),
            nowhere: Default::default(),
            blank: Default::default(),
            inline_copies: None,
            parts,
        }
    }
}
