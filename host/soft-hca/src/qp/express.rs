//! The fast path for a run of RDMA writes, or of sends, between two queue pairs of one adapter. It
//! takes only `Plain` work requests.
//!
//! It makes every check that the general path in `operations` makes, but handles only success. It
//! stops at the first work request that is unusual in any way, before that has had any effect, and
//! leaves it and the rest to the general path.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use verbring_abi::entry::{Head, Plain};
use verbring_abi::verbs::{access, ibv_sge, wc_opcode, wr_opcode};

use super::responder::completion;
use super::send_completions::SendCompletions;
use super::{QueuePair, connection};
use crate::attributes::MAX_MESSAGE;
use crate::cq::Entry;

/// A queue pair and its peer.
type Pair<'a> = (&'a QueuePair, &'a QueuePair);

/// Executes and completes as many leading work requests as it can, and returns how many.
#[inline(always)]
pub fn run(
    (qp, peer): Pair,
    requests: &[Plain],
    sequence: &mut u16,
    completions: &mut SendCompletions,
) -> usize {
    match requests.first().map(|request| request.opcode.into()) {
        _ if qp.service != peer.service => 0,
        Some(wr_opcode::RDMA_WRITE) => write((qp, peer), requests, completions),
        Some(wr_opcode::SEND) => send((qp, peer), requests, sequence, completions),
        _ => 0,
    }
}

/// Copies the payloads of as many leading work requests as it can. `target` gives the destination
/// key and address for a request and its index. Returns how many were copied, and the AND of their
/// flags.
#[inline(always)]
fn copy(
    (qp, peer): Pair,
    requests: &[Plain],
    opcode: u32,
    right: u32,
    target: impl Fn(usize, &Plain) -> Option<(u32, u64)>,
) -> (usize, u8) {
    let regions = qp.adapter.regions();
    let mut count = 0;
    let mut flags = u8::MAX;
    // Keys seldom change from one request to the next, so they are looked up once for each run.
    while let Some(first) = requests.get(count)
        && let Some((key, _)) = target(count, first)
        && let Some(from) = regions.contiguous(qp.pd, first.sge.lkey, 0)
        && let Some(to) = regions.contiguous::<true>(peer.pd, key, right)
    {
        let start = count;
        while let Some(request @ &Plain { sge, .. }) = requests.get(count)
            && u32::from(request.opcode) == opcode
            && sge.lkey == first.sge.lkey
            && sge.length <= MAX_MESSAGE
            && let Some((_, address)) = target(count, request).filter(|(its, _)| *its == key)
            && let Some(source) = from.span(sge.addr, sge.length)
            && let Some(target) = to.span(address, sge.length)
        {
            target.fill_from(source);
            count += 1;
            flags &= request.flags;
        }
        if count == start {
            break;
        }
    }
    (count, flags)
}

#[inline(always)]
fn write((qp, peer): Pair, requests: &[Plain], completions: &mut SendCompletions) -> usize {
    let record = qp.adapter.node.qp(peer.number);
    let connected = record.connection.load(Acquire) == connection(peer.number, qp.end());
    if !connected || record.rights.load(Relaxed) & access::REMOTE_WRITE == 0 {
        return 0;
    }
    let target = |_, request: &Plain| Some((request.rkey, request.remote_addr));
    let (count, flags) =
        copy((qp, peer), requests, wr_opcode::RDMA_WRITE, access::REMOTE_WRITE, target);
    completions.finish_run(qp, &requests[..count], flags, wc_opcode::RDMA_WRITE);
    count
}

#[inline(never)]
fn send(
    (qp, peer): Pair,
    requests: &[Plain],
    sequence: &mut u16,
    completions: &mut SendCompletions,
) -> usize {
    let responder = &mut *peer.responder.lock();
    let Some(recv_cq) = &peer.recv_cq else { return 0 };
    if !peer.accepts(qp.end()) || responder.expected != *sequence || responder.unestablished {
        return 0;
    }
    let from = qp.end();
    let to = peer.number;
    let receives = responder.receives.backlog.slots();
    let target = |index: usize, request: &Plain| {
        let Plain { body_len, sge, .. } = receives.get(index)?;
        let fits =
            usize::from(*body_len) == size_of::<ibv_sge>() && request.sge.length <= sge.length;
        fits.then_some((sge.lkey, sge.addr))
    };
    let (count, flags) = copy((qp, peer), requests, wr_opcode::SEND, access::LOCAL_WRITE, target);

    let first = responder.finished;
    if count > 0 {
        recv_cq.add(
            count,
            #[inline(always)]
            |index| {
                let Plain { flags, sge, .. } = requests[index];
                let wr_id = receives[index].wr_id;
                let head = Head { opcode: wr_opcode::SEND as u8, flags, ..Head::default() };
                let finished = first.wrapping_add(index as u32 + 1);
                Entry { wr_id, finished, qp: to, ..completion(head, from, sge.length) }
            },
        );
    }
    responder.receives.backlog.pop_plain(count);
    responder.finished = first.wrapping_add(count as u32);
    *sequence = sequence.wrapping_add(count as u16);
    responder.expected = *sequence;
    completions.finish_run(qp, &requests[..count], flags, wc_opcode::SEND);
    count
}
