//! Detects that there are more runnable threads than cores, and tells the guest how long to poll.
//!
//! With a core each, guest and worker both spin and there are no exits. On a shared core, the one
//! that spins only keeps the other from running. The pool then turns *crowded*: workers nap, and
//! the vCPU threads do the work in their wait exits. Nothing signals that cores are free again, so
//! the pool leaves that state after a while to find out, and stays longer each time it has to
//! return.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use verbring_abi::Held;
use verbring_abi::handshake::{Board, Patience};

use super::scheduler;

/// Bounds on how long the pool stays crowded before it tries polling again.
const SHORTEST_HOLD: Duration = Duration::from_micros(500);
const LONGEST_HOLD: Duration = Duration::from_millis(256);
/// A shortage this soon after the last one ended is the same shortage.
const RELAPSE: Duration = Duration::from_millis(5);

/// A yield that lasts this long has met a thread that does not yield back.
const TIME_SLICE: Duration = Duration::from_micros(500);
/// How long wait exits stop yielding after such a yield.
const NO_YIELDS: Duration = Duration::from_secs(2);

/// How many empty polls the guest makes before a wait exit: this many while crowded, and otherwise
/// between the next two. Each poll takes some 20 ns.
pub const CROWDED_POLLS: u32 = 1 << 5;
const FEWEST_POLLS: u32 = 1 << 12;
pub const MOST_POLLS: u32 = 1 << 15;

pub(super) struct Contention {
    crowded: AtomicBool,
    /// The process has a single core, so the pool stays crowded for good.
    permanent: bool,
    state: Mutex<State>,
}

struct State {
    until: Instant,
    hold: Duration,
    polls: u32,
    board: Option<Held<Board>>,
    yields_from: Instant,
}

impl Contention {
    pub fn new(permanent: bool) -> Self {
        let until = Instant::now();
        let hold = SHORTEST_HOLD;
        let state =
            Mutex::new(State { until, hold, polls: FEWEST_POLLS, board: None, yields_from: until });
        Self { crowded: AtomicBool::new(permanent), permanent, state }
    }

    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.crowded.load(Relaxed)
    }

    pub fn advise_through(&self, board: Held<Board>) {
        let mut state = self.state.lock();
        state.board = Some(board);
        self.publish(&state, self.is_crowded());
    }

    /// Notes that a thread of ours lost its core, or kept another from it.
    pub fn report(&self, now: Instant) {
        let mut state = self.state.lock();
        if !self.is_crowded() {
            let relapse = now < state.until + RELAPSE;
            state.hold = if relapse { LONGEST_HOLD.min(state.hold * 4) } else { SHORTEST_HOLD };
            state.until = now + state.hold;
            state.polls = FEWEST_POLLS;
            tracing::debug!(hold = ?state.hold, "cores are short");
            self.publish(&state, true);
        }
    }

    /// Ends the crowded state if its time is up, and returns whether it goes on.
    pub fn review(&self, now: Instant) -> bool {
        if self.is_crowded() && !self.permanent {
            let mut state = self.state.lock();
            if now >= state.until {
                state.until = now;
                self.publish(&state, false);
            }
        }
        self.is_crowded()
    }

    /// Yields the core of a vCPU in a wait exit, and returns whether another thread took it.
    ///
    /// A program may poll with a spin lock held, as UCX does. If its other threads get the core,
    /// they spin on that lock for a whole time slice. So after a long yield in which this process
    /// itself used most of the time, yielding stops for `NO_YIELDS`.
    pub fn yield_core(&self) -> bool {
        let start = Instant::now();
        if start < self.state.lock().yields_from {
            return false;
        }
        let before = scheduler::process_time();
        let taken = scheduler::yield_core();
        let lasted = start.elapsed();
        if lasted > TIME_SLICE && scheduler::process_time().saturating_sub(before) > lasted / 2 {
            self.state.lock().yields_from = start + NO_YIELDS;
        }
        taken
    }

    /// Doubles the number of empty polls before a wait exit, after an exit that achieved nothing.
    pub fn extend_patience(&self) {
        let mut state = self.state.lock();
        state.polls = MOST_POLLS.min(state.polls * 2);
        self.publish(&state, self.is_crowded());
    }

    fn publish(&self, state: &State, crowded: bool) {
        self.crowded.store(crowded, Relaxed);
        let polls = if crowded { CROWDED_POLLS } else { state.polls };
        if let Some(board) = &state.board {
            board.advise(Patience { polls, crowded });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_shortage_is_probed_ever_more_rarely_and_a_passing_one_is_forgotten() {
        let contention = Contention::new(false);
        let mut now = Instant::now() + RELAPSE;
        for hold in [1, 4, 16, 64, 256, 512, 512].map(|times| SHORTEST_HOLD * times) {
            contention.report(now);
            assert!(contention.review(now + hold / 2));
            now += hold;
            assert!(!contention.review(now));
        }
        contention.report(now + RELAPSE);
        assert!(!contention.review(now + RELAPSE + SHORTEST_HOLD));
    }

    #[test]
    fn one_core_is_always_crowded() {
        assert!(Contention::new(true).review(Instant::now() + LONGEST_HOLD));
    }
}
