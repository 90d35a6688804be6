//! The adapter's two descriptors: one channel for every completion queue, and asynchronous events.
//!
//! Each event is acknowledged as soon as it is passed on, so destroying an object never waits.

use std::collections::HashMap;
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
/// The most events to take from one descriptor at a time, since they need never end.
const TURN: usize = 1 << 10;

/// What asynchronous events can be about. Its methods take no lock that polling holds.
pub trait Subject: Send + Sync {
    fn report(&self, event_type: u32);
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
    both: OwnedFd,
    /// Held while events are taken from the channel.
    schedule: Mutex<Schedule>,
    /// Held while asynchronous events are taken, which keeps them in order.
    subjects: Mutex<HashMap<u64, Arc<dyn Subject>>>,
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
            both: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(errno)?,
            // SAFETY: the context is open.
            channel: created(|| unsafe { (verbs.ibv_create_comp_channel)(context) })?,
            schedule: Mutex::new(Schedule { events: now, presence: now }),
            subjects: Mutex::default(),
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
                .and_then(|()| epoll::add(&listener.both, source, data, flags))
                .map_err(errno)?;
        }
        Ok(listener)
    }

    pub fn watch_presence(&self, folder: &str) {
        if let Ok(file) = File::open(Path::new(folder).join("ibdev")) {
            self.presence.get_or_init(|| file);
        }
    }

    /// The channel's, and that of asynchronous events.
    fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: the channel and the context outlive `self`, and keep their descriptors.
        unsafe {
            [(*self.channel.as_ptr()).fd, (*self.context.as_ptr()).async_fd]
                .map(|descriptor| BorrowedFd::borrow_raw(descriptor))
        }
    }

    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.both.as_fd()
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
        let [completions, others] = sources.map(|source| unknown || !source.revents().is_empty());
        let any = (completions && self.take_completion_events())
            | (others && self.take_asynchronous_events());
        let now = Instant::now();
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
