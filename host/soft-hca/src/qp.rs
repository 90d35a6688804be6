//! Queue pairs: creation, state changes and destruction. The traffic is in the submodules.

mod backlog;
mod operations;
mod requester;
mod responder;
mod transitions;
mod verdict;

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use parking_lot::Mutex;
use verbring_abi::Errno;
use verbring_abi::entry::{MAX_INLINE, MAX_SGE};
use verbring_abi::verbs::{ibv_qp_attr, ibv_qp_cap, qp_attr_mask, qp_state, qp_type};
use verbring_host::hca::{Batch, Cq, Qp, QpSpec, Refused};

use crate::Lock;
use crate::adapter::Adapter;
use crate::attributes::{self, MAX_QP, MAX_QP_WR};
use crate::cq::CompletionQueue;
use crate::fabric::Claim;
use crate::fabric::segment::QpRecord;
use crate::numbers::Number;
use crate::spans::Domain;
use requester::Requester;
use responder::Responder;

pub use responder::receive_mail;
pub use verdict::Verdict;

/// One end of a connection.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct End {
    lid: u16,
    qp: u32,
}

/// What queue pair `qp` publishes while it accepts requests from `from`.
#[inline(always)]
fn connection(qp: u32, from: End) -> u64 {
    u64::from(qp) << 40 | u64::from(from.qp) << 16 | u64::from(from.lid)
}

#[repr(align(128))]
pub struct QueuePair {
    requester: Lock<Requester>,
    responder: Lock<Responder>,
    pub number: u32,
    state: AtomicU32,
    pd: u32,
    cap: ibv_qp_cap,
    signal_all: bool,
    send_cq: Arc<CompletionQueue>,
    recv_cq: Arc<CompletionQueue>,
    adapter: Arc<Adapter>,
    /// Held throughout a modification.
    attributes: Mutex<ibv_qp_attr>,
}

impl QueuePair {
    #[inline(always)]
    fn record(&self) -> &QpRecord {
        self.adapter.node.qp(self.number)
    }

    #[inline(always)]
    fn state(&self) -> u32 {
        self.state.load(Relaxed)
    }

    #[inline(always)]
    fn end(&self) -> End {
        End { lid: self.adapter.node.lid, qp: self.number }
    }

    #[inline(always)]
    fn domain(&self) -> Domain<'_> {
        Domain { node: &self.adapter.node, pd: self.pd }
    }

    #[inline(always)]
    fn accepts(&self, from: End) -> bool {
        self.record().connection.load(Acquire) == connection(self.number, from)
    }

    /// How many of a batch fit into a queue of `depth` that has had `posted` requests.
    #[inline(always)]
    fn admit(&self, receive: bool, depth: u32, posted: &mut u32, batch: &Batch) -> usize {
        let polled = self.record().polled[usize::from(receive)].load(Relaxed);
        let count = batch.len().min(depth.saturating_sub(posted.wrapping_sub(polled)) as usize);
        *posted = posted.wrapping_add(count as u32);
        count
    }

    /// Enters `state`, which is the error state or reset, and turns the peer away.
    fn disconnect(&self, state: u32) {
        self.state.store(state, Relaxed);
        self.record().connection.store(0, Relaxed);
        self.record().epoch.fetch_add(1, Relaxed);
        // Pairs with the fence in `Claim::take`: the peer sees the change, or we see its claim.
        fence(SeqCst);
    }

    /// Waits for copies by the peer's process. The caller must hold no claim of its own.
    fn wait_out_peer(&self) {
        let (fabric, node) = (&self.adapter.fabric, &self.adapter.node);
        for word in self.record().claims.iter() {
            Claim::wait_out(word, |lid| fabric.peer(node, lid).is_some());
        }
    }

    /// Returns once every copy on behalf of this queue pair that began before the call has ended.
    pub fn wait_out_copies(&self) {
        drop(self.requester.lock());
        drop(self.responder.lock());
        self.wait_out_peer();
    }

    /// Moves to the error state and flushes, or to reset and forgets.
    fn stop(&self, state: u32, peer: End) {
        let mut requester = self.requester.lock();
        self.disconnect(state);
        if state == qp_state::ERR {
            requester.flush(self);
        } else {
            self.wait_out_peer();
            let mut responder = self.responder.lock();
            (*requester, *responder) = Default::default();
            // Again, since a delivery that was under way may have failed meanwhile.
            self.state.store(state, Relaxed);
            [&self.send_cq, &self.recv_cq].iter().for_each(|cq| cq.purge(self.number));
            self.record().polled.iter().for_each(|count| count.store(0, Relaxed));
        }
        drop(requester);
        // A peer in this process makes no claim; its lock shows when it has let go.
        let local = (peer.lid == self.end().lid).then(|| self.adapter.find_qp(peer.qp)).flatten();
        local.inspect(|peer| drop(peer.requester.lock()));
    }

    fn modify(&self, changes: &ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        let mut attributes = self.attributes.lock();
        let from = self.state();
        let attr = transitions::apply(from, &attributes, changes, mask)?;
        let peer_of = |attr: &ibv_qp_attr| End {
            lid: attributes::destination(&attr.ah_attr),
            qp: attr.dest_qp_num,
        };
        let old_peer = peer_of(&std::mem::replace(&mut attributes, attr));
        if matches!(attr.qp_state, qp_state::RESET | qp_state::ERR) {
            self.stop(attr.qp_state, old_peer);
            return Ok(());
        }

        let (mut requester, mut responder) = (self.requester.lock(), self.responder.lock());
        // With both locks held nothing can fail the queue pair, but it may have failed just now.
        if self.state() != from {
            return Err(Errno::EINVAL);
        }
        requester.configure(self, peer_of(&attr), &attr, mask & qp_attr_mask::SQ_PSN != 0);
        responder.configure(&attr, mask & qp_attr_mask::RQ_PSN != 0);
        self.record().rights.store(attr.qp_access_flags, Relaxed);
        self.state.store(attr.qp_state, Relaxed);
        if attr.qp_state != qp_state::INIT {
            // Pairs with every acquire of the connection: the domain and rights are there.
            self.record().connection.store(connection(self.number, peer_of(&attr)), Release);
        }
        drop(responder);
        requester.pump(self, false);
        Ok(())
    }
}

/// The owner's reference to a queue pair. Peers and timers hold others, which do not keep it going.
pub struct Handle {
    qp: Arc<QueuePair>,
    place: Number,
}

impl Handle {
    pub fn new(adapter: &Arc<Adapter>, pd: u32, spec: &QpSpec) -> Result<Self, Errno> {
        if spec.kind != qp_type::RC {
            return Err(Errno::EOPNOTSUPP);
        }
        let mut cap = spec.cap;
        if cap.max_send_wr.max(cap.max_recv_wr) > MAX_QP_WR
            || cap.max_send_sge.max(cap.max_recv_sge) > MAX_SGE
            || cap.max_inline_data > MAX_INLINE
        {
            return Err(Errno::EINVAL);
        }
        // What fits in the first slot of a request costs nothing.
        cap.max_inline_data = cap.max_inline_data.max(32);
        let own = |cq: &Arc<dyn Cq>| {
            let cq = (cq.clone() as Arc<dyn Any + Send + Sync>).downcast::<CompletionQueue>();
            cq.ok().filter(|cq| cq.belongs_to(adapter)).ok_or(Errno::EINVAL)
        };
        let (send_cq, recv_cq) = (own(&spec.send_cq)?, own(&spec.recv_cq)?);

        let place = adapter.qp_numbers.lock().take()?;
        // 24 bits, and never one of the special numbers 0 and 1.
        let number = (place.generation % ((1 << 24) / MAX_QP - 1) + 1) * MAX_QP + place.index;
        let qp = Arc::new(QueuePair {
            requester: Lock::new(Requester::default()),
            responder: Lock::new(Responder::default()),
            number,
            state: AtomicU32::new(qp_state::RESET),
            pd,
            cap,
            signal_all: spec.signal_all,
            send_cq,
            recv_cq,
            adapter: adapter.clone(),
            attributes: Mutex::default(),
        });
        qp.record().pd.store(pd, Relaxed);
        let (mut qps, index) = (adapter.qps.write(), place.index as usize);
        if qps.len() <= index {
            qps.resize(index + 1, None);
        }
        qps[index] = Some(qp.clone());
        Ok(Self { qp, place })
    }
}

/// The result of posting the first `count` requests of `batch`.
#[inline(always)]
fn accepted(count: usize, batch: &Batch) -> Result<(), Refused> {
    if count == batch.len() { Ok(()) } else { Err(Refused { index: count, errno: Errno::ENOMEM }) }
}

impl Qp for Handle {
    fn number(&self) -> u32 {
        self.qp.number
    }

    fn cap(&self) -> ibv_qp_cap {
        self.qp.cap
    }

    fn modify(&self, attr: &ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        self.qp.modify(attr, mask)
    }

    fn query(&self) -> Result<ibv_qp_attr, Errno> {
        let (attr, state) = (*self.qp.attributes.lock(), self.qp.state());
        let draining = state == qp_state::SQD && self.qp.requester.lock().has_sends_in_flight();
        let (cap, sq_draining) = (self.qp.cap, draining.into());
        Ok(ibv_qp_attr { qp_state: state, cur_qp_state: state, cap, sq_draining, ..attr })
    }

    #[inline]
    fn post_send(&self, batch: &Batch) -> Result<(), Refused> {
        let mut requester = self.qp.requester.lock();
        if self.qp.state() < qp_state::RTS {
            return Err(Refused { index: 0, errno: Errno::EINVAL });
        }
        accepted(requester.post(&self.qp, batch), batch)
    }

    #[inline]
    fn post_recv(&self, batch: &Batch) -> Result<(), Refused> {
        let mut responder = self.qp.responder.lock();
        if self.qp.state() == qp_state::RESET {
            return Err(Refused { index: 0, errno: Errno::EINVAL });
        }
        accepted(responder.post(&self.qp, batch), batch)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let reset = ibv_qp_attr { qp_state: qp_state::RESET, ..ibv_qp_attr::default() };
        self.qp.modify(&reset, qp_attr_mask::STATE).expect("every state may be reset");
        let adapter = &self.qp.adapter;
        adapter.qps.write()[self.place.index as usize] = None;
        adapter.qp_numbers.lock().give_back(self.place);
    }
}
