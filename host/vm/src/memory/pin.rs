//! Keeping pages in place while a device uses them.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use rustix::io::Errno;
use rustix::mm::ProtFlags;
use vm_memory::{FileOffset, MmapRegion};

use super::Memory;
use super::layout::{USER_START, intersection, page_down, page_up};
use super::ram::populate_region;
use super::space::{Backing, Overlay};

/// Guest memory that is neither freed nor reused until this is dropped, whatever the guest unmaps
/// or maps in its place.
pub struct Pinned {
    memory: Arc<Memory>,
    frames: Vec<Range<u64>>,
    pieces: Vec<(Arc<MmapRegion>, usize, usize)>,
}

impl Pinned {
    /// The pinned bytes in order, each piece as a mapping, an offset into it and a length.
    ///
    /// Each mapping has its `file_offset()` and is never protected. It is a view of all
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
        let mut pinned = Self { memory: memory.clone(), frames: Vec::new(), pieces: Vec::new() };
        if len == 0 {
            return Ok(pinned);
        }
        let bytes = address..address.checked_add(len).ok_or(Errno::FAULT)?;
        let mut space = memory.space.write();
        if !space.allows(&bytes, if writable { ProtFlags::WRITE } else { ProtFlags::READ }) {
            return Err(Errno::FAULT.into());
        }
        let pages = page_down(bytes.start)..page_up(bytes.end)?;
        memory.unshare(&mut space, &pages)?;
        let mut runs = Vec::new();
        for (part, area) in space.parts(&pages) {
            match area.backing {
                Backing::Overlay(_) => runs.push((part, None, area.clone())),
                _ => runs.extend(
                    (space.frames(&part).into_iter())
                        .map(|(run, frames)| (run, Some(frames), area.clone())),
                ),
            }
        }
        pinned.frames = runs.iter().filter_map(|(_, frames, _)| frames.clone()).collect();
        pinned.frames.iter().for_each(|frames| space.hold(frames));
        drop(space);

        for (part, frames, area) in runs {
            let (region, first, write) = match &area.backing {
                Backing::Overlay(overlay) => (map_file(overlay, &part, writable)?, 0, writable),
                _ => {
                    (memory.ram.frames.clone(), frames.map_or(0, |at| at.start - USER_START), true)
                }
            };
            let span = |range: &Range<u64>| {
                ((first + range.start - part.start) as usize, (range.end - range.start) as usize)
            };
            let (offset, len) = span(&part);
            populate_region(&region, offset, len, write)?;
            memory.ram.populate(&part, write && area.rights.contains(ProtFlags::WRITE));
            let (offset, len) = span(&intersection(&part, &bytes));
            match pinned.pieces.last_mut() {
                Some((last, start, last_len))
                    if Arc::ptr_eq(last, &region) && *start + *last_len == offset =>
                {
                    *last_len += len
                }
                _ => pinned.pieces.push((region, offset, len)),
            }
        }
        Ok(pinned)
    }
}

fn map_file(overlay: &Overlay, pages: &Range<u64>, writable: bool) -> io::Result<Arc<MmapRegion>> {
    let offset =
        FileOffset::from_arc(overlay.file.clone(), pages.start.wrapping_add(overlay.shift));
    let len = (pages.end - pages.start) as usize;
    let map = |rights| MmapRegion::build(Some(offset.clone()), len, rights, libc::MAP_SHARED);
    // The file may be open for reading only, or have been sealed since the guest mapped it.
    let region = match map(libc::PROT_READ | libc::PROT_WRITE) {
        Err(_) if !writable => map(libc::PROT_READ),
        region => region,
    };
    Ok(Arc::new(region.map_err(|_| Errno::FAULT)?))
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let mut space = self.memory.space.write();
        for frames in &self.frames {
            // Frames that cannot be cleared just stay out of use.
            let _ = self.memory.let_go(&mut space, frames);
        }
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pinned").field("frames", &self.frames).finish_non_exhaustive()
    }
}
