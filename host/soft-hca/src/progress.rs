//! What the adapter does when it is given time: incoming messages, verdicts and retries.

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

/// How soon a sleeping adapter notices that a peer died with messages unanswered.
const DEATH_WATCH: Duration = Duration::from_millis(50);
/// How soon it frees the memory of one that died while all was quiet.
const MEMORY_WATCH: Duration = Duration::from_secs(1);
/// How soon it looks again when another thread is making progress. That may need this core.
const BUSY_WATCH: Duration = Duration::from_micros(400);
/// How soon it looks again at a queue pair that waits for a peer, if the guest should have.
const BLOCKED_WATCH: Duration = Duration::from_millis(1);
/// Bounds on how long it waits for the guest to let go of its lock, before it tries again.
const SHORTEST_RETRY: Duration = Duration::from_micros(50);
const LONGEST_RETRY: Duration = Duration::from_millis(10);
/// Calls between two checks for dead peers.
const CALLS_PER_CHECK: u32 = 256;

pub struct Progress {
    state: Lock<State>,
    /// These three spare an adapter without peers or timers the lock.
    has_peers: AtomicBool,
    has_timers: AtomicBool,
    changes_seen: AtomicU32,
    /// The last sleep began with no mail unanswered, and so without [`DEATH_WATCH`].
    sleeps_unbounded: AtomicBool,
    /// The last sleep began with [`MEMORY_WATCH`].
    watches_memory: AtomicBool,
    /// When to resume which queue pair.
    timers: Mutex<BinaryHeap<Reverse<(Instant, u32)>>>,
}

struct State {
    peers: Vec<Arc<Peer>>,
    inboxes: Vec<Incoming>,
    calls_to_check: u32,
    words: Box<TicketWords>,
    acks: Vec<Ack>,
    resumed: Vec<u32>,
    /// Present if the guest takes the direct path.
    watch: Option<Watch>,
    /// The guest kept its lock at the last try, and the next should wait this long.
    retry: Option<Duration>,
}

impl Default for Progress {
    fn default() -> Self {
        let (peers, inboxes, calls_to_check, acks, resumed, watch, retry) = Default::default();
        let words = Box::new([0; _]);
        let state = State { peers, inboxes, calls_to_check, words, acks, resumed, watch, retry };
        let (has_peers, has_timers, changes_seen, sleeps_unbounded, timers) = Default::default();
        Self {
            state: Lock::new(state),
            has_peers,
            has_timers,
            changes_seen,
            sleeps_unbounded,
            watches_memory: AtomicBool::new(false),
            timers,
        }
    }
}

impl State {
    /// Whether anything is the host's to do. It only peeks, and so needs no lock of the guest's.
    #[inline]
    fn has_work(&self) -> bool {
        let (called, away) = self
            .watch
            .as_ref()
            .map_or((false, false), |watch| (watch.is_called(), watch.is_away()));
        called
            || !self.resumed.is_empty()
            || self
                .inboxes
                .iter()
                .any(|inbox| (away || !inbox.is_linked()) && inbox.has_mail() && !inbox.is_paused())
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

    /// Drops the timers of a queue pair that is reset. Some would otherwise last for hours.
    pub fn cancel_timers(&self, qp: u32) {
        self.progress.timers.lock().retain(|Reverse((_, its))| *its != qp);
    }

    /// Makes sure that a sleeping adapter looks, in time, whether a peer died with mail unanswered.
    #[inline]
    pub fn watch_for_death(&self) {
        // The sender's fence in `Node::wake` comes before this, and pairs with `prepare_sleep`.
        if self.progress.sleeps_unbounded.load(Relaxed) {
            self.progress.sleeps_unbounded.store(false, Relaxed);
            self.node.wake();
        }
    }

    /// Makes sure that it looks, in time, whether a peer whose memory it has mapped has died.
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
        let Progress { has_peers, has_timers, state, .. } = &self.progress;
        (has_peers.load(Relaxed) || has_timers.load(Relaxed) || self.has_changes())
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
        state
            .watch
            .as_ref()
            .inspect(|watch| watch.set_busy(self.progress.has_timers.load(Relaxed)));
        worked
    }

    /// Returns whether there was anything to do.
    fn work(&self, state: &mut State, submit_receives: &mut dyn FnMut()) -> bool {
        let called = state.watch.as_ref().is_some_and(Watch::answer_call);
        let all = called || state.watch.as_ref().is_some_and(Watch::is_away);
        // The message that a call is about may be the last in a full inbox.
        let turns = if called { INBOX_SLOTS as usize / TURN } else { 1 };
        let (mut worked, mut lost) = (false, Vec::new());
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
                // As on a wire, a send completes before the reply to it arrives. Programs that
                // share one channel between both queues rely on that.
                if let Some(peer) = &inbox.peer {
                    self.take_acks(peer, &mut state.acks, &mut state.resumed, &mut lost);
                }
                qp::receive_mail(self, inbox, &mut state.words, submit_receives);
            }
            worked |= inbox.position() != first;
        }
        for peer in &state.peers {
            if peer.has_acks(all) {
                self.take_acks(peer, &mut state.acks, &mut state.resumed, &mut lost);
                worked = true;
            }
            // A guest that has gone to sleep will not notice that its peer is late.
            if called
                && peer.is_linked()
                && self.guest.may_sleep()
                && peer.outbox.lock().is_awaiting()
            {
                peer.node.urge();
            }
        }
        lost.into_iter().for_each(|peer| self.take_link_back(state, peer));
        if !state.resumed.is_empty() {
            submit_receives();
            state.resumed.sort_unstable();
            state.resumed.dedup();
            // A different one goes first each time, since the first may take all the room.
            let first = state.calls_to_check as usize % state.resumed.len();
            state.resumed.rotate_left(first);
            state.resumed.drain(..).filter_map(|qp| self.find_qp(qp)).for_each(|qp| qp.resume());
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
            self.find_qp(run[0].qp).inspect(|qp| qp.settle(peer, run));
        }
        acks.clear();
        if is_lost {
            // Collected first: a requester may need the table while it holds its lock.
            let qps: Vec<_> = self.qps.read().iter().cloned().collect();
            qps.iter().for_each(|qp| qp.lose(peer));
            lost.push(peer.number);
        }
    }

    fn take_due(&self, due: &mut Vec<u32>) {
        let (mut timers, now) = (self.progress.timers.lock(), Instant::now());
        while let Some(&Reverse((_, qp))) = timers.peek().filter(|timer| timer.0.0 <= now) {
            due.push(qp);
            timers.pop();
        }
        // Those that are due stay in sight until the guest's lock lets them run.
        self.progress.has_timers.store(!timers.is_empty() || !due.is_empty(), Relaxed);
    }

    /// Takes up the inboxes that peers have claimed, and the peers that queue pairs have reached.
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
                // It may have been out of reach when its inbox was taken up.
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
        // A dead peer stays until the next round has failed what it left unanswered.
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
        // Whoever is making progress right now may be about to leave work behind.
        let Some(mut state) = self.progress.state.try_lock() else {
            // This sleep is short enough for both, and a wake-up would only find the lock held again.
            self.progress.sleeps_unbounded.store(false, Relaxed);
            self.progress.watches_memory.store(true, Relaxed);
            return Some(BUSY_WATCH);
        };
        state.calls_to_check = 0;
        let mut limit = self
            .progress
            .timers
            .lock()
            .peek()
            .map(|Reverse((time, _))| time.saturating_duration_since(Instant::now()));
        let away = state.watch.as_ref().is_some_and(Watch::is_away);
        let mut shorten = |to: Duration| limit = Some(limit.map_or(to, |limit| limit.min(to)));
        for peer in &state.peers {
            let outbox = peer.outbox.lock();
            // A retry that is due much later must not keep its request from failing.
            if !outbox.is_idle() || self.progress.has_timers.load(Relaxed) {
                self.progress.sleeps_unbounded.store(false, Relaxed);
                let left_to_guest = peer.is_linked() && outbox.has_blocked() && !away;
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
        // Without peers and timers nobody answers a call, which is then about nothing.
        let is_driven =
            self.progress.has_peers.load(Relaxed) || self.progress.has_timers.load(Relaxed);
        if is_driven && state.has_work() {
            shorten(state.retry.unwrap_or_default());
        }
        limit
    }
}
