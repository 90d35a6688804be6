//! Waiting: for an event, without an executor, and for a limited time.

use core::future::poll_fn;
use core::pin::{Pin, pin};
use core::task::{Context, Poll, Waker};
use core::time::Duration;

use event_listener::{Event, EventListener};

use super::{Device, Error};

/// Has the next notification of `event` wake the task. The caller must hold the lock under which
/// `event` is notified, so that none is missed.
///
/// The listener must be dropped under that lock too. `event` has a spin lock of its own that never
/// calls `Platform::relax`, so no thread may ever find it taken.
pub(super) fn listen(event: &Event, listener: &mut Option<EventListener>, context: &mut Context) {
    // A listener serves for one notification. Take that before replacing the listener, which would
    // otherwise pass it on to another task.
    while Pin::new(listener.get_or_insert_with(|| event.listen())).poll(context).is_ready() {
        *listener = None;
    }
}

impl Device {
    /// Polls `future` until it resolves. In between, the kernel may run its other threads.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let mut future = pin!(future);
        let mut context = Context::from_waker(Waker::noop());
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut context) {
                return output;
            }
            self.0.pd.host().platform.relax();
        }
    }

    /// Awaits `future` for at most `limit`, counted from the first poll. It never sleeps, even after
    /// [`Device::use_interrupt`].
    ///
    /// Verbs cannot cancel one operation, so it stays posted. Pass `&mut operation` to await it
    /// again later, or drop its queue pair to get its buffer back at once.
    pub async fn timeout<F: Future>(&self, limit: Duration, future: F) -> Result<F::Output, Error> {
        let now = || self.0.pd.host().platform.now().ok_or(Error::NoClock);
        let deadline = now()?.saturating_add(limit);
        let mut future = pin!(future);
        poll_fn(|context| {
            // Read the clock before the poll. Otherwise a thread that lost its core in between would
            // time out although the operation had completed in time.
            let is_late = now()? >= deadline;
            match future.as_mut().poll(context) {
                Poll::Ready(output) => Poll::Ready(Ok(output)),
                Poll::Pending if is_late => Poll::Ready(Err(Error::TimedOut)),
                Poll::Pending => {
                    context.waker().wake_by_ref();
                    Poll::Pending
                }
            }
        })
        .await
    }
}
