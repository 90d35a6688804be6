//! Calls about the address space.

use std::os::fd::AsFd;
use std::time::Duration;

use libc::*;
use rustix::io::{Errno, Result};
use rustix::mm::{MapFlags, ProtFlags};

use super::Request;
use super::forward::Arg::{InIov, Int, Iov, Ptr};
use super::forward::{Call, IoVec, forward};
use crate::memory::layout::{MOVE_COUNT, PAGE, page_down};
use crate::memory::{Destination, Mapping, Place};
use crate::thread::Thread;

const ALL_RIGHTS: i32 = PROT_READ | PROT_WRITE | PROT_EXEC;
/// The flags of `mmap` that a [`Mapping`] expresses by its `place` and `file` instead.
const PLACING: i32 = MAP_FIXED | MAP_FIXED_NOREPLACE | MAP_32BIT | MAP_ANONYMOUS;

fn rights(protection: u64) -> ProtFlags {
    ProtFlags::from_bits_retain(protection as u32 & ALL_RIGHTS as u32)
}

pub fn mmap(thread: &mut Thread, request: Request) -> Result<u64> {
    let [address, len, protection, flags, number, offset] = request.args;
    let has = |flag: i32| flags as i32 & flag != 0;
    let known_kind = match flags as i32 & MAP_TYPE {
        MAP_SHARED_VALIDATE => !has(MAP_ANONYMOUS),
        kind => kind == MAP_SHARED || kind == MAP_PRIVATE,
    };
    let fixed = has(MAP_FIXED | MAP_FIXED_NOREPLACE);
    if !known_kind || offset % PAGE != 0 || (fixed && address % PAGE != 0) {
        return Err(Errno::INVAL);
    }
    let place = if has(MAP_FIXED_NOREPLACE) {
        Place::Vacant(address)
    } else if has(MAP_FIXED) {
        Place::Replace(address)
    } else if has(MAP_32BIT) {
        Place::Below2G
    } else if has(MAP_STACK | MAP_GROWSDOWN) && address == 0 {
        Place::Stack
    } else {
        Place::Near(page_down(address))
    };
    let descriptor =
        (!has(MAP_ANONYMOUS)).then(|| thread.descriptors().get(number as i32)).transpose()?;
    thread.memory().map(Mapping {
        place,
        len,
        rights: rights(protection),
        flags: MapFlags::from_bits_retain(flags as u32 & !PLACING as u32),
        file: descriptor.as_ref().map(|descriptor| (descriptor.as_fd(), offset)),
    })
}

pub fn mremap(thread: &mut Thread, request: Request) -> Result<u64> {
    const MOVE_TO: i32 = MREMAP_MAYMOVE | MREMAP_FIXED;
    let [address, len, new_len, flags, target, _] = request.args;
    let to = match flags as i32 {
        0 => Destination::InPlace,
        MREMAP_MAYMOVE => Destination::Anywhere,
        MOVE_TO => Destination::At(target),
        _ => return Err(Errno::INVAL),
    };
    thread.memory().remap(address, len, new_len, to)
}

pub fn mprotect(thread: &mut Thread, request: Request) -> Result<u64> {
    const PROT_SEM: i32 = 8;
    let [address, len, protection, ..] = request.args;
    // The dynamic loader passes PROT_GROWSDOWN to make the stack executable, which it is already.
    if protection & !((ALL_RIGHTS | PROT_SEM | PROT_GROWSDOWN) as u64) != 0 {
        return Err(Errno::INVAL);
    }
    thread.memory().protect(address, len, rights(protection)).map(|()| 0)
}

pub fn madvise(thread: &mut Thread, request: Request) -> Result<u64> {
    let [address, len, advice, ..] = request.args;
    thread.memory().advise(address, len, advice as i32).map(|()| 0)
}

/// Checks the address and length in the first two arguments. The runner's own pages give the error
/// that Linux has for unmapped ones.
fn check_pages(thread: &Thread, request: Request) -> Result<()> {
    let [address, len, ..] = request.args;
    let inside = address != 0 && thread.memory().check(address, len).is_ok();
    if inside || len == 0 { Ok(()) } else { Err(Errno::NOMEM) }
}

/// Serves `msync`, `mlock`, `mlock2` and `munlock`.
pub fn act_on_pages(thread: &mut Thread, request: Request) -> Result<u64> {
    check_pages(thread, request)?;
    forward(thread, request, &[Int, Int, Int])
}

pub fn mincore(thread: &mut Thread, request: Request) -> Result<u64> {
    let [_, len, states, ..] = request.args;
    check_pages(thread, request)?;
    let mut call = Call::new(thread, request, &[Int, Int])?;
    let states = call.output(states, len.div_ceil(PAGE))?;
    call.with(2, states).run()
}

pub fn mbind(thread: &mut Thread, request: Request) -> Result<u64> {
    check_pages(thread, request).map_err(|_| Errno::FAULT)?;
    // Private pages would lose their policy when they move to frames.
    if thread.memory().is_private(request.args[0], request.args[1]) {
        return Err(Errno::NOSYS);
    }
    forward(thread, request, &[Int, Int, Int, Ptr, Int, Int])
}

/// Serves `process_vm_readv`. It works between guests, because a guest address is also its runner's.
pub fn read_process(thread: &mut Thread, request: Request) -> Result<u64> {
    if is_this_process(request.args[0]) {
        return forward(thread, request, &[Int, Iov, Int, InIov, Int, Int]);
    }
    let mut remote = remote_buffers(thread, request)?;
    Call::new(thread, request, &[Int, Iov, Int, Int, Int, Int])?.lend(3, &mut remote[..]).run()
}

/// Serves `process_vm_writev`.
pub fn write_process(thread: &mut Thread, request: Request) -> Result<u64> {
    let process = request.args[0];
    if is_this_process(process) {
        return forward(thread, request, &[Int, InIov, Int, Iov, Int, Int]);
    }
    let mut remote = remote_buffers(thread, request)?;
    // A write to a page that the other runner is moving to a frame can fail or get lost. So it is
    // repeated until that runner's count shows that no move overlapped it.
    loop {
        let before = move_count(thread, process)?;
        if before % 2 == 1 {
            std::thread::sleep(Duration::from_micros(100));
            continue;
        }
        let call = Call::new(thread, request, &[Int, InIov, Int, Int, Int, Int])?;
        let written = call.lend(3, &mut remote[..]).run();
        if move_count(thread, process)? == before {
            return written;
        }
    }
}

fn is_this_process(id: u64) -> bool {
    std::path::Path::new(&format!("/proc/self/task/{}", id as i32)).exists()
}

fn remote_buffers(thread: &Thread, request: Request) -> Result<Vec<IoVec>> {
    thread.memory().read_array(request.args[3], request.args[4], UIO_MAXIOV as u64)
}

/// Another process's [`MOVE_COUNT`], or zero if it is not a runner.
fn move_count(thread: &Thread, process: u64) -> Result<u64> {
    let mut count = 0u64;
    let mut local: IoVec = [&raw mut count as u64, 8];
    let mut remote: IoVec = [MOVE_COUNT, 8];
    let request = Request { number: SYS_process_vm_readv, args: [process, 0, 1, 0, 1, 0] };
    match Call::new(thread, request, &[Int; 6])?.lend(1, &mut local).lend(3, &mut remote).run() {
        Ok(_) | Err(Errno::FAULT) => Ok(count),
        Err(error) => Err(error),
    }
}
