//! The events of the connection manager. A device has one event channel. This module hands each
//! event to the listener or connection that it is for.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::{Arc, Weak};
use core::future::poll_fn;
use core::sync::atomic::Ordering::Relaxed;
use core::task::Poll;

use event_listener::{Event, EventListener};
use verbring_abi::verbs::cm::event;
use verbring_abi::verbs::{ibv_qp_attr, qp_attr_mask, qp_state};

use super::operation::Outstanding;
use super::waiting::listen;
use super::{Device, Error};
use crate::lock::Guard;
use crate::raw::{CmChannel, CmEvent};

/// How many requests may wait for one listener. Further ones are rejected.
const BACKLOG: usize = 1024;
/// How many events are fetched in one go, so that no peer can keep the caller here.
const BATCH: usize = 64;

#[derive(Default)]
pub(super) struct CmEvents {
    /// Opened by the first listener or connection.
    channel: Option<Arc<CmChannel>>,
    interrupt: Option<i32>,
    inboxes: BTreeMap<u64, Inbox>,
    last_tag: u64,
}

#[derive(Default)]
struct Inbox {
    events: VecDeque<CmEvent>,
    /// Notified whenever an event is fetched for this inbox.
    changed: Event,
    /// The queue pair to flush when the connection ends.
    queue: Weak<Outstanding>,
    has_ended: bool,
}

/// One listener's or connection's share of the events: those that carry its tag.
pub(super) struct Subscription {
    pub device: Device,
    pub channel: Arc<CmChannel>,
    pub tag: u64,
}

impl Device {
    fn cm_events(&self) -> Guard<'_, CmEvents> {
        self.0.pd.host().lock(&self.0.cm_events)
    }

    pub(super) fn subscribe(&self, queue: Weak<Outstanding>) -> Result<Subscription, Error> {
        let mut events = self.cm_events();
        let channel = match &events.channel {
            Some(channel) => channel.clone(),
            None => {
                let channel = self.0.context.create_cm_channel()?;
                if let Some(number) = events.interrupt {
                    channel.attach_notifier(number)?;
                }
                events.channel.insert(Arc::new(channel)).clone()
            }
        };
        events.last_tag += 1;
        let tag = events.last_tag;
        events.inboxes.insert(tag, Inbox { queue, ..Inbox::default() });
        Ok(Subscription { device: self.clone(), channel, tag })
    }

    pub(super) fn use_interrupt_for_connections(&self, number: i32) -> Result<(), Error> {
        let mut events = self.cm_events();
        if let Some(channel) = &events.channel {
            channel.attach_notifier(number)?;
        }
        events.interrupt = Some(number);
        Ok(())
    }

    /// Fetches up to `BATCH` events from the host, which interrupts again if more are left. Without
    /// listeners and connections this makes no VM exit.
    pub(super) fn fetch_cm_events(&self) -> Result<(), Error> {
        for _ in 0..BATCH {
            // Hold the lock from the fetch on, so that two threads cannot reorder events.
            let mut events = self.cm_events();
            let channel = events.channel.as_ref().filter(|_| !events.inboxes.is_empty());
            let Some(event) = channel.map(|it| it.take_event()).transpose()?.flatten() else {
                return Ok(());
            };
            let Some(inbox) = events.inboxes.get_mut(&event.tag) else { continue };
            let ends = matches!(
                event.kind,
                event::DISCONNECTED | event::REJECTED | event::UNREACHABLE | event::DEVICE_REMOVAL
            );
            let is_ignored = matches!(event.kind, event::ADDR_CHANGE | event::TIMEWAIT_EXIT);
            let has_room = event.request.is_none() || inbox.events.len() < BACKLOG;
            if has_room && !is_ignored {
                inbox.events.push_back(event);
            }
            inbox.has_ended |= ends;
            let queue = inbox.queue.upgrade().filter(|_| ends);
            inbox.changed.notify(usize::MAX);
            drop(events);
            if let Some(queue) = queue {
                let error = ibv_qp_attr { qp_state: qp_state::ERR, ..Default::default() };
                // This fails only if the queue pair was dropped meanwhile, and has nothing to flush.
                let _ = queue.qp.modify(&error, qp_attr_mask::STATE);
            }
        }
        Ok(())
    }
}

/// Drops a task's listener under the lock, as `listen` requires, even if the wait is cancelled.
struct Waiter<'a>(&'a Device, Option<EventListener>);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let _events = self.0.cm_events();
        self.1 = None;
    }
}

impl Subscription {
    /// Waits until `look` finds something in the inbox.
    async fn wait_for<T>(&self, look: impl Fn(&mut Inbox) -> Option<T>) -> Result<T, Error> {
        let mut waiter = Waiter(&self.device, None);
        poll_fn(|context| {
            self.device.fetch_cm_events()?;
            let mut events = self.device.cm_events();
            let inbox = events.inboxes.get_mut(&self.tag).expect("a subscription has an inbox");
            if let Some(found) = look(inbox) {
                return Poll::Ready(Ok(found));
            }
            if self.device.0.has_interrupt.load(Relaxed) {
                listen(&inbox.changed, &mut waiter.1, context);
            } else {
                drop(events);
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    }

    /// Waits for the next event, which must be of this kind.
    pub async fn expect(&self, kind: u32) -> Result<CmEvent, Error> {
        let next = |inbox: &mut Inbox| match inbox.events.pop_front() {
            None if !inbox.has_ended => None,
            event => Some(event),
        };
        let event = self.wait_for(next).await?.ok_or(Error::PeerLost)?;
        match event.kind {
            found if found == kind => Ok(event),
            event::ADDR_ERROR | event::ROUTE_ERROR => Err(Error::NoRoute),
            event::REJECTED => Err(Error::Rejected),
            _ => Err(Error::PeerLost),
        }
    }

    pub async fn end(&self) -> Result<(), Error> {
        self.wait_for(|inbox| inbox.has_ended.then_some(())).await
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // Drop it after the lock is released: dropping a connection request makes a VM exit.
        let _inbox = self.device.cm_events().inboxes.remove(&self.tag);
    }
}
