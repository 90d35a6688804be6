//! The guest's end of a send or receive ring.

use alloc::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::entry::{HEAD_WORDS, Head, MAX_REQUEST_WORDS, STREAMING};
use verbring_abi::handshake::{Board, Fencing, Watch};
use verbring_abi::ports::DOORBELL;
use verbring_abi::ring::{Producer, Staged};
use verbring_abi::validate::{Rules, encode};
use verbring_abi::verbs::ibv_sge;

use super::Completions;
use super::ledger::Ledger;
use crate::handle::Handle;
use crate::link::Link;
use crate::platform::Shared;
use crate::request::{Checked, List, Refused, WorkRequest};

/// From this many outstanding requests on, rate matters more than latency.
const STREAM: u32 = 8;
/// How many slots ahead of its writes a streaming guest claims cache lines.
const PREFETCH: u32 = 8;

pub(crate) struct Requests {
    ring: Producer,
    watch: Watch,
    fencing: Fencing,
    posted: u32,
    depth: u32,
    tag: u32,
    /// Whether the queue pair's state allows posting.
    pub open: bool,
    ledger: Arc<Ledger>,
    /// The worker's board, and the ring's number on it.
    place: (Board, u32),
    _memory: Shared,
}

impl Requests {
    /// Attaches a ring of `kind` to a queue that completes to `completions`.
    pub fn attach(
        (qp, kind): (&Handle, u32),
        depth: u32,
        rules: &Rules,
        completions: &mut Completions,
    ) -> Result<Self, Errno> {
        // The host never says how far it has read, so the ring has room for the worst case.
        let slots = super::slots_to_hold(depth)?.max(depth * rules.max_slots());
        let ledger = Ledger::new(depth);
        let tag = completions.directory.add(ledger.clone())?;
        let attached = super::attach(qp, kind, slots.next_power_of_two());
        let (_memory, ring, attached) =
            attached.inspect_err(|_| completions.directory.remove(tag))?;
        Ok(Self {
            ring: Producer::new(ring),
            watch: Watch::of(ring),
            fencing: qp.link.fencing,
            posted: 0,
            depth,
            tag,
            open: false,
            ledger,
            place: (qp.link.boards[attached.worker as usize], attached.ring),
            _memory,
        })
    }

    /// After a reset: frees every slot, and disowns the completions that are still on their way.
    pub fn forget_requests(&mut self, completions: &mut Completions) {
        let any = self.ledger.outstanding(self.posted) > 0;
        self.tag = completions.directory.renew(self.tag, self.posted);
        if any {
            completions.compact();
        }
    }

    /// After the queue pair's destruction.
    pub fn detach(mut self, completions: &mut Completions) {
        self.forget_requests(completions);
        completions.directory.remove(self.tag);
    }

    #[inline(always)]
    pub fn post<W: WorkRequest>(
        &mut self,
        link: &Link,
        rules: &Rules,
        list: List<W>,
    ) -> Result<(), Refused<W>> {
        let Some(checked) = list.first(rules)? else { return Ok(()) };
        let first = self.stage(&checked).map_err(|errno| list.refuse(errno))?;
        // The worker reads in order, so nothing shows until the first entry is published.
        let outcome = self.post_rest(rules, checked.rest);
        self.ring.publish(first);
        if !self.watch.is_kept(self.fencing) {
            self.call_worker(link);
        }
        outcome
    }

    #[inline(always)]
    fn post_rest<W: WorkRequest>(
        &mut self,
        rules: &Rules,
        mut list: List<W>,
    ) -> Result<(), Refused<W>> {
        while let Some(checked) = list.first(rules)? {
            let entry = self.stage(&checked).map_err(|errno| list.refuse(errno))?;
            self.ring.publish(entry);
            list = checked.rest;
        }
        Ok(())
    }

    #[cold]
    fn call_worker(&self, link: &Link) {
        let (board, ring) = self.place;
        if board.mark(ring) {
            link.platform.write_port(DOORBELL, 0);
        }
    }

    #[inline(always)]
    fn stage<W: WorkRequest>(&mut self, checked: &Checked<W>) -> Result<Staged, Errno> {
        let outstanding = self.ledger.outstanding(self.posted);
        if !self.open || outstanding >= self.depth {
            return Err(if self.open { Errno::ENOMEM } else { Errno::EINVAL });
        }
        let mut head = checked.head;
        head.wr_id = self.ledger.enter(self.tag, self.posted, head.wr_id);
        self.posted = self.posted.wrapping_add(1);
        if outstanding >= STREAM {
            self.ring.prefetch(PREFETCH);
            // Receives are outstanding in numbers even when nothing is happening.
            head.flags |= if W::IS_SEND { STREAMING } else { 0 };
        }
        match checked.sges() {
            [only] if !head.is_inline() && usize::from(head.body_len) == size_of::<ibv_sge>() => {
                let ([a, b, c, d], [e, f]) = (head.to_words(), zerocopy::transmute!(*only));
                Ok(self.ring.stage([a, b, c, d, e, f, 0, 0], &[]))
            }
            _ if head.extra_words() == 0 => Ok(self.stage_in::<W, 8>(head, checked)),
            _ => Ok(self.stage_in::<W, MAX_REQUEST_WORDS>(head, checked)),
        }
    }

    /// Stages a request of any shape that has at most `WORDS` words.
    #[inline(never)]
    fn stage_in<W: WorkRequest, const WORDS: usize>(
        &mut self,
        head: Head,
        checked: &Checked<W>,
    ) -> Staged {
        const { assert!(WORDS >= 2 * HEAD_WORDS) };
        let (mut words, mut pieces) = ([0; WORDS], checked.inline_data());
        let read = |_, part: &mut [u8]| {
            pieces.next().map(|piece| part.copy_from_slice(piece)).ok_or(Errno::EFAULT)
        };
        encode(head, checked.request.operands(), checked.sges(), &mut words, read)
            .expect("every element has its piece");
        let (first, extra) = words.split_first_chunk().expect("a request has a first slot");
        self.ring.stage(*first, &extra[..head.extra_words()])
    }
}
