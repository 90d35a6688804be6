//! The guest's end of a send or receive ring: writing WQEs, and notifying the worker.

use core::sync::atomic::Ordering::Relaxed;

use verbring_abi::entry::{Head, MAX_REQUEST_WORDS, STREAMING};
use verbring_abi::handshake::{Board, Fencing, Watch};
use verbring_abi::ports::{Submit, feature, ring_kind};
use verbring_abi::ring::{Producer, Ring, Staged};
use verbring_abi::validate::{Rules, encode};
use verbring_abi::{Errno, Held};

use super::Slots;
use crate::Transport;
use crate::direct::Turn;
use crate::handle::Handle;
use crate::host::Host;
use crate::request::{Checked, List, Refused, WorkRequest};

/// From this many outstanding requests on, rate matters more than latency.
const STREAM: u32 = 8;
/// How many slots ahead of its writes a streaming guest claims cache lines.
const PREFETCH: u32 = 16;
/// With this many receives outstanding, a new one is assumed to reach the adapter before a message
/// needs it, so the post does not wait for a receipt.
const ENOUGH_RECEIVES: u32 = 64;
/// How many times to poll for a receipt before making a `Submit` exit instead.
const RECEIPT_SPINS: usize = 1 << 8;

pub(crate) struct Requests<B> {
    producer: Producer,
    /// The ring's watch flag. On a queue that waits for receipts it is `Watch::never`, which sends
    /// every post to `call_worker`. Other queues thus need no extra test on their fast path.
    watch: Held<Watch>,
    /// A post waits for its receipt while fewer receives than this are outstanding.
    awaited: u32,
    /// The number of the queue pair, once its sends may take the direct path.
    pub direct: Option<u32>,
    fencing: Fencing,
    /// Whether the queue's state allows posting.
    pub open: bool,
    /// The queue's slots that are in use. The ring itself has more slots, and is never full.
    pub outstanding: B,
    /// The board of the worker that serves the ring.
    pub board: Held<Board>,
    /// The ring's number on that board.
    pub number: u32,
}

impl<B: Slots> Requests<B> {
    /// Attaches a ring of this kind. On failure it returns `slots`, for the caller to close.
    pub fn attach(
        owner: &Handle,
        kind: u32,
        depth: u32,
        rules: &Rules,
        slots: B,
    ) -> Result<Self, (B, Errno)> {
        // The host publishes no consumer index, so the ring must hold `depth` of the largest WQE.
        let attached = super::slots_to_hold(depth).and_then(|least| {
            super::attach(owner, kind, least.max(depth * rules.max_slots()).next_power_of_two())
        });
        let (ring, attached) = match attached {
            Ok(attached) => attached,
            Err(errno) => return Err((slots, errno)),
        };
        let is_strict =
            kind == ring_kind::RECEIVE && owner.host.features & feature::STRICT_RECEIVES != 0;
        Ok(Self {
            watch: ring.map(if is_strict { Watch::never } else { Watch::of }),
            awaited: if is_strict { u32::MAX } else { 0 },
            producer: Producer::new(ring),
            direct: None,
            fencing: owner.host.fencing,
            open: false,
            outstanding: slots,
            board: owner.host.boards[attached.worker as usize].clone(),
            number: attached.ring,
        })
    }

    pub fn ring(&self) -> Held<Ring> {
        self.producer.ring().clone()
    }

    /// Makes posts wait for receipts while few receives are outstanding. This is for queues where a
    /// message that finds no receive is dropped or breaks the connection.
    pub fn beware_of_late_receives(&mut self, host: &Host) {
        if host.features & feature::RECEIPTS != 0 {
            self.watch = self.ring().map(Watch::never);
            self.awaited = self.awaited.max(ENOUGH_RECEIVES);
        }
    }

    #[inline(always)]
    pub fn post<W: WorkRequest>(
        &mut self,
        host: &Host,
        rules: &Rules,
        list: List<W>,
    ) -> Result<(), Refused<W>> {
        if W::IS_SEND
            && let Some(number) = self.direct
            && list.is_message()
        {
            return self.post_directly(host, rules, list, number);
        }
        let first = self.stage(rules, list).map_err(|errno| list.refuse(errno))?;
        // The worker reads in order, so nothing shows until the first entry is published.
        let outcome = list.rest().map_or(Ok(()), |rest| self.post_rest(rules, rest));
        self.producer.publish(first);
        if !self.watch.fence_and_check(self.fencing) {
            self.call_worker::<W>(host).map_err(|errno| list.refuse(errno))?;
        }
        outcome
    }

    #[inline(never)]
    fn post_directly<W: WorkRequest>(
        &mut self,
        host: &Host,
        rules: &Rules,
        list: List<W>,
        number: u32,
    ) -> Result<(), Refused<W>> {
        let turn = host.direct.as_ref().and_then(|direct| direct.begin(host));
        let first = match self.stage(rules, list) {
            Ok(first) => first,
            Err(errno) => {
                turn.into_iter().for_each(Turn::cancel);
                return Err(list.refuse(errno));
            }
        };
        let outcome = list.rest().map_or(Ok(()), |rest| self.post_rest(rules, rest));
        self.producer.publish(first);
        if !turn.is_some_and(|turn| turn.send(host, number))
            && !self.watch.fence_and_check(self.fencing)
        {
            self.call_worker::<W>(host).map_err(|errno| list.refuse(errno))?;
        }
        outcome
    }

    #[inline(never)]
    fn post_rest<W: WorkRequest>(
        &mut self,
        rules: &Rules,
        rest: List<W>,
    ) -> Result<(), Refused<W>> {
        rest.iter().try_for_each(|list| {
            let entry = self.stage(rules, list).map_err(|errno| list.refuse(errno))?;
            self.producer.publish(entry);
            Ok(())
        })
    }

    /// The slow path of a post: marks the ring and rings the doorbell as needed, or waits for a
    /// receipt if one is due. Fails if the host has closed the ring.
    #[cold]
    fn call_worker<W: WorkRequest>(&self, host: &Host) -> Result<(), Errno> {
        if self.producer.is_closed() {
            return Err(Errno::EIO);
        }
        if self.awaited > 0 {
            let watched = Watch::of(self.producer.ring()).fence_and_check(self.fencing);
            if !self.outstanding.holds(self.awaited) {
                self.await_receipt(host, watched);
                return Ok(());
            }
            if watched {
                return Ok(());
            }
        }
        if W::IS_SEND {
            host.sends_waiting.store(true, Relaxed);
            host.has_sent.store(true, Relaxed);
        }
        if self.board.mark(self.number) {
            host.ring_doorbell();
        }
        Ok(())
    }

    /// Returns once the host has posted every receive WQE to the adapter. If the worker is awake
    /// and has a core of its own, spinning for its receipt is quickest. Otherwise, or if the spin
    /// runs out, a `Submit` exit posts them on this thread.
    fn await_receipt(&self, host: &Host, watched: bool) {
        let mut spins = RECEIPT_SPINS;
        if host.boards[0].patience().crowded {
            self.board.mark_quietly(self.number);
            spins = 0;
        } else if !watched && self.board.mark(self.number) {
            // Wake the worker for later posts. This one does not wait for it.
            host.ring_doorbell();
            spins = 0;
        }
        for _ in 0..spins {
            core::hint::spin_loop();
            if self.producer.has_receipt() {
                return;
            }
        }
        // The WQE is already published, so the post cannot fail now. The call fails only if there
        // is no mailbox, and one will come free.
        while host.call(Submit {}).is_err() && !self.producer.has_receipt() {
            host.platform.relax();
        }
    }

    /// The error for a full queue. It is `EIO` if the host has closed the ring, since the slots
    /// will then never be freed.
    #[cold]
    fn why_full(&self) -> Errno {
        if self.producer.is_closed() { Errno::EIO } else { Errno::ENOMEM }
    }

    /// Takes a queue slot, and returns `head` with the cookie in place of its `wr_id`.
    #[inline(always)]
    fn admit<W: WorkRequest>(&mut self, mut head: Head) -> Result<Head, Errno> {
        if !self.open {
            return Err(Errno::EINVAL);
        }
        let (cookie, outstanding) =
            self.outstanding.take(head.wr_id).ok_or_else(|| self.why_full())?;
        head.wr_id = cookie;
        if outstanding >= STREAM {
            self.producer.prefetch(PREFETCH);
            // Only sends get the hint: many receives are outstanding even on an idle queue.
            head.flags |= if W::IS_SEND { STREAMING } else { 0 };
        }
        Ok(head)
    }

    #[inline(always)]
    fn stage<W: WorkRequest>(&mut self, rules: &Rules, list: List<W>) -> Result<Staged, Errno> {
        let Some((head, only)) = list.plain(rules) else { return self.stage_any(rules, list) };
        let [a, b, c, d] = self.admit::<W>(head)?.to_words();
        let [e, f] = only.to_words();
        Ok(self.producer.stage([a, b, c, d, e, f], &[]))
    }

    #[inline(never)]
    fn stage_any<W: WorkRequest>(&mut self, rules: &Rules, list: List<W>) -> Result<Staged, Errno> {
        if W::IS_SEND
            && let Some((head, [e, f, g, h])) = list.short(rules)
        {
            let [a, b, c, d] = self.admit::<W>(head)?.to_words();
            return Ok(self.producer.stage([a, b, c, d, e, f, g, h], &[]));
        }
        self.stage_checked(rules, list)
    }

    #[inline(never)]
    fn stage_checked<W: WorkRequest>(
        &mut self,
        rules: &Rules,
        list: List<W>,
    ) -> Result<Staged, Errno> {
        let checked = list.check(rules, Transport::Ring)?;
        let head = self.admit::<W>(checked.head)?;
        Ok(match head.extra_words() {
            0 => self.stage_in(head, &checked, &mut [0; 8]),
            _ => self.stage_in(head, &checked, &mut [0; MAX_REQUEST_WORDS]),
        })
    }

    #[inline(always)]
    fn stage_in<W: WorkRequest>(
        &mut self,
        head: Head,
        checked: &Checked<W>,
        words: &mut [u64],
    ) -> Staged {
        let mut pieces = checked.inline_data();
        let read = |_, part: &mut [u8]| {
            pieces.next().map(|piece| part.copy_from_slice(piece)).ok_or(Errno::EFAULT)
        };
        encode(head, checked.request.operands(), checked.sges(), words, read)
            .expect("every element has its piece");
        let (first, extra) = words.split_first_chunk::<8>().expect("a request has a first slot");
        self.producer.stage(*first, &extra[..head.extra_words()])
    }
}
