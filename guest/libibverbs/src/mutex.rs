//! A mutex for code that must sleep, or hold a lock from one verb to the next.

use core::mem::ManuallyDrop;

use crate::system::RawMutex;

pub type Mutex<T> = lock_api::Mutex<RawMutex, T>;
pub type Guard<'a, T> = lock_api::MutexGuard<'a, RawMutex, T>;

/// Recreates the guard that an earlier verb passed to `mem::forget` to keep the mutex locked.
///
/// # Safety
///
/// This thread must hold the mutex, and no other guard of it.
#[inline]
pub unsafe fn resume<T>(mutex: &Mutex<T>) -> ManuallyDrop<Guard<'_, T>> {
    // SAFETY: the caller promises that this will be the only guard of a mutex that it holds.
    ManuallyDrop::new(unsafe { mutex.make_guard_unchecked(()) })
}
