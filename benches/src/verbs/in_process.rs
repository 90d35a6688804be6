//! The guest library and the device as threads of this process, for machines without KVM.

use std::mem::MaybeUninit;
use std::sync::Arc;

use anyhow::{Context, Result};
use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_gid_entry, ibv_port_attr, ibv_qp_attr, ibv_qp_cap, ibv_sge, ibv_wc, qp_type,
};
use verbring_guest::raw;
use verbring_host::Config;
use verbring_host::hca::Hca;
use verbring_inproc::Machine;

use super::{ACCESS, Region, Sends, Verbs, receive_request};

#[derive(Clone)]
pub struct InProcess(Arc<Open>);

struct Open {
    pd: raw::Pd,
    context: raw::Context,
    machine: Arc<Machine>,
}

impl InProcess {
    /// Starts a worker on each of `worker_cpus`. If that is empty, it starts one unpinned worker.
    pub fn open(hca: Arc<dyn Hca>, worker_cpus: Vec<usize>) -> Result<Self> {
        let mut config = Config::default();
        config.workers = worker_cpus.len().max(1);
        config.worker_cpus = worker_cpus;
        let machine = Machine::new(hca, config).context("cannot start the device")?;
        let context = machine.connect(Default::default())?.open()?;
        Ok(Self(Arc::new(Open { pd: context.alloc_pd()?, context, machine })))
    }
}

impl Verbs for InProcess {
    type Memory = raw::Mr;
    type Cq = raw::Cq;
    type Qp = raw::Qp;
    type Completion = ibv_wc;

    fn query_port(&self, port: u8) -> Result<ibv_port_attr, Errno> {
        self.0.context.query_port(port)
    }

    fn query_gid(&self, port: u8, index: u32) -> Result<ibv_gid_entry, Errno> {
        self.0.context.query_gid_entry(port, index)
    }

    fn register(&self, len: usize) -> Result<(raw::Mr, Region)> {
        let start = self.0.machine.buffer(len).context("guest memory is used up")?.as_ptr();
        let address = start as u64;
        // SAFETY: nothing else uses the new buffer, and it stays allocated as long as the device.
        let mr = unsafe { self.0.pd.reg_mr(start, len, address, ACCESS) }?;
        let region = Region { address, lkey: mr.lkey(), rkey: mr.rkey() };
        Ok((mr, region))
    }

    fn create_cq(&self, entries: u32) -> Result<raw::Cq> {
        Ok(self.0.context.create_cq(entries)?)
    }

    fn create_qp(&self, cq: &raw::Cq, cap: ibv_qp_cap) -> Result<(raw::Qp, u32)> {
        let qp = self.0.pd.create_qp(&raw::QpInit::new(cq, cq, qp_type::RC, cap))?;
        let number = qp.number();
        Ok((qp, number))
    }

    fn modify_qp(&self, qp: &mut raw::Qp, attr: &ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        qp.modify(attr, mask)
    }

    #[inline(always)]
    fn post_send(&mut self, qp: &mut raw::Qp, sends: &Sends) -> Result<(), Errno> {
        // SAFETY: the links and SGE pointers in a `Sends` point into its own allocation. The
        // adapter checks each buffer against its key.
        unsafe { qp.post_send(sends.first()) }.map_err(|refused| refused.errno)
    }

    #[inline(always)]
    fn post_recv(&mut self, qp: &mut raw::Qp, wr_id: u64, sge: ibv_sge) -> Result<(), Errno> {
        // SAFETY: `sge` outlives the call, and the adapter checks its buffer against its key.
        unsafe { qp.post_recv(&receive_request(wr_id, &sge)) }.map_err(|refused| refused.errno)
    }

    #[inline(always)]
    fn poll(&mut self, cq: &mut raw::Cq, out: &mut [ibv_wc]) -> Result<usize, Errno> {
        // SAFETY: `MaybeUninit<ibv_wc>` has the layout of `ibv_wc`. The poll writes only whole
        // completions, so `out` stays initialised.
        let out = unsafe { &mut *(std::ptr::from_mut(out) as *mut [MaybeUninit<ibv_wc>]) };
        cq.poll(out).map(|filled| filled.len())
    }

    #[inline(always)]
    fn wc(completion: &ibv_wc) -> &ibv_wc {
        completion
    }
}
