//! A guest thread: one host thread that runs one vCPU.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::Error;
use crate::cpu::{Stop, Vcpu};
use crate::debug::Event;
use crate::descriptors::Descriptors;
use crate::memory::Memory;
use crate::process::{Outcome, Process};
use crate::signal::host::{self, Catching};
use crate::signal::{ThreadSignals, host_mask};
use crate::syscall;

pub struct Thread {
    pub process: Arc<Process>,
    /// Zero until the thread runs.
    pub id: i32,
    pub vcpu: Vcpu,
    pub signals: ThreadSignals,
    /// The word to clear and wake when the thread ends, or null.
    pub clear_on_exit: u64,
    /// The head of the thread's list of robust mutexes, or null.
    pub robust_list: u64,
    /// Set by `exit`.
    pub exit_code: Option<i32>,
    /// Whether a debugger wants the thread back after one instruction.
    pub is_stepping: bool,
}

impl Thread {
    pub fn new(process: Arc<Process>, vcpu: Vcpu, mask: u64) -> Self {
        let signals = ThreadSignals { mask, ..ThreadSignals::default() };
        Self {
            process,
            id: 0,
            vcpu,
            signals,
            clear_on_exit: 0,
            robust_list: 0,
            exit_code: None,
            is_stepping: false,
        }
    }

    pub fn memory(&self) -> &Memory {
        &self.process.guest.memory
    }

    pub fn descriptors(&self) -> &Descriptors {
        &self.process.guest.descriptors
    }

    /// Runs to the thread's end and returns its code. All signals are blocked before and after.
    /// `start` is the first event that a debugger hears of it.
    pub fn run(mut self, start: Event) -> i32 {
        self.id = current_id();
        let catching = Catching::start(&mut self.vcpu);
        self.process.add_running(self.id);
        host::swap_mask(host_mask(self.signals.mask));
        // A device that panics must not leave the other threads running.
        let served = catch_unwind(AssertUnwindSafe(|| self.serve(start)));
        if let Err(error) = served.unwrap_or_else(|_| Err(io::Error::other("its thread panicked")))
        {
            self.process.end(Outcome::Failure(Error::Host("run a vCPU", error)));
        }
        drop(catching);
        self.report_end();
        self.process.remove_running(self.id);
        let memory = &self.process.guest.memory;
        syscall::abandon_robust_mutexes(memory, self.robust_list, self.id);
        // This comes before the exit is announced, so that a thread which has joined this one can
        // start another on the same vCPU.
        self.process.processors.give_back(self.vcpu);
        if !self.process.is_ending() {
            syscall::announce_exit(memory, self.clear_on_exit);
        }
        self.exit_code.unwrap_or(0)
    }

    fn serve(&mut self, start: Event) -> io::Result<()> {
        self.report(start);
        while self.exit_code.is_none() && !self.process.is_ending() {
            let ports = &self.process.ports;
            let stop = if self.is_stepping { self.vcpu.step(ports) } else { self.vcpu.run(ports) };
            match stop? {
                Stop::Syscall => {
                    let is_complete = syscall::serve(self);
                    if self.is_stepping && is_complete && self.exit_code.is_none() {
                        self.report(Event::Step);
                    }
                }
                Stop::Stepped => {
                    self.report(Event::Step);
                }
                Stop::Exception(exception) => self.deliver_fault(exception),
                Stop::Interrupted => {}
            }
            self.deliver_signals();
        }
        Ok(())
    }
}

/// The thread id, which is the same for the guest and the host.
pub fn current_id() -> i32 {
    rustix::thread::gettid().as_raw_pid()
}
