//! Catching host signals on a guest thread.
//!
//! A guest thread is a host thread with the guest's signal mask, so the host kernel queues, routes
//! and ignores signals as it would for a native program. The runner only catches them. Its handler
//! *parks* a signal: it stores the signal for the thread, blocks all others, and interrupts the vCPU or
//! the system call. The thread then delivers the parked signal to the guest and unblocks the rest.
//!
//! These are raw system calls because the C library hides the two signals that the guest's own
//! C library needs.
#![allow(unsafe_code)]

use std::arch::global_asm;
use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, mem, ptr};

use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::KICK;
use crate::cpu::Vcpu;
use crate::thread::current_id;

/// The result of a system call that the guest must make again after taking a signal.
pub const RESTART: Errno = Errno::from_raw_os_error(512);
pub const SA_RESTORER: u64 = 0x0400_0000;
pub const ALL: u64 = u64::MAX;
/// The `si_code` that tells the runner's [`KICK`] from the same signal sent to the program.
const KICK_CODE: i32 = -0x7662;

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Action {
    pub handler: usize,
    pub flags: u64,
    pub restorer: u64,
    pub mask: u64,
}

/// The kernel's `siginfo_t`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Info {
    pub signal: i32,
    errno: i32,
    pub code: i32,
    /// Padding to the kernel, which zeroes it for a real fault and preserves it in a queued signal.
    /// The runner sets it to mark a fault that the guest has queued.
    queued: i32,
    pub address: u64,
    rest: [u64; 13],
}

struct Parking {
    full: AtomicBool,
    info: Cell<Option<Info>>,
    /// Null unless this thread runs a vCPU.
    interrupt_flag: Cell<*mut u8>,
}

thread_local! {
    // Constant and without a destructor, so that a signal handler may use it.
    static PARKING: Parking = const {
        Parking { full: AtomicBool::new(false), info: Cell::new(None), interrupt_flag: Cell::new(ptr::null_mut()) }
    };
}

// Checks for a parked signal and then makes a system call. A signal between the check and the call
// would leave the thread blocked with a signal parked, and so would one after which the kernel
// restarts the call. In both cases rip lies between `window` and `window_end`, and `catch` moves it
// to `restart`.
global_asm!(
    ".pushsection .text.verbring_vm_call,\"ax\",@progbits",
    ".irp name, call, window, window_end, restart, sigreturn",
    ".globl verbring_vm_\\name",
    ".hidden verbring_vm_\\name",
    ".endr",
    "verbring_vm_call:",
    ".cfi_startproc",
    "mov r11, rdi",
    "mov rax, rsi",
    "mov rdi, [rdx]",
    "mov rsi, [rdx + 8]",
    "mov r10, [rdx + 24]",
    "mov r8, [rdx + 32]",
    "mov r9, [rdx + 40]",
    "mov rdx, [rdx + 16]",
    "verbring_vm_window:",
    "cmp byte ptr [r11], 0",
    "jne verbring_vm_restart",
    "syscall",
    "verbring_vm_window_end:",
    "ret",
    "verbring_vm_restart:",
    "mov rax, -{restart}",
    "ret",
    ".cfi_endproc",
    "verbring_vm_sigreturn:",
    "mov rax, {sigreturn}",
    "syscall",
    ".popsection",
    restart = const RESTART.raw_os_error(),
    sigreturn = const libc::SYS_rt_sigreturn,
);

unsafe extern "C" {
    fn verbring_vm_call(parked: *const AtomicBool, number: i64, args: &[u64; 6]) -> i64;
    static verbring_vm_window: u8;
    static verbring_vm_window_end: u8;
    static verbring_vm_restart: u8;
    static verbring_vm_sigreturn: u8;
}

/// Makes a system call, or gives [`RESTART`] if a signal must be delivered first.
///
/// # Safety
///
/// The call must not break the runner: its pointers must lead to guest memory or to buffers of
/// the right size, and its descriptors must be the guest's.
pub unsafe fn interruptible(number: i64, args: &[u64; 6]) -> Result<u64> {
    // SAFETY: The routine follows the C ABI, and the caller answers for the system call.
    match PARKING.with(|parking| unsafe { verbring_vm_call(&parking.full, number, args) }) {
        error if error == -i64::from(libc::EINTR) && is_kicked() => Err(RESTART),
        error @ -4095..0 => Err(Errno::from_raw_os_error(-error as i32)),
        value => Ok(value as u64),
    }
}

extern "C" fn catch(signal: i32, info: &Info, context: &mut libc::ucontext_t) {
    if info.is_fault(signal) && info.queued == 0 {
        // The runner itself has faulted. With the default action restored, the instruction faults
        // again on return and ends the process.
        swap_action(signal, Some(&Action::default()));
        return;
    }
    // SAFETY: The kernel's mask is the first word of the C library's.
    unsafe { (&raw mut context.uc_sigmask).cast::<u64>().write(ALL) };
    PARKING.with(|parking| {
        let flag = parking.interrupt_flag.get();
        if flag.is_null() {
            // Not a guest thread. It blocks signals from now on, and passes this one on.
            // SAFETY: Both functions are async-signal-safe.
            unsafe { libc::kill(libc::getpid(), signal) };
            return;
        }
        parking.info.set(Some(*info));
        parking.full.store(true, Ordering::Release);
        // SAFETY: `Catching` clears the pointer before its vCPU can go away.
        unsafe { flag.write_volatile(1) };
        let rip = &mut context.uc_mcontext.gregs[libc::REG_RIP as usize];
        let window = &raw const verbring_vm_window as i64..&raw const verbring_vm_window_end as i64;
        if window.contains(rip) {
            *rip = &raw const verbring_vm_restart as i64;
        }
    });
}

/// While this lives, signals on this thread interrupt a vCPU, which must outlive it.
pub struct Catching(PhantomData<*mut u8>);

impl Catching {
    pub fn start(vcpu: &mut Vcpu) -> Self {
        PARKING.with(|parking| parking.interrupt_flag.set(vcpu.interrupt_flag()));
        Self(PhantomData)
    }
}

impl Drop for Catching {
    fn drop(&mut self) {
        swap_mask(ALL);
        // The signal may be for the program that an `exec` is about to start.
        if let Some(info) = take_parked() {
            info.pass_on();
        }
        PARKING.with(|parking| parking.interrupt_flag.set(ptr::null_mut()));
    }
}

pub fn is_parked() -> bool {
    PARKING.with(|parking| parking.full.load(Ordering::Acquire))
}

fn is_kicked() -> bool {
    is_parked() && PARKING.with(|parking| parking.info.get()).is_some_and(|info| info.is_kick())
}

/// Takes the parked signal. If there is one, all signals are blocked until the mask is set again.
pub fn take_parked() -> Option<Info> {
    is_parked().then(|| {
        PARKING.with(|parking| {
            parking.full.store(false, Ordering::Relaxed);
            parking.info.take()
        })
    })?
}

/// Sets this thread's mask. No signal may be parked, unless the mask blocks them all.
pub fn swap_mask(mask: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: Both pointers are to masks of the stated size.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &mask, &mut old, 8usize) };
    old
}

/// Sets this thread's mask, or gives [`RESTART`] if a signal is parked.
pub fn try_set_mask(mask: u64) -> Result<()> {
    let args = [libc::SIG_SETMASK as u64, &raw const mask as u64, 0, 8, 0, 0];
    // SAFETY: The only pointer is to a mask of the stated size.
    unsafe { interruptible(libc::SYS_rt_sigprocmask, &args) }.map(drop)
}

fn swap_action(signal: i32, new: Option<&Action>) -> Action {
    let new = new.map_or(ptr::null(), ptr::from_ref);
    let mut old = Action::default();
    // SAFETY: Both pointers are to the kernel's structure. This module passes only `catch`, the
    // two constants, and actions that the process had before.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, new, &mut old, 8usize) };
    old
}

pub enum Disposition {
    Default,
    Ignore,
    Catch,
}

pub fn set_disposition(signal: i32, disposition: Disposition, flags: u64) {
    let handler = match disposition {
        Disposition::Default => libc::SIG_DFL,
        Disposition::Ignore => libc::SIG_IGN,
        Disposition::Catch => catch as *const () as usize,
    };
    let flags = flags | libc::SA_SIGINFO as u64 | SA_RESTORER;
    let restorer = &raw const verbring_vm_sigreturn as u64;
    swap_action(signal, Some(&Action { handler, flags, restorer, mask: ALL }));
}

/// The runner's own signal state, which comes back when this is dropped.
pub struct Saved {
    actions: [Action; 64],
    pub mask: u64,
}

impl Saved {
    /// Leaves all signals blocked.
    pub fn take() -> Self {
        let mask = swap_mask(ALL);
        Self { actions: std::array::from_fn(|index| swap_action(index as i32 + 1, None)), mask }
    }

    /// Whether the process was started with `signal` ignored.
    pub fn inherited_ignore(&self, signal: i32) -> bool {
        match signal {
            libc::SIGPIPE => STARTED_IGNORING_SIGPIPE.load(Ordering::Relaxed),
            _ => self.actions[signal as usize - 1].handler == libc::SIG_IGN,
        }
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        for (signal, action) in (1..).zip(&self.actions) {
            // Ignoring a signal discards what is still pending for the guest.
            set_disposition(signal, Disposition::Ignore, 0);
            swap_action(signal, Some(action));
        }
        swap_mask(self.mask);
    }
}

static STARTED_IGNORING_SIGPIPE: AtomicBool = AtomicBool::new(false);

/// Runs before Rust's runtime, which ignores SIGPIPE and forgets what it was.
#[used]
#[unsafe(link_section = ".init_array")]
static RECORD_SIGPIPE: extern "C" fn() = record_sigpipe;

extern "C" fn record_sigpipe() {
    let ignored = swap_action(libc::SIGPIPE, None).handler == libc::SIG_IGN;
    STARTED_IGNORING_SIGPIPE.store(ignored, Ordering::Relaxed);
}

impl Info {
    pub fn new(signal: i32, code: i32, address: u64) -> Self {
        Self { signal, code, address, ..Self::new_zeroed() }
    }

    /// Marks the details of a signal that the guest queues, so that `catch` does not mistake it for a
    /// fault of the runner.
    pub fn for_queuing(self, signal: i32) -> Self {
        Self { queued: self.is_fault(signal).into(), ..self }
    }

    pub fn is_kick(&self) -> bool {
        // At RLIMIT_SIGPENDING the kernel sends the signal without its details, as if from nobody.
        let is_bare = self.code == libc::SI_USER && self.address == 0;
        // A timer's value is the first word of `rest`.
        let is_from_timer = self.code == libc::SI_TIMER && self.rest[0] == KICK_CODE as u64;
        self.signal == KICK && (self.code == KICK_CODE || is_bare || is_from_timer)
    }

    /// Sends the signal to the process again, unless it was meant for this thread alone. This is for
    /// a thread that has caught a signal and ends before it can deliver it.
    pub fn pass_on(&self) {
        if !self.is_kick() && ![libc::SI_TKILL, libc::SI_TIMER].contains(&self.code) {
            // SAFETY: The call takes no pointer.
            unsafe { libc::kill(libc::getpid(), self.signal) };
        }
    }

    fn is_fault(&self, signal: i32) -> bool {
        self.code > 0 && [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP].contains(&signal)
    }
}

/// Makes a guest thread leave the guest, or start its system call again. The program sees nothing.
pub fn kick(thread: i32) {
    let info = Info::new(KICK, KICK_CODE, 0);
    // SAFETY: The only pointer is to the kernel's structure.
    unsafe { libc::syscall(libc::SYS_rt_tgsigqueueinfo, std::process::id(), thread, KICK, &info) };
}

/// Kicks the thread that started it at intervals of that thread's processor time.
pub struct KickTimer(i32);

impl KickTimer {
    pub fn start(period: Duration) -> io::Result<Self> {
        // SAFETY: Zeros are valid in every field of this C structure.
        let mut event: libc::sigevent = unsafe { mem::zeroed() };
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_notify_thread_id = current_id();
        event.sigev_signo = KICK;
        event.sigev_value.sival_ptr = ptr::without_provenance_mut(KICK_CODE as usize);
        let clock = libc::CLOCK_THREAD_CPUTIME_ID;
        let mut id = 0i32;
        // SAFETY: The pointers are to the kernel's structure and to room for its timer id.
        if unsafe { libc::syscall(libc::SYS_timer_create, clock, &event, &mut id) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let times = [[period.as_secs(), period.subsec_nanos().into()]; 2];
        // SAFETY: Four words are an `itimerspec`.
        unsafe { libc::syscall(libc::SYS_timer_settime, id, 0, &times, 0usize) };
        Ok(Self(id))
    }
}

impl Drop for KickTimer {
    fn drop(&mut self) {
        delete_timer(self.0);
    }
}

/// Sends `signal` to the calling thread.
pub fn raise(signal: i32) {
    // SAFETY: The call takes no pointer.
    unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), current_id(), signal) };
}

/// Takes every signal that is pending for this thread or for the process.
pub fn take_pending() -> Vec<Info> {
    let mut pending = Vec::new();
    loop {
        let mut info = Info::new_zeroed();
        // SAFETY: The pointers are to a mask of the stated size, the kernel's structure and a time.
        let taken = unsafe {
            libc::syscall(libc::SYS_rt_sigtimedwait, &ALL, &mut info, &[0u64; 2], 8usize)
        };
        if taken < 0 {
            return pending;
        }
        pending.push(info);
    }
}

/// Makes a signal pending for the process. Linux accepts an arbitrary `info` only from the process's
/// first thread.
pub fn queue(info: Info) {
    let info = info.for_queuing(info.signal);
    // SAFETY: The only pointer is to the kernel's structure.
    unsafe { libc::syscall(libc::SYS_rt_sigqueueinfo, std::process::id(), info.signal, &info) };
}

pub fn stop_interval_timers() {
    for which in [libc::ITIMER_REAL, libc::ITIMER_VIRTUAL, libc::ITIMER_PROF] {
        // SAFETY: Four words are an `itimerval`.
        unsafe { libc::syscall(libc::SYS_setitimer, which, &[0u64; 4], 0usize) };
    }
}

pub fn delete_timer(timer: i32) {
    // SAFETY: The call takes no pointer.
    unsafe { libc::syscall(libc::SYS_timer_delete, timer) };
}

/// Ends the process by `signal`, without a core dump.
pub fn die_by(signal: i32) -> ! {
    use rustix::process::{DumpableBehavior, set_dumpable_behavior};
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    if (1..=64).contains(&signal) {
        set_disposition(signal, Disposition::Default, 0);
        swap_mask(!super::bit(signal));
        raise(signal);
    }
    // Linux ignores such a signal in the first process of a PID namespace.
    std::process::exit(signal.wrapping_add(128))
}
