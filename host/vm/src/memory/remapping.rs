//! `mremap`. One mapping of the program is several on the host if some of its pages lie in frames.

use std::ops::Range;

use rustix::io::{Errno, Result};

use super::Memory;
use super::frames::Run;
use super::layout::{LARGE_PAGE, PAGE, length, overlap, page_down, page_up, pages, shifted};
use super::space::{Alignment, Area, Origin, Place, Space};

/// Where a mapping may be after it is resized.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Destination {
    InPlace,
    Anywhere,
    At(u64),
}

impl Memory {
    pub fn remap(&self, address: u64, len: u64, new_len: u64, to: Destination) -> Result<u64> {
        let old = pages(address, len).map_err(|_| Errno::INVAL)?;
        let new_len = page_up(new_len).map_err(|_| Errno::INVAL)?;
        let target =
            if let Destination::At(start) = to { Some(pages(start, new_len)?) } else { None };
        let mut space = self.space.write();
        if new_len == 0
            || space.is_reserved(&old)
            || target.as_ref().is_some_and(|new| overlap(&old, new))
        {
            return Err(Errno::INVAL);
        }
        let (whole, area) = space.area(address).ok_or(Errno::FAULT)?;
        if area.is_lent() {
            return Err(Errno::INVAL);
        }
        let kept = address..old.end.min(address.saturating_add(new_len));
        let dropped = kept.end..old.end;
        if target.is_none() && new_len <= length(&old) {
            return self.release(&mut space, &dropped).map(|()| address);
        }
        // With no old pages, the call maps shared memory a second time.
        if old.is_empty() && !area.is_shared() {
            return Err(Errno::INVAL);
        }
        if kept.end > whole.end || target.is_some_and(|new| new.contains(&address)) {
            return Err(Errno::FAULT);
        }
        let area = area.clone();
        let new = choose(&space, &kept, new_len, to)?;
        if new.start == address {
            space.check_limits(&new, &area, &(0..0))?;
            self.grow(&mut space, &kept, &new, &area)?;
        } else {
            space.check_limits(&new, &area, &old)?;
            self.relocate(&mut space, &kept, &new, &area)?;
            self.release(&mut space, &dropped)?;
        }
        if area.origin == Origin::Anonymous && area.is_writable() {
            if length(&kept) < LARGE_PAGE && new_len >= LARGE_PAGE {
                self.use_huge_pages(&new);
            }
            self.prepare(&mut space, &(new.start + length(&kept)..new.end));
        }
        Ok(new.start)
    }

    fn grow(
        &self,
        space: &mut Space,
        old: &Range<u64>,
        new: &Range<u64>,
        area: &Area,
    ) -> Result<()> {
        let last_page = old.end - PAGE;
        if space.frames.has(last_page) {
            self.map_origin(&(old.end..new.end), area)?;
        } else {
            self.host.remap(&(last_page..old.end), &(last_page..new.end))?;
        }
        space.insert(old.end..new.end, area.clone());
        Ok(())
    }

    fn relocate(
        &self,
        space: &mut Space,
        old: &Range<u64>,
        new: &Range<u64>,
        area: &Area,
    ) -> Result<()> {
        self.announce_change(space, old);
        self.announce_change(space, new);
        let distance = new.start.wrapping_sub(old.start);
        let area = area.clone().moved(distance);
        let added = new.start + length(old)..new.end;
        let mut end = new.end;
        let mut result = Ok(());
        let mut reached = old.start;
        // If the host grew a mapping of frames, it would map the neighbouring frames, which hold other
        // pages. So the added part gets a mapping of its own.
        if !added.is_empty() && space.frames.has(old.end - PAGE) && !old.is_empty() {
            result = self.map_origin(&added, &area);
            end = added.start;
        }
        if result.is_ok() {
            result = self.move_pages(old, &(new.start..end), &mut reached);
        }
        if result.is_err() {
            // As on Linux, the program keeps its old pages, but may lose those it wanted to replace.
            let back = old.start..reached;
            if !back.is_empty() {
                let _ = self.move_pages(&shifted(&back, distance), &back, &mut 0);
            }
            if !back.is_empty() || end != new.end {
                let _ = self.release(space, new);
            }
            self.forget_lost(space, new);
            self.forget_lost(space, old);
            return result;
        }
        self.forget(space, new);
        for run in space.frames.detach(old) {
            space.frames.attach(&Run { pages: shifted(&run.pages, distance), frames: run.frames });
        }
        space.remove(old);
        space.insert(new.clone(), area);
        Ok(())
    }

    /// Moves the host's mappings in `old` to `new`, and grows the last to fill it. Sets `reached`
    /// to the end of what has moved.
    fn move_pages(&self, old: &Range<u64>, new: &Range<u64>, reached: &mut u64) -> Result<()> {
        let mut piece = old.clone();
        loop {
            let mut target = shifted(&piece, new.start.wrapping_sub(old.start));
            if piece.end == old.end {
                target.end = new.end;
            }
            match self.host.remap(&piece, &target) {
                Ok(()) if piece.end == old.end => return Ok(()),
                Ok(()) => {
                    *reached = piece.end;
                    piece = piece.end..old.end;
                }
                // The piece spans several mappings, and only the host knows where they meet.
                Err(Errno::FAULT) if length(&piece) > PAGE => {
                    piece.end = piece.start + page_down(length(&piece) / 2);
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// Finds the addresses for `kept` when it is resized to `len`.
fn choose(space: &Space, kept: &Range<u64>, len: u64, to: Destination) -> Result<Range<u64>> {
    if let Destination::At(start) = to {
        return space.place(Place::Replace(start), len, Alignment::PAGE);
    }
    if space.place(Place::Vacant(kept.end), len - length(kept), Alignment::PAGE).is_ok() {
        return Ok(kept.start..kept.start + len);
    }
    if to == Destination::InPlace {
        return Err(Errno::NOMEM);
    }
    // Huge pages survive a move by a multiple of their size.
    let unit = if len < LARGE_PAGE { PAGE } else { LARGE_PAGE };
    let alignment = Alignment { unit, offset: kept.start % unit };
    // A mapping that has grown is likely to grow again, and after each move the guest faults on every
    // page anew. So it goes where it has room to double.
    let roomy = space.place(Place::Anywhere, len.saturating_mul(2), alignment)?;
    Ok(roomy.start..roomy.start + len)
}
