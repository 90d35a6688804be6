//! The objects that verbs return. `sync` stands for a `pthread_mutex_t` and a `pthread_cond_t`.

super::structures! {
    ibv_device (664, node_type = 16, name = 24, dev_name = 88) {
        ops: [u64; 2],
        node_type: i32,
        transport_type: i32,
        name: [u8; 64],
        dev_name: [u8; 64],
        dev_path: [u8; 256],
        ibdev_path: [u8; 256],
    }

    ibv_context (328, cmd_fd = 264, num_comp_vectors = 272, abi_compat = 320) {
        device: u64,
        ops: [u64; 32],
        cmd_fd: i32,
        async_fd: i32,
        num_comp_vectors: i32,
        _padding: u32,
        mutex: [u64; 5],
        abi_compat: u64,
    }

    ibv_pd (16, handle = 8) { context: u64, handle: u32, _padding: u32 }

    ibv_mr (48, length = 24, lkey = 36, rkey = 40) {
        context: u64,
        pd: u64,
        addr: u64,
        length: u64,
        handle: u32,
        lkey: u32,
        rkey: u32,
        _padding: u32,
    }

    ibv_cq (128, cqe = 28, comp_events_completed = 120) {
        context: u64,
        channel: u64,
        cq_context: u64,
        handle: u32,
        cqe: i32,
        sync: [u64; 11],
        comp_events_completed: u32,
        async_events_completed: u32,
    }

    ibv_qp (160, qp_num = 52, state = 56, events_completed = 152) {
        context: u64,
        qp_context: u64,
        pd: u64,
        send_cq: u64,
        recv_cq: u64,
        srq: u64,
        handle: u32,
        qp_num: u32,
        state: u32,
        qp_type: u32,
        sync: [u64; 11],
        events_completed: u32,
        _padding: u32,
    }

    ibv_comp_channel (16) { context: u64, fd: i32, refcnt: i32 }

    /// The part that every version has. The functions of the C library follow it.
    ibv_cq_ex (144, status = 132) { cq: ibv_cq, comp_mask: u32, status: u32, wr_id: u64 }

    ibv_srq (128, events_completed = 120) {
        context: u64,
        srq_context: u64,
        pd: u64,
        handle: u32,
        _padding: u32,
        sync: [u64; 11],
        events_completed: u32,
        _tail: u32,
    }

    ibv_xrcd (8) { context: u64 }

    ibv_mw (32, rkey = 16) { context: u64, pd: u64, rkey: u32, handle: u32, mw_type: u32, _padding: u32 }

    ibv_ah (24, handle = 16) { context: u64, pd: u64, handle: u32, _padding: u32 }

    ibv_wq (152, wq_num = 32, post_recv = 48, events_completed = 144) {
        context: u64,
        wq_context: u64,
        pd: u64,
        cq: u64,
        wq_num: u32,
        handle: u32,
        state: u32,
        wq_type: u32,
        post_recv: u64,
        sync: [u64; 11],
        events_completed: u32,
        comp_mask: u32,
    }

    ibv_rwq_ind_table (24) { context: u64, ind_tbl_handle: u32, ind_tbl_num: u32, comp_mask: u32, _padding: u32 }

    ibv_flow (24, context = 8) { comp_mask: u32, _padding: u32, context: u64, handle: u32, _tail: u32 }
}
