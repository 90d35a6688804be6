//! Shared memory. The other side may change it at any moment, so every access is atomic.
//!
//! A ring, a board or an inbox is a view of a slice of [`Line`]s, and borrows them. To store a view
//! beyond that borrow, use [`Held`], which also keeps the memory mapped.

use alloc::sync::Arc;
use core::ops::Deref;

use yoke::Yoke;
use yoke::erased::ErasedArcCart;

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

/// A reference into shared memory, together with the owner that keeps the memory mapped. The owner
/// is dropped with the last `Held` that refers to it.
pub struct Held<T: ?Sized + 'static>(Yoke<&'static T, ErasedArcCart>);

impl<T: ?Sized> Held<T> {
    /// What `view` borrows from `owner`.
    pub fn new<O: Send + Sync + 'static>(owner: Arc<O>, view: impl FnOnce(&O) -> &T) -> Self {
        Self(Yoke::<&T, _>::attach_to_cart(owner, view).erase_arc_cart())
    }

    /// A part or another view of the same memory.
    pub fn map<U: ?Sized>(&self, view: impl FnOnce(&T) -> &U) -> Held<U> {
        Held(self.0.map_project_cloned(|whole, _| view(whole)))
    }
}

impl<T: ?Sized> Clone for Held<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: ?Sized> Deref for Held<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.0.get()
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
