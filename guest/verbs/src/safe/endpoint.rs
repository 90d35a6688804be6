//! What two queue pairs must know of each other.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Error;

/// The address of a queue pair. Send it to the peer by any means, as bytes.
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
    /// Its wire format, which a peer on libibverbs can also use. Numbers are little-endian.
    ///
    /// | Offset | Content |
    /// |---|---|
    /// | 0 | The port's GID |
    /// | 16, 20 | `u32`: the queue pair's number, and the first packet sequence number that it sends |
    /// | 24 | `u16`: the LID, or zero on Ethernet |
    /// | 26, 27 | `u8`: the port's `IBV_MTU_*`, and how many reads and atomics it answers at once |
    /// | 28 | Four bytes of zero |
    pub fn to_bytes(self) -> [u8; 32] {
        zerocopy::transmute!(self)
    }

    /// The reverse of [`Endpoint::to_bytes`].
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        zerocopy::transmute!(bytes)
    }
}

impl TryFrom<&[u8]> for Endpoint {
    type Error = Error;

    fn try_from(bytes: &[u8]) -> Result<Self, Error> {
        bytes.try_into().map(Self::from_bytes).map_err(|_| Error::WrongLength)
    }
}
