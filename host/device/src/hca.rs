//! What the device needs from an adapter. Dropping an object destroys it.

mod batch;

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::verbs::{ibv_device_attr, ibv_gid, ibv_port_attr, ibv_qp_attr, ibv_qp_cap};
use vm_memory::{FileOffset, MmapRegion};

pub use batch::{Batch, Request};

/// A host channel adapter. It owns no thread: whoever uses it must call [`Hca::progress`].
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
    /// `ibv_create_cq`.
    fn create_cq(&self, entries: u32) -> Result<Arc<dyn Cq>, Errno>;
    /// `ibv_create_qp`.
    fn create_qp(&self, spec: &QpSpec) -> Result<Arc<dyn Qp>, Errno>;

    /// Handles incoming traffic and due timers, and returns whether there was any. It is cheap
    /// when there is none, and never waits for another caller.
    ///
    /// Receives may be on their way. Before it treats a receive queue as empty, the adapter calls
    /// `submit_receives`, holding no lock that posting takes, and looks again.
    fn progress(&self, submit_receives: &mut dyn FnMut()) -> bool;
    /// Becomes readable, after [`Hca::prepare_sleep`], when [`Hca::progress`] has work.
    fn wake_fd(&self) -> BorrowedFd<'_>;
    /// Empties and arms the wake descriptor, and returns the longest that the caller may sleep.
    fn prepare_sleep(&self) -> Option<Duration>;
    /// Says that the sleep is over, so that nobody need pay for a wake-up.
    fn end_sleep(&self);
}

/// A protection domain. An adapter downcasts it to its own type.
pub trait Pd: Any + Send + Sync {}

/// A memory region. Once it is dropped the adapter no longer touches its memory.
pub trait Mr: Send + Sync {
    /// The local key.
    fn lkey(&self) -> u32;
    /// The remote key.
    fn rkey(&self) -> u32;
}

/// A completion queue.
pub trait Cq: Any + Send + Sync {
    /// How many completions it holds.
    fn capacity(&self) -> u32;
    /// Moves completions to the start of `out` and counts them. An error is final.
    fn poll(&self, out: &mut [Completion]) -> Result<usize, Errno>;
    /// Wakes `waker` once, when the next completion arrives. Poll afterwards for earlier ones.
    fn arm(&self, waker: &Waker);
}

/// A queue pair.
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
}

/// The first request of a batch that was not accepted. Those before it were.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refused {
    /// Its place in the batch.
    pub index: usize,
    /// The reason.
    pub errno: Errno,
}

/// The queue pair to create.
#[non_exhaustive]
pub struct QpSpec {
    /// Its protection domain.
    pub pd: Arc<dyn Pd>,
    /// Where sends complete.
    pub send_cq: Arc<dyn Cq>,
    /// Where receives complete.
    pub recv_cq: Arc<dyn Cq>,
    /// An `IBV_QPT_*` type.
    pub kind: u32,
    /// The least capacities.
    pub cap: ibv_qp_cap,
    /// Whether every send is signalled.
    pub signal_all: bool,
}

impl QpSpec {
    /// A queue pair whose sends are signalled only on request.
    pub fn new(
        pd: Arc<dyn Pd>,
        send_cq: Arc<dyn Cq>,
        recv_cq: Arc<dyn Cq>,
        kind: u32,
        cap: ibv_qp_cap,
    ) -> Self {
        Self { pd, send_cq, recv_cq, kind, cap, signal_all: false }
    }
}

/// A part of a host mapping, which it keeps alive.
#[derive(Clone)]
pub struct Extent {
    mapping: Arc<MmapRegion>,
    offset: usize,
    size: usize,
}

impl Extent {
    /// The `size` bytes at `offset`, if `mapping` has them.
    pub fn new(mapping: Arc<MmapRegion>, offset: usize, size: usize) -> Option<Self> {
        (offset.checked_add(size)? <= mapping.size()).then_some(Self { mapping, offset, size })
    }

    /// The host address of the first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ptr().wrapping_add(self.offset)
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether the mapping allows writing.
    pub fn is_writable(&self) -> bool {
        self.mapping.prot() & libc::PROT_WRITE != 0
    }

    /// The file and offset through which another process can reach the same bytes, if any.
    pub fn shared_file(&self) -> Option<FileOffset> {
        let file = self.mapping.file_offset()?;
        (self.mapping.flags() & libc::MAP_SHARED != 0)
            .then(|| FileOffset::from_arc(file.arc().clone(), file.start() + self.offset as u64))
    }
}
