//! A software adapter with an InfiniBand or an Ethernet port. It connects the processes of one user
//! on one machine, with no daemon and no thread of its own. `docs/soft-hca.md` describes how.
//!
//! Locks are taken in this order: the progress state, a requester, the flow rules, a responder or
//! an outbox, an SRQ, and last a CQ. No lock is shared between processes. The lock that the host
//! shares with its guest is only ever tried, so a guest cannot block the host.
#![deny(unsafe_code)]

mod adapter;
mod addresses;
mod attributes;
mod backlog;
mod cm;
#[allow(unsafe_code)]
mod copying;
mod cq;
mod ethernet;
mod fabric;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod groups;
mod guest;
mod keys;
#[allow(unsafe_code)]
mod lock;
mod numbers;
mod port;
mod progress;
mod qp;
mod receives;
#[allow(unsafe_code)]
mod spans;
mod srq;
mod windows;
mod wq;
mod xrcd;

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_ah_attr, ibv_device_attr, ibv_device_attr_ex, ibv_gid, ibv_gid_entry, ibv_grh,
    ibv_port_attr, ibv_wc,
};
use verbring_host::hca::{
    Ah, ConnectionManager, Cq, CqSpec, DirectPath, Extent, Hca, IndirectionTable, Mr, Mw, Pd, Qp,
    QpSpec, Srq, SrqSpec, Wq, WqSpec, Xrcd, infiniband_return_address,
};
use verbring_host::stats::Frames;

use adapter::{Adapter, Domain};
use ethernet::roce;
pub use fabric::broker::start_broker;
use lock::{Guard, Lock};

/// One adapter with one port, and a LID that is unique on this machine.
pub struct SoftHca(Arc<Adapter>);

impl SoftHca {
    /// The device name that guests see.
    pub const NAME: &str = "soft0";
    /// The device name that guests see if the adapter has an Ethernet port.
    pub const ETHERNET_NAME: &str = "soft-eth";

    /// Creates an adapter with an InfiniBand port, and joins it to the user's fabric.
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(Adapter::new(false)?)))
    }

    /// Like `SoftHca::new`, but with an Ethernet port, which has RoCE v2 and raw packets.
    pub fn ethernet() -> io::Result<Self> {
        Ok(Self(Arc::new(Adapter::new(true)?)))
    }

    /// Whether a device of this name is a software adapter.
    pub fn is_named(name: &str) -> bool {
        [Self::NAME, Self::ETHERNET_NAME].contains(&name)
    }

    fn require_ethernet(&self) -> Result<(), Errno> {
        if self.0.port.is_ethernet { Ok(()) } else { Err(Errno::EOPNOTSUPP) }
    }
}

impl Hca for SoftHca {
    fn name(&self) -> &str {
        if self.0.port.is_ethernet { Self::ETHERNET_NAME } else { Self::NAME }
    }

    fn host_paths(&self) -> Vec<(PathBuf, bool)> {
        // Needed only to open other adapters' files, and to list the members of a multicast group
        // or the holders of an RDMA-CM port.
        vec![("/proc".into(), true)]
    }

    fn query_device(&self) -> Result<ibv_device_attr, Errno> {
        Ok(attributes::device(self.0.port))
    }

    fn query_port(&self, port: u8) -> Result<ibv_port_attr, Errno> {
        attributes::check_entry(port, 0).map(|()| self.0.port.attributes())
    }

    fn query_gid(&self, port: u8, index: u32) -> Result<ibv_gid, Errno> {
        if index >= self.query_port(port)?.gid_tbl_len as u32 {
            return Err(Errno::EINVAL);
        }
        Ok(self.0.port.gid(index).unwrap_or_default())
    }

    fn query_gid_entry(&self, port: u8, index: u32) -> Result<ibv_gid_entry, Errno> {
        self.query_gid(port, index)?;
        self.0.port.gid_entry(index)
    }

    fn return_address(
        &self,
        port: u8,
        wc: &ibv_wc,
        header: &ibv_grh,
    ) -> Result<ibv_ah_attr, Errno> {
        if !self.0.port.is_ethernet {
            return infiniband_return_address(self, port, wc, header);
        }
        attributes::check_entry(port, 0)?;
        roce::return_address(self.0.port, *header)
    }

    fn resolve_ethernet(&self, address: &ibv_ah_attr) -> Result<([u8; 6], u16), Errno> {
        const NO_VLAN: u16 = 0xffff;
        self.require_ethernet()?;
        Ok((roce::destination_mac(self.0.port, address)?, NO_VLAN))
    }

    fn query_pkey(&self, port: u8, index: u32) -> Result<u16, Errno> {
        attributes::check_entry(port, index).map(|()| attributes::DEFAULT_PKEY)
    }

    fn alloc_pd(&self) -> Result<Arc<dyn Pd>, Errno> {
        Ok(Arc::new(Domain::new(&self.0)?))
    }

    fn reg_mr(
        &self,
        pd: &Arc<dyn Pd>,
        iova: u64,
        extents: &[Extent],
        access: u32,
    ) -> Result<Box<dyn Mr>, Errno> {
        let pd = self.0.pd_number(pd)?;
        let mut region = keys::Region::new(&self.0)?;
        region.register(pd, iova, extents, access)?;
        Ok(Box::new(region))
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<Arc<dyn Cq>, Errno> {
        Ok(Arc::new(cq::CompletionQueue::new(&self.0, spec)?))
    }

    fn create_qp(&self, spec: &QpSpec) -> Result<Arc<dyn Qp>, Errno> {
        Ok(qp::Handle::new(&self.0, spec)?)
    }

    fn query_device_ex(&self) -> Result<ibv_device_attr_ex, Errno> {
        Ok(attributes::extended_device(self.0.port))
    }

    fn connection_manager(&self) -> Result<Box<dyn ConnectionManager>, Errno> {
        Ok(Box::new(cm::Manager::new(self)?))
    }

    fn read_clock(&self) -> Result<u64, Errno> {
        Ok(cq::clock())
    }

    fn alloc_mw(&self, pd: &Arc<dyn Pd>, kind: u32) -> Result<Box<dyn Mw>, Errno> {
        Ok(Box::new(windows::Window::new(&self.0, self.0.pd_number(pd)?, kind)?))
    }

    fn create_ah(&self, pd: &Arc<dyn Pd>, address: &ibv_ah_attr) -> Result<Box<dyn Ah>, Errno> {
        Ok(Box::new(addresses::Handle::new(&self.0, self.0.pd_number(pd)?, address)?))
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<Arc<dyn Srq>, Errno> {
        Ok(Arc::new(srq::Handle::new(&self.0, spec)?))
    }

    fn open_xrcd(&self, file: Option<File>, flags: i32) -> Result<Arc<dyn Xrcd>, Errno> {
        Ok(xrcd::XrcDomain::open(&self.0, file, flags)?)
    }

    fn open_qp(&self, xrcd: &Arc<dyn Xrcd>, number: u32) -> Result<Arc<dyn Qp>, Errno> {
        Ok(self.0.own::<xrcd::XrcDomain>(xrcd.clone())?.target(number).ok_or(Errno::EINVAL)?)
    }

    fn create_wq(&self, spec: &WqSpec) -> Result<Arc<dyn Wq>, Errno> {
        Ok(Arc::new(wq::WorkQueue::new(&self.0, spec)?))
    }

    fn create_indirection_table(
        &self,
        queues: &[Arc<dyn Wq>],
    ) -> Result<Arc<dyn IndirectionTable>, Errno> {
        self.require_ethernet()?;
        Ok(Arc::new(wq::Table::new(&self.0, queues)?))
    }

    fn frame_counts(&self) -> Option<Frames> {
        self.0.port.is_ethernet.then(|| self.0.ethernet.steering.lock().counts)
    }

    #[inline]
    fn progress(&self, submit_receives: &mut dyn FnMut()) -> bool {
        self.0.progress(submit_receives)
    }

    fn asks_for_receives(&self) -> bool {
        true
    }

    fn direct_path(&self) -> Option<Arc<dyn DirectPath>> {
        Some(self.0.clone())
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        self.0.fabric.wake_fd()
    }

    fn prepare_sleep(&self) -> Option<Duration> {
        self.0.prepare_sleep()
    }

    fn end_sleep(&self) {
        self.0.node.announce_waking();
    }
}
