//! Changes to the address space: `mmap`, `munmap`, `mprotect`, `madvise` and `brk`.

use std::fs::File;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::fs::{self, FileType, Stat};
use rustix::io::{Errno, Result};
use rustix::mm::ProtFlags;

use super::layout::{PAGE, page_up, pages};
use super::space::{Area, Backing, Overlay, Place, Space};
use super::{Memory, READ_WRITE, errno};

/// Writable mappings up to this size are populated at once. Larger ones tend to stay sparse.
pub(super) const EAGER_MAPPING: u64 = 64 << 20;
/// The same for pages that `mprotect` opens, as when a malloc arena grows.
const EAGER_GROWTH: u64 = 1 << 20;

pub struct Mapping<'a> {
    pub place: Place,
    pub len: u64,
    pub rights: ProtFlags,
    pub source: Source<'a>,
    /// Whether to back the pages now. `None` leaves that to the mapping's size.
    pub populate: Option<bool>,
}

pub enum Source<'a> {
    Zero,
    SharedZero,
    /// Zeroed memory for a device.
    Reserved,
    /// At most `len` bytes of a file, then zeros.
    Copy {
        file: BorrowedFd<'a>,
        offset: u64,
        len: u64,
    },
    Shared {
        file: BorrowedFd<'a>,
        offset: u64,
    },
}

impl Mapping<'_> {
    pub fn zeroed(place: Place, len: u64, rights: ProtFlags) -> Self {
        Self { place, len, rights, source: Source::Zero, populate: None }
    }
}

fn is_dev_zero(status: &Stat) -> bool {
    FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice
        && status.st_rdev == fs::makedev(1, 5)
}

impl Memory {
    pub fn map(&self, mapping: Mapping) -> Result<u64> {
        let Mapping { place, len, rights, source, populate } = mapping;
        if len == 0 {
            return Err(Errno::INVAL);
        }
        let mut space = self.space.write();
        let range = space.place(place, page_up(len)?)?;
        self.activate(&range)?;
        let eager = len <= EAGER_MAPPING
            && rights.contains(ProtFlags::WRITE)
            && !matches!(source, Source::Shared { .. });
        let backing = match self.fill(&mut space, &range, rights, source) {
            Ok(backing) => backing,
            Err(error) => {
                // As on Linux, a failure may cost the program what it wanted to replace.
                self.release(&mut space, &range)?;
                self.ram.restore(&range)?;
                self.free_unheld(&mut space, &range)?;
                return Err(error);
            }
        };
        let write = rights.contains(ProtFlags::WRITE) && !matches!(backing, Backing::Overlay(_));
        space.free.remove(range.clone());
        space.areas.insert(range.clone(), Area { rights, backing });
        drop(space);
        if populate.unwrap_or(eager) {
            self.ram.populate(&range, write);
        }
        Ok(range.start)
    }

    /// Gives `range` its content and rights in the guest view.
    fn fill(
        &self,
        space: &mut Space,
        range: &Range<u64>,
        rights: ProtFlags,
        source: Source,
    ) -> Result<Backing> {
        let backing = match source {
            Source::Zero => Backing::Anonymous,
            Source::SharedZero => Backing::Kept,
            Source::Reserved => Backing::Reserved,
            Source::Copy { file, offset, len } => {
                self.load_file(space, range, rights, file, offset, len)?;
                return Ok(Backing::Kept);
            }
            // Each mapping of it is other memory, so a pin could not map it again.
            Source::Shared { file, .. } if is_dev_zero(&fs::fstat(file)?) => Backing::Kept,
            Source::Shared { file, offset } => {
                let file = Arc::new(File::from(file.try_clone_to_owned().map_err(errno)?));
                self.release(space, range)?;
                self.ram.overlay(range, rights, &file, offset)?;
                let shift = offset.wrapping_sub(range.start);
                return Ok(Backing::Overlay(Overlay { file, shift }));
            }
        };
        self.renew(space, range, rights)?;
        Ok(backing)
    }

    /// Replaces whatever lies in `range` with zeroed RAM. The caller must enter its area.
    fn renew(&self, space: &mut Space, range: &Range<u64>, rights: ProtFlags) -> Result<()> {
        self.release(space, range)?;
        space.free.remove(range.clone());
        self.avoid_held_frames(space, range)?;
        self.ram.protect(range, rights)
    }

    /// Shares the file's pages if it can, and otherwise copies them.
    fn load_file(
        &self,
        space: &mut Space,
        range: &Range<u64>,
        rights: ProtFlags,
        file: BorrowedFd,
        offset: u64,
        wanted: u64,
    ) -> Result<()> {
        let status = fs::fstat(file)?;
        let len = match FileType::from_raw_mode(status.st_mode) {
            FileType::RegularFile => wanted.min((status.st_size as u64).saturating_sub(offset)),
            _ if is_dev_zero(&status) => 0,
            _ => return Err(Errno::NODEV),
        };
        let (content, pages) =
            (range.start..range.start + len, range.start..range.start + page_up(len)?);
        self.renew(space, range, rights)?;
        let shares = !rights.contains(ProtFlags::WRITE) && wanted.is_multiple_of(PAGE);
        if !(shares && self.share(space, &pages, file, offset)?) {
            self.ram.protect(&pages, READ_WRITE)?;
            self.ram.populate(&pages, true);
            self.ram.read_file(&content, file, offset)?;
        }
        self.ram.protect(&pages, rights)?;
        if len <= EAGER_MAPPING {
            self.ram.populate(&pages, false);
        }
        Ok(())
    }

    pub fn unmap(&self, address: u64, len: u64) -> Result<()> {
        let range = pages(address, len).map_err(|_| Errno::INVAL)?;
        let mut space = self.space.write();
        if range.is_empty() || space.is_reserved(&range) {
            return Err(Errno::INVAL);
        }
        self.release(&mut space, &range)
    }

    /// Unmaps what is left of the shared file that starts at `address`, if it is `wanted`.
    pub fn unmap_file(&self, address: u64, wanted: impl Fn(&File) -> bool) -> Result<()> {
        let mut space = self.space.write();
        let backing = space.areas.get(&address).ok_or(Errno::INVAL)?.backing.clone();
        let whole = match &backing {
            Backing::Overlay(Overlay { file, shift })
                if address.wrapping_add(*shift) == 0 && wanted(file) =>
            {
                pages(address, fs::fstat(file)?.st_size as u64)?
            }
            _ => return Err(Errno::INVAL),
        };
        let parts = space.parts(&whole).filter(|(_, area)| area.backing == backing);
        let parts: Vec<_> = parts.map(|(part, _)| part).collect();
        parts.iter().try_for_each(|part| self.release(&mut space, part))
    }

    /// Unmaps whatever lies in `range`. Pinned frames are freed later, with their last pin.
    pub(super) fn release(&self, space: &mut Space, range: &Range<u64>) -> Result<()> {
        self.return_frames(space, range)?;
        self.drop_shared(space, range)?;
        let parts: Vec<_> = space.parts(range).map(|(part, area)| (part, area.clone())).collect();
        for (part, area) in parts {
            match area.backing {
                Backing::Overlay(_) => self.ram.restore(&part)?,
                _ => self.ram.protect(&part, ProtFlags::empty())?,
            }
            space.areas.remove(part.clone());
            self.free_unheld(space, &part)?;
        }
        Ok(())
    }

    pub fn protect(&self, address: u64, len: u64, rights: ProtFlags) -> Result<()> {
        let range = pages(address, len)?;
        let mut space = self.space.write();
        if !space.allows(&range, ProtFlags::empty()) {
            return Err(Errno::NOMEM);
        }
        if space.is_reserved(&range) {
            return Err(Errno::ACCESS);
        }
        if rights.contains(ProtFlags::WRITE) {
            self.unshare(&mut space, &range)?;
        }
        let parts: Vec<_> = space.parts(&range).map(|(part, area)| (part, area.clone())).collect();
        for (part, old) in parts {
            self.ram.protect(&part, rights)?;
            let opened = old.rights.is_empty() && rights.contains(ProtFlags::WRITE);
            if opened && old.backing == Backing::Anonymous && len <= EAGER_GROWTH {
                self.ram.populate(&part, true);
            }
            space.areas.insert(part, Area { rights, ..old });
        }
        Ok(())
    }

    /// Clears the anonymous pages of a range.
    pub fn discard(&self, address: u64, len: u64) -> Result<()> {
        let range = pages(address, len)?;
        let mut space = self.space.write();
        let parts = space.parts(&range).filter(|(_, area)| area.backing == Backing::Anonymous);
        for (part, area) in parts.map(|(part, area)| (part, area.clone())).collect::<Vec<_>>() {
            if space.has_plain_frames(&part) {
                self.ram.punch(&part)?;
            } else {
                let renewed = self.renew(&mut space, &part, area.rights);
                space.areas.insert(part, area);
                renewed?;
            }
        }
        if space.allows(&range, ProtFlags::empty()) { Ok(()) } else { Err(Errno::NOMEM) }
    }

    /// Backs the writable pages of `range`.
    pub fn populate(&self, range: Range<u64>) {
        self.space.read().parts(&range).for_each(|(part, _)| self.ram.populate(&part, true));
    }

    pub fn start_heap(&self, address: u64) {
        *self.heap.lock() = address..address;
    }

    /// Moves the program's break if it can, and returns where the break is.
    pub fn set_break(&self, wanted: u64) -> u64 {
        let mut heap = self.heap.lock();
        let resize = || match (page_up(heap.end)?, page_up(wanted)?) {
            (old, new) if new > old => {
                self.map(Mapping::zeroed(Place::Vacant(old), new - old, READ_WRITE)).map(drop)
            }
            (old, new) if new < old => self.unmap(new, old - new),
            _ => Ok(()),
        };
        if wanted >= heap.start && resize().is_ok() {
            heap.end = wanted;
        }
        heap.end
    }
}
