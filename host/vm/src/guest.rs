//! What devices may ask of the guest.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, io};

use kvm_ioctls::{IoEventAddress, NoDatamatch};
use parking_lot::Mutex;
use vmm_sys_util::eventfd::EventFd;

use crate::debug::Records;
use crate::descriptors::Descriptors;
use crate::memory::{Memory, Pinned, bytes_at};

/// A handle on the guest's memory and descriptors, usable from any thread at any time.
///
/// It keeps no device alive, so a device may hold one.
#[derive(Clone)]
pub struct Guest {
    pub(crate) memory: Arc<Memory>,
    pub(crate) descriptors: Arc<Descriptors>,
    pub(crate) syscalls: Arc<AtomicU64>,
    pub(crate) records: Arc<Mutex<Records>>,
}

impl Guest {
    /// Pins `len` bytes at `address`: they get memory now, and keep it until the result is dropped.
    /// Pins may overlap and be unaligned.
    ///
    /// Fails with EFAULT unless the guest may read all of them and, if `writable`, write them.
    pub fn pin(&self, address: u64, len: u64, writable: bool) -> io::Result<Pinned> {
        Ok(Pinned::backed(&self.memory, bytes_at(address, len)?, writable)?)
    }

    /// Pins `len` writable bytes, such as a ring, and maps them contiguously for the host. Their pages
    /// get memory only when they are touched.
    ///
    /// Also fails with EFAULT if they lie in a `MAP_SHARED` file that could shrink.
    pub fn share(&self, address: u64, len: u64) -> io::Result<Pinned> {
        Ok(Pinned::contiguous(&self.memory, bytes_at(address, len)?)?)
    }

    /// Calls `watcher` before the guest unmaps, replaces, discards, moves or protects a range that
    /// may hold pinned pages. It replaces any earlier watcher.
    ///
    /// No mapping changes during the call, which must not use this handle or drop a [`Pinned`].
    pub fn watch_pins(&self, watcher: impl Fn(Range<u64>) + Send + Sync + 'static) {
        self.memory.watch_pins(Box::new(watcher));
    }

    /// Maps `file` from `offset` on, shared and writable, over the `len` bytes at `address`.
    ///
    /// Fails with EFAULT unless those are whole pages of writable, private, anonymous memory.
    pub fn map_shared(&self, address: u64, len: u64, file: &File, offset: u64) -> io::Result<()> {
        Ok(self.memory.lend_file(&bytes_at(address, len)?, file, offset)?)
    }

    /// Undoes [`Guest::map_shared`]. Wherever `file` is still mapped in the range, the guest gets
    /// zeroed private pages.
    pub fn unmap_shared(&self, address: u64, len: u64, file: &File) -> io::Result<()> {
        Ok(self.memory.take_back_file(&bytes_at(address, len)?, file)?)
    }

    /// Copies from the guest, or fails with EFAULT where the guest could not read.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        Ok(self.memory.read_bytes(address, bytes)?)
    }

    /// Copies to the guest, or fails with EFAULT where the guest could not write.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        Ok(self.memory.write_bytes(address, bytes)?)
    }

    /// Whether the guest could write `len` bytes at `address`.
    pub fn is_writable(&self, address: u64, len: u64) -> bool {
        self.memory.allows(address, len, true)
    }

    /// Makes writes to `port` signal `new` in place of `old`, which was attached there.
    pub fn replace_eventfd(&self, port: u16, old: &EventFd, new: &EventFd) -> io::Result<()> {
        let address = IoEventAddress::Pio(port.into());
        self.memory.vm().unregister_ioevent(old, &address, NoDatamatch)?;
        Ok(self.memory.vm().register_ioevent(new, &address, NoDatamatch)?)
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
