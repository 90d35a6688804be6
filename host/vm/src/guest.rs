//! What devices may ask of the guest.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, io};

use crate::descriptors::Descriptors;
use crate::memory::{Memory, Pinned};

/// A handle on the guest's memory and descriptors, usable from any thread at any time.
///
/// It keeps no device alive, so a device may hold one.
#[derive(Clone)]
pub struct Guest {
    pub(crate) memory: Arc<Memory>,
    pub(crate) descriptors: Arc<Descriptors>,
    pub(crate) syscalls: Arc<AtomicU64>,
}

impl Guest {
    /// Backs `len` bytes at `address` and holds them in place. Pins may overlap and be unaligned.
    ///
    /// Fails with EFAULT unless the guest may read all of them and, if `writable`, write them.
    pub fn pin(&self, address: u64, len: u64, writable: bool) -> io::Result<Pinned> {
        Pinned::new(&self.memory, address, len, writable)
    }

    /// Duplicates one of the guest's descriptors, or fails with EBADF.
    pub fn duplicate_fd(&self, guest_fd: i32) -> io::Result<OwnedFd> {
        self.descriptors.get(guest_fd)?.as_fd().try_clone_to_owned()
    }

    /// Whether the calling vCPU thread has a signal to take, or must end, once it leaves a device.
    pub fn is_interrupted(&self) -> bool {
        crate::signal::host::is_parked()
    }

    /// How many exits the guest has made for system calls.
    pub fn syscall_exits(&self) -> u64 {
        self.syscalls.load(Ordering::Relaxed)
    }
}

impl fmt::Debug for Guest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guest").finish_non_exhaustive()
    }
}
