//! The `Platform` for `verbring run`, where virtual and guest-physical addresses are equal.

use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicBool;
use core::time::Duration;

use verbring_guest::{Extent, Placement, Platform};

pub struct Runner;

// SAFETY: anonymous mappings are zeroed and aligned, and the runner maps them one to one.
unsafe impl Platform for Runner {
    unsafe fn write_port(&self, port: u16, value: u32) {
        // SAFETY: the runner opens its devices' ports to the program. There is no `nomem`, because
        // the host reads and writes the mailbox during this instruction.
        unsafe {
            core::arch::asm!("out dx, eax", in("dx") port, in("eax") value, options(nostack, preserves_flags));
        }
    }

    fn allocate(&self, len: usize, placement: Placement) -> Option<NonNull<u8>> {
        let flags = libc::MAP_PRIVATE
            | libc::MAP_ANONYMOUS
            | if placement.low { libc::MAP_32BIT } else { 0 }
            | if placement.sparse { libc::MAP_NORESERVE } else { 0 };
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping affects no existing memory.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, rights, flags, -1, 0) };
        NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED)
    }

    unsafe fn free(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: the caller promises that this is a mapping from `allocate` that is no longer
        // used.
        unsafe { libc::munmap(start.as_ptr().cast(), len) };
    }

    fn translate(&self, address: usize, len: usize) -> Option<Extent> {
        Some(Extent { address: address as u64, len: len as u64 })
    }

    fn now(&self) -> Option<Duration> {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call writes one `timespec`.
        let failed = unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) } != 0;
        (!failed).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    fn alone(&self) -> &'static AtomicBool {
        static UNKNOWN: AtomicBool = AtomicBool::new(false);
        // SAFETY: the name is a C string. Where the C library has the variable, it is zero or one.
        unsafe {
            libc::dlsym(libc::RTLD_DEFAULT, c"__libc_single_threaded".as_ptr())
                .cast::<AtomicBool>()
                .as_ref()
        }
        .unwrap_or(&UNKNOWN)
    }
}
