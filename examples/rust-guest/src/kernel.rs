//! All the kernel that the guest has: an entry point, ports, a heap and a fixed page mapping.

use core::alloc::{GlobalAlloc, Layout};
use core::arch::{asm, global_asm};
use core::fmt::{self, Write};
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use verbring_guest::{Extent, Placement, Platform};

use crate::layout::{END, EXIT_PORT, HEAP, PAGE, SCATTERED, TEXT_PORT, physical};

#[global_allocator]
static KERNEL: Kernel = Kernel;
static HEAP_TOP: AtomicU64 = AtomicU64::new(HEAP);
static RAM_BASE: AtomicU64 = AtomicU64::new(0);

pub struct Kernel;

// SAFETY: the heap starts out zeroed, is never reused, and is physically contiguous.
unsafe impl Platform for Kernel {
    unsafe fn write_port(&self, port: u16, value: u32) {
        // SAFETY: the VMM opens every port.
        unsafe { asm!("out dx, eax", in("dx") port, in("eax") value, options(nostack)) }
    }

    fn allocate(&self, len: usize, _: Placement) -> Option<NonNull<u8>> {
        NonNull::new(take(Layout::from_size_align(len, 128).ok()?))
    }

    unsafe fn free(&self, _: NonNull<u8>, _: usize) {}

    fn translate(&self, address: usize, len: usize) -> Option<Extent> {
        let address = address as u64;
        let end = if address < SCATTERED { SCATTERED } else { (address / PAGE + 1) * PAGE };
        let len = (end - address).min(len as u64);
        (address < END).then(|| Extent { address: physical(RAM_BASE.load(Relaxed), address), len })
    }
}

// SAFETY: `take` returns fresh memory of the layout asked for, or nothing.
unsafe impl GlobalAlloc for Kernel {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        take(layout)
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}

/// There is one thread.
fn take(layout: Layout) -> *mut u8 {
    let start = HEAP_TOP.load(Relaxed).next_multiple_of(layout.align() as u64);
    let end = start + layout.size() as u64;
    if end > SCATTERED {
        return ptr::null_mut();
    }
    HEAP_TOP.store(end, Relaxed);
    start as *mut u8
}

impl Write for Kernel {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: this port's value names no memory.
        text.bytes().for_each(|byte| unsafe { self.write_port(TEXT_PORT, byte.into()) });
        Ok(())
    }
}

fn exit(status: u32) -> ! {
    loop {
        // SAFETY: this port's value names no memory.
        unsafe { Kernel.write_port(EXIT_PORT, status) };
    }
}

#[unsafe(no_mangle)]
extern "C" fn _start(first_port: u16, interrupt: i32, ram_base: u64) -> ! {
    RAM_BASE.store(ram_base, Relaxed);
    crate::main(first_port, u8::try_from(interrupt).ok()).expect("the example to work");
    exit(0)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    let _ = writeln!(Kernel, "{info}");
    exit(1)
}

// What the precompiled `core` and `alloc` expect of a C library.
global_asm!(
    include_str!("../../../guest/libibverbs/src/system/memory.s"),
    ".globl rust_eh_personality; rust_eh_personality: ud2",
);
