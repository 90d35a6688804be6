//! The guest's address map. Guest-virtual, guest-physical and host addresses are all equal.

use std::ops::Range;

use rustix::io::{Errno, Result};

pub const PAGE: u64 = 4 << 10;
pub const LARGE_PAGE: u64 = 2 << 20;
pub const GIB: u64 = 1 << 30;

pub const MIN_MEMORY: u64 = 32 << 20;
pub const MAX_MEMORY: u64 = 256 * GIB;

/// Nothing lies below this address, so that null pointers fault.
pub const SYSTEM_START: u64 = 0x1_0000;

// The program may read from here ...
pub const STUBS: u64 = SYSTEM_START;
pub const CLOCK_PAGE: u64 = 0x1_1000;
pub const VDSO: u64 = 0x1_2000;
// ... to here, and only the processor uses the rest of the system area.
pub const GDT: u64 = 0x1_4000;
pub const IDT: u64 = GDT + 0x100;
pub const EXCEPTION_STACKS: u64 = 0x1_8000;
pub const TASK_SEGMENTS: u64 = 0x2_0000;
pub const IO_BITMAP: u64 = 0x2_8000;
pub const ROOT_TABLE: u64 = 0x4_0000;
pub const GIB_TABLE: u64 = ROOT_TABLE + PAGE;
pub const SYSTEM_TABLE: u64 = GIB_TABLE + PAGE;
/// One page for each GiB.
pub const DIRECTORIES: u64 = SYSTEM_TABLE + PAGE;

/// The program's memory starts here.
pub const USER_START: u64 = LARGE_PAGE;
/// Holds no RAM, because KVM gives some of these addresses to the APIC and to itself.
pub const HOLE: Range<u64> = 0xfe00_0000..4 * GIB;
/// Where the page tables that locate a fault lie while they exist.
pub const PROBE_TABLES: Range<u64> = HOLE.start..0xfec0_0000;

const _: () = assert!(DIRECTORIES + MAX_MEMORY / GIB * PAGE <= USER_START);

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

pub fn intersection(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}
