//! Polls the adapter's CQs and writes their completions to the guest's completion rings.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;
use verbring_abi::Held;
use verbring_abi::entry::Completion;
use verbring_abi::ring::{Producer, Ring};
use verbring_abi::verbs::{event_type, ibv_wc, wc_status};

use super::notification::Notification;
use crate::events::Events;
use crate::hca::{Batch, Cq};
use crate::log::warn_rarely;
use crate::stats::Tally;

/// How many CQE slots ahead of its writes the worker prefetches.
const PREFETCH: u32 = 16;
/// The most batches that one queue forwards before the others have their turn.
const TURN: usize = 4;

pub(super) type Buffer = [Completion; Batch::CAPACITY];

/// For each queue pair number, the `wr_id` of the request that the adapter refused. An empty
/// request is flushed in its place, and that completion's status is changed to `LOC_QP_OP_ERR`, so
/// that the guest sees which request caused the failure.
#[derive(Default)]
pub(super) struct Refusals(Mutex<HashMap<u32, u64>>);

impl Refusals {
    pub fn note(&self, qp: u32, wr_id: u64) {
        self.0.lock().insert(qp, wr_id);
    }

    pub fn forget(&self, qp: u32) {
        self.0.lock().remove(&qp);
    }

    #[cold]
    fn correct(&self, wc: &mut ibv_wc) {
        let mut refused = self.0.lock();
        if refused.get(&wc.qp_num) == Some(&wc.wr_id) {
            refused.remove(&wc.qp_num);
            wc.status = wc_status::LOC_QP_OP_ERR;
        }
    }
}

/// The producer of one completion ring.
pub(super) struct Forwarder {
    ring: Producer,
    cq: Arc<dyn Cq>,
    closed: bool,
    /// The CQ is on its shard's active list. Otherwise the adapter wakes `waker` for the next
    /// completion.
    pub active: bool,
    /// Had completions since the last sweep.
    pub used: bool,
    waker: Waker,
    refusals: Arc<Refusals>,
    events: Events,
    notification: Option<Notification>,
}

impl Forwarder {
    pub fn new(
        cq: Arc<dyn Cq>,
        ring: Held<Ring>,
        waker: Waker,
        refusals: Arc<Refusals>,
        events: Events,
        channel: Option<Events>,
    ) -> Self {
        Self {
            ring: Producer::new(ring),
            cq,
            closed: false,
            active: false,
            used: false,
            waker,
            refusals,
            events,
            notification: channel.map(Notification::new),
        }
    }

    pub fn move_to(&mut self, ring: Held<Ring>) {
        self.ring = Producer::new(ring);
        if self.closed {
            self.close();
        }
    }

    pub fn notify(&mut self, flags: i32) {
        if let Some(notification) = &mut self.notification {
            notification.arm(flags, &self.ring);
            self.cq.set_awaited(notification.is_armed());
        }
    }

    /// Moves completions to the ring while it has room, and returns whether there were any.
    #[inline]
    pub fn forward(&mut self, buffer: &mut Buffer, tally: &mut Tally) -> bool {
        let mut any = false;
        for _ in 0..TURN {
            let room = &mut buffer[..self.ring.room(Batch::CAPACITY as u32) as usize];
            let count = self.cq.poll(room).unwrap_or_else(|errno| {
                if !self.closed {
                    warn_rarely!(%errno, "a completion queue has failed");
                    self.close();
                }
                0
            });
            if count == 0 {
                break;
            }
            let flushed =
                |completion: &&mut Completion| completion.wc.status == wc_status::WR_FLUSH_ERR;
            room[..count]
                .iter_mut()
                .filter(flushed)
                .for_each(|completion| self.refusals.correct(&mut completion.wc));
            self.ring.push_each(zerocopy::transmute_ref!(&room[..count]), PREFETCH);
            if let Some(notification) = &mut self.notification {
                let was_armed = notification.is_armed();
                notification.published(&room[..count], &self.ring);
                if was_armed && !notification.is_armed() {
                    self.cq.set_awaited(false);
                }
            }
            tally.poll.record(count);
            any = true;
            self.used = true;
            if count < Batch::CAPACITY {
                break;
            }
        }
        if let Some(notification) = &mut self.notification
            && self.cq.take_solicited()
        {
            notification.solicited(&self.ring);
        }
        any
    }

    /// Whether the ring is full. The guest sends no notification when it makes room, so the worker
    /// must check again later. If the guest's consumer index is impossible, this closes the ring.
    pub fn is_stalled(&mut self) -> bool {
        if self.ring.room(1) == 0 && !self.closed && self.ring.has_impossible_reader() {
            warn_rarely!("giving up a completion ring because its read position is impossible");
            self.close();
            self.events.raise(event_type::CQ_ERR);
        }
        self.ring.room(1) == 0 && !self.closed
    }

    pub fn arm(&self) {
        self.cq.arm(&self.waker);
    }

    /// Makes the guest's polls fail once it has read what is there.
    pub fn close(&mut self) {
        self.closed = true;
        self.ring.ring().close();
        self.notification.iter_mut().for_each(Notification::end);
    }
}
