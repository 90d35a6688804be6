//! Memory that the other side may change at any moment, and so is only touched atomically.

use core::ops::Deref;
use core::ptr::NonNull;

use crate::sync::AtomicU64;

/// One cache line of shared memory.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Line(pub(crate) [AtomicU64; 8]);

impl Line {
    /// Starts fetching this line for writing, so that a later store does not wait for the peer.
    #[inline(always)]
    pub(crate) fn prefetch_for_write(&self) {
        prefetch_for_write(core::ptr::from_ref(self).addr());
    }

    /// Starts fetching this line for reading, so that a later load does not wait for the peer.
    #[inline(always)]
    pub(crate) fn prefetch_for_read(&self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch has no effect that a program can observe.
        unsafe {
            let line = core::ptr::from_ref(self);
            core::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
        }
    }
}

/// The same for the line at any address, which need not be mapped.
#[inline(always)]
pub fn prefetch_for_write(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect that a program can observe.
    unsafe {
        core::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}

/// A run of shared cache lines that somebody else keeps mapped.
#[derive(Clone, Copy)]
pub struct Lines(NonNull<[Line]>);

// SAFETY: this is a shared reference to atomics in all but its lifetime.
unsafe impl Send for Lines {}
// SAFETY: as above.
unsafe impl Sync for Lines {}

impl Lines {
    /// Views `count` lines from `first`.
    ///
    /// # Safety
    ///
    /// The lines must be aligned, and stay readable and writable while any copy of the view is used.
    pub unsafe fn new(first: NonNull<Line>, count: usize) -> Self {
        Self(NonNull::slice_from_raw_parts(first, count))
    }

    /// Splits the view after `count` lines. Panics if it has fewer.
    pub fn split_at(self, count: usize) -> (Self, Self) {
        let (before, after) = self[..].split_at(count);
        (Self(before.into()), Self(after.into()))
    }
}

impl Deref for Lines {
    type Target = [Line];

    #[inline(always)]
    fn deref(&self) -> &[Line] {
        // SAFETY: the contract of `new`.
        unsafe { self.0.as_ref() }
    }
}

/// A power-of-two number of lines, indexed by a position that wraps.
#[derive(Clone, Copy)]
pub(crate) struct Slots(Lines);

impl Slots {
    pub(crate) fn new(lines: Lines) -> Self {
        assert!(lines.len().is_power_of_two());
        Self(lines)
    }

    pub(crate) fn count(&self) -> u32 {
        self.0.len() as u32
    }

    #[inline(always)]
    pub(crate) fn at(&self, position: u32) -> &Line {
        // SAFETY: the length is not zero, so the masked index is below it.
        unsafe { self.0.get_unchecked(position as usize & (self.0.len() - 1)) }
    }
}

/// `value`, in a way that keeps the compiler from loading it together with its neighbours.
#[inline(always)]
pub(crate) fn apart(mut value: u32) -> u32 {
    // SAFETY: there is no instruction.
    unsafe {
        core::arch::asm!("/* {0:e} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags))
    };
    value
}
