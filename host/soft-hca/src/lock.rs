//! The ticket lock that the data path uses.
//!
//! It is fair, so a control verb gets its turn even against a worker that locks continuously. While
//! the process has only one thread, it is taken without a locked instruction, as the C library's
//! own locks are. Two locked instructions would be half the cost of a small RDMA write.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use parking_lot::lock_api::{Mutex, MutexGuard, RawMutex};

pub type Lock<T> = Mutex<Tickets, T>;
pub type Guard<'a, T> = MutexGuard<'a, Tickets, T>;

/// True until the process creates its second thread. Always false with an older C library that
/// lacks `__libc_single_threaded`.
static ALONE: LazyLock<&AtomicBool> = LazyLock::new(|| {
    static UNKNOWN: AtomicBool = AtomicBool::new(false);
    // SAFETY: the name is NUL-terminated.
    let symbol = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__libc_single_threaded".as_ptr()) };
    // SAFETY: if the symbol exists, it is a static byte of the C library that holds zero or one,
    // and so a valid `AtomicBool`.
    unsafe { symbol.cast::<AtomicBool>().as_ref() }.unwrap_or(&UNKNOWN)
});

pub struct Tickets {
    next: AtomicU32,
    serving: AtomicU32,
}

// SAFETY: only the holder of the ticket being served gets the lock, and no ticket is drawn twice.
// `next` is incremented atomically, except when the process has no other thread to race with.
unsafe impl RawMutex for Tickets {
    const INIT: Self = Self { next: AtomicU32::new(0), serving: AtomicU32::new(0) };
    type Guard = ();

    #[inline(always)]
    fn lock(&self) {
        let ticket = if ALONE.load(Relaxed) {
            let ticket = self.next.load(Relaxed);
            self.next.store(ticket.wrapping_add(1), Relaxed);
            ticket
        } else {
            self.next.fetch_add(1, Relaxed)
        };
        // Pairs with the release in `unlock`, as does the load in `try_lock`.
        while self.serving.load(Acquire) != ticket {
            std::thread::yield_now();
        }
    }

    #[inline]
    fn try_lock(&self) -> Option<()> {
        let ticket = self.serving.load(Acquire);
        self.next.compare_exchange(ticket, ticket.wrapping_add(1), Relaxed, Relaxed).ok().map(drop)
    }

    fn is_locked(&self) -> bool {
        self.next.load(Relaxed) != self.serving.load(Relaxed)
    }

    #[inline(always)]
    unsafe fn unlock(&self, (): ()) {
        self.serving.store(self.serving.load(Relaxed).wrapping_add(1), Release);
    }
}
