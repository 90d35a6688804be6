//! The attributes of extended verbs, at the sizes of 2017 that the legacy ports carry. Later
//! versions of the structures only add fields at the end.

use super::{ibv_device_attr, ibv_qp_cap};

super::structures! {
    ibv_device_attr_ex (352, completion_timestamp_mask = 264, rx_hash_fields_mask = 312, raw_packet_caps = 344) {
        orig_attr: ibv_device_attr,
        comp_mask: u32,
        _padding: u32,
        odp_caps: [u64; 3],
        completion_timestamp_mask: u64,
        /// In kHz.
        hca_core_clock: u64,
        device_cap_flags_ex: u64,
        tso_caps: [u32; 2],
        rss_supported_qpts: u32,
        max_rwq_indirection_tables: u32,
        max_rwq_indirection_table_size: u32,
        _gap: u32,
        rx_hash_fields_mask: u64,
        /// One byte in C.
        rx_hash_function: u64,
        max_wq_type_rq: u32,
        packet_pacing_caps: [u32; 3],
        raw_packet_caps: u32,
        _tail: u32,
    }

    ibv_values_ex (24) { comp_mask: u32, _padding: u32, raw_clock: [u64; 2] }

    ibv_cq_init_attr_ex (48, wc_flags = 32) {
        cqe: u32,
        _padding: u32,
        cq_context: u64,
        channel: u64,
        comp_vector: u32,
        _gap: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
    }

    ibv_srq_attr (12) { max_wr: u32, max_sge: u32, srq_limit: u32 }

    ibv_srq_init_attr (24) { srq_context: u64, attr: ibv_srq_attr, _padding: u32 }

    ibv_srq_init_attr_ex (56, pd = 32) {
        srq_context: u64,
        attr: ibv_srq_attr,
        comp_mask: u32,
        srq_type: u32,
        _padding: u32,
        pd: u64,
        xrcd: u64,
        cq: u64,
    }

    ibv_xrcd_init_attr (12) { comp_mask: u32, fd: i32, oflags: i32 }

    ibv_rx_hash_conf (24, key = 8) { function: u8, key_len: u8, _padding: [u8; 6], key: u64, fields_mask: u64 }

    ibv_qp_init_attr_ex (128, comp_mask = 60, rwq_ind_tbl = 88, source_qpn = 120) {
        qp_context: u64,
        send_cq: u64,
        recv_cq: u64,
        srq: u64,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: i32,
        comp_mask: u32,
        pd: u64,
        xrcd: u64,
        create_flags: u32,
        max_tso_header: u16,
        _padding: u16,
        rwq_ind_tbl: u64,
        rx_hash_conf: ibv_rx_hash_conf,
        source_qpn: u32,
        _tail: u32,
    }

    ibv_qp_open_attr (32, qp_type = 24) { comp_mask: u32, qp_num: u32, xrcd: u64, qp_context: u64, qp_type: u32, _padding: u32 }

    ibv_wq_init_attr (48, pd = 24) {
        wq_context: u64,
        wq_type: u32,
        max_wr: u32,
        max_sge: u32,
        _padding: u32,
        pd: u64,
        cq: u64,
        comp_mask: u32,
        create_flags: u32,
    }

    ibv_wq_attr (20) { attr_mask: u32, wq_state: u32, curr_wq_state: u32, flags: u32, flags_mask: u32 }

    ibv_rwq_ind_table_init_attr (24) { log_ind_tbl_size: u32, _padding: u32, ind_tbl: u64, comp_mask: u32, _tail: u32 }

    /// `num_of_specs` specifications follow it, each beginning with an [`ibv_flow_spec`].
    ibv_flow_attr (20, num_of_specs = 12) {
        comp_mask: u32,
        flow_type: u32,
        size: u16,
        priority: u16,
        num_of_specs: u8,
        port: u8,
        _padding: u16,
        flags: u32,
    }

    /// `size` counts these six bytes too.
    #[repr(packed)]
    ibv_flow_spec (6) { spec_type: u32, size: u16 }
}
