//! The lock of the data path. It is fair, so that a control verb gets past a worker that never
//! rests. A process with one thread takes it without a locked instruction, as the C library does
//! its own: two of those would be half the cost of a small write.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use parking_lot::lock_api::{Mutex, MutexGuard, RawMutex};

pub type Lock<T> = Mutex<Tickets, T>;
pub type Guard<'a, T> = MutexGuard<'a, Tickets, T>;

/// Set until the process makes its second thread. Older C libraries do not say.
static ALONE: LazyLock<&AtomicBool> = LazyLock::new(|| {
    static UNKNOWN: AtomicBool = AtomicBool::new(false);
    // SAFETY: the name is a C string, and the variable is a byte that is zero or one.
    unsafe {
        libc::dlsym(libc::RTLD_DEFAULT, c"__libc_single_threaded".as_ptr())
            .cast::<AtomicBool>()
            .as_ref()
    }
    .unwrap_or(&UNKNOWN)
});

pub struct Tickets {
    next: AtomicU32,
    serving: AtomicU32,
}

// SAFETY: each ticket is drawn once, since a thread that is alone has no rival, and only the holder
// of the one being served gets in.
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
