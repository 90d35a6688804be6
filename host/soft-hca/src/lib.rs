//! A software InfiniBand adapter. It connects the processes of one user on one machine, with no
//! daemon and no thread of its own. `docs/soft-hca.md` describes how.
//!
//! Locks are taken in this order: progress, a requester, then a responder or an outbox, a shared
//! receive queue, and last a completion queue. No lock crosses processes, and the guest's is only tried.
#![deny(unsafe_code)]

mod adapter;
mod addresses;
mod attributes;
mod backlog;
mod cm;
#[allow(unsafe_code)]
mod copying;
mod cq;
mod fabric;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod groups;
mod guest;
mod keys;
#[allow(unsafe_code)]
mod lock;
mod numbers;
mod progress;
mod qp;
mod receives;
#[allow(unsafe_code)]
mod spans;
mod srq;
mod windows;
mod xrcd;

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_ah_attr, ibv_device_attr, ibv_device_attr_ex, ibv_gid, ibv_port_attr,
};
use verbring_host::hca::{
    Ah, ConnectionManager, Cq, CqSpec, DirectPath, Extent, Hca, Mr, Mw, Pd, Qp, QpSpec, Srq,
    SrqSpec, Xrcd,
};

use adapter::{Adapter, Domain};
pub use fabric::broker::start_broker;
use lock::{Guard, Lock};

/// One adapter with one port, and a LID that is unique on this machine.
pub struct SoftHca(Arc<Adapter>);

impl SoftHca {
    /// The device name that guests see.
    pub const NAME: &str = "soft0";

    /// Creates an adapter and joins it to the user's fabric.
    pub fn new() -> io::Result<Self> {
        Adapter::new().map(|adapter| Self(Arc::new(adapter)))
    }
}

impl Hca for SoftHca {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn host_paths(&self) -> Vec<(PathBuf, bool)> {
        // Only to reach other guests, and to list the members of a group or the holders of a port.
        vec![("/proc".into(), true)]
    }

    fn query_device(&self) -> Result<ibv_device_attr, Errno> {
        Ok(attributes::device(self.0.node.lid))
    }

    fn query_port(&self, port: u8) -> Result<ibv_port_attr, Errno> {
        attributes::check_entry(port, 0).map(|()| attributes::port(self.0.node.lid))
    }

    fn query_gid(&self, port: u8, index: u32) -> Result<ibv_gid, Errno> {
        // The table's second entry is empty, as most of a real port's are.
        attributes::check_entry(port, index.saturating_sub(1))?;
        Ok(if index == 0 { attributes::gid(self.0.node.lid) } else { ibv_gid::default() })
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
        Ok(Box::new(keys::Region::new(&self.0, self.0.pd_number(pd)?, iova, extents, access)?))
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<Arc<dyn Cq>, Errno> {
        Ok(Arc::new(cq::CompletionQueue::new(&self.0, spec)?))
    }

    fn create_qp(&self, spec: &QpSpec) -> Result<Arc<dyn Qp>, Errno> {
        Ok(qp::Handle::new(&self.0, spec)?)
    }

    fn query_device_ex(&self) -> Result<ibv_device_attr_ex, Errno> {
        Ok(attributes::extended_device(self.0.node.lid))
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
