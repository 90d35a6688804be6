//! The messages between two connection managers. They are untrusted: a peer may put anything into
//! any field.

use verbring_abi::Errno;
use verbring_abi::verbs::cm::{rdma_ucm_conn_param, sockaddr_in6};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::require;
use super::route::Station;

/// InfiniBand's REQ, REP, RTU, REJ, DREQ and DREP. Datagram services use the first two and REJ.
pub mod kind {
    pub const REQUEST: u8 = 1;
    pub const REPLY: u8 = 2;
    pub const READY: u8 = 3;
    pub const REJECT: u8 = 4;
    pub const DISCONNECT: u8 = 5;
    pub const DISCONNECTED: u8 = 6;
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Message {
    pub kind: u8,
    pub reason: u8,
    /// The sender's port.
    pub station: Station,
    pub qp_type: u32,
    /// The starting PSN for the receiver's send queue.
    pub psn: u32,
    pub source: sockaddr_in6,
    pub destination: sockaddr_in6,
    pub param: rdma_ucm_conn_param,
}

impl Message {
    pub fn of_kind(kind: u8) -> Self {
        Self { kind, ..Self::default() }
    }

    pub fn rejection(reason: u8) -> Self {
        Self { reason, ..Self::of_kind(kind::REJECT) }
    }

    /// How much private data InfiniBand's message has room for, behind RDMA-CM's own header.
    fn room(&self, is_datagram: bool) -> u8 {
        match (self.kind, is_datagram) {
            (kind::REQUEST, false) => 56,
            (kind::REPLY, false) => 196,
            (_, false) => 148,
            (kind::REQUEST, true) => 180,
            (_, true) => 136,
        }
    }

    pub fn check_length(&self, is_datagram: bool) -> Result<(), Errno> {
        require(self.param.private_data_len <= self.room(is_datagram))
    }

    /// The parameters as the receiver sees them. `initiator_depth` and `responder_resources` are
    /// swapped, each field is cut to its width in InfiniBand's message, and the private data has
    /// the full length that the message has room for.
    pub fn as_received(&self, is_datagram: bool) -> rdma_ucm_conn_param {
        let sent = &self.param;
        let private_data_len = self.room(is_datagram);
        let mut private_data = sent.private_data;
        private_data[private_data_len.into()..].fill(0);
        rdma_ucm_conn_param {
            qp_num: sent.qp_num & 0xff_ffff,
            private_data,
            private_data_len,
            srq: (sent.srq != 0).into(),
            responder_resources: sent.initiator_depth,
            initiator_depth: sent.responder_resources,
            flow_control: sent.flow_control & 1,
            retry_count: if self.kind == kind::REQUEST { sent.retry_count.min(7) } else { 0 },
            rnr_retry_count: sent.rnr_retry_count.min(7),
            ..Default::default()
        }
    }
}
