//! Stopping and resuming the guest's threads. When one stops for gdb, all do.
//!
//! A thread stops by blocking in [`Debugger::on_event`]. The stop is reported to gdb once all
//! threads are blocked there.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::os::fd::OwnedFd;

use parking_lot::{Condvar, Mutex};
use rustix::event::{EventfdFlags, eventfd};
use verbring_vm::Exit;
use verbring_vm::debug::{Debugger, Event, Inspector, Resume, ThreadState};

use crate::libraries::read;

/// The instruction of a breakpoint: `hlt`, which faults in ring 3.
///
/// Unlike `int3`, it leaves rip at the breakpoint. If two threads hit breakpoints at once, gdb is
/// told of only one. The other thread simply hits its breakpoint again when it continues.
const BREAKPOINT: u8 = 0xf4;

/// Why the guest has stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    NewProgram,
    Breakpoint,
    Step,
    Signal(i32),
    /// gdb has interrupted the guest, or all the threads that gdb resumed have ended.
    Interrupt,
}

/// A change in the guest that must be reported to gdb.
pub enum News {
    Stopped(i32, Cause),
    Ended(Exit),
}

/// How gdb wants the guest to continue.
#[derive(Default)]
pub struct Orders {
    pub by_thread: BTreeMap<i32, Resume>,
    /// Whether the threads that have no order stay stopped.
    pub holds_others: bool,
}

#[derive(Default)]
struct Slot {
    /// The thread's registers while it is stopped. gdb may change them, and the thread takes them
    /// back when it wakes.
    registers: Option<ThreadState>,
    is_stopped: bool,
    /// The signal that caused the thread's last stop, if a signal did.
    own_signal: Option<i32>,
    resume: Resume,
    /// A signal that gdb has sent to the thread. Its delivery must not stop the thread again.
    sent_signal: Option<i32>,
}

#[derive(Default)]
struct State {
    threads: BTreeMap<i32, Slot>,
    /// The stops that have not been reported to gdb yet, oldest first.
    causes: VecDeque<(i32, Cause)>,
    /// The threads that gdb believes to be running.
    was_resumed: BTreeSet<i32>,
    /// The original byte at each breakpoint's address. Breakpoints are in the guest's memory only
    /// while its threads run.
    replaced: BTreeMap<u64, u8>,
    /// All threads have been asked to stop.
    is_halting: bool,
    holds_new_threads: bool,
    /// The program is exiting or being replaced by an `exec`, so no thread may stop any more.
    is_ending: bool,
    is_detached: bool,
    exit: Option<Exit>,
}

pub struct Threads {
    pub guest: Inspector,
    /// Readable when there may be [`News`].
    pub alarm: OwnedFd,
    state: Mutex<State>,
    resumed: Condvar,
}

impl Threads {
    pub fn new(guest: Inspector) -> io::Result<Self> {
        let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { guest, alarm, state: Mutex::default(), resumed: Condvar::new() })
    }

    fn sound_alarm(&self) {
        // This fails only if the counter is full, and then the descriptor is readable.
        let _ = rustix::io::write(&self.alarm, &1u64.to_ne_bytes());
    }

    pub fn ids(&self) -> Vec<i32> {
        self.state.lock().threads.keys().copied().collect()
    }

    /// Calls `action` with the registers of a stopped thread.
    pub fn with_registers<T>(
        &self,
        id: i32,
        action: impl FnOnce(&mut ThreadState) -> T,
    ) -> Option<T> {
        self.state.lock().threads.get_mut(&id)?.registers.as_mut().map(action)
    }

    /// Asks every thread to stop.
    pub fn halt(&self) {
        self.halt_locked(&mut self.state.lock());
    }

    fn halt_locked(&self, state: &mut State) {
        if !state.is_halting {
            state.is_halting = true;
            for (id, _) in state.threads.iter().filter(|(_, slot)| !slot.is_stopped) {
                self.guest.interrupt(*id);
            }
        }
    }

    /// Notes that the guest has ended for good.
    pub fn finish(&self, exit: Exit) {
        self.state.lock().exit.get_or_insert(exit);
        self.sound_alarm();
    }

    /// Returns why the guest has stopped or how it has ended. Returns `None` while any of its
    /// threads still runs.
    pub fn take_news(&self) -> Option<News> {
        let _ = rustix::io::read(&self.alarm, &mut [0; 8]);
        let mut state = self.state.lock();
        if let Some(exit) = &state.exit {
            return Some(News::Ended(exit.clone()));
        }
        let resumed = state.threads.keys().find(|id| state.was_resumed.contains(id));
        let interrupted = *resumed.or(state.threads.keys().next())?;
        if state.is_ending || state.threads.values().any(|slot| !slot.is_stopped) {
            return None;
        }
        state.is_halting = true;
        self.remove_breakpoints(&mut state);
        // gdb accepts a stop only from a thread that it has resumed.
        let next = state.causes.iter().position(|(id, _)| state.was_resumed.contains(id));
        let (id, cause) =
            next.and_then(|at| state.causes.remove(at)).unwrap_or((interrupted, Cause::Interrupt));
        // Of the other stops, only signals must be reported later. A breakpoint will be hit again,
        // and gdb sees from rip that a step has been made.
        state.causes.retain(|(_, cause)| matches!(cause, Cause::Signal(_)));
        Some(News::Stopped(id, cause))
    }

    /// Lets a stopped guest continue.
    pub fn resume(&self, orders: &Orders, breakpoints: &BTreeSet<u64>) {
        let state = &mut *self.state.lock();
        for address in breakpoints {
            let mut byte = [0];
            if self.guest.read(*address, &mut byte).is_ok()
                && self.guest.write(*address, &[BREAKPOINT]).is_ok()
            {
                state.replaced.insert(*address, byte[0]);
            }
        }
        state.is_halting = false;
        state.holds_new_threads = orders.holds_others;
        state.was_resumed.clear();
        let mut has_news = false;
        for (id, slot) in &mut state.threads {
            let order = orders.by_thread.get(id).copied();
            if order.is_none() && orders.holds_others {
                continue;
            }
            state.was_resumed.insert(*id);
            if state.causes.iter().any(|(other, _)| other == id) {
                has_news = true;
                continue;
            }
            slot.resume = order.unwrap_or_default();
            slot.sent_signal = slot.resume.signal.filter(|signal| slot.own_signal != Some(*signal));
            slot.is_stopped = false;
        }
        self.resumed.notify_all();
        if has_news {
            self.halt_locked(state);
        }
        self.sound_alarm();
    }

    fn remove_breakpoints(&self, state: &mut State) {
        for (address, byte) in std::mem::take(&mut state.replaced) {
            // Restore the byte only if the breakpoint is still there. The program may have unmapped
            // the code and put something else at that address.
            if read(&self.guest, address) == Some(BREAKPOINT) {
                let _ = self.guest.write(address, &[byte]);
            }
        }
    }

    /// Lets a stopped guest continue without a debugger. Each thread receives `signal` if that is
    /// given, and otherwise the signal that stopped it, if any.
    pub fn detach(&self, signal: Option<i32>) {
        let mut state = self.state.lock();
        state.is_detached = true;
        for slot in state.threads.values_mut() {
            slot.resume = Resume { step: false, signal: signal.or(slot.own_signal) };
            slot.is_stopped = false;
        }
        self.resumed.notify_all();
    }
}

impl State {
    /// Updates the list of threads for `event`, and returns whether thread `id` may stop for it.
    fn note(&mut self, id: i32, event: Event) -> bool {
        match event {
            Event::ProgramStart => {
                *self = Self { is_detached: self.is_detached, ..Self::default() };
                self.was_resumed.insert(id);
            }
            Event::ThreadStart => {
                self.was_resumed.insert(id);
            }
            Event::ThreadEnd | Event::ProgramEnd => {
                self.causes.retain(|(other, _)| *other != id);
                self.threads.remove(&id);
                self.is_ending |= event == Event::ProgramEnd;
                return false;
            }
            _ => {}
        }
        !self.is_detached && !self.is_ending
    }

    fn cause_of(&self, event: Event, rip: u64) -> Option<Cause> {
        match event {
            Event::ProgramStart => Some(Cause::NewProgram),
            Event::Step => Some(Cause::Step),
            Event::Fault(libc::SIGSEGV) if self.replaced.contains_key(&rip) => {
                Some(Cause::Breakpoint)
            }
            Event::Signal(signal) | Event::Fault(signal) => Some(Cause::Signal(signal)),
            _ => None,
        }
    }
}

impl Debugger for Threads {
    fn on_event(&self, thread: &mut ThreadState, event: Event) -> Resume {
        let id = thread.id;
        let mut state = self.state.lock();
        if !state.note(id, event) {
            self.resumed.notify_all();
            self.sound_alarm();
            return Resume::undisturbed(event);
        }
        let cause = state.cause_of(event, thread.regs.rip);
        let is_held = state.is_halting || (event == Event::ThreadStart && state.holds_new_threads);
        let slot = state.threads.entry(id).or_default();
        let is_from_gdb = slot.sent_signal.take_if(|sent| event == Event::Signal(*sent)).is_some();
        if is_from_gdb || (cause.is_none() && !is_held) {
            return Resume { step: slot.resume.step, ..Resume::undisturbed(event) };
        }

        slot.registers = Some(thread.clone());
        slot.is_stopped = true;
        slot.own_signal = if let Some(Cause::Signal(signal)) = cause { Some(signal) } else { None };
        slot.resume = Resume::default();
        if let Some(cause) = cause {
            state.causes.push_back((id, cause));
            self.halt_locked(&mut state);
        }
        self.sound_alarm();
        self.resumed
            .wait_while(&mut state, |state| state.threads[&id].is_stopped && !state.is_ending);
        let slot = state.threads.entry(id).or_default();
        if let Some(registers) = slot.registers.take() {
            *thread = registers;
        }
        slot.resume
    }
}
