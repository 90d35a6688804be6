//! Holding an inbox back for a queue that has run out of receives, as an Ethernet pause frame does.
//!
//! A guest and its worker often share a core. Without a pause the worker would use up the receives
//! and drop the rest of a burst before the guest has run at all.

use std::time::{Duration, Instant};

use verbring_abi::inbox::INBOX_SLOTS;

/// How long the pauses for one inbox-full of messages may go on. Other traffic waits behind them.
const ALLOWANCE: Duration = Duration::from_millis(200);
/// How soon the host tries again, unless the guest calls it first.
const INTERVAL: Duration = Duration::from_micros(500);

#[derive(Default)]
pub struct Pause {
    /// When the present allowance began, and the inbox's position then.
    since: Option<(Instant, u64)>,
    next_try: Option<Instant>,
}

impl Pause {
    /// Whether the message at `position` may wait.
    pub fn is_allowed(&mut self, position: u64, now: Instant) -> bool {
        // A spent allowance is renewed only after the inbox has had as long to drain.
        let is_current = |(start, first): &(Instant, u64)| {
            position.wrapping_sub(*first) < INBOX_SLOTS && now < *start + 2 * ALLOWANCE
        };
        let (start, _) =
            self.since.insert(self.since.filter(is_current).unwrap_or((now, position)));
        now < *start + ALLOWANCE
    }

    pub fn begin(&mut self) {
        self.next_try = Some(Instant::now() + INTERVAL);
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
    let (mut pause, start) = (Pause::default(), Instant::now());
    assert!(pause.is_allowed(0, start));
    assert!(pause.is_allowed(2, start + ALLOWANCE / 2));
    assert!(!pause.is_allowed(4, start + ALLOWANCE));
    assert!(pause.is_allowed(INBOX_SLOTS, start + ALLOWANCE));
    assert!(!pause.is_allowed(INBOX_SLOTS, start + 2 * ALLOWANCE));
    assert!(pause.is_allowed(INBOX_SLOTS, start + 3 * ALLOWANCE));
}
