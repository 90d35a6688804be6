//! How soon a sleeping worker wakes, in io_uring and in its substitute, epoll. Two threads wake each
//! other through eventfds, as the doorbell does.

#[path = "../src/workers/sleep.rs"]
#[allow(dead_code, unused_imports, reason = "the file is included whole")]
mod sleep;

use std::os::fd::AsRawFd;
use std::time::Instant;
use std::{io, thread};

use rustix::thread::{CpuSet, sched_setaffinity};
use sleep::Sleeper;
use vmm_sys_util::eventfd::EventFd;

const ROUNDS: usize = 21;
const TRIPS: u32 = 5000;

/// One of the two threads, which wakes the other and then sleeps.
fn play(cpu: usize, in_uring: bool, own: &EventFd, other: &EventFd, first: bool) -> io::Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(cpu);
    sched_setaffinity(None, &cpus)?;
    let sources = vec![own.as_raw_fd()];
    let mut sleeper =
        if in_uring { Sleeper::with_uring(sources)? } else { Sleeper::with_poll(&sources)? };
    for _ in 0..TRIPS {
        if first {
            other.write(1)?;
        }
        sleeper.sleep(None)?;
        if !first {
            other.write(1)?;
        }
    }
    Ok(())
}

/// The mean microseconds from a write until the sleeper runs, between CPU 0 and `cpu`.
fn wake_time(cpu: usize, in_uring: bool) -> f64 {
    let [a, b] = &[(); 2].map(|()| EventFd::new(0).expect("an eventfd"));
    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| play(cpu, in_uring, b, a, false).expect("io_uring, and CPUs 0 and 1"));
        play(0, in_uring, a, b, true).expect("io_uring, and CPUs 0 and 1");
    });
    start.elapsed().as_secs_f64() * 1e6 / f64::from(2 * TRIPS)
}

fn main() {
    for (name, cpu) in [("same core", 0), ("other core", 1)] {
        let mut rounds = [(); ROUNDS].map(|()| (wake_time(cpu, true), wake_time(cpu, false)));
        rounds.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
        let (uring, epoll) = rounds[ROUNDS / 2];
        println!("{name}: io_uring {uring:.2} µs, epoll {epoll:.2} µs, ratio {:.2}", uring / epoll);
    }
}
