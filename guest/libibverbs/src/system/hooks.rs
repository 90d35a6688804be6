//! System services for a unikernel with no C library. The kernel supplies the hook functions that
//! `verbring.h` lists.

use alloc::sync::Arc;
use core::alloc::{GlobalAlloc, Layout};
use core::arch::{asm, global_asm};
use core::ffi::{c_char, c_int};
use core::panic::PanicInfo;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU16};

use verbring_abi::Errno;
use verbring_guest::{Extent, Options, Placement, Platform, raw};

use crate::mutex::Guard;

unsafe extern "C" {
    safe fn verbring_allocate(len: usize, alignment: usize) -> *mut u8;
    fn verbring_free(start: *mut u8, len: usize);
    safe fn verbring_translate(address: usize, len: usize, physical: &mut u64) -> usize;
    safe fn verbring_wait(for_interrupt: bool);
    safe fn verbring_errno() -> *mut c_int;
    fn verbring_abort(reason: *const c_char) -> !;
}

/// The first of the extension ports, or zero for the default.
static FIRST_PORT: AtomicU16 = AtomicU16::new(0);
/// The interrupt that announces events, or a negative number if there is none.
static INTERRUPT: AtomicI32 = AtomicI32::new(-1);

#[unsafe(no_mangle)]
extern "C" fn verbring_configure(first_port: u16, interrupt: c_int) {
    FIRST_PORT.store(first_port, Relaxed);
    INTERRUPT.store(interrupt, Relaxed);
}

pub(crate) fn connect() -> Result<raw::Device, Errno> {
    let mut options = Options::default();
    if let port @ 1.. = FIRST_PORT.load(Relaxed) {
        options.first_port = port;
    }
    raw::Device::connect(Arc::new(Allocator), options)
}

pub(crate) fn errno() -> *mut c_int {
    verbring_errno()
}

/// Both the global allocator and the `Platform`, built on the kernel's hooks.
pub struct Allocator;

// SAFETY: `verbring.h` requires the allocation hook to honour the size and alignment.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        verbring_allocate(layout.size(), layout.align())
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the memory came from `alloc`.
        unsafe { verbring_free(memory, layout.size()) }
    }
}

// SAFETY: `verbring.h` requires of the hooks what `Platform` does. The library itself refuses
// memory that is not contiguous or is too high.
unsafe impl Platform for Allocator {
    unsafe fn write_port(&self, port: u16, value: u32) {
        // SAFETY: a unikernel may use its ports. There is no `nomem`, because the host reads and
        // writes the mailbox during this instruction.
        unsafe {
            asm!("out dx, eax", in("dx") port, in("eax") value, options(nostack, preserves_flags))
        }
    }

    fn allocate(&self, len: usize, _: Placement) -> Option<NonNull<u8>> {
        let start = NonNull::new(verbring_allocate(len, 4096))?;
        // SAFETY: the bytes have just been allocated.
        unsafe { start.write_bytes(0, len) };
        Some(start)
    }

    unsafe fn free(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: the caller promises that this came from `allocate` and is no longer used.
        unsafe { verbring_free(start.as_ptr(), len) }
    }

    fn relax(&self) {
        verbring_wait(false);
    }

    fn translate(&self, start: usize, len: usize) -> Option<Extent> {
        let mut address = 0;
        let len = verbring_translate(start, len, &mut address) as u64;
        (len > 0).then_some(Extent { address, len })
    }
}

/// Ends the unikernel.
pub fn abort(info: &PanicInfo) -> ! {
    let text = super::describe(info);
    // SAFETY: the text is a C string.
    unsafe { verbring_abort(text.as_ptr().cast()) }
}

/// A spin lock that lets the kernel run other threads while it waits.
pub struct RawMutex(AtomicBool);

// SAFETY: only the thread that changes the flag from false to true gets the lock.
unsafe impl lock_api::RawMutex for RawMutex {
    const INIT: Self = Self(AtomicBool::new(false));
    type Guard = ();

    fn lock(&self) {
        while self.try_lock().is_none() {
            verbring_wait(false);
        }
    }

    fn try_lock(&self) -> Option<()> {
        // Pairs with the release in `unlock`, so we see the value as its last holder left it.
        (!self.0.swap(true, Acquire)).then_some(())
    }

    fn is_locked(&self) -> bool {
        self.0.load(Relaxed)
    }

    unsafe fn unlock(&self, (): ()) {
        self.0.store(false, Release);
    }
}

/// Unlocks, lets other threads run, and locks again. The hooks cannot wake a thread, so a waiter
/// keeps checking, and `notify_all` has nothing to do.
pub(crate) fn wait<T>(guard: &mut Guard<T>) {
    Guard::unlocked(guard, || verbring_wait(false));
}

pub(crate) fn notify_all<T>(_: &Guard<T>) {}

/// Takes the place of an eventfd. The program sees the descriptor -1.
pub(crate) struct Notifier {
    has_interrupt: bool,
}

impl Notifier {
    pub fn new(attach: impl FnOnce(c_int) -> Result<(), Errno>) -> Result<Self, Errno> {
        let interrupt = Some(INTERRUPT.load(Relaxed)).filter(|number| *number >= 0);
        Ok(Self { has_interrupt: interrupt.map(attach).transpose()?.is_some() })
    }

    pub fn descriptor(&self) -> c_int {
        -1
    }

    /// Waits until there may be an event. Events are not counted here, so the first call, with
    /// `looks` zero, returns at once and lets the caller check.
    pub fn wait(&self, looks: usize) -> Result<(), Errno> {
        if looks > 0 {
            verbring_wait(self.has_interrupt);
        }
        Ok(())
    }
}

global_asm!(include_str!("memory.s"));
