//! Guest memory: one sparse file, so that adapters in other processes can reach it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;
use rangemap::RangeSet;
use rustix::fs::{FallocateFlags, fallocate};
use verbring_guest::Extent;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestRegionMmap};

const PAGE: usize = 4 << 10;
const BASE: u64 = 1 << 20;
const LEN: usize = 3 << 30;

pub struct Ram {
    pub memory: GuestMemoryMmap,
    file: Arc<File>,
    /// The host address of the first byte.
    start: usize,
    free: Mutex<RangeSet<usize>>,
}

impl Ram {
    pub fn new() -> io::Result<Self> {
        let mapping = verbring_host::shared_ram(LEN)?;
        let file = mapping.file_offset().expect("shared memory has a file").arc().clone();
        let region =
            GuestRegionMmap::new(mapping, GuestAddress(BASE)).expect("it ends below 4 GiB");
        let memory = GuestMemoryMmap::from_regions(vec![region]).map_err(io::Error::other)?;
        let start = memory.get_host_address(GuestAddress(BASE)).map_err(io::Error::other)?;
        let free = Mutex::new(std::iter::once(0..LEN).collect());
        Ok(Self { memory, file, start: start.expose_provenance(), free })
    }

    pub fn allocate(&self, len: usize) -> Option<NonNull<u8>> {
        let mut free = self.free.lock();
        let offset = free.iter().find(|run| run.len() >= len)?.start;
        free.remove(pages(offset, len));
        NonNull::new(std::ptr::with_exposed_provenance_mut(self.start + offset))
    }

    pub fn free(&self, start: NonNull<u8>, len: usize) {
        let pages = pages(start.addr().get() - self.start, len);
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // Punching a hole zeroes the pages. If that fails they are never reused, because `allocate`
        // must return zeroed memory.
        if fallocate(&self.file, punch, pages.start as u64, pages.len() as u64).is_ok() {
            self.free.lock().insert(pages);
        }
    }

    pub fn translate(&self, address: usize, len: usize) -> Option<Extent> {
        let offset = address.checked_sub(self.start).filter(|offset| *offset < LEN)?;
        Some(Extent { address: BASE + offset as u64, len: len.min(LEN - offset) as u64 })
    }
}

fn pages(offset: usize, len: usize) -> Range<usize> {
    offset..offset + len.max(1).next_multiple_of(PAGE)
}
