//! Completion channels, and fetching events.

use std::fs::File;
use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::ports::{
    AckAsyncEvent, AckCqEvents, AttachNotifier, CreateCompChannel, DestroyCompChannel,
    GetAsyncEvent, GetCqEvent, feature,
};
use verbring_abi::verbs::{ibv_async_event, ibv_comp_channel};

use super::Handlers;
use super::completion_queues::CompletionQueue;
use super::discovery::Context;
use super::ethernet::WorkQueue;
use super::queue_pairs::QueuePair;
use super::shared_queues::SharedQueue;
use crate::cm::CmChannel;
use crate::events::{Event, EventQueue, Owner};
use crate::limits::Limit;
use crate::memory::LegacyPointer;

pub(super) struct Channel(pub Owner);

impl Handlers {
    pub(super) fn create_comp_channel(&self, call: CreateCompChannel) -> Result<u64, Errno> {
        let context = call.context;
        let charge = self.budget.charge(Limit::Channels, 1)?;
        let mut objects = self.objects.write();
        objects.get::<Context>(context)?;
        let shown = ibv_comp_channel { context, fd: -1, refcnt: 0 };
        objects.create(&self.memory, charge, &[context], |_| {
            Ok((Channel(Owner::of_channel(&self.budget)), shown))
        })
    }

    pub(super) fn destroy_comp_channel(&self, call: DestroyCompChannel) -> Result<(), Errno> {
        self.objects.write().destroy::<Channel>(call.channel)
    }

    /// Asks the VMM for the host descriptor behind one of the guest's descriptor numbers.
    pub(super) fn open_descriptor(&self, number: i32) -> Result<File, Errno> {
        let opened = self.vmm.open_descriptor(number);
        opened.map(File::from).map_err(|error| error.raw_os_error().map_or(Errno::EIO, Errno))
    }

    pub(super) fn attach_notifier(&self, call: AttachNotifier) -> Result<(), Errno> {
        let objects = self.objects.read();
        if let Ok(channel) = objects.get::<CmChannel>(call.object) {
            return channel.attach_notifier(self.open_descriptor(call.descriptor)?.into());
        }
        let of_context = |_| objects.get::<Context>(call.object).map(|context| &context.events);
        let owner =
            objects.get::<Channel>(call.object).map(|channel| &channel.0).or_else(of_context)?;
        owner.0.attach_notifier(self.open_descriptor(call.descriptor)?.into())
    }

    /// Takes the next event. This may block, so the caller must not hold the lock on the object
    /// table.
    fn next_event(&self, queue: Arc<EventQueue>) -> Result<Event, Errno> {
        if self.has_enabled(feature::GUEST_WAITS) { queue.take() } else { queue.wait(&*self.vmm) }
    }

    pub(super) fn get_cq_event(&self, call: GetCqEvent) -> Result<(), Errno> {
        self.memory.check(LegacyPointer(call.cq), 8)?;
        self.memory.check(LegacyPointer(call.cq_context), 8)?;
        let queue = self.objects.read().get::<Channel>(call.channel)?.0.0.clone();
        let source = self.next_event(queue)?.source.ok_or(Errno::EIO)?;
        self.memory.write(LegacyPointer(call.cq), &source.handle)?;
        self.memory.write(LegacyPointer(call.cq_context), &source.opaque)
    }

    pub(super) fn ack_cq_events(&self, call: AckCqEvents) {
        if let Ok(CompletionQueue { channel: Some(channel), .. }) = self.objects.read().get(call.cq)
        {
            channel.acknowledge(call.nevents);
        }
    }

    pub(super) fn get_async_event(&self, call: GetAsyncEvent) -> Result<(), Errno> {
        self.memory.check(LegacyPointer(call.event), size_of::<ibv_async_event>())?;
        let queue = self.objects.read().get::<Context>(call.context)?.events.0.clone();
        let Event { source, port, event_type } = self.next_event(queue)?;
        // Forward earlier completions to their rings before the guest gets the event.
        self.workers.submit_published();
        let element = source.map_or(port.into(), |source| source.handle);
        self.memory
            .write(LegacyPointer(call.event), &ibv_async_event { element, event_type, _padding: 0 })
    }

    pub(super) fn ack_async_event(&self, call: AckAsyncEvent) {
        let Ok(ibv_async_event { element, .. }) = self.memory.read(LegacyPointer(call.event))
        else {
            return;
        };
        let objects = self.objects.read();
        let events = (objects.get::<QueuePair>(element).map(|pair| &pair.events))
            .or_else(|_| objects.get::<CompletionQueue>(element).map(|queue| &queue.events))
            .or_else(|_| objects.get::<SharedQueue>(element).map(|queue| &queue.events))
            .or_else(|_| objects.get::<WorkQueue>(element).map(|queue| &queue.events));
        if let Ok(events) = events {
            events.acknowledge(1);
        }
    }
}
