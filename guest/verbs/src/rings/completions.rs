//! The guest's end of a completion ring.

use alloc::collections::VecDeque;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::Relaxed;

use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::handshake::Board;
use verbring_abi::ports::ring_kind;
use verbring_abi::ring::Consumer;
use verbring_abi::verbs::ibv_wc;

use super::ledger::Directory;
use crate::handle::Handle;
use crate::link::Link;
use crate::platform::Shared;

/// After this many empty polls each one pauses, since the worker may share this core's units.
const EAGER_POLLS: u32 = 128;

pub(crate) struct Completions {
    ring: Consumer,
    pub directory: Directory,
    /// Taken from the ring to get at disowned completions behind them.
    set_aside: VecDeque<Completion>,
    empty_polls: u32,
    memory: Shared,
}

fn attach(cq: &Handle, entries: u32) -> Result<(Shared, Consumer), Errno> {
    let (memory, ring, _) =
        super::attach(cq, ring_kind::COMPLETION, super::slots_to_hold(entries)?)?;
    Ok((memory, Consumer::new(ring)))
}

impl Completions {
    pub fn attach(cq: &Handle, entries: u32) -> Result<Self, Errno> {
        let ((memory, ring), (directory, set_aside)) = (attach(cq, entries)?, Default::default());
        Ok(Self { ring, directory, set_aside, empty_polls: 0, memory })
    }

    /// Moves to a larger ring if this one cannot hold `entries`.
    pub fn make_room(&mut self, cq: &Handle, entries: u32) -> Result<(), Errno> {
        if entries > self.ring.capacity() {
            let (memory, ring) = attach(cq, entries)?;
            self.compact(None);
            (self.memory, self.ring) = (memory, ring);
        }
        Ok(())
    }

    #[inline(always)]
    fn take_from_ring(&mut self) -> Option<Completion> {
        let completion = zerocopy::transmute!(self.ring.peek()?);
        self.ring.advance(&mut []);
        Some(completion)
    }

    /// The completion as the program sees it, unless it is disowned.
    #[inline(always)]
    fn retire(&self, completion: Completion) -> Option<Completion> {
        let wc = ibv_wc { wr_id: self.directory.retire(&completion.wc)?, ..completion.wc };
        Some(Completion { solicited: 0, wc, ..completion })
    }

    #[inline(always)]
    pub fn poll<T: From<Completion>>(
        &mut self,
        link: &Link,
        out: &mut [MaybeUninit<T>],
    ) -> Result<usize, Errno> {
        let mut count = if self.set_aside.is_empty() { 0 } else { self.poll_set_aside(out) };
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
            self.empty_polls = 0;
            if !link.progressed.load(Relaxed) {
                link.progressed.store(true, Relaxed);
            }
        } else if count == 0 && self.ring.has_ended() && self.set_aside.is_empty() {
            return Err(Errno::EIO);
        }
        Ok(count)
    }

    #[cold]
    fn poll_set_aside<T: From<Completion>>(&mut self, out: &mut [MaybeUninit<T>]) -> usize {
        let owned =
            core::iter::from_fn(|| self.set_aside.pop_front().map(|next| self.retire(next)))
                .flatten();
        out.iter_mut()
            .zip(owned)
            .map(|(place, completion)| _ = place.write(completion.into()))
            .count()
    }

    /// Whether unpolled completions are out of the host's sight.
    pub fn holds_entries(&self) -> bool {
        !self.set_aside.is_empty()
    }

    /// Counts an empty poll, and returns whether it is time for a wait exit.
    #[inline(always)]
    pub fn has_lost_patience(&mut self, link: &Link) -> bool {
        let patience = link.boards[0].patience();
        // Fresh receives alone are not worth an exit: MPI posts them while it still has work.
        if patience.crowded
            && link.sends_waiting.load(Relaxed)
            && link.boards.iter().any(Board::has_marks)
        {
            return true;
        }
        self.empty_polls += 1;
        if self.empty_polls > EAGER_POLLS {
            core::hint::spin_loop();
        }
        if self.empty_polls < patience.polls {
            return false;
        }
        self.empty_polls = 0;
        // A program that polls an idle queue beside a busy one is not waiting.
        !link.progressed.swap(false, Relaxed)
    }

    /// Drops disowned completions, and the shared receives of the queue pair `gone`, so that they
    /// take no room from the others. Returns how many are left.
    pub fn compact(&mut self, gone: Option<u32>) -> usize {
        for _ in 0..self.ring.capacity() {
            let Some(completion) = self.take_from_ring() else { break };
            self.set_aside.push_back(completion);
        }
        self.ring.release();
        self.set_aside.retain(|completion| self.directory.keeps(&completion.wc, gone));
        self.set_aside.len()
    }
}
