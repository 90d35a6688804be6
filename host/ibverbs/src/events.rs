//! The adapter's two descriptors: one channel for every completion queue, and asynchronous events.
//! Beside them is a timer for the queues that no interrupt covers.
//!
//! Each event is acknowledged as soon as it is passed on, so destroying an object never waits.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use verbring_abi::Errno;
use verbring_abi::verbs::{event_type, ibv_async_event, ibv_comp_channel, ibv_context};
use verbring_host::hca::DeviceEvents;

use crate::context::{Context, Device};
use crate::cq::CompletionQueue;
use crate::library::{Functions, Object, created, done};

/// How often a busy worker makes the system call that finds events.
const BUSY_PERIOD: Duration = Duration::from_micros(10);
/// How often to look whether the device is still there.
pub const PRESENCE_PERIOD: Duration = Duration::from_millis(500);
/// How often every queue that no interrupt covers is polled, and how many are on other occasions.
const POLLING_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
const POLLED_IN_PASSING: usize = 16;
/// How long the adapter may take to flush a failed queue pair, with the true cause first.
const SETTLING: Duration = Duration::from_millis(100);
/// The most events to take from one descriptor at a time, since they need never end.
const TURN: usize = 1 << 10;

/// What asynchronous events can be about. Its methods take no lock that polling holds.
pub trait Subject: Send + Sync {
    fn report(&self, event_type: u32);
    /// The adapter has had time to report all that follows from its failure.
    fn settle(&self) {}
    /// Makes it leave memory alone, since the device is going.
    fn stop(&self) {}
}

/// A subject's place among those that events are passed to. Drop it before destroying the object,
/// whose address the next one may get.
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

/// When the descriptors, and the device's presence, are next looked at unasked.
struct Schedule {
    events: Instant,
    presence: Instant,
}

pub struct Listener {
    verbs: &'static Functions,
    context: Object<ibv_context>,
    pub channel: Object<ibv_comp_channel>,
    /// Readable when one of the three descriptors is.
    any: OwnedFd,
    /// Runs while `polled` has a queue.
    timer: OwnedFd,
    polled: Mutex<VecDeque<Weak<CompletionQueue>>>,
    /// Held while events are taken from the channel.
    schedule: Mutex<Schedule>,
    /// Held while asynchronous events are taken, which keeps them in order.
    subjects: Mutex<HashMap<u64, Arc<dyn Subject>>>,
    /// Subjects that have failed, each with the time when it has settled.
    settling: Mutex<VecDeque<(Instant, u64)>>,
    pub queues: Mutex<HashMap<u64, Weak<CompletionQueue>>>,
    pub devices: Mutex<Vec<DeviceEvents>>,
    /// A file in the device's folder in sysfs. Soft-RoCE's removal raises no event and waits for
    /// its users to leave, but makes this unreadable.
    presence: OnceLock<File>,
    /// A sleep has ended, so there are probably events.
    pub woken: AtomicBool,
    failed: AtomicBool,
    /// The failure has been dealt with: the queues are stopped, and will be flushed from here.
    gone: AtomicBool,
}

impl Listener {
    pub fn new(device: &Device) -> Result<Self, Errno> {
        let errno = |error: rustix::io::Errno| Errno(error.raw_os_error());
        let (verbs, context, now) = (device.verbs, device.raw, Instant::now());
        let listener = Self {
            verbs,
            context,
            any: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(errno)?,
            timer: timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
                .map_err(errno)?,
            polled: Mutex::default(),
            // SAFETY: the context is open.
            channel: created(|| unsafe { (verbs.ibv_create_comp_channel)(context) })?,
            schedule: Mutex::new(Schedule { events: now, presence: now }),
            subjects: Mutex::default(),
            settling: Mutex::default(),
            queues: Mutex::default(),
            devices: Mutex::default(),
            presence: OnceLock::new(),
            woken: false.into(),
            failed: false.into(),
            gone: false.into(),
        };
        for source in listener.descriptors() {
            let (data, flags) = (epoll::EventData::new_u64(0), epoll::EventFlags::IN);
            fcntl_getfl(source)
                .and_then(|old| fcntl_setfl(source, old | OFlags::NONBLOCK))
                .and_then(|()| epoll::add(&listener.any, source, data, flags))
                .map_err(errno)?;
        }
        Ok(listener)
    }

    pub fn watch_presence(&self, folder: &str) {
        if let Ok(file) = File::open(Path::new(folder).join("ibdev")) {
            self.presence.get_or_init(|| file);
        }
    }

    /// The channel's, that of asynchronous events, and the timer.
    fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        // SAFETY: the channel and the context outlive `self`, and keep their descriptors.
        let [channel, events] = unsafe {
            [(*self.channel.as_ptr()).fd, (*self.context.as_ptr()).async_fd]
                .map(|descriptor| BorrowedFd::borrow_raw(descriptor))
        };
        [channel, events, self.timer.as_fd()]
    }

    pub fn settle_later(&self, subject: u64) {
        self.settling.lock().push_back((Instant::now() + SETTLING, subject));
    }

    fn settle_due(&self, now: Instant) {
        loop {
            let due = self.settling.lock().pop_front_if(|(time, _)| *time <= now);
            let Some((_, subject)) = due else { return };
            self.subjects.lock().get(&subject).inspect(|subject| subject.settle());
        }
    }

    /// Polls `queue` for as long as it asks for that.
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

    /// Gives up to `most` queues their poll, in turn. The schedule is locked.
    fn poll_queues(&self, most: usize) {
        let count = self.polled.lock().len().min(most);
        for _ in 0..count {
            // It stays in the list meanwhile, so that an empty list means a stopped timer.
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

    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.any.as_fd()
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
        self.settle_due(now);
        schedule.events = now + BUSY_PERIOD;
        if now >= schedule.presence {
            schedule.presence = now + PRESENCE_PERIOD;
            let read = self.presence.get().and_then(|file| file.read_at(&mut [0], 0).err());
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

    fn take_completion_events(&self) -> bool {
        let take = || {
            let mut cq = None;
            // SAFETY: the channel exists.
            done(|| unsafe { (self.verbs.ibv_get_cq_event)(self.channel, &mut cq, &mut 0) })
                .ok()?;
            let queue = self.queues.lock().get(&cq?.address()).cloned();
            // SAFETY: the queue cannot be destroyed before this.
            unsafe { (self.verbs.ibv_ack_cq_events)(cq?, 1) };
            queue.and_then(|queue| queue.upgrade()).inspect(|queue| queue.interrupt());
            Some(())
        };
        std::iter::from_fn(take).take(TURN).count() > 0
    }

    /// Returns whether there were any.
    pub fn take_asynchronous_events(&self) -> bool {
        let (subjects, mut event) = (self.subjects.lock(), ibv_async_event::default());
        for taken in 0..TURN {
            // SAFETY: the context is open.
            match done(|| unsafe { (self.verbs.ibv_get_async_event)(self.context, &mut event) }) {
                Ok(()) => {}
                Err(errno) => {
                    self.failed.fetch_or(errno == Errno::EIO, Relaxed);
                    return taken > 0;
                }
            }
            match (event.event_type, event.port()) {
                (event_type::DEVICE_FATAL, _) => self.failed.store(true, Relaxed),
                (kind, Some(port)) => self.raise(kind, port),
                (kind, None) => _ = subjects.get(&event.element).inspect(|its| its.report(kind)),
            }
            // SAFETY: the event came from the library, and its object cannot go before this.
            unsafe { (self.verbs.ibv_ack_async_event)(&event) };
        }
        true
    }

    /// Waits a little for an asynchronous event, and passes on those that there are.
    pub fn await_asynchronous_event(&self) {
        // Short, since a worker may be the one to take it.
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
        // SAFETY: every completion queue keeps the listener, and the context is closed after it.
        unsafe { (self.verbs.ibv_destroy_comp_channel)(self.channel) };
    }
}
