//! Copies work requests out of a send or receive ring, checks them and posts them to the adapter.

use std::sync::Arc;

use verbring_abi::entry::{Head, STREAMING};
use verbring_abi::handshake::{Fencing, Watch};
use verbring_abi::ring::{Consumer, Ring};
use verbring_abi::verbs::{send_flags, wr_opcode};
use verbring_abi::{Errno, Held};

use super::completion::Refusals;
use super::scheduler;
use super::target::{Direction, Target};
use crate::hca::{Batch, Hooks, Refused, SharedRing};
use crate::log::warn_rarely;
use crate::stats::Tally;

/// What one poll of a ring found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Found {
    #[default]
    Nothing,
    /// Less than a batch, from a guest that has more coming.
    Trickle,
    Work,
}

/// The consumer of one request ring.
pub(super) struct Submitter {
    ring: Consumer,
    target: Target,
    pub direction: Direction,
    /// The guest broke the protocol, and the ring is no longer read.
    pub broken: bool,
    /// In its shard's list of rings to poll.
    pub active: bool,
    /// The ring's watch word is set, so the guest posts without marking the ring.
    pub watched: bool,
    /// Had requests since the last sweep.
    pub used: bool,
    /// The index of its CQ's forwarder, if that is in the same shard.
    pub forwarder: Option<usize>,
    refusals: Option<Arc<Refusals>>,
    /// Set once the ring is shared for the direct path. The adapter then reads the ring itself, and
    /// the worker only tells it when to look.
    shared: Option<SharedRing>,
    /// A shared ring was marked since the adapter last looked.
    marked: bool,
}

impl Submitter {
    pub fn new(
        target: Target,
        ring: Held<Ring>,
        refusals: Option<Arc<Refusals>>,
        forwarder: Option<usize>,
    ) -> Self {
        Self {
            ring: Consumer::new(ring),
            direction: target.direction(),
            target,
            broken: false,
            active: false,
            watched: false,
            used: false,
            forwarder,
            refusals,
            shared: None,
            marked: false,
        }
    }

    #[inline]
    pub fn watch(&self) -> &Watch {
        Watch::of(self.ring.ring())
    }

    #[inline]
    pub fn has_requests(&self) -> bool {
        let any = match &self.shared {
            None => self.ring.peek().is_some(),
            Some(ring) => {
                self.marked || self.direction == Direction::Send && ring.has_new_requests()
            }
        };
        any && !self.broken
    }

    /// Notes that the guest has marked the ring. With `watching`, it also sets the watch word, so
    /// that the guest need not mark the ring again.
    #[inline]
    pub fn take_mark(&mut self, watching: bool) {
        self.marked = true;
        // Once a receive ring is shared with the adapter, the adapter controls its watch word.
        let allowed = !self.broken && (self.shared.is_none() || self.direction == Direction::Send);
        if watching && allowed && !std::mem::replace(&mut self.watched, true) {
            self.watch().begin();
        }
    }

    /// Lets the adapter read the ring itself, for the direct path. A second call does nothing.
    pub fn share(&mut self, fencing: Fencing) -> Result<(), Errno> {
        if self.broken {
            return Err(Errno::EIO);
        }
        if self.shared.is_none() {
            let events = self.target.events.clone();
            let fatal = self.target.fatal_event();
            let hooks = Hooks {
                fence: Box::new(move || fencing.after_ending(scheduler::membarrier)),
                report_failure: Box::new(move || {
                    warn_rarely!("giving up a ring because it holds an invalid request");
                    events.raise(fatal);
                }),
            };
            let ring = SharedRing::new(
                self.ring.ring().clone(),
                self.target.rules,
                self.ring.position(),
                hooks,
            );
            self.target.share(ring.clone())?;
            self.shared = Some(ring);
            self.watched &= self.direction == Direction::Send;
        }
        Ok(())
    }

    /// Records the sends that the adapter has read from a shared ring, and returns their number.
    pub fn count_shared(&self, tally: &mut Tally) -> usize {
        let count = self.shared.as_ref().map_or(0, SharedRing::take_count);
        for start in (0..count).step_by(Batch::CAPACITY) {
            tally.send.record(Batch::CAPACITY.min(count - start));
        }
        count
    }

    #[inline(never)]
    fn submit_shared(&mut self, tally: &mut Tally) -> Found {
        let marked = std::mem::take(&mut self.marked);
        self.target.take_requests();
        let count = self.count_shared(tally);
        self.used |= count > 0;
        if marked || count > 0 { Found::Work } else { Found::Nothing }
    }

    /// Posts what is published, up to a batch, in one call.
    #[inline]
    pub fn submit(&mut self, batch: &mut Batch, tally: &mut Tally) -> Found {
        if !self.has_requests() {
            return Found::Nothing;
        }
        if self.shared.is_some() {
            batch.clear();
            return self.submit_shared(tally);
        }
        let flags = self.fetch(batch);
        self.post(batch, flags, tally)
    }

    /// Copies up to a batch of published requests to `batch`. Returns the last one's flags, or an
    /// error if it stopped at an invalid request. Pass both to [`Submitter::post`].
    #[inline]
    pub fn fetch(&mut self, batch: &mut Batch) -> Result<u8, Errno> {
        batch.refill(&mut self.ring, &self.target.rules)
    }

    #[inline]
    pub fn post(
        &mut self,
        batch: &mut Batch,
        flags: Result<u8, Errno>,
        tally: &mut Tally,
    ) -> Found {
        let full = batch.is_full();
        let count = batch.len();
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

    /// How many batches a full ring makes.
    pub fn most_batches(&self) -> usize {
        self.ring.ring().slot_count() as usize / Batch::CAPACITY + 1
    }

    /// Posts all that was published before the call. A guest that keeps posting cannot prolong it.
    #[inline]
    pub fn submit_all(&mut self, batch: &mut Batch, tally: &mut Tally) -> Found {
        let mut found = Found::Nothing;
        for _ in 0..self.most_batches() {
            let here = self.submit(batch, tally);
            found = found.max(here);
            if here == Found::Nothing || !batch.is_full() {
                break;
            }
        }
        found
    }

    /// Stores the consumer index in the receipt word, which tells the guest that the adapter has
    /// every receive before it.
    #[inline]
    pub fn give_receipt(&self) {
        self.ring.give_receipt();
    }

    /// Handles a batch that the adapter refused from `index` on. The guest's post call has already
    /// succeeded, so each of those requests must still complete. This moves the queue to the error
    /// state and posts empty requests with the same `wr_id`s, which are flushed in the right order.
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
            self.abandon("the adapter will not even flush its requests");
        }
    }

    #[cold]
    fn abandon(&mut self, reason: &str) -> Found {
        if !self.broken {
            let queue = self.target.number();
            let direction = self.direction;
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

    /// Stops reading the ring for good. It also clears the watch word, because the guest checks the
    /// closed word only when it finds the ring unwatched.
    pub fn close(&mut self) {
        self.broken = true;
        if let Some(shared) = &self.shared {
            shared.close();
        }
        self.ring.ring().close();
        self.watch().end();
    }
}

impl Drop for Submitter {
    fn drop(&mut self) {
        if let (Some(refusals), Some(number)) = (&self.refusals, self.target.number()) {
            refusals.forget(number);
        }
    }
}
