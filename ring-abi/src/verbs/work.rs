//! Work requests and completions.

super::structures! {
    ibv_sge (16, lkey = 12) { addr: u64, length: u32, lkey: u32 }

    ibv_send_wr (128, opcode = 28, imm_data = 36, wr = 40, remote_srqn = 72, bind_info = 96) {
        wr_id: u64,
        next: u64,
        sg_list: u64,
        num_sge: i32,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        /// A union. For RDMA: address, key. For atomics: address, `compare_add`, `swap`, key. For
        /// UD: the address handle, then a word with the remote QPN in its low half and the Q_Key in
        /// its high half.
        wr: [u64; 4],
        remote_srqn: u32,
        _padding: u32,
        mw: u64,
        mw_rkey: u32,
        _gap: u32,
        bind_info: ibv_mw_bind_info,
    }

    ibv_recv_wr (32, num_sge = 24) { wr_id: u64, next: u64, sg_list: u64, num_sge: i32, _padding: u32 }

    ibv_wc (48, byte_len = 20, qp_num = 28, wc_flags = 36, slid = 42) {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
        /// Padding in C. An extended completion queue has its VLAN tag here.
        cvlan: u16,
    }

    ibv_mw_bind_info (32) { mr: u64, addr: u64, length: u64, mw_access_flags: u32, _padding: u32 }

    ibv_mw_bind (48, bind_info = 16) { wr_id: u64, send_flags: u32, _padding: u32, bind_info: ibv_mw_bind_info }

    /// The header before a datagram, in network byte order.
    ibv_grh (40, sgid = 8) {
        version_tclass_flow: u32,
        paylen: u16,
        next_hdr: u8,
        hop_limit: u8,
        sgid: super::ibv_gid,
        dgid: super::ibv_gid,
    }

    ibv_async_event (16) { element: u64, event_type: u32, _padding: u32 }
}

impl ibv_async_event {
    /// The number of the port, if the event is about one.
    pub fn port(&self) -> Option<u8> {
        use super::event_type::{CLIENT_REREGISTER, GID_CHANGE, PORT_ACTIVE, SM_CHANGE};
        matches!(self.event_type, PORT_ACTIVE..=SM_CHANGE | CLIENT_REREGISTER | GID_CHANGE)
            .then_some(self.element as u8)
    }
}

impl ibv_sge {
    /// The SGE in its slot format. It is read field by field, because the program has often just
    /// stored one field, and a wider load could not be forwarded from that store.
    #[inline(always)]
    pub fn to_words(&self) -> [u64; 2] {
        [self.addr, u64::from(self.length) | u64::from(crate::memory::apart(self.lkey)) << 32]
    }
}

impl ibv_mw_bind {
    /// The request that binds the window `mw` under the key `mw_rkey`.
    pub fn to_request(self, mw: u64, mw_rkey: u32) -> ibv_send_wr {
        let Self { wr_id, send_flags, bind_info, .. } = self;
        let opcode = super::wr_opcode::BIND_MW;
        ibv_send_wr { wr_id, opcode, send_flags, mw, mw_rkey, bind_info, ..ibv_send_wr::default() }
    }
}

/// `ibv_inc_rkey`.
pub const fn next_rkey(rkey: u32) -> u32 {
    rkey & !0xff | rkey.wrapping_add(1) & 0xff
}
