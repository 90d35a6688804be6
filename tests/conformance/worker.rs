//! Delaying the worker, and waiting for it to fall asleep.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, thread};

use verbring_fixture::hca::{Observer, Queue};
use verbring_host::hca::{Batch, Refused};

use crate::mode::Worker;

/// Names another seed for the delays.
const SEED: &str = "VERBRING_SEED";
const LONGEST_DELAY_MICROS: u64 = 200;
/// A sleep that lasts this long is no mere nap.
const SOUND_SLEEP: Duration = Duration::from_micros(200);
/// Retry timers or other threads may keep the worker up for good.
const LONGEST_WAIT: Duration = Duration::from_millis(20);

pub struct Influence {
    seed: Option<u64>,
    draws: AtomicU64,
    /// Counts falling asleep and waking, so it is odd during a sleep.
    changes: AtomicU64,
}

impl Influence {
    pub fn on(worker: Worker) -> Arc<Self> {
        let seed = env::var(SEED).map_or(1, |seed| seed.parse().expect("a number as the seed"));
        let seed = (worker == Worker::Delayed).then_some(seed);
        Arc::new(Self { seed, draws: AtomicU64::new(0), changes: AtomicU64::new(0) })
    }

    pub fn wait_for_sleep(&self) {
        let start = Instant::now();
        while start.elapsed() < LONGEST_WAIT {
            let before = self.changes.load(Relaxed);
            thread::sleep(SOUND_SLEEP);
            if before % 2 == 1 && self.changes.load(Relaxed) == before {
                return;
            }
        }
    }

    fn delay_one_in(&self, calls: u64) {
        let Some(seed) = self.seed else { return };
        let mut hasher = DefaultHasher::new();
        (seed, self.draws.fetch_add(1, Relaxed)).hash(&mut hasher);
        let random = hasher.finish();
        if random.is_multiple_of(calls) {
            thread::sleep(Duration::from_micros((random >> 32) % LONGEST_DELAY_MICROS));
        }
    }
}

impl Observer for Influence {
    fn posting(&self, _: Queue, _: &Batch) -> Result<(), Refused> {
        self.delay_one_in(4);
        Ok(())
    }

    fn posted(&self) {
        self.delay_one_in(8);
    }

    fn progressing(&self) {
        self.delay_one_in(64);
    }

    fn sleeping(&self, _: bool) {
        self.changes.fetch_add(1, Relaxed);
        self.delay_one_in(4);
    }
}
