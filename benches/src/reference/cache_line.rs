//! The time for a cache line to go to another core and come back.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::cores::{Cores, Spinner};
use crate::protocol::Outcome;

/// How many different lines are measured. The time depends on which slice of the cache holds the
/// line. A ring uses many lines, so the fair comparison is with the mean over many.
const LINES: usize = 64;
const STOP: u64 = u64::MAX;

#[derive(Default)]
#[repr(align(128))]
struct Line(AtomicU64);

/// Makes laps, each with one round trip on every line. The latency in the result is the median of
/// the laps' mean round trips.
pub fn measure(cores: &Cores, duration: Duration) -> Result<Outcome> {
    let lines: [Line; LINES] = std::array::from_fn(|_| Line::default());
    let client = || {
        let mut laps = Vec::new();
        let start = Instant::now();
        while laps.is_empty() || start.elapsed() < duration {
            let ping = 2 * laps.len() as u64 + 1;
            let lap = Instant::now();
            for Line(word) in &lines {
                word.store(ping, Relaxed);
                Spinner::until(|| (word.load(Relaxed) != ping).then_some(()));
            }
            laps.push(lap.elapsed().as_nanos() as u64 / LINES as u64);
        }
        lines[0].0.store(STOP, Relaxed);
        let outcome = Outcome::new((laps.len() * LINES) as u64, start.elapsed());
        laps.sort_unstable();
        Outcome { latency: [laps[laps.len() / 2], 0], ..outcome }
    };
    cores.run_apart(client, || {
        for Line(word) in lines.iter().cycle() {
            match Spinner::until(|| Some(word.load(Relaxed)).filter(|value| value % 2 == 1)) {
                STOP => break,
                ping => word.store(ping + 1, Relaxed),
            }
        }
    })
}
