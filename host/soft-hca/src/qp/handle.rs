//! Creating and destroying queue pairs, and the verbs that the device calls on them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use parking_lot::Mutex;
use verbring_abi::Errno;
use verbring_abi::entry::{MAX_INLINE, MAX_SGE};
use verbring_abi::inbox::Service;
use verbring_abi::verbs::{
    ibv_gid, ibv_qp_attr, ibv_qp_cap, qp_attr_mask, qp_create_flags, qp_state, qp_type,
};
use verbring_host::hca::{Batch, Flow, FlowRule, Qp, QpSpec, Refused, Rss, SharedRing};

use super::QueuePair;
use crate::adapter::Adapter;
use crate::attributes::MAX_QP_WR;
use crate::ethernet::InstalledRule;
use crate::ethernet::rss::Hash;
use crate::ethernet::rules::{Receiver, Rule};
use crate::groups::Group;
use crate::wq::Table;
use crate::xrcd::XrcDomain;
use crate::{Lock, srq};

/// The depth granted to a send queue that asks for `depth`. Hardware rounds depths up, and programs
/// that miscount their sends depend on the spare WQEs: Open MPI has had 21 sends outstanding after
/// asking for 17, and 281 after asking for 257.
fn with_slack(depth: u32) -> u32 {
    if depth == 0 { 0 } else { (depth + depth / 4 + 8).next_power_of_two().min(MAX_QP_WR) }
}

/// The owning reference to a queue pair. Dropping it destroys the queue pair, even if peers or
/// timers still hold references to the `QueuePair`.
pub struct Handle {
    pub qp: Arc<QueuePair>,
    xrcd: Option<Arc<XrcDomain>>,
    /// Where its flow rules steer frames, if it is a raw-packet queue pair.
    receiver: Option<Arc<Receiver>>,
    /// For a raw-packet queue pair, the flow rule of each multicast group that it has joined, by
    /// GID and LID.
    group_rules: Mutex<HashMap<([u8; 16], u16), InstalledRule>>,
}

/// The transport service of the queue pair that `spec` describes, or `None` if the port does not
/// support that type with those flags.
fn service_for(adapter: &Adapter, spec: &QpSpec) -> Option<Service> {
    if spec.kind == qp_type::RAW_PACKET {
        let has_known_flags = spec.create_flags & !qp_create_flags::CVLAN_STRIPPING == 0;
        return (adapter.port.is_ethernet && has_known_flags).then_some(Service::Datagram);
    }
    Service::of_type(spec.kind).filter(|_| spec.create_flags == 0 && spec.rss.is_none())
}

fn scaled_receiver(adapter: &Adapter, rss: &Rss) -> Result<Receiver, Errno> {
    let hash = Hash::new(rss.function, &rss.key, rss.fields)?;
    Ok(Receiver::Scaled(hash, adapter.own::<Table>(rss.table.clone())?.queues.clone()))
}

impl Handle {
    pub fn new(adapter: &Arc<Adapter>, spec: &QpSpec) -> Result<Arc<Self>, Errno> {
        let mut cap = spec.cap;
        if cap.max_send_wr.max(cap.max_recv_wr) > MAX_QP_WR
            || cap.max_send_sge.max(cap.max_recv_sge) > MAX_SGE
            || cap.max_inline_data > MAX_INLINE
        {
            return Err(Errno::EINVAL);
        }
        let service = service_for(adapter, spec).ok_or(Errno::EOPNOTSUPP)?;
        let scaled = spec.rss.as_ref().map(|rss| scaled_receiver(adapter, rss)).transpose()?;
        // The only flag is VLAN stripping, which with RSS is set on each work queue instead.
        if scaled.is_some() && spec.create_flags != 0 {
            return Err(Errno::EINVAL);
        }
        let is_raw = spec.kind == qp_type::RAW_PACKET;
        if is_raw {
            adapter.ethernet.switch.lock().plug_in(adapter)?;
        }
        cap.max_send_wr = with_slack(cap.max_send_wr);
        // 32 bytes of inline data fit in a WQE's first slot, so they are always granted.
        cap.max_inline_data = cap.max_inline_data.max(if spec.send_cq.is_some() { 32 } else { 0 });
        let send_cq = spec.send_cq.clone().map(|cq| adapter.own(cq)).transpose()?;
        let recv_cq = spec.recv_cq.clone().map(|cq| adapter.own(cq)).transpose()?;
        let srq = spec.srq.clone().map(|srq| adapter.own::<srq::Handle>(srq)).transpose()?;
        let xrcd = spec.xrcd.clone().map(|xrcd| adapter.own::<XrcDomain>(xrcd)).transpose()?;
        let pd = match &xrcd {
            Some(xrcd) => xrcd.domain.tag(),
            None => adapter.pd_number(spec.pd.as_ref().ok_or(Errno::EINVAL)?)?,
        };

        let make = |number| {
            Arc::new(QueuePair {
                requester: Lock::default(),
                responder: Lock::default(),
                number,
                state: AtomicU32::new(qp_state::RESET),
                copies: AtomicBool::new(false),
                deferred: AtomicBool::new(false),
                send_ring: Mutex::default(),
                kind: spec.kind,
                service,
                pd,
                cap,
                signal_all: spec.signal_all,
                strips_vlan: AtomicBool::new(spec.create_flags != 0),
                took_last_frame: AtomicBool::new(false),
                send_cq,
                recv_cq,
                srq: srq.map(|handle| handle.queue.clone()),
                events: spec.events.clone(),
                adapter: adapter.clone(),
                attributes: Mutex::default(),
            })
        };
        let qp = adapter.qps.write().insert(make)?.1.clone();
        qp.record().pd.store(pd, Relaxed);
        for cq in qp.send_cq.iter().chain(&qp.recv_cq) {
            cq.serve(qp.class());
        }
        let receiver = is_raw.then(|| Arc::new(scaled.unwrap_or(Receiver::Own(qp.clone()))));
        let handle = Arc::new(Self { qp, xrcd, receiver, group_rules: Mutex::default() });
        if let Some(xrcd) = &handle.xrcd {
            xrcd.add_target(&handle);
        }
        Ok(handle)
    }

    fn group(&self, gid: ibv_gid, lid: u16) -> Result<Group, Errno> {
        Group::new(gid, self.qp.adapter.port.group_lid(lid)).ok_or(Errno::EINVAL)
    }
}

/// The result of a post that accepted the first `count` work requests of `batch`. If any are left,
/// the queue was full.
#[inline(always)]
pub fn accepted(count: usize, batch: &Batch) -> Result<(), Refused> {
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
        // Read the state under the lock, so that both come from the same modify_qp.
        let attributes = self.qp.attributes.lock();
        let attr = *attributes;
        let state = self.qp.state();
        drop(attributes);
        let draining = state == qp_state::SQD && self.qp.requester.lock().has_sends_in_flight();
        let cap = self.qp.cap;
        let sq_draining = draining.into();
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

    fn permit(&self) -> Option<u64> {
        self.qp.permit()
    }

    fn share_receives(&self, ring: SharedRing) -> Result<(), Errno> {
        self.qp.share_receives(ring);
        Ok(())
    }

    fn share_sends(&self, ring: SharedRing) -> Result<(), Errno> {
        self.qp.share_sends(ring)
    }

    fn take_requests(&self) {
        self.qp.take_requests();
    }

    fn send_room(&self) -> Result<u32, Errno> {
        Ok(self.qp.requester.lock().room(&self.qp))
    }

    fn join(&self, gid: ibv_gid, lid: u16) -> Result<(), Errno> {
        if let Some(receiver) = &self.receiver {
            let rule = Rule::for_group(gid, receiver.clone(), self.qp.pd)?;
            let rule = InstalledRule::new(&self.qp.adapter, rule);
            self.group_rules.lock().insert((gid.raw, lid), rule);
            return Ok(());
        }
        let group = self.group(gid, lid)?;
        let own = self.qp.end();
        self.qp.adapter.groups.lock().join(group, own.lid, own.qp)
    }

    fn leave(&self, gid: ibv_gid, lid: u16) -> Result<(), Errno> {
        if self.group_rules.lock().remove(&(gid.raw, lid)).is_some() {
            return Ok(());
        }
        let group = self.group(gid, lid)?;
        self.qp.adapter.groups.lock().leave(Some(group), self.qp.number);
        Ok(())
    }

    fn create_flow(&self, rule: &FlowRule) -> Result<Box<dyn Flow>, Errno> {
        let receiver = self.receiver.clone().ok_or(Errno::EOPNOTSUPP)?;
        let rule = Rule::new(rule, receiver, self.qp.pd)?;
        Ok(Box::new(InstalledRule::new(&self.qp.adapter, rule)))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let reset = ibv_qp_attr { qp_state: qp_state::RESET, ..ibv_qp_attr::default() };
        self.qp.modify(&reset, qp_attr_mask::STATE).expect("every state may be reset");
        self.qp.unshare();
        let QueuePair { adapter, number, .. } = &*self.qp;
        if let Some(xrcd) = &self.xrcd {
            xrcd.remove_target(*number);
        }
        adapter.groups.lock().leave(None, *number);
        adapter.qps.write().remove(*number);
        adapter.copiers.lock().remove(number);
    }
}

#[test]
fn deregistration_does_not_visit_idle_queue_pairs() {
    use verbring_host::hca::{CqSpec, Hca};
    verbring_testing::with_time_limit(|| {
        let hca = crate::SoftHca::new().unwrap();
        let pd = hca.alloc_pd().unwrap();
        let cq = hca.create_cq(&CqSpec::new(1)).unwrap();
        let spec = QpSpec::new(pd.clone(), cq.clone(), cq, qp_type::RC, ibv_qp_cap::default());
        let idle = Handle::new(&hca.0, &spec).unwrap();
        // A visit would wait for this lock for ever.
        let _held = idle.qp.requester.lock();
        drop(hca.reg_mr(&pd, 0, &[], 0).unwrap());
        assert!(hca.0.copiers.lock().is_empty());
    });
}
