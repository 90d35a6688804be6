//! Posting work requests with one VM exit per call. Legacy guests post this way, and it is the
//! benchmark's baseline. Requests in rings go through `workers` instead.

use verbring_abi::Errno;
use verbring_abi::entry::{MAX_SGE, Operands};
use verbring_abi::ports::{PostRecv, PostSend, PostSendAll, PostSrqRecv, PostWqRecv};
use verbring_abi::validate::{Reference, Rules};
use verbring_abi::verbs::{ibv_recv_wr, ibv_send_wr, ibv_sge, mw_type};

use super::Handlers;
use super::addresses::AddressHandle;
use super::ethernet::WorkQueue;
use super::queue_pairs::QueuePair;
use super::regions::Region;
use super::shared_queues::SharedQueue;
use super::windows::MemoryWindow;
use crate::hca::Batch;
use crate::limits::Limit;
use crate::memory::LegacyPointer;
use crate::objects::Objects;
use crate::workers::{Attachment, Direction, Target};

/// The guest's pointer to the first request that was not posted, for `bad_wr`, and the reason.
type BadRequest = (u64, Errno);

/// A send or receive queue of any object.
pub(super) struct RequestQueue {
    pub ring: Option<Attachment>,
    pub target: Target,
    /// The handle of the completion queue that all its requests complete to, or zero.
    pub cq: u64,
}

impl RequestQueue {
    pub fn new(target: Target, cq: u64) -> Self {
        Self { ring: None, target, cq }
    }

    /// The adapter's queue, for a post by exit. Fails with `EINVAL` if the queue has a ring.
    pub fn target_if_no_ring(&self) -> Result<&Target, Errno> {
        self.ring.is_none().then_some(&self.target).ok_or(Errno::EINVAL)
    }
}

/// Translates a handle in a work request into the number or key by which the adapter knows the
/// object.
pub(super) fn resolve(objects: &Objects, kind: Reference, handle: u64) -> Result<u64, Errno> {
    Ok(u64::from(match kind {
        Reference::AddressHandle => objects.get::<AddressHandle>(handle)?.0.number(),
        Reference::Region => objects.get::<Region>(handle)?.mr.lkey(),
        Reference::Window => objects.get::<MemoryWindow>(handle)?.rkey_of(mw_type::TYPE_2)?,
    }))
}

impl Handlers {
    pub(super) fn post_send(&self, call: PostSend) -> Result<(), Errno> {
        self.post(call.wr, call.bad_wr, |objects| Ok(&objects.get::<QueuePair>(call.qp)?.sends))
    }

    pub(super) fn post_send_all(&self, call: PostSendAll) -> Result<(), Errno> {
        self.post(call.wr, call.bad_wr, |objects| {
            let pair = objects.get::<QueuePair>(call.qp)?;
            if pair.qp.send_room()? < call.count { Err(Errno::ENOMEM) } else { Ok(&pair.sends) }
        })
    }

    pub(super) fn post_recv(&self, call: PostRecv) -> Result<(), Errno> {
        self.post(call.wr, call.bad_wr, |objects| Ok(&objects.get::<QueuePair>(call.qp)?.receives))
    }

    pub(super) fn post_srq_recv(&self, call: PostSrqRecv) -> Result<(), Errno> {
        self.post(call.wr, call.bad_wr, |objects| {
            Ok(&objects.get::<SharedQueue>(call.srq)?.receives)
        })
    }

    pub(super) fn post_wq_recv(&self, call: PostWqRecv) -> Result<(), Errno> {
        self.post(call.wr, call.bad_wr, |objects| Ok(&objects.get::<WorkQueue>(call.wq)?.receives))
    }

    fn post(
        &self,
        first: u64,
        bad_wr: u64,
        find: impl FnOnce(&Objects) -> Result<&RequestQueue, Errno>,
    ) -> Result<(), Errno> {
        let objects = self.objects.read();
        let outcome = match find(&objects).and_then(RequestQueue::target_if_no_ring) {
            Ok(target) => self.with_batch(|batch| self.post_list(&objects, target, first, batch)),
            Err(errno) => Err((first, errno)),
        };
        outcome.map_err(|(request, errno)| {
            // Ignore an invalid `bad_wr` pointer: its error must not hide why the request was
            // refused.
            let _ = self.memory.write(LegacyPointer(bad_wr), &request);
            errno
        })
    }

    pub(super) fn with_batch<T>(&self, job: impl FnOnce(&mut Batch) -> T) -> T {
        let mut batch = self.spare_batches.lock().pop().unwrap_or_default();
        batch.clear();
        let result = job(&mut batch);
        self.spare_batches.lock().push(batch);
        result
    }

    /// Posts a batch, and on failure returns the index of the first refused request.
    pub(super) fn post_batch(&self, target: &Target, batch: &Batch) -> Result<(), (usize, Errno)> {
        let posted = target.post(batch).map_err(|refused| (refused.index, refused.errno));
        let accepted = posted.map_or_else(|(index, _)| index, |()| batch.len());
        target.direction().histogram(&mut self.tally.lock()).record(accepted);
        posted
    }

    fn post_list(
        &self,
        objects: &Objects,
        target: &Target,
        mut next: u64,
        batch: &mut Batch,
    ) -> Result<(), BadRequest> {
        // Without this limit, a circular list would never end.
        let mut left = self.budget.most(Limit::ListLength);
        while left > 0 {
            let mut addresses = [0; Batch::CAPACITY];
            let mut copied = Ok(());
            batch.clear();
            while next != 0 && !batch.is_full() && copied.is_ok() && left > 0 {
                left -= 1;
                addresses[batch.len()] = next;
                match self.copy_request(objects, target.direction(), &target.rules, next, batch) {
                    Ok(following) => next = following,
                    Err(errno) => copied = Err((next, errno)),
                }
            }
            if !batch.is_empty() {
                self.post_batch(target, batch)
                    .map_err(|(index, errno)| (addresses[index], errno))?;
            }
            if copied.is_err() || next == 0 {
                return copied;
            }
        }
        Err((next, self.budget.refuse(Limit::ListLength)))
    }

    /// Appends the request at `address` to `batch`, and returns the address of the next one.
    fn copy_request(
        &self,
        objects: &Objects,
        direction: Direction,
        rules: &Rules,
        address: u64,
        batch: &mut Batch,
    ) -> Result<u64, Errno> {
        let mut sges = [ibv_sge::default(); MAX_SGE as usize];
        let mut read_list = |list: u64, count: usize| {
            self.memory.read_into(LegacyPointer(list), &mut sges[..count]).map(|()| count)
        };
        let (head, operands, count, next) = if direction == Direction::Send {
            let given: ibv_send_wr = self.memory.read(LegacyPointer(address))?;
            let count = read_list(given.sg_list, rules.send_sge_count(&given)?)?;
            let wr = rules.resolve(&given, |kind, handle| resolve(objects, kind, handle))?;
            (rules.send_head(&wr, &sges[..count])?, wr.operands(), count, given.next)
        } else {
            let wr: ibv_recv_wr = self.memory.read(LegacyPointer(address))?;
            let count = read_list(wr.sg_list, rules.sge_count(wr.num_sge)?)?;
            (rules.receive_head(wr.wr_id, &sges[..count])?, Operands::default(), count, wr.next)
        };
        let read = |from: u64, to: &mut [u8]| self.memory.read_into(LegacyPointer(from), to);
        batch.push(head, operands, &sges[..count], read).map(|()| next)
    }
}
