//! Polling a CQ with one VM exit per call, for CQs that have no ring.

use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::ports::{CqExToCq, EndPoll, NextPoll, PollCq, PollCqExtended, StartPoll};
use verbring_abi::verbs::ibv_cq_ex;
use zerocopy::{Immutable, IntoBytes};

use super::Handlers;
use super::completion_queues::CompletionQueue;
use crate::hca::Batch;
use crate::memory::{LegacyPointer, field};

fn count_or_negated(outcome: Result<usize, Errno>) -> i32 {
    outcome.map_or_else(|errno| -errno.0, |count| count as i32)
}

impl Handlers {
    pub(super) fn poll_cq(&self, call: PollCq) -> i32 {
        count_or_negated(self.poll_into(call.cq, call.num_entries, call.wc, |entry| entry.wc))
    }

    pub(super) fn poll_cq_extended(&self, call: PollCqExtended) -> i32 {
        count_or_negated(self.poll_into(call.cq, call.num_entries, call.completions, |entry| entry))
    }

    fn poll_into<T: IntoBytes + Immutable>(
        &self,
        cq: u64,
        wanted: i32,
        out: u64,
        show: fn(Completion) -> T,
    ) -> Result<usize, Errno> {
        let wanted = usize::try_from(wanted).map_err(|_| Errno::EINVAL)?;
        let objects = self.objects.read();
        let queue = objects.get::<CompletionQueue>(cq)?;
        let wanted = wanted.min(queue.cq.capacity() as usize);
        if wanted > 0 {
            // Checked first, since a completion that has left the adapter cannot be put back.
            self.memory.check(LegacyPointer(out), wanted * size_of::<T>())?;
        }
        self.poll(queue, wanted, |index, entry| {
            self.memory.write(LegacyPointer(out + (index * size_of::<T>()) as u64), &show(entry))
        })
    }

    fn poll(
        &self,
        queue: &CompletionQueue,
        wanted: usize,
        mut deliver: impl FnMut(usize, Completion) -> Result<(), Errno>,
    ) -> Result<usize, Errno> {
        if queue.ring.is_some() {
            return Err(Errno::EINVAL);
        }
        self.workers.drive_adapter();
        let mut completions = [Completion::default(); Batch::CAPACITY];
        let mut done = 0;
        while done < wanted {
            let room = &mut completions[..Batch::CAPACITY.min(wanted - done)];
            let count = match queue.cq.poll(room) {
                Err(errno) if done == 0 => return Err(errno),
                found => found.unwrap_or(0),
            };
            self.tally.lock().poll.record(count);
            for completion in room[..count].iter().filter(|completion| !completion.is_orphan()) {
                deliver(done, *completion)?;
                done += 1;
            }
            if count < room.len() {
                break;
            }
        }
        Ok(done)
    }

    pub(super) fn cq_ex_to_cq(&self, CqExToCq { cq }: CqExToCq) -> Result<u64, Errno> {
        self.current_completion(cq).map(|_| cq)
    }

    pub(super) fn start_poll(&self, call: StartPoll) -> Result<(), Errno> {
        if call.attr != 0 && self.memory.read::<u32>(LegacyPointer(call.attr))? != 0 {
            return Err(Errno::EINVAL);
        }
        self.next_poll(NextPoll { cq: call.cq })
    }

    pub(super) fn next_poll(&self, NextPoll { cq }: NextPoll) -> Result<(), Errno> {
        let objects = self.objects.read();
        let queue = objects.get::<CompletionQueue>(cq)?;
        let mut current = queue.current.as_ref().ok_or(Errno::EINVAL)?.lock();
        let count = self.poll(queue, 1, |_, entry| {
            *current = entry;
            self.memory.write(field!(cq, ibv_cq_ex, status), &entry.wc.status)?;
            self.memory.write(field!(cq, ibv_cq_ex, wr_id), &entry.wc.wr_id)
        })?;
        if count == 0 { Err(Errno::ENOENT) } else { Ok(()) }
    }

    pub(super) fn end_poll(&self, EndPoll { cq }: EndPoll) {
        if let Ok(CompletionQueue { current: Some(current), .. }) = self.objects.read().get(cq) {
            *current.lock() = Completion::default();
        }
    }

    /// What the `ibv_wc_read_*` verbs read from.
    pub(super) fn current_completion(&self, cq: u64) -> Result<Completion, Errno> {
        let objects = self.objects.read();
        let current = objects.get::<CompletionQueue>(cq)?.current.as_ref();
        current.map(|current| *current.lock()).ok_or(Errno::EINVAL)
    }
}
