//! The platform of a Hermit application. That runs in ring 0, so it needs nothing of the kernel but
//! its heap.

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

/// Holds the moment that its clock counts from.
pub struct Hermit(pub Instant);

impl Hermit {
    fn is_contiguous(&self, start: NonNull<u8>, len: usize) -> bool {
        let mut done = 0;
        let mut expected = None;
        while done < len {
            let Some(part) = self.translate(start.addr().get() + done, len - done) else {
                return false;
            };
            if expected.is_some_and(|address| address != part.address) {
                return false;
            }
            (done, expected) = (done + part.len as usize, Some(part.address + part.len));
        }
        true
    }
}

// SAFETY: `allocate` checks contiguity in the page tables, and Hermit never moves its heap's pages.
unsafe impl Platform for Hermit {
    unsafe fn write_port(&self, port: u16, value: u32) {
        // SAFETY: ring 0 may use every port, and the rest is the caller's promise.
        unsafe {
            asm!("out dx, eax", in("dx") port, in("eax") value, options(nostack, preserves_flags))
        }
    }

    fn allocate(&self, len: usize, placement: Placement) -> Option<NonNull<u8>> {
        let layout = Layout::from_size_align(len.max(1), ALIGNMENT).ok()?;
        // The heap has physical seams. A block that lies across one is held, so the next lies elsewhere.
        let mut held = Vec::new();
        let found = loop {
            // SAFETY: the layout is not empty.
            match NonNull::new(unsafe { System.alloc(layout) }) {
                Some(start) if !placement.scattered && !self.is_contiguous(start, len) => {
                    held.push(start)
                }
                found => break found,
            }
        };
        for start in held {
            // SAFETY: the block was allocated above, and never used.
            unsafe { self.free(start, len) };
        }
        // SAFETY: the block has this length.
        found.inspect(|start| unsafe { start.write_bytes(0, len) })
    }

    unsafe fn free(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: `allocate` has used this layout for the block, by the caller's promise.
        unsafe {
            System.dealloc(start.as_ptr(), Layout::from_size_align_unchecked(len.max(1), ALIGNMENT))
        }
    }

    fn translate(&self, address: usize, len: usize) -> Option<Extent> {
        let address = address as u64;
        let mut entry: u64;
        // SAFETY: ring 0 may read the root of its page tables.
        unsafe { asm!("mov {}, cr3", out(reg) entry, options(nomem, nostack, preserves_flags)) };
        let mut shift = 39;
        loop {
            let place = (entry & FRAME) + 8 * (address >> shift & 0x1ff);
            // SAFETY: Hermit maps its page tables at their physical addresses.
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

    /// Hermit has no time slices, so a thread that waits must give its vCPU up itself.
    fn relax(&self) {
        std::thread::yield_now();
    }

    fn now(&self) -> Option<Duration> {
        Some(self.0.elapsed())
    }
}
