//! What the threads of a running program share, how they end together, and what an `exec` keeps.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rustix::process::{getpriority_process, setpriority_process};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::clock::Clocks;
use crate::cpu::{Processors, Vcpu};
use crate::debug::{Crash, Event, Hooks};
use crate::error::Step;
use crate::limits::Limits;
use crate::ports::Ports;
use crate::signal::Actions;
use crate::signal::host::{self, Info, Saved};
use crate::stand_ins::StandIns;
use crate::syscall::Segments;
use crate::thread::{Thread, current_id};
use crate::{Error, Exit, Guest, Program, Vm, loader};

pub struct Process {
    pub guest: Guest,
    pub processors: Processors,
    pub ports: Ports,
    pub stand_ins: StandIns,
    pub limits: Limits,
    pub hooks: Hooks,
    pub program: Mutex<Program>,
    pub clocks: Clocks,
    pub actions: Actions,
    /// The POSIX timers that the program has created.
    pub timers: Mutex<Vec<i32>>,
    pub segments: Mutex<Segments>,
    ending: AtomicBool,
    threads: Mutex<Threads>,
}

/// Why all threads stop.
pub enum Outcome {
    Exit(Exit),
    Exec(Box<Program>, Caller),
    Failure(Error),
}

/// What a new program keeps of the thread that has called `exec`.
pub struct Caller {
    mask: u64,
    pending: Vec<Info>,
    affinity: CpuSet,
    nice: i32,
}

impl Caller {
    /// Describes the calling thread, and takes its pending signals.
    pub fn take(thread: &Thread) -> rustix::io::Result<Self> {
        let affinity = sched_getaffinity(None)?;
        let nice = getpriority_process(None)?;
        Ok(Self { mask: thread.signals.mask, pending: host::take_pending(), affinity, nice })
    }
}

#[derive(Default)]
struct Threads {
    running: Vec<i32>,
    handles: Vec<JoinHandle<()>>,
    outcome: Option<Outcome>,
    /// The thread that brought the outcome about.
    ender: i32,
}

pub fn run(vm: Vm, program: Program) -> Result<Exit, Error> {
    let vcpu = vm.processors.take().step("create a vCPU")?;
    let saved = Saved::take();
    let process = Process::new(vm, program, &vcpu, &saved);
    process.processors.give_back(vcpu);
    let end = process.run_programs(saved.mask);
    process.delete_timers();
    host::stop_interval_timers();
    end
}

impl Process {
    pub fn new(vm: Vm, program: Program, vcpu: &Vcpu, saved: &Saved) -> Arc<Self> {
        let Vm { guest, processors, ports, stand_ins, limits, hooks } = vm;
        Arc::new(Self {
            clocks: Clocks::install(&guest.memory, vcpu.tsc_khz),
            actions: Actions::inherit(saved),
            guest,
            processors,
            ports,
            stand_ins,
            limits,
            hooks,
            program: Mutex::new(program),
            timers: Mutex::default(),
            segments: Mutex::default(),
            ending: AtomicBool::new(false),
            threads: Mutex::default(),
        })
    }

    /// Runs the program, and each one that takes its place. The calling thread is the first thread
    /// of them all, so that its id stays the process's.
    fn run_programs(self: &Arc<Self>, mut mask: u64) -> Result<Exit, Error> {
        loop {
            let start = loader::load(&self.guest.memory, &self.program.lock())?;
            self.guest.records.lock().auxiliary_vector = start.auxiliary_vector;
            let mut vcpu = self.processors.take().step("create a vCPU")?;
            vcpu.reset(start.rip, start.rsp).step("reset a vCPU")?;
            let code = Thread::new(self.clone(), vcpu, mask).run(Event::ProgramStart);
            // Each thread adds the handles of those that it starts before it ends itself. So once the
            // list is empty, every thread has ended.
            while let Some(handle) = self.next_handle() {
                let _ = handle.join();
            }
            let outcome = self.threads.lock().outcome.take();
            match outcome.unwrap_or(Outcome::Exit(Exit::Code(code))) {
                Outcome::Exit(exit) => return Ok(exit),
                Outcome::Failure(error) => return Err(error),
                Outcome::Exec(program, caller) => {
                    mask = caller.mask;
                    self.clear_for(*program)?;
                    self.become_caller(caller);
                }
            }
        }
    }

    /// Drops all that does not survive an `exec`.
    fn clear_for(&self, program: Program) -> Result<(), Error> {
        self.ports.restart().step("restart a device")?;
        self.guest.memory.unmap_program().step("unmap the old program")?;
        self.guest.descriptors.close_for_exec();
        self.delete_timers();
        *self.program.lock() = program;
        self.ending.store(false, Ordering::Release);
        Ok(())
    }

    /// Gives the first thread the signals and the scheduling that the new program starts with.
    fn become_caller(&self, caller: Caller) {
        // Setting the default action can discard a pending signal. So the pending ones are taken out
        // first, and queued again afterwards.
        let mut since = host::take_pending();
        since.retain(|info| ![libc::SI_TKILL, libc::SI_TIMER].contains(&info.code));
        self.actions.drop_handlers();
        for info in caller.pending.into_iter().chain(since) {
            host::queue(info);
        }
        // These fail only if the caller had a lower nice value, which takes privileges to restore.
        let _ = sched_setaffinity(None, &caller.affinity);
        let _ = setpriority_process(None, caller.nice);
    }

    fn delete_timers(&self) {
        for timer in self.timers.lock().drain(..) {
            host::delete_timer(timer);
        }
    }

    pub fn is_ending(&self) -> bool {
        self.ending.load(Ordering::Acquire)
    }

    /// Stops every thread. If several threads call this, the first one's outcome counts.
    pub fn end(&self, outcome: Outcome) {
        let mut threads = self.threads.lock();
        if !self.ending.swap(true, Ordering::Release) {
            if let Outcome::Exit(exit) = &outcome
                && let Some(signal) = exit.core_signal()
            {
                self.guest.records.lock().crash = Some(Crash { signal, threads: Vec::new() });
            }
            threads.outcome = Some(outcome);
            threads.ender = current_id();
            for thread in &threads.running {
                host::kick(*thread);
            }
        }
    }

    /// Waits for a call of [`Self::end`] that is under way, and tells whether `thread` made it.
    pub fn was_ended_by(&self, thread: i32) -> bool {
        self.threads.lock().ender == thread
    }

    pub fn add_running(&self, thread: i32) {
        self.threads.lock().running.push(thread);
    }

    pub fn remove_running(&self, thread: i32) {
        self.threads.lock().running.retain(|other| *other != thread);
    }

    pub fn add_handle(&self, handle: JoinHandle<()>) {
        let handles = &mut self.threads.lock().handles;
        handles.retain(|handle| !handle.is_finished());
        handles.push(handle);
    }

    fn next_handle(&self) -> Option<JoinHandle<()>> {
        self.threads.lock().handles.pop()
    }
}
