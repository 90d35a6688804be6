//! The extension ports that set the rings up.

use verbring_abi::handshake::{BOARD_LINES, Fencing};
use verbring_abi::ports::{AttachRing, Attached, Enable, Hello, Offer, feature, ring_kind};
use verbring_abi::ring::Ring;
use verbring_abi::{Errno, VERSION};

use super::Handlers;
use super::queues::{CompletionQueue, QueuePair};
use crate::memory::Physical;
use crate::objects::Objects;
use crate::workers::Direction;

impl Handlers {
    fn features(&self) -> u64 {
        match (self.offer_rings, self.workers.can_fence_for_guest()) {
            (false, _) => 0,
            (true, false) => feature::RINGS,
            (true, true) => feature::RINGS | feature::HOST_FENCING,
        }
    }

    pub(super) fn hello(&self, call: Hello) -> Offer {
        Offer {
            version: VERSION.min(call.version),
            workers: self.workers.count() as u32,
            features: self.features(),
            window_base: self.memory.window_base,
        }
    }

    /// Shows objects in the `len` bytes at the physical address `start` from now on.
    pub fn use_pool(&self, start: u64, len: u64) -> Result<(), Errno> {
        self.replace_pool(&mut self.objects.write(), start, len)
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
        let boards = (call.features & feature::RINGS != 0)
            .then(|| self.memory.lines(Physical(call.boards), self.workers.count() * BOARD_LINES))
            .transpose()?;
        self.replace_pool(&mut objects, call.pool, call.pool_len)?;
        if let Some(boards) = boards {
            let by_host = call.features & feature::HOST_FENCING != 0;
            self.workers.use_boards(boards, if by_host { Fencing::Host } else { Fencing::Guest });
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
        if self.enabled.get().is_none_or(|features| features & feature::RINGS == 0) {
            return Err(Errno::EOPNOTSUPP);
        }
        let count = Ring::lines(call.slots).ok_or(Errno::EINVAL)?;
        let lines = self.memory.lines(Physical(call.address), count)?;
        let direction = match call.kind {
            ring_kind::SEND => Direction::Send,
            ring_kind::RECEIVE => Direction::Receive,
            ring_kind::COMPLETION => {
                let queue = objects.get_mut::<CompletionQueue>(call.queue)?;
                if queue.ring.is_some() {
                    return Err(Errno::EBUSY);
                }
                queue.ring = Some(self.workers.attach_completions(queue.cq.clone(), lines));
                return Ok(Attached::default());
            }
            _ => return Err(Errno::EINVAL),
        };

        let pair = objects.get::<QueuePair>(call.queue)?;
        if pair.rings[direction as usize].is_some() {
            return Err(Errno::EBUSY);
        }
        let cq = if direction == Direction::Send { pair.init.send_cq } else { pair.init.recv_cq };
        let completions = objects.get::<CompletionQueue>(cq)?.ring.as_ref().ok_or(Errno::EINVAL)?;
        let ring = self.workers.attach_requests(
            (pair.qp.clone(), direction, pair.rules(direction)),
            lines,
            completions,
            pair.rings.iter().flatten().next(),
        )?;
        let attached = ring.place();
        objects.get_mut::<QueuePair>(call.queue)?.rings[direction as usize] = Some(ring);
        Ok(attached)
    }
}
