//! The books of the address space: what is mapped, pinned and free.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use rangemap::{RangeMap, RangeSet};
use rustix::io::{Errno, Result};
use rustix::mm::ProtFlags;

use super::layout::{GIB, HOLE, USER_START, intersection, page_down};

/// Where a new mapping may go.
#[derive(Clone, Copy)]
pub enum Place {
    Anywhere,
    Below4G,
    Below2G,
    /// At this address if it is free, otherwise anywhere.
    Near(u64),
    /// At this address, which must be free.
    Vacant(u64),
    /// At this address, in place of what is there.
    Replace(u64),
}

#[derive(Clone, PartialEq, Eq)]
pub struct Area {
    pub rights: ProtFlags,
    pub backing: Backing,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Backing {
    /// RAM that `MADV_DONTNEED` clears.
    Anonymous,
    /// RAM that keeps its content: a copy of a file, or shared anonymous memory.
    Kept,
    /// RAM that belongs to a device. The program cannot unmap or protect it.
    Reserved,
    Overlay(Overlay),
}

/// A `MAP_SHARED` file.
#[derive(Clone)]
pub struct Overlay {
    pub file: Arc<File>,
    /// Added to an address, wrapping, this gives the file offset.
    pub shift: u64,
}

impl PartialEq for Overlay {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file) && self.shift == other.shift
    }
}

impl Eq for Overlay {}

pub struct Space {
    pub areas: RangeMap<u64, Area>,
    /// How many pins, and pages that have borrowed it, hold each frame.
    pub holds: RangeMap<u64, usize>,
    /// The pages that have borrowed a frame, with what to add to their address, wrapping.
    pub moved: RangeMap<u64, u64>,
    /// The pages that show a file's cache. Their frames are zero and not held.
    pub shared: RangeSet<u64>,
    /// The pages that are not mapped and whose frames are not held. They read as zero.
    pub free: RangeSet<u64>,
    ram: RangeSet<u64>,
}

impl Space {
    pub fn new(size: u64) -> Self {
        let mut ram = RangeSet::new();
        ram.insert(USER_START..size);
        ram.remove(HOLE);
        let (areas, holds, moved, shared) = Default::default();
        Self { areas, holds, moved, shared, free: ram.clone(), ram }
    }

    /// Chooses addresses for `len` bytes, a whole number of pages.
    pub fn place(&self, place: Place, len: u64) -> Result<Range<u64>> {
        let at = |start: u64| start..start.saturating_add(len);
        let within = |set: &RangeSet<u64>, start| {
            set.gaps(&at(start)).next().is_none() && set.contains(&start)
        };
        let limit = match place {
            Place::Vacant(start) | Place::Replace(start) if !within(&self.ram, start) => {
                return Err(Errno::NOMEM);
            }
            Place::Vacant(start) if self.areas.overlaps(&at(start)) => return Err(Errno::EXIST),
            Place::Replace(start) if self.is_reserved(&at(start)) => return Err(Errno::NOMEM),
            Place::Vacant(start) | Place::Replace(start) => return Ok(at(start)),
            Place::Near(hint) if within(&self.free, page_down(hint)) => {
                return Ok(at(page_down(hint)));
            }
            Place::Near(_) | Place::Anywhere => u64::MAX,
            Place::Below4G => 4 * GIB,
            Place::Below2G => 2 * GIB,
        };
        // From the top down, which leaves the heap room to grow and the low addresses for last.
        let fit = self.free.iter().rev().find_map(|free| {
            free.end.min(limit).checked_sub(len).filter(|start| *start >= free.start)
        });
        fit.map(at).ok_or(Errno::NOMEM)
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

    /// Whether all of `range` is mapped with at least `rights`.
    pub fn allows(&self, range: &Range<u64>, rights: ProtFlags) -> bool {
        let allowed = self.parts(range).filter(|(_, area)| area.rights.contains(rights));
        allowed.map(|(part, _)| part.end - part.start).sum::<u64>() == range.end - range.start
    }

    pub fn is_reserved(&self, range: &Range<u64>) -> bool {
        self.parts(range).any(|(_, area)| area.backing == Backing::Reserved)
    }
}

#[cfg(test)]
mod tests {
    use super::super::layout::PAGE;
    use super::*;

    #[test]
    fn each_placement_respects_its_limit() {
        let space = Space::new(8 * GIB);
        let end = |place| space.place(place, PAGE).map(|range| range.end);
        assert_eq!(end(Place::Anywhere), Ok(8 * GIB));
        assert_eq!(end(Place::Below4G), Ok(HOLE.start));
        assert_eq!(end(Place::Below2G), Ok(2 * GIB));
        assert_eq!(end(Place::Near(GIB + 1)), Ok(GIB + PAGE));
        assert_eq!(end(Place::Near(u64::MAX)), Ok(8 * GIB));
        for outside in [0, HOLE.start, 8 * GIB, page_down(u64::MAX)] {
            assert_eq!(end(Place::Replace(outside)), Err(Errno::NOMEM));
        }
        assert_eq!(space.place(Place::Anywhere, 5 * GIB), Err(Errno::NOMEM));
    }
}
