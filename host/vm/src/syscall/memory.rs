//! Calls about the address space.

use std::os::fd::AsFd;

use libc::*;
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, Result};
use rustix::mm::ProtFlags;

use super::Request;
use super::forward::Arg::{Int, Iov};
use super::forward::{Call, IoVec, forward};
use crate::memory::layout::{PAGE, page_up, pages};
use crate::memory::{Destination, Mapping, Place, READ_WRITE, Source};
use crate::thread::Thread;

/// Whatever is accessible at all can be read and executed.
fn rights(protection: u64) -> ProtFlags {
    match protection as i32 {
        protection if protection & PROT_WRITE != 0 => READ_WRITE,
        protection if protection & (PROT_READ | PROT_EXEC) != 0 => ProtFlags::READ,
        _ => ProtFlags::empty(),
    }
}

pub fn mmap(thread: &mut Thread, request: Request) -> Result<u64> {
    let [address, len, protection, flags, number, offset] = request.args;
    let has = |flag: i32| flags as i32 & flag != 0;
    let fixed = has(MAP_FIXED | MAP_FIXED_NOREPLACE);
    if !has(MAP_SHARED | MAP_PRIVATE) || offset % PAGE != 0 || (fixed && address % PAGE != 0) {
        return Err(Errno::INVAL);
    }
    let place = match () {
        () if has(MAP_FIXED_NOREPLACE) => Place::Vacant(address),
        () if has(MAP_FIXED) => Place::Replace(address),
        () if has(MAP_32BIT) => Place::Below2G,
        () if has(MAP_STACK | MAP_GROWSDOWN) => Place::Below4G,
        () => Place::Near(address),
    };
    let file =
        (!has(MAP_ANONYMOUS)).then(|| thread.descriptors().get(number as i32)).transpose()?;
    let source = match file.as_ref().map(AsFd::as_fd) {
        None if has(MAP_HUGETLB) => return Err(Errno::NOMEM),
        None if has(MAP_SHARED) => Source::SharedZero,
        None => Source::Zero,
        Some(file) if fcntl_getfl(file)?.contains(OFlags::WRONLY) => return Err(Errno::ACCESS),
        Some(file) if has(MAP_SHARED) => Source::Shared { file, offset },
        Some(file) => Source::Copy { file, offset, len: page_up(len)? },
    };
    let sparse = has(MAP_NORESERVE | MAP_STACK | MAP_GROWSDOWN).then_some(false);
    let populate = if has(MAP_POPULATE | MAP_LOCKED) { Some(true) } else { sparse };
    thread.memory().map(Mapping { place, len, rights: rights(protection), source, populate })
}

pub fn mremap(thread: &mut Thread, request: Request) -> Result<u64> {
    const MOVE_TO: i32 = MREMAP_MAYMOVE | MREMAP_FIXED;
    let [address, len, new_len, flags, target, _] = request.args;
    let to = match flags as i32 {
        0 => Destination::InPlace,
        MREMAP_MAYMOVE => Destination::Anywhere,
        MOVE_TO if target % PAGE == 0 => Destination::At(target),
        _ => return Err(Errno::INVAL),
    };
    thread.memory().remap(address, len, new_len, to)
}

pub fn mprotect(thread: &mut Thread, request: Request) -> Result<u64> {
    let [address, len, protection, ..] = request.args;
    thread.memory().protect(address, len, rights(protection)).map(|()| 0)
}

pub fn madvise(thread: &mut Thread, request: Request) -> Result<u64> {
    let [address, len, advice, ..] = request.args;
    let range = pages(address, len)?;
    match advice as i32 {
        MADV_DONTNEED | MADV_FREE => thread.memory().discard(address, len)?,
        MADV_POPULATE_READ | MADV_POPULATE_WRITE => thread.memory().populate(range),
        // Hints, and advice about the children and core dumps that a guest never has.
        MADV_NORMAL..=MADV_WILLNEED | MADV_DONTFORK..=MADV_PAGEOUT => {}
        _ => return Err(Errno::INVAL),
    }
    Ok(0)
}

/// Serves `process_vm_readv` and `process_vm_writev`. They work between guests, because a guest
/// address is also its runner's.
pub fn copy_between_processes(thread: &mut Thread, request: Request) -> Result<u64> {
    let [process, _, _, remote, count, _] = request.args;
    if std::path::Path::new(&format!("/proc/self/task/{}", process as i32)).exists() {
        return forward(thread, request, &[Int, Iov, Int, Iov, Int, Int]);
    }
    let mut remote: Vec<IoVec> = thread.memory().read_array(remote, count, UIO_MAXIOV as u64)?;
    Call::new(thread, request, &[Int, Iov, Int, Int, Int, Int])?.lend(3, &mut remote[..]).run()
}
