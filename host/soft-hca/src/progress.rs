//! What the adapter does when it is given time: incoming messages, verdicts and retries.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::Lock;
use crate::adapter::Adapter;
use crate::fabric::link::{Incoming, Peer, Sender, Words};
use crate::qp::{self, Verdict};

/// How soon a sleeping adapter notices that a peer died with messages unanswered.
const DEATH_WATCH: Duration = Duration::from_millis(50);
/// How soon it frees the memory of one that died while all was quiet.
const MEMORY_WATCH: Duration = Duration::from_secs(1);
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
    words: Box<Words>,
    verdicts: Vec<(Sender, u8)>,
    resumed: Vec<u32>,
}

impl Default for Progress {
    fn default() -> Self {
        let (peers, inboxes, verdicts, resumed) = Default::default();
        let state =
            State { peers, inboxes, calls_to_check: 0, words: Box::new([0; _]), verdicts, resumed };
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
        let mut worked = false;
        for inbox in state.inboxes.iter_mut().filter(|inbox| inbox.has_mail()) {
            // As on a wire, a send completes before the reply to it arrives. Programs that share
            // one channel between both queues rely on that.
            if let Some(peer) = &inbox.peer {
                self.take_verdicts(peer, &mut state.verdicts, &mut state.resumed);
            }
            qp::receive_mail(self, inbox, &mut state.words, submit_receives);
            worked = true;
        }
        for peer in &state.peers {
            worked |= self.take_verdicts(peer, &mut state.verdicts, &mut state.resumed);
        }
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
        if !state.resumed.is_empty() {
            submit_receives();
            state.resumed.drain(..).filter_map(|qp| self.find_qp(qp)).for_each(|qp| qp.resume());
            worked = true;
        }
        worked
    }

    /// Returns whether there were any.
    #[inline]
    fn take_verdicts(
        &self,
        peer: &Peer,
        verdicts: &mut Vec<(Sender, u8)>,
        resumed: &mut Vec<u32>,
    ) -> bool {
        peer.collect(Verdict::Gone.into(), verdicts, resumed);
        for run in verdicts.chunk_by(|a, b| a.0 == b.0) {
            let (sender, verdicts) = (run[0].0, run.iter().map(|(_, v)| Verdict::from(*v)));
            self.find_qp(sender.qp).inspect(|qp| qp.settle(sender.attempt, verdicts));
        }
        verdicts.drain(..).len() > 0
    }

    fn take_due(&self, due: &mut Vec<u32>) {
        let (mut timers, now) = (self.progress.timers.lock(), Instant::now());
        while let Some(&Reverse((_, qp))) = timers.peek().filter(|timer| timer.0.0 <= now) {
            due.push(qp);
            timers.pop();
        }
        self.progress.has_timers.store(!timers.is_empty(), Relaxed);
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
    }

    fn forget_the_dead(&self, peers: &mut Vec<Arc<Peer>>, inboxes: &mut Vec<Incoming>) {
        // A dead peer stays until the next round has failed what it left unanswered.
        peers.retain(|peer| {
            let done = !peer.node.was_alive_lately() && peer.outbox.lock().is_idle();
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
            let done =
                gone && !inbox.has_mail() && self.node.segment.wipe_inbox(inbox.index).is_ok();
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
        let Some(mut state) = self.progress.state.try_lock() else { return Some(Duration::ZERO) };
        state.calls_to_check = 0;
        let mut limit = self
            .progress
            .timers
            .lock()
            .peek()
            .map(|Reverse((time, _))| time.saturating_duration_since(Instant::now()));
        let mut shorten = |to: Duration| limit = Some(limit.map_or(to, |limit| limit.min(to)));
        for peer in &state.peers {
            match peer.expectations() {
                (true, answered) if answered || peer.node.dead.load(Relaxed) => {
                    shorten(Duration::ZERO);
                }
                (true, _) => {
                    self.progress.sleeps_unbounded.store(false, Relaxed);
                    shorten(DEATH_WATCH);
                }
                _ => {}
            }
            if peer.node.has_mapped_files() {
                self.progress.watches_memory.store(true, Relaxed);
                shorten(MEMORY_WATCH);
            }
        }
        if self.has_changes() || state.inboxes.iter().any(Incoming::has_mail) {
            shorten(Duration::ZERO);
        }
        limit
    }
}
