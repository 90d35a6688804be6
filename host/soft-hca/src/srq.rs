//! Shared receive queues (SRQs). Unlike in a queue pair's own receive queue, a WQE is free as soon
//! as a message has consumed it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use verbring_abi::Errno;
use verbring_abi::entry::MAX_SGE;
use verbring_abi::verbs::{event_type, ibv_srq_attr};
use verbring_host::hca::{Batch, Events, Refused, SharedRing, Srq, SrqSpec};

use crate::Lock;
use crate::adapter::{Adapter, owned};
use crate::attributes::{MAX_QP_WR, MAX_SRQ};
use crate::cq::CompletionQueue;
use crate::fabric::Node;
use crate::fabric::segment::SrqRecord;
use crate::guest::ALL_CLASSES;
use crate::qp::accepted;
use crate::receives::ReceiveQueue;
use crate::xrcd::XrcDomain;

pub struct SharedQueue {
    pub receives: Lock<Receives>,
    pub number: u32,
    pub pd: u32,
    /// Where an XRC queue's receives complete.
    pub cq: Option<Arc<CompletionQueue>>,
    attr: ibv_srq_attr,
    events: Events,
}

#[derive(Default)]
pub struct Receives {
    pub queue: ReceiveQueue,
    /// The number of posted receives. Not kept up once the ring is shared.
    count: u32,
    limit: u32,
}

impl Receives {
    fn set_limit(&mut self, limit: u32) {
        self.limit = limit;
        // Make the guest leave the receive that crosses the limit to the host, which raises the
        // event.
        if let Some(ring) = self.queue.ring() {
            ring.receive_record().reserve().set(ring.slots_for(limit));
        }
    }
}

impl SharedQueue {
    /// Records that a receive was consumed, and raises the limit event if too few are left.
    #[inline]
    pub fn count_taken(&self, receives: &mut Receives) {
        let is_low = if receives.queue.ring().is_some() {
            receives.limit > 0 && !receives.queue.ring_holds(receives.limit)
        } else {
            receives.count -= 1;
            receives.count < receives.limit
        };
        if is_low {
            receives.set_limit(0);
            self.events.raise(event_type::SRQ_LIMIT_REACHED);
        }
    }
}

impl Node {
    fn srq(&self, number: u32) -> &SrqRecord {
        &self.segment.srqs[(number % MAX_SRQ) as usize]
    }

    /// The protection domain of an XRC queue, if there is one of this number in `xrcd`.
    pub fn xrc_pd(&self, xrcd: u32, number: u32) -> Option<u32> {
        let record = self.srq(number);
        // Pairs with the release in `Handle::new`, so a matching number means that `xrcd` and `pd`
        // are set.
        let known = record.number.load(Acquire) == number && number != 0;
        (known && record.xrcd.load(Relaxed) == xrcd).then(|| record.pd.load(Relaxed))
    }
}

/// The owner's reference to a shared queue.
pub struct Handle {
    pub queue: Arc<SharedQueue>,
    adapter: Arc<Adapter>,
}

impl Handle {
    pub fn new(adapter: &Arc<Adapter>, spec: &SrqSpec) -> Result<Self, Errno> {
        let attr = ibv_srq_attr { max_sge: spec.attr.max_sge.max(1), srq_limit: 0, ..spec.attr };
        if !(1..=MAX_QP_WR).contains(&attr.max_wr) || attr.max_sge > MAX_SGE {
            return Err(Errno::EINVAL);
        }
        let pd = adapter.pd_number(&spec.pd)?;
        let xrc = spec.xrc.as_ref();
        let xrcd = xrc.map(|(xrcd, _)| adapter.own::<XrcDomain>(xrcd.clone())).transpose()?;
        let cq = xrc.map(|(_, cq)| adapter.own::<CompletionQueue>(cq.clone())).transpose()?;
        if let Some(cq) = &cq {
            cq.serve(ALL_CLASSES);
        }
        let receives = Lock::default();
        let events = spec.events.clone();
        let make = |number| Arc::new(SharedQueue { receives, number, pd, cq, attr, events });
        let queue = adapter.srqs.write().insert(make)?.1.clone();
        if let Some(xrcd) = xrcd {
            let record = adapter.node.srq(queue.number);
            record.xrcd.store(xrcd.domain.tag(), Relaxed);
            record.pd.store(pd, Relaxed);
            record.number.store(queue.number, Release);
        }
        Ok(Self { queue, adapter: adapter.clone() })
    }
}

owned!(Handle, adapter);

impl Srq for Handle {
    fn number(&self) -> u32 {
        self.queue.number
    }

    fn query(&self) -> Result<ibv_srq_attr, Errno> {
        Ok(ibv_srq_attr { srq_limit: self.queue.receives.lock().limit, ..self.queue.attr })
    }

    fn set_limit(&self, limit: u32) -> Result<(), Errno> {
        if limit > self.queue.attr.max_wr {
            return Err(Errno::EINVAL);
        }
        self.queue.receives.lock().set_limit(limit);
        Ok(())
    }

    fn post_recv(&self, batch: &Batch) -> Result<(), Refused> {
        let mut receives = self.queue.receives.lock();
        let count = batch.len().min((self.queue.attr.max_wr - receives.count) as usize);
        receives.queue.backlog.extend(batch, count);
        receives.count += count as u32;
        accepted(count, batch)
    }

    fn share_receives(&self, ring: SharedRing) -> Result<(), Errno> {
        let mut receives = self.queue.receives.lock();
        receives.queue.share(ring);
        let limit = receives.limit;
        receives.set_limit(limit);
        Ok(())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let SharedQueue { number, cq, .. } = &*self.queue;
        if let Some(cq) = cq {
            self.adapter.node.srq(*number).number.store(0, Relaxed);
            // Pairs with the fence in `Claim::take`: a peer either sees the SRQ gone, or its claim
            // is seen and waited for.
            fence(SeqCst);
            self.adapter.wait_out_copies();
            cq.purge(|entry| entry.srq == *number);
        }
        // Responders may still hold references to the SRQ. Those must not keep the guest's ring
        // alive.
        *self.queue.receives.lock() = Receives::default();
        self.adapter.srqs.write().remove(*number);
    }
}
