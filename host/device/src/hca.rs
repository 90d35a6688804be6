//! The traits that an adapter implements for the device. Dropping an object destroys it.
//!
//! A method with a default is optional. Unless it says otherwise, the default of one that can fail
//! returns `EOPNOTSUPP`.

mod addressing;
mod batch;
mod cm;
mod direct;
mod extent;
mod objects;
mod specs;

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_ah_attr, ibv_device_attr, ibv_device_attr_ex, ibv_gid, ibv_gid_entry, ibv_grh,
    ibv_port_attr, ibv_wc,
};

pub use crate::events::{DeviceEvents, Events};
use crate::stats::Frames;
pub use addressing::infiniband_return_address;
pub use batch::{Batch, Request};
pub use cm::{CmEvent, CmOption, CmSubject, ConnectionManager, Numbered};
pub use direct::{DirectPath, Hooks, PeerOffer, SharedRing};
pub use extent::{Extent, may_shrink};
pub use objects::{Ah, Cq, Flow, IndirectionTable, Mr, Mw, Pd, Qp, Refused, Srq, Wq, Xrcd};
pub use specs::{CqSpec, FlowRule, QpSpec, Rss, SrqSpec, WqSpec};

/// A host channel adapter. It owns no thread: whoever uses it must call [`Hca::progress`].
#[allow(unused_variables, reason = "the names document the optional methods")]
pub trait Hca: Send + Sync {
    /// The name that guests see.
    fn name(&self) -> &str;
    /// `ibv_query_device`.
    fn query_device(&self) -> Result<ibv_device_attr, Errno>;
    /// `ibv_query_port`.
    fn query_port(&self, port: u8) -> Result<ibv_port_attr, Errno>;
    /// `ibv_query_gid`.
    fn query_gid(&self, port: u8, index: u32) -> Result<ibv_gid, Errno>;
    /// `ibv_query_pkey`, in host byte order.
    fn query_pkey(&self, port: u8, index: u32) -> Result<u16, Errno>;
    /// `ibv_alloc_pd`.
    fn alloc_pd(&self) -> Result<Arc<dyn Pd>, Errno>;
    /// Registers the concatenation of `extents` under the address `iova`.
    fn reg_mr(
        &self,
        pd: &Arc<dyn Pd>,
        iova: u64,
        extents: &[Extent],
        access: u32,
    ) -> Result<Box<dyn Mr>, Errno>;
    /// `ibv_create_cq_ex`.
    fn create_cq(&self, spec: &CqSpec) -> Result<Arc<dyn Cq>, Errno>;
    /// `ibv_create_qp_ex`.
    fn create_qp(&self, spec: &QpSpec) -> Result<Arc<dyn Qp>, Errno>;

    /// Handles incoming traffic and due timers, and returns whether there was any. It is cheap when
    /// there is none, and never waits for another caller.
    ///
    /// Receives that the guest has posted may still be in a ring. So before an adapter that [asks
    /// for them](Hca::asks_for_receives) treats a receive queue as empty, it calls
    /// `submit_receives` and checks the queue again. During that call it must hold no lock that
    /// posting takes.
    fn progress(&self, submit_receives: &mut dyn FnMut()) -> bool;
    /// Becomes readable, after [`Hca::prepare_sleep`], when [`Hca::progress`] has work.
    fn wake_fd(&self) -> BorrowedFd<'_>;
    /// Empties and arms the wake descriptor, and returns the longest that the caller may sleep.
    fn prepare_sleep(&self) -> Option<Duration>;
    /// Disarms the wake descriptor, so that nobody pays for waking a caller that is awake.
    fn end_sleep(&self);

    /// Whether the adapter calls the `submit_receives` argument of [`Hca::progress`]. Hardware
    /// cannot, so its guests must sometimes wait until a receive has been posted.
    fn asks_for_receives(&self) -> bool {
        false
    }

    /// The direct path, if guests may exchange messages without their hosts. An adapter that has
    /// one must also [ask for receives](Hca::asks_for_receives).
    fn direct_path(&self) -> Option<Arc<dyn DirectPath>> {
        None
    }

    /// A new connection manager, for programs that connect by IP address.
    fn connection_manager(&self) -> Result<Box<dyn ConnectionManager>, Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// The `IBV_WR_*` opcodes that it refuses, one bit each. Guests refuse them in the call.
    fn missing_opcodes(&self) -> u32 {
        0
    }

    /// The paths that the adapter may still open, each with whether it needs to write. A directory
    /// stands for everything below it.
    fn host_paths(&self) -> Vec<(PathBuf, bool)> {
        Vec::new()
    }

    /// `ibv_query_device_ex`. By default the adapter has no extended capability.
    fn query_device_ex(&self) -> Result<ibv_device_attr_ex, Errno> {
        Ok(ibv_device_attr_ex { orig_attr: self.query_device()?, ..ibv_device_attr_ex::default() })
    }

    /// `ibv_query_gid_ex`. By default every GID is InfiniBand's.
    fn query_gid_entry(&self, port: u8, index: u32) -> Result<ibv_gid_entry, Errno> {
        addressing::gid_entry(self, port, index)
    }

    /// `ibv_init_ah_from_wc`, by default for InfiniBand. `header` is used only if `wc` has
    /// `IBV_WC_GRH`.
    fn return_address(
        &self,
        port: u8,
        wc: &ibv_wc,
        header: &ibv_grh,
    ) -> Result<ibv_ah_attr, Errno> {
        infiniband_return_address(self, port, wc, header)
    }

    /// Adds `events` to the receivers of the adapter's and its ports' asynchronous events.
    fn report_to(&self, events: DeviceEvents) {}

    /// The counters of Ethernet frames, if the adapter keeps them.
    fn frame_counts(&self) -> Option<Frames> {
        None
    }

    /// The clock that stamps completions.
    fn read_clock(&self) -> Result<u64, Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// `ibv_resolve_eth_l2_from_gid`: the MAC address and the VLAN.
    fn resolve_ethernet(&self, address: &ibv_ah_attr) -> Result<([u8; 6], u16), Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// `ibv_alloc_mw`.
    fn alloc_mw(&self, pd: &Arc<dyn Pd>, kind: u32) -> Result<Box<dyn Mw>, Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// `ibv_create_ah`.
    fn create_ah(&self, pd: &Arc<dyn Pd>, address: &ibv_ah_attr) -> Result<Box<dyn Ah>, Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// `ibv_create_srq_ex`.
    fn create_srq(&self, spec: &SrqSpec) -> Result<Arc<dyn Srq>, Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// `ibv_open_xrcd`, with `O_CREAT` and `O_EXCL` in `flags`.
    fn open_xrcd(&self, file: Option<File>, flags: i32) -> Result<Arc<dyn Xrcd>, Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// `ibv_open_qp`: another reference to a receiving XRC queue pair.
    fn open_qp(&self, xrcd: &Arc<dyn Xrcd>, number: u32) -> Result<Arc<dyn Qp>, Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// `ibv_create_wq`.
    fn create_wq(&self, spec: &WqSpec) -> Result<Arc<dyn Wq>, Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// `ibv_create_rwq_ind_table`. The number of queues is a power of two.
    fn create_indirection_table(
        &self,
        queues: &[Arc<dyn Wq>],
    ) -> Result<Arc<dyn IndirectionTable>, Errno> {
        Err(Errno::EOPNOTSUPP)
    }
}
