//! The table of the address space: what is mapped where, and where a new mapping goes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rangemap::{RangeMap, RangeSet};
use rustix::io::{Errno, Result};
use rustix::mm::ProtFlags;

use super::files::{Files, MappedFile};
use super::frames::Frames;
use super::layout::{
    GIB, LARGE_PAGE, PAGE, THREAD_STACKS, USER_END, USER_START, intersection, length,
};
use super::prefault::Prefault;
use super::usage::{self, Usage};

/// Where a new mapping may go.
#[derive(Clone, Copy)]
pub enum Place {
    Anywhere,
    /// Below 4 GiB while there is room, and otherwise anywhere.
    Stack,
    Below4G,
    Below2G,
    /// At this address if it is free, otherwise anywhere.
    Near(u64),
    /// At this address, which must be free.
    Vacant(u64),
    /// At this address, in place of what is there.
    Replace(u64),
}

/// Asks for an address that is `offset` past a multiple of `unit`.
#[derive(Clone, Copy)]
pub struct Alignment {
    pub unit: u64,
    pub offset: u64,
}

impl Alignment {
    pub const PAGE: Self = Self { unit: PAGE, offset: 0 };

    /// The highest address with this alignment that is at most `address`.
    fn round_down(self, address: u64) -> Option<u64> {
        address.checked_sub(address.wrapping_sub(self.offset) % self.unit)
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Area {
    /// As the program asked for them.
    pub rights: ProtFlags,
    pub origin: Origin,
    /// Whether a core file may hold it. `MADV_DONTDUMP` clears this.
    pub is_dumpable: bool,
}

/// What the program mapped. A private page may since have moved to a frame.
#[derive(Clone, PartialEq, Eq)]
pub enum Origin {
    Anonymous,
    /// Memory that a device has reserved. The program cannot unmap or protect it.
    Reserved,
    File {
        file: Arc<MappedFile>,
        /// Adding this to an address, with wrap-around, gives the file offset.
        shift: u64,
        shared: bool,
    },
}

impl Area {
    pub fn new(rights: ProtFlags, origin: Origin) -> Self {
        Self { rights, origin, is_dumpable: true }
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.origin, Origin::File { shared: true, .. })
    }

    pub fn is_lent(&self) -> bool {
        matches!(&self.origin, Origin::File { file, .. } if file.is_lent.load(Relaxed))
    }

    pub fn is_writable(&self) -> bool {
        self.rights.contains(ProtFlags::WRITE)
    }

    /// Whether `RLIMIT_DATA` counts it.
    pub fn is_data(&self) -> bool {
        self.is_writable() && !self.is_shared()
    }

    /// Whether the program can read here and, if `write`, write.
    pub fn allows(&self, write: bool) -> bool {
        if write { self.is_writable() } else { !self.rights.is_empty() }
    }

    /// The same pages after a move by `distance`, wrapping.
    pub fn moved(mut self, distance: u64) -> Self {
        if let Origin::File { shift, .. } = &mut self.origin {
            *shift = shift.wrapping_sub(distance);
        }
        self
    }
}

pub struct Space {
    areas: RangeMap<u64, Area>,
    free: RangeSet<u64>,
    /// The runs of `free` that are large enough for a huge page. Aligned mappings leave many smaller
    /// gaps, which the search for a large mapping can skip this way.
    roomy: RangeSet<u64>,
    usable: RangeSet<u64>,
    size: u64,
    pub usage: Usage,
    /// From the end of the program to its break.
    pub heap: Range<u64>,
    /// The first thread's stack.
    pub stack: Range<u64>,
    pub frames: Frames,
    pub files: Files,
    pub prefault: Prefault,
}

/// Where mappings without an address start, going down.
pub fn default_top(size: u64) -> u64 {
    size.max(8 * GIB)
}

impl Space {
    pub fn new(size: u64, usable: RangeSet<u64>) -> Self {
        Self {
            areas: RangeMap::new(),
            free: usable.clone(),
            roomy: usable.clone(),
            usable,
            size,
            usage: Usage::new(size),
            heap: 0..0,
            stack: 0..0,
            frames: Frames::new(size),
            files: Files::default(),
            prefault: Prefault::default(),
        }
    }

    /// Chooses addresses for `len` bytes, a whole number of pages.
    pub fn place(&self, place: Place, len: u64, alignment: Alignment) -> Result<Range<u64>> {
        let at = |start: u64| start..start.saturating_add(len);
        let within = |set: &RangeSet<u64>, start| {
            set.get(&start).is_some_and(|run| at(start).end <= run.end)
        };
        let anywhere = [4 * GIB..default_top(self.size), 4 * GIB..USER_END];
        let zones = match place {
            Place::Vacant(start) | Place::Replace(start) if !within(&self.usable, start) => {
                return Err(Errno::NOMEM);
            }
            Place::Vacant(start) if !within(&self.free, start) => return Err(Errno::EXIST),
            Place::Replace(start) if self.is_reserved(&at(start)) => return Err(Errno::NOMEM),
            Place::Vacant(start) | Place::Replace(start) => return Ok(at(start)),
            Place::Near(hint) if within(&self.free, hint) => return Ok(at(hint)),
            Place::Near(_) | Place::Anywhere => anywhere.to_vec(),
            Place::Stack => [&THREAD_STACKS[..], &anywhere].concat(),
            Place::Below4G => [&THREAD_STACKS[..], &[USER_START..2 * GIB; 1]].concat(),
            Place::Below2G => vec![USER_START..2 * GIB; 1],
        };
        let candidates = if len < LARGE_PAGE { &self.free } else { &self.roomy };
        for zone in zones {
            // From the top down, which leaves the heap room to grow.
            for free in candidates.overlapping(&zone).rev() {
                let free = intersection(free, &zone);
                let start = free.end.checked_sub(len).and_then(|last| alignment.round_down(last));
                if let Some(start) = start.filter(|start| *start >= free.start) {
                    return Ok(at(start));
                }
            }
        }
        Err(Errno::NOMEM)
    }

    /// Fails unless the limits allow `area` at `range`, once `returned` is unmapped.
    pub fn check_limits(
        &self,
        range: &Range<u64>,
        area: &Area,
        returned: &Range<u64>,
    ) -> Result<()> {
        self.check_mapping_count()?;
        let mut after = self.usage;
        after.add(range, area);
        for (part, old) in self.parts(range).chain(self.parts(returned)) {
            after.subtract(&part, old);
        }
        after.check_growth(&self.usage, length(&self.stack))
    }

    /// Fails when the program has nearly all the mappings that the host allows a process.
    pub fn check_mapping_count(&self) -> Result<()> {
        // A run of frames can cut an area in two.
        usage::check_mapping_count(self.areas.len() + 2 * self.frames.run_count())
    }

    /// Adds an area at addresses that are free.
    pub fn insert(&mut self, range: Range<u64>, area: Area) {
        self.usage.add(&range, &area);
        self.free.remove(range.clone());
        self.roomy.remove(range.clone());
        for neighbour in [range.start - 1, range.end] {
            if let Some(run) = self.free.get(&neighbour).filter(|run| length(run) < LARGE_PAGE) {
                self.roomy.remove(run.clone());
            }
        }
        self.areas.insert(range, area);
    }

    /// Changes the rights of `part`, which lies in one area.
    pub fn set_rights(&mut self, part: Range<u64>, rights: ProtFlags) {
        let old = self.areas.get(&part.start).expect("a mapped part");
        let new = Area { rights, ..old.clone() };
        self.usage.subtract(&part, old);
        self.usage.add(&part, &new);
        self.areas.insert(part, new);
    }

    pub fn set_dumpable(&mut self, range: &Range<u64>, is_dumpable: bool) {
        for (part, area) in self.copied_parts(range) {
            self.areas.insert(part, Area { is_dumpable, ..area });
        }
    }

    pub fn remove(&mut self, range: &Range<u64>) {
        for (part, area) in self.copied_parts(range) {
            self.usage.subtract(&part, &area);
            self.free.insert(part.clone());
            let run = self.free.get(&part.start).filter(|run| length(run) >= LARGE_PAGE);
            self.roomy.extend(run.cloned());
            self.areas.remove(part);
        }
    }

    /// The whole area that holds `address`.
    pub fn area(&self, address: u64) -> Option<(&Range<u64>, &Area)> {
        self.areas.get_key_value(&address)
    }

    /// The mapped parts of `range`, in order.
    pub fn parts<'a>(
        &'a self,
        range: &'a Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, &'a Area)> {
        let overlapping = self.areas.overlapping(range);
        overlapping
            .map(|(whole, area)| (intersection(whole, range), area))
            .filter(|(part, _)| !part.is_empty())
    }

    /// [`Self::parts`], for a caller that changes the table as it goes.
    pub fn copied_parts(&self, range: &Range<u64>) -> Vec<(Range<u64>, Area)> {
        self.parts(range).map(|(part, area)| (part, area.clone())).collect()
    }

    pub fn mapped_in(&self, range: &Range<u64>) -> u64 {
        self.parts(range).map(|(part, _)| length(&part)).sum()
    }

    /// Whether the program can read all of `range` and, if `write`, write it.
    pub fn allows(&self, range: &Range<u64>, write: bool) -> bool {
        let allowed = self.parts(range).filter(|(_, area)| area.allows(write));
        allowed.map(|(part, _)| length(&part)).sum::<u64>() == length(range)
    }

    pub fn is_reserved(&self, range: &Range<u64>) -> bool {
        self.parts(range).any(|(_, area)| area.origin == Origin::Reserved)
    }
}

#[cfg(test)]
mod tests {
    use super::super::layout::TIB;
    use super::*;

    fn space() -> Space {
        Space::new(8 * GIB, RangeSet::from_iter(Some(USER_START..TIB)))
    }

    #[test]
    fn each_placement_respects_its_limit() {
        let end = |place, len| space().place(place, len, Alignment::PAGE).map(|range| range.end);
        assert_eq!(end(Place::Anywhere, PAGE), Ok(8 * GIB));
        assert_eq!(end(Place::Anywhere, 5 * GIB), Ok(TIB));
        assert_eq!(end(Place::Stack, PAGE), Ok(THREAD_STACKS[0].end));
        assert_eq!(end(Place::Stack, 2 * GIB), Ok(8 * GIB));
        assert_eq!(end(Place::Below4G, 2 * GIB), Err(Errno::NOMEM));
        assert_eq!(end(Place::Below2G, PAGE), Ok(2 * GIB));
        assert_eq!(end(Place::Near(GIB), PAGE), Ok(GIB + PAGE));
        assert_eq!(end(Place::Near(TIB), PAGE), Ok(8 * GIB));
        for outside in [0, TIB, PAGE.wrapping_neg()] {
            assert_eq!(end(Place::Replace(outside), PAGE), Err(Errno::NOMEM));
        }
    }

    #[test]
    fn a_placement_keeps_its_alignment() {
        let alignment = Alignment { unit: LARGE_PAGE, offset: PAGE };
        let start = space().place(Place::Anywhere, LARGE_PAGE, alignment).unwrap().start;
        assert_eq!(start, 8 * GIB - 2 * LARGE_PAGE + PAGE);
    }

    #[test]
    fn replaced_bytes_count_once() {
        let mut space = space();
        let area = Area::new(ProtFlags::READ, Origin::Anonymous);
        space.insert(8 * GIB..15 * GIB, area.clone());
        let check = |range, returned| space.check_limits(&range, &area, &returned);
        assert_eq!(check(8 * GIB..16 * GIB, 0..0), Ok(()));
        assert_eq!(check(8 * GIB..17 * GIB, 0..0), Err(Errno::NOMEM));
        assert_eq!(check(16 * GIB..24 * GIB, 8 * GIB..15 * GIB), Ok(()));
    }

    #[test]
    fn a_large_mapping_finds_a_hole_that_has_grown_large() {
        let mut space = space();
        let area = Area::new(ProtFlags::READ, Origin::Anonymous);
        space.insert(7 * GIB..8 * GIB - PAGE, area);
        let end =
            |space: &Space| space.place(Place::Anywhere, LARGE_PAGE, Alignment::PAGE).unwrap().end;
        space.remove(&(7 * GIB + LARGE_PAGE..7 * GIB + LARGE_PAGE + PAGE));
        assert_eq!(end(&space), 7 * GIB);
        space.remove(&(7 * GIB + PAGE..7 * GIB + LARGE_PAGE));
        assert_eq!(end(&space), 7 * GIB + LARGE_PAGE + PAGE);
    }
}
