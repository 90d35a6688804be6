//! The messages in inboxes. They have the format of requests, with an envelope for a `wr_id`.

use verbring_abi::entry::{Head, TO_SHARED_QUEUE};
use verbring_abi::verbs::{qp_type, send_flags};

/// The opcode of a message that tells a responder of a request that broke its rules. The verdict
/// is in `rkey`.
pub const FAULT_NOTICE: u8 = 0xff;
/// The key of the element that precedes a message's list, and holds the epoch and the length.
pub const PULL_PREAMBLE: u32 = 0;

/// Only queue pairs of the same service reach each other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Service {
    Reliable,
    Unreliable,
    Datagram,
    Extended,
}

impl Service {
    pub fn of_type(kind: u32) -> Option<Self> {
        match kind {
            qp_type::RC => Some(Self::Reliable),
            qp_type::UC => Some(Self::Unreliable),
            qp_type::UD => Some(Self::Datagram),
            qp_type::XRC_SEND | qp_type::XRC_RECV => Some(Self::Extended),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn is_acknowledged(self) -> bool {
        matches!(self, Self::Reliable | Self::Extended)
    }
}

#[derive(Clone, Copy)]
pub struct Envelope {
    pub to: u32,
    pub from: u32,
    /// For a datagram, the service level.
    pub sequence: u16,
    /// Travels in the two lowest flags, which mean nothing to a receiver.
    pub service: Service,
}

impl Envelope {
    #[inline(always)]
    pub fn of(Head { wr_id: word, flags, .. }: Head) -> Self {
        use Service::{Datagram, Extended, Reliable, Unreliable};
        Self {
            to: (word >> 40) as u32,
            from: (word >> 16) as u32 & 0xff_ffff,
            sequence: word as u16,
            service: [Reliable, Unreliable, Datagram, Extended][usize::from(flags & 3)],
        }
    }

    /// The head of the message for the request `head`.
    #[inline(always)]
    pub fn around(self, head: Head) -> Head {
        let kept = (send_flags::SOLICITED | send_flags::INLINE) as u8 | TO_SHARED_QUEUE;
        let wr_id =
            u64::from(self.to) << 40 | u64::from(self.from) << 16 | u64::from(self.sequence);
        Head { wr_id, flags: head.flags & kept | self.service as u8, ..head }
    }
}
