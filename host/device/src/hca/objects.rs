//! The traits for an adapter's objects. When the device passes one back to the adapter, such as a
//! PD for a new queue pair, the adapter downcasts it to its own type.
#![allow(unused_variables, reason = "the names document the optional methods")]

use std::any::Any;
use std::sync::Arc;
use std::task::Waker;

use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::verbs::{ibv_gid, ibv_qp_attr, ibv_qp_cap, ibv_srq_attr, ibv_wq_attr};

use super::{Batch, Events, Extent, FlowRule, SharedRing};

/// A protection domain.
pub trait Pd: Any + Send + Sync {}

/// An XRC domain.
pub trait Xrcd: Any + Send + Sync {}

/// A flow rule.
pub trait Flow: Send + Sync {}

/// A memory region. Once it is dropped the adapter no longer touches its memory.
pub trait Mr: Send + Sync {
    /// The local key.
    fn lkey(&self) -> u32;
    /// The remote key.
    fn rkey(&self) -> u32;

    /// Called just before the region is dropped. It returns `EBUSY`, which prevents the drop, while
    /// a memory window is bound to the region.
    fn release(&mut self) -> Result<(), Errno> {
        Ok(())
    }

    /// `ibv_rereg_mr`, given the whole new description. A failure changes nothing, and a bound
    /// window gives `EBUSY`.
    fn reregister(
        &mut self,
        pd: &Arc<dyn Pd>,
        iova: u64,
        extents: &[Extent],
        access: u32,
    ) -> Result<(), Errno> {
        Err(Errno::EOPNOTSUPP)
    }
}

/// A memory window. Work requests may name it by any R_Key that differs from its initial one only
/// in the low byte.
pub trait Mw: Send + Sync {
    /// Its initial R_Key.
    fn rkey(&self) -> u32;
}

/// An address handle. It may be dropped as soon as its requests are posted.
pub trait Ah: Send + Sync {
    /// The number by which work requests name it. The guest can write any number, so the adapter
    /// must check it, as it does a key.
    fn number(&self) -> u32;
}

/// A completion queue.
pub trait Cq: Any + Send + Sync {
    /// How many completions it holds.
    fn capacity(&self) -> u32;
    /// Moves completions to the start of `out` and counts them. An error is final.
    fn poll(&self, out: &mut [Completion]) -> Result<usize, Errno>;
    /// Wakes `waker` once, when the next completion arrives or sooner. Completions that are already
    /// there may not wake it, so poll afterwards.
    fn arm(&self, waker: &Waker);

    /// Called each time before a guest arms a CQ that has a ring. The device, not the adapter,
    /// raises the events of such a CQ.
    fn expect_events(&self, solicited_only: bool) {}

    /// Whether a receive completion that `poll` returned as not solicited has since turned out to
    /// be solicited. The call clears this.
    fn take_solicited(&self) -> bool {
        false
    }

    /// `ibv_req_notify_cq`, for a guest that polls by exit. The event goes to `channel` as type 0.
    fn notify(&self, solicited_only: bool, channel: &Events) -> Result<(), Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Tells the adapter, for the direct path, whether the CQ's ring is armed, in which case the
    /// guest may be asleep until the next completion.
    fn set_awaited(&self, awaited: bool) {}

    /// `ibv_resize_cq`.
    fn resize(&self, entries: u32) -> Result<(), Errno> {
        Err(Errno::EOPNOTSUPP)
    }
}

/// A queue pair.
///
/// When it is reset or destroyed, its completions may be discarded. But each receive that it took
/// from an SRQ must still produce a completion, at least an [orphan](Completion::is_orphan), so
/// that the guest can free the receive's slot.
pub trait Qp: Send + Sync {
    /// The queue pair number.
    fn number(&self) -> u32;
    /// The capacities granted, which are at least those asked for.
    fn cap(&self) -> ibv_qp_cap;
    /// `ibv_modify_qp`.
    fn modify(&self, attr: &ibv_qp_attr, mask: u32) -> Result<(), Errno>;
    /// `ibv_query_qp`.
    fn query(&self) -> Result<ibv_qp_attr, Errno>;
    /// Posts a batch of sends in one call.
    fn post_send(&self, batch: &Batch) -> Result<(), Refused>;
    /// Posts a batch of receives in one call.
    fn post_recv(&self, batch: &Batch) -> Result<(), Refused>;

    /// How many more sends fit.
    fn send_room(&self) -> Result<u32, Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// The value that identifies its connection on the direct path, if the connection can take that
    /// path.
    fn permit(&self) -> Option<u64> {
        None
    }

    /// Reads its receives from `ring` from now on, in place of [`Qp::post_recv`].
    fn share_receives(&self, ring: SharedRing) -> Result<(), Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Reads its sends from `ring` from now on. Its receive ring must be shared already.
    fn share_sends(&self, ring: SharedRing) -> Result<(), Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Processes the new work requests in its shared rings.
    fn take_requests(&self) {}

    /// `ibv_attach_mcast`, for a group that it is not in.
    fn join(&self, gid: ibv_gid, lid: u16) -> Result<(), Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// `ibv_detach_mcast`, for a group that it is in. Dropping it leaves them all.
    fn leave(&self, gid: ibv_gid, lid: u16) -> Result<(), Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// `ibv_create_flow`.
    fn create_flow(&self, rule: &FlowRule) -> Result<Box<dyn Flow>, Errno> {
        Err(Errno::EOPNOTSUPP)
    }
}

/// A shared receive queue.
pub trait Srq: Any + Send + Sync {
    /// `ibv_get_srq_num`.
    fn number(&self) -> u32;
    /// `ibv_query_srq`.
    fn query(&self) -> Result<ibv_srq_attr, Errno>;
    /// Asks for one event when fewer than `limit` receives are left.
    fn set_limit(&self, limit: u32) -> Result<(), Errno>;
    /// Posts a batch of receives in one call.
    fn post_recv(&self, batch: &Batch) -> Result<(), Refused>;

    /// As [`Qp::share_receives`].
    fn share_receives(&self, ring: SharedRing) -> Result<(), Errno> {
        Err(Errno::EOPNOTSUPP)
    }
}

/// A work queue.
pub trait Wq: Any + Send + Sync {
    /// What its completions have as `qp_num`.
    fn number(&self) -> u32;
    /// The granted `max_wr` and `max_sge`, which are at least those asked for.
    fn cap(&self) -> (u32, u32);
    /// `ibv_modify_wq`.
    fn modify(&self, attr: &ibv_wq_attr) -> Result<(), Errno>;
    /// Posts a batch of receives in one call.
    fn post_recv(&self, batch: &Batch) -> Result<(), Refused>;
}

/// A table of work queues.
pub trait IndirectionTable: Any + Send + Sync {
    /// `ind_tbl_num`.
    fn number(&self) -> u32;
}

/// The first request of a batch that was not accepted. Those before it were.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refused {
    /// Its index in the batch.
    pub index: usize,
    /// The reason.
    pub errno: Errno,
}
