//! A spin lock that needs no locked instruction while the guest has only one thread. That
//! instruction would be a third of the cost of a post.

use core::cell::UnsafeCell;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, compiler_fence};

#[derive(Default)]
pub(crate) struct Lock<T> {
    held: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is only reached through a guard, and there is one at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

pub(crate) struct Guard<'a, T>(&'a Lock<T>);

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self { held: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }

    pub fn is_held(&self) -> bool {
        self.held.load(Relaxed)
    }

    /// `alone` must be the flag of [`Platform::alone`](crate::Platform::alone).
    #[inline(always)]
    pub fn try_lock(&self, alone: &AtomicBool) -> Option<Guard<'_, T>> {
        let was_held = if alone.load(Relaxed) {
            let was_held = self.is_held();
            self.held.store(true, Relaxed);
            // Pairs with the release in `drop`. Without it the compiler could use the value before
            // the store, and a signal handler would find the lock free.
            compiler_fence(Acquire);
            was_held
        } else {
            self.held.swap(true, Acquire)
        };
        (!was_held).then(|| Guard(self))
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: `try_lock` gives out one guard at a time, so nothing else can reach the value.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: `try_lock` gives out one guard at a time, so nothing else can reach the value.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.held.store(false, Release);
    }
}
