//! The ports with which a guest negotiates features, and sets up its pool and its rings.

use verbring_abi::handshake::{BOARD_LINES, Fencing};
use verbring_abi::ports::{
    AttachRing, Attached, Enable, Hello, LEGACY_POOL_LEN, Offer, SetPoolAddress, feature, ring_kind,
};
use verbring_abi::ring::Ring;
use verbring_abi::{Errno, VERSION};

use super::Handlers;
use super::completion_queues::CompletionQueue;
use super::ethernet::WorkQueue;
use super::posting::RequestQueue;
use super::queue_pairs::QueuePair;
use super::shared_queues::SharedQueue;
use crate::events::Subscription;
use crate::memory::{Address, LegacyPointer, Physical};
use crate::objects::Objects;

/// The queue of `object` that a ring of this kind is for, and the other queue of its pair.
fn queues(
    objects: &Objects,
    object: u64,
    kind: u32,
) -> Result<(&RequestQueue, Option<&RequestQueue>), Errno> {
    match (objects.get::<QueuePair>(object), kind) {
        (Ok(pair), ring_kind::SEND) => Ok((&pair.sends, Some(&pair.receives))),
        (Ok(pair), ring_kind::RECEIVE) => Ok((&pair.receives, Some(&pair.sends))),
        (_, ring_kind::RECEIVE) => {
            (objects.get::<SharedQueue>(object).map(|queue| (&queue.receives, None)))
                .or_else(|_| objects.get::<WorkQueue>(object).map(|queue| (&queue.receives, None)))
        }
        _ => Err(Errno::EINVAL),
    }
}

fn queue_mut(objects: &mut Objects, object: u64, kind: u32) -> Result<&mut RequestQueue, Errno> {
    if objects.get::<QueuePair>(object).is_ok() {
        let pair = objects.get_mut::<QueuePair>(object)?;
        Ok(if kind == ring_kind::SEND { &mut pair.sends } else { &mut pair.receives })
    } else if objects.get::<SharedQueue>(object).is_ok() {
        Ok(&mut objects.get_mut::<SharedQueue>(object)?.receives)
    } else {
        Ok(&mut objects.get_mut::<WorkQueue>(object)?.receives)
    }
}

impl Handlers {
    fn features(&self) -> u64 {
        self.ring_features | feature::GUEST_WAITS
    }

    pub(super) fn has_enabled(&self, feature: u64) -> bool {
        self.enabled.get().is_some_and(|features| features & feature != 0)
    }

    pub(super) fn hello(&self, call: Hello) -> Offer {
        Offer {
            version: VERSION.min(call.version),
            workers: self.workers.count() as u32,
            features: self.features(),
            window_base: self.memory.window_base,
            early_ports: self.ports.early.unwrap_or(0),
            missing_opcodes: self.hca.missing_opcodes() as u16,
            reserved: [0; _],
        }
    }

    /// Uses the `len` bytes at the guest-physical address `start` as the pool, in which the host
    /// writes the verbs structures of new objects.
    pub fn use_pool(&self, start: u64, len: u64) -> Result<(), Errno> {
        self.replace_pool(&mut self.objects.write(), start, len)
    }

    pub(super) fn set_pool_address(&self, call: SetPoolAddress) -> Result<(), Errno> {
        self.use_pool(LegacyPointer(call.pool).physical(&self.memory)?, LEGACY_POOL_LEN)
    }

    fn replace_pool(&self, objects: &mut Objects, start: u64, len: u64) -> Result<(), Errno> {
        self.memory.check(Physical(start), len as usize)?;
        let start = start.checked_add(self.memory.window_base).ok_or(Errno::EFAULT)?;
        objects.pool.replace(start..start.checked_add(len).ok_or(Errno::EFAULT)?)
    }

    pub(super) fn enable(&self, call: Enable) -> Result<(), Errno> {
        let mut objects = self.objects.write();
        if self.enabled.get().is_some() {
            return Err(Errno::EBUSY);
        }
        if call.features & !self.features() != 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        let count = self.workers.count() * BOARD_LINES;
        let pin_boards = || self.memory.lines(Physical(call.boards), count, &self.budget);
        let boards = (call.features & feature::RINGS != 0).then(pin_boards).transpose()?;
        self.replace_pool(&mut objects, call.pool, call.pool_len)?;
        if let Some(boards) = boards {
            let by_host = call.features & feature::HOST_FENCING != 0;
            let fencing = if by_host { Fencing::Host } else { Fencing::Guest };
            self.workers.use_boards(&boards, fencing, call.features & feature::RECEIPTS != 0);
        }
        self.enabled.get_or_init(|| call.features);
        Ok(())
    }

    pub(super) fn attach_ring(&self, call: AttachRing) -> Attached {
        self.try_attach_ring(call).unwrap_or_else(|errno| {
            tracing::debug!(%errno, "a ring was refused");
            Attached { errno: errno.0, ..Attached::default() }
        })
    }

    fn try_attach_ring(&self, call: AttachRing) -> Result<Attached, Errno> {
        let mut objects = self.objects.write();
        if !self.has_enabled(feature::RINGS) {
            return Err(Errno::EOPNOTSUPP);
        }
        let count = Ring::lines(call.slots).ok_or(Errno::EINVAL)?;
        let ring = self.memory.lines(Physical(call.address), count, &self.budget)?.map(Ring::new);
        if call.kind == ring_kind::COMPLETION {
            let queue: &mut CompletionQueue = objects.get_mut(call.queue)?;
            if let Some(attachment) = &queue.ring {
                attachment.move_to(ring);
            } else {
                let events = queue.events.events();
                let channel = queue.channel.as_ref().map(Subscription::events);
                let cq = queue.cq.clone();
                queue.ring = Some(self.workers.attach_completions(cq, ring, events, channel));
            }
            return Ok(Attached::default());
        }

        let (queue, sibling) = queues(&objects, call.queue, call.kind)?;
        if queue.target_if_no_ring().map_err(|_| Errno::EBUSY)?.rules.opcodes() == 0 {
            return Err(Errno::EINVAL);
        }
        let completions = (queue.cq != 0)
            .then(|| objects.get::<CompletionQueue>(queue.cq)?.ring.as_ref().ok_or(Errno::EINVAL));
        let sibling = sibling.and_then(|sibling| sibling.ring.as_ref());
        let target = queue.target.clone();
        let attachment =
            self.workers.attach_requests(target, ring, completions.transpose()?, sibling)?;
        Ok(queue_mut(&mut objects, call.queue, call.kind)?.ring.insert(attachment).place())
    }
}
