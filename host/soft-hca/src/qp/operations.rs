//! Carrying one request out: on the peer's memory, by its responder, or as a message to it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use verbring_abi::entry::{HEAD_WORDS, Head};
use verbring_abi::verbs::{access, ibv_sge, send_flags, wr_opcode};
use verbring_host::hca::Request;
use zerocopy::IntoBytes;

use super::responder::Responder;
use super::{End, QueuePair, Verdict, connection};
use crate::Guard;
use crate::attributes::MAX_MESSAGE;
use crate::fabric::Claim;
use crate::fabric::link::{Outbox, Peer, Sender, Words};
use crate::spans::{Domain, Payload, Span, Spans};

/// The opcode of a message that tells a responder of a request that broke its rules.
pub const FAULT_NOTICE: u8 = 0xff;
/// The key of the element that precedes a message's list, and holds the epoch and the length.
pub const PULL_PREAMBLE: u32 = 0;
/// Payloads up to this size travel in the message. For larger ones that costs more than the
/// receiver's claim and lookup.
const CARRIED_BYTES: u32 = 256;

/// What a message has in place of a `wr_id`.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub to: u32,
    pub from: u32,
    pub sequence: u16,
}

impl Envelope {
    #[inline(always)]
    pub fn of(Head { wr_id: word, .. }: Head) -> Self {
        Self {
            to: (word >> 40) as u32,
            from: (word >> 16) as u32 & 0xff_ffff,
            sequence: word as u16,
        }
    }

    #[inline(always)]
    fn word(self) -> u64 {
        u64::from(self.to) << 40 | u64::from(self.from) << 16 | u64::from(self.sequence)
    }
}

/// Where a queue pair's peer is.
#[derive(Default)]
pub enum Route {
    #[default]
    Unknown,
    Local(Arc<QueuePair>),
    Remote(Arc<Peer>),
}

/// The parts of a requester that requests are carried out with.
#[derive(Default)]
pub struct Tools {
    /// The low bits of the next message's sequence number.
    pub sequence: u16,
    own: Spans,
    theirs: Spans,
}

/// Whether the responder takes part in requests with this opcode.
#[inline(always)]
pub fn is_message(head: Head) -> bool {
    use wr_opcode::{RDMA_WRITE_WITH_IMM, SEND, SEND_WITH_IMM};
    matches!(head.opcode.into(), SEND | SEND_WITH_IMM | RDMA_WRITE_WITH_IMM)
}

/// The bytes that a request sends.
#[inline(always)]
fn payload<'a>(
    qp: &QueuePair,
    request: Request,
    spans: &'a mut Spans,
) -> Result<Payload<'a>, Verdict> {
    if request.head().is_inline() {
        return Ok(Payload::One(Span::of(request.inline_data())));
    }
    if let [only] = request.sges()
        && only.length <= MAX_MESSAGE
        && let Some(span) = qp.domain().contiguous(only.lkey, only.addr, only.length, 0)
    {
        return Ok(Payload::One(span));
    }
    own_list(qp, request, spans, 0).map(|len| Payload::Many(spans, len))
}

#[inline(never)]
fn own_list(
    qp: &QueuePair,
    request: Request,
    spans: &mut Spans,
    rights: u32,
) -> Result<u32, Verdict> {
    let len = spans.set_list(qp.domain(), request.sges(), u64::MAX, rights);
    let len = len.ok_or(Verdict::LOCAL_PROTECTION)?;
    u32::try_from(len).ok().filter(|len| *len <= MAX_MESSAGE).ok_or(Verdict::LOCAL_LENGTH)
}

/// A run of requests to one peer. Whatever it must lock or claim, it takes once.
pub struct Burst<'a> {
    qp: &'a QueuePair,
    peer: End,
    route: &'a Route,
    /// The peer's memory and what its queue pair allows, once that has been checked.
    target: Option<(Domain<'a>, u32)>,
    claim: Option<Claim<'a>>,
    responder: Option<Guard<'a, Responder>>,
    outbox: Option<Guard<'a, Outbox>>,
}

impl<'a> Burst<'a> {
    #[inline(always)]
    pub fn new(qp: &'a QueuePair, peer: End, route: &'a Route) -> Self {
        Self { qp, peer, route, target: None, claim: None, responder: None, outbox: None }
    }

    /// Whether the request must go through [`Burst::mail`].
    #[inline(always)]
    pub fn needs_mail(&self, head: Head) -> bool {
        matches!(self.route, Route::Remote(_)) && is_message(head)
    }

    /// Carries out a request that needs no mail, and returns its length.
    #[inline(always)]
    pub fn execute(&mut self, request: Request, tools: &mut Tools) -> Result<u32, Verdict> {
        let head = request.head();
        if u32::from(head.opcode) == wr_opcode::RDMA_WRITE {
            let payload = payload(self.qp, request, &mut tools.own)?;
            let (len, domain) = (payload.len(), self.reach(access::REMOTE_WRITE)?);
            let target = domain.contiguous(head.rkey, head.remote_addr, len, access::REMOTE_WRITE);
            if let (Some(target), Payload::One(source)) = (target, payload) {
                target.fill_from(source);
            } else {
                self.find(head, len, access::REMOTE_WRITE, &mut tools.theirs)?;
                payload.copy_to(&tools.theirs);
            }
            Ok(len)
        } else if is_message(head) {
            let payload = payload(self.qp, request, &mut tools.own)?;
            let Route::Local(peer) = self.route else { return Err(Verdict::Lost) };
            let responder = self.responder.get_or_insert_with(|| peer.responder.lock());
            match responder.deliver(peer, (self.qp.end(), tools.sequence), head, payload) {
                Verdict::Done => tools.sequence = tools.sequence.wrapping_add(1),
                verdict => return Err(verdict),
            }
            Ok(payload.len())
        } else {
            self.fetch(request, tools)
        }
    }

    /// A read or an atomic.
    #[inline(never)]
    fn fetch(&mut self, request: Request, tools: &mut Tools) -> Result<u32, Verdict> {
        let (head, Tools { own, theirs, .. }) = (request.head(), tools);
        let len = own_list(self.qp, request, own, access::LOCAL_WRITE)?;
        if u32::from(head.opcode) == wr_opcode::RDMA_READ {
            self.find(head, len, access::REMOTE_READ, theirs)?;
            own.fill_from(theirs.pieces());
            return Ok(len);
        }
        if len != 8 {
            return Err(Verdict::LOCAL_LENGTH);
        }
        self.find(head, len, access::REMOTE_ATOMIC, theirs)?;
        let [operand, swap] = request.operands();
        let change = |old: u64| match head.opcode.into() {
            wr_opcode::ATOMIC_FETCH_AND_ADD => Some(old.wrapping_add(operand)),
            _ => (old == operand).then_some(swap),
        };
        let old = head.remote_addr.is_multiple_of(8).then(|| theirs.update_word(change)).flatten();
        let old = old.ok_or_else(|| self.violation(Verdict::INVALID_REQUEST))?;
        own.fill_from(&[Span::of(old.as_bytes())]);
        Ok(len)
    }

    /// Looks up the remote range of a request.
    #[inline(never)]
    fn find(&mut self, head: Head, len: u32, right: u32, spans: &mut Spans) -> Result<(), Verdict> {
        let found =
            spans.set_range(self.reach(right)?, head.rkey, head.remote_addr, len.into(), right);
        found.ok_or_else(|| self.violation(Verdict::REMOTE_ACCESS))
    }

    /// The peer's domain, if its queue pair is connected to ours and grants `right`.
    #[inline(always)]
    fn reach(&mut self, right: u32) -> Result<Domain<'a>, Verdict> {
        let (domain, rights) = match self.target {
            Some(target) => target,
            None => self.connect().inspect(|target| self.target = Some(*target))?,
        };
        if rights & right == 0 { Err(self.violation(Verdict::INVALID_REQUEST)) } else { Ok(domain) }
    }

    #[inline(always)]
    fn connect(&mut self) -> Result<(Domain<'a>, u32), Verdict> {
        let node = match self.route {
            Route::Unknown => return Err(Verdict::Lost),
            Route::Local(_) => &self.qp.adapter.node,
            Route::Remote(peer) if peer.node.was_alive_lately() => &peer.node,
            Route::Remote(_) => return Err(Verdict::Gone),
        };
        let record = node.qp(self.peer.qp);
        let expected = connection(self.peer.qp, self.qp.end());
        let connected = || record.connection.load(Acquire) == expected;
        // Only the connected peer claims, so a stranger cannot get in its way.
        if !node.is_local() && connected() {
            self.claim = Claim::take(&record.claims[0], self.qp.end().lid);
        }
        if !connected() || !(node.is_local() || self.claim.is_some()) {
            return Err(Verdict::Lost);
        }
        Ok((Domain { node, pd: record.pd.load(Relaxed) }, record.rights.load(Relaxed)))
    }

    /// Fails the peer's queue pair too, as a responder does that refuses a request.
    #[cold]
    fn violation(&mut self, verdict: Verdict) -> Verdict {
        match self.route {
            Route::Local(peer) => {
                let responder = self.responder.get_or_insert_with(|| peer.responder.lock());
                if peer.accepts(self.qp.end()) {
                    responder.fail(peer, None, verdict);
                }
            }
            // The memory of a dead process cannot be opened, which is no fault of the request.
            Route::Remote(peer) if !peer.node.is_alive() => return Verdict::Gone,
            Route::Remote(peer) => {
                let envelope = Envelope { to: self.peer.qp, from: self.qp.number, sequence: 0 };
                let head = Head { opcode: FAULT_NOTICE, wr_id: envelope.word(), ..Head::default() };
                let outbox = self.outbox.get_or_insert_with(|| peer.outbox.lock());
                // Like a packet, the notice may be lost. No queue pair awaits its verdict.
                let _ = outbox.push(Sender { qp: 0, attempt: 0 }, head, &mut [0; _]);
            }
            Route::Unknown => {}
        }
        verdict
    }

    /// Sends a message to another process, and returns whether its inbox had room.
    #[inline(always)]
    pub fn mail(
        &mut self,
        request: Request,
        attempt: u32,
        tools: &mut Tools,
        words: &mut Words,
    ) -> Result<bool, Verdict> {
        let (qp, Route::Remote(peer)) = (self.qp, self.route) else { return Err(Verdict::Lost) };
        let payload = payload(qp, request, &mut tools.own)?;
        let envelope = Envelope { to: self.peer.qp, from: qp.number, sequence: tools.sequence };
        let mut head = Head { wr_id: envelope.word(), ..request.head() };
        let body = words[HEAD_WORDS..].as_mut_bytes();
        if head.is_inline() || payload.len() <= CARRIED_BYTES {
            head.flags |= send_flags::INLINE as u8;
            head.body_len = payload.len() as u16;
            payload.copy_out(&mut body[..payload.len() as usize]);
        } else {
            let addr = qp.record().epoch.load(Relaxed).into();
            let preamble = ibv_sge { addr, length: payload.len(), lkey: PULL_PREAMBLE };
            let (first, list) = body.split_at_mut(size_of::<ibv_sge>());
            first.copy_from_slice(preamble.as_bytes());
            list[..head.body_len.into()].copy_from_slice(request.sges().as_bytes());
            head.body_len += size_of::<ibv_sge>() as u16;
        }

        let outbox = self.outbox.get_or_insert_with(|| peer.outbox.lock());
        // Checked under the lock, so that nothing is queued after a dead peer was given up.
        if peer.node.dead.load(Relaxed) {
            return Err(Verdict::Gone);
        }
        let sent = outbox.push(Sender { qp: qp.number, attempt }, head, words);
        if sent {
            tools.sequence = tools.sequence.wrapping_add(1);
        } else if !outbox.blocked.contains(&qp.number) {
            outbox.blocked.push(qp.number);
        }
        Ok(sent)
    }
}

impl Drop for Burst<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.route {
            Route::Local(peer) => self.responder.iter_mut().for_each(|held| held.commit(peer)),
            Route::Remote(peer) if self.outbox.take().is_some() => {
                peer.node.wake();
                self.qp.adapter.watch_for_death();
            }
            _ => {}
        }
    }
}
