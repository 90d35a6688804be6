//! The `Platform` for a Hermit application. The application runs in ring 0, so it can write ports
//! and read the page tables itself. From the kernel it needs only memory from the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::arch::asm;
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

use verbring_guest::{Extent, Placement, Platform};

const ALIGNMENT: usize = 128;

// Parts of a page table entry.
const PRESENT: u64 = 1 << 0;
const LARGE_PAGE: u64 = 1 << 7;
const FRAME: u64 = 0x000f_ffff_ffff_f000;

/// The `Instant` is the zero of the clock that `now` reads.
pub struct Hermit(pub Instant);

impl Hermit {
    fn is_contiguous(&self, start: NonNull<u8>, len: usize) -> bool {
        let mut done = 0;
        let mut expected: Option<u64> = None;
        while done < len {
            let part = self.translate(start.addr().get() + done, len - done);
            let adjoins = |part: &Extent| expected.is_none_or(|address| address == part.address);
            let Some(part) = part.filter(adjoins) else { return false };
            done += part.len as usize;
            expected = Some(part.address + part.len);
        }
        true
    }
}

// SAFETY: `allocate` returns zeroed and aligned blocks, and checks in the page tables that they are
// physically contiguous where that is required. Hermit never moves the pages of its heap, so a
// translation stays valid.
unsafe impl Platform for Hermit {
    unsafe fn write_port(&self, port: u16, value: u32) {
        // SAFETY: ring 0 may write to every port. The caller guarantees that the device may access
        // whatever memory `value` refers to.
        unsafe {
            asm!("out dx, eax", in("dx") port, in("eax") value, options(nostack, preserves_flags))
        }
    }

    fn allocate(&self, len: usize, placement: Placement) -> Option<NonNull<u8>> {
        let layout = Layout::from_size_align(len.max(1), ALIGNMENT).ok()?;
        // The heap is not physically contiguous throughout. If a block spans a discontinuity, keep
        // it allocated for now, so that the next attempt gets a different block.
        let mut held = Vec::new();
        let found = loop {
            // SAFETY: the layout's size is at least 1.
            match NonNull::new(unsafe { System.alloc(layout) }) {
                Some(start) if !placement.scattered && !self.is_contiguous(start, len) => {
                    held.push(start)
                }
                found => break found,
            }
        };
        for start in held {
            // SAFETY: the block was allocated above with the layout that `free` uses, and nothing
            // refers to it.
            unsafe { self.free(start, len) };
        }
        // SAFETY: the block was just allocated with at least `len` bytes, and nothing else uses it.
        found.inspect(|start| unsafe { start.write_bytes(0, len) })
    }

    unsafe fn free(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: the caller guarantees that the block came from `allocate` with this `len`, so
        // this is the valid layout with which it was allocated.
        unsafe {
            System.dealloc(start.as_ptr(), Layout::from_size_align_unchecked(len.max(1), ALIGNMENT))
        }
    }

    fn translate(&self, address: usize, len: usize) -> Option<Extent> {
        let address = address as u64;
        let mut entry: u64;
        // SAFETY: ring 0 may read CR3, the root of the page tables, and doing so changes nothing.
        unsafe { asm!("mov {}, cr3", out(reg) entry, options(nomem, nostack, preserves_flags)) };
        let mut shift = 39;
        loop {
            let place = (entry & FRAME) + 8 * (address >> shift & 0x1ff);
            // SAFETY: `place` is the physical address of an entry in a present page table, and
            // Hermit identity-maps its page tables.
            entry = unsafe { ptr::with_exposed_provenance::<u64>(place as usize).read_volatile() };
            if entry & PRESENT == 0 {
                return None;
            }
            if shift == 12 || entry & LARGE_PAGE != 0 {
                break;
            }
            shift -= 9;
        }
        let size = 1 << shift;
        let offset = address % (1 << shift);
        let page = entry & FRAME & !(size - 1);
        Some(Extent { address: page + offset, len: (size - offset).min(len as u64) })
    }

    /// Hermit does not preempt threads, so one that is waiting must yield for others to run.
    fn relax(&self) {
        std::thread::yield_now();
    }

    fn now(&self) -> Option<Duration> {
        Some(self.0.elapsed())
    }
}
