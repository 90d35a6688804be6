//! Calls about signals and the timers that raise them.

use rustix::io::{Errno, Result};

use super::Request;
use super::forward::Arg::{At, In, Int, Late, Ptr};
use super::forward::{Call, forward};
use crate::signal::host::Info;
use crate::signal::{Action, AltStack, host_mask};
use crate::thread::Thread;

const MASK_SIZE: u64 = 8;

pub fn sigaction(thread: &mut Thread, request: Request) -> Result<u64> {
    let [signal, new, old, size, ..] = request.args;
    let signal = signal as i32;
    let unchangeable = [libc::SIGKILL, libc::SIGSTOP].contains(&signal);
    if size != MASK_SIZE || !(1..=64).contains(&signal) || (new != 0 && unchangeable) {
        return Err(Errno::INVAL);
    }
    let new: Option<Action> = (new != 0).then(|| thread.memory().read(new)).transpose()?;
    let previous = thread.process.actions.swap(signal, new);
    if old != 0 {
        thread.memory().write(old, &previous)?;
    }
    Ok(0)
}

pub fn sigprocmask(thread: &mut Thread, request: Request) -> Result<u64> {
    let [how, new, old, size, ..] = request.args;
    if size != MASK_SIZE {
        return Err(Errno::INVAL);
    }
    let previous = thread.signals.mask;
    if new != 0 {
        let set: u64 = thread.memory().read(new)?;
        thread.set_mask(match how as i32 {
            libc::SIG_BLOCK => previous | set,
            libc::SIG_UNBLOCK => previous & !set,
            libc::SIG_SETMASK => set,
            _ => return Err(Errno::INVAL),
        })?;
    }
    if old != 0 {
        thread.memory().write(old, &previous)?;
    }
    Ok(0)
}

pub fn sigaltstack(thread: &mut Thread, request: Request) -> Result<u64> {
    let [new, old, ..] = request.args;
    let previous = thread.signals.stack.seen_from(thread.vcpu.regs.rsp);
    if new != 0 {
        let stack: AltStack = thread.memory().read(new)?;
        thread.signals.stack = match stack.flags {
            _ if previous.flags == libc::SS_ONSTACK => return Err(Errno::PERM),
            libc::SS_DISABLE => AltStack::default(),
            0 | libc::SS_ONSTACK if stack.size < libc::MINSIGSTKSZ as u64 => {
                return Err(Errno::NOMEM);
            }
            0 | libc::SS_ONSTACK => stack,
            _ => return Err(Errno::INVAL),
        };
    }
    if old != 0 {
        thread.memory().write(old, &previous)?;
    }
    Ok(0)
}

/// Calls `wait` with the signal mask to give the host while it waits: the guest's mask at `address`,
/// or the thread's current one if `address` is null.
pub fn with_waiting_mask(
    thread: &mut Thread,
    address: u64,
    wait: impl FnOnce(&Thread, &mut u64) -> Result<u64>,
) -> Result<u64> {
    let mask = if address == 0 { thread.signals.mask } else { thread.memory().read(address)? };
    let result = wait(thread, &mut host_mask(mask));
    thread.signals.waiting_mask = (result == Err(Errno::INTR)).then_some(mask);
    result
}

pub fn sigsuspend(thread: &mut Thread, request: Request) -> Result<u64> {
    with_waiting_mask(thread, request.args[0], |thread, mask| {
        Call::new(thread, request, &[Int, Int])?.lend(0, mask).run()
    })
}

pub fn sigtimedwait(thread: &mut Thread, request: Request) -> Result<u64> {
    let mut set = host_mask(thread.memory().read(request.args[0])?);
    Call::new(thread, request, &[Int, Late(size_of::<Info>()), In, Int])?.lend(0, &mut set).run()
}

/// Serves a call whose argument `index` is a signal, and the next its `siginfo_t`.
pub fn queue(thread: &Thread, request: Request, index: usize) -> Result<u64> {
    let info: Info = thread.memory().read(request.args[index + 1])?;
    let mut info = info.for_queuing(request.args[index] as i32);
    Call::new(thread, request, &[Int, Int, Int])?.lend(index + 1, &mut info).run()
}

pub fn signalfd4(thread: &mut Thread, request: Request) -> Result<u64> {
    let mut set = host_mask(thread.memory().read(request.args[1])?);
    let call = Call::new(thread, request, &[At, Int, Int, Int])?.lend(1, &mut set);
    if request.args[0] as i32 == -1 { call.open() } else { call.run().map(|_| request.args[0]) }
}

pub fn timer_create(thread: &mut Thread, request: Request) -> Result<u64> {
    let mut timer = 0i32;
    Call::new(thread, request, &[Int, Ptr])?.lend(2, &mut timer).run()?;
    thread.process.timers.lock().push(timer);
    thread.memory().write(request.args[2], &timer).map(|()| 0)
}

pub fn timer_delete(thread: &mut Thread, request: Request) -> Result<u64> {
    forward(thread, request, &[Int])?;
    thread.process.timers.lock().retain(|timer| *timer != request.args[0] as i32);
    Ok(0)
}
