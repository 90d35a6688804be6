//! Counts a send queue's finished work requests, and collects their CQEs so that they reach the CQ
//! in batches.

use verbring_abi::entry::Head;
use verbring_abi::verbs::{send_flags, wc_opcode, wc_status, wr_opcode};

use super::QueuePair;
use crate::cq::Entry;

#[derive(Default)]
pub struct SendCompletions {
    pub finished: u32,
    /// CQEs that have not yet been added to the CQ. Empty whenever the requester is unlocked.
    pub staged: Vec<Entry>,
}

#[inline(always)]
pub fn is_signalled(qp: &QueuePair, flags: u8) -> bool {
    u32::from(flags) & send_flags::SIGNALED != 0 || qp.signal_all
}

impl SendCompletions {
    #[inline(always)]
    pub fn finish(&mut self, qp: &QueuePair, head: Head, byte_len: u32, status: u32) {
        self.finished = self.finished.wrapping_add(1);
        if is_signalled(qp, head.flags) || status != wc_status::SUCCESS {
            let opcode = match head.opcode.into() {
                wr_opcode::RDMA_WRITE | wr_opcode::RDMA_WRITE_WITH_IMM => wc_opcode::RDMA_WRITE,
                wr_opcode::RDMA_READ => wc_opcode::RDMA_READ,
                wr_opcode::ATOMIC_CMP_AND_SWP => wc_opcode::COMP_SWAP,
                wr_opcode::ATOMIC_FETCH_AND_ADD => wc_opcode::FETCH_ADD,
                wr_opcode::BIND_MW => wc_opcode::BIND_MW,
                wr_opcode::LOCAL_INV => wc_opcode::LOCAL_INV,
                wr_opcode::ATOMIC_WRITE => wc_opcode::ATOMIC_WRITE,
                _ => wc_opcode::SEND,
            };
            let wr_id = head.wr_id;
            let finished = self.finished;
            self.staged.push(Entry {
                wr_id,
                finished,
                qp: qp.number,
                byte_len,
                status,
                opcode,
                ..Entry::default()
            });
        }
    }

    /// Adds the staged CQEs to the send CQ.
    #[inline(always)]
    pub fn commit(&mut self, qp: &QueuePair) {
        if let Some(cq) = &qp.send_cq {
            cq.append(&mut self.staged);
        }
    }
}
