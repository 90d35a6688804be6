//! Holding an inbox back for a queue that has run out of receives, as an Ethernet pause frame does.
//!
//! A guest and its worker often share a core. Without a pause the worker would use up the receives
//! and drop the rest of a burst before the guest has run at all.

use std::time::{Duration, Instant};

use verbring_abi::inbox::INBOX_SLOTS;

/// The total time for which one inbox's worth of messages may be paused. It is limited because the
/// sender's other traffic waits behind them.
pub const ALLOWANCE: Duration = Duration::from_millis(200);
/// How soon the host tries again, unless the guest calls it first.
const INTERVAL: Duration = Duration::from_micros(500);

#[derive(Default)]
pub struct Pause {
    /// When the first pause for the present messages began, and the inbox's position then.
    first: Option<(Instant, u64)>,
    next_try: Option<Instant>,
}

impl Pause {
    /// Whether the inbox may still be paused for the message at `position`.
    pub fn is_allowed(&mut self, position: u64, now: Instant) -> bool {
        self.first.take_if(|(_, first)| position.wrapping_sub(*first) >= INBOX_SLOTS);
        self.first.is_none_or(|(start, _)| now < start + ALLOWANCE)
    }

    pub fn begin(&mut self, position: u64, now: Instant) {
        self.first.get_or_insert((now, position));
        self.next_try = Some(now + INTERVAL);
    }

    #[inline]
    pub fn has_begun(&self) -> bool {
        self.first.is_some()
    }

    /// Notes that the inbox is empty, so that the next messages get a new allowance.
    pub fn forget(&mut self) {
        self.first = None;
    }

    pub fn end(&mut self) {
        self.next_try = None;
    }

    /// The time until the next try, if the inbox is held back.
    #[inline]
    pub fn remaining(&self) -> Option<Duration> {
        self.next_try?.checked_duration_since(Instant::now())
    }
}

#[test]
fn a_slow_receiver_cannot_hold_an_inbox_for_long() {
    let mut pause = Pause::default();
    let start = Instant::now();
    pause.begin(0, start);
    assert!(pause.is_allowed(2, start + ALLOWANCE / 2));
    pause.begin(2, start + ALLOWANCE / 2);
    assert!(!pause.is_allowed(4, start + ALLOWANCE));
    assert!(pause.is_allowed(INBOX_SLOTS, start + ALLOWANCE));
}
