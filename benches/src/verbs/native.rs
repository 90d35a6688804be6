//! The software adapter, called directly: no ring, no worker and no VM.

use std::fs::File;
use std::slice;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{
    ibv_gid_entry, ibv_port_attr, ibv_qp_attr, ibv_qp_cap, ibv_sge, ibv_wc, qp_type,
};
use verbring_host::hca::{Batch, Cq, CqSpec, Extent, Hca, Mr, Pd, Qp, QpSpec};
use verbring_soft_hca::SoftHca;
use vm_memory::{FileOffset, MmapRegion};

use super::{ACCESS, Region, Sends, Verbs};
use crate::cores::Spinner;

pub struct Native {
    pd: Arc<dyn Pd>,
    hca: Arc<SoftHca>,
    batch: Batch,
    spinner: Spinner,
}

pub struct QueuePair {
    qp: Arc<dyn Qp>,
    sends: Rules,
    receives: Rules,
}

impl Native {
    pub fn open() -> Result<Self> {
        let hca = Arc::new(SoftHca::new().context("cannot start the software adapter")?);
        Ok(Self::with(hca.alloc_pd()?, hca))
    }

    fn with(pd: Arc<dyn Pd>, hca: Arc<SoftHca>) -> Self {
        Self { pd, hca, batch: Batch::default(), spinner: Spinner::default() }
    }
}

impl Clone for Native {
    fn clone(&self) -> Self {
        Self::with(self.pd.clone(), self.hca.clone())
    }
}

impl Verbs for Native {
    type Memory = (Box<dyn Mr>, Extent);
    type Cq = Arc<dyn Cq>;
    type Qp = QueuePair;
    type Completion = Completion;

    fn query_port(&self, port: u8) -> Result<ibv_port_attr, Errno> {
        self.hca.query_port(port)
    }

    fn query_gid(&self, port: u8, index: u32) -> Result<ibv_gid_entry, Errno> {
        self.hca.query_gid_entry(port, index)
    }

    fn register(&self, len: usize) -> Result<(Self::Memory, Region)> {
        // A guest's RAM is a memfd too, so both get pages of the same size.
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(memfd_create("verbring-bench", flags)?);
        file.set_len(len as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK)?;
        let mapping = Arc::new(MmapRegion::from_file(FileOffset::new(file, 0), len)?);
        let extent = Extent::new(mapping, 0, len).expect("the mapping has this length");
        let address = extent.as_ptr() as u64;
        let mr = self.hca.reg_mr(&self.pd, address, slice::from_ref(&extent), ACCESS)?;
        let region = Region { address, lkey: mr.lkey(), rkey: mr.rkey() };
        Ok(((mr, extent), region))
    }

    fn create_cq(&self, entries: u32) -> Result<Self::Cq> {
        Ok(self.hca.create_cq(&CqSpec::new(entries))?)
    }

    fn create_qp(&self, cq: &Self::Cq, cap: ibv_qp_cap) -> Result<(QueuePair, u32)> {
        let spec = QpSpec::new(self.pd.clone(), cq.clone(), cq.clone(), qp_type::RC, cap);
        let qp = self.hca.create_qp(&spec)?;
        let sends = Rules::for_sends(qp_type::RC, &cap);
        let number = qp.number();
        Ok((QueuePair { qp, sends, receives: Rules::for_receives(cap.max_recv_sge) }, number))
    }

    fn modify_qp(&self, qp: &mut QueuePair, attr: &ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        qp.qp.modify(attr, mask)
    }

    #[inline(always)]
    fn post_send(&mut self, qp: &mut QueuePair, sends: &Sends) -> Result<(), Errno> {
        self.batch.clear();
        for (wr, sge) in &sends.0 {
            self.batch.push_plain(qp.sends.plain_head(wr).ok_or(Errno::EINVAL)?, *sge);
        }
        qp.qp.post_send(&self.batch).map_err(|refused| refused.errno)
    }

    #[inline(always)]
    fn post_recv(&mut self, qp: &mut QueuePair, wr_id: u64, sge: ibv_sge) -> Result<(), Errno> {
        self.batch.clear();
        self.batch.push_plain(qp.receives.receive_head(wr_id, &[sge])?, sge);
        qp.qp.post_recv(&self.batch).map_err(|refused| refused.errno)
    }

    #[inline(always)]
    fn poll(&mut self, cq: &mut Self::Cq, out: &mut [Completion]) -> Result<usize, Errno> {
        let mut count = cq.poll(out)?;
        if count == 0 && self.hca.progress(&mut || ()) {
            count = cq.poll(out)?;
        }
        self.spinner.note(count > 0);
        Ok(count)
    }

    #[inline(always)]
    fn wc(completion: &Completion) -> &ibv_wc {
        &completion.wc
    }
}
