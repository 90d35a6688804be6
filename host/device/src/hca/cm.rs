//! What the device needs from an adapter's connection manager (RDMA-CM).

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;

use verbring_abi::Errno;
use verbring_abi::verbs::cm::{ib_uverbs_qp_attr, rdma_ucm_conn_param, rdma_ucm_query_route_resp};
use zerocopy::{Immutable, IntoBytes};

/// One guest's identifiers, each of which behaves as an `rdma_cm_id` does. It owns no thread, and
/// no method waits for a peer. Dropping it destroys every identifier.
///
/// The device passes only identifiers and groups that the manager has given it and that still
/// exist, and only the numbers of the guest's own queue pairs. Every other value comes from the
/// guest, and must not be trusted.
pub trait ConnectionManager: Send {
    /// `rdma_create_id`, for an `RDMA_PS_*` port space and an `IBV_QPT_*` type.
    fn create(&mut self, space: u16, qp_type: u32) -> Result<u32, Errno>;
    /// `rdma_destroy_id`. It rejects or disconnects the peer, if there is one.
    fn destroy(&mut self, id: u32);
    /// `rdma_set_option`.
    fn set_option(&mut self, id: u32, option: CmOption) -> Result<(), Errno>;
    /// `rdma_bind_addr`.
    fn bind(&mut self, id: u32, address: SocketAddr) -> Result<(), Errno>;
    /// `rdma_resolve_addr`.
    fn resolve_address(
        &mut self,
        id: u32,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout_ms: u32,
    ) -> Result<(), Errno>;
    /// `rdma_resolve_route`.
    fn resolve_route(&mut self, id: u32, timeout_ms: u32) -> Result<(), Errno>;
    /// The identifier's addresses, and as much of its route as is known.
    fn route(&mut self, id: u32) -> Result<rdma_ucm_query_route_resp, Errno>;
    /// `rdma_init_qp_attr`, for an `IBV_QPS_*` state.
    fn qp_attr(&mut self, id: u32, state: u32) -> Result<ib_uverbs_qp_attr, Errno>;
    /// `rdma_listen`. The device limits the requests that wait.
    fn listen(&mut self, id: u32) -> Result<(), Errno>;
    /// `rdma_connect`.
    fn connect(&mut self, id: u32, param: &rdma_ucm_conn_param) -> Result<(), Errno>;
    /// `rdma_accept`, or without parameters `rdma_establish`.
    fn accept(&mut self, id: u32, param: Option<&rdma_ucm_conn_param>) -> Result<(), Errno>;
    /// `rdma_reject`, with at most 255 bytes.
    fn reject(&mut self, id: u32, reason: u8, private_data: &[u8]) -> Result<(), Errno>;
    /// `rdma_disconnect`.
    fn disconnect(&mut self, id: u32) -> Result<(), Errno>;
    /// `rdma_notify`, with an `IBV_EVENT_*` type.
    fn notify(&mut self, id: u32, event_type: u32) -> Result<(), Errno>;
    /// `rdma_join_multicast`. Returns a number for the membership.
    fn join(&mut self, id: u32, address: SocketAddr) -> Result<u32, Errno>;
    /// `rdma_leave_multicast`. The device leaves an identifier's groups before it destroys that.
    fn leave(&mut self, group: u32);

    /// Does a bounded amount of work, and adds every event so far to `events`. The device calls it
    /// after each of the above, and whenever the wake descriptor is readable.
    fn progress(&mut self, events: &mut Vec<CmEvent>);
    /// Readable for as long as [`ConnectionManager::progress`] has work from outside.
    fn wake_fd(&self) -> BorrowedFd<'_>;
}

/// A setting of an identifier.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CmOption {
    /// `RDMA_OPTION_ID_TOS`.
    TypeOfService(u8),
    /// `RDMA_OPTION_ID_REUSEADDR`.
    ReuseAddress(bool),
    /// `RDMA_OPTION_ID_AFONLY`.
    OneFamily(bool),
    /// `RDMA_OPTION_ID_ACK_TIMEOUT`.
    AckTimeout(u8),
    /// `RDMA_OPTION_IB_PATH`: a few whole `ib_path_rec_data`.
    Paths(Vec<u8>),
}

/// What an event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CmSubject {
    /// An identifier.
    Id(u32),
    /// A connection request. The device must destroy `id` in the end, like one that it has created.
    Request {
        /// The listening identifier that got the request.
        listener: u32,
        /// The new identifier.
        id: u32,
    },
    /// A membership of a multicast group.
    Group(u32),
}

/// An `rdma_cm_event`.
#[derive(Clone, Debug)]
pub struct CmEvent {
    /// What it is about.
    pub subject: CmSubject,
    /// An `RDMA_CM_EVENT_*` type.
    pub kind: u32,
    /// A negated error number, or the peer's reason.
    pub status: i32,
    /// As in `rdma_ucm_event_resp`.
    pub param: [u8; 304],
}

impl CmEvent {
    /// An event without parameters.
    pub fn new(subject: CmSubject, kind: u32, status: i32) -> Self {
        Self { subject, kind, status, param: [0; _] }
    }

    /// The same event with an `rdma_ucm_conn_param` or an `rdma_ucm_ud_param`.
    pub fn with<T: IntoBytes + Immutable>(mut self, param: &T) -> Self {
        self.param[..size_of::<T>()].copy_from_slice(param.as_bytes());
        self
    }
}

/// A manager's table of identifiers or groups. A number is never zero, and is reused only after the
/// 32-bit counter wraps, so a late event for a removed entry finds nothing.
pub struct Numbered<T> {
    entries: BTreeMap<u32, T>,
    last: u32,
}

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), last: 0 }
    }
}

impl<T> Numbered<T> {
    /// A number that no entry has.
    pub fn new_number(&mut self) -> u32 {
        loop {
            self.last = self.last.wrapping_add(1);
            if self.last != 0 && !self.entries.contains_key(&self.last) {
                return self.last;
            }
        }
    }
}

impl<T> Deref for Numbered<T> {
    type Target = BTreeMap<u32, T>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl<T> DerefMut for Numbered<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.entries
    }
}
