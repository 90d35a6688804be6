//! Work requests and completions.

super::structures! {
    ibv_sge (16, lkey = 12) { addr: u64, length: u32, lkey: u32 }

    ibv_send_wr (128, opcode = 28, imm_data = 36, wr = 40, remote_srqn = 72, bind_mw = 80) {
        wr_id: u64,
        next: u64,
        sg_list: u64,
        num_sge: i32,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        /// A union. RDMA: address, key. Atomics: address, `compare_add`, `swap`, key.
        wr: [u64; 4],
        remote_srqn: u32,
        _padding: u32,
        bind_mw: [u64; 6],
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
        _padding: u16,
    }
}

impl ibv_send_wr {
    /// `compare_add` and `swap`, if this is an atomic.
    pub fn operands(&self) -> [u64; 2] {
        [self.wr[1], self.wr[2]]
    }
}
