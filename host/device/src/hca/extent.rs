//! Ranges of host memory, in the form in which an adapter gets them for registration.

use std::fs::File;
use std::sync::Arc;

use rustix::fs::{SealFlags, fcntl_get_seals};
use vm_memory::{FileOffset, MmapRegion};

/// Whether somebody can cut `file` short, so that touching a mapping of it raises `SIGBUS`.
pub fn may_shrink(file: &File) -> bool {
    !fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
}

/// A part of a host mapping, which it keeps alive.
#[derive(Clone)]
pub struct Extent {
    mapping: Arc<MmapRegion>,
    offset: usize,
    size: usize,
    guest_view: Option<u64>,
}

impl Extent {
    /// The `size` bytes at `offset`, if `mapping` has them.
    pub fn new(mapping: Arc<MmapRegion>, offset: usize, size: usize) -> Option<Self> {
        (offset.checked_add(size)? <= mapping.size()).then_some(Self {
            mapping,
            offset,
            size,
            guest_view: None,
        })
    }

    /// Records that the guest runs in this process's address space, and sees these bytes at
    /// `address`.
    #[must_use]
    pub fn with_guest_view(self, address: u64) -> Self {
        Self { guest_view: Some(address), ..self }
    }

    /// The address given to [`Extent::with_guest_view`]. The guest may map something else there at
    /// any time, so pass it only to the kernel and never dereference it.
    pub fn guest_view(&self) -> Option<u64> {
        self.guest_view
    }

    /// The host address of the first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ptr().wrapping_add(self.offset)
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether the mapping allows writing.
    pub fn is_writable(&self) -> bool {
        self.mapping.prot() & libc::PROT_WRITE != 0
    }

    /// Whether it lies in a file that [may shrink](may_shrink).
    pub fn may_shrink(&self) -> bool {
        self.mapping.file_offset().is_some_and(|place| may_shrink(place.file()))
    }

    /// The file and offset through which another process can reach the same bytes, if any.
    pub fn shared_file(&self) -> Option<FileOffset> {
        let file = self.mapping.file_offset()?;
        (self.mapping.flags() & libc::MAP_SHARED != 0)
            .then(|| FileOffset::from_arc(file.arc().clone(), file.start() + self.offset as u64))
    }
}
