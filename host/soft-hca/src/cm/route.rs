//! Routes between adapters, and the attributes that follow from them.

use std::net::{IpAddr, Ipv6Addr};

use verbring_abi::Errno;
use verbring_abi::verbs::cm::{
    ib_user_path_rec, ib_uverbs_qp_attr, port_space, rdma_ucm_query_route_resp, rdma_ucm_ud_param,
};
use verbring_abi::verbs::qp_attr_mask::*;
use verbring_abi::verbs::{
    access, ibv_ah_attr, ibv_gid, ibv_global_route, ibv_port_attr, link_layer, qp_state, qp_type,
};
use verbring_host::hca::Hca;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Identifier, State, random, require};
use crate::attributes::{DEFAULT_PKEY, PORT};
use crate::groups::{self, EVERY_QP};

/// `RDMA_UDP_QKEY`.
const UDP_QKEY: u32 = 0x0123_4567;
/// The Q_Key of IPoIB's broadcast group, as subnet managers set it.
const IPOIB_QKEY: u32 = 0x0b1b;
/// Both are exponents, for 4.096 µs times a power of two. The ACK timeout is twice the packet
/// lifetime, which makes it 67 ms.
const PACKET_LIFE_TIME: u8 = 13;
const ACK_TIMEOUT: u8 = PACKET_LIFE_TIME + 1;
/// A path record's selector for "exactly".
const EXACTLY: u8 = 2;
/// `IBV_RATE_100_GBPS`, which the port's width and speed give.
const RATE: u8 = 16;

/// The address of an adapter's port: its GID and LID.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Station {
    gid: [u8; 16],
    lid: u16,
}

impl Station {
    pub fn to_text(self) -> String {
        format!("{:x}.{:x}", self.lid, u128::from_be_bytes(self.gid))
    }

    pub fn from_text(text: &str) -> Option<Self> {
        let (lid, gid) = text.split_once('.')?;
        let gid = u128::from_str_radix(gid, 16).ok()?.to_be_bytes();
        Some(Self { gid, lid: u16::from_str_radix(lid, 16).ok()? })
    }
}

/// This adapter's port.
pub struct LocalPort {
    pub station: Station,
    attr: ibv_port_attr,
    node_guid: u64,
}

impl LocalPort {
    pub fn of(hca: &dyn Hca) -> Result<Self, Errno> {
        let attr = hca.query_port(PORT)?;
        let gid = hca.query_gid(PORT, 0)?.raw;
        let node_guid = hca.query_device()?.node_guid;
        Ok(Self { station: Station { gid, lid: attr.lid }, attr, node_guid })
    }

    /// The address vector for another port or a multicast group. This is the only code here that
    /// depends on the link layer.
    fn way_to(&self, remote: Station, identifier: &Identifier) -> ibv_ah_attr {
        let is_ethernet = u32::from(self.attr.link_layer) == link_layer::ETHERNET;
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: remote.gid },
            hop_limit: if is_ethernet { 64 } else { 1 },
            traffic_class: identifier.type_of_service,
            ..Default::default()
        };
        ibv_ah_attr {
            grh,
            dlid: if is_ethernet { 0 } else { remote.lid },
            is_global: (is_ethernet || groups::LIDS.contains(&remote.lid)).into(),
            port_num: PORT,
            ..Default::default()
        }
    }

    pub(super) fn describe(&self, identifier: &Identifier) -> rdma_ucm_query_route_resp {
        let mut route = rdma_ucm_query_route_resp {
            src_addr: identifier.source.map(Into::into).unwrap_or_default(),
            dst_addr: identifier.destination.map(Into::into).unwrap_or_default(),
            ..Default::default()
        };
        if !identifier.has_device() {
            return route;
        }
        let way = self.way_to(identifier.remote.unwrap_or(self.station), identifier);
        route.node_guid = self.node_guid;
        route.port_num = PORT;
        // A request for a datagram service carries no path.
        let is_passive = identifier.port.is_none();
        route.num_paths =
            (identifier.remote.is_some() && !(is_passive && identifier.is_datagram())).into();
        route.ib_route[0] = ib_user_path_rec {
            dgid: way.grh.dgid.raw,
            sgid: self.station.gid,
            dlid: way.dlid.to_be(),
            slid: self.station.lid.to_be(),
            reversible: 1,
            mtu: self.attr.active_mtu,
            pkey: DEFAULT_PKEY.to_be(),
            hop_limit: way.grh.hop_limit,
            traffic_class: way.grh.traffic_class,
            numb_path: 1,
            mtu_selector: EXACTLY,
            rate_selector: EXACTLY,
            rate: RATE,
            packet_life_time_selector: EXACTLY,
            packet_life_time: PACKET_LIFE_TIME,
            ..Default::default()
        };
        route
    }

    /// The address vector, queue pair number and Q_Key for sending datagrams to `remote`.
    pub(super) fn datagrams_to(
        &self,
        remote: Station,
        qp_num: u32,
        identifier: &Identifier,
    ) -> rdma_ucm_ud_param {
        let ah_attr = self.way_to(remote, identifier);
        let qkey = qkey(identifier);
        rdma_ucm_ud_param { qp_num, qkey, ah_attr, ..Default::default() }
    }

    /// The datagram parameters for a multicast group. Its LID is computed from its GID, so all
    /// members agree on it without a subnet manager.
    pub(super) fn group(
        &self,
        identifier: &Identifier,
        address: IpAddr,
    ) -> Result<rdma_ucm_ud_param, Errno> {
        let gid = group_gid(address, identifier.space)?;
        let lid = groups::LIDS.start() + (gid % groups::LIDS.len() as u128) as u16;
        Ok(self.datagrams_to(Station { gid: gid.to_be_bytes(), lid }, EVERY_QP, identifier))
    }

    /// The attributes for taking the identifier's queue pair to the state `to`.
    pub(super) fn qp_attr(
        &self,
        identifier: &Identifier,
        to: u32,
    ) -> Result<ib_uverbs_qp_attr, Errno> {
        use State::*;
        require(identifier.has_device())?;
        let mut attr = ib_uverbs_qp_attr { qp_state: to, port_num: PORT, ..Default::default() };
        attr.qp_attr_mask = STATE | PKEY_INDEX | PORT_NUM | ACCESS_FLAGS;
        if identifier.is_datagram() {
            attr.qp_attr_mask = STATE | PKEY_INDEX | PORT_NUM | QKEY;
            attr.qkey = qkey(identifier);
            return Ok(attr);
        }
        require(identifier.state != Listening)?;
        // The limits on RDMA reads and atomics come from the REP if there is one, else from the
        // REQ.
        let received = identifier.received.map(|message| message.as_received(false));
        let sent = identifier.sent.map(|message| message.param);
        let is_active = identifier.port.is_some();
        let (request, reply) = if is_active { (sent, received) } else { (received, sent) };
        let Some(request) = request else { return Ok(attr) };
        let terms = reply.unwrap_or(request);
        require(matches!(
            identifier.state,
            RequestSent | RequestReceived | ReplySent | ReplyReceived | Established
        ))?;
        if to == qp_state::INIT {
            let reads = access::REMOTE_READ | access::REMOTE_ATOMIC;
            attr.qp_access_flags =
                access::REMOTE_WRITE | if terms.responder_resources > 0 { reads } else { 0 };
            return Ok(attr);
        }
        let (message, peer) = identifier.received.zip(received).ok_or(Errno::EINVAL)?;
        attr.qp_attr_mask = STATE
            | match (to, identifier.qp_type) {
                (qp_state::RTR, qp_type::RC | qp_type::XRC_RECV) => RECEIVING | RESPONDING,
                (qp_state::RTR, _) => RECEIVING,
                (qp_state::RTS, qp_type::RC | qp_type::XRC_SEND) => SQ_PSN | TIMEOUT | REQUESTING,
                (qp_state::RTS, qp_type::XRC_RECV) => SQ_PSN | TIMEOUT,
                (qp_state::RTS, _) => SQ_PSN,
                _ => return Err(Errno::EINVAL),
            };
        Ok(ib_uverbs_qp_attr {
            ah_attr: self.way_to(message.station, identifier),
            path_mtu: self.attr.active_mtu,
            dest_qp_num: peer.qp_num,
            rq_psn: identifier.psn,
            sq_psn: message.psn & 0xff_ffff,
            max_dest_rd_atomic: terms.responder_resources,
            max_rd_atomic: terms.initiator_depth,
            retry_cnt: request.retry_count.min(7),
            rnr_retry: peer.rnr_retry_count,
            timeout: identifier.ack_timeout.unwrap_or(ACK_TIMEOUT),
            ..attr
        })
    }
}

const PORT_NUM: u32 = verbring_abi::verbs::qp_attr_mask::PORT;
const RECEIVING: u32 = AV | PATH_MTU | DEST_QPN | RQ_PSN;
const RESPONDING: u32 = MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER;
const REQUESTING: u32 = RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC;

fn qkey(identifier: &Identifier) -> u32 {
    if identifier.space == port_space::IPOIB { IPOIB_QKEY } else { UDP_QKEY }
}

/// The GID that RFC 4391 gives a group, with RDMA-CM's own signature in the UDP port space.
fn group_gid(address: IpAddr, space: u16) -> Result<u128, Errno> {
    /// The signature of the GIDs that a subnet manager assigns to a join with a wildcard address.
    const ASSIGNED: u16 = 0xa01b;
    let with = |signature: u16, low_bits: u128| {
        Ipv6Addr::new(0xff12, signature, DEFAULT_PKEY, 0, 0, 0, 0, 0).to_bits() | low_bits
    };
    let protocol = if space == port_space::UDP { 0x01 } else { 0x1b };
    require(address.is_multicast() || address.is_unspecified())?;
    Ok(match address {
        _ if address.is_unspecified() => {
            with(ASSIGNED, u128::from(random()?) << 32 | u128::from(random()?))
        }
        IpAddr::V4(v4) => with(0x4000 | protocol, (v4.to_bits() & 0x0fff_ffff).into()),
        IpAddr::V6(v6) if v6.segments()[1] == ASSIGNED => v6.to_bits(),
        IpAddr::V6(v6) => with(0x6000 | protocol, v6.to_bits() & ((1 << 80) - 1)),
    })
}
