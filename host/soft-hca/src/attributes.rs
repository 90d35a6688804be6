//! The adapter's limits, and how it describes itself.

use verbring_abi::Errno;
use verbring_abi::entry::MAX_SGE;
use verbring_abi::verbs::{
    ibv_ah_attr, ibv_device_attr, ibv_device_attr_ex, ibv_gid, ibv_port_attr, link_layer,
    port_state,
};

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
pub const MAX_DATAGRAM: u32 = 4096;
pub const MAX_RD_ATOMIC: u8 = 16;
pub const MAX_MESSAGE: u32 = 1 << 31;
pub const DEFAULT_PKEY: u16 = 0xffff;
pub const PORT: u8 = 1;
/// `IBV_MTU_4096`.
pub const MAX_MTU: u32 = 5;

const LINK_LOCAL: u128 = 0xfe80 << 112;
/// A locally administered EUI-64, whose low bits are the LID.
const GUID_BASE: u64 = 0x0276_6272_0000_0000;

/// There is one port, with one GID and one P_Key.
pub fn check_entry(port: u8, index: u32) -> Result<(), Errno> {
    if (port, index) == (PORT, 0) { Ok(()) } else { Err(Errno::EINVAL) }
}

pub fn gid(lid: u16) -> ibv_gid {
    ibv_gid { raw: (LINK_LOCAL | u128::from(GUID_BASE | u64::from(lid))).to_be_bytes() }
}

pub fn is_valid(address: &ibv_ah_attr) -> bool {
    address.port_num == PORT && (address.is_global == 0 || address.grh.sgid_index == 0)
}

/// The LID that an address leads to. Zero leads nowhere.
pub fn destination(address: &ibv_ah_attr) -> u16 {
    let named = u128::from_be_bytes(address.grh.dgid.raw) as u16;
    let by_gid = address.dlid == 0 && address.is_global != 0 && address.grh.dgid == gid(named);
    if by_gid { named } else { address.dlid }
}

pub fn device(lid: u16) -> ibv_device_attr {
    const SYS_IMAGE_GUID: u32 = 1 << 11;
    const RC_RNR_NAK_GEN: u32 = 1 << 12;
    const CURR_QP_STATE_MOD: u32 = 1 << 7;
    const MEM_WINDOW: u32 = 1 << 17;
    const XRC: u32 = 1 << 20;
    const MEM_WINDOW_TYPE_2B: u32 = 1 << 24;
    const ATOMIC_HCA: u32 = 1;
    let guid = (GUID_BASE | u64::from(lid)).to_be();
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
    let version = env!("CARGO_PKG_VERSION").as_bytes();
    attr.fw_ver[..version.len()].copy_from_slice(version);
    attr
}

pub fn extended_device(lid: u16) -> ibv_device_attr_ex {
    const NANOSECONDS_IN_KHZ: u64 = 1_000_000;
    let (completion_timestamp_mask, hca_core_clock) = (u64::MAX, NANOSECONDS_IN_KHZ);
    ibv_device_attr_ex {
        orig_attr: device(lid),
        completion_timestamp_mask,
        hca_core_clock,
        ..Default::default()
    }
}

pub fn port(lid: u16) -> ibv_port_attr {
    const LINK_UP: u8 = 5;
    // 4X EDR. There is no link; Open MPI only wants a width and speed that it knows.
    const WIDTH: u8 = 2;
    const SPEED: u8 = 32;
    ibv_port_attr {
        state: port_state::ACTIVE,
        max_mtu: MAX_MTU,
        active_mtu: MAX_MTU,
        gid_tbl_len: 2,
        max_msg_sz: MAX_MESSAGE,
        pkey_tbl_len: 1,
        lid,
        max_vl_num: 1,
        active_width: WIDTH,
        active_speed: SPEED,
        phys_state: LINK_UP,
        link_layer: link_layer::INFINIBAND as u8,
        ..ibv_port_attr::default()
    }
}
