//! Views of shared memory. The other side may change it at any moment, so every access is atomic.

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

/// Starts fetching the cache line at `address` for writing. The address need not be mapped.
#[inline(always)]
pub fn prefetch_for_write(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect that a program can observe.
    unsafe {
        core::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}

/// Consecutive cache lines of shared memory. The view does not own them or keep them mapped.
#[derive(Clone, Copy)]
pub struct Lines(NonNull<[Line]>);

// SAFETY: `Lines` acts as a `&[Line]` without a lifetime, and a `Line` holds only atomics.
unsafe impl Send for Lines {}
// SAFETY: every access through the view is atomic, so threads may share it.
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
        // SAFETY: the caller of `new` promised that the lines are aligned and stay mapped while the
        // view is used.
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

/// Returns `value` through an empty `asm!` block, which keeps the compiler from merging its load
/// with those of neighbouring fields.
#[inline(always)]
pub(crate) fn apart(mut value: u32) -> u32 {
    // SAFETY: the assembly is only a comment, so it executes nothing.
    unsafe {
        core::arch::asm!("/* {0:e} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags))
    };
    value
}
