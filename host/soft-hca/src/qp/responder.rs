//! The receiving half of a queue pair: matches messages with receives.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use verbring_abi::entry::Head;
use verbring_abi::verbs::{
    access, ibv_qp_attr, qp_state, wc_flags, wc_opcode, wc_status, wr_opcode,
};
use verbring_host::hca::{Batch, Request};

use super::backlog::Backlog;
use super::operations::{Envelope, FAULT_NOTICE, PULL_PREAMBLE};
use super::{End, QueuePair, Verdict};
use crate::adapter::Adapter;
use crate::cq::Entry;
use crate::fabric::Claim;
use crate::fabric::link::{Incoming, Words};
use crate::spans::{Domain, Payload, Span, Spans};

/// The most messages that one inbox delivers before the sender hears back.
const TURN: usize = 32;

#[derive(Default)]
pub struct Responder {
    receives: Backlog,
    posted: u32,
    finished: u32,
    /// The low bits of the next message's sequence number.
    expected: u16,
    rnr_timer: u8,
    staged: Vec<Entry>,
    target: Spans,
    /// The payload of a message from another process.
    source: Spans,
}

impl Responder {
    pub fn configure(&mut self, attr: &ibv_qp_attr, new_sequence: bool) {
        self.rnr_timer = attr.min_rnr_timer;
        if new_sequence {
            self.expected = attr.rq_psn as u16;
        }
    }

    /// Queues as much of `batch` as fits, and returns how much that is.
    #[inline]
    pub fn post(&mut self, qp: &QueuePair, batch: &Batch) -> usize {
        let count = qp.admit(true, qp.cap.max_recv_wr, &mut self.posted, batch);
        batch.iter().take(count).for_each(|request| self.receives.push(request));
        if qp.state() == qp_state::ERR {
            self.flush(qp);
        }
        count
    }

    /// Delivers a send, or a write with immediate data. [`Responder::commit`] must follow.
    #[inline(always)]
    pub fn deliver(
        &mut self,
        qp: &QueuePair,
        (from, sequence): (End, u16),
        head: Head,
        payload: Payload,
    ) -> Verdict {
        if !qp.accepts(from) || sequence != self.expected {
            return Verdict::Lost;
        }
        let Some(receive) = self.receives.at(0) else { return Verdict::NotReady(self.rnr_timer) };
        let (len, opcode) = (payload.len(), u32::from(head.opcode));
        let mut entry = Entry { byte_len: len, slid: from.lid, ..Entry::default() };
        entry.opcode = wc_opcode::RECV as u8;
        if opcode != wr_opcode::SEND {
            (entry.flags, entry.imm_data) = (wc_flags::WITH_IMM, head.imm_data);
        }

        if opcode == wr_opcode::RDMA_WRITE_WITH_IMM {
            entry.opcode = wc_opcode::RECV_RDMA_WITH_IMM as u8;
            if let Err(verdict) = self.write(qp, head, payload) {
                return self.fail(qp, None, verdict);
            }
        } else if let (Payload::One(source), [only]) = (payload, receive.sges())
            && len <= only.length
            && let Some(target) =
                qp.domain().contiguous(only.lkey, only.addr, len, access::LOCAL_WRITE)
        {
            target.fill_from(source);
        } else {
            match self.target.set_list(qp.domain(), receive.sges(), len.into(), access::LOCAL_WRITE)
            {
                Some(room) if room == u64::from(len) => payload.copy_to(&self.target),
                Some(_) => {
                    return self.fail(qp, Some(wc_status::LOC_LEN_ERR), Verdict::INVALID_REQUEST);
                }
                None => {
                    return self.fail(qp, Some(wc_status::LOC_PROT_ERR), Verdict::REMOTE_OPERATION);
                }
            }
        }
        self.expected = self.expected.wrapping_add(1);
        self.finish(qp, entry);
        Verdict::Done
    }

    fn write(&mut self, qp: &QueuePair, head: Head, payload: Payload) -> Result<(), Verdict> {
        if qp.record().rights.load(Relaxed) & access::REMOTE_WRITE == 0 {
            return Err(Verdict::INVALID_REQUEST);
        }
        let (Head { rkey, remote_addr, .. }, len) = (head, payload.len().into());
        let found =
            self.target.set_range(qp.domain(), rkey, remote_addr, len, access::REMOTE_WRITE);
        found.map(|()| payload.copy_to(&self.target)).ok_or(Verdict::REMOTE_ACCESS)
    }

    /// Completes the oldest receive, if there is one.
    #[inline(always)]
    fn finish(&mut self, qp: &QueuePair, entry: Entry) -> bool {
        let Some(Head { wr_id, .. }) = self.receives.pop() else { return false };
        self.finished = self.finished.wrapping_add(1);
        self.staged.push(Entry { wr_id, finished: self.finished, qp: qp.number, ..entry });
        true
    }

    fn finish_with(&mut self, qp: &QueuePair, status: u32) -> bool {
        let (status, opcode) = (status as u8, wc_opcode::RECV as u8);
        self.finish(qp, Entry { status, opcode, ..Entry::default() })
    }

    /// Hands the completions of earlier deliveries to their queue.
    #[inline(always)]
    pub fn commit(&mut self, qp: &QueuePair) {
        qp.recv_cq.append(&mut self.staged);
    }

    pub fn flush(&mut self, qp: &QueuePair) {
        while self.finish_with(qp, wc_status::WR_FLUSH_ERR) {}
        self.commit(qp);
    }

    /// Fails the queue pair over a request of its peer, and the oldest receive with `status`.
    #[cold]
    pub fn fail(&mut self, qp: &QueuePair, status: Option<u32>, verdict: Verdict) -> Verdict {
        qp.disconnect(qp_state::ERR);
        status.map(|status| self.finish_with(qp, status));
        self.flush(qp);
        // The requester's lock comes before this one, so it flushes later.
        qp.adapter.schedule(qp.number, Instant::now());
        verdict
    }

    /// Delivers a message from another process.
    #[inline(always)]
    fn deliver_mail(&mut self, qp: &QueuePair, inbox: &Incoming, message: Request) -> Verdict {
        let (head, envelope) = (message.head(), Envelope::of(message.head()));
        let origin @ (from, _) = (End { lid: inbox.lid, qp: envelope.from }, envelope.sequence);
        if head.opcode == FAULT_NOTICE {
            return if qp.accepts(from) {
                self.fail(qp, None, Verdict::Done)
            } else {
                Verdict::Lost
            };
        }
        if head.is_inline() {
            return self.deliver(qp, origin, head, Payload::One(Span::of(message.inline_data())));
        }

        // The payload is still in the sender's memory.
        let (Some(peer), Some((preamble, list))) = (&inbox.peer, message.sges().split_first())
        else {
            return Verdict::Lost;
        };
        let record = peer.node.qp(from.qp);
        let claim = Claim::take(&record.claims[1], qp.end().lid);
        let current = u64::from(record.epoch.load(Relaxed)) == preamble.addr;
        if claim.is_none() || !current || preamble.lkey != PULL_PREAMBLE {
            return Verdict::Lost;
        }
        let domain = Domain { node: &peer.node, pd: record.pd.load(Relaxed) };
        let mut source = std::mem::take(&mut self.source);
        let verdict = match source.set_list(domain, list, preamble.length.into(), 0) {
            Some(len) => self.deliver(qp, origin, head, Payload::Many(&source, len as u32)),
            None if qp.accepts(from) && envelope.sequence == self.expected => {
                Verdict::LOCAL_PROTECTION
            }
            None => Verdict::Lost,
        };
        self.source = source;
        verdict
    }
}

/// Delivers the messages in an inbox, up to a turn's worth, and answers them.
pub fn receive_mail(
    adapter: &Adapter,
    inbox: &mut Incoming,
    words: &mut Words,
    submit_receives: &mut dyn FnMut(),
) {
    let addressee = |message: Request| Envelope::of(message.head()).to;
    let mut left = TURN;
    let mut next = inbox.take(words);
    while let Some(mut message) = next {
        let number = addressee(message);
        let qp: Option<Arc<QueuePair>> = adapter.find_qp(number);
        // One lock serves a run of messages to the same queue pair.
        let mut responder = qp.as_ref().map(|qp| (qp, qp.responder.lock()));
        let mut looked_again = false;
        next = loop {
            let verdict = (responder.as_mut()).map_or(Verdict::Lost, |(qp, responder)| {
                responder.deliver_mail(qp, inbox, message)
            });
            if matches!(verdict, Verdict::NotReady(_)) && !looked_again {
                let held = responder.take().map(|(qp, _)| qp);
                submit_receives();
                (responder, looked_again) = (held.map(|qp| (qp, qp.responder.lock())), true);
                continue;
            }
            inbox.answer(&adapter.node, verdict.into());
            (left, looked_again) = (left - 1, false);
            match if left > 0 { inbox.take(words) } else { None } {
                Some(following) if addressee(following) == number => message = following,
                other => break other,
            }
        };
        if let Some((qp, mut responder)) = responder {
            responder.commit(qp);
        }
    }
    inbox.publish(&adapter.node);
}
