//! Memory that devices put into the guest, and how they learn that pinned memory changes.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::fstat;
use rustix::io::{Errno, Result};
use rustix::mm::MapFlags;
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap, GuestRegionMmap};

use super::layout::{PAGE, USER_END, length, page_up};
use super::space::{Area, Origin, Place, Space};
use super::{Mapping, Memory, READ_WRITE};

pub type Watcher = Box<dyn Fn(Range<u64>) + Send + Sync>;

/// Zeroed pages that stay unbacked until they are used.
fn sparse(place: Place, len: u64) -> Mapping<'static> {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    Mapping { flags, ..Mapping::anonymous(place, len, READ_WRITE) }
}

impl Memory {
    /// Maps zeroed memory for a device, which stays for as long as the VM.
    pub fn reserve(&self, place: Place, len: u64) -> Result<u64> {
        let mut space = self.space.write();
        let range = self.map_locked(&mut space, sparse(place, page_up(len.max(1))?))?;
        space.remove(&range);
        space.insert(range.clone(), Area::new(READ_WRITE, Origin::Reserved));
        self.move_to_frames(&mut space, &range)?;
        Ok(range.start)
    }

    /// New mappings of all reserved memory.
    pub fn reserved(&self) -> GuestMemoryMmap {
        let space = self.space.read();
        let mut regions = Vec::new();
        for (part, area) in space.parts(&(0..USER_END)) {
            if area.origin != Origin::Reserved {
                continue;
            }
            for run in space.frames.runs(&part) {
                let address = GuestAddress(run.pages.start);
                let file = FileOffset::from_arc(self.frame_file.clone(), run.frames.start);
                let len = length(&run.pages) as usize;
                let region = GuestRegionMmap::from_range(address, len, Some(file));
                regions.push(region.expect("room to map reserved memory"));
            }
        }
        GuestMemoryMmap::from_regions(regions).unwrap_or_default()
    }

    /// Maps a device's file over anonymous memory that the program has set aside for it.
    pub fn lend_file(&self, range: &Range<u64>, file: &File, offset: u64) -> Result<()> {
        let mut space = self.space.write();
        let whole_pages = !range.is_empty() && (range.start | range.end).is_multiple_of(PAGE);
        let anonymous = space.parts(range).all(|(_, area)| area.origin == Origin::Anonymous);
        if !(whole_pages && anonymous && space.allows(range, true)) {
            return Err(Errno::FAULT);
        }
        let mapping = Mapping {
            flags: MapFlags::SHARED,
            file: Some((file.as_fd(), offset)),
            ..Mapping::anonymous(Place::Replace(range.start), length(range), READ_WRITE)
        };
        let entry = space.files.enter(file.as_fd(), &fstat(file)?);
        entry.is_lent.store(true, Relaxed);
        self.map_locked(&mut space, mapping)?;
        self.populate(range, true);
        Ok(())
    }

    /// Maps zeros wherever `lent` is still mapped in `range`.
    pub fn take_back_file(&self, range: &Range<u64>, lent: &File) -> Result<()> {
        if !(range.start | range.end).is_multiple_of(PAGE) {
            return Err(Errno::FAULT);
        }
        let status = fstat(lent)?;
        let mut space = self.space.write();
        for (part, area) in space.copied_parts(range) {
            if let Origin::File { file, .. } = &area.origin
                && (file.device, file.inode) == (status.st_dev, status.st_ino)
            {
                let zeros = sparse(Place::Replace(part.start), length(&part));
                self.map_locked(&mut space, Mapping { rights: area.rights, ..zeros })?;
            }
        }
        Ok(())
    }

    pub fn watch_pins(&self, watcher: Watcher) {
        *self.watcher.write() = Some(watcher);
    }

    /// Tells the watcher that `range` is about to change, if a pin could lie there.
    pub(super) fn announce_change(&self, space: &Space, range: &Range<u64>) {
        if let Some(watcher) = &*self.watcher.read()
            && (!space.frames.runs(range).is_empty()
                || space.parts(range).any(|(_, area)| area.is_shared()))
        {
            watcher(range.clone());
        }
    }
}
