//! The host's number for each of the guest's descriptors, where other runners can read it.
//!
//! UCX shares memory by having a peer open `/proc/PID/fd/N`. That folder has the runner's numbers,
//! so the peer's runner looks `N` up here first. The table is a memfd, which it finds in that folder.

use std::fs::{self, File};
use std::io;
use std::os::fd::RawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering;

use rustix::io::{Errno, Result};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

use crate::memory::sealed_memfd;

const NAME: &str = "verbring-descriptors";
/// One more than the highest number that a guest can have.
pub const MAX_DESCRIPTORS: u64 = 1 << 20;

/// For each number of the guest's, a `u32`: one more than the host's number, or zero.
pub struct Published(MmapRegion);

impl Published {
    pub fn new() -> io::Result<Self> {
        let file = FileOffset::new(sealed_memfd(NAME, 4 * MAX_DESCRIPTORS)?, 0);
        MmapRegion::from_file(file, 4 * MAX_DESCRIPTORS as usize)
            .map(Self)
            .map_err(io::Error::other)
    }

    pub fn set(&self, number: i32, host: Option<RawFd>) {
        let entry = host.map_or(0, |host| host as u32 + 1);
        // Only an inherited descriptor can lie past the end, and peers then fail to open it.
        let _ = self.0.as_volatile_slice().store(entry, 4 * number as usize, Ordering::Release);
    }
}

/// The host's number for the descriptor `number` of another process. If that process is not a
/// runner, the two are the same.
pub fn host_number(process: u32, number: u32) -> Result<u32> {
    let link = format!("/memfd:{NAME} (deleted)");
    let entries = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    let mut paths = entries.map(|entry| entry.path());
    let table = paths.find(|path| fs::read_link(path).is_ok_and(|target| target == *link));
    let Some(table) = table else { return Ok(number) };
    let mut entry = [0; 4];
    let read =
        File::open(table).and_then(|file| file.read_exact_at(&mut entry, 4 * u64::from(number)));
    read.ok().and(u32::from_ne_bytes(entry).checked_sub(1)).ok_or(Errno::NOENT)
}
