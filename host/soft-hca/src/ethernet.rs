//! The frames of an Ethernet port: steering them to its own queues, and switching them to other
//! ports.

pub mod headers;
pub mod roce;
pub mod rss;
pub mod rules;
pub mod switch;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use verbring_host::hca::Flow;
use verbring_host::stats;

use crate::Lock;
use crate::adapter::Adapter;
use crate::qp::{Attempt, Reception, Verdict};
use crate::spans::{Span, Target};
use headers::{ETHERNET_HEADER_LEN, Headers};
use rules::{Rule, Rules};
use switch::Switch;

/// A jumbo frame with a VLAN tag. No frame here has a checksum.
pub const MAX_FRAME: usize = 9216 + ETHERNET_HEADER_LEN + 4;
/// Shorter frames are padded to this length, as on a wire.
pub const MIN_FRAME: usize = 60;

#[derive(Default)]
pub struct Ethernet {
    /// Only the fabric's locks may be taken while this one is held.
    pub switch: Lock<Switch>,
    /// Locked after a requester and before a responder.
    pub steering: Lock<Steering>,
}

#[derive(Default)]
pub struct Steering {
    rules: Rules,
    pub counts: stats::Frames,
    /// `found` and `incoming` are scratch buffers, kept so that a frame allocates nothing.
    found: Vec<usize>,
    incoming: Vec<u8>,
}

/// How a frame has come to a port's rules.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// It is addressed to this port, or another port has flooded it.
    Wire,
    /// It is leaving for another port, so only sniffers see it.
    Leaving,
    /// It is being flooded from this protection domain. That domain's own rules do not get it back,
    /// or a program that forwards all it receives would never stop.
    Flooding { pd: u32 },
}

/// Which queues a frame waits for if they have no receive posted. Any other queue without a receive
/// misses the frame.
#[derive(Clone, Copy)]
pub enum Waiting {
    /// Every queue, because the guest's latest receives may not have been submitted yet.
    ForAny,
    /// Only queues that accepted their previous frame, and so are likely to get new receives soon.
    ForBusy,
    Never,
}

impl Steering {
    /// Delivers a frame to the queues that the rules choose. If it must wait for one of them, it is
    /// delivered to none and the result is `NO_RECEIVE`.
    pub fn steer(&mut self, frame: &[u8], origin: Origin, waiting: Waiting) -> Attempt {
        let Self { rules, counts, found, .. } = self;
        if origin == Origin::Leaving && !rules.has_sniffer() {
            return Ok(());
        }
        let headers = Headers::of(frame);
        let may_take = |rule: &Rule| match origin {
            Origin::Wire => true,
            Origin::Leaving => rule.is_sniffer(),
            Origin::Flooding { pd } => rule.is_sniffer() || rule.pd != pd,
        };
        let is_dropped = rules.find(&headers, may_take, found);
        let queue = |index: &usize| rules.get(*index).receiver.queue_for(&headers);
        let is_busy = |index: &usize| queue(index).took_last_frame.load(Relaxed);
        let is_awaited = |index: &usize| match waiting {
            Waiting::ForAny => true,
            Waiting::ForBusy => !rules.get(*index).is_sniffer() && is_busy(index),
            Waiting::Never => false,
        };

        // Check the later queues in advance, so that a retry delivers no duplicates. The first
        // needs no check, since nothing has been delivered when it is tried.
        if found.iter().skip(1).any(|index| is_awaited(index) && queue(index).lacks_receive()) {
            return Err(Verdict::NO_RECEIVE);
        }
        for (place, index) in found.iter().enumerate() {
            let reception = queue(index).take_frame(frame, &headers, rules.get(*index).tag);
            match reception {
                Reception::Delivered => counts.received += 1,
                Reception::NoReceive if place == 0 && is_awaited(index) => {
                    return Err(Verdict::NO_RECEIVE);
                }
                Reception::NoReceive | Reception::NotReady => counts.no_receive += 1,
                Reception::Refused => counts.refused += 1,
            }
            queue(index).took_last_frame.store(reception == Reception::Delivered, Relaxed);
        }
        if is_dropped {
            counts.dropped_by_rule += 1;
        } else if origin == Origin::Wire && found.is_empty() {
            counts.no_rule += 1;
        }
        Ok(())
    }
}

impl Adapter {
    /// Receives a frame that the adapter `lid` has sent. `body` lies in the inbox, where the sender
    /// can still change it.
    pub fn receive_frame(&self, lid: u16, body: Span, waiting: Waiting) -> Attempt {
        let mut steering = self.ethernet.steering.lock();
        if !(MIN_FRAME..=MAX_FRAME).contains(&body.len()) {
            steering.counts.refused += 1;
            return Ok(());
        }
        // A copy, so that the frame that a queue gets is the one that the rules saw.
        let mut frame = std::mem::take(&mut steering.incoming);
        frame.resize(body.len(), 0);
        Target::of_mut(&mut frame).fill_from(body);
        let [_, source] = headers::addresses(&frame);
        self.ethernet.switch.lock().learn(self, source, lid);
        let outcome = steering.steer(&frame, Origin::Wire, waiting);
        steering.incoming = frame;
        outcome
    }
}

/// The owner's reference to a rule.
pub struct InstalledRule {
    adapter: Arc<Adapter>,
    rule: Arc<Rule>,
}

impl InstalledRule {
    pub fn new(adapter: &Arc<Adapter>, rule: Rule) -> Self {
        let rule = Arc::new(rule);
        adapter.ethernet.steering.lock().rules.insert(rule.clone());
        Self { adapter: adapter.clone(), rule }
    }
}

impl Flow for InstalledRule {}

impl Drop for InstalledRule {
    fn drop(&mut self) {
        self.adapter.ethernet.steering.lock().rules.remove(&self.rule);
    }
}

#[test]
fn a_peers_frame_of_an_impossible_length_is_refused() {
    let adapter = Adapter::new(true).unwrap();
    for len in [0, MIN_FRAME - 1, MAX_FRAME + 1] {
        assert!(adapter.receive_frame(1, Span::of(&vec![0; len]), Waiting::Never).is_ok());
    }
    assert_eq!(adapter.ethernet.steering.lock().counts.refused, 3);
}
