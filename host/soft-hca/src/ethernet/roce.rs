//! The IP header that RoCE v2 puts in a datagram's receive, in place of a global route header.
//!
//! An IPv6 header has the layout of a GRH. An IPv4 header takes the last 20 of the 40 bytes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_ah_attr, ibv_gid, ibv_global_route, ibv_grh};
use zerocopy::byteorder::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::attributes::PORT;
use crate::port::{Mac, Port, ipv4};

const UDP: u8 = 17;
const UDP_HEADER_LEN: u16 = 8;
const VERSION_4_WITHOUT_OPTIONS: u8 = 0x45;
const DONT_FRAGMENT: u16 = 1 << 14;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Ipv4Header {
    unused: [u8; 20],
    version: u8,
    tos: u8,
    total_len: U16,
    id: U16,
    fragment: U16,
    ttl: u8,
    protocol: u8,
    checksum: U16,
    source: [u8; 4],
    destination: [u8; 4],
}

impl Ipv4Header {
    /// The ones' complement sum, inverted. It is zero for a header whose checksum is right.
    fn checksum(&self) -> u16 {
        let words = self.as_bytes()[self.unused.len()..].as_chunks().0;
        let sum: u32 = words.iter().map(|word| u32::from(u16::from_be_bytes(*word))).sum();
        let folded = (sum & 0xffff) + (sum >> 16);
        !((folded + (folded >> 16)) as u16)
    }
}

/// Converts a datagram's GRH to the IP header that it has on RoCE v2.
pub fn ip_header(grh: ibv_grh) -> ibv_grh {
    let payload_len = u16::from_be(grh.paylen).wrapping_add(UDP_HEADER_LEN);
    let Some((source, destination)) = ipv4(grh.sgid).zip(ipv4(grh.dgid)) else {
        return ibv_grh { paylen: payload_len.to_be(), next_hdr: UDP, ..grh };
    };
    let mut header = Ipv4Header {
        version: VERSION_4_WITHOUT_OPTIONS,
        tos: (u32::from_be(grh.version_tclass_flow) >> 20) as u8,
        total_len: payload_len.wrapping_add(20).into(),
        fragment: DONT_FRAGMENT.into(),
        ttl: grh.hop_limit,
        protocol: UDP,
        source: source.octets(),
        destination: destination.octets(),
        ..Ipv4Header::default()
    };
    header.checksum = header.checksum().into();
    zerocopy::transmute!(header)
}

/// The address vector for replying to a datagram that came with the IP header `header`.
pub fn return_address(port: Port, header: ibv_grh) -> Result<ibv_ah_attr, Errno> {
    let first_word = u32::from_be(header.version_tclass_flow);
    let as_ipv4: Ipv4Header = zerocopy::transmute!(header);
    let mapped = |octets| ibv_gid { raw: Ipv4Addr::from(octets).to_ipv6_mapped().octets() };
    let (route, own) = if first_word >> 28 == 6 {
        let route = ibv_global_route {
            dgid: header.sgid,
            flow_label: first_word & 0xf_ffff,
            hop_limit: header.hop_limit,
            traffic_class: (first_word >> 20) as u8,
            ..ibv_global_route::default()
        };
        (route, header.dgid)
    } else if as_ipv4.version == VERSION_4_WITHOUT_OPTIONS && as_ipv4.checksum() == 0 {
        let route = ibv_global_route {
            dgid: mapped(as_ipv4.source),
            sgid_index: 1,
            hop_limit: as_ipv4.ttl,
            traffic_class: as_ipv4.tos,
            ..ibv_global_route::default()
        };
        (route, mapped(as_ipv4.destination))
    } else {
        return Err(Errno::EPROTONOSUPPORT);
    };
    if port.gid(route.sgid_index.into()) != Some(own) {
        return Err(Errno::ENOENT);
    }
    Ok(ibv_ah_attr { grh: route, is_global: 1, port_num: PORT, ..ibv_ah_attr::default() })
}

/// The MAC address that packets to `address` go to.
pub fn destination_mac(port: Port, address: &ibv_ah_attr) -> Result<Mac, Errno> {
    let lid = port.destination(address)?;
    let [.., a, b, c, d] = address.grh.dgid.raw;
    Ok(match Ipv6Addr::from(address.grh.dgid.raw).to_canonical() {
        IpAddr::V4(group) if group.is_multicast() => [0x01, 0x00, 0x5e, b & 0x7f, c, d],
        IpAddr::V6(group) if group.is_multicast() => [0x33, 0x33, a, b, c, d],
        _ => Port { lid, ..port }.mac(),
    })
}
