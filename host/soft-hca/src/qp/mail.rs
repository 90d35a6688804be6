//! Taking messages from other processes to their queue pairs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use verbring_host::hca::Request;

use super::message::{Envelope, FAULT_NOTICE, PULL_PREAMBLE, Service};
use super::responder::{Arrival, Datagram, Responder};
use super::{End, QueuePair, Verdict};
use crate::adapter::Adapter;
use crate::fabric::link::{Incoming, Words};
use crate::spans::{Domain, Miss, Payload, Span};

/// The most messages that one inbox delivers before the sender hears back.
const TURN: usize = 32;

impl Responder {
    #[inline(always)]
    fn deliver_mail(&mut self, qp: &QueuePair, inbox: &Incoming, message: Request) -> Verdict {
        let head = message.head();
        let from = End { lid: inbox.lid, qp: Envelope::of(head).from };
        let payload = Payload::One(Span::of(message.inline_data()));
        let shared_queue = message.operands().shared_queue;
        let arrival = Arrival { head, from, shared_queue, payload, claim: None };
        match head.opcode {
            FAULT_NOTICE if qp.accepts(from) => self.fail(qp, Verdict::from(head.rkey as u8)),
            FAULT_NOTICE => Verdict::Lost,
            _ if head.is_inline() => self.deliver(qp, &arrival),
            _ => self.pull(qp, inbox, message, arrival).unwrap_or(Verdict::Lost),
        }
    }

    /// Delivers a message whose payload is still in the sender's memory.
    #[inline(never)]
    fn pull(
        &mut self,
        qp: &QueuePair,
        inbox: &Incoming,
        message: Request,
        arrival: Arrival,
    ) -> Option<Verdict> {
        let (peer, (preamble, list)) = (inbox.peer.as_ref()?, message.sges().split_first()?);
        let (node, record) = (&peer.node, peer.node.qp(arrival.from.qp));
        let Some(claim) = peer.claim() else { return Some(Verdict::Postponed) };
        let current = u64::from(record.epoch.load(Relaxed)) == preamble.addr
            && preamble.lkey == PULL_PREAMBLE;
        if !current || !self.awaits(qp, arrival.from, Envelope::of(arrival.head)) {
            return None;
        }
        let domain = Domain { node, pd: record.pd.load(Relaxed), qp: arrival.from.qp };
        let mut source = std::mem::take(&mut self.source);
        let verdict = match source.set_list(domain, list, preamble.length.into(), 0) {
            Ok(len) => {
                let payload = Payload::Many(&source, len as u32);
                self.deliver(qp, &Arrival { payload, claim: Some(&claim), ..arrival })
            }
            Err(Miss::Denied) if !claim.is_broken() => Verdict::LOCAL_PROTECTION,
            Err(_) => Verdict::Postponed,
        };
        source.release();
        self.source = source;
        Some(verdict)
    }
}

/// Delivers the messages in an inbox, up to a turn's worth, and answers them.
pub fn receive_mail(
    adapter: &Adapter,
    inbox: &mut Incoming,
    words: &mut Words,
    submit_receives: &mut dyn FnMut(),
) {
    let addressee = |message: Request| {
        let envelope = Envelope::of(message.head());
        (envelope.service != Service::Datagram).then_some(envelope.to)
    };
    let mut left = TURN;
    let mut next = inbox.take(words);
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
                (None, None) => Datagram::in_message(inbox.lid, message)
                    .deliver(adapter, looked_again)
                    .err()
                    .unwrap_or(Verdict::Done),
            };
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
        // Before the program can see the messages, so that no reply overtakes their answers.
        inbox.publish(&adapter.node);
        if let Some((qp, mut responder)) = responder {
            responder.commit(qp);
        }
    }
    inbox.peer.as_ref().inspect(|peer| peer.node.wake());
}
