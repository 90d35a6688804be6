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

pub(crate) struct Completions {
    ring: Consumer,
    pub(super) directory: Directory,
    /// Taken from the ring to get at disowned completions behind them.
    set_aside: VecDeque<ibv_wc>,
    empty_polls: u32,
    _memory: Shared,
}

impl Completions {
    pub fn attach(cq: &Handle, entries: u32) -> Result<Self, Errno> {
        let slots = super::slots_to_hold(entries)?;
        let (_memory, ring, _) = super::attach(cq, ring_kind::COMPLETION, slots)?;
        let (directory, set_aside) = Default::default();
        Ok(Self { ring: Consumer::new(ring), directory, set_aside, empty_polls: 0, _memory })
    }

    #[inline(always)]
    fn take_from_ring(&mut self) -> Option<ibv_wc> {
        let completion: Completion = zerocopy::transmute!(self.ring.peek()?);
        self.ring.advance(&mut []);
        Some(completion.wc)
    }

    #[inline(always)]
    pub fn poll(&mut self, link: &Link, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize, Errno> {
        let mut count = if self.set_aside.is_empty() { 0 } else { self.poll_set_aside(out) };
        let mut read = false;
        while let Some(place) = out.get_mut(count) {
            let Some(wc) = self.take_from_ring() else { break };
            if let Some(wr_id) = self.directory.retire(wc.wr_id) {
                place.write(ibv_wc { wr_id, ..wc });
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
    fn poll_set_aside(&mut self, out: &mut [MaybeUninit<ibv_wc>]) -> usize {
        let waiting = core::iter::from_fn(|| self.set_aside.pop_front());
        let owned =
            waiting.filter_map(|wc| Some(ibv_wc { wr_id: self.directory.retire(wc.wr_id)?, ..wc }));
        out.iter_mut().zip(owned).map(|(place, wc)| place.write(wc)).count()
    }

    /// Counts an empty poll, and returns whether it is time for a wait exit.
    #[inline(always)]
    pub fn has_lost_patience(&mut self, link: &Link) -> bool {
        let patience = link.boards[0].patience();
        self.empty_polls += 1;
        if patience.crowded && link.boards.iter().any(Board::has_marks) {
            return true;
        }
        if self.empty_polls < patience.polls {
            return false;
        }
        self.empty_polls = 0;
        // A program that polls an idle queue beside a busy one is not waiting.
        !link.progressed.swap(false, Relaxed)
    }

    /// Drops disowned completions, so that they take no room from the others.
    pub(super) fn compact(&mut self) {
        for _ in 0..self.ring.capacity() {
            let Some(wc) = self.take_from_ring() else { break };
            self.set_aside.push_back(wc);
        }
        self.ring.release();
        self.set_aside.retain(|wc| self.directory.find(wc.wr_id).is_some());
    }
}
