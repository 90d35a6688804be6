//! The software adapter with a profile's rules for creating things.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_ah_attr, ibv_device_attr, ibv_device_attr_ex, ibv_gid, ibv_port_attr, qp_type,
};
use verbring_host::hca::{
    Ah, Cq, CqSpec, Extent, Hca, IndirectionTable, Mr, Mw, Pd, Qp, QpSpec, Srq, SrqSpec, Wq,
    WqSpec, Xrcd,
};
use verbring_soft_hca::SoftHca;

use crate::machine::REGISTERED_AT;
use crate::profile::Profile;
use crate::queues::{CompletionQueue, PacketQueue, QueuePair};
use crate::require;

/// The local keys of the regions whose IOVA is an address that the process can read.
pub type Readable = Arc<Mutex<HashSet<u32>>>;

pub struct Adapter {
    soft: SoftHca,
    profile: Profile,
    readable: Readable,
}

impl Adapter {
    pub fn new(profile: Profile) -> Self {
        let soft = if profile.is_ethernet { SoftHca::ethernet() } else { SoftHca::new() };
        Self { soft: soft.expect("a software adapter"), profile, readable: Arc::default() }
    }
}

macro_rules! from_soft {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $name(&self, $($argument: $type),*) -> $result { self.soft.$name($($argument),*) })*
    };
}

impl Hca for Adapter {
    from_soft! {
        query_device() -> Result<ibv_device_attr, Errno>;
        query_device_ex() -> Result<ibv_device_attr_ex, Errno>;
        query_port(port: u8) -> Result<ibv_port_attr, Errno>;
        query_gid(port: u8, index: u32) -> Result<ibv_gid, Errno>;
        query_pkey(port: u8, index: u32) -> Result<u16, Errno>;
        read_clock() -> Result<u64, Errno>;
        alloc_pd() -> Result<Arc<dyn Pd>, Errno>;
        alloc_mw(pd: &Arc<dyn Pd>, kind: u32) -> Result<Box<dyn Mw>, Errno>;
        create_ah(pd: &Arc<dyn Pd>, address: &ibv_ah_attr) -> Result<Box<dyn Ah>, Errno>;
        open_xrcd(file: Option<File>, flags: i32) -> Result<Arc<dyn Xrcd>, Errno>;
        open_qp(xrcd: &Arc<dyn Xrcd>, number: u32) -> Result<Arc<dyn Qp>, Errno>;
        create_indirection_table(queues: &[Arc<dyn Wq>]) -> Result<Arc<dyn IndirectionTable>, Errno>;
        progress(submit_receives: &mut dyn FnMut()) -> bool;
        wake_fd() -> BorrowedFd<'_>;
        prepare_sleep() -> Option<Duration>;
        end_sleep() -> ();
    }

    fn name(&self) -> &str {
        self.profile.device
    }

    fn reg_mr(
        &self,
        pd: &Arc<dyn Pd>,
        iova: u64,
        extents: &[Extent],
        access: u32,
    ) -> Result<Box<dyn Mr>, Errno> {
        let address = if extents.is_empty() { iova } else { REGISTERED_AT.get() };
        let agreeing = (address ^ iova).trailing_zeros();
        if agreeing < 12 {
            return Err(Errno::EINVAL);
        }
        let rule = format_args!("{address:#x} is registered under {iova:#x}");
        require(agreeing >= self.profile.agreeing_bits, rule);
        let region = self.soft.reg_mr(pd, iova, extents, access)?;
        if address == iova {
            self.readable.lock().unwrap().insert(region.lkey());
        }
        Ok(region)
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<Arc<dyn Cq>, Errno> {
        if !(self.profile.takes_fields)(spec.fields | spec.standard_fields) {
            return Err(Errno::EOPNOTSUPP);
        }
        Ok(Arc::new(CompletionQueue::around(self.soft.create_cq(spec)?)))
    }

    fn create_qp(&self, spec: &QpSpec) -> Result<Arc<dyn Qp>, Errno> {
        if let Some(switch) = self.profile.scatter_switch {
            require(
                std::env::var(switch).is_ok_and(|value| value == "0"),
                format_args!("{switch} is on"),
            );
        }
        let mut plain = spec.clone();
        plain.send_cq = spec.send_cq.as_ref().map(|cq| CompletionQueue::of(cq).soft.clone());
        plain.recv_cq = spec.recv_cq.as_ref().map(|cq| CompletionQueue::of(cq).soft.clone());
        if spec.kind == qp_type::RAW_PACKET && self.profile.is_ethernet {
            return self.soft.create_qp(&plain);
        }
        if let (qp_type::RAW_PACKET, Some(header)) = (spec.kind, self.profile.packet_header) {
            plain.kind = qp_type::RC;
            let (soft, readable) = (self.soft.create_qp(&plain)?, self.readable.clone());
            return Ok(Arc::new(PacketQueue { soft, header, readable }));
        }
        let receives = spec.recv_cq.as_ref().map(CompletionQueue::of);
        Ok(QueuePair::around(self.soft.create_qp(&plain)?, self.profile, receives))
    }

    fn create_wq(&self, spec: &WqSpec) -> Result<Arc<dyn Wq>, Errno> {
        let mut plain = spec.clone();
        plain.cq = CompletionQueue::of(&spec.cq).soft.clone();
        self.soft.create_wq(&plain)
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<Arc<dyn Srq>, Errno> {
        let mut plain = spec.clone();
        if let Some((_, cq)) = &mut plain.xrc {
            *cq = CompletionQueue::of(cq).soft.clone();
        }
        self.soft.create_srq(&plain)
    }
}
