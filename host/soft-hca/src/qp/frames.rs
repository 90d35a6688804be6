//! Sending and receiving on a raw-packet queue pair. Between adapters a frame travels as a datagram
//! with no destination queue pair, because the receiving port's flow rules choose that.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use verbring_abi::entry::Head;
use verbring_abi::inbox::{Envelope, Service};
use verbring_abi::verbs::{send_flags, wc_opcode, wr_opcode};
use verbring_host::hca::Request;

use super::operations::payload;
use super::responder::{Failure, find_room, room_in};
use super::transmitter::{Transmission, Transmitter};
use super::{Attempt, QueuePair, Verdict};
use crate::cq::Entry;
use crate::ethernet::headers::{self, ETHERNET_HEADER_LEN, Headers, VLAN_TAG};
use crate::ethernet::{MAX_FRAME, MIN_FRAME, Waiting};
use crate::fabric::pause::ALLOWANCE;
use crate::spans::{Payload, Span, Spans, Target};

/// The destination queue pair in a frame's envelope. No real queue pair has this number.
pub const ANY_QP: u32 = 1;

/// The result of offering a frame to a queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reception {
    Delivered,
    NoReceive,
    /// The queue is in no state to receive.
    NotReady,
    /// The oldest receive is too short, or its memory is not registered.
    Refused,
}

/// The frame that a queue pair is sending.
#[derive(Default)]
pub struct Outgoing {
    /// A copy, so that every port gets the same bytes.
    bytes: Vec<u8>,
    /// The other ports that it has yet to reach.
    ports: Vec<u16>,
    /// Its length before padding. Set once this port's own flow rules have seen the frame.
    started: Option<u32>,
    /// When it began to wait for a receive in one of this port's own queues.
    paused_since: Option<Instant>,
    source: Spans,
}

impl Outgoing {
    pub fn forget(&mut self) {
        self.started = None;
        self.paused_since = None;
    }

    /// Sends the oldest request, and returns its length, or `None` if an inbox is full.
    pub fn send(&mut self, sender: &mut Transmitter, request: Request) -> Attempt<Option<u32>> {
        let qp = sender.qp;
        if self.started.is_none() {
            self.started = Some(self.start(qp, request, sender.receives_current)?);
        }
        let envelope =
            Envelope { to: ANY_QP, from: qp.number, sequence: 0, service: Service::Datagram };
        let head = envelope.around(Head { opcode: wr_opcode::SEND as u8, ..Head::default() });
        while let Some(&lid) = self.ports.last() {
            match sender.send(lid, head, &self.bytes, Payload::EMPTY)? {
                Transmission::Sent => {}
                Transmission::Blocked => return Ok(None),
                Transmission::Dropped => qp.adapter.ethernet.steering.lock().counts.congested += 1,
                Transmission::Unreachable => qp.adapter.ethernet.switch.lock().forget(lid),
            }
            self.ports.pop();
        }
        Ok(self.started)
    }

    /// Copies the frame, finds its ports, and gives it to this port's rules. Returns its length.
    fn start(&mut self, qp: &QueuePair, request: Request, receives_current: bool) -> Attempt<u32> {
        // The port does not offer checksums, and must not let a frame go without one.
        if u32::from(request.head().flags) & send_flags::IP_CSUM != 0 {
            return Err(Verdict::LOCAL_OPERATION);
        }
        let payload = payload(qp, request, &mut self.source)?;
        let len = payload.len() as usize;
        if !(ETHERNET_HEADER_LEN..=MAX_FRAME).contains(&len) {
            return Err(Verdict::LOCAL_LENGTH);
        }
        self.bytes.resize(len.max(MIN_FRAME), 0);
        let (frame, padding) = self.bytes.split_at_mut(len);
        payload.copy_into(Target::of_mut(frame)).map_err(|_| Verdict::LOCAL_PROTECTION)?;
        padding.fill(0);

        let adapter = &qp.adapter;
        let addresses = headers::addresses(&self.bytes);
        let origin =
            adapter.ethernet.switch.lock().route(adapter, qp.pd, addresses, &mut self.ports);
        let waiting = match self.paused_since {
            _ if !receives_current => Waiting::ForAny,
            Some(start) if start.elapsed() > ALLOWANCE => Waiting::Never,
            _ => Waiting::ForBusy,
        };
        let mut steering = adapter.ethernet.steering.lock();
        match steering.steer(&self.bytes, origin, waiting) {
            Err(Verdict::NO_RECEIVE) if receives_current => {
                self.paused_since.get_or_insert_with(Instant::now);
                return Err(Verdict::Postponed);
            }
            outcome => outcome?,
        }
        steering.counts.sent += 1;
        Ok(len as u32)
    }
}

impl QueuePair {
    pub fn lacks_receive(&self) -> bool {
        let mut responder = self.responder.lock();
        let is_empty = match &self.srq {
            Some(srq) => srq.receives.lock().queue.oldest().is_none(),
            None => responder.receives.oldest().is_none(),
        };
        is_empty && self.is_receiving()
    }

    /// Delivers a frame that a rule with `flow_tag` has steered here.
    pub fn take_frame(&self, frame: &[u8], headers: &Headers, flow_tag: Option<u32>) -> Reception {
        let mut responder = self.responder.lock();
        if !self.is_receiving() {
            return Reception::NotReady;
        }
        let vlan_tag = headers.vlan_tag().filter(|_| self.strips_vlan.load(Relaxed));
        let (front, back) = match vlan_tag {
            Some(_) => (&frame[..VLAN_TAG.start], &frame[VLAN_TAG.end..]),
            None => (&[][..], frame),
        };
        let byte_len = (front.len() + back.len()) as u32;
        let verdict = responder.receive(self, self.srq.as_deref(), |domain, receive, target| {
            // Anybody can send a frame, so one that is too long must not fail the queue.
            if room_in(receive) < byte_len.into() {
                return Err(Failure::Dropped(Verdict::Lost));
            }
            find_room(target, domain, receive, byte_len)?;
            let copied = Payload::One(Span::of(back)).copy_behind(front, target);
            copied.map_err(|_| Failure::BAD_RECEIVE)?;
            let entry = Entry { opcode: wc_opcode::RECV, byte_len, ..Entry::default() };
            Ok(entry.of_frame(vlan_tag.unwrap_or(0), flow_tag.unwrap_or(0)))
        });
        responder.commit(self);
        match verdict {
            Verdict::Done => Reception::Delivered,
            Verdict::NotReady(_) => Reception::NoReceive,
            _ => Reception::Refused,
        }
    }
}
