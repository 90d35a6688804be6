//! The checks on the attributes of a new queue pair or SRQ. The guest's libibverbs makes them to
//! learn which pointers it may follow, and the host makes them again because it trusts no guest.

use zerocopy::{FromBytes, IntoBytes};

use super::{
    ibv_qp, ibv_qp_cap, ibv_qp_init_attr, ibv_qp_init_attr_ex, ibv_qp_open_attr,
    ibv_srq_init_attr_ex, qp_init_mask, qp_open_mask, qp_type, srq_init_mask, srq_type,
};
use crate::Errno;
use crate::entry::{MAX_INLINE, MAX_SGE};

/// The handle of an object that the new queue may need, or zero if it does not need it.
fn handle_if(is_needed: bool, is_in_mask: bool, handle: u64) -> Result<u64, Errno> {
    match handle {
        _ if !is_needed => Ok(0),
        1.. if is_in_mask => Ok(handle),
        _ => Err(Errno::EINVAL),
    }
}

impl ibv_qp_cap {
    /// The capacities, reduced to the SGEs and inline data that a WQE in a ring can hold.
    #[must_use]
    pub fn within_wqe_limits(mut self) -> Self {
        self.max_send_sge = self.max_send_sge.min(MAX_SGE);
        self.max_recv_sge = self.max_recv_sge.min(MAX_SGE);
        self.max_inline_data = self.max_inline_data.min(MAX_INLINE);
        self
    }
}

impl ibv_qp_init_attr_ex {
    /// The attributes of `ibv_create_qp(pd, init)`. This structure begins with `ibv_qp_init_attr`,
    /// and has its `comp_mask` in that one's padding.
    pub fn basic(pd: u64, init: ibv_qp_init_attr) -> Self {
        let mut extended = Self::default();
        init.write_to_prefix(extended.as_mut_bytes()).expect("it is the longer structure");
        Self { comp_mask: qp_init_mask::PD, pd, ..extended }
    }

    /// The part that `ibv_create_qp` takes, and `ibv_query_qp` reports.
    pub fn to_basic(self) -> ibv_qp_init_attr {
        let (basic, _) = FromBytes::read_from_prefix(self.as_bytes()).expect("it is a prefix");
        ibv_qp_init_attr { _padding: 0, ..basic }
    }

    /// The `ibv_qp` for a queue pair that was just created with these attributes.
    pub fn to_qp(self, context: u64, qp_num: u32) -> ibv_qp {
        let Self { qp_context, pd, send_cq, recv_cq, srq, qp_type, .. } = self;
        let blank = ibv_qp::default();
        ibv_qp { context, qp_context, pd, send_cq, recv_cq, srq, qp_num, qp_type, ..blank }
    }

    /// Checks the attributes, and zeroes the handles, flags and capacities that `comp_mask` or the
    /// queue pair's type leaves unused. So afterwards a handle is in use exactly if it is not zero.
    /// Fails if a handle that the type needs is missing, or if a WQE could not hold the SGEs or
    /// inline data asked for.
    pub fn checked(mut self) -> Result<Self, Errno> {
        use qp_init_mask::{CREATE_FLAGS, IND_TABLE, MAX_TSO_HEADER, PD, RX_HASH, XRCD};
        let has = |bits: u32| self.comp_mask & bits != 0;
        if has(!(PD | XRCD | CREATE_FLAGS | MAX_TSO_HEADER | IND_TABLE | RX_HASH))
            || has(MAX_TSO_HEADER) && self.max_tso_header != 0
        {
            return Err(Errno::EOPNOTSUPP);
        }
        let has_rss = has(IND_TABLE | RX_HASH);
        let (sends, receives) = match self.qp_type {
            qp_type::RAW_PACKET | qp_type::UD if has_rss => (self.cap.max_send_wr != 0, false),
            _ if has_rss => return Err(Errno::EINVAL),
            qp_type::RC | qp_type::UC | qp_type::UD | qp_type::RAW_PACKET => (true, true),
            qp_type::XRC_SEND => (true, false),
            qp_type::XRC_RECV => (false, false),
            _ => return Err(Errno::EINVAL),
        };
        let is_xrc_target = self.qp_type == qp_type::XRC_RECV;
        self.pd = handle_if(!is_xrc_target, has(PD), self.pd)?;
        self.xrcd = handle_if(is_xrc_target, has(XRCD), self.xrcd)?;
        self.rwq_ind_tbl = handle_if(has_rss, has(IND_TABLE) && has(RX_HASH), self.rwq_ind_tbl)?;
        self.send_cq = handle_if(sends, true, self.send_cq)?;
        self.recv_cq = handle_if(receives, true, self.recv_cq)?;
        if !has(CREATE_FLAGS) {
            self.create_flags = 0;
        }
        if !receives {
            self.srq = 0;
        }
        if !receives || self.srq != 0 {
            self.cap = ibv_qp_cap { max_recv_wr: 0, max_recv_sge: 0, ..self.cap };
        }
        if !sends {
            self.cap =
                ibv_qp_cap { max_send_wr: 0, max_send_sge: 0, max_inline_data: 0, ..self.cap };
        }
        if self.cap.within_wqe_limits() == self.cap { Ok(self) } else { Err(Errno::EINVAL) }
    }
}

impl ibv_qp_open_attr {
    /// The attributes that open XRC receive queue pair `qp_num` of `xrcd`.
    pub fn new(xrcd: u64, qp_num: u32) -> Self {
        let comp_mask = qp_open_mask::NUM | qp_open_mask::XRCD | qp_open_mask::TYPE;
        Self { comp_mask, qp_num, xrcd, qp_type: qp_type::XRC_RECV, ..Self::default() }
    }

    /// Checks the attributes, and returns those that the opened queue pair counts as created with.
    pub fn checked(self) -> Result<ibv_qp_init_attr_ex, Errno> {
        use qp_open_mask::{CONTEXT, NUM, TYPE, XRCD};
        let Self { comp_mask, xrcd, qp_type, .. } = self;
        if comp_mask & !CONTEXT != NUM | XRCD | TYPE || qp_type != qp_type::XRC_RECV {
            return Err(Errno::EINVAL);
        }
        let qp_context = if comp_mask & CONTEXT == 0 { 0 } else { self.qp_context };
        Ok(ibv_qp_init_attr_ex { qp_context, qp_type, xrcd, ..Default::default() })
    }
}

impl ibv_srq_init_attr_ex {
    /// Checks the attributes. Afterwards `xrcd` and `cq` are zero, unless it is an XRC SRQ.
    pub fn checked(mut self) -> Result<Self, Errno> {
        use srq_init_mask::{CQ, PD, TYPE, XRCD};
        let has = |bits: u32| self.comp_mask & bits != 0;
        let kind = if has(TYPE) { self.srq_type } else { srq_type::BASIC };
        if has(!(TYPE | PD | XRCD | CQ)) || !matches!(kind, srq_type::BASIC | srq_type::XRC) {
            return Err(Errno::EOPNOTSUPP);
        }
        self.pd = handle_if(true, has(PD), self.pd)?;
        self.xrcd = handle_if(kind == srq_type::XRC, has(XRCD), self.xrcd)?;
        self.cq = handle_if(kind == srq_type::XRC, has(CQ), self.cq)?;
        Ok(self)
    }
}
