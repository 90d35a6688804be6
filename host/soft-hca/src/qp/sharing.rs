//! The host's side of a queue pair on the direct path, where the guest also sends and delivers
//! messages itself.
//!
//! The requester's backlog is then a copy of the uncompleted WQEs in the send ring. A thread that
//! locks the requester first catches up with what the guest has done. When it unlocks, it writes
//! the ring indices back for the guest.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use verbring_abi::Errno;
use verbring_abi::direct::permit;
use verbring_abi::entry::MAX_REQUEST_WORDS;
use verbring_abi::inbox::{INBOX_SLOTS, Service};
use verbring_abi::verbs::qp_state;
use verbring_host::hca::SharedRing;

use super::QueuePair;
use super::operations::Route;
use super::requester::{InFlight, POSTPONEMENT, Requester};
use crate::{Guard, backlog};

pub struct SharedSends {
    ring: SharedRing,
    /// The ring position just past the newest WQE in the backlog. The backlog's own `position` is
    /// that of the oldest.
    end: u32,
}

/// A locked requester that has caught up with the guest. On the direct path, the holder must have
/// the guest's lock as well.
pub struct Current<'a> {
    qp: &'a QueuePair,
    requester: Guard<'a, Requester>,
}

impl Deref for Current<'_> {
    type Target = Requester;

    #[inline(always)]
    fn deref(&self) -> &Requester {
        &self.requester
    }
}

impl DerefMut for Current<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Requester {
        &mut self.requester
    }
}

impl Drop for Current<'_> {
    #[inline]
    fn drop(&mut self) {
        self.requester.leave_cursors(self.qp);
    }
}

impl Requester {
    /// The *permit* that lets the guest use this connection directly, which identifies the peer and
    /// its queue pair. Only RC to another process qualifies, and only if neither CQ has timestamps.
    pub fn permit(&self, qp: &QueuePair) -> Option<u64> {
        let Route::Remote(peer) = &self.route else { return None };
        let plain =
            [&qp.send_cq, &qp.recv_cq].iter().all(|cq| cq.as_ref().is_some_and(|cq| !cq.stamps));
        (qp.service == Service::Reliable && plain).then(|| permit(peer.number, self.peer.qp))
    }

    fn catch_up(&mut self, qp: &QueuePair) {
        let Some(SharedSends { ring, end }) = &mut self.shared else { return };
        let record = ring.qp_record();
        let backlog = &mut self.backlog;
        let finished = record.finished().position();
        let started = record.started().position();
        let moved =
            finished != backlog.position || started != finished.wrapping_add(self.in_flight.slots);
        while backlog.position != finished {
            self.retries.forgive();
            if backlog.pop().is_none() {
                backlog.position = finished;
                *end = finished;
            }
        }
        ring.defer(false);
        let mut words = [0; MAX_REQUEST_WORDS];
        let most = ring.slots_for(qp.cap.max_send_wr);
        let mut new = 0;
        while end.wrapping_sub(finished) < most
            && let Some(request) = ring.read(*end, &mut words)
        {
            new += usize::from(end.wrapping_sub(finished) >= started.wrapping_sub(finished));
            *end = end.wrapping_add(request.head().slots());
            backlog.push(request);
        }
        if new > 0 {
            ring.count(new);
        }
        if moved {
            // The guest has no permit while tickets are in flight. So if there are any here, it has
            // moved the indices against the rules.
            self.tickets.clear();
            let mut in_flight = InFlight::default();
            while in_flight.slots < started.wrapping_sub(finished)
                && u64::from(in_flight.count) < INBOX_SLOTS
                && let Some(request) = backlog.at(in_flight.words)
            {
                in_flight.add(request.head());
            }
            self.in_flight = in_flight;
            self.oldest = record.oldest().get();
            self.tools.sequence = record.sequence().get() as u16;
        }
        if ring.is_broken() && !matches!(qp.state(), qp_state::RESET | qp_state::ERR) {
            qp.disconnect(qp_state::ERR);
        }
    }

    #[inline]
    fn leave_cursors(&self, qp: &QueuePair) {
        let Some(SharedSends { ring, end }) = &self.shared else { return };
        let record = ring.qp_record();
        record.finished().set(self.backlog.position);
        record.started().set(self.backlog.position.wrapping_add(self.in_flight.slots));
        record.offered().set(*end);
        record.sequence().set(self.tools.sequence);
        record.oldest().set(self.oldest);
        record.send_barrier().set(qp.send_cq.as_ref().map_or(0, |cq| cq.total()));
        let calm = qp.state() == qp_state::RTS && !self.needs_host();
        record.send_permit().set(self.permit(qp).filter(|_| calm).unwrap_or(0));
        // If the guest has posted more than the queue holds, defer the ring, so that a worker does
        // not keep polling WQEs that it cannot take.
        ring.defer(
            end.wrapping_sub(self.backlog.position) >= ring.slots_for(qp.cap.max_send_wr)
                && ring.has_slot(*end),
        );
    }

    /// Returns to the initial state, but keeps the shared ring. The WQEs that were in the backlog
    /// are discarded.
    pub fn reset(&mut self, qp: &QueuePair) {
        if let Route::Remote(peer) = &self.route {
            peer.sharers.lock().remove(&qp.number);
        }
        let shared = self.shared.take();
        *self = Self::default();
        self.backlog =
            backlog::Backlog::starting_at(shared.as_ref().map_or(0, |shared| shared.end));
        self.shared = shared;
    }
}

impl QueuePair {
    #[inline]
    pub(super) fn current_requester(&self) -> Current<'_> {
        let mut requester = self.requester.lock();
        if requester.shared.is_some() {
            requester.catch_up(self);
        }
        Current { qp: self, requester }
    }

    pub(super) fn permit(&self) -> Option<u64> {
        let requester = self.requester.lock();
        let permit = requester.permit(self)?;
        if let Route::Remote(peer) = &requester.route {
            peer.sharers.lock().insert(self.number);
        }
        Some(permit)
    }

    pub(super) fn share_receives(&self, ring: SharedRing) {
        let mut responder = self.responder.lock();
        responder.receives.share(ring);
        if self.state() == qp_state::ERR {
            responder.flush(self);
        }
    }

    pub(super) fn share_sends(&self, ring: SharedRing) -> Result<(), Errno> {
        let mut requester = self.requester.lock();
        if !requester.backlog.is_empty() {
            return Err(Errno::EBUSY);
        }
        let end = ring.first_position();
        requester.backlog = backlog::Backlog::starting_at(end);
        requester.shared = Some(SharedSends { ring: ring.clone(), end });
        *self.send_ring.lock() = Some(ring.clone());
        requester.leave_cursors(self);
        self.responder.lock().share(self, ring);
        Ok(())
    }

    /// Drops the references to the guest's rings. The queue pair must have been reset.
    pub(super) fn unshare(&self) {
        self.requester.lock().shared = None;
        *self.responder.lock() = Default::default();
        *self.send_ring.lock() = None;
    }

    /// Stops the guest from sending or delivering on a queue pair that is no longer connected.
    pub(super) fn revoke_permits(&self) {
        if let Some(record) = self.send_ring.lock().as_ref().map(SharedRing::qp_record) {
            record.send_permit().set(0_u64);
            record.receive_permit().set(0_u64);
        }
    }

    /// Starts the new WQEs in the shared send ring. If the guest holds its lock, a timer does so
    /// later.
    pub(super) fn take_requests(&self) {
        let Some(_session) = self.adapter.guest.enter() else {
            if let Some(ring) = &*self.send_ring.lock() {
                ring.defer(true);
            }
            if !self.deferred.swap(true, Relaxed) {
                self.adapter.schedule(self.number, Instant::now() + POSTPONEMENT);
            }
            return;
        };
        self.current_requester().pump(self, false);
    }
}
