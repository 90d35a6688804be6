//! The I/O ports and their argument blocks.
//!
//! To call a verb, a guest fills a packed argument block and writes the block's 32-bit
//! guest-physical address to the verb's port. The host stores the result directly after the
//! arguments.
//!
//! A pointer in a legacy block is a *legacy pointer*: a guest-physical address plus the constant
//! `window_base`, which has nothing to do with memory windows. The host keeps a copy of each object's
//! C structure in the *pool*, an area of guest memory, and the object's handle is the legacy pointer
//! to that copy. In extension blocks, the addresses of rings, boards, the pool and extents are
//! plain guest-physical addresses.
#![allow(missing_docs, reason = "fields are named after the arguments of the C verbs")]

mod map;
mod table;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use map::PortMap;
pub use table::*;

/// Wakes sleeping workers. The value is ignored.
pub const DOORBELL: u16 = 0x6a0;
/// The wait exit: the vCPU's thread does the workers' job for a bounded time. The value is ignored.
pub const WAIT: u16 = 0x6a1;

/// Calls any verb, even one whose port range is switched off. The value is the guest-physical
/// address of a word that holds the verb's usual port number. The argument block follows that word.
pub const ANY_VERB: u16 = 0x6bf;
/// [`ANY_VERB`] for memory above 4 GiB: the value is the word's address in units of [`PAGE`]. A
/// call is still a single write, so calls from different vCPUs or threads cannot be mixed up.
pub const ANY_VERB_BY_PAGE: u16 = 0x6be;
/// The unit of [`ANY_VERB_BY_PAGE`], which thus reaches the first 16 TiB.
pub const PAGE: u64 = 4 << 10;

/// A guest stores this in the result field before calling a verb that returns a pointer, to get a
/// negated error number on failure. Otherwise a failure gives null, as legacy guests expect.
pub const WANT_ERRNO: u64 = u64::from_le_bytes(*b"errno?\0\xa5");

/// Bits of [`Offer::features`] and [`Enable::features`].
pub mod feature {
    /// The data path may use rings.
    pub const RINGS: u64 = 1 << 0;
    /// [`Fencing::Host`](crate::handshake::Fencing::Host).
    pub const HOST_FENCING: u64 = 1 << 1;
    /// The guest itself waits for events and for their acknowledgement. Fetching an event therefore
    /// never blocks in the host, and no event is acknowledged through a port.
    pub const GUEST_WAITS: u64 = 1 << 2;
    /// The adapter cannot see receive WQEs that are still in a ring, so a message may arrive before
    /// its receive is posted. Each time a receive ring is marked, the host answers with a
    /// [receipt](crate::ring::Producer::has_receipt) once it has posted the WQEs. The guest waits
    /// for that on queues where a late receive would lose a message.
    pub const RECEIPTS: u64 = 1 << 3;
    /// The guest awaits the receipt of every receive.
    pub const STRICT_RECEIVES: u64 = 1 << 4;
    /// The guest may carry messages to and from other guests [itself](crate::direct).
    pub const DIRECT: u64 = 1 << 5;
}

/// Values of [`AttachRing::kind`].
pub mod ring_kind {
    pub const SEND: u32 = 0;
    /// Of a queue pair, a shared receive queue or a work queue.
    pub const RECEIVE: u32 = 1;
    pub const COMPLETION: u32 = 2;
}

/// Bits of [`ReqNotifyCq::solicited_only`] for a queue that has a ring.
pub mod arming {
    pub const SOLICITED_ONLY: i32 = 1 << 0;
    /// The guest holds entries that it has taken from the ring and the program has yet to poll.
    pub const HOLDS_ENTRIES: i32 = 1 << 1;
    /// The guest holds CQEs that it made itself on the direct path, and that should raise an event.
    pub const HOLDS_NEWS: i32 = 1 << 2;
    /// The program has polled entries that the guest held, since the queue was last armed.
    pub const HAS_POLLED: i32 = 1 << 3;
}

/// The answer to [`Hello`]. It stays zeroed where there is no verbring device.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Offer {
    /// The lower of the two sides' versions.
    pub version: u32,
    /// The number of boards that [`Enable`] must bring.
    pub workers: u32,
    pub features: u64,
    /// Added to a guest-physical address, this gives its legacy pointer.
    pub window_base: u64,
    /// [`PortMap::early`], or zero.
    pub early_ports: u16,
    /// The `IBV_WR_*` opcodes that the adapter lacks, one bit each.
    pub missing_opcodes: u16,
    pub reserved: [u16; 2],
}

/// The answer to [`AttachRing`]. For a request ring, `worker` says which board to mark it on, and
/// `ring` which bit.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Attached {
    pub errno: i32,
    pub worker: u32,
    pub ring: u32,
}

/// The answer to [`MapPeer`].
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Mapped {
    pub errno: i32,
    /// The peer's number, which is never used for another.
    pub peer: u32,
    /// The index of its record in the control block.
    pub link: u32,
    pub lid: u32,
}

/// A physically contiguous part of a buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Extent {
    pub address: u64,
    pub len: u64,
}

/// The size of the pool that [`SetPoolAddress`] announces.
pub const LEGACY_POOL_LEN: u64 = 4 << 20;

/// The arguments of one verb.
pub trait Call: FromBytes + IntoBytes + Immutable + Copy {
    const VERB: Verb;
    /// What the host stores directly after the arguments.
    type Result: FromBytes + IntoBytes + Immutable + Copy;
}
