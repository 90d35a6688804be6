//! Which frames are in use, and for what. A frame is a page of the memfd through which devices reach
//! private memory.
//!
//! A private page moves to a frame when it is first pinned, and stays there until the program unmaps
//! or discards it. As on Linux, a pin holds the frame and not the address: a program that maps or
//! clears a pinned page gets a new one, and the device keeps the old.

use std::ops::Range;

use rangemap::{RangeMap, RangeSet};
use rustix::io::{Errno, Result};

use super::layout::{intersection, length, shifted};

pub struct Frames {
    size: u64,
    /// The pages that lie in frames. Adding the value to an address, with wrap-around, gives the
    /// offset in the memfd.
    shifts: RangeMap<u64, u64>,
    /// Each frame's reference count: one for each pin, and one while the program maps it.
    holds: RangeMap<u64, usize>,
    /// The frames that nothing holds. They read as zero.
    free: RangeSet<u64>,
}

/// Pages that lie in consecutive frames.
pub struct Run {
    pub pages: Range<u64>,
    pub frames: Range<u64>,
}

impl Frames {
    pub fn new(size: u64) -> Self {
        let free = RangeSet::from_iter(Some(0..size));
        Self { size, shifts: RangeMap::new(), holds: RangeMap::new(), free }
    }

    /// The pages of `range` that lie in frames, in order.
    pub fn runs(&self, range: &Range<u64>) -> Vec<Run> {
        let mut runs = Vec::new();
        for (whole, shift) in self.shifts.overlapping(range) {
            let pages = intersection(whole, range);
            if !pages.is_empty() {
                runs.push(Run { frames: shifted(&pages, *shift), pages });
            }
        }
        runs
    }

    /// The pages of `range` that do not lie in frames.
    pub fn gaps(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        self.shifts.gaps(range).collect()
    }

    pub fn run_count(&self) -> usize {
        self.shifts.len()
    }

    pub fn has(&self, address: u64) -> bool {
        self.shifts.contains_key(&address)
    }

    /// Gives consecutive frames to `pages`. If no free run is long enough, only the first pages get
    /// frames, and the result says which.
    ///
    /// Neighbouring pages get neighbouring frames where possible, even at different times, so that
    /// a buffer stays in one piece and the host kernel can merge its mappings.
    pub fn allocate(&mut self, pages: &Range<u64>) -> Result<Run> {
        let previous = self.shifts.get(&(pages.start - 1));
        let preferred =
            [previous.map(|shift| pages.start.wrapping_add(*shift)), Some(pages.start % self.size)];
        let room = |first: &u64| self.free.get(first).map_or(0, |free| free.end - first);
        let first = match preferred.into_iter().flatten().find(|first| room(first) >= length(pages))
        {
            Some(first) => first,
            None => self.free.iter().max_by_key(|free| length(free)).ok_or(Errno::NOMEM)?.start,
        };
        let len = room(&first).min(length(pages));
        let run = Run { pages: pages.start..pages.start + len, frames: first..first + len };
        self.free.remove(run.frames.clone());
        self.hold(&run.frames);
        self.attach(&run);
        Ok(run)
    }

    /// Records that pages lie in frames. They take over the caller's reference to those frames.
    pub fn attach(&mut self, run: &Run) {
        self.shifts.insert(run.pages.clone(), run.frames.start.wrapping_sub(run.pages.start));
    }

    /// Records that no page of `range` lies in a frame any more. The caller takes over their references.
    pub fn detach(&mut self, range: &Range<u64>) -> Vec<Run> {
        let runs = self.runs(range);
        for run in &runs {
            self.shifts.remove(run.pages.clone());
        }
        runs
    }

    fn counts(&self, frames: &Range<u64>) -> Vec<(Range<u64>, usize)> {
        let held = self.holds.overlapping(frames);
        held.map(|(whole, count)| (intersection(whole, frames), *count)).collect()
    }

    pub fn hold(&mut self, frames: &Range<u64>) {
        let counts = self.counts(frames);
        self.holds.insert(frames.clone(), 1);
        for (part, count) in counts {
            self.holds.insert(part, count + 1);
        }
    }

    /// Drops one reference. A frame that has none left becomes free once `clear` has zeroed it.
    pub fn let_go(&mut self, frames: &Range<u64>, clear: impl Fn(&Range<u64>) -> Result<()>) {
        for (part, count) in self.counts(frames) {
            if count > 1 {
                self.holds.insert(part, count - 1);
                continue;
            }
            self.holds.remove(part.clone());
            if clear(&part).is_ok() {
                self.free.insert(part);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_get_neighbouring_frames_in_any_order() {
        let mut frames = Frames::new(100);
        for pages in [130..140, 110..120, 120..130] {
            frames.allocate(&pages).unwrap();
        }
        let runs = frames.runs(&(100..200));
        assert_eq!((runs.len(), runs[0].frames.clone()), (1, 10..40));
    }

    #[test]
    fn a_frame_is_reused_only_after_its_last_hold() {
        let mut frames = Frames::new(10);
        let pinned = frames.allocate(&(10..16)).unwrap().frames;
        frames.hold(&pinned);
        frames.detach(&(10..16));
        frames.let_go(&pinned, |_| panic!("the pin still holds them"));
        assert_eq!(frames.allocate(&(10..16)).unwrap().frames, 6..10);
        assert!(frames.allocate(&(14..16)).is_err());
        frames.let_go(&pinned, |_| Ok(()));
        assert_eq!(frames.allocate(&(14..16)).unwrap().frames, 4..6);
    }
}
