//! `mmap`, `munmap` and `mprotect`. The host kernel does the work, and `space` records the result.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, FileType, Stat};
use rustix::io::{Errno, Result};
use rustix::mm::{MapFlags, ProtFlags};

use super::Memory;
use super::files::{MappedFile, sealed_memfd};
use super::layout::{LARGE_PAGE, MIB, USER_END, intersection, length, page_up, pages};
use super::prefault::alignment_for;
use super::space::{Alignment, Area, Origin, Place, Space};

/// Segments of a program or library up to this size are populated when they are mapped.
const SMALL_SEGMENT: u64 = 4 * MIB;

#[derive(Clone, Copy)]
pub struct Mapping<'a> {
    pub place: Place,
    pub len: u64,
    pub rights: ProtFlags,
    /// As for `mmap`, apart from those that the other fields stand for.
    pub flags: MapFlags,
    /// With the offset. Without a file, the mapping is anonymous.
    pub file: Option<(BorrowedFd<'a>, u64)>,
}

impl Mapping<'_> {
    pub fn anonymous(place: Place, len: u64, rights: ProtFlags) -> Self {
        Self { place, len, rights, flags: MapFlags::PRIVATE, file: None }
    }

    fn is_shared(&self) -> bool {
        self.flags.contains(MapFlags::SHARED)
    }

    /// Whether this is anonymous memory that the program will probably use.
    fn is_dense(&self) -> bool {
        let sparse = MapFlags::NORESERVE | MapFlags::STACK | MapFlags::GROWSDOWN;
        self.file.is_none()
            && self.rights.contains(ProtFlags::WRITE)
            && !self.flags.intersects(sparse)
    }
}

fn is_dev_zero(status: &Stat) -> bool {
    FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice
        && status.st_rdev == fs::makedev(1, 5)
}

/// The size of the pages of a file in hugetlbfs.
fn huge_page_size(file: BorrowedFd, status: &Stat) -> Option<u64> {
    let size = status.st_blksize as u64;
    (size >= LARGE_PAGE && fs::fstatfs(file).ok()?.f_type == libc::HUGETLBFS_MAGIC).then_some(size)
}

impl Memory {
    pub fn map(&self, mapping: Mapping) -> Result<u64> {
        if mapping.len == 0 {
            return Err(Errno::INVAL);
        }
        let mut mapping = Mapping { len: page_up(mapping.len)?, ..mapping };
        let huge = mapping.flags.contains(MapFlags::HUGETLB);
        if mapping.len > self.size || (huge && mapping.file.is_none()) {
            return Err(Errno::NOMEM);
        }
        if let Some((file, _)) = mapping.file
            && !huge
            && is_dev_zero(&fs::fstat(file)?)
        {
            mapping.file = None;
        }
        // Shared anonymous memory needs a file that a device can map too.
        let zeros;
        if mapping.file.is_none() && mapping.is_shared() {
            zeros = sealed_memfd("verbring-shared", mapping.len).map_err(|_| Errno::NOMEM)?;
            mapping.file = Some((zeros.as_fd(), 0));
        }
        let range = self.map_locked(&mut self.space.write(), mapping)?;

        // The dynamic loader marks its mappings with DENYWRITE.
        let is_segment =
            mapping.flags.contains(MapFlags::DENYWRITE) && mapping.len <= SMALL_SEGMENT;
        if is_segment || mapping.flags.contains(MapFlags::POPULATE) {
            self.populate(
                &range,
                mapping.rights.contains(ProtFlags::WRITE) && !mapping.is_shared(),
            );
        }
        Ok(range.start)
    }

    pub(super) fn map_locked(&self, space: &mut Space, mapping: Mapping) -> Result<Range<u64>> {
        let mut len = mapping.len;
        let mut alignment = if mapping.is_dense() { alignment_for(len) } else { Alignment::PAGE };
        let status = mapping.file.map(|(file, _)| fs::fstat(file)).transpose()?;
        let file = mapping.file.zip(status);
        if let Some(unit) = file.and_then(|((file, _), status)| huge_page_size(file, &status)) {
            len = len.next_multiple_of(unit);
            alignment = Alignment { unit, offset: 0 };
        }
        let range = space.place(mapping.place, len, alignment)?;
        let origin = match file {
            None => Origin::Anonymous,
            Some(((file, offset), status)) => Origin::File {
                file: space.files.enter(file, &status),
                shift: offset.wrapping_sub(range.start),
                shared: mapping.is_shared(),
            },
        };
        let area = Area::new(mapping.rights, origin);
        space.check_limits(&range, &area, &(0..0))?;
        self.announce_change(space, &range);
        let flags = mapping.flags.difference(MapFlags::POPULATE);
        if let Err(error) = self.host.map(&range, mapping.rights, flags, mapping.file) {
            self.forget_lost(space, &range);
            return Err(error);
        }
        self.forget(space, &range);
        space.insert(range.clone(), area);
        if mapping.is_dense() {
            self.prepare(space, &range);
        }
        Ok(range)
    }

    pub fn unmap(&self, address: u64, len: u64) -> Result<()> {
        let range = pages(address, len).map_err(|_| Errno::INVAL)?;
        let mut space = self.space.write();
        if range.is_empty() || range.end > USER_END || space.is_reserved(&range) {
            return Err(Errno::INVAL);
        }
        self.release(&mut space, &range)
    }

    /// Unmaps everything but reserved memory, as for a new program.
    pub fn unmap_program(&self) -> Result<()> {
        let mut space = self.space.write();
        for (part, area) in space.copied_parts(&(0..USER_END)) {
            if area.origin != Origin::Reserved {
                self.release(&mut space, &part)?;
            }
        }
        space.stack = 0..0;
        space.prefault = Default::default();
        Ok(())
    }

    /// Unmaps what is left of the shared file that starts at `address`, if it is `wanted`.
    pub fn unmap_file(&self, address: u64, wanted: impl Fn(&MappedFile) -> bool) -> Result<()> {
        let mut space = self.space.write();
        let origin = space.area(address).ok_or(Errno::INVAL)?.1.origin.clone();
        match &origin {
            Origin::File { file, shift, shared: true }
                if address.wrapping_add(*shift) == 0 && wanted(file) => {}
            _ => return Err(Errno::INVAL),
        }
        for (part, area) in space.copied_parts(&(address..USER_END)) {
            if area.origin == origin {
                self.release(&mut space, &part)?;
            }
        }
        Ok(())
    }

    /// Unmaps whatever lies in `range`. Pinned frames are freed later, with their last pin.
    pub(super) fn release(&self, space: &mut Space, range: &Range<u64>) -> Result<()> {
        self.announce_change(space, range);
        space.prefault.before_unmapping(&self.host, range);
        for usable in self.host.usable.overlapping(range) {
            let part = intersection(usable, range);
            if !part.is_empty() {
                self.host.unmap(&part)?;
                self.forget(space, &part);
            }
        }
        Ok(())
    }

    /// Takes `range` out of the table, once the host has unmapped or replaced it.
    pub(super) fn forget(&self, space: &mut Space, range: &Range<u64>) {
        space.remove(range);
        self.release_frames(space, range);
    }

    /// Updates the table after a failed host call, which may have unmapped what it was to replace.
    pub(super) fn forget_lost(&self, space: &mut Space, range: &Range<u64>) {
        for (part, _) in space.copied_parts(range) {
            if !self.host.is_mapped(&part) {
                let _ = self.host.unmap(&part);
                self.forget(space, &part);
            }
        }
    }

    /// Gives the host's mapping of `part` the `rights` that the table has for it again.
    pub(super) fn recover(&self, space: &mut Space, part: &Range<u64>, rights: ProtFlags) {
        if self.host.protect(part, rights).is_err() {
            // The runner must not touch pages whose rights it does not know.
            space.set_rights(part.clone(), ProtFlags::empty());
            self.forget_lost(space, part);
        }
    }

    /// As on Linux, a call that fails at a hole or at a refused page has changed the pages before it.
    pub fn protect(&self, address: u64, len: u64, rights: ProtFlags) -> Result<()> {
        let range = pages(address, len)?;
        let mut space = self.space.write();
        let mut reached = range.start;
        for (part, old) in space.copied_parts(&range) {
            if part.start != reached {
                break;
            }
            if old.origin == Origin::Reserved {
                return Err(Errno::ACCESS);
            }
            space.check_limits(&part, &Area { rights, ..old.clone() }, &(0..0))?;
            self.announce_change(&space, &part);
            if let Err(error) = self.host.protect(&part, rights) {
                self.recover(&mut space, &part, old.rights);
                return Err(error);
            }
            space.set_rights(part.clone(), rights);
            // A `malloc` arena grows by making a little more of itself writable, and then uses that.
            // A larger range is often a stack, most of which stays untouched.
            let opened = old.rights.is_empty() && rights.contains(ProtFlags::WRITE);
            if opened && old.origin == Origin::Anonymous && length(&range) <= MIB {
                self.prepare(&mut space, &part);
            }
            reached = part.end;
        }
        if reached == range.end { Ok(()) } else { Err(Errno::NOMEM) }
    }
}
