//! Guest memory that is backed by a shared file. Peer processes can map it, and the direct path's
//! inboxes can be mapped over parts of it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use vm_memory::{
    Address, FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion,
    MmapRegion,
};

use crate::{Mapper, Mapping};

/// `len` bytes of guest memory that every adapter can use in full: a sparse memory file that cannot
/// shrink, mapped shared.
pub fn shared_ram(len: usize) -> io::Result<MmapRegion> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create("verbring-ram", flags)?);
    file.set_len(len as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK)?;
    MmapRegion::from_file(FileOffset::new(file, 0), len).map_err(io::Error::other)
}

/// The [`Mapper`] for guest memory whose regions are shared mappings of files, as from
/// [`shared_ram`].
#[derive(Clone)]
pub struct Overlay(pub GuestMemoryMmap);

struct Undo(Overlay, u64, u64);

impl Overlay {
    /// Maps the file and offset in `with` over a range of guest memory. With `None`, it restores
    /// the range's original mapping.
    fn replace(&self, address: u64, len: u64, with: Option<(&File, u64)>) -> io::Result<()> {
        let region =
            self.0.find_region(GuestAddress(address)).ok_or(io::ErrorKind::InvalidInput)?;
        let within = address - region.start_addr().raw_value();
        let own = region.file_offset().filter(|_| len <= region.len() - within);
        let own = own.ok_or(io::ErrorKind::InvalidInput)?;
        let (file, offset) = with.unwrap_or((own.file(), own.start() + within));
        let start = region.as_ptr().wrapping_add(within as usize).cast();
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        // SAFETY: the range was checked to lie within one region of guest memory. The host reaches
        // that only through raw pointers and atomics, so `MAP_FIXED` replaces no ordinary Rust
        // data.
        let mapped = unsafe {
            libc::mmap(start, len as usize, rights, flags, file.as_raw_fd(), offset as i64)
        };
        if mapped == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

impl Mapper for Overlay {
    fn map(&self, address: u64, len: u64, file: &Arc<File>, offset: u64) -> io::Result<Mapping> {
        self.replace(address, len, Some((file, offset)))?;
        Ok(Box::new(Undo(self.clone(), address, len)))
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        self.0.replace(self.1, self.2, None).expect("the range was mapped before");
    }
}
