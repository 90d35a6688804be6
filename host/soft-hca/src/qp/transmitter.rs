//! Writes datagrams and frames to other adapters' inboxes. Their sends wait for no ACK.

use std::sync::Arc;

use verbring_abi::entry::Head;

use super::{Attempt, QueuePair, Verdict};
use crate::fabric::link::Peer;
use crate::spans::Payload;

/// What has become of a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transmission {
    Sent,
    /// The inbox is full. The queue pair will be resumed when there is room.
    Blocked,
    /// The inbox has been full for too long.
    Dropped,
    /// No living adapter has the LID.
    Unreachable,
}

/// Sends a run of messages for one queue pair. A peer is notified once for consecutive messages,
/// not once for each. The caller must hold the guest's lock.
pub struct Transmitter<'a> {
    pub qp: &'a QueuePair,
    /// As for `Requester::pump`. It holds only for the first work request of the run.
    pub receives_current: bool,
    /// Where the last message went.
    peer: Option<Arc<Peer>>,
}

impl<'a> Transmitter<'a> {
    pub fn new(qp: &'a QueuePair, receives_current: bool) -> Self {
        Self { qp, receives_current, peer: None }
    }

    /// Sends a message to the adapter `lid`, as `Outbox::push` does.
    #[inline(always)]
    pub fn send(
        &mut self,
        lid: u16,
        head: Head,
        prefix: &[u8],
        payload: Payload,
    ) -> Attempt<Transmission> {
        if self.peer.as_ref().is_none_or(|peer| peer.node.lid != lid) {
            self.notify();
            let adapter = &self.qp.adapter;
            self.peer = adapter.fabric.recent_peer(&adapter.node, lid);
        }
        let Some(peer) = &self.peer else { return Ok(Transmission::Unreachable) };
        let mut outbox = peer.outbox.lock();
        // Looked at under the lock, so that nothing is queued after a dead peer was given up.
        if outbox.lost || !peer.node.was_alive_lately() {
            return Ok(Transmission::Unreachable);
        }
        if outbox.push(head, prefix, payload).map_err(|_| Verdict::LOCAL_PROTECTION)?.is_some() {
            return Ok(Transmission::Sent);
        }
        // A peer that takes nothing must not hold up the messages to others for long.
        if outbox.drops_datagrams() {
            return Ok(Transmission::Dropped);
        }
        outbox.wait_for_acks(self.qp.number);
        Ok(Transmission::Blocked)
    }

    fn notify(&mut self) {
        if let Some(peer) = self.peer.take() {
            // Not urgent, even if the inbox is full: waking the peer's host would take the core
            // from a guest that is emptying the inbox. The host is woken later if the inbox stalls.
            peer.notify(self.qp.class(), false);
            self.qp.adapter.watch_for_death();
        }
    }
}

impl Drop for Transmitter<'_> {
    fn drop(&mut self) {
        self.notify();
    }
}
