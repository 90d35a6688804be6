//! The hooks that a debugger or a profiler needs. The crate `verbring-debug` builds on them.
//!
//! A guest without a [`Debugger`] pays nothing for them, and only records its threads if it crashes.

mod inspector;
mod stops;

use std::sync::Arc;

use kvm_bindings::kvm_regs;

pub use self::inspector::Inspector;
pub(crate) use self::inspector::Records;
pub use crate::memory::{FileView, Region};

/// Decides what a guest's threads do whenever something happens to them.
pub trait Debugger: Send + Sync {
    /// Called on the thread itself, which stays out of the guest until this returns. It continues
    /// with the registers that `thread` has then.
    fn on_event(&self, thread: &mut ThreadState, event: Event) -> Resume;
}

/// Why a thread calls its [`Debugger`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A program is loaded, at the start or after an `exec`. This is its only thread.
    ProgramStart,
    /// A further thread is about to run its first instruction.
    ThreadStart,
    /// The thread has been [interrupted](Inspector::interrupt). The runner does that too at times.
    Interrupt,
    /// It has run the one instruction that [`Resume::step`] allowed.
    Step,
    /// It is about to take this signal.
    Signal(i32),
    /// The processor has refused an instruction, for which Linux would send this signal.
    Fault(i32),
    /// The thread has exited, and the others go on.
    ThreadEnd,
    /// The program ends or calls `exec`. Every thread reports this, so none may be held any longer.
    ProgramEnd,
}

/// How a thread continues after an [`Event`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resume {
    /// Whether to report [`Event::Step`] after one instruction.
    pub step: bool,
    /// The signal to take. Unless it is the event's own, that one is dropped and this one is sent
    /// to the thread, which will report it as an [`Event::Signal`].
    pub signal: Option<i32>,
}

impl Resume {
    /// Continues as if there were no debugger.
    pub fn undisturbed(event: Event) -> Self {
        match event {
            Event::Signal(signal) | Event::Fault(signal) => {
                Self { step: false, signal: Some(signal) }
            }
            _ => Self::default(),
        }
    }
}

/// The registers of a thread that is outside the guest.
#[derive(Clone, Debug, PartialEq)]
pub struct ThreadState {
    /// The thread id, which is the same for the guest and the host.
    pub id: i32,
    /// The general registers, rip and the flags.
    pub regs: kvm_regs,
    /// The thread pointer.
    pub fs_base: u64,
    /// The base of gs.
    pub gs_base: u64,
    /// The x87, SSE, AVX and AVX-512 registers, as this processor's `xsave` stores them.
    pub xsave: Vec<u8>,
}

/// What is left of a program that died by a signal for which Linux dumps core.
#[derive(Clone, Debug)]
pub struct Crash {
    /// That signal.
    pub signal: i32,
    /// Every thread as it stopped. The one that took the signal comes first.
    pub threads: Vec<ThreadState>,
}

/// A system call that has been served.
#[derive(Clone, Copy, Debug)]
pub struct SystemCall {
    /// The calling thread's id.
    pub thread: i32,
    /// The call's number.
    pub number: i64,
    /// The six argument registers.
    pub args: [u64; 6],
    /// What came of it.
    pub result: CallResult,
}

/// What came of a [`SystemCall`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallResult {
    /// It succeeded with this value.
    Value(u64),
    /// It failed with this error number.
    Error(i32),
    /// A signal came first, and the program will make the call again.
    Restart,
    /// The runner does not have this call, and has answered `ENOSYS`.
    Unsupported,
}

/// The debugging aids that a VM was given.
#[derive(Default)]
pub(crate) struct Hooks {
    pub debugger: Option<Arc<dyn Debugger>>,
    pub tracer: Option<Tracer>,
}

pub(crate) type Tracer = Box<dyn Fn(&SystemCall) + Send + Sync>;
