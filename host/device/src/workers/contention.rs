//! Whether cores are short, and what the guest should do about it.
//!
//! With a core each, guest and worker both spin and nothing exits. Without, a spinner only keeps
//! the other from running, so the pool turns *crowded*: workers nap, and the guest's wait exits do
//! the work. Nothing says when cores are free again, so the pool tries, ever more rarely.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use verbring_abi::handshake::{Board, Patience};

use super::scheduler;

const SHORTEST_HOLD: Duration = Duration::from_micros(500);
const LONGEST_HOLD: Duration = Duration::from_millis(256);
/// A shortage this soon after the last one ended is the same shortage.
const RELAPSE: Duration = Duration::from_millis(5);

/// A yield that lasts this long has met a thread that does not yield back.
const TIME_SLICE: Duration = Duration::from_micros(500);
/// How long a guest then keeps its core in wait exits.
const NO_YIELDS: Duration = Duration::from_secs(2);

/// Empty polls before a wait exit. Each takes some 20 ns.
pub const CROWDED_POLLS: u32 = 1 << 5;
const FEWEST_POLLS: u32 = 1 << 12;
pub const MOST_POLLS: u32 = 1 << 15;

pub(super) struct Contention {
    crowded: AtomicBool,
    /// The process has a single core, so trying is pointless.
    permanent: bool,
    state: Mutex<State>,
}

struct State {
    until: Instant,
    hold: Duration,
    polls: u32,
    board: Option<Board>,
    yields_from: Instant,
}

impl Contention {
    pub fn new(permanent: bool) -> Self {
        let (until, hold) = (Instant::now(), SHORTEST_HOLD);
        let state =
            Mutex::new(State { until, hold, polls: FEWEST_POLLS, board: None, yields_from: until });
        Self { crowded: AtomicBool::new(permanent), permanent, state }
    }

    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.crowded.load(Relaxed)
    }

    pub fn advise_through(&self, board: Board) {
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
            (state.until, state.polls) = (now + state.hold, FEWEST_POLLS);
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

    /// Offers the core of a vCPU that waits, and returns whether another thread took it.
    ///
    /// A program may poll with a spin lock held, as UCX does. Its other threads then spin out their
    /// time slices on that lock, so once they have taken the core the yields stop for a while.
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

    /// Notes a wait exit that served no purpose.
    pub fn extend_patience(&self) {
        let mut state = self.state.lock();
        state.polls = MOST_POLLS.min(state.polls * 2);
        self.publish(&state, self.is_crowded());
    }

    fn publish(&self, state: &State, crowded: bool) {
        self.crowded.store(crowded, Relaxed);
        let polls = if crowded { CROWDED_POLLS } else { state.polls };
        state.board.inspect(|board| board.advise(Patience { polls, crowded }));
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
