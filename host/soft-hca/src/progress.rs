//! The adapter's background work: delivering incoming messages, processing ACKs and NAKs, and
//! running retry timers. The adapter has no thread, so this happens only when the device calls
//! [`Adapter::progress`].

mod direct;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use verbring_abi::inbox::INBOX_SLOTS;

use crate::Lock;
use crate::adapter::Adapter;
use crate::fabric::incoming::{Incoming, TicketWords};
use crate::fabric::link::{Ack, Peer};
use crate::qp::{self, TURN};
use direct::Watch;

/// The longest sleep while messages await an ACK. It bounds the time to notice that the peer died.
const DEATH_WATCH: Duration = Duration::from_millis(50);
/// The longest sleep while a peer's memory is mapped. It bounds the time to unmap a dead peer's.
const MEMORY_WATCH: Duration = Duration::from_secs(1);
/// The sleep while another thread is running `progress`. It is not zero, because that thread may
/// need this core.
const BUSY_WATCH: Duration = Duration::from_micros(400);
/// The longest sleep while a queue pair is blocked on ACKs that the guest is expected to process.
const BLOCKED_WATCH: Duration = Duration::from_millis(1);
/// The bounds of the exponential back-off between tries at the guest's lock.
const SHORTEST_RETRY: Duration = Duration::from_micros(50);
const LONGEST_RETRY: Duration = Duration::from_millis(10);
/// Calls between two checks for dead peers.
const CALLS_PER_CHECK: u32 = 256;

#[derive(Default)]
pub struct Progress {
    state: Lock<State>,
    /// These three let `progress` return without locking if there are no peers, timers or changes.
    has_peers: AtomicBool,
    has_timers: AtomicBool,
    changes_seen: AtomicU32,
    /// No message awaited an ACK when the last sleep began, so [`DEATH_WATCH`] does not limit it.
    sleeps_unbounded: AtomicBool,
    /// [`MEMORY_WATCH`] limits the last sleep.
    watches_memory: AtomicBool,
    /// Pending timers: a deadline, and the number of the queue pair to resume.
    timers: Mutex<BinaryHeap<Reverse<(Instant, u32)>>>,
}

#[derive(Default)]
struct State {
    peers: Vec<Arc<Peer>>,
    inboxes: Vec<Incoming>,
    calls_to_check: u32,
    ticket: Box<TicketBuffer>,
    acks: Vec<Ack>,
    resumed: Vec<u32>,
    /// Present if the guest takes the direct path.
    watch: Option<Watch>,
    /// Set if the last try at the guest's lock failed: how long to wait before the next.
    retry: Option<Duration>,
}

struct TicketBuffer(TicketWords);

impl Default for TicketBuffer {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Progress {
    #[inline]
    fn has_peers_or_timers(&self) -> bool {
        self.has_peers.load(Relaxed) || self.has_timers.load(Relaxed)
    }
}

impl State {
    /// Whether the host has work to do. This only reads the shared indices, so it does not need the
    /// guest's lock.
    #[inline]
    fn has_work(&self) -> bool {
        let away = self.is_away();
        let is_ours = |inbox: &&Incoming| away || !inbox.is_linked();
        self.watch.as_ref().is_some_and(Watch::is_called)
            || !self.resumed.is_empty()
            || self.inboxes.iter().filter(is_ours).any(|it| it.has_mail() && !it.is_paused())
            || self.peers.iter().any(|peer| peer.has_acks(away))
    }
}

impl Adapter {
    /// Has [`Adapter::progress`] resume the queue pair at `time`.
    pub fn schedule(&self, qp: u32, time: Instant) {
        let mut timers = self.progress.timers.lock();
        timers.push(Reverse((time, qp)));
        self.progress.has_timers.store(true, Relaxed);
        drop(timers);
        self.node.wake();
    }

    /// Drops the timers of a queue pair that is being reset. A long retry timeout would otherwise
    /// leave its timer here for hours.
    pub fn cancel_timers(&self, qp: u32) {
        self.progress.timers.lock().retain(|Reverse((_, its))| *its != qp);
    }

    /// Call this after sending a message. If the adapter sleeps without [`DEATH_WATCH`], it is
    /// woken so that its next sleep has that limit.
    #[inline]
    pub fn watch_for_death(&self) {
        // The caller has fenced since it stored its message, in `Peer::notify`. That pairs with the
        // fence in `prepare_sleep`: either the sleeper sees the message or we see this flag.
        if self.progress.sleeps_unbounded.load(Relaxed) {
            self.progress.sleeps_unbounded.store(false, Relaxed);
            self.node.wake();
        }
    }

    /// Call this after using a peer's memory. If the adapter sleeps without [`MEMORY_WATCH`], it is
    /// woken so that its next sleep has that limit.
    #[inline]
    pub fn watch_memory(&self) {
        if !self.progress.watches_memory.load(Relaxed) {
            self.progress.watches_memory.store(true, Relaxed);
            self.node.wake();
        }
    }

    #[inline]
    fn has_changes(&self) -> bool {
        self.node.segment.header.changes.load(Relaxed) != self.progress.changes_seen.load(Relaxed)
    }

    #[inline]
    pub fn progress(&self, submit_receives: &mut dyn FnMut()) -> bool {
        let state = &self.progress.state;
        (self.progress.has_peers_or_timers() || self.has_changes())
            && state.try_lock().is_some_and(|mut state| self.advance(&mut state, submit_receives))
    }

    fn advance(&self, state: &mut State, submit_receives: &mut dyn FnMut()) -> bool {
        if self.has_changes() {
            self.meet_peers(state);
        }
        self.watch_guest(state);
        state.calls_to_check = state.calls_to_check.checked_sub(1).unwrap_or_else(|| {
            self.forget_the_dead(&mut state.peers, &mut state.inboxes);
            for peer in &state.peers {
                peer.outbox.lock().give_up_waiting(&mut state.resumed);
            }
            CALLS_PER_CHECK
        });
        if self.progress.has_timers.load(Relaxed) {
            self.take_due(&mut state.resumed);
        }
        let mut worked = false;
        if state.has_work() {
            let session = self.guest.enter();
            let longer = state.retry.map_or(SHORTEST_RETRY, |last| LONGEST_RETRY.min(last * 2));
            state.retry = session.is_none().then_some(longer);
            worked = session.is_some() && self.work(state, submit_receives);
        }
        if let Some(watch) = &state.watch {
            watch.set_busy(self.progress.has_timers.load(Relaxed));
        }
        worked
    }

    /// Returns whether there was anything to do.
    fn work(&self, state: &mut State, submit_receives: &mut dyn FnMut()) -> bool {
        let called = state.watch.as_ref().is_some_and(Watch::answer_call);
        let all = called || state.is_away();
        // The message that the guest needs help with may be the last in a full inbox.
        let turns = if called { INBOX_SLOTS as usize / TURN } else { 1 };
        let mut worked = false;
        let mut lost = Vec::new();
        for inbox in state.inboxes.iter_mut().filter(|inbox| all || !inbox.is_linked()) {
            let first = inbox.position();
            let last = first.wrapping_add(INBOX_SLOTS);
            if called {
                inbox.pause.end();
            }
            for _ in 0..turns {
                if !inbox.has_mail() || inbox.position() >= last || inbox.is_paused() {
                    break;
                }
                // Process ACKs first, so that a send completes before the reply to it arrives, as
                // on hardware. Programs that use one completion channel for both CQs rely on that.
                if let Some(peer) = &inbox.peer {
                    self.take_acks(peer, &mut state.acks, &mut state.resumed, &mut lost);
                }
                qp::receive_mail(self, inbox, &mut state.ticket.0, submit_receives);
            }
            worked |= inbox.position() != first;
        }
        for peer in &state.peers {
            if peer.has_acks(all) {
                self.take_acks(peer, &mut state.acks, &mut state.resumed, &mut lost);
                worked = true;
            }
            // A guest that has gone to sleep will not notice that its peer is late.
            let unwatched = called && peer.is_linked() && self.guest.may_sleep();
            if unwatched && peer.outbox.lock().is_awaiting() {
                peer.node.urge();
            }
        }
        for peer in lost {
            self.take_link_back(state, peer);
        }
        if !state.resumed.is_empty() {
            submit_receives();
            state.resumed.sort_unstable();
            state.resumed.dedup();
            // Rotate the order for fairness, since the first queue pair may fill the inbox.
            let first = state.calls_to_check as usize % state.resumed.len();
            state.resumed.rotate_left(first);
            for qp in state.resumed.drain(..).filter_map(|qp| self.find_qp(qp)) {
                qp.resume();
            }
            worked = true;
        }
        worked
    }

    #[inline]
    fn take_acks(
        &self,
        peer: &Peer,
        acks: &mut Vec<Ack>,
        resumed: &mut Vec<u32>,
        lost: &mut Vec<u32>,
    ) {
        let is_lost = peer.collect(acks, resumed);
        for run in acks.chunk_by(|a, b| a.qp == b.qp) {
            if let Some(qp) = self.find_qp(run[0].qp) {
                qp.settle(peer, run);
            }
        }
        acks.clear();
        if is_lost {
            // Copy the list and unlock the table first: a thread that holds a requester's lock may
            // need the table.
            let qps: Vec<_> = self.qps.read().iter().cloned().collect();
            for qp in &qps {
                qp.lose(peer);
            }
            lost.push(peer.number);
        }
    }

    fn take_due(&self, due: &mut Vec<u32>) {
        let mut timers = self.progress.timers.lock();
        let now = Instant::now();
        while let Some(&Reverse((_, qp))) = timers.peek().filter(|timer| timer.0.0 <= now) {
            due.push(qp);
            timers.pop();
        }
        // Keep the flag set for expired timers too. Their queue pairs cannot be resumed until we
        // get the guest's lock, so `progress` must keep trying.
        self.progress.has_timers.store(!timers.is_empty() || !due.is_empty(), Relaxed);
    }

    /// Starts serving the inboxes that peers have newly taken in our segment, and the peers that
    /// our queue pairs have newly connected to.
    #[cold]
    fn meet_peers(&self, state: &mut State) {
        let segment = &self.node.segment;
        self.progress.changes_seen.store(segment.header.changes.load(Acquire), Relaxed);
        self.fabric.dismiss_visitors();
        for (index, owner) in segment.inbox_owners.iter().enumerate() {
            let identity = owner.load(Relaxed);
            if identity != 0 && state.inboxes.iter().all(|inbox| inbox.index != index) {
                let lid = identity as u16;
                self.fabric.note_met(lid);
                let peer =
                    self.fabric.peer(&self.node, lid).filter(|p| p.node.identity == identity);
                state.inboxes.push(Incoming::new(&self.node, index, lid, peer));
            }
        }
        for peer in self.fabric.peers() {
            if !state.peers.iter().any(|known| Arc::ptr_eq(known, &peer)) {
                // The peer may have been unreachable when we first saw its inbox.
                for inbox in &mut state.inboxes {
                    if segment.inbox_owners[inbox.index].load(Relaxed) == peer.node.identity {
                        inbox.peer = Some(peer.clone());
                    }
                }
                state.peers.push(peer);
            }
        }
        self.progress.has_peers.store(true, Relaxed);
        state.announce_peers();
    }

    fn forget_the_dead(&self, peers: &mut Vec<Arc<Peer>>, inboxes: &mut Vec<Incoming>) {
        // Keep a dead peer until `take_acks` has failed its unacknowledged messages and set `lost`.
        peers.retain(|peer| {
            let done = !peer.node.was_alive_lately() && peer.outbox.lock().lost;
            if done {
                self.fabric.forget(peer);
            }
            !done
        });
        inboxes.retain(|inbox| {
            let gone = match &inbox.peer {
                Some(peer) => peer.node.dead.load(Relaxed),
                None => !self.fabric.is_taken(inbox.lid),
            };
            let done = gone
                && !inbox.is_linked()
                && !inbox.has_mail()
                && self.node.segment.wipe_inbox(inbox.index).is_ok();
            if done {
                self.node.segment.claims[inbox.index].clear();
                // Pairs with the acquire in `Peer::new`: the next owner finds the inbox zeroed.
                self.node.segment.inbox_owners[inbox.index].store(0, Release);
            }
            !done
        });
        self.progress.has_peers.store(!peers.is_empty() || !inboxes.is_empty(), Relaxed);
    }

    pub fn prepare_sleep(&self) -> Option<Duration> {
        self.fabric.drain_wake_fd();
        self.progress.sleeps_unbounded.store(true, Relaxed);
        self.progress.watches_memory.store(false, Relaxed);
        self.node.announce_sleep();
        // If another thread is running `progress`, it may be about to leave work behind.
        let Some(mut state) = self.progress.state.try_lock() else {
            // This sleep is shorter than `DEATH_WATCH` and `MEMORY_WATCH`, so ask for no wake-up
            // for either. It would only find the lock held again.
            self.progress.sleeps_unbounded.store(false, Relaxed);
            self.progress.watches_memory.store(true, Relaxed);
            return Some(BUSY_WATCH);
        };
        state.calls_to_check = 0;
        let next_timer = self.progress.timers.lock().peek().map(|Reverse((time, _))| *time);
        let mut limit = next_timer.map(|time| time.saturating_duration_since(Instant::now()));
        let mut shorten = |to: Duration| limit = Some(limit.map_or(to, |limit| limit.min(to)));
        for peer in &state.peers {
            let outbox = peer.outbox.lock();
            // Watch for the peer's death while timers are pending too. A request must fail when its
            // peer dies, even if its next retry is far off.
            if !outbox.is_idle() || self.progress.has_timers.load(Relaxed) {
                self.progress.sleeps_unbounded.store(false, Relaxed);
                let left_to_guest = peer.is_linked() && outbox.has_blocked() && !state.is_away();
                shorten(if left_to_guest { BLOCKED_WATCH } else { DEATH_WATCH });
            }
            drop(outbox);
            if peer.node.has_mapped_files() {
                self.progress.watches_memory.store(true, Relaxed);
                shorten(MEMORY_WATCH);
            }
        }
        for pause in state.inboxes.iter().filter_map(|inbox| inbox.pause.remaining()) {
            shorten(pause);
        }
        if let Some(tick) = state.watch.as_ref().and_then(Watch::sleep_limit) {
            shorten(if self.node.is_urged() { Duration::ZERO } else { tick });
        }
        if self.has_changes() {
            shorten(Duration::ZERO);
        }
        // Without peers or timers, `progress` returns early and never clears the guest's call flag.
        // There is nothing to do then, so that flag must not prevent sleep.
        if self.progress.has_peers_or_timers() && state.has_work() {
            shorten(state.retry.unwrap_or_default());
        }
        limit
    }
}
