//! Calls that start and end threads.

use std::sync::mpsc;

use libc::*;
use rustix::io::{Errno, Result};

use super::Request;
use super::exec::refuse_fork;
use super::forward::wake_futex;
use crate::Exit;
use crate::cpu::{MSR_FS_BASE, MSR_GS_BASE};
use crate::debug::Event;
use crate::kvm::from_kvm;
use crate::memory::Memory;
use crate::memory::layout::page_down;
use crate::process::Outcome;
use crate::signal::host::{self, ALL};
use crate::signal::host_mask;
use crate::thread::{Thread, current_id};

/// The flags with which `clone` makes a thread.
const REQUIRED: i32 = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;
/// The other flags that it may have.
const OPTIONAL: i32 = CLONE_SYSVSEM
    | CLONE_SETTLS
    | CLONE_PARENT_SETTID
    | CLONE_CHILD_SETTID
    | CLONE_CHILD_CLEARTID
    | CLONE_DETACHED
    | CSIGNAL;
/// How much of a new thread's stack is populated in advance.
const WARM_STACK: u64 = 16 << 10;

pub fn clone(thread: &mut Thread, request: Request) -> Result<u64> {
    let [flags, stack, parent_id, child_id, storage, _] = request.args;
    spawn(thread, flags, stack, [parent_id, child_id], storage)
}

pub fn clone3(thread: &mut Thread, request: Request) -> Result<u64> {
    if request.args[1] < size_of::<[u64; 8]>() as u64 {
        return Err(Errno::INVAL);
    }
    let [flags, _, child_id, parent_id, _, stack, stack_size, storage]: [u64; 8] =
        thread.memory().read(request.args[0])?;
    spawn(thread, flags, stack.wrapping_add(stack_size), [parent_id, child_id], storage)
}

fn spawn(parent: &Thread, flags: u64, stack: u64, ids: [u64; 2], storage: u64) -> Result<u64> {
    if flags & !(OPTIONAL as u64) != REQUIRED as u64 {
        return if flags & CLONE_THREAD as u64 == 0 { refuse_fork() } else { Err(Errno::INVAL) };
    }
    let given = |flag: i32, value: u64| (flags & flag as u64 != 0).then_some(value);
    let process = &parent.process;
    let mut vcpu = process.processors.take().map_err(|_| Errno::AGAIN)?;
    let inherit = || {
        let fs = given(CLONE_SETTLS, storage).map_or_else(|| parent.vcpu.msr(MSR_FS_BASE), Ok)?;
        vcpu.set_msrs(&[(MSR_FS_BASE, fs), (MSR_GS_BASE, parent.vcpu.msr(MSR_GS_BASE)?)])?;
        vcpu.set_fpu(&parent.vcpu.fpu()?)
    };
    // The child must start with all signals blocked, until it can catch them.
    if let Err(error) = inherit().map_err(from_kvm).and_then(|()| host::try_set_mask(ALL)) {
        process.processors.give_back(vcpu);
        return Err(error);
    }
    vcpu.regs = parent.vcpu.regs;
    vcpu.regs.rax = 0;
    if stack != 0 {
        vcpu.regs.rsp = stack;
        parent.memory().populate(&(page_down(stack.saturating_sub(WARM_STACK))..stack), true);
    }
    let mut child = Thread::new(process.clone(), vcpu, parent.signals.mask);
    child.clear_on_exit = given(CLONE_CHILD_CLEARTID, ids[1]).unwrap_or(0);
    let announce = [given(CLONE_PARENT_SETTID, ids[0]), given(CLONE_CHILD_SETTID, ids[1])];

    let (started, id) = mpsc::sync_channel(1);
    let spawned = std::thread::Builder::new().spawn(move || {
        let id = current_id();
        for address in announce.into_iter().flatten() {
            // Linux ignores a bad address here too.
            let _ = child.memory().write(address, &id);
        }
        let _ = started.send(id);
        child.run(Event::ThreadStart);
    });
    let id = spawned.map(|handle| process.add_handle(handle)).ok().and_then(|()| id.recv().ok());
    process.actions.reassert();
    host::swap_mask(host_mask(parent.signals.mask));
    id.map(|id| id as u64).ok_or(Errno::AGAIN)
}

pub fn exit(thread: &mut Thread, request: Request) -> Result<u64> {
    // A signal for the process that this thread has already caught must not end with it.
    host::try_set_mask(ALL)?;
    thread.exit_code = Some(request.args[0] as i32 & 0xff);
    Ok(0)
}

pub fn exit_group(thread: &mut Thread, request: Request) -> Result<u64> {
    thread.process.end(Outcome::Exit(Exit::Code(request.args[0] as i32 & 0xff)));
    Ok(0)
}

pub fn sched_yield(thread: &mut Thread, _: Request) -> Result<u64> {
    if !thread.process.ports.offer_idle_thread() {
        std::thread::yield_now();
    }
    Ok(0)
}

pub fn set_tid_address(thread: &mut Thread, request: Request) -> Result<u64> {
    thread.clear_on_exit = request.args[0];
    Ok(thread.id as u64)
}

pub fn set_robust_list(thread: &mut Thread, request: Request) -> Result<u64> {
    thread.robust_list = request.args[0];
    Ok(0)
}

pub fn arch_prctl(thread: &mut Thread, request: Request) -> Result<u64> {
    let [command, value, ..] = request.args;
    let set = |msr| thread.vcpu.set_msrs(&[(msr, value)]).map_err(from_kvm);
    let get = |msr| thread.memory().write(value, &thread.vcpu.msr(msr).map_err(from_kvm)?);
    match command {
        0x1001 => set(MSR_GS_BASE),
        0x1002 => set(MSR_FS_BASE),
        0x1003 => get(MSR_FS_BASE),
        0x1004 => get(MSR_GS_BASE),
        _ => Err(Errno::INVAL),
    }
    .map(|()| 0)
}

/// Clears the word that `pthread_join` waits on.
pub fn announce_exit(memory: &Memory, address: u64) {
    if memory.write(address, &0u32).is_ok() {
        wake_futex(memory, address);
    }
}

/// Marks the robust mutexes that the ending thread `id` holds, so that their next owner is told.
pub fn abandon_robust_mutexes(memory: &Memory, head: u64, id: i32) {
    const LIST_LIMIT: usize = 2048;
    let Ok([first, offset, pending]) = memory.read::<[u64; 3]>(head) else { return };
    let listed = std::iter::successors(Some(first & !1), |entry| {
        Some(memory.read::<u64>(*entry).ok()? & !1)
    });
    let entries: Vec<_> = listed.take_while(|entry| *entry != head).take(LIST_LIMIT).collect();
    for address in entries.into_iter().chain([pending & !1]).map(|entry| entry.wrapping_add(offset))
    {
        // Waiters may set their bit at any moment, so it is always set here.
        if memory.read::<u32>(address).is_ok_and(|word| word & FUTEX_TID_MASK == id as u32)
            && memory.write(address, &(FUTEX_OWNER_DIED | FUTEX_WAITERS)).is_ok()
        {
            wake_futex(memory, address);
        }
    }
}
