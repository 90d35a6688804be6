//! Finds the available processors, and pins threads to them.

use std::{fs, io, thread};

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The processors that this thread may use.
pub fn allowed() -> io::Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).collect())
}

/// Pins this thread to `cpus`. It does not allocate, so it may be called between `fork` and `exec`.
pub fn confine(cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|cpu| set.set(*cpu));
    Ok(sched_setaffinity(None, &set)?)
}

/// The allowed processors. The first hardware thread of every core comes before any core's second,
/// so that work is spread over separate cores where possible.
pub struct Cores(Vec<usize>);

impl Cores {
    pub fn find() -> io::Result<Self> {
        let mut cpus = allowed()?;
        let mut seen = Vec::new();
        cpus.sort_by_cached_key(|cpu| {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            let siblings = fs::read_to_string(path).unwrap_or_else(|_| cpu.to_string());
            let earlier = seen.iter().filter(|other| **other == siblings).count();
            seen.push(siblings);
            earlier
        });
        Ok(Self(cpus))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// `count` processors, starting at index `first` of the list and wrapping around at its end.
    pub fn take(&self, first: usize, count: usize) -> Vec<usize> {
        self.0.iter().copied().cycle().skip(first).take(count).collect()
    }

    /// Runs both closures at once: `client` on the processor that a subject's vCPU uses, and
    /// `server` on the one that its worker uses.
    pub fn run_apart<T: Send>(
        &self,
        client: impl FnOnce() -> T + Send,
        server: impl FnOnce() + Send,
    ) -> Result<T> {
        // Each side runs even if it cannot be pinned, since the other waits for it.
        thread::scope(|scope| {
            let server = scope.spawn(|| (confine(&self.take(1, 1)), server()));
            let client = scope.spawn(|| (confine(&self.take(0, 1)), client()));
            let (pinned, result) = client.join().expect("a measuring thread panicked");
            pinned.and(server.join().expect("a measuring thread panicked").0)?;
            Ok(result)
        })
    }
}

/// Counts empty polls, and yields the core after many in a row, because the thread that would
/// supply work may be waiting for the same core.
#[derive(Default)]
pub struct Spinner(u32);

impl Spinner {
    const PATIENCE: u32 = 1 << 14;

    #[inline(always)]
    pub fn note(&mut self, found: bool) {
        self.0 = if found { 0 } else { self.0 + 1 };
        if self.0 == Self::PATIENCE {
            self.0 = 0;
            thread::yield_now();
        }
    }

    #[inline(always)]
    pub fn until<T>(mut found: impl FnMut() -> Option<T>) -> T {
        let mut spinner = Self::default();
        loop {
            match found() {
                Some(value) => return value,
                None => spinner.note(false),
            }
        }
    }
}
