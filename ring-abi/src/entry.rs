//! What the slots of the rings hold.
//!
//! A request is a [`Head`] and a body: the operands of an atomic, if it is one, and then either
//! scatter/gather elements or inline bytes. The first 32 bytes of the body share the head's slot.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::verbs::{ibv_sge, ibv_wc, layout, send_flags};

/// The most scatter/gather elements in a request.
pub const MAX_SGE: u32 = 32;
/// The most inline bytes in a request.
pub const MAX_INLINE: u32 = 1024;
/// Words of a [`Head`].
pub const HEAD_WORDS: usize = 4;
/// Words of the largest request.
pub const MAX_REQUEST_WORDS: usize = HEAD_WORDS + MAX_INLINE as usize / 8;
/// In [`Head::flags`]: many requests are outstanding, so a short pause for a batch costs nothing.
pub const STREAMING: u8 = 1 << 7;

const _: () = assert!(MAX_SGE as usize * size_of::<ibv_sge>() <= MAX_INLINE as usize);

/// The fixed part of a send or receive request. A receive uses only `body_len`, `wr_id` and the
/// [`STREAMING`] flag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    /// An `IBV_WR_*` opcode.
    pub opcode: u8,
    /// `IBV_SEND_*` flags, and [`STREAMING`].
    pub flags: u8,
    /// Bytes in the body.
    pub body_len: u16,
    /// Comes back in the completion. The host gives it no meaning.
    pub wr_id: u64,
    /// The target of a write, read or atomic.
    pub remote_addr: u64,
    /// The key to `remote_addr`.
    pub rkey: u32,
    /// Immediate data, in network byte order.
    pub imm_data: u32,
}

impl Head {
    /// The head as it lies in a slot. The low half of the first word belongs to the ring.
    #[inline(always)]
    pub fn to_words(self) -> [u64; HEAD_WORDS] {
        [
            u64::from(self.opcode) << 32
                | u64::from(self.flags) << 40
                | u64::from(self.body_len) << 48,
            self.wr_id,
            self.remote_addr,
            u64::from(self.rkey) | u64::from(self.imm_data) << 32,
        ]
    }

    /// The reverse of [`Head::to_words`].
    #[inline(always)]
    pub fn from_words([first, wr_id, remote_addr, keys]: [u64; HEAD_WORDS]) -> Self {
        Self {
            opcode: (first >> 32) as u8,
            flags: (first >> 40) as u8,
            body_len: (first >> 48) as u16,
            wr_id,
            remote_addr,
            rkey: keys as u32,
            imm_data: (keys >> 32) as u32,
        }
    }

    /// Whether the body ends in data, not in scatter/gather elements.
    #[inline(always)]
    pub fn is_inline(self) -> bool {
        u32::from(self.flags) & send_flags::INLINE != 0
    }

    /// Words of the body that do not fit in the first slot.
    #[inline(always)]
    pub fn extra_words(self) -> usize {
        usize::from(self.body_len).div_ceil(8).saturating_sub(8 - HEAD_WORDS)
    }
}

/// One slot of a completion ring.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Completion {
    stamp: u64,
    /// The completion as verbs programs know it.
    pub wc: ibv_wc,
    reserved: u64,
}
layout!(Completion, 64, wc = 8);

impl From<ibv_wc> for Completion {
    #[inline(always)]
    fn from(wc: ibv_wc) -> Self {
        Self { stamp: 0, wc, reserved: 0 }
    }
}
