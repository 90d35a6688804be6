//! `madvise`.

use std::ops::Range;

use libc::*;
use parking_lot::RwLockWriteGuard;
use rustix::io::{Errno, Result};

use super::Memory;
use super::layout::{length, pages};
use super::space::{Area, Origin, Space};

const MADV_COLLAPSE: i32 = 25;

impl Memory {
    /// As on Linux, the advice applies to all mapped pages even if the range has holes.
    pub fn advise(&self, address: u64, len: u64, advice: i32) -> Result<()> {
        let range = pages(address, len).map_err(|_| Errno::INVAL)?;
        let for_host = match advice {
            MADV_NORMAL..=MADV_DONTNEED | MADV_FREE | MADV_REMOVE => true,
            MADV_MERGEABLE..=MADV_NOHUGEPAGE | MADV_COLD..=MADV_COLLAPSE => true,
            // A guest has no children, and its core file is not the host kernel's work.
            MADV_DONTFORK | MADV_DOFORK | MADV_DONTDUMP..=MADV_KEEPONFORK => false,
            _ => return Err(Errno::INVAL),
        };
        let mut space = self.space.write();
        if let MADV_DONTDUMP | MADV_DODUMP = advice {
            space.check_mapping_count()?;
            space.set_dumpable(&range, advice == MADV_DODUMP);
        }
        let parts = if for_host { space.copied_parts(&range) } else { Vec::new() };
        if let MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE | MADV_REMOVE = advice {
            for (part, area) in &parts {
                self.discard(&mut space, part, area, advice)?;
            }
            return check_mapped(&space, &range);
        }
        // Populating takes long, and other threads' calls need to read the table meanwhile.
        let space = RwLockWriteGuard::downgrade(space);
        for (part, _) in &parts {
            self.host.advise(part, advice)?;
        }
        check_mapped(&space, &range)
    }

    fn discard(
        &self,
        space: &mut Space,
        part: &Range<u64>,
        area: &Area,
        advice: i32,
    ) -> Result<()> {
        // To the host a page in a frame is shared memory, so it would accept advice that Linux refuses
        // for private memory. The runner therefore makes those checks.
        match (&area.origin, advice) {
            (Origin::Reserved, _) | (Origin::Anonymous, MADV_REMOVE) => return Err(Errno::INVAL),
            (Origin::File { .. }, MADV_FREE) => return Err(Errno::INVAL),
            (Origin::File { shared: false, .. }, MADV_REMOVE) => return Err(Errno::ACCESS),
            _ => {}
        }
        self.announce_change(space, part);
        for gap in space.frames.gaps(part) {
            self.host.advise(&gap, advice)?;
        }
        for run in space.frames.runs(part) {
            if advice != MADV_DONTNEED_LOCKED && self.host.is_locked(&run.pages) {
                return Err(Errno::INVAL);
            }
            if let Err(error) = self.keeping_locks(&run.pages, || self.map_origin(&run.pages, area))
            {
                self.forget_lost(space, &run.pages);
                return Err(error);
            }
            self.release_frames(space, &run.pages);
        }
        Ok(())
    }
}

fn check_mapped(space: &Space, range: &Range<u64>) -> Result<()> {
    if space.mapped_in(range) == length(range) { Ok(()) } else { Err(Errno::NOMEM) }
}
