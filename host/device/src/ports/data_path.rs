//! Posting and polling by exit: the path of legacy guests, and the benchmark's baseline.

use verbring_abi::Errno;
use verbring_abi::entry::{Completion, MAX_SGE};
use verbring_abi::ports::{PollCq, PostRecv, PostSend};
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{ibv_recv_wr, ibv_send_wr, ibv_sge, ibv_wc};

use super::Handlers;
use super::queues::{CompletionQueue, QueuePair};
use crate::hca::{Batch, Qp};
use crate::memory::Window;
use crate::workers::Direction;

/// The most requests in one list, which is what ends a circular one.
const MAX_LIST: usize = 1 << 16;

/// A request that was not posted, by its window address.
type BadRequest = (u64, Errno);

impl Handlers {
    pub(super) fn post_send(&self, call: PostSend) -> Result<(), Errno> {
        self.post(call.qp, Direction::Send, call.wr, call.bad_wr)
    }

    pub(super) fn post_recv(&self, call: PostRecv) -> Result<(), Errno> {
        self.post(call.qp, Direction::Receive, call.wr, call.bad_wr)
    }

    fn post(&self, qp: u64, direction: Direction, first: u64, bad_wr: u64) -> Result<(), Errno> {
        let objects = self.objects.read();
        let mut batch = self.spare_batches.lock().pop().unwrap_or_default();
        let outcome = match objects.get::<QueuePair>(qp) {
            Ok(pair) if pair.rings[direction as usize].is_none() => {
                self.post_list(&*pair.qp, direction, &pair.rules(direction), first, &mut batch)
            }
            _ => Err((first, Errno::EINVAL)),
        };
        self.spare_batches.lock().push(batch);
        outcome.map_err(|(request, errno)| {
            // A bad `bad_wr` must not hide why the request was refused.
            let _ = self.memory.write(Window(bad_wr), &request);
            errno
        })
    }

    fn post_list(
        &self,
        qp: &dyn Qp,
        direction: Direction,
        rules: &Rules,
        mut next: u64,
        batch: &mut Batch,
    ) -> Result<(), BadRequest> {
        for _ in 0..MAX_LIST / Batch::CAPACITY {
            let mut addresses = [0; Batch::CAPACITY];
            let mut copied = Ok(());
            batch.clear();
            while next != 0 && !batch.is_full() && copied.is_ok() {
                addresses[batch.len()] = next;
                match self.copy_request(direction, rules, next, batch) {
                    Ok(following) => next = following,
                    Err(errno) => copied = Err((next, errno)),
                }
            }
            if !batch.is_empty() {
                let posted = direction.post(qp, batch);
                let accepted = posted.map_or_else(|refused| refused.index, |()| batch.len());
                direction.histogram(&mut self.tally.lock()).record(accepted);
                posted.map_err(|refused| (addresses[refused.index], refused.errno))?;
            }
            if copied.is_err() || next == 0 {
                return copied;
            }
        }
        Err((next, Errno::ENOMEM))
    }

    /// Appends the request at `address` to `batch`, and returns the address of the next one.
    fn copy_request(
        &self,
        direction: Direction,
        rules: &Rules,
        address: u64,
        batch: &mut Batch,
    ) -> Result<u64, Errno> {
        let mut sges = [ibv_sge::default(); MAX_SGE as usize];
        let mut read_list = |list: u64, count: i32| {
            let count = rules.sge_count(count)?;
            self.memory.read_into(Window(list), &mut sges[..count]).map(|()| count)
        };
        let (head, operands, count, next) = if direction == Direction::Send {
            let wr: ibv_send_wr = self.memory.read(Window(address))?;
            let count = read_list(wr.sg_list, wr.num_sge)?;
            (rules.send_head(&wr, &sges[..count])?, wr.operands(), count, wr.next)
        } else {
            let wr: ibv_recv_wr = self.memory.read(Window(address))?;
            let count = read_list(wr.sg_list, wr.num_sge)?;
            (rules.receive_head(wr.wr_id, &sges[..count])?, [0; 2], count, wr.next)
        };
        let read = |from: u64, to: &mut [u8]| self.memory.read_into(Window(from), to);
        batch.push(head, operands, &sges[..count], read).map(|()| next)
    }

    pub(super) fn poll_cq(&self, call: PollCq) -> i32 {
        self.try_poll_cq(call).map_or_else(|errno| -errno.0, |count| count as i32)
    }

    fn try_poll_cq(&self, call: PollCq) -> Result<usize, Errno> {
        let wanted = usize::try_from(call.num_entries).map_err(|_| Errno::EINVAL)?;
        let objects = self.objects.read();
        let queue = objects.get::<CompletionQueue>(call.cq)?;
        if queue.ring.is_some() {
            return Err(Errno::EINVAL);
        }
        let wanted = wanted.min(queue.cq.capacity() as usize);
        if wanted > 0 {
            // Checked first, since a completion that has left the adapter cannot be put back.
            self.memory.check(Window(call.wc), wanted * size_of::<ibv_wc>())?;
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
            for completion in &room[..count] {
                let place = call.wc + (done * size_of::<ibv_wc>()) as u64;
                self.memory.write(Window(place), &completion.wc)?;
                done += 1;
            }
            if count < room.len() {
                break;
            }
        }
        Ok(done)
    }
}
