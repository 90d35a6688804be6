//! The adapter's limits, and how it describes itself.

use verbring_abi::Errno;
use verbring_abi::entry::MAX_SGE;
use verbring_abi::verbs::{ibv_device_attr, ibv_device_attr_ex, qp_type, rx_hash_function};

use crate::ethernet::rss;
use crate::port::Port;

pub const MAX_QP: u32 = 1 << 15;
pub const MAX_QP_WR: u32 = 1 << 15;
pub const MAX_CQ: u32 = 1 << 16;
pub const MAX_CQE: u32 = 1 << 20;
pub const MAX_PD: u32 = 1 << 16;
/// Regions and windows together.
pub const MAX_MR: u32 = 1 << 18;
pub const MAX_SRQ: u32 = 1 << 14;
pub const MAX_AH: u32 = 1 << 18;
pub const MAX_GROUPS: usize = 256;
pub const MAX_TABLE_SIZE: u32 = 1 << 13;
pub const MAX_DATAGRAM: u32 = 4096;
pub const MAX_RD_ATOMIC: u8 = 16;
pub const MAX_MESSAGE: u32 = 1 << 31;
pub const DEFAULT_PKEY: u16 = 0xffff;
pub const PORT: u8 = 1;
/// `IBV_MTU_4096`.
pub const MAX_MTU: u32 = 5;

/// Checks a port number and a P_Key index. The adapter has one port, with one P_Key.
pub fn check_entry(port: u8, index: u32) -> Result<(), Errno> {
    if (port, index) == (PORT, 0) { Ok(()) } else { Err(Errno::EINVAL) }
}

pub fn device(port: Port) -> ibv_device_attr {
    const SYS_IMAGE_GUID: u32 = 1 << 11;
    const RC_RNR_NAK_GEN: u32 = 1 << 12;
    const CURR_QP_STATE_MOD: u32 = 1 << 7;
    const MEM_WINDOW: u32 = 1 << 17;
    const XRC: u32 = 1 << 20;
    const MEM_WINDOW_TYPE_2B: u32 = 1 << 24;
    const MANAGED_FLOW_STEERING: u32 = 1 << 29;
    const ATOMIC_HCA: u32 = 1;
    let guid = port.guid().to_be();
    let mut attr = ibv_device_attr {
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        max_qp: MAX_QP as i32,
        max_qp_wr: MAX_QP_WR as i32,
        device_cap_flags: SYS_IMAGE_GUID
            | RC_RNR_NAK_GEN
            | CURR_QP_STATE_MOD
            | MEM_WINDOW
            | XRC
            | MEM_WINDOW_TYPE_2B,
        max_sge: MAX_SGE as i32,
        max_sge_rd: MAX_SGE as i32,
        max_cq: MAX_CQ as i32,
        max_cqe: MAX_CQE as i32,
        max_mr: MAX_MR as i32,
        max_pd: MAX_PD as i32,
        max_qp_rd_atom: MAX_RD_ATOMIC.into(),
        max_qp_init_rd_atom: MAX_RD_ATOMIC.into(),
        max_res_rd_atom: i32::from(MAX_RD_ATOMIC) * MAX_QP as i32,
        atomic_cap: ATOMIC_HCA,
        max_mw: MAX_MR as i32,
        max_ah: MAX_AH as i32,
        max_srq: MAX_SRQ as i32,
        max_srq_wr: MAX_QP_WR as i32,
        max_srq_sge: MAX_SGE as i32,
        max_mcast_grp: MAX_GROUPS as i32,
        max_mcast_qp_attach: MAX_QP as i32,
        max_total_mcast_qp_attach: MAX_GROUPS as i32 * MAX_QP as i32,
        max_pkeys: 1,
        phys_port_cnt: 1,
        ..ibv_device_attr::default()
    };
    if port.is_ethernet {
        attr.device_cap_flags |= MANAGED_FLOW_STEERING;
    }
    let version = env!("CARGO_PKG_VERSION").as_bytes();
    attr.fw_ver[..version.len()].copy_from_slice(version);
    attr
}

pub fn extended_device(port: Port) -> ibv_device_attr_ex {
    const NANOSECONDS_IN_KHZ: u64 = 1_000_000;
    const CVLAN_STRIPPING: u32 = 1;
    let attr = ibv_device_attr_ex {
        orig_attr: device(port),
        completion_timestamp_mask: u64::MAX,
        hca_core_clock: NANOSECONDS_IN_KHZ,
        ..Default::default()
    };
    if !port.is_ethernet {
        return attr;
    }
    ibv_device_attr_ex {
        rss_supported_qpts: 1 << qp_type::RAW_PACKET,
        max_rwq_indirection_tables: MAX_QP,
        max_rwq_indirection_table_size: MAX_TABLE_SIZE,
        rx_hash_fields_mask: rss::FIELDS,
        rx_hash_function: rx_hash_function::TOEPLITZ.into(),
        max_wq_type_rq: MAX_QP,
        raw_packet_caps: CVLAN_STRIPPING,
        ..attr
    }
}
