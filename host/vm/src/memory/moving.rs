//! Moving private pages to frames, where devices and other processes can reach them.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;

use rangemap::RangeSet;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, Result};
use rustix::mm::{MapFlags, ProtFlags};
use vm_memory::{Bytes, VolatileMemory};

use super::Memory;
use super::frames::Run;
use super::layout::{MIB, MOVE_COUNT, PAGE, intersection, length, overlap};
use super::space::{Area, Origin, Space};

/// Anonymous pages move in aligned blocks of at least this size. Small buffers lie side by side, and
/// each scattered move uses up two of the mappings that the host allows a process.
const BLOCK: u64 = 64 << 10;
/// The block size doubles whenever the number of runs has grown by this much. Larger blocks are more
/// likely to merge with existing runs than to add new ones.
const RUNS_PER_DOUBLING: usize = 1 << 10;
/// The most bytes that are moved at once. During a move they take memory twice.
const STEP: u64 = 16 * MIB;

impl Memory {
    /// Gives a frame to every private page of `pages`, which the program must be able to read.
    pub(super) fn move_to_frames(&self, space: &mut Space, pages: &Range<u64>) -> Result<()> {
        let block = BLOCK << (space.frames.run_count() / RUNS_PER_DOUBLING).min(16);
        for (part, area) in space.copied_parts(pages) {
            let mut wanted = part.clone();
            match &area.origin {
                Origin::File { shared: true, .. } => continue,
                // The file must be there again when the program discards the page.
                Origin::File { file, .. } if file.path().is_none() => return Err(Errno::FAULT),
                Origin::File { .. } => {}
                Origin::Anonymous | Origin::Reserved => {
                    let blocks = part.start / block * block..part.end.next_multiple_of(block);
                    wanted = intersection(&blocks, space.area(part.start).expect("it is mapped").0);
                }
            }
            for gap in space.frames.gaps(&wanted) {
                if overlap(&gap, &part) {
                    self.move_gap(space, gap, &area)?;
                }
            }
        }
        Ok(())
    }

    fn move_gap(&self, space: &mut Space, mut gap: Range<u64>, area: &Area) -> Result<()> {
        while !gap.is_empty() {
            space.check_mapping_count()?;
            let run = space.frames.allocate(&(gap.start..gap.end.min(gap.start + STEP)))?;
            let count = self.system_word(MOVE_COUNT);
            let moved = self.writers.during_move(&run.pages, || {
                count.fetch_add(1, Ordering::SeqCst);
                let moved = self.move_run(&run, area);
                count.fetch_add(1, Ordering::SeqCst);
                moved
            });
            if let Err(error) = moved {
                self.release_frames(space, &run.pages);
                self.recover(space, &run.pages, area.rights);
                return Err(error);
            }
            gap.start = run.pages.end;
        }
        Ok(())
    }

    fn move_run(&self, run: &Run, area: &Area) -> Result<()> {
        // A vCPU that writes from here on faults, and waits for the lock on `space`.
        self.host.protect(&run.pages, ProtFlags::READ)?;
        let frames = self.frame_view.as_volatile_slice();
        let mut page = [0; PAGE as usize];
        for offset in (0..length(&run.pages)).step_by(page.len()) {
            self.read_part(area, run.pages.start + offset, &mut page)?;
            if page != [0; PAGE as usize] {
                let frame = (run.frames.start + offset) as usize;
                frames.write_slice(&page, frame).expect("the view has every frame");
            }
        }
        let source = (self.frame_file.as_fd(), run.frames.start);
        self.keeping_locks(&run.pages, || {
            self.host.map(&run.pages, area.rights, MapFlags::SHARED, Some(source))
        })
    }

    /// Runs `replace`, and gives the new pages of `range` the `mlock` that the old ones had.
    pub(super) fn keeping_locks(
        &self,
        range: &Range<u64>,
        replace: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut locked = RangeSet::new();
        if self.host.is_locked(range) {
            let pages = range.clone().step_by(PAGE as usize).map(|page| page..page + PAGE);
            locked.extend(pages.filter(|page| self.host.is_locked(page)));
        }
        replace()?;
        for run in locked {
            // This fails only if the program has lowered its limit, and the pages are in place.
            let _ = self.host.lock(&run);
        }
        Ok(())
    }

    /// Drops the program's references to the frames of `range`, which are no longer mapped there.
    pub(super) fn release_frames(&self, space: &mut Space, range: &Range<u64>) {
        for run in space.frames.detach(range) {
            self.let_go(space, &run.frames);
        }
    }

    pub(super) fn let_go(&self, space: &mut Space, frames: &Range<u64>) {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        space.frames.let_go(frames, |unheld| {
            fallocate(&self.frame_file, mode, unheld.start, length(unheld))
        });
    }

    /// Maps fresh pages of a private area's origin at `range`.
    pub(super) fn map_origin(&self, range: &Range<u64>, area: &Area) -> Result<()> {
        let flags = MapFlags::PRIVATE;
        let Origin::File { file, shift, .. } = &area.origin else {
            return self.host.map(range, area.rights, flags, None);
        };
        let file = file.open(false)?;
        let source = (file.as_fd(), range.start.wrapping_add(*shift));
        self.host.map(range, area.rights, flags, Some(source))
    }
}
