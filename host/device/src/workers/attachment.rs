//! The handle that ties a queue's ring to the worker that serves it.

use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::Held;
use verbring_abi::ports::Attached;
use verbring_abi::ring::Ring;

use super::completion::Refusals;
use super::shard::Shard;

/// A ring's entry in a shard. Dropping it removes the entry, and the worker no longer touches the
/// ring.
pub(crate) struct Attachment {
    pub(super) shard: Arc<Shard>,
    pub(super) worker: usize,
    pub(super) index: usize,
    /// Present for a completion ring.
    pub(super) refusals: Option<Arc<Refusals>>,
}

impl Attachment {
    /// The worker and the ring number, which tell the guest which bit of which board marks this
    /// ring.
    pub fn place(&self) -> Attached {
        Attached { errno: 0, worker: self.worker as u32, ring: self.index as u32 }
    }

    /// Lets the adapter read a request ring itself, for the direct path.
    pub fn share(&self) -> Result<(), Errno> {
        self.shard.queues.lock().share(self.index)
    }

    /// Writes all further CQEs to a new ring, as after a resize.
    pub fn move_to(&self, ring: Held<Ring>) {
        self.shard.queues.lock().with_forwarder(self.index, |forwarder| forwarder.move_to(ring));
    }

    /// Asks for one event from a completion ring, with `arming` flags.
    pub fn notify(&self, flags: i32) {
        self.shard.queues.lock().with_forwarder(self.index, |forwarder| forwarder.notify(flags));
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let mut queues = self.shard.queues.lock();
        match self.refusals {
            Some(_) => queues.remove_forwarder(self.index),
            None => queues.remove_submitter(self.index),
        }
    }
}
