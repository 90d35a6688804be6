//! A mutex with a condition variable, for code that must sleep or hold a lock from one verb to the
//! next.

use core::cell::UnsafeCell;
use core::ops::{Deref, DerefMut};

use crate::system::RawMutex;

pub struct Mutex<T> {
    raw: RawMutex,
    value: UnsafeCell<T>,
}

// SAFETY: the value is only reached with the mutex held.
unsafe impl<T: Send> Sync for Mutex<T> {}

pub struct Guard<'a, T>(&'a Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self { raw: RawMutex::new(), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        self.raw.lock();
        Guard(self)
    }

    /// Recreates the guard that an earlier verb passed to `mem::forget` to keep the mutex locked.
    ///
    /// # Safety
    ///
    /// This thread must hold the mutex, and no other guard of it.
    #[inline]
    pub unsafe fn resume(&self) -> core::mem::ManuallyDrop<Guard<'_, T>> {
        core::mem::ManuallyDrop::new(Guard(self))
    }
}

impl<T> Guard<'_, T> {
    /// Unlocks, sleeps until [`Guard::announce`] or a spurious wake-up, and locks again.
    pub fn wait(&mut self) {
        // SAFETY: this thread holds the mutex.
        unsafe { self.0.raw.wait() };
    }

    pub fn announce(&self) {
        self.0.raw.announce();
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this thread holds the mutex.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this thread holds the mutex, through this guard alone.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this thread holds the mutex.
        unsafe { self.0.raw.unlock() };
    }
}
