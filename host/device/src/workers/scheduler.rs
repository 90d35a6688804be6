//! System calls for the worker pool: starting and pinning threads, yielding, CPU clocks and
//! `membarrier`.

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::time::ClockId;
use rustix::thread::{CpuSet, MembarrierCommand, sched_getaffinity, sched_setaffinity};

/// Returns whether [`membarrier`] may be used.
pub(super) fn register_membarrier() -> bool {
    rustix::thread::membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
}

/// Makes every running thread of this process, vCPUs included, execute a full fence. This stands in
/// for the fence that the guest would otherwise need in every post, between publishing a request
/// and loading the watch word.
pub(super) fn membarrier() {
    rustix::thread::membarrier(MembarrierCommand::PrivateExpedited)
        .expect("membarrier works once it is registered");
}

/// Whether the caller's threads and workers pinned to `cpus` have one core between them.
pub(super) fn has_one_core(cpus: &[usize]) -> io::Result<bool> {
    let allowed = sched_getaffinity(None)?;
    Ok(allowed.count() == 1 && cpus.iter().all(|&cpu| cpu < CpuSet::MAX_CPU && allowed.is_set(cpu)))
}

/// Offers the core to other threads, and returns whether one took it.
pub(super) fn yield_core() -> bool {
    let before = preemptions();
    thread::yield_now();
    preemptions() != before
}

/// The processor time of all of this process's threads.
pub(super) fn process_time() -> Duration {
    CpuClock(ClockId::CLOCK_PROCESS_CPUTIME_ID).read()
}

fn preemptions() -> libc::c_long {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.involuntary_context_switches())
}

/// The processor time of one thread.
pub(super) struct CpuClock(ClockId);

impl CpuClock {
    /// Zero once the thread has ended.
    pub fn read(&self) -> Duration {
        self.0.now().map_or(Duration::ZERO, Duration::from)
    }

    /// Whether the thread is on a core right now.
    pub fn is_running(&self) -> bool {
        self.read() != self.read()
    }
}

/// Starts a thread that takes no signals, on `cpu` if one is given.
pub(super) fn spawn(
    name: String,
    cpu: Option<usize>,
    job: impl FnOnce() + Send + 'static,
) -> io::Result<(JoinHandle<()>, CpuClock)> {
    let (report, pinned) = mpsc::channel();
    let start = move || {
        let outcome = cpu.map_or(Ok(()), pin);
        if outcome.is_ok() & report.send(outcome).is_ok() {
            job();
        }
    };
    let thread = with_signals_blocked(|| thread::Builder::new().name(name).spawn(start))?;
    pinned.recv().map_err(io::Error::other)??;
    let mut clock = 0;
    // SAFETY: the thread has not been joined, so its handle is valid.
    unsafe { libc::pthread_getcpuclockid(thread.as_pthread_t(), &raw mut clock) };
    Ok((thread, CpuClock(ClockId::from_raw(clock))))
}

fn pin(cpu: usize) -> io::Result<()> {
    let mut only = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        only.set(cpu);
    }
    sched_setaffinity(None, &only).map_err(|_| {
        let text = format!("cannot pin a worker to processor {cpu}, which is absent or forbidden");
        io::Error::new(io::ErrorKind::InvalidInput, text)
    })
}

/// Runs `create` with all signals blocked. A new thread inherits its creator's signal mask, so one
/// that is started in `create` cannot take a signal even in its first instant.
pub fn with_signals_blocked<T>(create: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let old = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let created = create();
    old.thread_set_mask()?;
    created
}
