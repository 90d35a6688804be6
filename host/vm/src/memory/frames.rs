//! Which RAM lies behind an address.
//!
//! A page's *frame*, its place in the memfd, is normally its address. But as on Linux, a pin holds
//! the frame and not the address: a program that maps or clears a page whose frame is still held
//! gets a frame borrowed from an unused address, and the device keeps the old one. A mapping that
//! moves takes its frames along in the same way.

use std::ops::Range;

use rustix::io::Result;
use rustix::mm::ProtFlags;

use super::Memory;
use super::layout::intersection;
use super::space::{Place, Space};

impl Space {
    /// The runs of `range` whose frames are contiguous, each with those frames.
    pub fn frames(&self, range: &Range<u64>) -> Vec<(Range<u64>, Range<u64>)> {
        let own = self.moved.gaps(range).map(|run| (run.clone(), run));
        let mut runs: Vec<_> = self.borrowed_frames(range).chain(own).collect();
        runs.sort_by_key(|(run, _)| run.start);
        runs
    }

    fn borrowed_frames<'a>(
        &'a self,
        range: &'a Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, Range<u64>)> {
        self.moved
            .overlapping(range)
            .map(|(whole, shift)| {
                let run = intersection(whole, range);
                (run.clone(), run.start.wrapping_add(*shift)..run.end.wrapping_add(*shift))
            })
            .filter(|(run, _)| !run.is_empty())
    }

    /// Whether all of `range` has its own frames, and has them to itself.
    pub fn has_plain_frames(&self, range: &Range<u64>) -> bool {
        !self.holds.overlaps(range) && !self.moved.overlaps(range) && !self.shared.overlaps(range)
    }

    pub fn hold(&mut self, frames: &Range<u64>) {
        let held = self.holds.overlapping(frames);
        let held: Vec<_> =
            held.map(|(run, count)| (intersection(run, frames), count + 1)).collect();
        self.holds.insert(frames.clone(), 1);
        self.holds.extend(held);
    }
}

impl Memory {
    /// Undoes one [`Space::hold`], and frees the frames that nothing uses any more.
    pub(super) fn let_go(&self, space: &mut Space, frames: &Range<u64>) -> Result<()> {
        let held = space.holds.overlapping(frames).filter(|(_, count)| **count > 1);
        let held: Vec<_> =
            held.map(|(run, count)| (intersection(run, frames), count - 1)).collect();
        space.holds.remove(frames.clone());
        space.holds.extend(held);
        let hidden: Vec<_> = space.borrowed_frames(frames).map(|(run, _)| run).collect();
        hidden
            .iter()
            .flat_map(|run| space.holds.gaps(run))
            .try_for_each(|run| self.ram.punch(&run))?;
        let unmapped: Vec<_> = space.areas.gaps(frames).collect();
        unmapped.iter().try_for_each(|run| self.free_unheld(space, run))
    }

    /// Frees the pages of `unmapped` whose frames nothing holds.
    pub(super) fn free_unheld(&self, space: &mut Space, unmapped: &Range<u64>) -> Result<()> {
        for run in space.holds.gaps(unmapped) {
            self.ram.punch(&run)?;
            space.free.insert(run);
        }
        Ok(())
    }

    /// Borrows zeroed frames for the pages of `range` whose own are held. All of `range` must have
    /// its own frames so far, and be no longer free. Those pages become inaccessible.
    pub(super) fn avoid_held_frames(&self, space: &mut Space, range: &Range<u64>) -> Result<()> {
        let held = space.holds.overlapping(range).map(|(run, _)| intersection(run, range));
        for run in held.collect::<Vec<_>>() {
            let frames = space.place(Place::Anywhere, run.end - run.start)?;
            space.free.remove(frames.clone());
            self.borrow(space, run.start, &frames)?;
        }
        Ok(())
    }

    /// Puts `frames` behind the pages from `start` on, which become inaccessible.
    pub(super) fn borrow(&self, space: &mut Space, start: u64, frames: &Range<u64>) -> Result<()> {
        let run = start..start + (frames.end - frames.start);
        space.hold(frames);
        space.moved.insert(run.clone(), frames.start.wrapping_sub(start));
        self.ram.show(&run, frames.start, ProtFlags::empty())
    }

    /// Gives the pages of `range` their own frames again. Those that change become inaccessible.
    pub(super) fn return_frames(&self, space: &mut Space, range: &Range<u64>) -> Result<()> {
        for (run, frames) in space.borrowed_frames(range).collect::<Vec<_>>() {
            self.ram.show(&run, run.start, ProtFlags::empty())?;
            space.moved.remove(run);
            self.let_go(space, &frames)?;
        }
        Ok(())
    }
}
