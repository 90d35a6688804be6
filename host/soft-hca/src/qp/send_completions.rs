//! Counts a send queue's finished work requests, and collects their CQEs so that they reach the CQ
//! in batches.

use verbring_abi::entry::{Head, Plain};
use verbring_abi::verbs::{send_flags, wc_opcode, wc_status, wr_opcode};

use super::QueuePair;
use crate::cq::Entry;

#[derive(Default)]
pub struct SendCompletions {
    pub finished: u32,
    /// CQEs that have not yet been added to the CQ. Empty whenever the requester is unlocked.
    staged: Vec<Entry>,
}

#[inline(always)]
fn is_signalled(qp: &QueuePair, flags: u8) -> bool {
    u32::from(flags) & send_flags::SIGNALED != 0 || qp.signal_all
}

/// A successful send's CQE, without its length.
#[inline(always)]
fn completion(qp: u32, wr_id: u64, finished: u32, opcode: u32) -> Entry {
    Entry { wr_id, finished, qp, opcode, ..Entry::default() }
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
            let entry = completion(qp.number, head.wr_id, self.finished, opcode);
            self.staged.push(Entry { byte_len, status, ..entry });
        }
    }

    /// Completes the work requests in `done` successfully. `flags` is the AND of their flags, which
    /// shows whether all of them are signalled.
    #[inline(always)]
    pub fn finish_run(&mut self, qp: &QueuePair, done: &[Plain], flags: u8, opcode: u32) {
        match &qp.send_cq {
            Some(cq) if is_signalled(qp, flags) && !done.is_empty() => {
                let first = self.finished;
                let number = qp.number;
                self.finished = first.wrapping_add(done.len() as u32);
                cq.add(
                    done.len(),
                    #[inline(always)]
                    |index| {
                        let Plain { wr_id, sge, .. } = done[index];
                        let finished = first.wrapping_add(index as u32 + 1);
                        Entry {
                            byte_len: sge.length,
                            ..completion(number, wr_id, finished, opcode)
                        }
                    },
                );
            }
            _ => self.finish_each(qp, done),
        }
    }

    #[inline(never)]
    fn finish_each(&mut self, qp: &QueuePair, done: &[Plain]) {
        for &Plain { opcode, flags, wr_id, sge, .. } in done {
            let head = Head { opcode, flags, wr_id, ..Head::default() };
            self.finish(qp, head, sge.length, wc_status::SUCCESS);
        }
        self.commit(qp);
    }

    /// Adds the staged CQEs to the send CQ.
    #[inline(always)]
    pub fn commit(&mut self, qp: &QueuePair) {
        if let Some(cq) = &qp.send_cq {
            cq.append(&mut self.staged);
        }
    }
}
