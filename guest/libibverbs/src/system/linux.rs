//! System services for a program under `verbring run`, which has a C library.

use alloc::sync::Arc;
use core::alloc::{GlobalAlloc, Layout};
use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::panic::PanicInfo;
use core::ptr;

use verbring_abi::Errno;
use verbring_guest::{Options, Platform, raw};

use super::runner::Runner;
use crate::mutex::{Guard, Mutex};

/// The function that creates the platform. A library that embeds the device in an ordinary process
/// replaces it.
pub static PLATFORM: Mutex<fn() -> Arc<dyn Platform>> = Mutex::new(|| Arc::new(Runner));

pub(crate) fn connect() -> Result<raw::Device, Errno> {
    let mut options = Options::default();
    // Room for a hundred thousand queue pairs. Pages that are not used cost nothing.
    options.pool_len = 32 << 20;
    raw::Device::connect(PLATFORM.lock()(), options)
}

pub(crate) fn errno() -> *mut c_int {
    // SAFETY: the call has no conditions.
    unsafe { libc::__errno_location() }
}

fn last_errno() -> Errno {
    // SAFETY: the location is this thread's.
    Errno(unsafe { *errno() })
}

/// The C library's heap.
pub struct Allocator;

// SAFETY: `posix_memalign` returns memory of the size and alignment asked for, or nothing.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut memory = ptr::null_mut();
        // SAFETY: the call writes one pointer, and only if it succeeds.
        unsafe { libc::posix_memalign(&raw mut memory, layout.align().max(8), layout.size()) };
        memory.cast()
    }

    unsafe fn dealloc(&self, memory: *mut u8, _: Layout) {
        // SAFETY: the memory came from `alloc`.
        unsafe { libc::free(memory.cast()) }
    }
}

/// Ends the program.
pub fn abort(info: &PanicInfo) -> ! {
    let text = super::describe(info);
    // SAFETY: the text is a C string.
    unsafe {
        libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), libc::strlen(text.as_ptr().cast()));
        libc::abort()
    }
}

/// The C library's mutex, with a condition variable.
pub struct RawMutex(UnsafeCell<libc::pthread_mutex_t>, UnsafeCell<libc::pthread_cond_t>);

// SAFETY: both are made for threads to share, and only the C library touches them.
unsafe impl Sync for RawMutex {}

// SAFETY: a default pthread mutex has one holder at a time. It is not recursive.
unsafe impl lock_api::RawMutex for RawMutex {
    const INIT: Self = Self(
        UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER),
        UnsafeCell::new(libc::PTHREAD_COND_INITIALIZER),
    );
    type Guard = ();

    #[inline]
    fn lock(&self) {
        // SAFETY: the mutex is initialised, and cannot move while it is borrowed.
        unsafe { libc::pthread_mutex_lock(self.0.get()) };
    }

    fn try_lock(&self) -> Option<()> {
        // SAFETY: as in `lock`.
        (unsafe { libc::pthread_mutex_trylock(self.0.get()) } == 0).then_some(())
    }

    fn is_locked(&self) -> bool {
        // SAFETY: it is unlocked only if this thread has just locked it.
        self.try_lock().map(|()| unsafe { self.unlock(()) }).is_none()
    }

    #[inline]
    unsafe fn unlock(&self, (): ()) {
        // SAFETY: the caller promises that this thread holds the mutex.
        unsafe { libc::pthread_mutex_unlock(self.0.get()) };
    }
}

/// Unlocks, sleeps until `notify_all` or a spurious wake-up, and locks again.
pub(crate) fn wait<T>(guard: &mut Guard<T>) {
    // SAFETY: the guard shows that this thread holds the mutex, and it cannot be used until the
    // call has taken the mutex again.
    unsafe {
        let RawMutex(mutex, condition) = Guard::mutex(guard).raw();
        libc::pthread_cond_wait(condition.get(), mutex.get());
    }
}

pub(crate) fn notify_all<T>(guard: &Guard<T>) {
    // SAFETY: the condition variable is initialised, and the mutex is left as it is.
    unsafe { libc::pthread_cond_broadcast(Guard::mutex(guard).raw().1.get()) };
}

/// An eventfd in which the host counts the waiting events of a channel or a context. So `read` does
/// the waiting, with the kernel's own rules for `O_NONBLOCK` and signals.
pub(crate) struct Notifier(c_int);

impl Notifier {
    pub fn new(attach: impl FnOnce(c_int) -> Result<(), Errno>) -> Result<Self, Errno> {
        // SAFETY: the call takes no pointer.
        match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_SEMAPHORE) } {
            ..0 => Err(last_errno()),
            descriptor => {
                let notifier = Self(descriptor);
                attach(descriptor).map(|()| notifier)
            }
        }
    }

    pub fn descriptor(&self) -> c_int {
        self.0
    }

    /// Takes one from the eventfd's count, and blocks while that is zero.
    pub fn wait(&self, _looks: usize) -> Result<(), Errno> {
        // SAFETY: the buffer has the 8 bytes that the call may write.
        let read = unsafe { libc::read(self.0, [0_u8; 8].as_mut_ptr().cast(), 8) };
        if read < 0 { Err(last_errno()) } else { Ok(()) }
    }
}

impl Drop for Notifier {
    fn drop(&mut self) {
        // SAFETY: the descriptor is the library's.
        unsafe { libc::close(self.0) };
    }
}
