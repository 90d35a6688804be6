//! With the feature `rdma-sys`: our structures against its bindings, and the table that it fills.

#[allow(dead_code)]
#[path = "../src/library.rs"]
mod library;
#[allow(dead_code)]
#[path = "../src/operations.rs"]
mod operations;

use std::mem::offset_of;

use verbring_abi::verbs::{self, wc_fields};
use verbring_host::hca::{CqSpec, Hca};
use verbring_ibverbs::RealHca;

/// Each row has a structure, how its size compares with theirs, its padding, and all its other
/// fields, each with their name for it if that differs.
macro_rules! compare {
    ($($name:ident $size:tt [$($padding:ident),*] { $($field:ident $(= $($their:ident).+)?),* })*) => {$(
        let _leaves_no_field_out = |verbs::$name { $($padding: _,)* $($field: _),* }| ();
        assert!(size_of::<verbs::$name>() $size size_of::<rdma_sys::$name>(), stringify!($name));
        assert_eq!(align_of::<verbs::$name>(), align_of::<rdma_sys::$name>(), stringify!($name));
        $(assert_eq!(
            offset_of!(verbs::$name, $field),
            compare!(@theirs $name $field $($($their)+)?),
            stringify!($name.$field),
        );)*
    )*};
    (@theirs $name:ident $field:ident) => { offset_of!(rdma_sys::$name, $field) };
    (@theirs $name:ident $field:ident $($their:ident)+) => { offset_of!(rdma_sys::$name, $($their).+) };
}

/// A structure that is smaller than theirs has its size of 2017.
#[test]
#[rustfmt::skip]
fn every_structure_has_their_size_alignment_and_offsets() {
    compare! {
        ibv_device_attr == [_padding] { fw_ver, node_guid, sys_image_guid, max_mr_size,
            page_size_cap, vendor_id, vendor_part_id, hw_ver, max_qp, max_qp_wr, device_cap_flags,
            max_sge, max_sge_rd, max_cq, max_cqe, max_mr, max_pd, max_qp_rd_atom, max_ee_rd_atom,
            max_res_rd_atom, max_qp_init_rd_atom, max_ee_init_rd_atom, atomic_cap, max_ee, max_rdd,
            max_mw, max_raw_ipv6_qp, max_raw_ethy_qp, max_mcast_grp, max_mcast_qp_attach,
            max_total_mcast_qp_attach, max_ah, max_fmr, max_map_per_fmr, max_srq, max_srq_wr,
            max_srq_sge, max_pkeys, local_ca_ack_delay, phys_port_cnt }
        ibv_port_attr < [] { state, max_mtu, active_mtu, gid_tbl_len, port_cap_flags, max_msg_sz,
            bad_pkey_cntr, qkey_viol_cntr, pkey_tbl_len, lid, sm_lid, lmc, max_vl_num, sm_sl,
            subnet_timeout, init_type_reply, active_width, active_speed, phys_state, link_layer,
            flags }
        ibv_gid == [] { raw }
        ibv_gid_entry == [] { gid, gid_index, port_num, gid_type, ndev_ifindex }
        ibv_global_route == [_padding] { dgid, flow_label, sgid_index, hop_limit, traffic_class }
        ibv_ah_attr == [_padding] { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num }
        ibv_qp_cap == [] { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
        ibv_qp_init_attr == [_padding] { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all
            }
        ibv_qp_attr == [_padding, _tail] { qp_state, cur_qp_state, path_mtu, path_mig_state, qkey,
            rq_psn, sq_psn, dest_qp_num, qp_access_flags, cap, ah_attr, alt_ah_attr, pkey_index,
            alt_pkey_index, en_sqd_async_notify, sq_draining, max_rd_atomic, max_dest_rd_atomic,
            min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout,
            rate_limit }
        ibv_device_attr_ex < [_padding, _gap, _tail] { orig_attr, comp_mask, odp_caps,
            completion_timestamp_mask, hca_core_clock, device_cap_flags_ex, tso_caps,
            rss_supported_qpts=rss_caps.supported_qpts,
            max_rwq_indirection_tables=rss_caps.max_rwq_indirection_tables,
            max_rwq_indirection_table_size=rss_caps.max_rwq_indirection_table_size,
            rx_hash_fields_mask=rss_caps.rx_hash_fields_mask,
            rx_hash_function=rss_caps.rx_hash_function, max_wq_type_rq, packet_pacing_caps,
            raw_packet_caps }
        ibv_values_ex == [_padding] { comp_mask, raw_clock }
        ibv_cq_init_attr_ex < [_padding, _gap] { cqe, cq_context, channel, comp_vector, wc_flags,
            comp_mask, flags }
        ibv_srq_attr == [] { max_wr, max_sge, srq_limit }
        ibv_srq_init_attr == [_padding] { srq_context, attr }
        ibv_srq_init_attr_ex < [_padding] { srq_context, attr, comp_mask, srq_type, pd, xrcd, cq }
        ibv_xrcd_init_attr == [] { comp_mask, fd, oflags }
        ibv_rx_hash_conf == [_padding] { function=rx_hash_function, key_len=rx_hash_key_len,
            key=rx_hash_key, fields_mask=rx_hash_fields_mask }
        ibv_qp_init_attr_ex < [_padding, _tail] { qp_context, send_cq, recv_cq, srq, cap, qp_type,
            sq_sig_all, comp_mask, pd, xrcd, create_flags, max_tso_header, rwq_ind_tbl,
            rx_hash_conf, source_qpn }
        ibv_qp_open_attr == [_padding] { comp_mask, qp_num, xrcd, qp_context, qp_type }
        ibv_wq_init_attr == [_padding] { wq_context, wq_type, max_wr, max_sge, pd, cq, comp_mask,
            create_flags }
        ibv_wq_attr == [] { attr_mask, wq_state, curr_wq_state, flags, flags_mask }
        ibv_rwq_ind_table_init_attr == [_padding, _tail] { log_ind_tbl_size, ind_tbl, comp_mask }
        ibv_flow_attr == [_padding] { comp_mask, flow_type=type_, size, priority, num_of_specs,
            port, flags }
        ibv_device == [] { ops=_ops, node_type, transport_type, name, dev_name, dev_path, ibdev_path
            }
        ibv_context == [_padding] { device, ops, cmd_fd, async_fd, num_comp_vectors, mutex,
            abi_compat }
        ibv_pd == [_padding] { context, handle }
        ibv_mr == [_padding] { context, pd, addr, length, handle, lkey, rkey }
        ibv_cq == [] { context, channel, cq_context, handle, cqe, sync=mutex, comp_events_completed,
            async_events_completed }
        ibv_qp == [_padding] { context, qp_context, pd, send_cq, recv_cq, srq, handle, qp_num,
            state, qp_type, sync=mutex, events_completed }
        ibv_comp_channel == [] { context, fd, refcnt }
        ibv_cq_ex < [] { cq=context, comp_mask, status, wr_id }
        ibv_srq == [_padding, _tail] { context, srq_context, pd, handle, sync=mutex,
            events_completed }
        ibv_xrcd == [] { context }
        ibv_mw == [_padding] { context, pd, rkey, handle, mw_type=type_ }
        ibv_ah == [_padding] { context, pd, handle }
        ibv_wq == [] { context, wq_context, pd, cq, wq_num, handle, state, wq_type, post_recv,
            sync=mutex, events_completed, comp_mask }
        ibv_rwq_ind_table == [_padding] { context, ind_tbl_handle, ind_tbl_num, comp_mask }
        ibv_flow == [_padding, _tail] { comp_mask, context, handle }
        ibv_sge == [] { addr, length, lkey }
        ibv_send_wr == [_padding, _gap] { wr_id, next, sg_list, num_sge, opcode, send_flags,
            imm_data=imm_data_invalidated_rkey_union, wr, remote_srqn=qp_type,
            mw=bind_mw_tso_union.bind_mw.mw, mw_rkey=bind_mw_tso_union.bind_mw.rkey,
            bind_info=bind_mw_tso_union.bind_mw.bind_info }
        ibv_recv_wr == [_padding] { wr_id, next, sg_list, num_sge }
        ibv_wc == [cvlan] { wr_id, status, opcode, vendor_err, byte_len,
            imm_data=imm_data_invalidated_rkey_union, qp_num, src_qp, wc_flags, pkey_index, slid,
            sl, dlid_path_bits }
        ibv_mw_bind_info == [_padding] { mr, addr, length, mw_access_flags }
        ibv_mw_bind == [_padding] { wr_id, send_flags, bind_info }
        ibv_grh == [] { version_tclass_flow, paylen, next_hdr, hop_limit, sgid, dgid }
        ibv_async_event == [_padding] { element, event_type }
    }
}

/// Our table must match theirs from `$start` bytes on.
macro_rules! compare_table {
    ($ours:ty, $theirs:ty, $start:expr, $($field:ident)*) => {
        $(assert_eq!($start + offset_of!($ours, $field), offset_of!($theirs, $field));)*
    };
}

#[test]
fn every_function_of_a_provider_is_where_they_have_it() {
    use operations::{Basic, Extended, Polling};
    use rdma_sys::{ibv_context_ops, ibv_cq_ex, verbs_context};
    compare_table!(Basic, ibv_context_ops, 0,
        alloc_mw bind_mw dealloc_mw poll_cq req_notify_cq post_srq_recv post_send post_recv);
    let start = offset_of!(verbs_context, context) - size_of::<Extended>();
    compare_table!(Extended, verbs_context, start,
        destroy_rwq_ind_table create_rwq_ind_table destroy_wq modify_wq create_wq query_rt_values
        create_cq_ex query_device_ex ibv_destroy_flow ibv_create_flow open_qp create_qp_ex
        get_srq_num create_srq_ex open_xrcd close_xrcd sz);
    compare_table!(Polling, ibv_cq_ex, size_of::<verbs::ibv_cq_ex>(),
        start_poll next_poll end_poll read_opcode read_vendor_err read_byte_len read_imm_data
        read_qp_num read_src_qp read_wc_flags read_slid read_sl read_dlid_path_bits
        read_completion_ts read_cvlan read_flow_tag);
}

#[test]
fn a_grown_structure_has_room_for_all_of_theirs() {
    macro_rules! fit {
        ($($name:ident)*) => {
            [$(size_of::<library::Grown<verbs::$name>>() >= size_of::<rdma_sys::$name>()),*]
        };
    }
    let fits = fit!(ibv_port_attr ibv_cq_init_attr_ex ibv_qp_init_attr_ex ibv_srq_init_attr_ex);
    assert_eq!(fits, [true; 4]);
}

#[test]
fn the_linked_table_reaches_the_extended_verbs() {
    let names = RealHca::names().unwrap();
    if !verbring_testing::is_in_lab() {
        return;
    }
    assert!(names.iter().any(|name| name == "rxe0"), "{names:?}");
    let hca = RealHca::open("rxe0").unwrap();
    assert_eq!(hca.query_gid_entry(1, 1).map(|entry| entry.gid), hca.query_gid(1, 1));
    let mut spec = CqSpec::new(4);
    spec.fields = wc_fields::STANDARD;
    assert_eq!(hca.create_cq(&spec).unwrap().poll(&mut [Default::default()]), Ok(0));
}
