//! What a queue holds while the workers serve its ring.

use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::ports::Attached;

use super::completion::Refusals;
use super::lane::Lane;
use crate::memory::SharedLines;

/// A ring's place in a lane. Once this is dropped the ring is no longer touched.
pub(crate) struct Attachment {
    pub(super) lane: Arc<Lane>,
    pub(super) worker: usize,
    pub(super) index: usize,
    /// Present for a completion ring.
    pub(super) refusals: Option<Arc<Refusals>>,
}

impl Attachment {
    /// Where the guest marks this ring.
    pub fn place(&self) -> Attached {
        Attached { errno: 0, worker: self.worker as u32, ring: self.index as u32 }
    }

    /// Hands a request ring over to the adapter.
    pub fn share(&self) -> Result<(), Errno> {
        self.lane.queues.lock().share(self.index)
    }

    /// Forwards a completion ring's further entries to `lines`.
    pub fn move_to(&self, lines: SharedLines) {
        self.lane.queues.lock().with_forwarder(self.index, |forwarder| forwarder.move_to(lines));
    }

    /// Asks for one event from a completion ring, with `arming` flags.
    pub fn notify(&self, flags: i32) {
        self.lane.queues.lock().with_forwarder(self.index, |forwarder| forwarder.notify(flags));
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let mut queues = self.lane.queues.lock();
        match self.refusals {
            Some(_) => queues.remove_forwarder(self.index),
            None => queues.remove_submitter(self.index),
        }
    }
}
