//! The adapter's one port: how it describes itself, and where addresses lead.
//!
//! Adapters find each other by LID on both link layers. An Ethernet port hides its LID from
//! programs, and encodes it in its MAC address and its GIDs instead.

use std::net::{Ipv4Addr, Ipv6Addr};

use verbring_abi::Errno;
use verbring_abi::verbs::{
    gid_type, ibv_ah_attr, ibv_gid, ibv_gid_entry, ibv_port_attr, link_layer, port_state,
};

use crate::attributes::{MAX_MESSAGE, MAX_MTU, PORT};
use crate::groups;

/// A MAC address.
pub type Mac = [u8; 6];

const LINK_LOCAL: u128 = 0xfe80 << 112;
/// The first four bytes of a port's locally administered MAC address. The last two are the LID.
const MAC_PREFIX: [u8; 4] = [0x02, 0x76, 0x62, 0x72];
/// Linux gives its loopback interface this index in every network namespace.
const LOOPBACK_INDEX: u32 = 1;

#[derive(Clone, Copy)]
pub struct Port {
    pub lid: u16,
    pub is_ethernet: bool,
}

/// The LID of the port that has this MAC address as its own.
pub fn owner_of(mac: Mac) -> Option<u16> {
    let [prefix @ .., high, low] = mac;
    let lid = u16::from_be_bytes([high, low]);
    (prefix == MAC_PREFIX && !groups::LIDS.contains(&lid)).then_some(lid)
}

/// The IPv4 address in an IPv4-mapped GID.
pub fn ipv4(gid: ibv_gid) -> Option<Ipv4Addr> {
    Ipv6Addr::from(gid.raw).to_ipv4_mapped()
}

pub fn is_multicast(gid: ibv_gid) -> bool {
    Ipv6Addr::from(gid.raw).to_canonical().is_multicast()
}

impl Port {
    pub fn mac(self) -> Mac {
        let [a, b, c, d] = MAC_PREFIX;
        let [high, low] = self.lid.to_be_bytes();
        [a, b, c, d, high, low]
    }

    /// A locally administered EUI-64. On Ethernet it is made from the MAC address, as for IPv6.
    pub fn guid(self) -> u64 {
        let [a, b, c, d, high, low] = self.mac();
        u64::from_be_bytes(match self.is_ethernet {
            true => [a ^ 2, b, c, 0xff, 0xfe, d, high, low],
            false => [a, b, c, d, 0, 0, high, low],
        })
    }

    /// The LID as programs see it.
    pub fn shown_lid(self) -> u16 {
        if self.is_ethernet { 0 } else { self.lid }
    }

    /// An entry of the GID table, unless it is empty. Every GID ends in the LID.
    pub fn gid(self, index: u32) -> Option<ibv_gid> {
        let [high, low] = self.lid.to_be_bytes();
        let address = match (self.is_ethernet, index) {
            (_, 0) => Ipv6Addr::from(LINK_LOCAL | u128::from(self.guid())),
            // A loopback address, so that a program that uses it with a socket stays on this
            // machine.
            (true, 1) => Ipv4Addr::new(127, 118, high, low).to_ipv6_mapped(),
            _ => return None,
        };
        Some(ibv_gid { raw: address.octets() })
    }

    pub fn gid_entry(self, gid_index: u32) -> Result<ibv_gid_entry, Errno> {
        let gid = self.gid(gid_index).ok_or(Errno::ENODATA)?;
        let (gid_type, ndev_ifindex) =
            if self.is_ethernet { (gid_type::ROCE_V2, LOOPBACK_INDEX) } else { (gid_type::IB, 0) };
        Ok(ibv_gid_entry { gid, gid_index, port_num: PORT.into(), gid_type, ndev_ifindex })
    }

    /// The LID of the port, on this link layer, whose GID at `index` would be `gid`.
    fn lid_in(self, gid: ibv_gid, index: u32) -> Option<u16> {
        let lid = u128::from_be_bytes(gid.raw) as u16;
        (Self { lid, ..self }.gid(index) == Some(gid)).then_some(lid)
    }

    /// The LID that an address leads to. On InfiniBand that may be zero, which leads nowhere.
    pub fn destination(self, address: &ibv_ah_attr) -> Result<u16, Errno> {
        let route = (address.is_global != 0).then_some(address.grh);
        let has_source = route.is_none_or(|route| self.gid(route.sgid_index.into()).is_some());
        if address.port_num != PORT || !has_source {
            return Err(Errno::EINVAL);
        }
        if !self.is_ethernet {
            let by_gid = route.filter(|_| address.dlid == 0);
            return Ok(by_gid.and_then(|route| self.lid_in(route.dgid, 0)).unwrap_or(address.dlid));
        }
        // RoCE needs a global route, from and to addresses of the same IP version.
        let route = route.ok_or(Errno::EINVAL)?;
        let index = u32::from(ipv4(route.dgid).is_some());
        if index != u32::from(route.sgid_index) {
            return Err(Errno::EINVAL);
        }
        if is_multicast(route.dgid) {
            return Ok(self.group_lid(address.dlid));
        }
        let unicast = self.lid_in(route.dgid, index).filter(|lid| !groups::LIDS.contains(lid));
        unicast.ok_or(Errno::EHOSTUNREACH)
    }

    /// The LID to use for a multicast group for which a program gave `lid`. On Ethernet only the
    /// GID identifies a group, so all have the same LID.
    pub fn group_lid(self, lid: u16) -> u16 {
        if self.is_ethernet { *groups::LIDS.start() } else { lid }
    }

    pub fn attributes(self) -> ibv_port_attr {
        const LINK_UP: u8 = 5;
        const IP_BASED_GIDS: u32 = 1 << 26;
        const GRH_REQUIRED: u8 = 1;
        // 4X EDR. There is no link; Open MPI only wants a width and speed that it knows.
        const WIDTH: u8 = 2;
        const SPEED: u8 = 32;
        let infiniband = ibv_port_attr {
            state: port_state::ACTIVE,
            max_mtu: MAX_MTU,
            active_mtu: MAX_MTU,
            // The last entry is empty, as most of a real port's are.
            gid_tbl_len: if self.is_ethernet { 3 } else { 2 },
            max_msg_sz: MAX_MESSAGE,
            pkey_tbl_len: 1,
            lid: self.shown_lid(),
            max_vl_num: 1,
            active_width: WIDTH,
            active_speed: SPEED,
            phys_state: LINK_UP,
            link_layer: link_layer::INFINIBAND as u8,
            ..ibv_port_attr::default()
        };
        if !self.is_ethernet {
            return infiniband;
        }
        ibv_port_attr {
            link_layer: link_layer::ETHERNET as u8,
            port_cap_flags: IP_BASED_GIDS,
            flags: GRH_REQUIRED,
            ..infiniband
        }
    }
}
