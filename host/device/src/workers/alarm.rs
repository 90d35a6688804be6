//! Lets other host threads wake a worker, and tell it which idle CQs have new completions.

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
    /// The indices of the idle CQs that have had a completion since they were armed.
    ready: Mutex<Vec<usize>>,
    any_ready: AtomicBool,
}

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let event = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
        Ok(Self { event, armed: false.into(), ready: Mutex::default(), any_ready: false.into() })
    }

    pub fn sound(&self) {
        // Fails only when the count is about to overflow, which takes centuries.
        let _ = self.event.write(1);
    }

    /// A waker for the adapter to call when the shard's CQ at `index` has a completion.
    pub fn waker(self: &Arc<Self>, index: usize) -> Waker {
        Arc::new(CompletionWaker { alarm: self.clone(), index }).into()
    }

    /// Asks that the next CQ to become ready wake the worker. Check [`Alarm::has_ready`]
    /// afterwards, for one that became ready earlier.
    pub fn arm(&self) {
        self.armed.store(true, SeqCst);
    }

    pub fn disarm(&self) {
        self.armed.store(false, Relaxed);
    }

    pub fn has_ready(&self) -> bool {
        self.any_ready.load(SeqCst)
    }

    /// A relaxed [`Alarm::has_ready`] for a polling worker, which will check again if it misses
    /// one.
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
        // This stores `any_ready` and then reads `armed`. The worker, in `arm` and `has_ready`,
        // stores `armed` and then reads `any_ready`. All four are `SeqCst`, so at least one side
        // sees the other's store, and the worker cannot sleep through this completion.
        self.alarm.any_ready.store(true, SeqCst);
        if self.alarm.armed.swap(false, SeqCst) {
            self.alarm.sound();
        }
    }
}
