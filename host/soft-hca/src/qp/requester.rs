//! The requester, or sending half of a queue pair. It executes work requests in order, retries them
//! and completes them.
//!
//! Most work requests are finished as soon as they have been executed. A message to another process
//! is instead *in flight* until the responder acknowledges it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use verbring_abi::entry::Head;
use verbring_abi::inbox::Service;
use verbring_abi::verbs::{RETRY_FOR_EVER, event_type, ibv_qp_attr, qp_state, wc_status};
use verbring_host::hca::{Batch, Request};

use super::datagrams::Datagrams;
use super::express;
use super::operations::{Burst, Route, Tools};
use super::send_completions::SendCompletions;
use super::sharing::SharedSends;
use super::transmitter::Transmitter;
use super::verdict::{retry_delay, rnr_delay};
use super::{Attempt, End, QueuePair, Verdict};
use crate::backlog::{self, Backlog};
use crate::fabric::link::{Ack, Peer};

/// The delay before a postponed work request is tried again.
pub const POSTPONEMENT: Duration = Duration::from_micros(100);

#[derive(Default)]
pub struct Requester {
    /// The work requests that have not completed, oldest first. Those in flight are at the front.
    pub(super) backlog: Backlog,
    pub(super) in_flight: InFlight,
    /// An inbox position. Acknowledgements before it are stale: their messages were abandoned by
    /// `take_back`.
    pub(super) oldest: u64,
    /// The PSNs of the messages in flight that were sent as tickets, whose payload the responder
    /// reads from our memory.
    pub(super) tickets: VecDeque<u16>,
    posted: u32,
    completions: SendCompletions,
    pub(super) peer: End,
    pub(super) route: Route,
    pub(super) tools: Tools,
    pub(super) retries: Retries,
    pub(super) shared: Option<SharedSends>,
    datagrams: Option<Box<Datagrams>>,
    /// The oldest work request has revoked a window's key, and waits for copies that still use it.
    revoking: bool,
    /// `IBV_EVENT_SQ_DRAINED` is to be raised once no message is in flight.
    pub reports_drain: bool,
}

/// The number of messages that await an ACK or NAK, and the space that their work requests take:
/// words in the backlog, and slots in the send ring.
#[derive(Clone, Copy, Default)]
pub struct InFlight {
    pub count: u32,
    pub words: usize,
    pub slots: u32,
}

impl InFlight {
    #[inline(always)]
    pub fn add(&mut self, head: Head) {
        self.count += 1;
        self.words += backlog::size(head);
        self.slots += head.slots();
    }

    #[inline(always)]
    fn remove(&mut self, head: Head) {
        self.count -= 1;
        self.words -= backlog::size(head);
        self.slots -= head.slots();
    }
}

#[derive(Default)]
pub struct Retries {
    timeout: u8,
    lost_limit: u8,
    rnr_limit: u8,
    /// The retries that the oldest work request has used: after timeouts, and after RNR NAKs.
    spent: (u8, u8),
    /// When to retry the oldest work request.
    due: Option<Instant>,
}

impl Retries {
    /// Resets the retry counters for the next work request.
    #[inline(always)]
    pub fn forgive(&mut self) {
        self.spent = (0, 0);
    }
}

fn payload_len(request: Request) -> u32 {
    match request.head() {
        head if head.is_inline() => request.inline_data().len() as u32,
        _ => request.sges().iter().fold(0, |sum, sge| sum.wrapping_add(sge.length)),
    }
}

impl Requester {
    pub fn configure(&mut self, qp: &QueuePair, peer: End, attr: &ibv_qp_attr, new_sequence: bool) {
        self.retries.timeout = attr.timeout;
        self.retries.lost_limit = attr.retry_cnt;
        self.retries.rnr_limit = attr.rnr_retry;
        if new_sequence {
            self.tools.sequence = attr.sq_psn as u16;
        }
        if qp.service == Service::Datagram {
            self.datagrams.get_or_insert_default().qkey = attr.qkey;
        } else if std::mem::replace(&mut self.peer, peer) != peer {
            self.route = Route::Unknown;
            self.find_route(qp);
        }
    }

    fn find_route(&mut self, qp: &QueuePair) {
        let adapter = &qp.adapter;
        let route = if self.peer.lid == adapter.node.lid {
            adapter.find_qp(self.peer.qp).map(Route::Local)
        } else {
            adapter.fabric.peer(&adapter.node, self.peer.lid).map(Route::Remote)
        };
        // If the peer's process has died, keep the old route, so that requests fail at once instead
        // of being retried.
        if route.is_some() || !matches!(self.route, Route::Remote(_)) {
            self.route = route.unwrap_or_default();
        }
    }

    pub fn has_sends_in_flight(&self) -> bool {
        self.in_flight.count > 0
    }

    /// Whether a retry, a revocation or a ticket is pending. The guest can handle none of these.
    pub fn needs_host(&self) -> bool {
        self.retries.due.is_some() || self.revoking || !self.tickets.is_empty()
    }

    fn is_routed_to(&self, peer: &Peer) -> bool {
        matches!(&self.route, Route::Remote(own) if own.number == peer.number)
    }

    pub fn room(&self, qp: &QueuePair) -> u32 {
        qp.room(false, qp.cap.max_send_wr, self.posted)
    }

    /// Completes the oldest request.
    #[inline(always)]
    fn finish_oldest(&mut self, qp: &QueuePair, byte_len: u32, status: u32) -> Option<()> {
        self.completions.finish(qp, self.backlog.pop()?, byte_len, status);
        self.retries.forgive();
        if let Some(datagrams) = &mut self.datagrams {
            datagrams.finish_oldest();
        }
        Some(())
    }

    /// Posts as many work requests of `batch` as the send queue has room for, starts those that can
    /// start, and returns how many were posted.
    #[inline(always)]
    pub fn post(&mut self, qp: &QueuePair, batch: &Batch) -> usize {
        let count = qp.admit(false, qp.cap.max_send_wr, &mut self.posted, batch);
        qp.note_copying();
        let mut done = 0;
        if let Route::Local(peer) = &self.route
            && self.backlog.is_empty()
            && qp.state() == qp_state::RTS
        {
            let requests = &batch.plain()[..count.min(batch.plain().len())];
            done =
                express::run((qp, peer), requests, &mut self.tools.sequence, &mut self.completions);
        }
        if done < count {
            self.post_any(qp, batch, done..count);
        }
        count
    }

    /// The general path, for the work requests in `range` that the express path did not take.
    #[inline(never)]
    fn post_any(&mut self, qp: &QueuePair, batch: &Batch, range: Range<usize>) {
        let mut requests = batch.iter().take(range.end).skip(range.start);
        let mut setback = None;
        if let Some(datagrams) = &mut self.datagrams {
            let known = qp.adapter.addresses.read();
            let address = |request: Request| known.get(request.head().remote_addr as u32).copied();
            datagrams.addresses.extend(batch.iter().take(range.end).map(address));
        } else if self.backlog.is_empty() && qp.state() == qp_state::RTS {
            // The backlog is empty, so work requests can run at once without being copied to it.
            let mut burst = Burst::new(qp, self.peer, &self.route);
            for request in &mut requests {
                if !burst.needs_mail(request.head()) {
                    match burst.execute(request, &mut self.tools) {
                        Ok(len) => {
                            self.completions.finish(qp, request.head(), len, wc_status::SUCCESS);
                            continue;
                        }
                        Err(verdict) => setback = Some(verdict),
                    }
                }
                self.backlog.push(request);
                break;
            }
            self.tools.theirs.release();
        }
        requests.for_each(|request| self.backlog.push(request));
        if let Some(verdict) = setback {
            self.suffer(qp, verdict, false);
        }
        if self.backlog.is_empty() {
            self.completions.commit(qp);
        } else {
            self.pump(qp, false);
        }
    }

    /// Starts every work request in the backlog that can start, and adds the completions to the CQ.
    ///
    /// `receives_current` says that every receive which the guest wrote to a ring before the oldest
    /// work request has reached the adapter. Only then does a missing receive count as an RNR.
    pub fn pump(&mut self, qp: &QueuePair, receives_current: bool) {
        match qp.state() {
            qp_state::ERR => return self.flush(qp),
            qp_state::SQE => return self.flush_sends(qp),
            _ => qp.note_copying(),
        }
        let before = self.completions.finished;
        while qp.state() == qp_state::RTS && self.retries.due.is_none() {
            let current = |this: &Self| receives_current && this.completions.finished == before;
            let outcome = match self.datagrams {
                Some(_) => self.start_datagrams(qp, current(self)),
                None => self.start_requests(qp),
            };
            self.tools.theirs.release();
            // While messages are in flight, ignore a later work request's failure. It is tried
            // again when they have completed, which keeps completions in order.
            let (Err(verdict), 0) = (outcome, self.in_flight.count) else { break };
            self.suffer(qp, verdict, current(self));
        }
        self.completions.commit(qp);
        if self.in_flight.count == 0 && self.reports_drain {
            self.reports_drain = false;
            qp.events.raise(event_type::SQ_DRAINED);
        }
    }

    /// Before the queue pair stops, sends the datagrams that were only waiting for posted receives
    /// to reach the adapter. A control verb submits those first, so they are here now. Hardware
    /// would have sent these datagrams long before that verb.
    pub fn send_last_datagrams(&mut self, qp: &QueuePair) {
        while self.datagrams.is_some() && !self.backlog.is_empty() && qp.state() == qp_state::RTS {
            let before = self.completions.finished;
            self.retries.due = None;
            self.pump(qp, true);
            if self.completions.finished == before {
                break;
            }
        }
    }

    fn start_datagrams(&mut self, qp: &QueuePair, receives_current: bool) -> Attempt {
        if self.backlog.is_empty() {
            return Ok(());
        }
        let _session = qp.adapter.guest.enter().ok_or(Verdict::Postponed)?;
        let mut transmitter = Transmitter::new(qp, receives_current);
        while let (Some(request), Some(datagrams)) = (self.backlog.at(0), &mut self.datagrams) {
            let Some(len) = datagrams.send(&mut transmitter, request)? else { break };
            transmitter.receives_current = false;
            self.finish_oldest(qp, len, wc_status::SUCCESS);
        }
        Ok(())
    }

    fn start_requests(&mut self, qp: &QueuePair) -> Attempt {
        let mut burst = Burst::new(qp, self.peer, &self.route);
        while let Some(request) = self.backlog.at(self.in_flight.words) {
            let head = request.head();
            if burst.needs_mail(head) {
                let sequence = self.tools.sequence;
                let Some(mailed) = burst.mail(request, &mut self.tools)? else { break };
                if self.in_flight.count == 0 {
                    self.oldest = mailed.position;
                }
                if mailed.as_ticket {
                    self.tickets.push_back(sequence);
                }
                self.in_flight.add(head);
            } else if self.in_flight.count == 0 {
                let len = burst.execute(request, &mut self.tools)?;
                self.completions.finish(qp, head, len, wc_status::SUCCESS);
                self.backlog.pop();
                self.retries.forgive();
            } else {
                burst.wait_for_acks();
                break;
            }
        }
        Ok(())
    }

    /// Handles a failure of the oldest work request: schedules a retry, or completes it with an
    /// error and flushes the rest. On an unreliable service, a remote failure completes as success.
    #[cold]
    fn suffer(&mut self, qp: &QueuePair, verdict: Verdict, receives_current: bool) {
        self.take_back(qp);
        let Retries { timeout, lost_limit, rnr_limit, spent: (lost, rnr), .. } = &mut self.retries;
        let delay = match verdict {
            // The receive may still be in the guest's ring. `progress` has the rings' receives
            // submitted and then tries again, which uses up no RNR retry.
            Verdict::NotReady(_) if !receives_current => Ok(Duration::ZERO),
            Verdict::Revoking => {
                self.revoking = true;
                Ok(Duration::ZERO)
            }
            Verdict::Postponed => Ok(POSTPONEMENT),
            _ if !qp.service.is_acknowledged() && !verdict.is_local() => {
                let len = self.backlog.at(0).map_or(0, payload_len);
                self.finish_oldest(qp, len, wc_status::SUCCESS);
                return;
            }
            // With unlimited retries there is no need to wait for the whole RNR timer, which Open
            // MPI sets to 61 ms. Start with a short delay and double it up to the timer.
            Verdict::NotReady(timer) if *rnr_limit == RETRY_FOR_EVER => {
                *rnr = rnr.saturating_add(1);
                Ok(rnr_delay(timer).min(rnr_delay(1) * (1 << (*rnr).min(16))))
            }
            Verdict::NotReady(timer) if rnr < rnr_limit => {
                *rnr = rnr.saturating_add(1);
                Ok(rnr_delay(timer))
            }
            Verdict::Lost if *timeout == 0 || lost <= lost_limit => {
                *lost = lost.saturating_add(1);
                Ok(retry_delay(*timeout))
            }
            Verdict::NotReady(_) => Err(wc_status::RNR_RETRY_EXC_ERR),
            Verdict::Failed(status) => Err(status.into()),
            Verdict::Lost | Verdict::Gone | Verdict::Done => Err(wc_status::RETRY_EXC_ERR),
        };
        match delay {
            Ok(delay) => {
                qp.adapter.schedule(qp.number, *self.retries.due.insert(Instant::now() + delay))
            }
            Err(status) => {
                if qp.service.is_acknowledged() {
                    qp.disconnect(qp_state::ERR);
                } else {
                    // Only the send queue fails (SQE), unless the responder has just set ERR.
                    let halt = |state| (state != qp_state::ERR).then_some(qp_state::SQE);
                    let _ = qp.state.fetch_update(Relaxed, Relaxed, halt);
                    qp.withdraw_sends();
                }
                self.wait_out_peer(qp);
                self.finish_oldest(qp, 0, status);
                self.pump(qp, false);
            }
        }
    }

    /// Abandons the messages in flight and rewinds the PSN to the oldest of them. Their work
    /// requests stay in the backlog. The responder drops the messages as out of sequence.
    fn take_back(&mut self, qp: &QueuePair) {
        self.tools.sequence = self.oldest_sequence();
        self.in_flight = InFlight::default();
        if !self.tickets.is_empty() {
            // Do not rely on that for tickets: a peer that ignores the PSN must not be able to read
            // the buffers after their work requests have completed.
            self.tickets.clear();
            qp.withdraw_sends();
            self.wait_out_peer(qp);
        }
    }

    /// Handles the ACK or NAK for the oldest message in flight.
    #[inline(always)]
    fn settle_oldest(&mut self, qp: &QueuePair, verdict: Verdict) {
        let Some(request) = self.backlog.at(0) else { return };
        if verdict == Verdict::Done || !(qp.service.is_acknowledged() || verdict.is_local()) {
            let head = request.head();
            let len = payload_len(request);
            if self.is_oldest_a_ticket() {
                self.tickets.pop_front();
            }
            self.finish_oldest(qp, len, wc_status::SUCCESS);
            self.in_flight.remove(head);
        } else if qp.state() == qp_state::ERR {
            self.take_back(qp);
        } else {
            self.suffer(qp, verdict, true);
        }
    }

    #[inline(always)]
    fn is_oldest_a_ticket(&self) -> bool {
        self.tickets.front() == Some(&self.oldest_sequence())
    }

    #[inline(always)]
    fn oldest_sequence(&self) -> u16 {
        self.tools.sequence.wrapping_sub(self.in_flight.count as u16)
    }

    /// Completes every request of both queues as flushed. The queue pair must be disconnected.
    pub fn flush(&mut self, qp: &QueuePair) {
        self.wait_out_peer(qp);
        self.flush_sends(qp);
        qp.responder.lock().flush(qp);
    }

    fn flush_sends(&mut self, qp: &QueuePair) {
        self.take_back(qp);
        while self.finish_oldest(qp, 0, wc_status::WR_FLUSH_ERR).is_some() {}
        self.completions.commit(qp);
    }

    /// Waits until the peer's process has finished the copies that it is making in our memory. The
    /// caller must not hold a claim itself.
    pub fn wait_out_peer(&self, qp: &QueuePair) {
        if self.peer.lid != 0 && self.peer.lid != qp.end().lid {
            qp.adapter.node.wait_out_claims(Some(self.peer.lid));
        }
    }
}

impl QueuePair {
    /// Processes ACKs and NAKs from `peer`. They are untrusted, so any that does not match the
    /// oldest message in flight is ignored.
    pub fn settle(&self, peer: &Peer, acks: &[Ack]) {
        let mut requester = self.current_requester();
        if !requester.is_routed_to(peer) {
            return;
        }
        for ack in acks {
            let awaited = requester.has_sends_in_flight() && ack.position >= requester.oldest;
            if awaited && ack.for_ticket == requester.is_oldest_a_ticket() {
                requester.settle_oldest(self, ack.verdict.into());
            }
        }
        requester.pump(self, false);
    }

    /// Fails the messages in flight to `peer`, which has died or broken the protocol.
    pub fn lose(&self, peer: &Peer) {
        let mut requester = self.current_requester();
        if requester.is_routed_to(peer) {
            // The peer may still be alive, and must not copy for a work request that has completed.
            self.withdraw_sends();
            requester.wait_out_peer(self);
            while requester.has_sends_in_flight() {
                requester.settle_oldest(self, Verdict::Gone);
            }
            requester.retries.due = None;
            requester.pump(self, false);
        }
    }

    /// Restarts the send queue after a timer has expired, the responder has failed or a full inbox
    /// has room again. The caller must first have the receives in the guest's rings submitted.
    pub fn resume(&self) {
        self.deferred.store(false, Relaxed);
        let mut requester = self.current_requester();
        while std::mem::take(&mut requester.revoking) {
            drop(requester);
            self.adapter.wait_out_copies();
            requester = self.current_requester();
        }
        let due = requester.retries.due.take_if(|due| *due <= Instant::now()).is_some();
        if due && requester.retries.spent.0 > 0 {
            // The peer may have appeared, or been replaced, meanwhile.
            requester.find_route(self);
        }
        requester.pump(self, true);
    }
}
