//! A shard: the rings that one worker serves.
//!
//! The worker polls only the rings on its *active* lists, so idle queues cost nothing. A request
//! ring becomes active when the guest marks it on the board, and a CQ when the adapter wakes its
//! waker. While the worker *watches* a request ring, the ring's watch word tells the guest that it
//! need not mark it.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use slab::Slab;
use verbring_abi::Errno;
use verbring_abi::Held;
use verbring_abi::handshake::{BOARD_RINGS, Board, Fencing};
use verbring_abi::ring::MAX_SLOTS;

use super::alarm::Alarm;
use super::completion::{Buffer, Forwarder};
use super::scheduler;
use super::submission::{Found, Submitter};
use super::target::Direction;
use crate::hca::Batch;
use crate::stats::Tally;

/// The most passes over the rings that a vCPU's thread makes in one go when it does a worker's job.
const LENT_ROUNDS: usize = 64;

pub(super) struct Shard {
    pub queues: CachePadded<Mutex<Queues>>,
    pub alarm: Arc<Alarm>,
    /// The worker is awake and polling, although it may have been preempted.
    pub polling: AtomicBool,
    pub sleeps: AtomicU64,
    pub board: OnceLock<Held<Board>>,
}

impl Shard {
    pub fn new() -> io::Result<Self> {
        let alarm = Arc::new(Alarm::new()?);
        let queues = Queues {
            submitters: Slab::new(),
            forwarders: Slab::new(),
            active: Default::default(),
            active_forwarders: Vec::new(),
            board: None,
            fencing: Fencing::Guest,
            receipts: false,
            alarm: alarm.clone(),
            batch: Batch::default(),
            held_sends: Box::default(),
            buffer: Buffer::default(),
            tally: Tally::default(),
            delivered: false,
            closed: false,
        };
        let queues = CachePadded::new(Mutex::new(queues));
        Ok(Self { queues, alarm, polling: false.into(), sleeps: 0.into(), board: OnceLock::new() })
    }

    pub fn has_marks(&self) -> bool {
        self.board.get().is_some_and(|board| board.has_marks())
    }
}

/// Which idle rings to stop polling.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Idle {
    /// Those unused since the last sweep.
    Unused,
    /// Every request ring.
    Requests,
    /// Every ring.
    All,
}

pub(super) struct Queues {
    submitters: Slab<Submitter>,
    forwarders: Slab<Forwarder>,
    /// The request rings to poll, by [`Direction`].
    active: [Vec<usize>; 2],
    active_forwarders: Vec<usize>,
    board: Option<Held<Board>>,
    fencing: Fencing,
    /// The adapter cannot ask for receives that are still in a ring. The worker must then post them
    /// before any later send, and tell the guest through the receipt word when it has.
    receipts: bool,
    alarm: Arc<Alarm>,
    batch: Batch,
    /// Sends that have been copied from their ring, and wait until earlier receives are posted.
    held_sends: Box<Batch>,
    buffer: Buffer,
    tally: Tally,
    /// A completion was forwarded since this was cleared.
    delivered: bool,
    /// A worker has died.
    closed: bool,
}

impl Queues {
    pub fn use_board(&mut self, board: Held<Board>, fencing: Fencing, receipts: bool) {
        self.board = Some(board);
        self.fencing = fencing;
        self.receipts = receipts;
    }

    pub fn tally(&mut self) -> Tally {
        for (_, submitter) in &self.submitters {
            submitter.count_shared(&mut self.tally);
        }
        self.tally
    }

    pub fn request_rings(&self) -> usize {
        self.submitters.len()
    }

    pub fn completion_rings(&self) -> usize {
        self.forwarders.len()
    }

    pub fn add_submitter(&mut self, submitter: Submitter) -> Result<usize, Errno> {
        if self.closed {
            return Err(Errno::EIO);
        }
        let fits = self.submitters.len() < BOARD_RINGS as usize;
        fits.then(|| self.submitters.insert(submitter)).ok_or(Errno::ENOMEM)
    }

    pub fn remove_submitter(&mut self, index: usize) {
        let submitter = self.submitters.remove(index);
        submitter.count_shared(&mut self.tally);
        self.active[submitter.direction as usize].retain(|active| *active != index);
    }

    pub fn share(&mut self, index: usize) -> Result<(), Errno> {
        self.submitters[index].share(self.fencing)
    }

    pub fn add_forwarder(&mut self, make: impl FnOnce(Waker) -> Forwarder) -> usize {
        let index = self.forwarders.vacant_key();
        let waker = self.alarm.waker(index);
        self.forwarders.insert(make(waker.clone()));
        // The queue may hold entries already; the worker will look, and then arm it.
        waker.wake();
        index
    }

    /// Forwards the completions that a CQ holds, within a bound, and then runs `job` on its
    /// forwarder.
    pub fn with_forwarder(&mut self, index: usize, job: impl FnOnce(&mut Forwarder)) {
        let forwarder = &mut self.forwarders[index];
        for _ in 0..LENT_ROUNDS {
            if !forwarder.forward(&mut self.buffer, &mut self.tally) {
                break;
            }
        }
        job(forwarder);
    }

    pub fn remove_forwarder(&mut self, index: usize) {
        self.forwarders.remove(index);
        self.active_forwarders.retain(|active| *active != index);
    }

    /// Adds the rings that the guest has marked to the active lists. With `watching`, it also sets
    /// their watch words, so that the guest stops marking them.
    #[inline]
    fn admit_marked(&mut self, watching: bool) {
        let Some(board) = self.board.as_deref().filter(|board| board.has_marks()) else { return };
        board.take_marks(|index| {
            // The guest may mark anything, including rings that do not exist.
            let Some(submitter) = self.submitters.get_mut(index as usize) else { return };
            if !std::mem::replace(&mut submitter.active, true) {
                self.active[submitter.direction as usize].push(index as usize);
            }
            submitter.take_mark(watching);
        });
    }

    /// Adds the CQs that the adapter has reported as ready to the active list.
    #[cold]
    fn admit_ready(&mut self) {
        self.alarm.take_ready(|index| {
            let forwarder = self.forwarders.get_mut(index);
            if forwarder.is_some_and(|forwarder| !std::mem::replace(&mut forwarder.active, true)) {
                self.active_forwarders.push(index);
            }
        });
    }

    /// Posts every receive that is published.
    #[inline]
    fn post_receives(&mut self, watching: bool) -> Found {
        self.admit_marked(watching);
        let mut found = Found::Nothing;
        for &index in &self.active[Direction::Receive as usize] {
            let submitter = &mut self.submitters[index];
            let here = submitter.submit_all(&mut self.batch, &mut self.tally);
            if self.receipts && here != Found::Nothing {
                submitter.give_receipt();
            }
            found = found.max(here);
        }
        found
    }

    /// Posts a batch of one ring's sends.
    ///
    /// A send may tell a peer that a receive is posted, so it must not overtake that receive. If
    /// the adapter cannot ask for receives, the order is: copy the sends out, post all receives,
    /// post the sends. Any receive that the guest published before those sends is visible by the
    /// second step.
    #[inline]
    fn post_sends(&mut self, index: usize, watching: bool) -> Found {
        let submitter = &mut self.submitters[index];
        if !self.receipts {
            return submitter.submit(&mut self.batch, &mut self.tally);
        }
        if !submitter.has_requests() {
            return Found::Nothing;
        }
        let flags = submitter.fetch(&mut self.held_sends);
        self.post_receives(watching);
        self.submitters[index].post(&mut self.held_sends, flags, &mut self.tally)
    }

    /// Gives every active ring one turn: its receives, a batch of sends, or its completions.
    #[inline]
    pub fn round(&mut self, watching: bool) -> Found {
        let mut found = self.post_receives(watching);
        for place in 0..self.active[Direction::Send as usize].len() {
            let index = self.active[Direction::Send as usize][place];
            let here = self.post_sends(index, watching);
            found = found.max(here);
            if let (true, Some(own)) = (here != Found::Nothing, self.submitters[index].forwarder) {
                self.delivered |= self.forwarders[own].forward(&mut self.buffer, &mut self.tally);
            }
        }
        if self.forward() && found == Found::Nothing { Found::Work } else { found }
    }

    /// Forwards the completions that are there, and returns whether there were any.
    #[inline]
    pub fn forward(&mut self) -> bool {
        if self.alarm.may_have_ready() {
            self.admit_ready();
        }
        let mut any = false;
        for &index in &self.active_forwarders {
            any |= self.forwarders[index].forward(&mut self.buffer, &mut self.tally);
        }
        self.delivered |= any;
        any
    }

    /// Works until idle, within a bound, and returns whether the guest got a completion.
    pub fn serve(&mut self, watching: bool) -> bool {
        self.delivered = false;
        for _ in 0..LENT_ROUNDS {
            if self.round(watching) == Found::Nothing {
                break;
            }
        }
        self.delivered
    }

    pub fn submit_receives(&mut self) {
        self.post_receives(false);
    }

    /// Submits every published request, and forwards what has completed.
    pub fn submit_all(&mut self) {
        self.post_receives(false);
        for place in 0..self.active[Direction::Send as usize].len() {
            let index = self.active[Direction::Send as usize][place];
            // Take at most one ring's worth, so that a guest that keeps posting cannot prolong
            // this.
            for _ in 0..self.submitters[index].most_batches() {
                if self.post_sends(index, false) == Found::Nothing {
                    break;
                }
            }
        }
        for _ in 0..MAX_SLOTS as usize / Batch::CAPACITY {
            if !self.forward() {
                break;
            }
        }
    }

    /// Stops polling idle rings. A ring that turns out to have work stays active.
    pub fn stop_polling(&mut self, which: Idle) {
        let mut withdrawn = false;
        for &index in self.active.iter().flatten() {
            let submitter = &mut self.submitters[index];
            let keep = std::mem::take(&mut submitter.used) && which == Idle::Unused;
            if !keep && std::mem::take(&mut submitter.watched) {
                submitter.watch().end();
                withdrawn = true;
            }
        }
        if withdrawn {
            // Pairs with the guest's fence between publishing a request and loading the watch word.
            // Either the guest sees the cleared word and marks the ring, or `has_requests` below
            // sees its request. Without the fence, each could miss the other's store.
            self.fencing.after_ending(scheduler::membarrier);
        }
        for list in &mut self.active {
            list.retain(|&index| {
                let submitter = &mut self.submitters[index];
                submitter.active = submitter.watched || submitter.has_requests();
                submitter.active
            });
        }
        if which != Idle::Requests {
            self.active_forwarders.retain(|&index| {
                let forwarder = &mut self.forwarders[index];
                if !std::mem::take(&mut forwarder.used) || which == Idle::All {
                    forwarder.arm();
                    forwarder.active = forwarder.forward(&mut self.buffer, &mut self.tally)
                        || forwarder.is_stalled();
                }
                forwarder.active
            });
        }
    }

    /// Asks to be woken for any new work, and returns whether there is none, so that the worker may
    /// sleep. Call it after `stop_polling` with [`Idle::All`].
    pub fn announce_sleep(&mut self) -> bool {
        self.alarm.arm();
        let stalled = |index: &usize| self.forwarders[*index].is_stalled();
        self.active.iter().all(Vec::is_empty)
            && self.active_forwarders.iter().all(stalled)
            && !self.alarm.has_ready()
            && self.board.as_deref().is_none_or(Board::announce_sleep)
    }

    pub fn announce_waking(&self) {
        self.alarm.disarm();
        if let Some(board) = &self.board {
            board.announce_waking();
        }
    }

    /// After [`Queues::announce_sleep`]: whether some completion ring is full.
    pub fn is_stalled(&self) -> bool {
        !self.active_forwarders.is_empty()
    }

    /// Moves every queue to its error state, in which its requests are flushed.
    pub fn fail_all(&mut self) {
        self.submitters.iter().for_each(|(_, submitter)| submitter.fail());
    }

    /// Makes the guest's posts and polls fail, so that it does not wait for a worker that is gone.
    pub fn close(&mut self) {
        self.closed = true;
        self.forwarders.iter_mut().for_each(|(_, forwarder)| forwarder.close());
        self.submitters.iter_mut().for_each(|(_, submitter)| submitter.close());
    }
}
