//! Queues of completion events, one per channel, and of asynchronous events, one per context.
//!
//! Events stay in the host until the guest fetches them. So the host can withdraw those of a
//! destroyed object, and the notifier, an eventfd, counts exactly the events that are waiting.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{IoSliceMut, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::{ReadWriteFlags, preadv2};
use verbring_abi::Errno;
use verbring_abi::verbs::event_type;

use crate::Vmm;
use crate::limits::{Budget, Charge, Limit};

/// How often a blocked wait checks again for an interruption, in case the signal arrived just
/// before it blocked.
const RECHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

/// Where an adapter reports what happens to one object. The default reports to nobody.
#[derive(Clone, Default)]
pub struct Events(Option<Arc<Source>>);

impl Events {
    /// Reports an `IBV_EVENT_*` type. It takes no lock that is held around a call to an adapter.
    pub fn raise(&self, event_type: u32) {
        if let Some(source) = &self.0 {
            source.queue.push(Event { source: Some(source.clone()), port: 0, event_type });
        }
    }
}

/// Where an adapter reports events of the whole device or of a port. They go to every open context.
#[derive(Clone, Default)]
pub struct DeviceEvents(Arc<Mutex<Vec<Weak<EventQueue>>>>);

impl DeviceEvents {
    /// As [`Events::raise`]. `port` is zero for an event of the whole adapter.
    pub fn raise(&self, event_type: u32, port: u8) {
        for context in self.0.lock().iter().filter_map(Weak::upgrade) {
            context.push(Event { source: None, port, event_type });
        }
    }

    pub(crate) fn add(&self, context: &Arc<EventQueue>) {
        let mut contexts = self.0.lock();
        contexts.retain(|context| context.strong_count() > 0);
        contexts.push(Arc::downgrade(context));
    }
}

pub(crate) struct Source {
    queue: Arc<EventQueue>,
    pub handle: u64,
    /// A completion queue's `cq_context`.
    pub opaque: u64,
    /// How many fetched events are not yet acknowledged. It is counted only for a guest that blocks
    /// in the host for events, without `GUEST_WAITS`.
    pub unacknowledged: AtomicU32,
    gone: AtomicBool,
}

pub(crate) struct Event {
    /// Absent for an event of a port or of the whole device.
    pub source: Option<Arc<Source>>,
    pub port: u8,
    pub event_type: u32,
}

/// Connects an object to an event queue. Dropping it withdraws the object's waiting events.
pub(crate) struct Subscription(Arc<Source>);

impl Subscription {
    pub fn new(queue: &Arc<EventQueue>, handle: u64, opaque: u64) -> Self {
        let queue = queue.clone();
        let gone = AtomicBool::new(false);
        Self(Arc::new(Source { queue, handle, opaque, unacknowledged: AtomicU32::new(0), gone }))
    }

    pub fn events(&self) -> Events {
        Events(Some(self.0.clone()))
    }

    pub fn acknowledge(&self, count: u32) {
        let _ =
            self.0.unacknowledged.fetch_update(Relaxed, Relaxed, |n| Some(n.saturating_sub(count)));
    }

    /// Fails with `EBUSY` if any of the object's events is unacknowledged. libibverbs would wait
    /// instead, but that could block the guest's only vCPU for ever.
    pub fn check_acknowledged(&self) -> Result<(), Errno> {
        if self.0.unacknowledged.load(Relaxed) == 0 { Ok(()) } else { Err(Errno::EBUSY) }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut state = self.0.queue.0.lock();
        self.0.gone.store(true, Relaxed);
        let before = state.waiting.len();
        state.waiting.retain(|(event, _)| {
            event.source.as_ref().is_none_or(|its| !Arc::ptr_eq(its, &self.0))
        });
        (state.waiting.len()..before).for_each(|_| state.count_down());
    }
}

pub(crate) struct EventQueue(Mutex<State>);

struct State {
    waiting: VecDeque<(Event, Charge)>,
    budget: Budget,
    /// This is a completion channel. Its events are never dropped, because the limit was checked
    /// when the CQ was armed.
    is_channel: bool,
    /// An eventfd that is counted up for each event, and down by whoever is about to fetch one.
    notifier: Option<Arc<Notifier>>,
    closed: bool,
}

/// An eventfd that tells the guest of waiting events. Using it never blocks.
pub(crate) struct Notifier(File);

impl Notifier {
    /// Fails unless the descriptor is an eventfd.
    pub fn checked(descriptor: OwnedFd) -> Result<Self, Errno> {
        let kind = fs::read_link(format!("/proc/self/fd/{}", descriptor.as_raw_fd()));
        let is_eventfd = kind.is_ok_and(|kind| kind.as_os_str() == "anon_inode:[eventfd]");
        is_eventfd.then(|| Self(descriptor.into())).ok_or(Errno::EINVAL)
    }

    pub fn count_up(&self) {
        // Check for room first. If the guest had filled the counter, a write would block with a
        // lock held.
        let mut room = [PollFd::new(&self.0, PollFlags::OUT)];
        if poll(&mut room, Some(&Default::default())) == Ok(1) {
            let _ = (&self.0).write(&1_u64.to_ne_bytes());
        }
    }

    /// Takes one count without blocking. If a guest thread has taken it first, this does nothing,
    /// and that thread then finds no event to fetch.
    pub fn count_down(&self) {
        let mut count = [0; 8];
        let _ =
            preadv2(&self.0, &mut [IoSliceMut::new(&mut count)], u64::MAX, ReadWriteFlags::NOWAIT);
    }
}

impl State {
    fn count_up(&self) {
        if let Some(notifier) = &self.notifier {
            notifier.count_up();
        }
    }

    fn count_down(&self) {
        if let Some(notifier) = &self.notifier {
            notifier.count_down();
        }
    }

    fn use_notifier(&mut self, notifier: Notifier) {
        self.notifier = Some(Arc::new(notifier));
        (0..self.waiting.len()).for_each(|_| self.count_up());
    }
}

impl EventQueue {
    fn push(&self, event: Event) {
        let mut state = self.0.lock();
        let gone = event.source.as_ref().is_some_and(|source| source.gone.load(Relaxed));
        let charge = match event.event_type {
            _ if gone => None,
            kind if state.is_channel || kind == event_type::DEVICE_FATAL => {
                Some(state.budget.overdraw(Limit::Events, 1))
            }
            _ => state.budget.charge(Limit::Events, 1).ok(),
        };
        if let Some(charge) = charge {
            state.waiting.push_back((event, charge));
            state.count_up();
        }
    }

    pub fn attach_notifier(&self, descriptor: OwnedFd) -> Result<(), Errno> {
        let notifier = Notifier::checked(descriptor)?;
        let mut state = self.0.lock();
        if state.notifier.is_some() {
            return Err(Errno::EBUSY);
        }
        state.use_notifier(notifier);
        Ok(())
    }

    pub fn take(&self) -> Result<Event, Errno> {
        self.0.lock().waiting.pop_front().map(|(event, _)| event).ok_or(Errno::EAGAIN)
    }

    /// Blocks until there is an event, a signal arrives or the queue is closed.
    pub fn wait(&self, vmm: &dyn Vmm) -> Result<Event, Errno> {
        let errno = |error: rustix::io::Errno| Errno(error.raw_os_error());
        loop {
            let mut state = self.0.lock();
            if state.closed {
                return Err(Errno::EINVAL);
            }
            state.count_down();
            if let Some((event, _)) = state.waiting.pop_front() {
                if let Some(source) = &event.source {
                    source.unacknowledged.fetch_add(1, Relaxed);
                }
                return Ok(event);
            }
            let Some(notifier) = state.notifier.clone() else {
                let flags =
                    EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE | EventfdFlags::NONBLOCK;
                state.use_notifier(Notifier(eventfd(0, flags).map_err(errno)?.into()));
                continue;
            };
            drop(state);
            if vmm.is_interrupted() {
                return Err(Errno::EINTR);
            }
            poll(&mut [PollFd::new(&notifier.0, PollFlags::IN)], Some(&RECHECK)).map_err(errno)?;
        }
    }
}

/// Owns a queue, and ends every wait on it when it is dropped.
pub(crate) struct Owner(pub Arc<EventQueue>);

impl Owner {
    pub fn of_context(budget: &Budget) -> Self {
        Self::new(budget.clone(), false)
    }

    pub fn of_channel(budget: &Budget) -> Self {
        Self::new(budget.clone(), true)
    }

    fn new(budget: Budget, is_channel: bool) -> Self {
        let waiting = VecDeque::new();
        let state = State { waiting, budget, is_channel, notifier: None, closed: false };
        Self(Arc::new(EventQueue(Mutex::new(state))))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.closed = true;
        state.waiting.clear();
        state.count_up();
    }
}
