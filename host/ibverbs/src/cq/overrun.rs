//! Keeps the completions from after an overrun away from the guest.
//!
//! When its CQ is full, Soft-RoCE drops completions, raises `IBV_EVENT_CQ_ERR` and carries on. Looking
//! for that event takes a system call, so it is done only where a gap is possible: after a full CQ's
//! worth of entries that were polled without emptying the CQ in between.

pub struct GapGuard {
    /// How many more entries are certain to come before any gap.
    certain: usize,
}

impl GapGuard {
    /// For a new CQ of `capacity` entries.
    pub fn new(capacity: usize) -> Self {
        Self { certain: capacity }
    }

    /// Takes note of a new capacity. A gap from before the resize may still lie ahead, so a larger
    /// CQ makes no more entries certain.
    pub fn resize(&mut self, capacity: usize) {
        self.certain = self.certain.min(capacity);
    }

    /// Returns how many of the `count` entries of a poll may be delivered. If that is not all of
    /// them, the CQ has overrun and must not be polled again. `emptied` says whether the poll left
    /// the CQ empty.
    #[inline]
    pub fn admit(
        &mut self,
        count: usize,
        emptied: bool,
        capacity: usize,
        has_overrun: impl FnOnce() -> bool,
    ) -> usize {
        if count > self.certain {
            if has_overrun() {
                return self.certain;
            }
            self.certain = capacity;
        } else if emptied && count < self.certain {
            self.certain = capacity;
        } else {
            // If this leaves none, the CQ may have been full. The very next entry may then follow a
            // gap, even though the CQ has been empty since.
            self.certain -= count;
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const CAPACITY: usize = 3;
    const STEPS: u32 = 8;

    /// Plays the steps that the digits of `script` give: a burst of completions, or a poll.
    fn play(mut script: u32) {
        let mut guard = GapGuard::new(CAPACITY);
        let mut cq = VecDeque::new();
        let mut completed = 0;
        let mut delivered = 0;
        let mut has_overrun = false;
        for _ in 0..STEPS {
            let size = [1, 2, 4][script as usize % 3];
            if script % 6 < 3 {
                for number in completed..completed + size {
                    if cq.len() < CAPACITY {
                        cq.push_back(number);
                    } else {
                        has_overrun = true;
                    }
                }
                completed += size;
            } else {
                let polled = Vec::from_iter(cq.drain(..size.min(cq.len())));
                let admitted =
                    guard.admit(polled.len(), polled.len() < size, CAPACITY, || has_overrun);
                assert!(polled[..admitted].iter().copied().eq(delivered..delivered + admitted));
                delivered += admitted;
                if admitted < polled.len() {
                    assert!(has_overrun);
                    return;
                }
            }
            script /= 6;
        }
    }

    #[test]
    fn no_order_of_completions_and_polls_delivers_an_entry_after_a_gap() {
        for script in 0..6_u32.pow(STEPS) {
            play(script);
        }
    }

    #[test]
    fn a_queue_that_never_fills_is_never_checked() {
        let mut guard = GapGuard::new(CAPACITY);
        for _ in 0..10 {
            assert_eq!(
                guard.admit(CAPACITY - 1, true, CAPACITY, || panic!("checked")),
                CAPACITY - 1
            );
        }
    }
}
