//! The checks that a provider makes when a request is posted. The guest makes them so that errors
//! come back from the call, and the host makes them again because it trusts no guest.

use zerocopy::IntoBytes;

use crate::Errno;
use crate::entry::{HEAD_WORDS, Head, MAX_INLINE, MAX_REQUEST_WORDS, MAX_SGE, STREAMING};
use crate::ring::slots_for;
use crate::verbs::{ibv_qp_cap, ibv_send_wr, ibv_sge, qp_type, send_flags, wr_opcode};

const SGE_LEN: usize = size_of::<ibv_sge>();
const OPERANDS_LEN: usize = 16;
/// The flags that reach the adapter. Providers ignore the others, and so do we.
const PASSED_FLAGS: u32 = send_flags::FENCE | send_flags::SIGNALED | send_flags::SOLICITED;

const MESSAGES: u32 = 1 << wr_opcode::SEND | 1 << wr_opcode::SEND_WITH_IMM;
const WRITES: u32 = 1 << wr_opcode::RDMA_WRITE | 1 << wr_opcode::RDMA_WRITE_WITH_IMM;
const ATOMICS: u32 = 1 << wr_opcode::ATOMIC_CMP_AND_SWP | 1 << wr_opcode::ATOMIC_FETCH_AND_ADD;
const READS: u32 = 1 << wr_opcode::RDMA_READ;

#[inline(always)]
fn among(set: u32, opcode: u32) -> bool {
    set.checked_shr(opcode).is_some_and(|bits| bits & 1 != 0)
}

/// Bytes of operands at the start of the body of a request with this opcode.
#[inline(always)]
pub fn operands_len(opcode: u8) -> usize {
    if among(ATOMICS, opcode.into()) { OPERANDS_LEN } else { 0 }
}

/// What one send or receive queue accepts.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    opcodes: u32,
    inline_opcodes: u32,
    flags: u8,
    max_sge: usize,
    max_inline: usize,
}

impl Rules {
    /// The rules of a send queue. A type of queue pair that the rings cannot carry accepts nothing.
    pub fn for_sends(kind: u32, cap: &ibv_qp_cap) -> Self {
        let opcodes = match kind {
            qp_type::RC => MESSAGES | WRITES | READS | ATOMICS,
            qp_type::UC => MESSAGES | WRITES,
            _ => 0,
        };
        Self {
            opcodes,
            inline_opcodes: opcodes & (MESSAGES | WRITES),
            flags: (PASSED_FLAGS | send_flags::INLINE) as u8 | STREAMING,
            max_sge: cap.max_send_sge.min(MAX_SGE) as usize,
            max_inline: cap.max_inline_data.min(MAX_INLINE) as usize,
        }
    }

    /// The rules of a receive queue, whose requests all have opcode zero.
    pub fn for_receives(max_sge: u32) -> Self {
        let max_sge = max_sge.min(MAX_SGE) as usize;
        Self { opcodes: 1, inline_opcodes: 0, flags: STREAMING, max_sge, max_inline: 0 }
    }

    /// The ring slots that the largest acceptable request takes.
    pub fn max_slots(&self) -> u32 {
        let body_len = self.max_inline.max(self.max_sge * SGE_LEN) as u16;
        slots_for(Head { body_len, ..Head::default() }.extra_words())
    }

    /// Checks a request's `num_sge`, before its list is read.
    #[inline(always)]
    pub fn sge_count(&self, num_sge: i32) -> Result<usize, Errno> {
        usize::try_from(num_sge).ok().filter(|count| *count <= self.max_sge).ok_or(Errno::EINVAL)
    }

    /// Checks a head. If it passes, the request fits in [`MAX_REQUEST_WORDS`].
    #[inline(always)]
    pub fn check(&self, head: Head) -> Result<(), Errno> {
        let (opcode, len) = (u32::from(head.opcode), usize::from(head.body_len));
        let fits = if head.is_inline() {
            among(self.inline_opcodes, opcode) && len <= self.max_inline
        } else if among(ATOMICS, opcode) {
            among(self.opcodes, opcode) && len == OPERANDS_LEN + SGE_LEN && self.max_sge > 0
        } else {
            among(self.opcodes, opcode) && len % SGE_LEN == 0 && len <= self.max_sge * SGE_LEN
        };
        if fits && head.flags & !self.flags == 0 { Ok(()) } else { Err(Errno::EINVAL) }
    }

    /// The checked head of the send request `wr`, whose list is `sges`.
    #[inline(always)]
    pub fn send_head(&self, wr: &ibv_send_wr, sges: &[ibv_sge]) -> Result<Head, Errno> {
        let opcode = u8::try_from(wr.opcode).map_err(|_| Errno::EINVAL)?;
        let mut flags = wr.send_flags & PASSED_FLAGS;
        let mut body_len = operands_len(opcode) + size_of_val(sges);
        // The inline flag means nothing on a request that brings data back.
        if wr.send_flags & send_flags::INLINE != 0 && among(self.inline_opcodes, wr.opcode) {
            flags |= send_flags::INLINE;
            body_len = sges.iter().map(|sge| sge.length as usize).sum();
        }
        let head = Head {
            opcode,
            flags: flags as u8,
            body_len: body_len.try_into().map_err(|_| Errno::EINVAL)?,
            wr_id: wr.wr_id,
            remote_addr: wr.wr[0],
            rkey: wr.wr[if among(ATOMICS, wr.opcode) { 3 } else { 1 }] as u32,
            imm_data: wr.imm_data,
        };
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

/// Writes the request that has the checked `head` into `words`, which need not be longer than
/// [`MAX_REQUEST_WORDS`]. `read` fetches inline data from the address in an element.
#[inline]
pub fn encode(
    head: Head,
    operands: [u64; 2],
    sges: &[ibv_sge],
    words: &mut [u64],
    mut read: impl FnMut(u64, &mut [u8]) -> Result<(), Errno>,
) -> Result<(), Errno> {
    debug_assert!(8 + head.extra_words() <= MAX_REQUEST_WORDS);
    let (start, body) = words.split_at_mut(HEAD_WORDS);
    start.copy_from_slice(&head.to_words());
    let mut body = body.as_mut_bytes();
    if head.is_inline() {
        for sge in sges.iter().filter(|sge| sge.length != 0) {
            let (part, rest) = body.split_at_mut(sge.length as usize);
            read(sge.addr, part)?;
            body = rest;
        }
    } else {
        let (before, list) = body.split_at_mut(operands_len(head.opcode));
        before.copy_from_slice(&operands.as_bytes()[..before.len()]);
        list[..size_of_val(sges)].copy_from_slice(sges.as_bytes());
    }
    Ok(())
}
