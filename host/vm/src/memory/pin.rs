//! Keeping pages in place while a device uses them.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;
use rustix::mm::ProtFlags;
use vm_memory::{FileOffset, MmapRegion};

use super::Memory;
use super::layout::{USER_START, intersection, page_down, page_up};
use super::ram::populate_region;
use super::space::{Backing, Overlay};

/// Guest pages that are neither freed nor reused until this is dropped, whatever the guest unmaps.
pub struct Pinned {
    memory: Arc<Memory>,
    pages: Range<u64>,
    pieces: Vec<(Arc<MmapRegion>, usize, usize)>,
}

impl Pinned {
    /// The pinned bytes in order, each piece as a mapping, an offset into it and a length.
    ///
    /// Each mapping has its `file_offset()` and is never protected. It is the devices' view of
    /// RAM or, for a `MAP_SHARED` file, a mapping of that file.
    pub fn pieces(&self) -> &[(Arc<MmapRegion>, usize, usize)] {
        &self.pieces
    }

    pub(crate) fn new(
        memory: &Arc<Memory>,
        address: u64,
        len: u64,
        writable: bool,
    ) -> io::Result<Self> {
        let mut pinned = Self { memory: memory.clone(), pages: 0..0, pieces: Vec::new() };
        if len == 0 {
            return Ok(pinned);
        }
        let bytes = address..address.checked_add(len).ok_or(Errno::FAULT)?;
        let mut space = memory.space.write();
        if !space.allows(&bytes, if writable { ProtFlags::WRITE } else { ProtFlags::READ }) {
            return Err(Errno::FAULT.into());
        }
        let pages = page_down(bytes.start)..page_up(bytes.end)?;
        let parts: Vec<_> = space.parts(&pages).map(|(part, area)| (part, area.clone())).collect();
        let held = space.pins.overlapping(&pages);
        let held: Vec<_> =
            held.map(|(run, count)| (intersection(run, &pages), count + 1)).collect();
        space.pins.insert(pages.clone(), 1);
        space.pins.extend(held);
        pinned.pages = pages;
        drop(space);

        for (part, area) in parts {
            let (region, base, write) = match &area.backing {
                Backing::Overlay(overlay) => (map_file(overlay, &part)?, part.start, writable),
                _ => (memory.ram.devices.clone(), USER_START, true),
            };
            let span = |range: &Range<u64>| {
                ((range.start - base) as usize, (range.end - range.start) as usize)
            };
            let (offset, len) = span(&part);
            populate_region(&region, offset, len, write)?;
            memory.ram.populate(&part, write && area.rights.contains(ProtFlags::WRITE));
            let (offset, len) = span(&intersection(&part, &bytes));
            match pinned.pieces.last_mut() {
                Some((last, _, last_len)) if Arc::ptr_eq(last, &region) => *last_len += len,
                _ => pinned.pieces.push((region, offset, len)),
            }
        }
        Ok(pinned)
    }
}

fn map_file(overlay: &Overlay, pages: &Range<u64>) -> io::Result<Arc<MmapRegion>> {
    let offset =
        FileOffset::from_arc(overlay.file.clone(), pages.start.wrapping_add(overlay.shift));
    let len = (pages.end - pages.start) as usize;
    let map = |rights| MmapRegion::build(Some(offset.clone()), len, rights, libc::MAP_SHARED);
    // A file that is open for writing may still be sealed against it.
    let writable = fcntl_getfl(&overlay.file)?.contains(OFlags::RDWR);
    let region = writable.then(|| map(libc::PROT_READ | libc::PROT_WRITE).ok()).flatten();
    let region = region.or_else(|| map(libc::PROT_READ).ok());
    Ok(Arc::new(region.ok_or(Errno::FAULT)?))
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.pages.is_empty() {
            return;
        }
        let mut space = self.memory.space.write();
        let held = space.pins.overlapping(&self.pages).filter(|(_, count)| **count > 1);
        let held: Vec<_> =
            held.map(|(run, count)| (intersection(run, &self.pages), count - 1)).collect();
        space.pins.remove(self.pages.clone());
        space.pins.extend(held);
        for unmapped in space.areas.gaps(&self.pages).collect::<Vec<_>>() {
            // Pages that cannot be cleared just stay out of use.
            let _ = self.memory.free_unpinned(&mut space, &unmapped);
        }
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pinned").field("pages", &self.pages).finish_non_exhaustive()
    }
}
