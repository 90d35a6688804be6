//! `mremap`, which moves frames and copies nothing.

use std::ops::Range;

use rustix::io::{Errno, Result};
use rustix::mm::ProtFlags;

use super::Memory;
use super::layout::{intersection, page_up, pages};
use super::mapping::EAGER_MAPPING;
use super::space::{Area, Backing, Overlay, Place, Space};

/// Where a mapping may be after it is resized.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Destination {
    InPlace,
    Anywhere,
    At(u64),
}

impl Memory {
    pub fn remap(&self, address: u64, len: u64, new_len: u64, to: Destination) -> Result<u64> {
        let (old, new_len) = (pages(address, len).map_err(|_| Errno::INVAL)?, page_up(new_len)?);
        let mut space = self.space.write();
        if old.is_empty() || new_len == 0 || space.is_reserved(&old) {
            return Err(Errno::INVAL);
        }
        let kept = address..old.end.min(address.saturating_add(new_len));
        let (kept_len, found) = (kept.end - address, space.areas.get_key_value(&address));
        let area = found.filter(|(whole, _)| whole.end >= kept.end).ok_or(Errno::FAULT)?.1.clone();
        // The file that a private mapping was copied from is not known any more.
        if new_len > kept_len && area.backing == Backing::Kept {
            return Err(Errno::NOMEM);
        }
        let fits =
            new_len == kept_len || space.place(Place::Vacant(kept.end), new_len - kept_len).is_ok();
        let new = match to {
            Destination::At(start) => space.place(Place::Replace(start), new_len)?,
            _ if fits => address..address + new_len,
            Destination::Anywhere => space.place(Place::Anywhere, new_len)?,
            Destination::InPlace => return Err(Errno::NOMEM),
        };
        if matches!(to, Destination::At(_)) && !intersection(&old, &new).is_empty() {
            return Err(Errno::INVAL);
        }
        self.activate(&new)?;
        let eager = area.backing == Backing::Anonymous && area.rights.contains(ProtFlags::WRITE);
        self.extend(&mut space, &kept, &new, area)?;
        self.release(
            &mut space,
            &(if new.start == address { kept.end } else { address }..old.end),
        )?;
        drop(space);
        if eager && new != kept && new_len <= EAGER_MAPPING {
            self.ram.populate(&new, true);
        }
        Ok(new.start)
    }

    /// Makes `new` show the pages of `kept`, and after them more of the same kind.
    fn extend(
        &self,
        space: &mut Space,
        kept: &Range<u64>,
        new: &Range<u64>,
        mut area: Area,
    ) -> Result<()> {
        let distance = new.start.wrapping_sub(kept.start);
        let added = kept.end.wrapping_add(distance)..new.end;
        let changed = if distance == 0 { added.clone() } else { new.clone() };
        if changed.is_empty() {
            return Ok(());
        }
        self.unshare(space, kept)?;
        self.release(space, &changed)?;
        space.free.remove(changed.clone());
        if let Backing::Overlay(Overlay { file, shift }) = &mut area.backing {
            *shift = shift.wrapping_sub(distance);
            self.ram.overlay(&changed, area.rights, file, changed.start.wrapping_add(*shift))?;
        } else {
            if !added.is_empty() {
                self.avoid_held_frames(space, &added)?;
            }
            for (run, frames) in if distance == 0 { Vec::new() } else { space.frames(kept) } {
                self.borrow(space, run.start.wrapping_add(distance), &frames)?;
            }
            self.ram.protect(&changed, area.rights)?;
        }
        space.areas.insert(changed, area);
        Ok(())
    }
}
