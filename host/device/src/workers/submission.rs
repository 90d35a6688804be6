//! From a send or receive ring to the adapter.

use std::sync::Arc;

use verbring_abi::entry::{Head, STREAMING};
use verbring_abi::handshake::Watch;
use verbring_abi::ring::{Consumer, Ring};
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{ibv_qp_attr, qp_attr_mask, qp_state, send_flags, wr_opcode};

use super::completion::Refusals;
use crate::hca::{Batch, Qp, Refused};
use crate::memory::SharedLines;
use crate::stats::{Histogram, Tally};

/// The two queues of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Receive,
    Send,
}

impl Direction {
    #[inline]
    pub fn post(self, qp: &dyn Qp, batch: &Batch) -> Result<(), Refused> {
        match self {
            Self::Send => qp.post_send(batch),
            Self::Receive => qp.post_recv(batch),
        }
    }

    #[inline]
    pub fn histogram(self, tally: &mut Tally) -> &mut Histogram {
        match self {
            Self::Send => &mut tally.send,
            Self::Receive => &mut tally.recv,
        }
    }
}

/// What one look at a ring found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Found {
    #[default]
    Nothing,
    /// Less than a batch, from a guest that has more coming.
    Trickle,
    Work,
}

pub(super) struct Submitter {
    ring: Consumer,
    rules: Rules,
    qp: Arc<dyn Qp>,
    pub direction: Direction,
    /// The guest broke the protocol, and the ring is no longer read.
    broken: bool,
    /// In its lane's list of rings to poll.
    pub active: bool,
    /// The guest has been told so.
    pub watched: bool,
    /// Had requests since the last sweep.
    pub used: bool,
    /// The ring of its completions, if that is in the same lane.
    pub forwarder: Option<usize>,
    pub watch: Watch,
    refusals: Arc<Refusals>,
    _lines: SharedLines,
}

impl Submitter {
    pub fn new(
        (qp, direction, rules): (Arc<dyn Qp>, Direction, Rules),
        lines: SharedLines,
        refusals: Arc<Refusals>,
        forwarder: Option<usize>,
    ) -> Self {
        let ring = Ring::new(lines.lines);
        Self {
            ring: Consumer::new(ring),
            rules,
            qp,
            direction,
            broken: false,
            active: false,
            watched: false,
            used: false,
            forwarder,
            watch: Watch::of(ring),
            refusals,
            _lines: lines,
        }
    }

    #[inline]
    pub fn has_requests(&self) -> bool {
        self.ring.peek().is_some() && !self.broken
    }

    /// Posts what is published, up to a batch, in one call.
    #[inline]
    pub fn submit(&mut self, batch: &mut Batch, tally: &mut Tally) -> Found {
        if !self.has_requests() {
            return Found::Nothing;
        }
        let flags = batch.refill(&mut self.ring, &self.rules);
        let (full, count) = (batch.is_full(), batch.len());
        self.used = true;
        if count > 0 {
            self.direction.histogram(tally).record(count);
            if let Err(refused) = self.direction.post(&*self.qp, batch) {
                self.flush_refused(batch, refused);
            }
        }
        match flags {
            Ok(flags) if flags & STREAMING != 0 && !full => Found::Trickle,
            Ok(_) => Found::Work,
            Err(_) => self.abandon("it holds an invalid request"),
        }
    }

    /// Posts all that was published before the call. A guest that keeps posting cannot prolong it.
    pub fn submit_all(&mut self, batch: &mut Batch, tally: &mut Tally) {
        for _ in 0..=self.ring.capacity() as usize / Batch::CAPACITY {
            if self.submit(batch, tally) == Found::Nothing {
                break;
            }
        }
    }

    /// The guest was told that these requests are posted, so each must complete. Empty stand-ins
    /// on the failed queue pair do that in the right order.
    #[cold]
    fn flush_refused(&mut self, batch: &mut Batch, Refused { index, errno }: Refused) {
        let qp = self.qp.number();
        tracing::debug!(qp, %errno, "the adapter refused a request that the guest had accepted");
        let ids: Vec<u64> = batch.iter().skip(index).map(|request| request.head().wr_id).collect();
        self.refusals.note(qp, ids[0]);
        self.fail_queue_pair();
        let (opcode, flags) = match self.direction {
            Direction::Send => (wr_opcode::SEND as u8, send_flags::SIGNALED as u8),
            Direction::Receive => (0, 0),
        };
        batch.clear();
        let filled = ids.into_iter().try_for_each(|wr_id| {
            let head = Head { opcode, flags, wr_id, ..Head::default() };
            batch.push(head, [0; 2], &[], |_, _| Ok(()))
        });
        if filled.is_err() || self.direction.post(&*self.qp, batch).is_err() {
            self.abandon("it holds more requests than its queue");
        }
    }

    #[cold]
    fn abandon(&mut self, reason: &str) -> Found {
        if !std::mem::replace(&mut self.broken, true) {
            let (qp, direction) = (self.qp.number(), self.direction);
            tracing::warn!(qp, ?direction, "giving up a ring because {reason}");
            self.fail_queue_pair();
        }
        Found::Work
    }

    fn fail_queue_pair(&self) {
        let attr = ibv_qp_attr { qp_state: qp_state::ERR, ..ibv_qp_attr::default() };
        if let Err(errno) = self.qp.modify(&attr, qp_attr_mask::STATE) {
            tracing::debug!(qp = self.qp.number(), %errno, "no change to the error state");
        }
    }
}
