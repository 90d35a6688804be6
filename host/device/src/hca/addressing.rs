//! How an InfiniBand port is addressed.

use verbring_abi::Errno;
use verbring_abi::verbs::{
    gid_type, ibv_ah_attr, ibv_gid, ibv_gid_entry, ibv_global_route, ibv_grh, ibv_wc, wc_flags,
};

use super::Hca;

pub(super) fn gid_entry(
    hca: &(impl Hca + ?Sized),
    port: u8,
    gid_index: u32,
) -> Result<ibv_gid_entry, Errno> {
    let gid = hca.query_gid(port, gid_index)?;
    if gid == ibv_gid::default() {
        return Err(Errno::ENODATA);
    }
    let port_num = port.into();
    let gid_type = gid_type::IB;
    Ok(ibv_gid_entry { gid, gid_index, port_num, gid_type, ndev_ifindex: 0 })
}

/// [`Hca::return_address`] for an InfiniBand port.
pub fn infiniband_return_address(
    hca: &(impl Hca + ?Sized),
    port_num: u8,
    wc: &ibv_wc,
    header: &ibv_grh,
) -> Result<ibv_ah_attr, Errno> {
    let dlid = wc.slid;
    let sl = wc.sl;
    let src_path_bits = wc.dlid_path_bits;
    let attr = ibv_ah_attr { dlid, sl, src_path_bits, port_num, ..ibv_ah_attr::default() };
    let mut table = 0..hca.query_port(port_num)?.gid_tbl_len.min(256) as u32;
    if wc.wc_flags & wc_flags::GRH == 0 {
        return Ok(attr);
    }
    let own = table.find(|index| hca.query_gid(port_num, *index) == Ok(header.dgid));
    let first_word = u32::from_be(header.version_tclass_flow);
    let grh = ibv_global_route {
        dgid: header.sgid,
        flow_label: first_word & 0xf_ffff,
        sgid_index: own.ok_or(Errno::ENOENT)? as u8,
        hop_limit: u8::MAX,
        traffic_class: (first_word >> 20) as u8,
        _padding: 0,
    };
    Ok(ibv_ah_attr { grh, is_global: 1, ..attr })
}
