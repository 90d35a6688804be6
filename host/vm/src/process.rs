//! What the threads of a running program share, and how they end together.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use parking_lot::Mutex;

use crate::clock::Clocks;
use crate::cpu::{Processors, Vcpu};
use crate::error::Step;
use crate::ports::Ports;
use crate::signal::host::{self, Saved};
use crate::signal::{Actions, KICK};
use crate::stand_ins::StandIns;
use crate::syscall::Segments;
use crate::thread::Thread;
use crate::{Error, Exit, Guest, Program, Vm, loader};

pub struct Process {
    pub guest: Guest,
    pub processors: Processors,
    pub ports: Ports,
    pub stand_ins: StandIns,
    /// What `/proc/self/exe` names.
    pub executable: File,
    pub clocks: Clocks,
    pub actions: Actions,
    /// The POSIX timers that the program has created.
    pub timers: Mutex<Vec<i32>>,
    pub segments: Mutex<Segments>,
    ending: AtomicBool,
    threads: Mutex<Threads>,
}

#[derive(Default)]
struct Threads {
    running: Vec<i32>,
    handles: Vec<JoinHandle<()>>,
    outcome: Option<Result<Exit, Error>>,
}

pub fn run(vm: Vm, program: Program) -> Result<Exit, Error> {
    let start = loader::load(&vm.guest.memory, &program)?;
    let executable = { program }.executable.file;
    let mut vcpu = vm.processors.take().step("create a vCPU")?;
    (vcpu.regs.rip, vcpu.regs.rsp) = (start.rip, start.rsp);

    let saved = Saved::take();
    let process = Process::new(vm, executable, &vcpu, &saved);
    let code = Thread::new(process.clone(), vcpu, saved.mask).run();
    // A thread records its children before it ends, so an empty list means that all have ended.
    while let Some(handle) = process.next_handle() {
        let _ = handle.join();
    }
    host::stop_timers(&process.timers.lock());
    process.threads.lock().outcome.take().unwrap_or(Ok(Exit::Code(code)))
}

impl Process {
    pub fn new(vm: Vm, executable: File, vcpu: &Vcpu, saved: &Saved) -> Arc<Self> {
        let Vm { guest, processors, ports, stand_ins } = vm;
        Arc::new(Self {
            clocks: Clocks::install(&guest.memory, vcpu.tsc_khz),
            actions: Actions::inherit(saved),
            guest,
            processors,
            ports,
            stand_ins,
            executable,
            timers: Mutex::default(),
            segments: Mutex::default(),
            ending: AtomicBool::new(false),
            threads: Mutex::default(),
        })
    }

    pub fn is_ending(&self) -> bool {
        self.ending.load(Ordering::Acquire)
    }

    /// Stops every thread. The first outcome is the program's.
    pub fn end(&self, outcome: Result<Exit, Error>) {
        let mut threads = self.threads.lock();
        if !self.ending.swap(true, Ordering::Release) {
            threads.outcome = Some(outcome);
            threads.running.iter().for_each(|thread| host::send(*thread, KICK));
        }
    }

    pub fn enrol(&self, thread: i32) {
        self.threads.lock().running.push(thread);
    }

    pub fn withdraw(&self, thread: i32) {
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
