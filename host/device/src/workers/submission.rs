//! From a send or receive ring to the adapter.

use std::sync::Arc;

use verbring_abi::entry::{Head, STREAMING};
use verbring_abi::handshake::Watch;
use verbring_abi::ring::{Consumer, Ring};
use verbring_abi::verbs::{send_flags, wr_opcode};

use super::completion::Refusals;
use super::target::{Direction, Target};
use crate::hca::{Batch, Refused};
use crate::log::warn_rarely;
use crate::memory::SharedLines;
use crate::stats::Tally;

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
    target: Target,
    pub direction: Direction,
    /// The guest broke the protocol, and the ring is no longer read.
    pub broken: bool,
    /// In its lane's list of rings to poll.
    pub active: bool,
    /// The guest has been told so.
    pub watched: bool,
    /// Had requests since the last sweep.
    pub used: bool,
    /// The ring of its completions, if that is in the same lane.
    pub forwarder: Option<usize>,
    pub watch: Watch,
    refusals: Option<Arc<Refusals>>,
    _lines: SharedLines,
}

impl Submitter {
    pub fn new(
        target: Target,
        lines: SharedLines,
        refusals: Option<Arc<Refusals>>,
        forwarder: Option<usize>,
    ) -> Self {
        let ring = Ring::new(lines.lines);
        Self {
            ring: Consumer::new(ring),
            direction: target.direction(),
            target,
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
        let flags = batch.refill(&mut self.ring, &self.target.rules);
        let (full, count) = (batch.is_full(), batch.len());
        self.used = true;
        if count > 0 {
            self.direction.histogram(tally).record(count);
            if let Err(refused) = self.target.post(batch) {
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
    #[inline]
    pub fn submit_all(&mut self, batch: &mut Batch, tally: &mut Tally) -> Found {
        let mut found = Found::Nothing;
        for _ in 0..=self.ring.capacity() as usize / Batch::CAPACITY {
            let here = self.submit(batch, tally);
            found = found.max(here);
            if here == Found::Nothing || !batch.is_full() {
                break;
            }
        }
        found
    }

    #[inline(never)]
    pub fn submit_with_receipt(&mut self, batch: &mut Batch, tally: &mut Tally) {
        self.submit_all(batch, tally);
        self.ring.give_receipt();
    }

    /// The guest was told that these requests are posted, so each must complete. Empty stand-ins
    /// on the failed queue do that in the right order.
    #[cold]
    fn flush_refused(&mut self, batch: &mut Batch, Refused { index, errno }: Refused) {
        tracing::debug!(%errno, "the adapter refused a request that the guest had accepted");
        let ids: Vec<u64> = batch.iter().skip(index).map(|request| request.head().wr_id).collect();
        let (Some(refusals), Some(number), Some(first)) =
            (&self.refusals, self.target.number(), ids.first())
        else {
            self.abandon("the adapter refused one of its requests");
            return;
        };
        refusals.note(number, *first);
        self.target.fail();
        let (opcode, flags) = match self.direction {
            Direction::Send => (wr_opcode::SEND as u8, send_flags::SIGNALED as u8),
            Direction::Receive => (0, 0),
        };
        batch.clear();
        let filled = ids.into_iter().try_for_each(|wr_id| {
            let head = Head { opcode, flags, wr_id, ..Head::default() };
            batch.push(head, [0; 2], &[], |_, _| Ok(()))
        });
        if filled.is_err() || self.target.post(batch).is_err() {
            self.abandon("it holds more requests than its queue");
        }
    }

    #[cold]
    fn abandon(&mut self, reason: &str) -> Found {
        if !self.broken {
            let (queue, direction) = (self.target.number(), self.direction);
            warn_rarely!(queue, ?direction, "giving up a ring because {reason}");
            self.close();
            self.target.fail();
            self.target.report_failure();
        }
        Found::Work
    }

    pub fn fail(&self) {
        self.target.fail();
    }

    /// Stops reading the ring. A guest that finds it unwatched looks whether it is closed.
    pub fn close(&mut self) {
        self.broken = true;
        self.ring.close();
        self.watch.end();
    }
}

impl Drop for Submitter {
    fn drop(&mut self) {
        if let (Some(refusals), Some(number)) = (&self.refusals, self.target.number()) {
            refusals.forget(number);
        }
    }
}
