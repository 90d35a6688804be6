//! A send or receive queue of any object, on either transport.

use alloc::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::validate::Rules;

use crate::handle::Handle;
use crate::host::{Host, Mailbox};
use crate::lock::Lock;
use crate::raw::CqState;
use crate::request::{List, Refused, WorkRequest};
use crate::rings::{Completions, OrderedSlots, Requests, Slots};
use crate::{Transport, exits};

/// Aligned to a cache line, since different threads may post to the two queues of a queue pair.
#[repr(align(64))]
pub(crate) struct Queue<B> {
    /// `None` on the exit transport, and after destruction. Posts by exit hold the lock too: a long
    /// list takes several exits, and another thread's work requests must not land in between.
    pub ring: Lock<Option<Requests<B>>>,
    pub rules: Rules,
    /// The CQ on which all its work requests complete. An SRQ has no single one.
    pub cq: Option<Arc<CqState>>,
}

impl<B: Slots> Queue<B> {
    pub fn new(rules: Rules, cq: Option<Arc<CqState>>) -> Self {
        Self { ring: Lock::new(None), rules, cq }
    }

    /// The guest's end of its CQ's ring, if it has a CQ and that has a ring.
    pub fn completions(&self) -> Option<&Lock<Completions>> {
        self.cq.as_ref()?.ring.as_ref()
    }

    /// Posts `list` to the ring. Without a ring it calls `by_exit` with the queue's handle, `wr`
    /// and `bad_wr`, to make the exit.
    #[inline(always)]
    pub fn post<W: WorkRequest>(
        &self,
        owner: &Handle,
        list: Option<List<W>>,
        by_exit: impl FnMut(&mut Mailbox, u64, u64, u64) -> i32,
    ) -> Result<(), Refused<W>> {
        let Some(list) = list else { return Ok(()) };
        match &mut *owner.host.lock(&self.ring) {
            Some(ring) => ring.post(&owner.host, &self.rules, list),
            None => self.post_by_exit(owner, list, by_exit),
        }
    }

    /// Posts every work request or none. The last argument of `by_exit` is the length of the whole
    /// list on the first call, and zero on later ones.
    pub fn post_all<W: WorkRequest>(
        &self,
        owner: &Handle,
        list: List<W>,
        mut by_exit: impl FnMut(&mut Mailbox, u64, u64, u64, u32) -> i32,
    ) -> Result<(), Errno> {
        let check = |count: u32, list: List<W>| match list.plain(&self.rules) {
            Some(_) => Ok(count + 1),
            // Check as for the exit transport, which also rejects destroyed objects.
            None => list.check(&self.rules, Transport::Exit).map(|_| count + 1),
        };
        let mut count = list.iter().try_fold(0, check)?;
        let outcome = match &mut *owner.host.lock(&self.ring) {
            Some(ring) if ring.open && !ring.outstanding.has_room(count) => {
                return Err(Errno::ENOMEM);
            }
            Some(ring) => ring.post(&owner.host, &self.rules, list),
            None => self.post_by_exit(owner, list, |mailbox, queue, wr, bad_wr| {
                by_exit(mailbox, queue, wr, bad_wr, core::mem::take(&mut count))
            }),
        };
        outcome.map_err(|refused| refused.errno)
    }

    #[inline(never)]
    fn post_by_exit<W: WorkRequest>(
        &self,
        owner: &Handle,
        list: List<W>,
        mut call: impl FnMut(&mut Mailbox, u64, u64, u64) -> i32,
    ) -> Result<(), Refused<W>> {
        let mut mailbox = owner.mailbox().map_err(|errno| list.refuse(errno))?;
        exits::post(&mut mailbox, &self.rules, list, |mailbox, wr, bad_wr| {
            call(mailbox, owner.get(), wr, bad_wr)
        })
    }

    pub fn beware_of_late_receives(&self, host: &Host) {
        host.lock(&self.ring).iter_mut().for_each(|ring| ring.beware_of_late_receives(host));
    }

    /// Removes the ring after the owner's destruction. If the owner still exists, the host may
    /// still use the ring, so its memory is leaked and this returns `None`.
    pub fn take_ring(&self, owner: &Handle) -> Option<Requests<B>> {
        let ring = owner.host.lock(&self.ring).take();
        if owner.get() == 0 { ring } else { ring.map(core::mem::forget).and(None) }
    }
}

impl Queue<OrderedSlots> {
    /// Gives the queue a ring of this kind, if it accepts work requests and its CQ has a ring.
    pub fn attach(&mut self, owner: &Handle, kind: u32, depth: u32) -> Result<(), Errno> {
        if let Some(completions) = self.completions().filter(|_| self.rules.opcodes() != 0) {
            let slots = OrderedSlots::open(depth, &mut owner.host.lock(completions))?;
            let attached = Requests::attach(owner, kind, depth, &self.rules, slots);
            let ring = attached.map_err(|(slots, errno)| {
                slots.close(&mut owner.host.lock(completions));
                errno
            })?;
            *self.ring.get_mut() = Some(ring);
        }
        Ok(())
    }

    /// Applies a change of the queue pair's state: `open` says whether posting is allowed, and
    /// `reset` drops the outstanding work requests. Lock order: request rings first, then the
    /// completion ring.
    pub fn follow(
        &self,
        host: &Host,
        ring: &mut Option<Requests<OrderedSlots>>,
        open: bool,
        reset: bool,
    ) {
        let (Some(ring), Some(completions)) = (ring, self.completions()) else { return };
        ring.open = open;
        if reset {
            ring.outstanding.forget_requests(&mut host.lock(completions));
        }
    }

    /// Frees the ring and the queue's entry in its CQ's queue table, once the owner is destroyed.
    pub fn detach(&self, owner: &Handle) {
        if let (Some(ring), Some(completions)) = (self.take_ring(owner), self.completions()) {
            ring.outstanding.close(&mut owner.host.lock(completions));
        }
    }
}
