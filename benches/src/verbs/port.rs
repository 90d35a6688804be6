//! The port that the workload uses, and how it is addressed.

use anyhow::{Context, Result};
use verbring_abi::verbs::{gid_type, ibv_ah_attr, ibv_gid_entry, link_layer, port_state};

use super::Verbs;

#[derive(Clone, Copy)]
pub struct Port {
    /// The address of the port itself, for queue pairs that connect through loopback.
    pub address: ibv_ah_attr,
    pub mtu: u32,
}

impl Port {
    /// The adapter's first active port.
    pub fn find(verbs: &impl Verbs) -> Result<Self> {
        let mut ports = (1..=u8::MAX).map_while(|port| Some((port, verbs.query_port(port).ok()?)));
        let (port_num, attr) = ports
            .find(|(_, attr)| attr.state == port_state::ACTIVE)
            .context("the adapter has no active port")?;
        let mut address = ibv_ah_attr { dlid: attr.lid, port_num, ..Default::default() };
        if attr.link_layer == link_layer::ETHERNET as u8 {
            let table = 0..attr.gid_tbl_len.min(256) as u32;
            let entries = table.filter_map(|index| verbs.query_gid(port_num, index).ok());
            let own = entries.min_by_key(unusualness).context("the port has no GID")?;
            address.grh.dgid = own.gid;
            address.grh.sgid_index = own.gid_index as u8;
            address.grh.hop_limit = 1;
            address.is_global = 1;
        }
        Ok(Self { address, mtu: attr.active_mtu })
    }

    /// The port of another subject, given its LID. On RoCE every LID is zero, so the result is this
    /// same port.
    pub fn at(self, dlid: u16) -> Self {
        Self { address: ibv_ah_attr { dlid, ..self.address }, ..self }
    }
}

/// A sort key for GIDs that puts RoCE v2 over IPv4 first, because most sites use that.
fn unusualness(entry: &ibv_gid_entry) -> (bool, bool) {
    let ipv4 = std::net::Ipv6Addr::from(entry.gid.raw).to_ipv4_mapped();
    (entry.gid_type != gid_type::ROCE_V2, ipv4.is_none())
}
