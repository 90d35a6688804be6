//! Real InfiniBand and RoCE adapters, through libibverbs. `docs/adapters.md` describes them.
//!
//! The library is loaded when it is first needed, or linked with the feature `rdma-sys`.
//!
//! Locks are taken in this order: the listener's schedule, a queue's `wr_id` table, a CQ,
//! the listener's subjects, and last a queue pair's state.

mod addresses;
mod cm;
mod context;
mod cq;
mod discovery;
mod ethernet;
mod events;
mod library;
mod memory;
mod operations;
mod posting;
mod providers;
mod qp;
mod srq;
mod wr_ids;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_ah_attr, ibv_device_attr, ibv_device_attr_ex, ibv_gid, ibv_gid_entry, ibv_grh,
    ibv_port_attr, ibv_values_ex, ibv_wc,
};
use verbring_host::hca::{
    Ah, ConnectionManager, Cq, CqSpec, DeviceEvents, Extent, Hca, IndirectionTable, Mr, Mw, Pd, Qp,
    QpSpec, Srq, SrqSpec, Wq, WqSpec, Xrcd,
};

use context::{Context, own, provided};
use discovery::List;
pub use discovery::{ENVIRONMENT, Error};
use library::{done, filled};

/// One adapter, with all its ports. Set [`ENVIRONMENT`] before opening one.
pub struct RealHca {
    name: String,
    context: Arc<Context>,
}

impl RealHca {
    /// The names of the machine's adapters, in order.
    pub fn names() -> Result<Vec<String>, Error> {
        List::get().map(|list| list.names())
    }

    /// Opens the adapter of this name, whatever the state of its ports.
    pub fn open(name: &str) -> Result<Self, Error> {
        Self::open_in(&List::get()?, name)
    }

    /// Opens the first adapter, in order of name, that can serve a guest and has an active port. If
    /// there are adapters but none qualifies, it logs a warning for each. If the kernel shows no
    /// adapter, it does not load libibverbs.
    pub fn first_active() -> Option<Self> {
        if !discovery::kernel_has_devices() {
            return None;
        }
        let warn = |error: &Error| tracing::warn!("no real adapter is used: {error}");
        let list = List::get().inspect_err(warn).ok()?;
        let mut reasons = Vec::new();
        for name in list.names() {
            match Self::open_in(&list, &name) {
                Ok(hca) if discovery::has_active_port(&hca.context.device) => return Some(hca),
                Ok(_) => reasons.push(format!("{name}: it has no active port")),
                Err(error) => reasons.push(format!("{name}: {error}")),
            }
        }
        if !reasons.is_empty() {
            let reasons = reasons.join("; ");
            tracing::warn!(
                "no real adapter can be used, so no other machine is in reach ({reasons})"
            );
        }
        None
    }

    fn open_in(list: &List, name: &str) -> Result<Self, Error> {
        Ok(Self { name: name.into(), context: Arc::new(list.open(name)?) })
    }
}

impl Hca for RealHca {
    fn name(&self) -> &str {
        &self.name
    }

    fn host_paths(&self) -> Vec<(PathBuf, bool)> {
        // libibverbs looks GIDs up in sysfs.
        let readable =
            ["/sys/class", "/sys/devices", "/proc/self/status"].map(|path| (path.into(), false));
        readable.into_iter().chain([("/dev/infiniband".into(), true)]).collect()
    }

    fn missing_opcodes(&self) -> u32 {
        self.context.missing_opcodes
    }

    fn query_device(&self) -> Result<ibv_device_attr, Errno> {
        self.context.device.query()
    }

    fn query_device_ex(&self) -> Result<ibv_device_attr_ex, Errno> {
        let raw = self.context.device.raw;
        let size = size_of::<ibv_device_attr_ex>();
        let query = provided(self.context.extended.query_device_ex);
        // SAFETY: the context is open, and the call is told the structure's size.
        match query.and_then(|query| filled(|attr| unsafe { query(raw, 0, attr, size) })) {
            Ok(mut attr) => {
                // Hide the capability flags for flush and atomic write, since those operations are
                // not passed on.
                attr.device_cap_flags_ex &= !(0b111 << 38);
                Ok(attr)
            }
            Err(Errno::EOPNOTSUPP | Errno::ENOSYS) => {
                Ok(ibv_device_attr_ex { orig_attr: self.query_device()?, ..Default::default() })
            }
            Err(errno) => Err(errno),
        }
    }

    fn query_port(&self, port: u8) -> Result<ibv_port_attr, Errno> {
        self.context.device.query_port(port)
    }

    fn query_gid(&self, port: u8, index: u32) -> Result<ibv_gid, Errno> {
        self.context.device.query_gid(port, index)
    }

    fn query_gid_entry(&self, port: u8, index: u32) -> Result<ibv_gid_entry, Errno> {
        let query = self.context.verbs._ibv_query_gid_ex;
        let size = size_of::<ibv_gid_entry>();
        // SAFETY: the context is open, and the call is told the structure's size.
        filled(|entry| unsafe {
            query(self.context.device.raw, port.into(), index, entry, 0, size)
        })
    }

    fn query_pkey(&self, port: u8, index: u32) -> Result<u16, Errno> {
        // Check the index here, because libibverbs would fail with the error for a missing sysfs
        // file.
        if index >= self.query_port(port)?.pkey_tbl_len.into() {
            return Err(Errno::EINVAL);
        }
        let query = self.context.verbs.ibv_query_pkey;
        // SAFETY: the context is open.
        filled(|pkey| unsafe { query(self.context.device.raw, port, index, pkey) })
            .map(u16::from_be)
    }

    fn connection_manager(&self) -> Result<Box<dyn ConnectionManager>, Errno> {
        Ok(Box::new(cm::Manager::open(self.query_device()?.node_guid)?))
    }

    fn read_clock(&self) -> Result<u64, Errno> {
        use verbring_abi::verbs::values_mask::RAW_CLOCK;
        let query = provided(self.context.extended.query_rt_values)?;
        let mut values = ibv_values_ex { comp_mask: RAW_CLOCK, ..Default::default() };
        // SAFETY: the context is open.
        done(|| unsafe { query(self.context.device.raw, &mut values) })?;
        let [seconds, ticks] = values.raw_clock;
        let clock = seconds.wrapping_mul(1_000_000_000).wrapping_add(ticks);
        if values.comp_mask & RAW_CLOCK != 0 { Ok(clock) } else { Err(Errno::EOPNOTSUPP) }
    }

    fn return_address(
        &self,
        port: u8,
        wc: &ibv_wc,
        header: &ibv_grh,
    ) -> Result<ibv_ah_attr, Errno> {
        let init = self.context.verbs.ibv_init_ah_from_wc;
        // SAFETY: the context is open.
        filled(|attr| unsafe { init(self.context.device.raw, port, wc, header, attr) })
    }

    fn resolve_ethernet(&self, address: &ibv_ah_attr) -> Result<([u8; 6], u16), Errno> {
        let resolve = self.context.verbs.ibv_resolve_eth_l2_from_gid;
        let raw = self.context.device.raw;
        // SAFETY: the context is open.
        filled(|(mac, vlan)| unsafe { resolve(raw, &mut { *address }, mac, vlan) })
    }

    fn alloc_pd(&self) -> Result<Arc<dyn Pd>, Errno> {
        Ok(Arc::new(memory::Domain::new(&self.context)?))
    }

    fn reg_mr(
        &self,
        pd: &Arc<dyn Pd>,
        iova: u64,
        extents: &[Extent],
        access: u32,
    ) -> Result<Box<dyn Mr>, Errno> {
        Ok(Box::new(memory::Region::new(own(pd.clone())?, iova, extents, access)?))
    }

    fn alloc_mw(&self, pd: &Arc<dyn Pd>, kind: u32) -> Result<Box<dyn Mw>, Errno> {
        Ok(Box::new(memory::Window::new(own(pd.clone())?, kind)?))
    }

    fn create_ah(&self, pd: &Arc<dyn Pd>, address: &ibv_ah_attr) -> Result<Box<dyn Ah>, Errno> {
        Ok(Box::new(addresses::AddressHandle::new(&own(pd.clone())?, address)?))
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<Arc<dyn Cq>, Errno> {
        Ok(cq::CompletionQueue::new(&self.context, spec)?)
    }

    fn create_qp(&self, spec: &QpSpec) -> Result<Arc<dyn Qp>, Errno> {
        Ok(Arc::new(qp::QueuePair::new(&self.context, spec)?))
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<Arc<dyn Srq>, Errno> {
        Ok(Arc::new(srq::SharedQueue::new(spec)?))
    }

    fn open_xrcd(&self, file: Option<File>, flags: i32) -> Result<Arc<dyn Xrcd>, Errno> {
        Ok(Arc::new(srq::XrcDomain::open(&self.context, file, flags)?))
    }

    fn open_qp(&self, xrcd: &Arc<dyn Xrcd>, number: u32) -> Result<Arc<dyn Qp>, Errno> {
        Ok(Arc::new(qp::QueuePair::open(own(xrcd.clone())?, number)?))
    }

    fn create_wq(&self, spec: &WqSpec) -> Result<Arc<dyn Wq>, Errno> {
        Ok(Arc::new(ethernet::WorkQueue::new(&self.context, spec)?))
    }

    fn create_indirection_table(
        &self,
        queues: &[Arc<dyn Wq>],
    ) -> Result<Arc<dyn IndirectionTable>, Errno> {
        Ok(Arc::new(ethernet::Table::new(&self.context, queues)?))
    }

    fn report_to(&self, events: DeviceEvents) {
        self.context.listener.devices.lock().push(events);
    }

    #[inline]
    fn progress(&self, _: &mut dyn FnMut()) -> bool {
        self.context.listener.attend_if_due()
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        self.context.listener.any.as_fd()
    }

    fn prepare_sleep(&self) -> Option<Duration> {
        // Workers wait edge-triggered, so an event that is left unread here would never wake one.
        Some(if self.context.listener.attend() { Duration::ZERO } else { events::PRESENCE_PERIOD })
    }

    fn end_sleep(&self) {
        self.context.listener.woken.store(true, Relaxed);
    }
}
