//! A spin lock that needs no locked instruction while the guest has only one thread. That
//! instruction would be a third of the cost of a post.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, compiler_fence};

use lock_api::{Mutex, MutexGuard, RawMutex};

/// Lock it with [`Host::lock`](crate::host::Host::lock), which knows whether the guest has only one
/// thread, and lets others run while it waits.
pub(crate) type Lock<T> = Mutex<IsHeld, T>;
pub(crate) type Guard<'a, T> = MutexGuard<'a, IsHeld, T>;

pub(crate) struct IsHeld(AtomicBool);

// SAFETY: only the thread that changes the flag from false to true gets the lock.
unsafe impl RawMutex for IsHeld {
    const INIT: Self = Self(AtomicBool::new(false));
    type Guard = ();

    fn lock(&self) {
        while self.try_lock().is_none() {}
    }

    #[inline(always)]
    fn try_lock(&self) -> Option<()> {
        // Pairs with the release in `unlock`, so we see the value as its last holder left it.
        (!self.0.swap(true, Acquire)).then_some(())
    }

    #[inline(always)]
    fn is_locked(&self) -> bool {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    unsafe fn unlock(&self, (): ()) {
        self.0.store(false, Release);
    }
}

/// `alone` must be the flag of [`Platform::alone`](crate::Platform::alone).
#[inline(always)]
pub(crate) fn try_lock<'a, T>(lock: &'a Lock<T>, alone: &AtomicBool) -> Option<Guard<'a, T>> {
    if !alone.load(Relaxed) {
        return lock.try_lock();
    }
    let was_held = lock.is_locked();
    // SAFETY: this only ever sets the flag, so it takes the lock from nobody.
    unsafe { lock.raw() }.0.store(true, Relaxed);
    // Pairs with the release in `unlock`. Without it the compiler could use the value before the
    // store, and a signal handler would find the lock free.
    compiler_fence(Acquire);
    // SAFETY: the lock was free, and there is no other thread that could have taken it since.
    (!was_held).then(|| unsafe { lock.make_guard_unchecked(()) })
}
