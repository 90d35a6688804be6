//! The responder, or receiving half of a queue pair. It matches incoming messages with receive
//! WQEs, copies their payloads and completes the receives.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::time::Instant;

use verbring_abi::entry::Head;
use verbring_abi::inbox::{Envelope, Service};
use verbring_abi::verbs::{
    access, event_type, ibv_grh, ibv_qp_attr, qp_state, qp_type, send_flags, wc_flags, wc_opcode,
    wc_status, wr_opcode,
};
use verbring_host::hca::{Batch, Request, SharedRing};
use zerocopy::IntoBytes;

use super::{End, QueuePair, Verdict};
use crate::copying::Fault;
use crate::cq::Entry;
use crate::ethernet::roce;
use crate::fabric::Claim;
use crate::receives::ReceiveQueue;
use crate::spans::{Domain, Payload, Spans};
use crate::srq::SharedQueue;

/// An incoming message on a connected queue pair. Its head holds an `Envelope`.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub head: Head,
    pub from: End,
    /// For XRC, the number of the destination SRQ.
    pub shared_queue: u32,
    pub payload: Payload<'a>,
    /// Present if the payload is in a peer's memory.
    pub claim: Option<&'a Claim<'a>>,
}

/// An incoming UD message. Its head holds an `Envelope`, and the Q_Key in the high half of
/// `remote_addr`.
pub struct Datagram<'a> {
    pub head: Head,
    pub from: End,
    pub header: Option<ibv_grh>,
    pub payload: Payload<'a>,
}

/// Why a message was not delivered although a receive was posted. Each variant holds the verdict
/// for the requester.
#[derive(Clone, Copy)]
pub(super) enum Failure {
    /// The receive completes with this status, and the queue pair enters the error state.
    Receive(u32, Verdict),
    /// The request was invalid or lacked access rights. The receive is not at fault.
    Request(Verdict),
    /// The message is dropped, and the receive stays posted.
    Dropped(Verdict),
}

impl Failure {
    pub const BAD_RECEIVE: Self = Self::Receive(wc_status::LOC_PROT_ERR, Verdict::REMOTE_OPERATION);

    /// Converts a failed copy. `target` is the failure to report if the target's pages were gone.
    fn of_copy(fault: Fault, target: Self) -> Self {
        match fault {
            Fault::Source => Self::Dropped(Verdict::LOCAL_PROTECTION),
            Fault::Target => target,
            Fault::Broken => Self::Dropped(Verdict::Postponed),
        }
    }
}

#[derive(Default)]
pub struct Responder {
    pub(super) receives: ReceiveQueue,
    posted: u32,
    pub(super) finished: u32,
    /// The low 16 bits of the expected PSN. On the direct path the copy in guest memory counts
    /// instead.
    pub(super) expected: u16,
    rnr_timer: u8,
    qkey: u32,
    /// The queue pair is in RTR and has had no message yet. The first raises `IBV_EVENT_COMM_EST`.
    pub(super) unestablished: bool,
    reported_last_receive: bool,
    staged: Vec<Entry>,
    target: Spans,
    /// The payload of a message from another process.
    pub source: Spans,
    /// The XRC SRQ of the last message, cached to save a lookup.
    named: Option<Arc<SharedQueue>>,
    /// On the direct path, the send ring. It holds the record that guest and host share for the
    /// whole queue pair, which includes the expected PSN.
    send_ring: Option<SharedRing>,
    /// The value that lets the guest deliver on this connection, or zero if it cannot use the
    /// direct path.
    pub permit: u64,
    /// The guest has been asked to notify the host of every receive that it posts to the shared
    /// ring, because in the error state the host must flush each one.
    asked_for_marks: bool,
}

/// A receive's CQE, with only the fields that come from the message filled in.
#[inline(always)]
pub(super) fn completion(head: Head, from: End, byte_len: u32) -> Entry {
    let (opcode, flags) = match head.opcode.into() {
        wr_opcode::SEND => (wc_opcode::RECV, 0),
        wr_opcode::SEND_WITH_INV => (wc_opcode::RECV, wc_flags::WITH_INV),
        wr_opcode::SEND_WITH_IMM => (wc_opcode::RECV, wc_flags::WITH_IMM),
        _ => (wc_opcode::RECV_RDMA_WITH_IMM, wc_flags::WITH_IMM),
    };
    Entry {
        byte_len,
        imm_data: if flags == 0 { 0 } else { head.imm_data },
        src_qp: from.qp,
        slid: from.lid,
        opcode,
        flags,
        solicited: u32::from(head.flags) & send_flags::SOLICITED,
        ..Entry::default()
    }
}

fn failed(status: u32) -> Entry {
    Entry { status, opcode: wc_opcode::RECV, ..Entry::default() }
}

/// Checks the SGEs of `receive`, and sets `target` to the first `len` bytes of its buffers.
pub(super) fn find_room(
    target: &mut Spans,
    domain: Domain,
    receive: Request,
    len: u32,
) -> Result<(), Failure> {
    match target.set_list(domain, receive.sges(), len.into(), access::LOCAL_WRITE) {
        Ok(room) if room == u64::from(len) => Ok(()),
        Ok(_) => Err(Failure::Receive(wc_status::LOC_LEN_ERR, Verdict::INVALID_REQUEST)),
        Err(_) => Err(Failure::BAD_RECEIVE),
    }
}

/// The total length of a receive's SGEs.
pub(super) fn room_in(receive: Request) -> u64 {
    receive.sges().iter().map(|sge| u64::from(sge.length)).sum()
}

/// Drops a datagram that is longer than its receive. Anybody can send a datagram, so that must not
/// put the receiving queue pair in the error state.
fn check_datagram_fits(qp: u32, receive: Request, len: u32) -> Result<(), Failure> {
    static WARNING: Once = Once::new();
    let room = room_in(receive);
    if room >= len.into() {
        return Ok(());
    }
    WARNING.call_once(|| {
        let text = "dropping datagrams that are longer than their receives";
        tracing::warn!(qp, len, room, "{text}; each needs 40 bytes more than its payload");
    });
    Err(Failure::Dropped(Verdict::Lost))
}

impl Arrival<'_> {
    /// Copies the payload to its destination and returns the CQE for `receive`, whose lkeys are
    /// looked up in `domain`.
    #[inline(always)]
    fn place(
        &self,
        qp: &QueuePair,
        domain: Domain,
        receive: Request,
        target: &mut Spans,
    ) -> Result<Entry, Failure> {
        let Self { head, payload, .. } = *self;
        if let (wr_opcode::SEND | wr_opcode::SEND_WITH_IMM, Payload::One(source)) =
            (head.opcode.into(), payload)
            && let Some(only) = receive.only_sge().filter(|only| payload.len() <= only.length)
            && let Some(target) =
                domain.contiguous(only.lkey, only.addr, payload.len(), access::LOCAL_WRITE)
        {
            target.fill_from(source);
        } else {
            self.place_any(qp, domain, receive, target)?;
        }
        Ok(completion(head, self.from, payload.len()))
    }

    #[inline(never)]
    fn place_any(
        &self,
        qp: &QueuePair,
        domain: Domain,
        receive: Request,
        target: &mut Spans,
    ) -> Result<(), Failure> {
        let Head { opcode, imm_data, .. } = self.head;
        let len = self.payload.len();
        let remote = if qp.service == Service::Extended { domain } else { qp.domain() };
        let refused = Failure::Request(Verdict::REMOTE_ACCESS);
        let is_send = u32::from(opcode) != wr_opcode::RDMA_WRITE_WITH_IMM;
        if is_send {
            find_room(target, domain, receive, len)?;
        } else if qp.record().rights.load(Relaxed) & access::REMOTE_WRITE == 0 {
            return Err(Failure::Request(Verdict::INVALID_REQUEST));
        } else {
            target.set_range(remote, self.head, len, access::REMOTE_WRITE).map_err(|_| refused)?;
        }
        if u32::from(opcode) == wr_opcode::SEND_WITH_INV {
            qp.adapter.invalidate_remotely(remote, imm_data).ok_or(refused)?;
        }
        let missing = if is_send { Failure::BAD_RECEIVE } else { refused };
        self.payload.copy_to(target, self.claim).map_err(|fault| Failure::of_copy(fault, missing))
    }
}

impl Responder {
    pub fn configure(&mut self, attr: &ibv_qp_attr, new_sequence: bool) {
        self.rnr_timer = attr.min_rnr_timer;
        self.qkey = attr.qkey;
        self.unestablished = attr.qp_state == qp_state::RTR;
        if new_sequence {
            self.expect(attr.rq_psn as u16);
        }
    }

    #[inline(always)]
    fn expected(&self) -> u16 {
        self.send_ring
            .as_ref()
            .map_or(self.expected, |ring| ring.qp_record().expected().get() as u16)
    }

    #[inline(always)]
    fn expect(&mut self, sequence: u16) {
        self.expected = sequence;
        if let Some(ring) = &self.send_ring {
            ring.qp_record().expected().set(sequence);
        }
    }

    pub fn share(&mut self, qp: &QueuePair, send_ring: SharedRing) {
        self.send_ring = Some(send_ring);
        self.expect(self.expected);
        self.publish_barrier(qp);
        self.publish_permit(qp);
    }

    /// Tells the guest whether it may deliver messages to this queue pair itself.
    pub fn publish_permit(&self, qp: &QueuePair) {
        let open = qp.record().connection.load(Relaxed) != 0 && !self.unestablished;
        if let Some(ring) = &self.send_ring {
            ring.qp_record().receive_permit().set(if open { self.permit } else { 0 });
        }
    }

    #[inline(always)]
    fn publish_barrier(&self, qp: &QueuePair) {
        if let (Some(ring), Some(cq)) = (&self.send_ring, &qp.recv_cq) {
            ring.qp_record().receive_barrier().set(cq.total());
        }
    }

    /// Returns to the initial state, but keeps the shared rings. Receives that are still in the
    /// ring are discarded.
    pub fn reset(&mut self, qp: &QueuePair) {
        let mut receives = ReceiveQueue::default();
        if let Some(ring) = self.receives.ring() {
            ring.stop_marks();
            self.receives.drain(|_| ());
            std::mem::swap(&mut receives, &mut self.receives);
        }
        *self = Self { receives, send_ring: self.send_ring.take(), ..Self::default() };
        self.publish_permit(qp);
    }

    /// Posts as many receives of `batch` as the queue has room for, and returns how many.
    #[inline]
    pub fn post(&mut self, qp: &QueuePair, batch: &Batch) -> usize {
        let count = qp.admit(true, qp.cap.max_recv_wr, &mut self.posted, batch);
        self.receives.backlog.extend(batch, count);
        if qp.state() == qp_state::ERR {
            self.flush(qp);
        }
        count
    }

    /// Whether the message comes from the connected peer, with the right service and, except on UC,
    /// the expected PSN.
    #[inline(always)]
    pub fn awaits(&self, qp: &QueuePair, from: End, envelope: Envelope) -> bool {
        let in_order = envelope.sequence == self.expected() || qp.service == Service::Unreliable;
        qp.accepts(from) && envelope.service == qp.service && in_order
    }

    /// Delivers a send, or a write with immediate data. [`Responder::commit`] must follow.
    #[inline(always)]
    pub fn deliver(&mut self, qp: &QueuePair, arrival: &Arrival) -> Verdict {
        if !self.awaits(qp, arrival.from, Envelope::of(arrival.head)) {
            return Verdict::Lost;
        }
        if self.unestablished {
            self.unestablished = false;
            self.publish_permit(qp);
            qp.events.raise(event_type::COMM_EST);
        }
        let verdict = if qp.service == Service::Extended {
            self.deliver_named(qp, arrival)
        } else {
            self.receive(
                qp,
                qp.srq.as_deref(),
                #[inline(always)]
                |domain, receive, target| arrival.place(qp, domain, receive, target),
            )
        };
        if verdict == Verdict::Done {
            self.expect(self.expected().wrapping_add(1));
        }
        verdict
    }

    #[inline(never)]
    fn deliver_named(&mut self, qp: &QueuePair, arrival: &Arrival) -> Verdict {
        let adapter = &qp.adapter;
        let number = arrival.shared_queue;
        let known = self.named.take().filter(|queue| queue.number == number);
        let queue = known.or_else(|| adapter.srqs.read().get(number).cloned());
        let Some(queue) = queue.filter(|_| adapter.node.xrc_pd(qp.pd, number).is_some()) else {
            return self.fail(qp, Verdict::INVALID_REQUEST);
        };
        let verdict = self.receive(qp, Some(&queue), |domain, receive, target| {
            arrival.place(qp, domain, receive, target)
        });
        self.named = Some(queue);
        verdict
    }

    /// Delivers a datagram. [`Responder::commit`] must follow.
    pub fn take_datagram(&mut self, qp: &QueuePair, datagram: &Datagram) -> Verdict {
        let Datagram { head, from, header, payload } = *datagram;
        let open = qp.kind == qp_type::UD && qp.is_receiving();
        if !open || (head.remote_addr >> 32) as u32 != self.qkey {
            return Verdict::Lost;
        }
        let header = if qp.adapter.port.is_ethernet { header.map(roce::ip_header) } else { header };
        self.receive(qp, qp.srq.as_deref(), |domain, receive, target| {
            let mut entry = completion(head, from, size_of::<ibv_grh>() as u32 + payload.len());
            check_datagram_fits(qp.number, receive, entry.byte_len)?;
            find_room(target, domain, receive, entry.byte_len)?;
            let copied = payload.copy_behind(header.unwrap_or_default().as_bytes(), target);
            copied.map_err(|fault| Failure::of_copy(fault, Failure::BAD_RECEIVE))?;
            entry.flags |= if header.is_some() { wc_flags::GRH } else { 0 };
            Ok(Entry { sl: Envelope::of(head).sequence.into(), ..entry })
        })
    }

    /// Calls `place` with the oldest receive of the SRQ `shared`, or else of the queue pair's own
    /// receive queue, and stages the CQE that results.
    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        qp: &QueuePair,
        shared: Option<&SharedQueue>,
        place: impl FnOnce(Domain, Request, &mut Spans) -> Result<Entry, Failure>,
    ) -> Verdict {
        qp.note_copying();
        let mut held = shared.map(|queue| (queue, queue.receives.lock()));
        let (receives, pd, srq) = match &mut held {
            Some((queue, receives)) => (&mut receives.queue, queue.pd, queue.number),
            None => (&mut self.receives, qp.pd, 0),
        };
        let Some(receive) = receives.oldest() else {
            if srq == 0 && self.receives.ring().is_some_and(SharedRing::is_broken) {
                qp.disconnect(qp_state::ERR);
                self.flush_both(qp);
            }
            return Verdict::NotReady(self.rnr_timer);
        };
        let (entry, verdict) = match place(Domain { pd, ..qp.domain() }, receive, &mut self.target)
        {
            Ok(entry) => (entry, Verdict::Done),
            Err(Failure::Receive(status, verdict)) => (failed(status), verdict),
            // UC has no NAKs, so an invalid request is silently dropped.
            Err(Failure::Request(_)) if qp.service == Service::Unreliable => return Verdict::Lost,
            Err(Failure::Request(verdict)) => return self.fail(qp, verdict),
            Err(Failure::Dropped(verdict)) => return verdict,
        };
        let wr_id = receive.head().wr_id;
        receives.pop();
        self.finished = self.finished.wrapping_add(1);
        self.staged.push(Entry { wr_id, finished: self.finished, qp: qp.number, srq, ..entry });
        if verdict != Verdict::Done {
            qp.disconnect(qp_state::ERR);
        }
        if let Some((queue, receives)) = &mut held {
            queue.count_taken(receives);
            if let Some(cq) = &queue.cq {
                cq.append(&mut self.staged);
            }
        }
        if verdict != Verdict::Done {
            self.flush_both(qp);
        }
        verdict
    }

    /// Adds the staged CQEs of earlier deliveries to the receive CQ.
    #[inline(always)]
    pub fn commit(&mut self, qp: &QueuePair) {
        if let Some(cq) = &qp.recv_cq {
            cq.append(&mut self.staged);
        }
        self.publish_barrier(qp);
    }

    pub fn flush(&mut self, qp: &QueuePair) {
        self.publish_permit(qp);
        if let Some(ring) = self.receives.ring().filter(|_| !self.asked_for_marks) {
            ring.ask_for_marks();
            self.asked_for_marks = true;
        }
        self.receives.drain(|wr_id| {
            self.finished = self.finished.wrapping_add(1);
            let entry = failed(wc_status::WR_FLUSH_ERR);
            self.staged.push(Entry { wr_id, finished: self.finished, qp: qp.number, ..entry });
        });
        self.commit(qp);
        if qp.srq.is_some() && !std::mem::replace(&mut self.reported_last_receive, true) {
            qp.events.raise(event_type::QP_LAST_WQE_REACHED);
        }
    }

    #[cold]
    fn flush_both(&mut self, qp: &QueuePair) {
        self.flush(qp);
        // The lock order forbids locking the requester here, so a timer flushes the send queue.
        qp.adapter.schedule(qp.number, Instant::now());
    }

    /// Moves the queue pair to the error state because of a bad request from its peer. No receive
    /// is at fault, so an asynchronous event reports the error.
    #[cold]
    pub fn fail(&mut self, qp: &QueuePair, verdict: Verdict) -> Verdict {
        qp.disconnect(qp_state::ERR);
        self.commit(qp);
        let access = verdict == Verdict::REMOTE_ACCESS;
        qp.events.raise(if access { event_type::QP_ACCESS_ERR } else { event_type::QP_REQ_ERR });
        self.flush_both(qp);
        verdict
    }
}
