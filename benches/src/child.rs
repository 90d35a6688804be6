//! Child processes that are pinned to given processors, and are killed if the benchmark ends first.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::cores;

/// A child that takes longer than this for any step is assumed to have hung.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// How long a child that is no longer needed gets to exit by itself, before it is killed.
const GRACE: Duration = Duration::from_secs(2);

pub struct Child(std::process::Child);

impl Child {
    /// Starts `command` on `cpus`, passing it the descriptor `extra` under the same number.
    pub fn spawn(
        command: &mut Command,
        cpus: Vec<usize>,
        extra: Option<BorrowedFd>,
    ) -> Result<Self> {
        let extra = extra.map(|fd| fd.as_raw_fd());
        let prepare = move || {
            if let Some(fd) = extra {
                // SAFETY: `extra` is borrowed until `spawn` returns, so the descriptor is open when
                // the child is forked and runs this closure.
                fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::empty())?;
            }
            set_parent_process_death_signal(Some(Signal::KILL))?;
            cores::confine(&cpus)
        };
        // SAFETY: the closure runs between `fork` and `exec`, where it must not allocate or take a
        // lock. It makes only system calls.
        let child = unsafe { command.pre_exec(prepare) }.spawn();
        child.map(Self).with_context(|| format!("cannot start {}", command.get_program().display()))
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.0.try_wait(), Ok(None))
    }

    /// How the child ended, if it does within `limit`.
    pub fn wait(&mut self, limit: Duration) -> Option<ExitStatus> {
        let start = Instant::now();
        while self.is_running() && start.elapsed() < limit {
            // Sleep for a fiftieth of the time so far. That times a short run closely, and does not
            // disturb a long one with frequent wake-ups.
            std::thread::sleep(Duration::from_micros(200).max(start.elapsed() / 50));
        }
        self.0.try_wait().ok().flatten()
    }

    /// The processor time of all its threads, in seconds.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let mut clock = 0;
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: each call writes only the variable that it is given.
        let read = unsafe {
            libc::clock_getcpuclockid(self.0.id() as libc::pid_t, &mut clock) == 0
                && libc::clock_gettime(clock, &mut time) == 0
        };
        ensure!(read, "cannot read a child's CPU clock: {}", io::Error::last_os_error());
        Ok(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
    }

    /// Its resident memory in bytes, with pages that it maps twice counted once.
    pub fn memory(&self) -> Result<u64> {
        let path = format!("/proc/{}/smaps_rollup", self.0.id());
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
        let line = text.lines().find_map(|line| line.strip_prefix("Pss:")?.strip_suffix("kB"));
        Ok(line.with_context(|| format!("{path} has no Pss"))?.trim().parse::<u64>()? * 1024)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.wait(GRACE).is_none() {
            // These calls fail only if the child has exited meanwhile.
            let _ = self.0.kill();
            let _ = self.0.wait();
        }
    }
}
