//! The guest's address map. A guest's address is also the runner's address for the same byte.

use std::ops::Range;

use rustix::io::{Errno, Result};

pub const PAGE: u64 = 4 << 10;
pub const MIB: u64 = 1 << 20;
pub const LARGE_PAGE: u64 = 2 * MIB;
pub const GIB: u64 = 1 << 30;
pub const TIB: u64 = 1 << 40;

pub const MIN_MEMORY: u64 = 32 * MIB;
pub const MAX_MEMORY: u64 = 256 * GIB;

/// Nothing lies below this address, so that null pointers fault.
pub const SYSTEM_START: u64 = 0x1_0000;

// The program may read from here ...
pub const STUBS: u64 = SYSTEM_START;
pub const CLOCK_PAGE: u64 = 0x1_1000;
pub const VDSO: u64 = 0x1_2000;
// ... to here, and only the processor and runners use the rest of the system area.
pub const GDT: u64 = 0x1_4000;
pub const IDT: u64 = GDT + 0x100;
/// A sequence count that is odd while pages move to frames. Other runners read it.
pub const MOVE_COUNT: u64 = 0x1_5000;
pub const EXCEPTION_STACKS: u64 = 0x1_8000;
pub const TASK_SEGMENTS: u64 = 0x2_0000;
pub const IO_BITMAP: u64 = 0x2_8000;
pub const SYSTEM_END: u64 = 0x4_0000;

/// The program's memory starts here.
pub const USER_START: u64 = LARGE_PAGE;
pub const USER_END: u64 = 1 << 47;

/// Where a relocatable program goes if it fits: low, so that its data have 32-bit addresses.
pub const LOW_PROGRAM: Range<u64> = 4 * MIB..2 * GIB - 64 * MIB;
pub const HIGH_PROGRAM: u64 = TIB;

/// Where the first thread's stack goes if it fits. Legacy stubs pass the address of a block on
/// their stack in 32 bits.
pub const LOW_STACK: Range<u64> = 2560 * MIB..3584 * MIB;
pub const HIGH_STACK_TOP: u64 = 2 * TIB;
/// Where other stacks go while there is room. These leave out the top of the first 2 GiB, for
/// `MAP_32BIT`, and the top of the first 4 GiB, where OpenSHMEM puts its heap.
pub const THREAD_STACKS: [Range<u64>; 3] =
    [LOW_STACK.end..4 * GIB - 32 * MIB, 2 * GIB..LOW_STACK.start - MIB, 512 * MIB..LOW_PROGRAM.end];

pub fn page_down(address: u64) -> u64 {
    address & !(PAGE - 1)
}

pub fn page_up(address: u64) -> Result<u64> {
    address.checked_next_multiple_of(PAGE).ok_or(Errno::NOMEM)
}

/// The pages from `address`, which must start one, that hold `len` bytes.
pub fn pages(address: u64, len: u64) -> Result<Range<u64>> {
    if !address.is_multiple_of(PAGE) {
        return Err(Errno::INVAL);
    }
    Ok(address..page_up(address.saturating_add(len))?)
}

pub fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

pub fn intersection(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    !intersection(a, b).is_empty()
}

/// `range` with `shift` added to both ends, with wrap-around.
pub fn shifted(range: &Range<u64>, shift: u64) -> Range<u64> {
    range.start.wrapping_add(shift)..range.end.wrapping_add(shift)
}
