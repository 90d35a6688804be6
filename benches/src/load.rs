//! Measures how much processor time other programs used during a run.

use std::fs;
use std::time::Instant;

use serde::Serialize;

use crate::cores;

/// The unit of the times in `/proc`, on x86-64.
const TICKS_PER_SECOND: f64 = 100.0;
/// The rounding error to allow for in the counters, in ticks for each processor.
const ROUNDING: f64 = 3.0;
/// If other work takes more than this share of the processors, the machine counts as busy. The
/// limit is low because a polling thread that loses its core stalls its partner too.
const BUSY_SHARE: f64 = 0.1;

#[derive(Clone, Copy, Serialize)]
pub struct Load {
    /// The share of the processors' time that was neither idle nor the benchmark's. That includes
    /// what a hypervisor has taken.
    pub others: f64,
    pub is_busy: bool,
}

/// The machine's counters at one moment.
pub struct Reading {
    time: Instant,
    cpus: usize,
    idle_ticks: u64,
    /// The processor time of this process, and of the children that it has waited for.
    own_ticks: u64,
}

impl Reading {
    /// Returns `None` if `/proc` does not have the counters.
    pub fn take() -> Option<Self> {
        let cpus = cores::allowed().ok()?;
        let idle_ticks = idle_ticks(&fs::read_to_string("/proc/stat").ok()?, &cpus)?;
        let own_ticks = own_ticks(&fs::read_to_string("/proc/self/stat").ok()?)?;
        Some(Self { time: Instant::now(), cpus: cpus.len(), idle_ticks, own_ticks })
    }

    /// The load between an `earlier` reading and this one. Every child must have ended by now.
    pub fn load_since(&self, earlier: &Self) -> Load {
        let cpus = self.cpus as f64;
        let all = (self.time - earlier.time).as_secs_f64() * TICKS_PER_SECOND * cpus;
        let explained = |reading: &Self| (reading.idle_ticks + reading.own_ticks) as f64;
        let unexplained = all - (explained(self) - explained(earlier)) - ROUNDING * cpus;
        let others = (unexplained / all).max(0.0);
        Load { others, is_busy: others > BUSY_SHARE }
    }
}

fn sum_of<'a>(numbers: impl Iterator<Item = &'a str>) -> Option<u64> {
    numbers.map(|number| number.parse::<u64>().ok()).sum()
}

/// Adds up the columns `idle` and `iowait` of `/proc/stat` for these processors.
fn idle_ticks(table: &str, cpus: &[usize]) -> Option<u64> {
    let mut ticks = 0;
    for cpu in cpus {
        let name = format!("cpu{cpu} ");
        let line = table.lines().find_map(|line| line.strip_prefix(&name))?;
        ticks += sum_of(line.split_whitespace().skip(3).take(2))?;
    }
    Some(ticks)
}

/// Adds up `utime`, `stime`, `cutime` and `cstime` of `/proc/self/stat`.
fn own_ticks(line: &str) -> Option<u64> {
    let (_, after_name) = line.rsplit_once(')')?;
    sum_of(after_name.split_whitespace().skip(11).take(4))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_counters_are_found_in_their_columns() {
        let table = "cpu  9 9 9 9 9 9\ncpu10 9 9 9 9 9 9\ncpu1 1 2 3 400 50 6\ncpu2 1 2 3 7 0 6\n";
        assert_eq!(idle_ticks(table, &[1, 2]), Some(457));
        assert_eq!(idle_ticks(table, &[3]), None);
        assert_eq!(own_ticks("7 (a) b) R 1 7 7 0 -1 4 9 9 9 9 1000 200 30 4 20 0"), Some(1234));
    }

    #[test]
    fn only_time_that_others_have_used_makes_a_machine_busy() {
        let start = Reading { time: Instant::now(), cpus: 2, idle_ticks: 0, own_ticks: 0 };
        let is_busy = |milliseconds, idle_ticks, own_ticks| {
            let time = start.time + Duration::from_millis(milliseconds);
            Reading { time, cpus: 2, idle_ticks, own_ticks }.load_since(&start).is_busy
        };
        assert!(!is_busy(10_000, 0, 1950) && !is_busy(10_000, 1000, 900));
        assert!(is_busy(10_000, 500, 1200));
        // A run as short as this can end before any counter has advanced.
        assert!(!is_busy(9, 0, 0));
    }
}
