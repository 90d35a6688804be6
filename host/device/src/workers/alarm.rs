//! How the rest of the host gets a worker's attention.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Wake, Waker};

use parking_lot::Mutex;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

pub(super) struct Alarm {
    pub event: EventFd,
    /// The worker sleeps, with no time set for looking again.
    armed: AtomicBool,
    /// The idle completion queues that have an entry now.
    ready: Mutex<Vec<usize>>,
    any_ready: AtomicBool,
}

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let (armed, ready, any_ready) = Default::default();
        Ok(Self { event: EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?, armed, ready, any_ready })
    }

    pub fn sound(&self) {
        // Fails only when the count is about to overflow, which takes centuries.
        let _ = self.event.write(1);
    }

    /// What an adapter wakes when the lane's completion queue number `index` is ready.
    pub fn waker(self: &Arc<Self>, index: usize) -> Waker {
        Arc::new(CompletionWaker { alarm: self.clone(), index }).into()
    }

    /// Has the next queue that is ready sound the alarm. Look at [`Alarm::has_ready`] afterwards.
    pub fn arm(&self) {
        self.armed.store(true, SeqCst);
    }

    pub fn disarm(&self) {
        self.armed.store(false, Relaxed);
    }

    pub fn has_ready(&self) -> bool {
        self.any_ready.load(SeqCst)
    }

    /// The same for a worker that will look again.
    #[inline]
    pub fn may_have_ready(&self) -> bool {
        self.any_ready.load(Relaxed)
    }

    pub fn take_ready(&self, each: impl FnMut(usize)) {
        self.any_ready.store(false, SeqCst);
        self.ready.lock().drain(..).for_each(each);
    }
}

struct CompletionWaker {
    alarm: Arc<Alarm>,
    index: usize,
}

impl Wake for CompletionWaker {
    fn wake(self: Arc<Self>) {
        self.alarm.ready.lock().push(self.index);
        // The mirror image of `arm` and `has_ready`: one of the two sees the other's store.
        self.alarm.any_ready.store(true, SeqCst);
        if self.alarm.armed.swap(false, SeqCst) {
            self.alarm.sound();
        }
    }
}
