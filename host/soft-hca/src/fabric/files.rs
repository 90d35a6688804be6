//! The files that hold a peer's registered memory, as this process maps them.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use verbring_host::hca::may_shrink;

use super::broker::{self, Access};

/// One of a peer's files, mapped in full. No descriptor is kept open for it.
pub struct PeerFile {
    /// Device and inode.
    pub id: (u64, u64),
    pub start: u64,
    pub len: u64,
    pub writable: bool,
    pub may_shrink: bool,
}

impl PeerFile {
    pub fn map(path: &Path) -> io::Result<Self> {
        let (file, writable) = match broker::open(path, Access::Write) {
            Ok(file) => (file, true),
            Err(_) => (broker::open(path, Access::Read)?, false),
        };
        // Check the seals before reading the length. In the other order, the file could shrink and
        // be sealed in between.
        let may_shrink = may_shrink(&file);
        let metadata = file.metadata()?;
        let rights = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        let len = metadata.len();
        let flags = libc::MAP_SHARED | libc::MAP_NORESERVE;
        // SAFETY: the kernel chooses the address, so the mapping replaces no existing memory.
        let start = unsafe {
            libc::mmap(std::ptr::null_mut(), len as usize, rights, flags, file.as_raw_fd(), 0)
        };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let id = (metadata.dev(), metadata.ino());
        let start = start.expose_provenance() as u64;
        Ok(Self { id, start, len, writable, may_shrink })
    }
}

impl Drop for PeerFile {
    fn drop(&mut self) {
        let start = std::ptr::with_exposed_provenance_mut(self.start as usize);
        // SAFETY: this is the range that `map` mapped. No span into it is still in use, because
        // `Spans` holds a reference to each file that its pieces lie in.
        unsafe { libc::munmap(start, self.len as usize) };
    }
}
