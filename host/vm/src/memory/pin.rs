//! Keeping pages in place while a device uses them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use rustix::fs::{SealFlags, fcntl_get_seals};
use rustix::io::{Errno, Result};
use vm_memory::{FileOffset, MmapRegion};

use super::Memory;
use super::files::MappedFile;
use super::host::{advise_region, join};
use super::layout::{length, page_down, page_up, shifted};
use super::prefault::populating;
use super::space::Origin;

/// Guest memory that is neither freed nor reused until this is dropped, whatever the guest unmaps
/// or maps in its place.
pub struct Pinned {
    memory: Arc<Memory>,
    frames: Vec<Range<u64>>,
    pieces: Vec<(Arc<MmapRegion>, usize, usize)>,
    files: Vec<Arc<MappedFile>>,
}

impl Pinned {
    /// The pinned bytes in order, each piece as a mapping, an offset into it and a length.
    /// The program's `mprotect` affects none of these mappings. Each one from
    /// [`Guest::pin`](crate::Guest::pin) has a `file_offset()`: it maps the file of all frames or,
    /// for a `MAP_SHARED` mapping, the program's file.
    pub fn pieces(&self) -> &[(Arc<MmapRegion>, usize, usize)] {
        &self.pieces
    }

    /// Pins bytes and backs them with memory.
    pub(crate) fn backed(memory: &Arc<Memory>, bytes: Range<u64>, writable: bool) -> Result<Self> {
        let mut pinned = Self::whole_pages(memory, &bytes, writable)?;
        for (region, offset, len) in &pinned.pieces {
            let write = writable || Arc::ptr_eq(region, &memory.frame_view);
            let pages = *offset as u64..(offset + len) as u64;
            match advise_region(region, &pages, populating(write)) {
                // Linux before 5.14 cannot do this in advance.
                Ok(()) | Err(Errno::INVAL) => {}
                Err(error) => return Err(error),
            }
        }
        if !bytes.is_empty() {
            memory.populate(&(page_down(bytes.start)..page_up(bytes.end)?), writable);
        }
        pinned.trim(&bytes);
        Ok(pinned)
    }

    /// Pins writable bytes as one contiguous piece, and gives them no memory yet. They must not lie in
    /// a file that could shrink, since the host would then fault on them.
    pub(crate) fn contiguous(memory: &Arc<Memory>, bytes: Range<u64>) -> Result<Self> {
        let mut pinned = Self::whole_pages(memory, &bytes, true)?;
        let mut runs = Vec::new();
        for (region, offset, len) in &pinned.pieces {
            let file = region.file_offset().expect("every piece shows a file");
            if !fcntl_get_seals(file.file()).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
                return Err(Errno::FAULT);
            }
            let start = FileOffset::from_arc(file.arc().clone(), file.start() + *offset as u64);
            runs.push((start, *len as u64));
        }
        if runs.len() > 1 {
            let region = join(&runs)?;
            let len = region.size();
            pinned.pieces = vec![(Arc::new(region), 0, len)];
        }
        pinned.trim(&bytes);
        Ok(pinned)
    }

    fn whole_pages(memory: &Arc<Memory>, bytes: &Range<u64>, writable: bool) -> Result<Self> {
        // Declared before the guard, because dropping it takes the lock.
        let mut pinned = Self {
            memory: memory.clone(),
            frames: Vec::new(),
            pieces: Vec::new(),
            files: Vec::new(),
        };
        if bytes.is_empty() {
            return Ok(pinned);
        }
        let mut space = memory.space.write();
        if !space.allows(bytes, writable) {
            return Err(Errno::FAULT);
        }
        let pages = page_down(bytes.start)..page_up(bytes.end)?;
        memory.move_to_frames(&mut space, &pages)?;
        for (part, area) in space.copied_parts(&pages) {
            if let Origin::File { file, shift, shared: true } = &area.origin {
                let offsets = shifted(&part, *shift);
                let region = match map_file(file, &offsets, area.is_writable()) {
                    // The file may have been sealed since the guest mapped it.
                    Err(_) if !writable => map_file(file, &offsets, false),
                    region => region,
                };
                pinned.append(region?, 0..length(&part));
                pinned.files.push(file.clone());
            }
            for run in space.frames.runs(&part) {
                space.frames.hold(&run.frames);
                pinned.frames.push(run.frames.clone());
                pinned.append(memory.frame_view.clone(), run.frames);
            }
        }
        Ok(pinned)
    }

    fn append(&mut self, region: Arc<MmapRegion>, offsets: Range<u64>) {
        let offset = offsets.start as usize;
        let len = length(&offsets) as usize;
        if let Some((last, last_offset, last_len)) = self.pieces.last_mut()
            && Arc::ptr_eq(last, &region)
            && *last_offset + *last_len == offset
        {
            *last_len += len;
        } else {
            self.pieces.push((region, offset, len));
        }
    }

    /// Shortens the first and the last piece, which cover whole pages, to exactly `bytes`.
    fn trim(&mut self, bytes: &Range<u64>) {
        let total: usize = self.pieces.iter().map(|(_, _, len)| len).sum();
        let lead = (bytes.start - page_down(bytes.start)) as usize;
        if let Some((_, _, len)) = self.pieces.last_mut() {
            *len -= total - lead - length(bytes) as usize;
        }
        if let Some((_, offset, len)) = self.pieces.first_mut() {
            *offset += lead;
            *len -= lead;
        }
    }
}

fn map_file(file: &MappedFile, offsets: &Range<u64>, write: bool) -> Result<Arc<MmapRegion>> {
    let start = FileOffset::from_arc(file.open(write)?, offsets.start);
    let rights = if write { libc::PROT_READ | libc::PROT_WRITE } else { libc::PROT_READ };
    let region = MmapRegion::build(Some(start), length(offsets) as usize, rights, libc::MAP_SHARED);
    Ok(Arc::new(region.map_err(|_| Errno::FAULT)?))
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let mut space = self.memory.space.write();
        for frames in &self.frames {
            self.memory.let_go(&mut space, frames);
        }
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pinned").field("frames", &self.frames).finish_non_exhaustive()
    }
}
