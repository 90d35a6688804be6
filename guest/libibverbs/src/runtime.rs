//! What Rust needs in place of its standard library, from the C library.

use alloc::format;
use core::alloc::{GlobalAlloc, Layout};
use core::panic::PanicInfo;
use core::ptr;

pub struct Malloc;

// SAFETY: `posix_memalign` returns memory of the size and alignment asked for, or nothing.
unsafe impl GlobalAlloc for Malloc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut memory = ptr::null_mut();
        // SAFETY: the call writes one pointer, and only if it succeeds.
        unsafe { libc::posix_memalign(&raw mut memory, layout.align().max(8), layout.size()) };
        memory.cast()
    }

    unsafe fn dealloc(&self, memory: *mut u8, _: Layout) {
        // SAFETY: the memory came from `alloc`.
        unsafe { libc::free(memory.cast()) }
    }
}

pub fn abort(info: &PanicInfo) -> ! {
    let text = format!("verbring's libibverbs {info}\n");
    // SAFETY: the text is readable.
    unsafe {
        libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len());
        libc::abort()
    }
}
