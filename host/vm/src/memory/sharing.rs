//! Read-only private file mappings, which show the host's page cache instead of a copy.
//!
//! Libraries are most of a small program's memory, and every guest of a job loads the same ones.
//! Such a page gets its frame only when it is made writable, pinned or moved.

use std::ops::Range;
use std::os::fd::BorrowedFd;

use rustix::io::Result;
use rustix::mm::ProtFlags;

use super::Memory;
use super::layout::intersection;
use super::space::Space;

impl Space {
    fn shared_runs(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let runs = self.shared.overlapping(range).map(|run| intersection(run, range));
        runs.filter(|run| !run.is_empty()).collect()
    }
}

impl Memory {
    /// Shows `file` at `pages`, which are fresh, and returns whether it could.
    pub(super) fn share(
        &self,
        space: &mut Space,
        pages: &Range<u64>,
        file: BorrowedFd,
        offset: u64,
    ) -> Result<bool> {
        if pages.is_empty() || !space.has_plain_frames(pages) {
            return Ok(false);
        }
        space.shared.insert(pages.clone());
        let shown = self.ram.show_file(pages, file, offset).is_ok();
        if !shown {
            self.drop_shared(space, pages)?;
        }
        Ok(shown)
    }

    /// Replaces the shared pages of `range` with copies.
    pub(super) fn unshare(&self, space: &mut Space, range: &Range<u64>) -> Result<()> {
        for run in space.shared_runs(range) {
            let parts = space.parts(&run).map(|(part, area)| (part, area.rights));
            for (part, rights) in parts.collect::<Vec<_>>() {
                self.ram.store(&part)?;
                self.ram.show(&part, part.start, rights)?;
                space.shared.remove(part);
            }
        }
        Ok(())
    }

    /// Replaces the shared pages of `range` with inaccessible zeros.
    pub(super) fn drop_shared(&self, space: &mut Space, range: &Range<u64>) -> Result<()> {
        for run in space.shared_runs(range) {
            self.ram.show(&run, run.start, ProtFlags::empty())?;
            space.shared.remove(run);
        }
        Ok(())
    }
}
