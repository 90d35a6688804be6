//! The receive WQEs of a receive queue or an SRQ. Normally they are copies that the device has
//! posted. On the direct path they are read straight from the guest's ring.

use verbring_abi::entry::MAX_REQUEST_WORDS;
use verbring_host::hca::{Request, SharedRing};

use crate::backlog::Backlog;

/// Taking a receive from a shared ring needs the guest's lock.
#[derive(Default)]
pub struct ReceiveQueue {
    /// Empty once the ring is shared.
    pub backlog: Backlog,
    shared: Option<Box<Shared>>,
}

struct Shared {
    ring: SharedRing,
    /// A copy of the oldest receive WQE, and the number of ring slots that it takes.
    words: [u64; MAX_REQUEST_WORDS],
    slots: u32,
}

impl ReceiveQueue {
    /// Switches to reading `ring` directly. The queued copies are dropped and the consumer index is
    /// set back to the oldest of them, since their originals are still in the ring.
    pub fn share(&mut self, ring: SharedRing) {
        let mut oldest = ring.first_position();
        while let Some(head) = self.backlog.pop() {
            oldest = oldest.wrapping_sub(head.slots());
        }
        self.backlog = Backlog::default();
        ring.receive_record().taken().set(oldest);
        ring.stop_marks();
        self.shared = Some(Box::new(Shared { ring, words: [0; _], slots: 0 }));
    }

    #[inline(always)]
    pub fn ring(&self) -> Option<&SharedRing> {
        self.shared.as_ref().map(|shared| &shared.ring)
    }

    #[inline(always)]
    pub fn oldest(&mut self) -> Option<Request<'_>> {
        let Some(shared) = &mut self.shared else { return self.backlog.at(0) };
        let Shared { ring, words, slots } = &mut **shared;
        let receive = ring.read(ring.receive_record().taken().position(), words)?;
        *slots = receive.head().slots();
        Some(receive)
    }

    /// Removes what [`ReceiveQueue::oldest`] returned.
    #[inline(always)]
    pub fn pop(&mut self) {
        match &self.shared {
            None => _ = self.backlog.pop(),
            Some(shared) => shared.ring.receive_record().taken().add(shared.slots.into()),
        }
    }

    /// Removes every receive, and passes its `wr_id` to `removed`. The loop is bounded by the
    /// ring's size, so a guest that keeps posting cannot prolong it.
    pub fn drain(&mut self, mut removed: impl FnMut(u64)) {
        for _ in 0..self.ring().map_or(u32::MAX, |ring| ring.slots_for(u32::MAX)) {
            let Some(receive) = self.oldest() else { break };
            removed(receive.head().wr_id);
            self.pop();
        }
    }

    /// Whether a shared ring holds at least `count` receives.
    pub fn ring_holds(&mut self, count: u32) -> bool {
        let Some(Shared { ring, words, .. }) = self.shared.as_deref_mut() else { return false };
        let mut position = ring.receive_record().taken().position();
        if ring.has_slot(position.wrapping_add(ring.slots_for(count)).wrapping_sub(1)) {
            return true;
        }
        for _ in 0..count {
            let Some(receive) = ring.read(position, words) else { return false };
            position = position.wrapping_add(receive.head().slots());
        }
        true
    }
}
