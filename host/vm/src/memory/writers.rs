//! Keeps system calls from writing to pages while those move to frames.
//!
//! A moving page is read-only for a moment. A vCPU that meets it just waits, but the kernel would
//! fail a system call with EFAULT, and perhaps lose its data.

use std::ops::Range;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::layout::overlap;
use crate::signal::host::kick;

/// How long a call may take before it counts as blocked, and is told to start again.
const PATIENCE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Writers {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// What the calls in progress may write, each range with its thread.
    outputs: Vec<(i32, Range<u64>)>,
    moving: Range<u64>,
}

impl Writers {
    /// Runs `call` for `thread` at a time when none of `outputs` moves.
    pub fn during_call<T>(
        &self,
        thread: i32,
        outputs: &[Range<u64>],
        call: impl FnOnce() -> T,
    ) -> T {
        if outputs.is_empty() {
            return call();
        }
        let mut state = self.state.lock();
        while outputs.iter().any(|output| overlap(output, &state.moving)) {
            self.changed.wait(&mut state);
        }
        state.outputs.extend(outputs.iter().map(|output| (thread, output.clone())));
        drop(state);
        let result = call();
        self.state.lock().outputs.retain(|(other, _)| *other != thread);
        self.changed.notify_all();
        result
    }

    /// Runs `change` at a time when no call may write to `pages`. One thread at a time calls this.
    pub fn during_move<T>(&self, pages: &Range<u64>, change: impl FnOnce() -> T) -> T {
        let in_the_way = |(_, output): &&(i32, Range<u64>)| overlap(output, pages);
        let mut state = self.state.lock();
        state.moving = pages.clone();
        let is_busy = |state: &mut State| state.outputs.iter().any(|entry| in_the_way(&entry));
        while self.changed.wait_while_for(&mut state, is_busy, PATIENCE).timed_out() {
            for (thread, _) in state.outputs.iter().filter(in_the_way) {
                kick(*thread);
            }
        }
        drop(state);
        let result = change();
        self.state.lock().moving = 0..0;
        self.changed.notify_all();
        result
    }
}
