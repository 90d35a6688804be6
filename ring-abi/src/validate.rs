//! The checks that a verbs provider makes when a work request is posted. The guest makes them so
//! that errors come back from the call, and the host repeats them because it trusts no guest.

use zerocopy::IntoBytes;

use crate::Errno;
use crate::entry::{
    HEAD_WORDS, Head, MAX_INLINE, MAX_REQUEST_WORDS, MAX_SGE, Operands, STREAMING, TO_SHARED_QUEUE,
};
use crate::ring::slots_for;
use crate::verbs::wr_opcode::*;
use crate::verbs::{ibv_qp_cap, ibv_send_wr, ibv_sge, qp_type, send_flags};

const SGE_LEN: usize = size_of::<ibv_sge>();
/// The send flags that are passed on to every adapter. Providers ignore unknown flags, and so do
/// we.
const PASSED_FLAGS: u32 = send_flags::FENCE | send_flags::SIGNALED | send_flags::SOLICITED;

const MESSAGES: u32 = 1 << SEND | 1 << SEND_WITH_IMM;
const WRITES: u32 = 1 << RDMA_WRITE | 1 << RDMA_WRITE_WITH_IMM;
const ATOMICS: u32 = 1 << ATOMIC_CMP_AND_SWP | 1 << ATOMIC_FETCH_AND_ADD;
const LOCAL: u32 = 1 << LOCAL_INV | 1 << BIND_MW;
const RELIABLE: u32 = 1 << RDMA_READ | ATOMICS | 1 << SEND_WITH_INV | 1 << ATOMIC_WRITE;
const OUTBOUND: u32 = MESSAGES | WRITES | 1 << SEND_WITH_INV | 1 << ATOMIC_WRITE;

#[inline(always)]
fn among(set: u32, opcode: u32) -> bool {
    set.checked_shr(opcode).is_some_and(|bits| bits & 1 != 0)
}

/// A mask over the high half of a WQE's first word: opcode, flags and body length. It leaves out
/// `free_flags` and the opcode's low five bits, which `plain_opcodes` checks instead.
const fn plain_mask(free_flags: u8) -> u32 {
    !((free_flags as u32) << 8 | 31)
}

/// An object that a send request points to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference {
    /// The adapter knows it by its number.
    AddressHandle,
    /// The adapter knows it by any of its keys.
    Window,
    /// The adapter knows it by its local key.
    Region,
}

/// What one send or receive queue accepts. The default accepts nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rules {
    opcodes: u32,
    /// The opcodes that need no further check if the WQE has one SGE and no unusual flag.
    plain_opcodes: u32,
    /// The bits of opcode, flags and body length that have a fixed value in such a WQE.
    plain_mask: u32,
    /// The flags that a head may have, and those that it must.
    flags: (u8, u8),
    datagrams: bool,
    max_sge: usize,
    max_inline: usize,
}

impl Rules {
    /// The rules of the send queue of a queue pair of this `IBV_QPT_*` type.
    pub fn for_sends(kind: u32, cap: &ibv_qp_cap) -> Self {
        let (opcodes, extra_flags, required) = match kind {
            qp_type::RC => (MESSAGES | WRITES | LOCAL | RELIABLE, 0, 0),
            qp_type::XRC_SEND => (MESSAGES | WRITES | LOCAL | RELIABLE, 0, TO_SHARED_QUEUE),
            qp_type::UC => (MESSAGES | WRITES | LOCAL, 0, 0),
            qp_type::UD => (MESSAGES, send_flags::IP_CSUM, 0),
            qp_type::RAW_PACKET => (1 << SEND, send_flags::IP_CSUM, 0),
            _ => return Self::default(),
        };
        let plain = matches!(kind, qp_type::RC | qp_type::UC) && cap.max_send_sge > 0;
        let allowed = (PASSED_FLAGS | send_flags::INLINE | extra_flags) as u8 | STREAMING;
        Self {
            opcodes,
            plain_opcodes: if plain { opcodes & (MESSAGES | WRITES | 1 << RDMA_READ) } else { 0 },
            plain_mask: plain_mask(PASSED_FLAGS as u8 | STREAMING),
            flags: (allowed | required, required),
            datagrams: kind == qp_type::UD,
            max_sge: cap.max_send_sge.min(MAX_SGE) as usize,
            max_inline: cap.max_inline_data.min(MAX_INLINE) as usize,
        }
    }

    /// These rules, less the opcodes whose bits are set in `opcodes`.
    #[must_use]
    pub fn without(self, opcodes: u32) -> Self {
        Self {
            opcodes: self.opcodes & !opcodes,
            plain_opcodes: self.plain_opcodes & !opcodes,
            ..self
        }
    }

    /// The rules of a receive queue, whose requests all have opcode zero.
    pub fn for_receives(max_sge: u32) -> Self {
        let plain_opcodes = u32::from(max_sge > 0);
        let max_sge = max_sge.min(MAX_SGE) as usize;
        Self {
            opcodes: 1,
            plain_opcodes,
            plain_mask: plain_mask(STREAMING),
            flags: (STREAMING, 0),
            max_sge,
            ..Self::default()
        }
    }

    /// The opcodes that the queue accepts, one bit each.
    pub fn opcodes(&self) -> u32 {
        self.opcodes
    }

    /// The ring slots that the largest acceptable request takes.
    pub fn max_slots(&self) -> u32 {
        let data = self.max_inline.max(self.max_sge * SGE_LEN).max(2 * SGE_LEN);
        let body_len =
            (data + Head { flags: self.flags.1, ..Head::default() }.operands_len()) as u16;
        slots_for(Head { body_len, ..Head::default() }.extra_words())
    }

    /// Checks a request's `num_sge`, before its list is read.
    #[inline(always)]
    pub fn sge_count(&self, num_sge: i32) -> Result<usize, Errno> {
        usize::try_from(num_sge).ok().filter(|count| *count <= self.max_sge).ok_or(Errno::EINVAL)
    }

    /// How many SGEs of a send work request are in use. A bind or a local invalidate has none,
    /// whatever `num_sge` says, because programs leave it unset. Inline data may always come in one
    /// SGE, even if the queue allows none.
    #[inline(always)]
    pub fn send_sge_count(&self, wr: &ibv_send_wr) -> Result<usize, Errno> {
        match wr.num_sge {
            _ if among(LOCAL, wr.opcode) => Ok(0),
            1 if self.goes_inline(wr) => Ok(1),
            count => self.sge_count(count),
        }
    }

    /// The inline flag means nothing on a request that sends no data.
    #[inline(always)]
    fn goes_inline(&self, wr: &ibv_send_wr) -> bool {
        wr.send_flags & send_flags::INLINE != 0 && among(OUTBOUND, wr.opcode)
    }

    /// Checks a head. If it passes, the request fits in [`MAX_REQUEST_WORDS`].
    #[inline(always)]
    pub fn check(&self, head: Head) -> Result<(), Errno> {
        if self.allows_plain(head.to_words()[0]) || self.allows(head) {
            Ok(())
        } else {
            Err(Errno::EINVAL)
        }
    }

    /// Whether a request that begins with this word is [plain](Head::is_plain) and needs no further
    /// check. If not, it may still pass [`Rules::check`].
    #[inline(always)]
    pub fn allows_plain(&self, first_word: u64) -> bool {
        let shape = (first_word >> 32) as u32;
        shape & self.plain_mask == (SGE_LEN as u32) << 16
            && self.plain_opcodes >> (shape % 32) & 1 != 0
    }

    #[inline]
    fn allows(&self, head: Head) -> bool {
        let opcode = u32::from(head.opcode);
        let (allowed, required) = self.flags;
        let Some(len) = usize::from(head.body_len).checked_sub(head.operands_len()) else {
            return false;
        };
        let fits = match opcode {
            ATOMIC_WRITE if head.is_inline() => len == 8,
            _ if head.is_inline() => among(OUTBOUND, opcode) && len <= self.max_inline,
            LOCAL_INV | BIND_MW => len == 0,
            ATOMIC_WRITE | ATOMIC_CMP_AND_SWP | ATOMIC_FETCH_AND_ADD => {
                len == SGE_LEN && self.max_sge > 0
            }
            _ => len % SGE_LEN == 0 && len <= self.max_sge * SGE_LEN,
        };
        fits && among(self.opcodes, opcode) && head.flags & (!allowed | required) == required
    }

    /// The fast path of `send_head`, for the commonest kind of work request: one SGE, no inline
    /// data, no operands and no pointers to objects. `None` means that the full check is needed.
    #[inline(always)]
    pub fn plain_head(&self, wr: &ibv_send_wr) -> Option<Head> {
        let plain = among(self.plain_opcodes, wr.opcode) && wr.num_sge == 1;
        (plain && wr.send_flags & send_flags::INLINE == 0).then(|| Head {
            opcode: wr.opcode as u8,
            flags: (wr.send_flags & PASSED_FLAGS) as u8,
            body_len: SGE_LEN as u16,
            wr_id: wr.wr_id,
            remote_addr: wr.wr[0],
            rkey: wr.wr[1] as u32,
            imm_data: wr.imm_data,
        })
    }

    /// The fast path for an inline send on an RC or UC queue pair, whose SGEs are `sges`. `None`
    /// means that the full check is needed.
    #[inline(always)]
    pub fn inline_head(&self, wr: &ibv_send_wr, sges: &[ibv_sge]) -> Option<Head> {
        let is_send = among(self.plain_opcodes & MESSAGES, wr.opcode);
        let len: usize = sges.iter().map(|sge| sge.length as usize).sum();
        (is_send && wr.send_flags & send_flags::INLINE != 0 && len <= self.max_inline).then(|| {
            Head {
                opcode: wr.opcode as u8,
                flags: (wr.send_flags & (PASSED_FLAGS | send_flags::INLINE)) as u8,
                body_len: len as u16,
                wr_id: wr.wr_id,
                imm_data: wr.imm_data,
                ..Head::default()
            }
        })
    }

    /// Copies the fields that `wr` uses, passing each pointer to an object through `replace`. The
    /// other fields are not read: they may be unset, and old programs' structures lack them.
    pub fn resolve(
        &self,
        wr: &ibv_send_wr,
        mut replace: impl FnMut(Reference, u64) -> Result<u64, Errno>,
    ) -> Result<ibv_send_wr, Errno> {
        let ibv_send_wr { wr_id, opcode, send_flags, imm_data, wr: target, .. } = *wr;
        let mut copy =
            ibv_send_wr { wr_id, opcode, send_flags, imm_data, wr: target, ..Default::default() };
        let mut replace =
            |kind, pointer| if pointer == 0 { Err(Errno::EINVAL) } else { replace(kind, pointer) };
        if !among(self.opcodes, opcode) {
            return Err(Errno::EINVAL);
        }
        if self.datagrams {
            copy.wr[0] = replace(Reference::AddressHandle, target[0])?;
        }
        if self.flags.1 == TO_SHARED_QUEUE {
            copy.remote_srqn = wr.remote_srqn;
        }
        if opcode == BIND_MW {
            copy.mw = replace(Reference::Window, wr.mw)?;
            copy.mw_rkey = wr.mw_rkey;
            copy.bind_info = wr.bind_info;
            // An empty window needs no region.
            if wr.bind_info.mr != 0 || wr.bind_info.length != 0 {
                copy.bind_info.mr = replace(Reference::Region, wr.bind_info.mr)?;
            }
        }
        Ok(copy)
    }

    /// Checks the send work request `wr`, whose SGEs are `sges`, and returns its head. Its pointers
    /// to objects must already be replaced, as by [`Rules::resolve`].
    #[inline(always)]
    pub fn send_head(&self, wr: &ibv_send_wr, sges: &[ibv_sge]) -> Result<Head, Errno> {
        match self.plain_head(wr) {
            Some(head) if sges.len() == 1 => Ok(head),
            _ => self.any_send_head(wr, sges),
        }
    }

    fn any_send_head(&self, wr: &ibv_send_wr, sges: &[ibv_sge]) -> Result<Head, Errno> {
        let [first, second, _, fourth] = wr.wr;
        let (remote_addr, rkey, imm_data) = match wr.opcode {
            _ if self.datagrams => (second >> 32 << 32 | first, second as u32, wr.imm_data),
            BIND_MW => (wr.bind_info.addr, wr.mw_rkey, wr.bind_info.mr as u32),
            ATOMIC_CMP_AND_SWP | ATOMIC_FETCH_AND_ADD => (first, fourth as u32, 0),
            _ => (first, second as u32, wr.imm_data),
        };
        let passed = wr.send_flags & (PASSED_FLAGS | send_flags::IP_CSUM);
        let mut head = Head {
            opcode: wr.opcode.try_into().map_err(|_| Errno::EINVAL)?,
            flags: passed as u8 & self.flags.0 | self.flags.1,
            body_len: 0,
            wr_id: wr.wr_id,
            remote_addr,
            rkey,
            imm_data,
        };
        let mut len = size_of_val(sges);
        if self.goes_inline(wr) {
            head.flags |= send_flags::INLINE as u8;
            len = sges.iter().map(|sge| sge.length as usize).sum();
        }
        head.body_len = (head.operands_len() + len).try_into().map_err(|_| Errno::EINVAL)?;
        self.check(head).map(|()| head)
    }

    /// The checked head of a receive request whose list is `sges`.
    #[inline(always)]
    pub fn receive_head(&self, wr_id: u64, sges: &[ibv_sge]) -> Result<Head, Errno> {
        let body_len = size_of_val(sges).try_into().map_err(|_| Errno::EINVAL)?;
        let head = Head { body_len, wr_id, ..Head::default() };
        self.check(head).map(|()| head)
    }
}

impl ibv_send_wr {
    /// The operands of a work request whose pointers to objects [`Rules::resolve`] has replaced.
    #[inline(always)]
    pub fn operands(&self) -> Operands {
        let window =
            [self.bind_info.length, self.mw << 32 | u64::from(self.bind_info.mw_access_flags)];
        let values = if self.opcode == BIND_MW { window } else { [self.wr[1], self.wr[2]] };
        Operands { shared_queue: self.remote_srqn, values }
    }
}

/// Encodes a WQE into `words`. `head` must have been checked, so [`MAX_REQUEST_WORDS`] words are
/// always enough. `read` fetches inline data from the address in an SGE.
#[inline(always)]
pub fn encode(
    head: Head,
    operands: Operands,
    sges: &[ibv_sge],
    words: &mut [u64],
    mut read: impl FnMut(u64, &mut [u8]) -> Result<(), Errno>,
) -> Result<(), Errno> {
    debug_assert!(8 + head.extra_words() <= MAX_REQUEST_WORDS);
    let (start, mut body) = words.split_at_mut(HEAD_WORDS);
    start.copy_from_slice(&head.to_words());
    if head.flags & TO_SHARED_QUEUE != 0 {
        body[0] = operands.shared_queue.into();
        body = &mut body[1..];
    }
    if head.has_values() {
        body[..2].copy_from_slice(&operands.values);
        body = &mut body[2..];
    }
    let mut body = body.as_mut_bytes();
    match sges {
        _ if head.is_inline() => {
            for sge in sges.iter().filter(|sge| sge.length != 0) {
                let (part, rest) = body.split_at_mut(sge.length as usize);
                read(sge.addr, part)?;
                body = rest;
            }
        }
        [only] => body[..SGE_LEN].copy_from_slice(only.as_bytes()),
        _ => body[..size_of_val(sges)].copy_from_slice(sges.as_bytes()),
    }
    Ok(())
}
