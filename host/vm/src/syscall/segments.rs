//! System V shared memory without keys, which UCX needs to work before it caches registrations.
//!
//! The kernel's segments have no descriptor, so no adapter could pass them to a peer. These are
//! memfds instead. An id names the creator's process, in whose `/proc` folder other guests look.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;

use libc::{IPC_PRIVATE, IPC_RMID, SHM_HUGETLB, SHM_RDONLY, SHM_REMAP, SHM_RND};
use rustix::io::{Errno, Result};
use rustix::mm::{MapFlags, ProtFlags};

use super::Request;
use crate::memory::layout::{PAGE, page_down};
use crate::memory::{MappedFile, Mapping, Place, READ_WRITE, sealed_memfd};
use crate::thread::Thread;

const NAME: &str = "verbring-shm-";
/// How many ids each process has. An id has 31 bits, and the process id takes up to 22 of them.
const PER_PROCESS: u32 = 1 << 9;

/// The program's segments that it has not removed, by id.
pub type Segments = HashMap<u32, File>;

/// The id of a segment, from the target of its link in `/proc/PID/fd`.
fn id_of(target: &Path) -> Option<u32> {
    let name = target.to_str()?.strip_prefix("/memfd:")?.strip_suffix(" (deleted)")?;
    name.strip_prefix(NAME)?.parse().ok()
}

/// The segments that a process holds. A removed one is among them while it is attached there.
fn held_by(process: u32) -> impl Iterator<Item = (u32, fs::DirEntry)> {
    let entries = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((id_of(&fs::read_link(entry.path()).ok()?)?, entry)))
}

fn open(id: u32) -> Result<File> {
    let (_, entry) = held_by(id / PER_PROCESS).find(|held| held.0 == id).ok_or(Errno::INVAL)?;
    File::options().read(true).write(true).open(entry.path()).map_err(|_| Errno::INVAL)
}

pub fn shmget(thread: &mut Thread, request: Request) -> Result<u64> {
    let [key, len, flags, ..] = request.args;
    if key as i32 != IPC_PRIVATE {
        return Err(Errno::NOSYS);
    }
    if flags as i32 & SHM_HUGETLB != 0 {
        return Err(Errno::NOMEM);
    }
    if len == 0 || len > thread.memory().size() {
        return Err(Errno::INVAL);
    }
    let mut segments = thread.process.segments.lock();
    let process = std::process::id();
    let taken: Vec<u32> = held_by(process).map(|(id, _)| id).collect();
    let mut ids = process * PER_PROCESS..(process + 1) * PER_PROCESS;
    let id = ids.find(|id| !taken.contains(id)).ok_or(Errno::NOSPC)?;
    let file = sealed_memfd(format!("{NAME}{id}"), len.next_multiple_of(PAGE));
    segments.insert(id, file.map_err(|_| Errno::NOMEM)?);
    Ok(id.into())
}

pub fn shmat(thread: &mut Thread, request: Request) -> Result<u64> {
    let [id, address, flags, ..] = request.args;
    let has = |flag: i32| flags as i32 & flag != 0;
    let place = match if has(SHM_RND) { page_down(address) } else { address } {
        0 => Place::Anywhere,
        address if address % PAGE != 0 => return Err(Errno::INVAL),
        address if has(SHM_REMAP) => Place::Replace(address),
        address => Place::Vacant(address),
    };
    let file = open(id as u32)?;
    let len = rustix::fs::fstat(&file)?.st_size as u64;
    let rights = if has(SHM_RDONLY) { ProtFlags::READ } else { READ_WRITE };
    let file = Some((file.as_fd(), 0));
    let mapped = thread.memory().map(Mapping { place, len, rights, flags: MapFlags::SHARED, file });
    mapped.map_err(|error| if error == Errno::EXIST { Errno::INVAL } else { error })
}

pub fn shmdt(thread: &mut Thread, request: Request) -> Result<u64> {
    let is_segment = |file: &MappedFile| file.path().is_some_and(|path| id_of(&path).is_some());
    thread.memory().unmap_file(request.args[0], is_segment).map(|()| 0)
}

pub fn shmctl(thread: &mut Thread, request: Request) -> Result<u64> {
    let id = request.args[0] as u32;
    let command = request.args[1] as i32;
    if command != IPC_RMID {
        return Err(Errno::INVAL);
    }
    // For another guest's segment this only checks the id. That segment goes when its creator ends.
    thread.process.segments.lock().remove(&id).map_or_else(|| open(id), Ok).map(|_| 0)
}
