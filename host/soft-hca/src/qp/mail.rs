//! Delivers the messages that other processes have written to this adapter's inboxes, and
//! acknowledges them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use verbring_abi::entry::TO_SHARED_QUEUE;
use verbring_abi::inbox::{Envelope, Service, opcode};
use verbring_host::hca::Request;

use super::frames::ANY_QP;
use super::operations::{PULL_PREAMBLE, is_message};
use super::responder::{Arrival, Datagram, Responder};
use super::{Attempt, End, QueuePair, Verdict};
use crate::adapter::Adapter;
use crate::ethernet::Waiting;
use crate::fabric::incoming::{Incoming, Message, TicketWords};
use crate::spans::{Domain, Miss, Payload};

/// The most messages that are delivered from one inbox in one call of `receive_mail`.
pub const TURN: usize = 32;

impl Responder {
    #[inline(always)]
    fn deliver_mail(&mut self, qp: &QueuePair, inbox: &Incoming, message: Message) -> Verdict {
        let head = message.head();
        let from = End { lid: inbox.lid, qp: Envelope::of(head).from };
        match message {
            _ if head.opcode == opcode::FAULT_NOTICE && qp.accepts(from) => {
                self.fail(qp, Verdict::from(head.rkey as u8))
            }
            _ if !is_message(head) => Verdict::Lost,
            Message::Carried(_, mut body) => {
                let srq = if head.flags & TO_SHARED_QUEUE == 0 { Some(0) } else { body.take() };
                let Some(shared_queue) = srq.map(|word: u64| word as u32) else {
                    return Verdict::Lost;
                };
                let payload = Payload::One(body);
                self.deliver(qp, &Arrival { head, from, shared_queue, payload, claim: None })
            }
            Message::Ticket(ticket) => self.pull(qp, inbox, ticket, from),
        }
    }

    /// Delivers a message whose payload is still in the sender's memory.
    #[inline(never)]
    fn pull(&mut self, qp: &QueuePair, inbox: &Incoming, ticket: Request, from: End) -> Verdict {
        let Some(peer) = &inbox.peer else { return Verdict::Lost };
        let [preamble, list @ ..] = ticket.sges() else { return Verdict::Lost };
        let head = ticket.head();
        let record = peer.node.qp(from.qp);
        let Some(claim) = peer.claim() else { return Verdict::Postponed };
        let current = u64::from(record.epoch.load(Relaxed)) == preamble.addr
            && preamble.lkey == PULL_PREAMBLE;
        if !current || !self.awaits(qp, from, Envelope::of(head)) {
            return Verdict::Lost;
        }
        let domain = Domain { node: &peer.node, pd: record.pd.load(Relaxed), qp: from.qp };
        let mut source = std::mem::take(&mut self.source);
        let verdict = match source.set_list(domain, list, preamble.length.into(), 0) {
            Ok(len) => {
                let payload = Payload::Many(&source, len as u32);
                let shared_queue = ticket.operands().shared_queue;
                let arrival = Arrival { head, from, shared_queue, payload, claim: Some(&claim) };
                self.deliver(qp, &arrival)
            }
            Err(Miss::Denied | Miss::Private) if !claim.is_broken() => Verdict::LOCAL_PROTECTION,
            Err(_) => Verdict::Postponed,
        };
        source.release();
        self.source = source;
        qp.adapter.watch_memory();
        verdict
    }
}

/// Delivers or drops a datagram or a frame. Without `receives_current`, `NotReady` asks the caller
/// to submit the guest's receives and try again. With it, `NotReady` comes only from a frame for
/// which the inbox is to be paused.
fn deliver_datagram(
    adapter: &Adapter,
    inbox: &mut Incoming,
    message: Message,
    receives_current: bool,
) -> Attempt {
    match message {
        Message::Carried(head, body) if Envelope::of(head).to == ANY_QP => {
            inbox.read_ahead(head);
            let waiting = if !receives_current {
                Waiting::ForAny
            } else if inbox.pause.is_allowed(inbox.position(), Instant::now()) {
                Waiting::ForBusy
            } else {
                Waiting::Never
            };
            adapter.receive_frame(inbox.lid, body, waiting)
        }
        _ => match Datagram::in_message(inbox.lid, message) {
            Some(datagram) => datagram.deliver(adapter, receives_current),
            None => Ok(()),
        },
    }
}

/// Delivers up to `TURN` messages from an inbox, and ACKs or NAKs each.
pub fn receive_mail(
    adapter: &Adapter,
    inbox: &mut Incoming,
    words: &mut TicketWords,
    submit_receives: &mut dyn FnMut(),
) {
    let addressee = |message: Message| {
        let envelope = Envelope::of(message.head());
        (envelope.service != Service::Datagram).then_some(envelope.to)
    };
    let mut left = TURN;
    let mut senders = 0;
    let mut refused = false;
    inbox.pause.end();
    let mut next = inbox.take(&adapter.node, words);
    while let Some(mut message) = next {
        let number = addressee(message);
        let qp: Option<Arc<QueuePair>> = number.and_then(|number| adapter.find_qp(number));
        // One lock serves a run of messages to the same queue pair.
        let mut responder = qp.as_ref().map(|qp| (qp, qp.responder.lock()));
        let mut looked_again = false;
        next = loop {
            let verdict = match (&mut responder, number) {
                (Some((qp, responder)), _) => responder.deliver_mail(qp, inbox, message),
                (None, Some(_)) => Verdict::Lost,
                (None, None) => deliver_datagram(adapter, inbox, message, looked_again)
                    .err()
                    .unwrap_or(Verdict::Done),
            };
            if matches!(verdict, Verdict::NotReady(_)) && !looked_again {
                let held = responder.take().map(|(qp, _)| qp);
                submit_receives();
                responder = held.map(|qp| (qp, qp.responder.lock()));
                looked_again = true;
                continue;
            }
            if matches!(verdict, Verdict::NotReady(_)) && number.is_none() {
                inbox.pause.begin(inbox.position(), Instant::now());
                break None;
            }
            let Envelope { from, service, .. } = Envelope::of(message.head());
            senders |= service.class(from);
            refused |= verdict != Verdict::Done;
            inbox.answer(message, verdict.into());
            left -= 1;
            looked_again = false;
            match if left > 0 { inbox.take(&adapter.node, words) } else { None } {
                Some(following) if addressee(following) == number => message = following,
                other => break other,
            }
        };
        // Publish the ACKs before the CQEs. Otherwise the program could see a message and send a
        // reply that overtakes the message's ACK.
        inbox.publish();
        if let Some((qp, mut responder)) = responder {
            responder.commit(qp);
        }
    }
    if inbox.pause.has_begun() && !inbox.has_mail() {
        inbox.pause.forget();
    }
    if let Some(peer) = &inbox.peer {
        peer.notify(senders, refused);
    }
}
