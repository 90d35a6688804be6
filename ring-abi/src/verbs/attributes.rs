//! The attribute structures of the query, create and modify verbs.

super::structures! {
    ibv_device_attr (232, node_guid = 64, max_qp = 108, atomic_cap = 164, phys_port_cnt = 227) {
        fw_ver: [u8; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: i32,
        max_qp_wr: i32,
        device_cap_flags: u32,
        max_sge: i32,
        max_sge_rd: i32,
        max_cq: i32,
        max_cqe: i32,
        max_mr: i32,
        max_pd: i32,
        max_qp_rd_atom: i32,
        max_ee_rd_atom: i32,
        max_res_rd_atom: i32,
        max_qp_init_rd_atom: i32,
        max_ee_init_rd_atom: i32,
        atomic_cap: u32,
        max_ee: i32,
        max_rdd: i32,
        max_mw: i32,
        max_raw_ipv6_qp: i32,
        max_raw_ethy_qp: i32,
        max_mcast_grp: i32,
        max_mcast_qp_attach: i32,
        max_total_mcast_qp_attach: i32,
        max_ah: i32,
        max_fmr: i32,
        max_map_per_fmr: i32,
        max_srq: i32,
        max_srq_wr: i32,
        max_srq_sge: i32,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
        _padding: u32,
    }

    /// The 48 bytes that the legacy port and the exported `ibv_query_port` write.
    ibv_port_attr (48, lid = 34, link_layer = 46) {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: i32,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
    }

    #[repr(align(8))]
    ibv_gid (16) { raw: [u8; 16] }

    ibv_gid_entry (32, gid_type = 24) {
        gid: ibv_gid,
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }

    ibv_global_route (24, sgid_index = 20) {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        _padding: u8,
    }

    ibv_ah_attr (32, dlid = 24, port_num = 30) {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
        _padding: u8,
    }

    ibv_qp_cap (20) {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    ibv_qp_init_attr (64, cap = 32, qp_type = 52) {
        qp_context: u64,
        send_cq: u64,
        recv_cq: u64,
        srq: u64,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: i32,
        _padding: u32,
    }

    ibv_qp_attr (144, cap = 36, ah_attr = 56, pkey_index = 120, rate_limit = 136) {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        _padding: u8,
        rate_limit: u32,
        _tail: u32,
    }
}
