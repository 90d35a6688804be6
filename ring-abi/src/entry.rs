//! The formats of WQEs and CQEs in the rings.
//!
//! A WQE is a [`Head`] followed by a body. The body holds the [`Operands`], if the work request has
//! any, and then either SGEs or inline data. Its first 32 bytes share the head's slot.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::verbs::{ibv_sge, ibv_wc, layout, send_flags, wr_opcode};

/// The most scatter/gather elements in a request.
pub const MAX_SGE: u32 = 32;
/// The most inline bytes in a request.
pub const MAX_INLINE: u32 = 1024;
/// Words of a [`Head`].
pub const HEAD_WORDS: usize = 4;
/// Words of the largest request.
pub const MAX_REQUEST_WORDS: usize = HEAD_WORDS + 1 + MAX_INLINE as usize / 8;
/// In [`Head::flags`]: a hint that many work requests are outstanding, so the worker may pause
/// briefly to collect a batch at no cost.
pub const STREAMING: u8 = 1 << 7;
/// In [`Head::flags`]: the body begins with a word that holds an XRC shared receive queue's number.
pub const TO_SHARED_QUEUE: u8 = 1 << 6;

const _: () = assert!(MAX_SGE as usize * size_of::<ibv_sge>() <= MAX_INLINE as usize);

/// The fixed part of a send or receive request. A receive uses only `body_len`, `wr_id` and the
/// [`STREAMING`] flag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    /// An `IBV_WR_*` opcode.
    pub opcode: u8,
    /// `IBV_SEND_*` flags, [`TO_SHARED_QUEUE`] and [`STREAMING`].
    pub flags: u8,
    /// Bytes in the body.
    pub body_len: u16,
    /// Comes back in the completion. The host gives it no meaning.
    pub wr_id: u64,
    /// The target of a write, read, atomic or bind. For a UD send, the Q_Key in the high half and
    /// the address handle's number in the low half.
    pub remote_addr: u64,
    /// The key for `remote_addr`. For a UD send, the number of the destination queue pair.
    pub rkey: u32,
    /// Immediate data in network byte order, the key to invalidate, or the local key of the
    /// region to bind to.
    pub imm_data: u32,
}

impl Head {
    /// The head in its slot format. The low half of the first word is left for the ring's stamp.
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

    /// Whether the request is an atomic or a bind, which have [`Operands::values`].
    #[inline(always)]
    pub fn has_values(self) -> bool {
        use wr_opcode::{ATOMIC_CMP_AND_SWP, ATOMIC_FETCH_AND_ADD, BIND_MW};
        matches!(self.opcode.into(), ATOMIC_CMP_AND_SWP | ATOMIC_FETCH_AND_ADD | BIND_MW)
    }

    /// Bytes of [`Operands`] at the start of the body.
    #[inline(always)]
    pub fn operands_len(self) -> usize {
        8 * usize::from(self.flags & TO_SHARED_QUEUE != 0) + 16 * usize::from(self.has_values())
    }

    /// Whether the request is a [`Plain`] one.
    #[inline(always)]
    pub fn is_plain(self) -> bool {
        let odd = send_flags::INLINE as u8 | TO_SHARED_QUEUE;
        usize::from(self.body_len) == size_of::<ibv_sge>()
            && self.flags & odd == 0
            && !self.has_values()
    }

    /// Words of the body that do not fit in the first slot.
    #[inline(always)]
    pub fn extra_words(self) -> usize {
        usize::from(self.body_len).div_ceil(8).saturating_sub(8 - HEAD_WORDS)
    }

    /// The slots that the request takes in a ring.
    #[inline(always)]
    pub fn slots(self) -> u32 {
        crate::ring::slots_for(self.extra_words())
    }
}

/// The commonest kind of WQE, as it lies in its slot: a [`Head`] and one SGE, with no operands and
/// no inline data.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
#[allow(missing_docs, reason = "the fields are those of `Head`")]
pub struct Plain {
    stamp: u32,
    pub opcode: u8,
    pub flags: u8,
    pub body_len: u16,
    pub wr_id: u64,
    pub remote_addr: u64,
    pub rkey: u32,
    pub imm_data: u32,
    pub sge: ibv_sge,
    unused: [u64; 2],
}
layout!(Plain, 64, opcode = 4, sge = 32);

/// What some requests need beyond their head, in the order of the body.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Operands {
    /// The number of the XRC SRQ. It takes one word, and is present only with [`TO_SHARED_QUEUE`].
    pub shared_queue: u32,
    /// Two words. For an atomic, `compare_add` and `swap`. For a bind, the length, and then a word
    /// with a key of the memory window in its high half and the access flags in its low half.
    pub values: [u64; 2],
}

impl From<[u64; 2]> for Operands {
    #[inline(always)]
    fn from(values: [u64; 2]) -> Self {
        Self { shared_queue: 0, values }
    }
}

/// One slot of a completion ring.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Completion {
    /// As an adapter returns it: not zero if the requester asked for a solicited event. In a ring,
    /// this field holds the stamp instead.
    pub solicited: u32,
    /// The tag of the flow rule that steered the packet, if the queue was created to report it.
    pub flow_tag: u32,
    /// The completion as verbs programs know it.
    pub wc: ibv_wc,
    /// The adapter's clock, if the queue was created to report it.
    pub timestamp: u64,
}
layout!(Completion, 64, wc = 8);

impl Completion {
    /// Whether this CQE only frees an SRQ slot, whose receive was taken by a queue pair that has
    /// since been reset or destroyed. Programs never see such a completion.
    #[inline(always)]
    pub fn is_orphan(&self) -> bool {
        self.wc.qp_num == 0
    }
}

impl From<ibv_wc> for Completion {
    #[inline(always)]
    fn from(wc: ibv_wc) -> Self {
        Self { wc, ..Self::default() }
    }
}

impl From<Completion> for ibv_wc {
    #[inline(always)]
    fn from(completion: Completion) -> Self {
        completion.wc
    }
}
