//! The guest's end of a completion ring: polling CQEs, and deciding when to make a wait exit.

use alloc::collections::VecDeque;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::Relaxed;

use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::ports::{arming, ring_kind};
use verbring_abi::ring::Consumer;
use verbring_abi::verbs::ibv_wc;

use super::slots::QueueTable;
use crate::direct::Direct;
use crate::handle::Handle;
use crate::host::Host;

/// After this many empty polls, each further one executes `pause`, since the worker may be on a
/// sibling hyperthread.
const EAGER_POLLS: u32 = 128;

/// Where a CQE in `set_aside` came from. This is stored in its [`Completion::solicited`] field.
mod origin {
    pub const RING: u32 = 0;
    pub const GUEST: u32 = 1;
    pub const GUEST_SOLICITED: u32 = 2;
}

pub(crate) struct Completions {
    ring: Consumer,
    pub queues: QueueTable,
    /// CQEs held in the library: those made on the direct path, and those moved out of the ring to
    /// keep the order or to free its slots. They are polled before any that are still in the ring.
    set_aside: VecDeque<Completion>,
    /// The guest has added to `set_aside` or polled from it since it last asked for an event for
    /// its own CQEs.
    stirred: bool,
    /// The program has polled from `set_aside` since the CQ was last armed.
    polled: bool,
    /// How many CQEs were read from the rings that this CQ had before it was resized.
    earlier: u32,
    empty_polls: u32,
}

fn attach(cq: &Handle, entries: u32) -> Result<Consumer, Errno> {
    let (ring, _) = super::attach(cq, ring_kind::COMPLETION, super::slots_to_hold(entries)?)?;
    Ok(Consumer::new(ring))
}

impl Completions {
    pub fn attach(cq: &Handle, entries: u32) -> Result<Self, Errno> {
        Ok(Self {
            ring: attach(cq, entries)?,
            queues: QueueTable::default(),
            set_aside: VecDeque::new(),
            stirred: false,
            polled: false,
            earlier: 0,
            empty_polls: 0,
        })
    }

    /// Moves to a larger ring if this one cannot hold `entries`.
    pub fn make_room(&mut self, cq: &Handle, entries: u32) -> Result<(), Errno> {
        if entries > self.ring.ring().slot_count() {
            let ring = attach(cq, entries)?;
            self.compact(None);
            self.earlier = self.earlier.wrapping_add(self.ring.position());
            self.ring = ring;
        }
        Ok(())
    }

    #[inline(always)]
    fn take_from_ring(&mut self) -> Option<Completion> {
        let completion = zerocopy::transmute!(self.ring.peek()?);
        self.ring.advance(&mut []);
        Some(completion)
    }

    /// Frees the CQE's queue slots and restores the program's `wr_id`. Returns `None` if the
    /// program must not see it, because its queue has been reset or destroyed.
    #[inline(always)]
    fn retire(&self, completion: Completion) -> Option<Completion> {
        let wc = ibv_wc { wr_id: self.queues.retire(&completion.wc)?, ..completion.wc };
        Some(Completion { solicited: 0, wc, ..completion })
    }

    #[inline(always)]
    pub fn poll<T: From<Completion>>(
        &mut self,
        host: &Host,
        out: &mut [MaybeUninit<T>],
    ) -> Result<usize, Errno> {
        let mut count = if self.set_aside.is_empty() { 0 } else { self.poll_set_aside(host, out) };
        let mut read = false;
        while let Some(place) = out.get_mut(count) {
            let Some(completion) = self.take_from_ring() else { break };
            if let Some(completion) = self.retire(completion) {
                place.write(completion.into());
                count += 1;
            }
            read = true;
        }
        if read {
            self.ring.release();
            self.note_progress(host);
        } else if count == 0 && self.ring.has_ended() && self.set_aside.is_empty() {
            return Err(Errno::EIO);
        }
        Ok(count)
    }

    #[inline(always)]
    fn note_progress(&mut self, host: &Host) {
        self.empty_polls = 0;
        if !host.progressed.load(Relaxed) {
            host.progressed.store(true, Relaxed);
        }
    }

    #[inline(never)]
    fn poll_set_aside<T: From<Completion>>(
        &mut self,
        host: &Host,
        out: &mut [MaybeUninit<T>],
    ) -> usize {
        let mut count = 0;
        while let Some(place) = out.get_mut(count) {
            let Some(completion) = self.set_aside.pop_front() else { break };
            if let Some(completion) = self.retire(completion) {
                place.write(completion.into());
                count += 1;
            }
        }
        self.stirred = true;
        self.polled = true;
        self.note_progress(host);
        count
    }

    #[inline(never)]
    fn set_ring_aside(&mut self) {
        for _ in 0..self.ring.ring().slot_count() {
            let Some(completion) = self.take_from_ring() else { break };
            self.set_aside.push_back(Completion { solicited: origin::RING, ..completion });
        }
        self.ring.release();
    }

    /// How many CQEs the guest may [add](Completions::add) to a CQ of `capacity`. That is zero
    /// until `barrier` CQEs have been read from the ring, since those must come first, and zero
    /// after an overrun.
    #[inline(always)]
    pub fn room_behind(&mut self, barrier: u32, capacity: u32) -> usize {
        // Stop draining the ring once `set_aside` is full. A program that never polls must
        // eventually overrun the adapter's CQ, as it would natively.
        if self.ring.peek().is_some() && self.set_aside.len() < capacity as usize {
            self.set_ring_aside();
        }
        let had = self.earlier.wrapping_add(self.ring.position());
        let reached = had.wrapping_sub(barrier) as i32 >= 0;
        if !reached || self.ring.has_ended() {
            return 0;
        }
        (capacity as usize).saturating_sub(self.set_aside.len())
    }

    /// Adds a completion of the direct path. Its `wr_id` is a cookie, as in the ring.
    #[inline(always)]
    pub fn add(&mut self, wc: ibv_wc, solicited: bool) {
        let solicited = if solicited { origin::GUEST_SOLICITED } else { origin::GUEST };
        self.set_aside.push_back(Completion { solicited, ..wc.into() });
        self.stirred = true;
    }

    /// The flags for arming the CQ. They tell the host about the CQEs in `set_aside`, which it
    /// cannot see.
    pub fn arming_flags(&mut self, solicited_only: bool) -> i32 {
        let mut origins = self.set_aside.iter().map(|completion| completion.solicited);
        let least = if solicited_only { origin::GUEST_SOLICITED } else { origin::GUEST };
        let has_news = self.stirred && origins.clone().any(|origin| origin >= least);
        self.stirred &= !has_news;
        let flag = |wanted: bool, flag: i32| if wanted { flag } else { 0 };
        flag(solicited_only, arming::SOLICITED_ONLY)
            | flag(origins.any(|origin| origin == origin::RING), arming::HOLDS_ENTRIES)
            | flag(has_news, arming::HOLDS_NEWS)
            | flag(core::mem::take(&mut self.polled), arming::HAS_POLLED)
    }

    /// Counts an empty poll, and returns whether it is time for a wait exit. `polls` overrides the
    /// board's advice.
    #[inline(always)]
    pub fn has_lost_patience(&mut self, host: &Host, polls: Option<u32>) -> bool {
        let patience = host.boards[0].patience();
        // Fresh receives alone are not worth an exit: MPI posts them while it still has work.
        if patience.crowded
            && host.sends_waiting.load(Relaxed)
            && host.boards.iter().any(|board| board.has_marks())
        {
            return true;
        }
        self.empty_polls += 1;
        if self.empty_polls > EAGER_POLLS && polls.is_none() {
            core::hint::spin_loop();
        }
        if self.empty_polls < polls.unwrap_or(patience.polls) {
            return false;
        }
        self.empty_polls = 0;
        // On the software adapter, a guest with no peer and no sends has nothing to wait for.
        let is_alone = |direct: &Direct| !direct.is_in_use() && !host.has_sent.load(Relaxed);
        // A program that polls an idle queue beside a busy one is not waiting either.
        !host.progressed.swap(false, Relaxed) && !host.direct.as_ref().is_some_and(is_alone)
    }

    /// Drains the ring into `set_aside`, and drops the CQEs of queues that were reset or destroyed,
    /// and the SRQ receives of queue pair `gone`, so that they take up no room in the CQ. Returns
    /// how many CQEs are left.
    pub fn compact(&mut self, gone: Option<u32>) -> usize {
        self.set_ring_aside();
        self.set_aside.retain(|completion| self.queues.keeps(&completion.wc, gone));
        self.set_aside.len()
    }
}
