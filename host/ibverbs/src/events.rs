//! The *listener*, which reads the adapter's events and passes them to the objects they concern. It
//! has no thread of its own, and runs mainly from `Hca::progress`.
//!
//! It watches three descriptors: one completion channel shared by all CQs, the context's
//! asynchronous events, and a timer for polling the CQs whose completions raise no interrupt.
//!
//! Each event is acknowledged as soon as it is passed on, so destroying an object never waits.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use verbring_abi::Errno;
use verbring_abi::verbs::{event_type, ibv_comp_channel, ibv_context};
use verbring_host::hca::DeviceEvents;

use crate::context::{Context, Device};
use crate::cq::CompletionQueue;
use crate::library::{Functions, Object, created, filled};

/// How often a busy worker makes the system call that finds events.
const BUSY_PERIOD: Duration = Duration::from_micros(10);
/// How often to look whether the device is still there.
pub const PRESENCE_PERIOD: Duration = Duration::from_millis(500);
/// How often all the CQs that no interrupt covers are polled. Each check for events in between also
/// polls up to `POLLED_IN_PASSING` of them.
const POLLING_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
const POLLED_IN_PASSING: usize = 16;
/// How long the adapter gets to report a failed queue pair's own error and flushes, before the back
/// end flushes what is left.
const RECHECK_DELAY: Duration = Duration::from_millis(100);
/// The most events to take from one descriptor at a time, because they may never stop coming.
const TURN: usize = 1 << 10;

/// An object that receives asynchronous events. Its methods must take no lock that is held while a
/// CQ is polled, because a poll may deliver events.
pub trait Subject: Send + Sync {
    fn report(&self, event_type: u32);
    /// Called `RECHECK_DELAY` after a failure, when the adapter has had time to report its effects.
    fn recheck(&self) {}
    /// Stops the object from accessing memory, because the device has failed or is being removed.
    fn stop(&self) {}
}

/// A subject's registration with the listener, keyed by the address of its libibverbs object. Drop
/// it before destroying that object, because a new one may get the same address.
pub struct Listed(Arc<Context>, u64);

impl Listed {
    pub fn new<T>(context: &Arc<Context>, object: Object<T>, subject: Arc<dyn Subject>) -> Self {
        context.listener.subjects.lock().insert(object.address(), subject);
        Self(context.clone(), object.address())
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let _subject = self.0.listener.subjects.lock().remove(&self.1);
        self.0.listener.queues.lock().remove(&self.1);
    }
}

/// When to check next for events and for the device's presence, if no wake-up comes first.
struct Schedule {
    events: Instant,
    presence: Instant,
}

pub struct Listener {
    verbs: &'static Functions,
    context: Object<ibv_context>,
    pub channel: Object<ibv_comp_channel>,
    /// Readable when one of the three descriptors is.
    pub any: OwnedFd,
    /// Runs while `polled` has a queue.
    timer: OwnedFd,
    polled: Mutex<VecDeque<Weak<CompletionQueue>>>,
    /// Held while events are taken from the channel.
    schedule: Mutex<Schedule>,
    /// Held while asynchronous events are taken, which keeps them in order.
    subjects: Mutex<HashMap<u64, Arc<dyn Subject>>>,
    /// The subjects that have failed, each with the time at which to call its `recheck`.
    rechecks: Mutex<VecDeque<(Instant, u64)>>,
    pub queues: Mutex<HashMap<u64, Weak<CompletionQueue>>>,
    pub devices: Mutex<Vec<DeviceEvents>>,
    /// A file in the device's sysfs directory. Removing a Soft-RoCE device raises no event, and
    /// blocks until its users close it. But reading this file then fails, which reveals the
    /// removal.
    presence: Option<File>,
    /// A sleep has ended, so there are probably events.
    pub woken: AtomicBool,
    failed: AtomicBool,
    /// The failure has been handled: the queue pairs are stopped, and from now on the back end
    /// flushes their requests itself.
    gone: AtomicBool,
}

impl Listener {
    /// `folder` is the device's directory in sysfs.
    pub fn new(device: &Device, folder: &str) -> Result<Self, Errno> {
        let errno = |error: rustix::io::Errno| Errno(error.raw_os_error());
        let now = Instant::now();
        let listener = Self {
            verbs: device.verbs,
            context: device.raw,
            any: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(errno)?,
            timer: timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
                .map_err(errno)?,
            polled: Mutex::default(),
            // SAFETY: the context is open.
            channel: created(|| unsafe { (device.verbs.ibv_create_comp_channel)(device.raw) })?,
            schedule: Mutex::new(Schedule { events: now, presence: now }),
            subjects: Mutex::default(),
            rechecks: Mutex::default(),
            queues: Mutex::default(),
            devices: Mutex::default(),
            presence: File::open(Path::new(folder).join("ibdev")).ok(),
            woken: false.into(),
            failed: false.into(),
            gone: false.into(),
        };
        for source in listener.descriptors() {
            let flags = fcntl_getfl(source).map_err(errno)?;
            fcntl_setfl(source, flags | OFlags::NONBLOCK).map_err(errno)?;
            let data = epoll::EventData::new_u64(0);
            epoll::add(&listener.any, source, data, epoll::EventFlags::IN).map_err(errno)?;
        }
        Ok(listener)
    }

    /// The descriptors of the completion channel, the asynchronous events and the timer.
    fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        // SAFETY: the channel is destroyed only when `self` is dropped, and keeps its descriptor.
        let channel = unsafe { BorrowedFd::borrow_raw((*self.channel.as_ptr()).fd) };
        // SAFETY: the context outlives `self`, and keeps its descriptor.
        let events = unsafe { BorrowedFd::borrow_raw((*self.context.as_ptr()).async_fd) };
        [channel, events, self.timer.as_fd()]
    }

    pub fn recheck_later(&self, subject: u64) {
        self.rechecks.lock().push_back((Instant::now() + RECHECK_DELAY, subject));
    }

    fn recheck_due(&self, now: Instant) {
        loop {
            let due = self.rechecks.lock().pop_front_if(|(time, _)| *time <= now);
            let Some((_, subject)) = due else { return };
            if let Some(subject) = self.subjects.lock().get(&subject) {
                subject.recheck();
            }
        }
    }

    /// Polls `queue` periodically, until its `poll_for_sleeper` returns false.
    pub fn poll_meanwhile(&self, queue: Weak<CompletionQueue>) {
        let mut polled = self.polled.lock();
        if polled.is_empty() {
            self.set_timer(POLLING_PERIOD);
        }
        polled.push_back(queue);
    }

    fn set_timer(&self, period: Timespec) {
        let setting = Itimerspec { it_interval: period, it_value: period };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting).expect("a valid period");
    }

    /// Polls at most `most` of the listed CQs, round robin. The caller holds the `schedule` lock.
    fn poll_queues(&self, most: usize) {
        let count = self.polled.lock().len().min(most);
        for _ in 0..count {
            // The CQ stays in the list during its poll, so that an empty list always means a
            // stopped timer.
            let queue = self.polled.lock()[0].clone();
            let stays = queue.upgrade().is_some_and(CompletionQueue::poll_for_sleeper);
            let mut polled = self.polled.lock();
            polled.pop_front();
            if stays {
                polled.push_back(queue);
            } else if polled.is_empty() {
                self.set_timer(Timespec::default());
            }
        }
    }

    #[inline]
    pub fn is_gone(&self) -> bool {
        self.gone.load(SeqCst)
    }

    /// Passes events on if it is time to look for them and nobody else is doing so.
    #[inline]
    pub fn attend_if_due(&self) -> bool {
        let Some(mut schedule) = self.schedule.try_lock() else { return false };
        let woken = self.woken.load(Relaxed) && self.woken.swap(false, Relaxed);
        (woken || Instant::now() >= schedule.events) && self.pass_on(&mut schedule)
    }

    /// Passes events on, and returns whether there were any.
    pub fn attend(&self) -> bool {
        self.pass_on(&mut self.schedule.lock())
    }

    fn pass_on(&self, schedule: &mut Schedule) -> bool {
        if self.is_gone() {
            return false;
        }
        let mut sources = self.descriptors().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let unknown = poll(&mut sources, Some(&Timespec::default())).is_err();
        let [completions, others, timer] =
            sources.map(|source| unknown || !source.revents().is_empty());
        let any = (completions && self.take_completion_events())
            | (others && self.take_asynchronous_events());
        let expired = timer && rustix::io::read(&self.timer, &mut [0; 8]).is_ok();
        self.poll_queues(if expired { usize::MAX } else { POLLED_IN_PASSING });
        let now = Instant::now();
        self.recheck_due(now);
        schedule.events = now + BUSY_PERIOD;
        if now >= schedule.presence {
            schedule.presence = now + PRESENCE_PERIOD;
            let read = self.presence.as_ref().and_then(|file| file.read_at(&mut [0], 0).err());
            if read.is_some_and(|error| error.raw_os_error() == Some(libc::ENODEV)) {
                self.failed.store(true, Relaxed);
            }
        }
        if self.failed.load(Relaxed) {
            self.give_up();
            return true;
        }
        any
    }

    /// Passes on the pending completion events, and returns whether there were any.
    fn take_completion_events(&self) -> bool {
        for taken in 0..TURN {
            // SAFETY: the channel is destroyed only when `self` is dropped.
            let event =
                filled(|cq| unsafe { (self.verbs.ibv_get_cq_event)(self.channel, cq, &mut 0) });
            let Ok(Some(cq)) = event else { return taken > 0 };
            let queue = self.queues.lock().get(&cq.address()).cloned();
            // SAFETY: `ibv_destroy_cq` waits until the CQ's events are acknowledged, so it still
            // exists.
            unsafe { (self.verbs.ibv_ack_cq_events)(cq, 1) };
            if let Some(queue) = queue.and_then(|queue| queue.upgrade()) {
                queue.interrupt();
            }
        }
        true
    }

    /// Passes on the pending asynchronous events, and returns whether there were any.
    pub fn take_asynchronous_events(&self) -> bool {
        let subjects = self.subjects.lock();
        for taken in 0..TURN {
            // SAFETY: the context is open.
            let next =
                filled(|event| unsafe { (self.verbs.ibv_get_async_event)(self.context, event) });
            let Ok(event) = next else {
                self.failed.fetch_or(matches!(next, Err(Errno::EIO)), Relaxed);
                return taken > 0;
            };
            match (event.event_type, event.port()) {
                (event_type::DEVICE_FATAL, _) => self.failed.store(true, Relaxed),
                (kind, Some(port)) => self.raise(kind, port),
                (kind, None) if let Some(subject) = subjects.get(&event.element) => {
                    subject.report(kind)
                }
                _ => {}
            }
            // SAFETY: the event came from the library, which does not destroy its object until the
            // event is acknowledged.
            unsafe { (self.verbs.ibv_ack_async_event)(&event) };
        }
        true
    }

    /// Waits a little for an asynchronous event, and passes on those that there are.
    pub fn await_asynchronous_event(&self) {
        // Keep the wait short: a worker may take the event first, and this poll would then miss it.
        const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
        let _ = poll(&mut [PollFd::new(&self.descriptors()[1], PollFlags::IN)], Some(&PAUSE));
        self.take_asynchronous_events();
    }

    fn raise(&self, event_type: u32, port: u8) {
        self.devices.lock().iter().for_each(|device| device.raise(event_type, port));
    }

    #[cold]
    fn give_up(&self) {
        tracing::warn!("the adapter has failed or has been removed");
        self.subjects.lock().values().for_each(|subject| subject.stop());
        self.gone.store(true, SeqCst);
        let queues = Vec::from_iter(self.queues.lock().values().cloned());
        queues.iter().filter_map(Weak::upgrade).for_each(|queue| queue.interrupt());
        self.raise(event_type::DEVICE_FATAL, 0);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // SAFETY: every CQ keeps the listener alive, so none uses the channel any more. The context
        // is closed only after this.
        unsafe { (self.verbs.ibv_destroy_comp_channel)(self.channel) };
    }
}
