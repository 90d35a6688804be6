//! Stopping the worker pool, either after a failure or in an orderly shutdown.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use verbring_abi::verbs::event_type;

use super::shard::Queues;
use super::submission::Found;
use super::{Shared, Workers, scheduler};

/// How long a shutdown may spend submitting the requests that are still in the rings.
const LAST_REQUESTS: Duration = Duration::from_secs(1);

impl Shared {
    /// Fails the device: flushes every queue, closes every ring and raises `DEVICE_FATAL` in every
    /// context. Only the first call does anything.
    pub(super) fn fail(&self) {
        if self.failed.swap(true, SeqCst) {
            return;
        }
        // `submit_all` runs twice because one shard's requests may be flushed to a CQ of a shard that
        // has had its turn. Each step may panic as the worker did, and the rings must still be
        // closed.
        for step in [Queues::fail_all, Queues::submit_all, Queues::submit_all] {
            for shard in &self.shards {
                let _ = catch_unwind(AssertUnwindSafe(|| step(&mut shard.queues.lock())));
            }
        }
        self.shards.iter().for_each(|shard| shard.queues.lock().close());
        self.events.raise(event_type::DEVICE_FATAL, 0);
    }
}

impl Workers {
    /// Fails the device as a worker's panic does.
    pub fn fail(&self) {
        self.shared.fail();
    }

    /// Ends the workers, and then submits what they left.
    pub fn stop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        self.shared.shards.iter().for_each(|shard| shard.alarm.sound());
        for (thread, _) in self.threads.drain(..) {
            // A worker that panicked has told the guest and the log.
            let _ = thread.join();
        }
        let deadline = Instant::now() + LAST_REQUESTS;
        for shard in &self.shared.shards {
            let mut queues = shard.queues.lock();
            while Instant::now() < deadline && queues.round(false) != Found::Nothing {}
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if !self.threads.is_empty() {
            self.stop();
        }
    }
}

/// Drops `value` on a thread of its own, and returns whether that ended within `limit`.
pub(crate) fn drop_within(limit: Duration, value: impl Send + 'static) -> bool {
    let (running, ended) = mpsc::channel::<()>();
    // If the thread cannot be started, `spawn` drops the closure, and so `value`, on this thread.
    let thread = scheduler::spawn("verbring-end".into(), None, move || drop((value, running)));
    let in_time = ended.recv_timeout(limit) != Err(RecvTimeoutError::Timeout);
    if let (Ok((thread, _)), true) = (thread, in_time) {
        let _ = thread.join();
    }
    in_time
}
