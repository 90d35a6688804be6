//! Executes single work requests, in one of three ways.
//!
//! RDMA writes, reads and atomics access the peer's memory directly. A request that consumes a
//! receive calls the peer's responder if that is on this adapter. Otherwise it is *mailed*: written
//! to this adapter's inbox in the peer's process.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use verbring_abi::entry::{HEAD_WORDS, Head};
use verbring_abi::inbox::{Envelope, MAX_PAYLOAD, Service, opcode};
use verbring_abi::verbs::{access, ibv_sge, qp_type, wr_opcode};
use verbring_host::hca::Request;
use zerocopy::IntoBytes;

use super::responder::{Arrival, Responder};
use super::{Attempt, End, QueuePair, Verdict, connection};
use crate::Guard;
use crate::attributes::MAX_MESSAGE;
use crate::copying::Fault;
use crate::fabric::Claim;
use crate::fabric::incoming::TicketWords;
use crate::fabric::link::{Outbox, Peer};
use crate::guest::Session;
use crate::spans::{Domain, Miss, Payload, Span, Spans, Target};

/// Payloads up to this size are copied into the inbox. Larger ones go as tickets, because the extra
/// copy would cost more than the responder's claim and key lookup.
const CARRIED_BYTES: u32 = 256;
/// The lkey of the pseudo-SGE that precedes a ticket's SGEs. Its `addr` is the sending queue pair's
/// epoch, and its `length` is the payload's total length.
pub const PULL_PREAMBLE: u32 = 0;

/// A message's position in the inbox, and whether it went as a ticket.
pub struct Mailed {
    pub position: u64,
    pub as_ticket: bool,
}

/// Where a queue pair's peer is.
#[derive(Default)]
pub enum Route {
    #[default]
    Unknown,
    Local(Arc<QueuePair>),
    Remote(Arc<Peer>),
}

/// The part of a requester's state that executing a work request needs: the PSN, and reusable lists
/// for the local and the remote buffer.
#[derive(Default)]
pub struct Tools {
    /// The low 16 bits of the next PSN. It counts whole messages, since there are no packets.
    pub sequence: u16,
    own: Spans,
    /// Release it after a burst, to drop the references to the peer's mapped memory.
    pub theirs: Spans,
}

/// Whether this opcode consumes a receive WQE at the responder.
#[inline(always)]
pub fn is_message(head: Head) -> bool {
    use wr_opcode::{RDMA_WRITE_WITH_IMM, SEND, SEND_WITH_IMM, SEND_WITH_INV};
    matches!(head.opcode.into(), SEND | SEND_WITH_IMM | SEND_WITH_INV | RDMA_WRITE_WITH_IMM)
}

/// The bytes that a request sends.
#[inline(always)]
pub fn payload<'a>(
    qp: &'a QueuePair,
    request: Request<'a>,
    spans: &'a mut Spans,
) -> Attempt<Payload<'a>> {
    if let Some(only) = request.only_sge()
        && only.length <= MAX_MESSAGE
        && let Some(span) = qp.domain().contiguous(only.lkey, only.addr, only.length, 0)
    {
        return Ok(Payload::One(span));
    }
    if request.head().is_inline() {
        return Ok(Payload::One(Span::of(request.inline_data())));
    }
    own_list(qp, request, spans, 0).map(|len| Payload::Many(spans, len))
}

#[inline(never)]
fn own_list(qp: &QueuePair, request: Request, spans: &mut Spans, rights: u32) -> Attempt<u32> {
    let len = spans.set_list(qp.domain(), request.sges(), u64::MAX, rights);
    let len = len.map_err(|_| Verdict::LOCAL_PROTECTION)?;
    u32::try_from(len).ok().filter(|len| *len <= MAX_MESSAGE).ok_or(Verdict::LOCAL_LENGTH)
}

/// Executes a run of work requests for one peer. Each lock or claim is taken when first needed and
/// then kept. Dropping the burst releases them and notifies the peer.
pub struct Burst<'a> {
    qp: &'a QueuePair,
    peer: End,
    route: &'a Route,
    /// The remote queue pair's protection domain and access flags, once the connection is checked.
    target: Option<(Domain<'a>, u32)>,
    claim: Option<Claim<'a>>,
    responder: Option<Guard<'a, Responder>>,
    outbox: Option<Guard<'a, Outbox>>,
    /// `Some` if the peer must be notified when the burst ends. `Some(true)` wakes its host even if
    /// its guest polls.
    news: Option<bool>,
    session: Option<Session<'a>>,
}

impl<'a> Burst<'a> {
    #[inline(always)]
    pub fn new(qp: &'a QueuePair, peer: End, route: &'a Route) -> Self {
        Self {
            qp,
            peer,
            route,
            target: None,
            claim: None,
            responder: None,
            outbox: None,
            news: None,
            session: None,
        }
    }

    /// Takes the guest's lock for the rest of the burst.
    #[inline(always)]
    fn enter(&mut self) -> Attempt {
        if self.session.is_none() {
            self.session = Some(self.qp.adapter.guest.enter().ok_or(Verdict::Postponed)?);
        }
        Ok(())
    }

    #[inline(always)]
    fn outbox(&mut self, peer: &'a Peer) -> Attempt<&mut Outbox> {
        self.enter()?;
        let outbox = self.outbox.get_or_insert_with(|| peer.outbox.lock());
        // Checked under the lock, so that nothing is queued after a dead peer was given up.
        if outbox.lost || peer.node.dead.load(Relaxed) { Err(Verdict::Gone) } else { Ok(outbox) }
    }

    /// Arranges for the queue pair to be resumed when the peer acknowledges more messages.
    pub fn wait_for_acks(&mut self) {
        if let Route::Remote(peer) = self.route {
            self.outbox.get_or_insert_with(|| peer.outbox.lock()).wait_for_acks(self.qp.number);
        }
    }

    /// Whether the request must go through [`Burst::mail`].
    #[inline(always)]
    pub fn needs_mail(&self, head: Head) -> bool {
        matches!(self.route, Route::Remote(_)) && is_message(head)
    }

    /// Executes a work request that need not be mailed, and returns its length in bytes.
    #[inline(always)]
    pub fn execute(&mut self, request: Request, tools: &mut Tools) -> Attempt<u32> {
        let head = request.head();
        if self.claim.as_ref().is_some_and(Claim::is_awaited) {
            self.claim = None;
            self.target = None;
        }
        if u32::from(head.opcode) == wr_opcode::RDMA_WRITE {
            let payload = payload(self.qp, request, &mut tools.own)?;
            let len = payload.len();
            let domain = self.reach(request, access::REMOTE_WRITE)?;
            let target = domain.contiguous(head.rkey, head.remote_addr, len, access::REMOTE_WRITE);
            if let (Some(target), Payload::One(source)) = (target, payload) {
                target.fill_from(source);
            } else {
                self.find(request, len, access::REMOTE_WRITE, &mut tools.theirs)?;
                let copied = payload.copy_to(&tools.theirs, self.claim.as_ref());
                copied.map_err(|fault| self.blame(fault, Fault::Target))?;
            }
            Ok(len)
        } else if is_message(head) {
            let payload = payload(self.qp, request, &mut tools.own)?;
            let Route::Local(peer) = self.route else { return Err(Verdict::Lost) };
            if peer.srq.is_some() {
                self.enter()?;
            }
            let head = self.envelope(tools.sequence).around(head);
            let shared_queue = request.operands().shared_queue;
            let responder = self.responder.get_or_insert_with(|| peer.responder.lock());
            let from = self.qp.end();
            let arrival = Arrival { head, from, shared_queue, payload, claim: None };
            match responder.deliver(peer, &arrival) {
                Verdict::Done => tools.sequence = tools.sequence.wrapping_add(1),
                verdict => return Err(verdict),
            }
            Ok(payload.len())
        } else {
            self.execute_other(request, tools)
        }
    }

    #[inline(always)]
    fn envelope(&self, sequence: u16) -> Envelope {
        Envelope { to: self.peer.qp, from: self.qp.number, sequence, service: self.qp.service }
    }

    #[inline(never)]
    fn execute_other(&mut self, request: Request, tools: &mut Tools) -> Attempt<u32> {
        match request.head().opcode.into() {
            wr_opcode::BIND_MW | wr_opcode::LOCAL_INV => {
                // With XRC, remote requests arrive on other queue pairs than the one that binds the
                // window, so the window is tied to none.
                let qp = if self.qp.kind == qp_type::XRC_SEND { 0 } else { self.qp.number };
                let domain = Domain { qp, ..self.qp.domain() };
                self.qp.adapter.change_window(domain, request).map(|()| 0)
            }
            wr_opcode::ATOMIC_WRITE => {
                let mut word = 0_u64;
                let source = payload(self.qp, request, &mut tools.own)?;
                if source.len() != 8 {
                    return Err(Verdict::LOCAL_LENGTH);
                }
                let copied = source.copy_into(Target::of_mut(word.as_mut_bytes()));
                copied.map_err(|_| Verdict::LOCAL_PROTECTION)?;
                self.update(request, access::REMOTE_WRITE, &mut tools.theirs, |_| Some(word))?;
                Ok(8)
            }
            _ => self.fetch(request, tools),
        }
    }

    /// Atomically applies `change` to the request's remote 8-byte word, and returns the old value.
    fn update(
        &mut self,
        request: Request,
        right: u32,
        theirs: &mut Spans,
        change: impl Fn(u64) -> Option<u64>,
    ) -> Attempt<u64> {
        if !request.head().remote_addr.is_multiple_of(8) {
            self.reach(request, right)?;
            return Err(self.violation(Verdict::INVALID_REQUEST));
        }
        self.find(request, 8, right, theirs)?;
        match theirs.update_word(self.claim.as_ref(), change) {
            Some(updated) => updated.map_err(|fault| self.blame(fault, Fault::Target)),
            None => Err(self.violation(Verdict::INVALID_REQUEST)),
        }
    }

    /// The verdict for a failed copy. `remote` says whether the source or the target is the peer's.
    #[cold]
    fn blame(&mut self, fault: Fault, remote: Fault) -> Verdict {
        match fault {
            Fault::Broken => Verdict::Postponed,
            _ if fault == remote => self.violation(Verdict::REMOTE_ACCESS),
            _ => Verdict::LOCAL_PROTECTION,
        }
    }

    /// Executes an RDMA read, a fetch-and-add or a compare-and-swap.
    fn fetch(&mut self, request: Request, tools: &mut Tools) -> Attempt<u32> {
        let head = request.head();
        let Tools { own, theirs, .. } = tools;
        let len = own_list(self.qp, request, own, access::LOCAL_WRITE)?;
        if u32::from(head.opcode) == wr_opcode::RDMA_READ {
            self.find(request, len, access::REMOTE_READ, theirs)?;
            let copied = Payload::Many(theirs, len).copy_to(own, self.claim.as_ref());
            return copied.map(|()| len).map_err(|fault| self.blame(fault, Fault::Source));
        }
        if len != 8 {
            return Err(Verdict::LOCAL_LENGTH);
        }
        let [operand, swap] = request.operands().values;
        let change = |old: u64| match head.opcode.into() {
            wr_opcode::ATOMIC_FETCH_AND_ADD => Some(old.wrapping_add(operand)),
            _ => (old == operand).then_some(swap),
        };
        let old = self.update(request, access::REMOTE_ATOMIC, theirs, change)?;
        let copied = Payload::One(Span::of(old.as_bytes())).copy_to(own, None);
        copied.map(|()| len).map_err(|_| Verdict::LOCAL_PROTECTION)
    }

    /// Checks the request's rkey and remote range, and sets `spans` to that memory.
    #[inline(never)]
    fn find(&mut self, request: Request, len: u32, right: u32, spans: &mut Spans) -> Attempt {
        let found = spans.set_range(self.reach(request, right)?, request.head(), len, right);
        found.map_err(|miss| match miss {
            Miss::Shortage => Verdict::Postponed,
            // If our claim was broken while this thread was stopped, the lookup may have read
            // half-updated records. Try again instead of failing.
            Miss::Denied | Miss::Private if self.claim.as_ref().is_some_and(Claim::is_broken) => {
                Verdict::Postponed
            }
            Miss::Denied => self.violation(Verdict::REMOTE_ACCESS),
            Miss::Private => self.violation(Verdict::REMOTE_OPERATION),
        })
    }

    /// The remote protection domain in which to look up the request's rkey. Fails unless the remote
    /// queue pair is connected to ours and grants `right`.
    #[inline(always)]
    fn reach(&mut self, request: Request, right: u32) -> Attempt<Domain<'a>> {
        let (domain, rights) = match self.target {
            Some(target) => target,
            None => {
                let target = self.connect()?;
                *self.target.insert(target)
            }
        };
        let pd = match self.qp.service {
            Service::Extended => domain.node.xrc_pd(domain.pd, request.operands().shared_queue),
            _ => Some(domain.pd),
        };
        let granted = pd.filter(|_| rights & right != 0).map(|pd| Domain { pd, ..domain });
        granted.ok_or_else(|| self.violation(Verdict::INVALID_REQUEST))
    }

    #[inline(always)]
    fn connect(&mut self) -> Attempt<(Domain<'a>, u32)> {
        let node = match self.route {
            Route::Unknown => return Err(Verdict::Lost),
            Route::Local(_) => &self.qp.adapter.node,
            // A dead peer's memory stays mapped here, so a copy would seem to succeed. Hence the
            // check that it is alive.
            Route::Remote(peer) if peer.node.is_alive() => {
                self.claim = Some(peer.claim().ok_or(Verdict::Postponed)?);
                &peer.node
            }
            Route::Remote(_) => return Err(Verdict::Gone),
        };
        let record = node.qp(self.peer.qp);
        let connected = record.connection.load(Acquire) == connection(self.peer.qp, self.qp.end());
        let rights = record.rights.load(Relaxed);
        if !connected || rights >> 24 != self.qp.service as u32 {
            return Err(Verdict::Lost);
        }
        Ok((Domain { node, pd: record.pd.load(Relaxed), qp: self.peer.qp }, rights))
    }

    /// On a reliable service, moves the remote queue pair to the error state, as a hardware
    /// responder does when it rejects a request. Returns the verdict for the requester.
    #[cold]
    fn violation(&mut self, verdict: Verdict) -> Verdict {
        match self.route {
            _ if !self.qp.service.is_acknowledged() => {}
            Route::Local(peer) => {
                let responder = self.responder.get_or_insert_with(|| peer.responder.lock());
                if peer.accepts(self.qp.end()) {
                    responder.fail(peer, verdict);
                }
            }
            // The memory of a dead process cannot be opened, which is no fault of the request.
            Route::Remote(peer) if !peer.node.is_alive() => return Verdict::Gone,
            Route::Remote(peer) => {
                let rkey = u8::from(verdict).into();
                let notice = Head { opcode: opcode::FAULT_NOTICE, rkey, ..Head::default() };
                let head = self.envelope(0).around(notice);
                // The notice may be lost, as a packet may. Nothing waits for its acknowledgement.
                if let Ok(outbox) = self.outbox(peer) {
                    let _ = outbox.push(head, &[], Payload::EMPTY);
                }
                self.news = Some(true);
            }
            Route::Unknown => {}
        }
        verdict
    }

    /// Writes a message to the inbox of a peer in another process. Returns `None` if that is full,
    /// and the queue pair is then resumed when there is room.
    #[inline(always)]
    pub fn mail(&mut self, request: Request, tools: &mut Tools) -> Attempt<Option<Mailed>> {
        let qp = self.qp;
        let Route::Remote(peer) = self.route else { return Err(Verdict::Lost) };
        let payload = payload(qp, request, &mut tools.own)?;
        let head = self.envelope(tools.sequence).around(request.head());
        // Copy a longer payload into the inbox too if the receiving guest polls, because it can
        // then take the message without a VM exit.
        let for_guest = || {
            let plain = matches!(head.opcode.into(), wr_opcode::SEND | wr_opcode::SEND_WITH_IMM);
            let fits = payload.len() as usize <= MAX_PAYLOAD && qp.service == Service::Reliable;
            plain && fits && peer.polls(qp.service.class(self.peer.qp))
        };
        let carried = request.head().is_inline() || payload.len() <= CARRIED_BYTES || for_guest();
        let shared_queue = u64::from(request.operands().shared_queue);
        let operands = &shared_queue.as_bytes()[..head.operands_len()];

        let outbox = self.outbox(peer)?;
        let position = if carried {
            outbox.push(head, operands, payload).map_err(|_| Verdict::LOCAL_PROTECTION)?
        } else {
            let addr = qp.record().epoch.load(Relaxed).into();
            let preamble = ibv_sge { addr, length: payload.len(), lkey: PULL_PREAMBLE };
            let parts = [operands, preamble.as_bytes(), request.sges().as_bytes()];
            outbox.push_ticket(ticket(&mut [0; _], head, parts))
        };
        if position.is_some() {
            tools.sequence = tools.sequence.wrapping_add(1);
        } else {
            outbox.wait_for_acks(qp.number);
        }
        self.news.get_or_insert(false);
        Ok(position.map(|position| Mailed { position, as_ticket: !carried }))
    }
}

/// Builds a ticket in `words`, with the concatenation of `parts` as its body.
fn ticket<'a>(words: &'a mut TicketWords, head: Head, parts: [&[u8]; 3]) -> Request<'a> {
    let body = words[HEAD_WORDS..].as_mut_bytes();
    let mut len = 0;
    for part in parts {
        body[len..][..part.len()].copy_from_slice(part);
        len += part.len();
    }
    words[..HEAD_WORDS].copy_from_slice(&Head { body_len: len as u16, ..head }.to_words());
    Request::first_in(words).expect("the words hold the longest list")
}

impl Drop for Burst<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.route {
            Route::Local(peer) if let Some(responder) = &mut self.responder => {
                responder.commit(peer)
            }
            Route::Remote(peer) if self.news.is_some() => {
                self.outbox = None;
                // If our guest polls for the ACK, it has the peer's host woken when the ACK is
                // late. Otherwise nobody would notice, so wake that host now.
                let watched = peer.is_linked() && self.qp.adapter.guest.polls(self.qp.class());
                let urgent = self.news == Some(true) || !watched;
                peer.notify(self.qp.service.class(self.peer.qp), urgent);
                self.qp.adapter.watch_for_death();
            }
            _ => {}
        }
        if self.claim.take().is_some() {
            self.qp.adapter.watch_memory();
        }
    }
}
