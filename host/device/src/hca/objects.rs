//! An adapter's objects. It downcasts those that come back to it to its own types.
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

    /// Comes right before the drop, and forbids it with `EBUSY` while a window is bound.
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

/// A memory window. Requests name it by any key that differs from its first in the low byte only.
pub trait Mw: Send + Sync {
    /// Its first key.
    fn rkey(&self) -> u32;
}

/// An address handle. It may be dropped as soon as its requests are posted.
pub trait Ah: Send + Sync {
    /// What requests name it by. Like a key, it is for the adapter to check.
    fn number(&self) -> u32;
}

/// A completion queue.
pub trait Cq: Any + Send + Sync {
    /// How many completions it holds.
    fn capacity(&self) -> u32;
    /// Moves completions to the start of `out` and counts them. An error is final.
    fn poll(&self, out: &mut [Completion]) -> Result<usize, Errno>;
    /// Wakes `waker` once, when the next completion arrives or sooner. Poll afterwards for earlier ones.
    fn arm(&self, waker: &Waker);

    /// Comes before each arming by a guest with a ring, whose events the device raises.
    fn expect_events(&self, solicited_only: bool) {}

    /// Whether a receive that was polled without its mark has since turned out to be solicited.
    fn take_solicited(&self) -> bool {
        false
    }

    /// `ibv_req_notify_cq`, for a guest that polls by exit. The event goes to `channel` as type 0.
    fn notify(&self, solicited_only: bool, channel: &Events) -> Result<(), Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// On the direct path: whether a guest with a ring may be asleep until the next completion.
    fn set_awaited(&self, awaited: bool) {}

    /// `ibv_resize_cq`.
    fn resize(&self, entries: u32) -> Result<(), Errno> {
        Err(Errno::EOPNOTSUPP)
    }
}

/// A queue pair.
///
/// When it is reset or destroyed, its completions may vanish. But each receive that it took from a
/// shared queue must still come out, at least as an [orphan](Completion::is_orphan).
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

    /// What names its connection, if that can take the direct path.
    fn permit(&self) -> Option<u64> {
        None
    }

    /// Reads its receives from `ring` from now on, in place of [`Qp::post_recv`].
    fn share_receives(&self, ring: SharedRing) -> Result<(), Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// The same for its sends. Its receive ring must be shared already.
    fn share_sends(&self, ring: SharedRing) -> Result<(), Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    /// Takes up what is new in its shared rings.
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
    /// The depth and the list length granted, which are at least those asked for.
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
    /// Its place in the batch.
    pub index: usize,
    /// The reason.
    pub errno: Errno,
}
