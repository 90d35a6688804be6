//! What two queue pairs must know of each other.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The address of a queue pair. Take it to the peer by any means, as bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Endpoint {
    pub(super) gid: [u8; 16],
    pub(super) number: U32,
    pub(super) sequence: U32,
    /// Zero on Ethernet.
    pub(super) lid: U16,
    pub(super) mtu: u8,
    /// How many reads it can answer at once.
    pub(super) reads: u8,
    pub(super) reserved: [u8; 4],
}

impl Endpoint {
    /// Its form on the way.
    pub fn to_bytes(self) -> [u8; 32] {
        zerocopy::transmute!(self)
    }

    /// The reverse of [`Endpoint::to_bytes`].
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        zerocopy::transmute!(bytes)
    }
}
