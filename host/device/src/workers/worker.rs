//! A worker thread's main loop: poll the rings while there is work, then sleep until woken.
//!
//! When cores are short, a worker *naps* instead: it sleeps for a set time and does not ask the
//! guest to ring the doorbell.

use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::shard::{Idle, Queues, Shard};
use super::sleep::Sleeper;
use super::submission::Found;
use super::{Shared, scheduler};

/// Bounds on how long a worker polls without finding work before it sleeps. The time doubles after
/// each short sleep, because such a sleep cost the guest a doorbell and saved nothing.
const SHORTEST_SPIN: Duration = Duration::from_micros(20);
const LONGEST_SPIN: Duration = Duration::from_micros(320);
/// After this long without work, a worker yields once to learn whether another thread wants its
/// core.
const COURTESY: Duration = Duration::from_micros(10);
/// How often the worker stops polling the rings that have fallen idle.
const SWEEP: Duration = Duration::from_millis(1);
/// How many passes over the rings the worker makes between two readings of the clock.
const ROUNDS: usize = 64;
/// How long to pause after a partial batch from a guest that has more coming, so that the next
/// batch is large enough to be worth its cache misses.
const GATHER: Duration = Duration::from_nanos(300);
/// Bounds on the length of a nap. When cores are short and the guest never polls, a posted request
/// may wait this long.
const SHORTEST_NAP: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_micros(1600);
/// How often to look whether the guest has made room in a full completion ring.
const STALLED_SLEEP: Duration = Duration::from_millis(10);

struct Worker<'a> {
    shared: &'a Shared,
    shard: &'a Shard,
    queues: MutexGuard<'a, Queues>,
    /// Only the first worker drives the adapter, so the others share nothing with it.
    first: bool,
    sleeper: Sleeper,
    spin: Duration,
    nap: Duration,
}

pub(super) fn run(shared: &Shared, index: usize) {
    let shard = &*shared.shards[index];
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let mut sources = vec![shared.doorbell.as_raw_fd(), shard.alarm.event.as_raw_fd()];
        sources.extend((index == 0).then(|| shared.hca.wake_fd().as_raw_fd()));
        let sleeper = Sleeper::new(sources)?;
        let queues = shard.queues.lock();
        let first = index == 0;
        Worker { shared, shard, queues, first, sleeper, spin: SHORTEST_SPIN, nap: SHORTEST_NAP }
            .run()
    }));
    shard.polling.store(false, Relaxed);
    match outcome {
        Ok(Ok(())) => return,
        Ok(Err(error)) => tracing::error!(index, %error, "a worker cannot sleep, and stops"),
        Err(_) => tracing::error!(index, "a worker panicked"),
    }
    shared.fail();
}

impl Worker<'_> {
    fn run(mut self) -> std::io::Result<()> {
        while !self.shared.stopping.load(Relaxed) {
            self.shard.polling.store(true, Relaxed);
            let worked = match self.shared.direct.get() {
                Some(direct) => direct.while_awake(|| self.poll()),
                None => self.poll(),
            };
            let helped = self.first && self.shared.helped.swap(false, Relaxed);
            if self.shared.contention.is_crowded() && (worked || helped) {
                self.nap(helped)?;
            } else {
                self.sleep()?;
            }
        }
        Ok(())
    }

    #[inline]
    fn round(&mut self, watching: bool) -> Found {
        let mut found = self.queues.round(watching);
        if self.first && self.shared.progress(Some(&mut self.queues)) {
            self.queues.forward();
            found = Found::Work;
        }
        MutexGuard::bump(&mut self.queues);
        found
    }

    /// Works until it is time to rest, and returns whether there was any work.
    fn poll(&mut self) -> bool {
        let contention = &self.shared.contention;
        let mut last_work = Instant::now();
        let mut next_sweep = last_work + SWEEP;
        let mut worked = false;
        let mut courteous = false;
        contention.review(last_work);
        while !self.shared.stopping.load(Relaxed) {
            let watching = !contention.is_crowded();
            let mut busy = false;
            for _ in 0..ROUNDS {
                match self.round(watching) {
                    // Return at once if cores are short, or if there has been no work since the
                    // wake-up: spinning pays only just after some work.
                    Found::Nothing if !watching || !(worked || busy) => return worked || busy,
                    Found::Nothing => continue,
                    Found::Trickle if watching => gather(),
                    _ => {}
                }
                busy = true;
            }
            let now = Instant::now();
            if busy {
                last_work = now;
                worked = true;
                courteous = false;
            } else if now > last_work + self.spin {
                break;
            } else if now > last_work + COURTESY
                && !std::mem::replace(&mut courteous, true)
                && scheduler::yield_core()
            {
                contention.report(Instant::now());
            }
            if now > next_sweep {
                self.queues.stop_polling(Idle::Unused);
                contention.review(now);
                next_sweep = now + SWEEP;
            }
        }
        worked
    }

    /// Sleeps for a set time without asking for the doorbell. When cores are short, a doorbell
    /// would hand the guest's core to this thread for every single request.
    fn nap(&mut self, helped: bool) -> std::io::Result<()> {
        self.queues.stop_polling(Idle::Requests);
        self.nap = if helped { LONGEST_NAP.min(self.nap * 2) } else { SHORTEST_NAP };
        // A vCPU that makes exits drives the adapter too, so incoming traffic need not wake this
        // worker. A guest on the direct path may make no exits, so the worker must listen to the
        // adapter. That is cheap there, since peers wake the adapter only when they must.
        let is_deaf = self.first && helped && self.shared.direct.get().is_none();
        if self.first {
            self.shared.deaf.store(is_deaf, Relaxed);
        }
        self.wait(Some(self.nap), !is_deaf)
    }

    /// Stops watching every ring, asks for the doorbell, and sleeps unless work has arrived in the
    /// meantime.
    fn sleep(&mut self) -> std::io::Result<()> {
        self.queues.stop_polling(Idle::All);
        self.nap = SHORTEST_NAP;
        if self.first {
            self.shared.deaf.store(false, Relaxed);
        }
        if self.queues.announce_sleep() {
            let start = Instant::now();
            self.wait(self.queues.is_stalled().then_some(STALLED_SLEEP), true)?;
            let cut_short = start.elapsed() < LONGEST_SPIN;
            let spin = if cut_short { self.spin * 2 } else { self.spin / 2 };
            self.spin = spin.clamp(SHORTEST_SPIN, LONGEST_SPIN);
        }
        self.queues.announce_waking();
        Ok(())
    }

    fn wait(&mut self, limit: Option<Duration>, for_adapter: bool) -> std::io::Result<()> {
        let hca = (self.first && for_adapter).then_some(&*self.shared.hca);
        let limit = limit.into_iter().chain(hca.and_then(|hca| hca.prepare_sleep())).min();
        self.shard.polling.store(false, Relaxed);
        self.shard.sleeps.fetch_add(1, Relaxed);
        let slept = MutexGuard::unlocked(&mut self.queues, || self.sleeper.sleep(limit));
        if let Some(hca) = hca {
            hca.end_sleep();
        }
        slept
    }
}

fn gather() {
    let start = Instant::now();
    while start.elapsed() < GATHER {
        std::hint::spin_loop();
    }
}
