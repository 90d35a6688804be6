//! The sending half of a queue pair: keeps requests in order, retries them and completes them.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use verbring_abi::verbs::{RETRY_FOR_EVER, event_type, ibv_qp_attr, qp_state, wc_status};
use verbring_host::hca::{Batch, Request};

use super::datagrams::Datagrams;
use super::express;
use super::ledger::Ledger;
use super::message::Service;
use super::operations::{Burst, Route, Tools};
use super::verdict::{retry_delay, rnr_delay};
use super::{End, QueuePair, Verdict};
use crate::backlog::{self, Backlog};

/// When a postponed request is tried again.
const POSTPONEMENT: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Requester {
    /// Unfinished requests. The first `in_flight` of them are messages that await a verdict.
    backlog: Backlog,
    in_flight: u16,
    in_flight_words: usize,
    posted: u32,
    ledger: Ledger,
    peer: End,
    route: Route,
    tools: Tools,
    retries: Retries,
    datagrams: Option<Box<Datagrams>>,
    /// The oldest request has revoked a key, and waits for the copies that may use it.
    revoking: bool,
    /// An event is due when no message is in flight.
    pub reports_drain: bool,
}

#[derive(Default)]
struct Retries {
    timeout: u8,
    lost_limit: u8,
    rnr_limit: u8,
    /// How often the oldest request was lost, and found no receive.
    spent: (u8, u8),
    /// When to try it again.
    due: Option<Instant>,
    /// Tells the verdicts that still matter from those on messages that were taken back.
    attempt: u32,
}

fn payload_len(request: Request) -> u32 {
    match request.head() {
        head if head.is_inline() => request.inline_data().len() as u32,
        _ => request.sges().iter().fold(0, |sum, sge| sum.wrapping_add(sge.length)),
    }
}

impl Requester {
    pub fn configure(&mut self, qp: &QueuePair, peer: End, attr: &ibv_qp_attr, new_sequence: bool) {
        let retries = &mut self.retries;
        (retries.timeout, retries.lost_limit) = (attr.timeout, attr.retry_cnt);
        retries.rnr_limit = attr.rnr_retry;
        if new_sequence {
            self.tools.sequence = attr.sq_psn as u16;
            // A reset forgets the count, and verdicts from before it may still arrive.
            retries.attempt = qp.record().epoch.load(Relaxed) << 16;
        }
        if qp.service == Service::Datagram {
            self.datagrams.get_or_insert_default().qkey = attr.qkey;
        } else if std::mem::replace(&mut self.peer, peer) != peer {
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
        self.route = route.unwrap_or_default();
    }

    pub fn has_sends_in_flight(&self) -> bool {
        self.in_flight > 0
    }

    pub fn room(&self, qp: &QueuePair) -> u32 {
        qp.room(false, qp.cap.max_send_wr, self.posted)
    }

    /// Completes the oldest request.
    #[inline(always)]
    fn finish_oldest(&mut self, qp: &QueuePair, byte_len: u32, status: u32) -> Option<()> {
        self.ledger.finish(qp, self.backlog.pop()?, byte_len, status);
        self.retries.spent = (0, 0);
        if let Some(datagrams) = &mut self.datagrams {
            datagrams.addresses.pop_front();
            datagrams.remaining = None;
        }
        Some(())
    }

    /// Starts as much of `batch` as fits, and returns how much that is.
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
            done = express::run((qp, peer), requests, &mut self.tools.sequence, &mut self.ledger);
        }
        if done < count {
            self.post_any(qp, batch, done..count);
        }
        count
    }

    #[inline(never)]
    fn post_any(&mut self, qp: &QueuePair, batch: &Batch, range: Range<usize>) {
        let mut requests = batch.iter().take(range.end).skip(range.start);
        let mut setback = None;
        if let Some(datagrams) = &mut self.datagrams {
            let known = qp.adapter.addresses.read();
            let address = |request: Request| known.get(request.head().remote_addr as u32).copied();
            datagrams.addresses.extend(batch.iter().take(range.end).map(address));
        } else if self.backlog.is_empty() && qp.state() == qp_state::RTS {
            // With nothing ahead of it, a request runs at once and is never stored.
            let mut burst = Burst::new(qp, self.peer, &self.route);
            for request in &mut requests {
                if !burst.needs_mail(request.head()) {
                    match burst.execute(request, &mut self.tools) {
                        Ok(len) => {
                            self.ledger.finish(qp, request.head(), len, wc_status::SUCCESS);
                            continue;
                        }
                        Err(verdict) => setback = Some(verdict),
                    }
                }
                self.backlog.push(request);
                break;
            }
            self.tools.release();
        }
        requests.for_each(|request| self.backlog.push(request));
        if let Some(verdict) = setback {
            self.suffer(qp, verdict, false);
        }
        if self.backlog.is_empty() {
            self.ledger.commit(qp);
        } else {
            self.pump(qp, false);
        }
    }

    /// Starts whatever can start, and hands over the completions. `receives_current` says that
    /// every receive that was published before the oldest request has been posted.
    pub fn pump(&mut self, qp: &QueuePair, receives_current: bool) {
        match qp.state() {
            qp_state::ERR => return self.flush(qp),
            qp_state::SQE => return self.flush_sends(qp),
            _ => qp.note_copying(),
        }
        let before = self.ledger.finished;
        while qp.state() == qp_state::RTS && self.retries.due.is_none() {
            let current = |this: &Self| receives_current && this.ledger.finished == before;
            let outcome = match self.datagrams {
                Some(_) => self.start_datagrams(qp, current(self)),
                None => self.start_requests(qp),
            };
            self.tools.release();
            // A failure behind messages in flight comes up again when its turn has come.
            let (Err(verdict), 0) = (outcome, self.in_flight) else { break };
            self.suffer(qp, verdict, current(self));
        }
        self.ledger.commit(qp);
        if self.in_flight == 0 && self.reports_drain {
            self.reports_drain = false;
            qp.events.raise(event_type::SQ_DRAINED);
        }
    }

    fn start_datagrams(
        &mut self,
        qp: &QueuePair,
        mut receives_current: bool,
    ) -> Result<(), Verdict> {
        while let (Some(request), Some(datagrams)) = (self.backlog.at(0), &mut self.datagrams) {
            let Some(len) = datagrams.send(qp, request, std::mem::take(&mut receives_current))?
            else {
                break;
            };
            self.finish_oldest(qp, len, wc_status::SUCCESS);
        }
        Ok(())
    }

    fn start_requests(&mut self, qp: &QueuePair) -> Result<(), Verdict> {
        let mut burst = Burst::new(qp, self.peer, &self.route);
        while let Some(request) = self.backlog.at(self.in_flight_words) {
            let head = request.head();
            if burst.needs_mail(head) {
                if !burst.mail(request, self.retries.attempt, &mut self.tools)? {
                    break;
                }
                self.in_flight += 1;
                self.in_flight_words += backlog::size(head);
            } else if self.in_flight == 0 {
                let len = burst.execute(request, &mut self.tools)?;
                self.ledger.finish(qp, head, len, wc_status::SUCCESS);
                self.backlog.pop();
                self.retries.spent = (0, 0);
            } else {
                break;
            }
        }
        Ok(())
    }

    /// Deals with the oldest request's failure.
    #[cold]
    fn suffer(&mut self, qp: &QueuePair, verdict: Verdict, receives_current: bool) {
        self.take_back();
        let Retries { timeout, lost_limit, rnr_limit, spent: (lost, rnr), .. } = &mut self.retries;
        let delay = match verdict {
            // Progress has the receives submitted and then tries again, which does not count.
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
            // Retries that never run out need not be spread over the whole delay, which Open MPI
            // sets to 61 ms. They start with the shortest one and double.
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
                    // Only the sending half fails, unless the other just has.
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

    /// Forgets the messages in flight. The peer drops them, since they are out of sequence.
    fn take_back(&mut self) {
        self.tools.sequence = self.tools.sequence.wrapping_sub(self.in_flight);
        (self.in_flight, self.in_flight_words) = (0, 0);
        self.retries.attempt = self.retries.attempt.wrapping_add(1);
    }

    /// Completes every request of both queues as flushed. The queue pair must be disconnected.
    pub fn flush(&mut self, qp: &QueuePair) {
        self.wait_out_peer(qp);
        self.flush_sends(qp);
        qp.responder.lock().flush(qp);
    }

    fn flush_sends(&mut self, qp: &QueuePair) {
        self.take_back();
        while self.finish_oldest(qp, 0, wc_status::WR_FLUSH_ERR).is_some() {}
        self.ledger.commit(qp);
    }

    /// Waits for copies by the peer's process. The caller must hold no claim of its own.
    pub fn wait_out_peer(&self, qp: &QueuePair) {
        if self.peer.lid != 0 && self.peer.lid != qp.end().lid {
            qp.adapter.node.wait_out_claims(Some(self.peer.lid));
        }
    }
}

impl QueuePair {
    /// Takes the verdicts on the oldest messages in flight.
    pub fn settle(&self, attempt: u32, verdicts: impl Iterator<Item = Verdict>) {
        let requester = &mut *self.requester.lock();
        for verdict in verdicts {
            let awaited = attempt == requester.retries.attempt && requester.in_flight > 0;
            let Some(request) = requester.backlog.at(0).filter(|_| awaited) else { break };
            if verdict != Verdict::Done && (self.service.is_acknowledged() || verdict.is_local()) {
                if self.state() != qp_state::ERR {
                    requester.suffer(self, verdict, true);
                }
                break;
            }
            let (size, len) = (backlog::size(request.head()), payload_len(request));
            requester.finish_oldest(self, len, wc_status::SUCCESS);
            requester.in_flight -= 1;
            requester.in_flight_words -= size;
        }
        requester.pump(self, false);
    }

    /// Goes on after a timer, a failure or a full inbox. Published receives have been posted.
    pub fn resume(&self) {
        let mut requester = self.requester.lock();
        while std::mem::take(&mut requester.revoking) {
            drop(requester);
            self.adapter.wait_out_copies();
            requester = self.requester.lock();
        }
        let due = requester.retries.due.take_if(|due| *due <= Instant::now()).is_some();
        if due && requester.retries.spent.0 > 0 {
            // The peer may have appeared, or been replaced, meanwhile.
            requester.find_route(self);
        }
        requester.pump(self, true);
    }
}
