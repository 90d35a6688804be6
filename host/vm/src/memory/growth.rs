//! The two areas that grow: the heap and the first thread's stack.

use rustix::io::Result;
use rustix::mm::MapFlags;

use super::layout::{HIGH_STACK_TOP, LOW_STACK, length, page_down, page_up};
use super::space::{Alignment, Place, Space};
use super::{Mapping, Memory, READ_WRITE};

const MIN_STACK: u64 = 128 << 10;

impl Memory {
    pub fn start_heap(&self, address: u64) {
        self.space.write().heap = address..address;
    }

    /// Moves the program's break if it can, and returns where the break is.
    pub fn set_break(&self, wanted: u64) -> u64 {
        let mut space = self.space.write();
        if wanted >= space.heap.start && self.resize_heap(&mut space, wanted).is_ok() {
            space.heap.end = wanted;
        }
        space.heap.end
    }

    fn resize_heap(&self, space: &mut Space, wanted: u64) -> Result<()> {
        let old = page_up(space.heap.end)?;
        let new = page_up(wanted)?;
        if new > old {
            self.map_locked(space, Mapping::anonymous(Place::Vacant(old), new - old, READ_WRITE))?;
        } else if new < old {
            self.release(space, &(new..old))?;
        }
        Ok(())
    }

    /// The size of stack that an `RLIMIT_STACK` of `limit` gives.
    fn stack_size(&self, limit: u64) -> u64 {
        let limit = if limit == libc::RLIM_INFINITY { length(&LOW_STACK) } else { limit };
        page_down(limit.clamp(MIN_STACK, self.size / 4))
    }

    /// Maps the first thread's stack for an `RLIMIT_STACK` of `limit`, and returns its top.
    pub fn start_stack(&self, limit: u64) -> Result<u64> {
        let mut space = self.space.write();
        let room = space.place(Place::Vacant(LOW_STACK.start), length(&LOW_STACK), Alignment::PAGE);
        let fits_low = room.is_ok() && self.stack_size(limit) <= length(&LOW_STACK);
        let top = if fits_low { LOW_STACK.end } else { HIGH_STACK_TOP };
        space.stack = top..top;
        self.extend_stack(&mut space, limit)?;
        Ok(top)
    }

    /// Follows a new `RLIMIT_STACK`, as far as there is room. The stack never shrinks.
    pub fn grow_stack(&self, limit: u64) {
        let _ = self.extend_stack(&mut self.space.write(), limit);
    }

    fn extend_stack(&self, space: &mut Space, limit: u64) -> Result<()> {
        let old = space.stack.clone();
        let lowest = if old.end == LOW_STACK.end { LOW_STACK.start } else { 0 };
        let bottom = old.end.saturating_sub(self.stack_size(limit)).max(lowest);
        if bottom >= old.start {
            return Ok(());
        }
        let mut mapping = Mapping::anonymous(Place::Vacant(bottom), old.start - bottom, READ_WRITE);
        mapping.flags |= MapFlags::NORESERVE | MapFlags::STACK;
        // The stack is exempt from RLIMIT_AS, so its new size must be known when the limit is checked.
        space.stack.start = bottom;
        self.map_locked(space, mapping).map(drop).inspect_err(|_| space.stack = old)
    }

    /// Sets the program's `RLIMIT_AS` and `RLIMIT_DATA`.
    pub fn set_limits(&self, address_space: u64, data: u64) {
        let usage = &mut self.space.write().usage;
        usage.address_limit = address_space;
        usage.data_limit = data;
    }
}
