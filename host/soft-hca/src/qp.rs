//! Queue pairs and their state transitions. The submodules carry the traffic.
//!
//! A posted send enters at `handle` and goes to the `requester`, which executes it through
//! `express` or `operations`. The `responder` of the remote queue pair matches it with a receive.
//! If that is in another process, the message travels through an inbox and `mail` delivers it.

mod datagrams;
mod express;
mod frames;
mod handle;
mod mail;
mod operations;
mod requester;
mod responder;
mod send_completions;
mod sharing;
mod transitions;
mod transmitter;
mod verdict;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, fence};

use parking_lot::Mutex;
use verbring_abi::Errno;
use verbring_abi::inbox::Service;
use verbring_abi::verbs::{ibv_qp_attr, ibv_qp_cap, qp_attr_mask, qp_state, qp_type};
use verbring_host::hca::{Batch, Events, SharedRing};

use crate::Lock;
use crate::adapter::Adapter;
use crate::cq::CompletionQueue;
use crate::fabric::segment::QpRecord;
use crate::spans::Domain;
use crate::srq::SharedQueue;
use requester::Requester;
use responder::Responder;

pub use frames::Reception;
pub use handle::{Handle, accepted};
pub use mail::{TURN, receive_mail};
pub use verdict::{Attempt, Verdict};

/// One end of a connection.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct End {
    lid: u16,
    qp: u32,
}

/// The value of `QpRecord::connection` while queue pair `qp` accepts requests from `from`.
#[inline(always)]
fn connection(qp: u32, from: End) -> u64 {
    u64::from(qp) << 40 | u64::from(from.qp) << 16 | u64::from(from.lid)
}

#[repr(align(128))]
pub struct QueuePair {
    requester: Lock<Requester>,
    responder: Lock<Responder>,
    pub number: u32,
    state: AtomicU32,
    /// Whether the queue pair is in `Adapter::copiers`.
    copies: AtomicBool,
    /// The guest held its lock when the host wanted to read the send ring, and a timer is set to
    /// try again.
    deferred: AtomicBool,
    /// Present once the queue pair uses the direct path. This lock is taken after all the queue
    /// pair's other locks.
    send_ring: Mutex<Option<SharedRing>>,
    kind: u32,
    service: Service,
    /// The tag of the protection domain, or of the XRC domain for a receiving XRC queue pair.
    pd: u32,
    cap: ibv_qp_cap,
    signal_all: bool,
    /// Whether it strips the VLAN tag from the frames that it receives.
    pub strips_vlan: AtomicBool,
    /// Whether the last frame that was steered here was delivered.
    pub took_last_frame: AtomicBool,
    send_cq: Option<Arc<CompletionQueue>>,
    recv_cq: Option<Arc<CompletionQueue>>,
    srq: Option<Arc<SharedQueue>>,
    events: Events,
    pub adapter: Arc<Adapter>,
    /// Locked for the whole of a modify_qp.
    attributes: Mutex<ibv_qp_attr>,
}

impl QueuePair {
    #[inline(always)]
    fn record(&self) -> &QpRecord {
        self.adapter.node.qp(self.number)
    }

    #[inline(always)]
    fn state(&self) -> u32 {
        self.state.load(Relaxed)
    }

    /// Whether its state lets it take datagrams and frames.
    fn is_receiving(&self) -> bool {
        (qp_state::RTR..qp_state::ERR).contains(&self.state())
    }

    #[inline(always)]
    fn end(&self) -> End {
        End { lid: self.adapter.node.lid, qp: self.number }
    }

    /// The bit that stands for this queue pair in a *hint*: the mask by which an adapter tells its
    /// peers which queue pairs its guest polls for.
    #[inline(always)]
    fn class(&self) -> u64 {
        self.service.class(self.number)
    }

    #[inline(always)]
    fn domain(&self) -> Domain<'_> {
        Domain { node: &self.adapter.node, pd: self.pd, qp: self.number }
    }

    #[inline(always)]
    fn accepts(&self, from: End) -> bool {
        self.record().connection.load(Acquire) == connection(self.number, from)
    }

    /// The number of free WQEs in the send or receive queue, which is `depth` deep and has had
    /// `posted` work requests in all. WQEs become free when their completions are polled.
    #[inline(always)]
    fn room(&self, receive: bool, depth: u32, posted: u32) -> u32 {
        let polled = self.record().polled.0[usize::from(receive)].load(Relaxed);
        depth.saturating_sub(posted.wrapping_sub(polled))
    }

    /// Returns how many work requests of `batch` fit in the queue, and adds that to `posted`.
    #[inline(always)]
    fn admit(&self, receive: bool, depth: u32, posted: &mut u32, batch: &Batch) -> usize {
        let count = batch.len().min(self.room(receive, depth, *posted) as usize);
        *posted = posted.wrapping_add(count as u32);
        count
    }

    /// Enters `state`, which is ERR or RESET, and stops accepting the peer's requests.
    fn disconnect(&self, state: u32) {
        self.state.store(state, Relaxed);
        self.record().connection.store(0, Relaxed);
        self.revoke_permits();
        self.withdraw_sends();
    }

    /// Invalidates the tickets of unacknowledged sends, so that the peer starts no new copy from
    /// their buffers. A copy that has already begun may still be running.
    fn withdraw_sends(&self) {
        self.record().epoch.fetch_add(1, Relaxed);
        // Pairs with the fence in `Claim::take`. Each side stores, fences, and then loads what the
        // other stores, so either the peer sees the new epoch or we see its claim and can wait.
        fence(SeqCst);
    }

    /// Adds the queue pair to `Adapter::copiers`. Call it before looking up any key, with the
    /// requester or the responder locked. Deregistration waits only for the queue pairs in that
    /// set, and so skips the idle ones.
    #[inline(always)]
    fn note_copying(&self) {
        if !self.copies.load(Relaxed) {
            self.join_copiers();
        }
    }

    #[cold]
    fn join_copiers(&self) {
        // A deregistration revokes its key and then empties the set under this lock. If it got the
        // lock first it does not wait for us, but the lock ensures that we see the key revoked.
        let mut copiers = self.adapter.copiers.lock();
        copiers.insert(self.number);
        self.copies.store(true, Relaxed);
    }

    /// Returns once every copy that this process began for the queue pair has ended.
    pub fn wait_out_copies(&self) {
        self.copies.store(false, Relaxed);
        drop(self.requester.lock());
        drop(self.responder.lock());
    }

    /// Moves to ERR and flushes the outstanding work requests, or to RESET and discards them.
    fn stop(&self, state: u32, peer: End) {
        let mut requester = self.current_requester();
        requester.send_last_datagrams(self);
        self.disconnect(state);
        if state == qp_state::ERR {
            requester.flush(self);
        } else {
            requester.wait_out_peer(self);
            let mut responder = self.responder.lock();
            responder.commit(self);
            requester.reset(self);
            responder.reset(self);
            self.deferred.store(false, Relaxed);
            self.adapter.cancel_timers(self.number);
            // Store the state again: a delivery that was under way may have failed and set ERR.
            self.state.store(state, Relaxed);
            for cq in self.send_cq.iter().chain(&self.recv_cq) {
                cq.purge_qp(self.number);
            }
            for count in &self.record().polled.0 {
                count.store(0, Relaxed);
            }
        }
        drop(requester);
        // A peer on this adapter copies without a claim, but with its requester locked. Taking that
        // lock waits for the copy to end.
        if peer.lid == self.end().lid
            && let Some(peer) = self.adapter.find_qp(peer.qp)
        {
            drop(peer.requester.lock());
        }
    }

    fn modify(&self, changes: &ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        // Go on even if the guest does not give up its lock: it can harm only itself by that.
        let _session = self.adapter.guest.enter();
        let mut attributes = self.attributes.lock();
        let from = self.state();
        let attr =
            transitions::apply(self.adapter.port, self.kind, from, &attributes, changes, mask)?;
        let peer_of = |attr: &ibv_qp_attr| End {
            lid: self.adapter.port.destination(&attr.ah_attr).unwrap_or(0),
            qp: attr.dest_qp_num,
        };
        let old_peer = peer_of(&std::mem::replace(&mut attributes, attr));
        if matches!(attr.qp_state, qp_state::RESET | qp_state::ERR) {
            self.stop(attr.qp_state, old_peer);
            return Ok(());
        }

        let mut requester = self.current_requester();
        let mut responder = self.responder.lock();
        // While both locks are held, nothing can move the queue pair to an error state. That may
        // have happened since `from` was read, though.
        if self.state() != from {
            return Err(Errno::EINVAL);
        }
        requester.configure(self, peer_of(&attr), &attr, mask & qp_attr_mask::SQ_PSN != 0);
        responder.configure(&attr, mask & qp_attr_mask::RQ_PSN != 0);
        let asked = mask & qp_attr_mask::EN_SQD_ASYNC_NOTIFY != 0 && attr.en_sqd_async_notify != 0;
        requester.reports_drain =
            attr.qp_state == qp_state::SQD && (asked || requester.reports_drain);
        let rights = attr.qp_access_flags & 0xff | (self.service as u32) << 24;
        self.record().rights.store(rights, Relaxed);
        self.state.store(attr.qp_state, Relaxed);
        let responds = self.service != Service::Datagram && self.kind != qp_type::XRC_SEND;
        if attr.qp_state != qp_state::INIT && responds {
            // Pairs with every acquire load of `connection`: a requester that sees the connection
            // also sees `pd` and `rights`.
            self.record().connection.store(connection(self.number, peer_of(&attr)), Release);
        }
        responder.permit = requester.permit(self).unwrap_or(0);
        responder.publish_permit(self);
        drop(responder);
        requester.pump(self, false);
        Ok(())
    }
}
