//! RDMA-CM on a real adapter, through the device file that librdmacm uses.
//!
//! Every command for the kernel is built here from checked values. The guest never sees the
//! kernel's identifiers or the host's pointers. The kernel's connection manager serves all
//! adapters, so anything that belongs to another adapter is hidden from the guest.

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use verbring_abi::Errno;
use verbring_abi::verbs::cm::*;
use verbring_host::hca::{CmEvent, CmOption, CmSubject, ConnectionManager, Numbered};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::library::address_of;

const DEVICE_FILE: &str = "/dev/infiniband/rdma_cm";
/// How many events are fetched in one go.
const BATCH: usize = 32;

pub struct Manager {
    file: File,
    node_guid: u64,
    /// Maps our identifiers to the kernel's. The kernel's events carry ours as their `uid`.
    ids: Numbered<u32>,
    groups: Numbered<u32>,
    /// The identifiers whose request or reply has had no answer yet.
    unanswered: HashSet<u32>,
}

impl Manager {
    pub fn open(node_guid: u64) -> Result<Self, Errno> {
        let file = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(DEVICE_FILE);
        let file = file.map_err(|error| {
            tracing::debug!(%error, "no RDMA-CM without {DEVICE_FILE}, from the module rdma_ucm");
            errno(error)
        })?;
        let ids = Numbered::default();
        let groups = Numbered::default();
        Ok(Self { file, node_guid, ids, groups, unanswered: HashSet::new() })
    }

    /// # Safety
    ///
    /// Whatever `body` points to must be valid for the kernel, with `out_len` bytes for an answer.
    unsafe fn write(&self, cmd: u32, body: &[u8], out_len: usize) -> Result<(), Errno> {
        let header = rdma_ucm_cmd_hdr { cmd, in_len: body.len() as u16, out_len: out_len as u16 };
        (&self.file).write(&[header.as_bytes(), body].concat()).map(drop).map_err(errno)
    }

    /// Runs a command that has no answer.
    ///
    /// # Safety
    ///
    /// `body` must be the structure that the kernel expects for `cmd`, and any pointer that the
    /// kernel follows in it must be valid.
    unsafe fn tell(&self, cmd: u32, body: &(impl IntoBytes + Immutable)) -> Result<(), Errno> {
        // SAFETY: the caller guarantees the pointers, and that the kernel writes no answer.
        unsafe { self.write(cmd, body.as_bytes(), 0) }
    }

    /// Runs a command that has an answer. `body` builds the command from the answer's address.
    ///
    /// # Safety
    ///
    /// `body` must return the structure that the kernel expects for `cmd`, with that address as
    /// its only pointer.
    unsafe fn ask<B, T>(&self, cmd: u32, body: impl FnOnce(u64) -> B) -> Result<T, Errno>
    where
        B: IntoBytes + Immutable,
        T: FromBytes,
    {
        let mut answer = T::new_zeroed();
        let body = body((&raw mut answer).expose_provenance() as u64);
        // SAFETY: the caller guarantees that the only pointer is to `answer`. That outlives the
        // call, the kernel is told its size, and any bytes are a valid `T`.
        unsafe { self.write(cmd, body.as_bytes(), size_of::<T>()) }.map(|()| answer)
    }

    /// Runs a command on the identifier or group that the kernel knows as `id`.
    ///
    /// # Safety
    ///
    /// The structure for `cmd` must have the layout of `rdma_ucm_query`.
    unsafe fn query<T: FromBytes>(&self, cmd: u32, id: u32, option: u32) -> Result<T, Errno> {
        // SAFETY: the caller guarantees the layout, in which `response` is the only pointer.
        unsafe { self.ask(cmd, |response| rdma_ucm_query { response, id, option }) }
    }

    fn destroy_in_kernel(&self, kernel_id: u32) {
        // SAFETY: the command has the layout of `rdma_ucm_query`, with `option` reserved.
        let _ = unsafe { self.query::<u32>(command::DESTROY_ID, kernel_id, 0) };
    }

    /// `id` is the kernel's identifier. Fails with `ENODEV` if it is on another adapter.
    fn own_route(&self, id: u32) -> Result<rdma_ucm_query_route_resp, Errno> {
        // SAFETY: the command's structure is `rdma_ucm_query`.
        let route: rdma_ucm_query_route_resp = unsafe { self.query(command::QUERY_ROUTE, id, 0) }?;
        if [0, self.node_guid].contains(&route.node_guid) { Ok(route) } else { Err(Errno::ENODEV) }
    }

    /// The kernel's identifier for `id`. Fails if it is bound to another adapter.
    fn on_own_adapter(&self, id: u32) -> Result<u32, Errno> {
        self.own_route(self.ids[&id]).map(|_| self.ids[&id])
    }

    /// The kernel's identifier for `id`, for a command that may reject the peer. Fails while our
    /// request or reply is unanswered. Linux would go on retransmitting that message, and
    /// destroying the identifier would then block for minutes, uninterruptibly.
    fn free_to_reject(&self, id: u32) -> Result<u32, Errno> {
        if self.unanswered.contains(&id) { Err(Errno::EINVAL) } else { Ok(self.ids[&id]) }
    }

    /// Converts a kernel event for the guest, or returns `None` if the guest must not see it.
    fn translate(&mut self, raw: &rdma_ucm_event_resp) -> Option<CmEvent> {
        let ours = raw.uid as u32;
        let mut kind = raw.event;
        let mut status = raw.status;
        let subject = match kind {
            event::MULTICAST_JOIN | event::MULTICAST_ERROR => CmSubject::Group(ours),
            // A listener on a wildcard address gets requests from every adapter. Drop those of the
            // others.
            event::CONNECT_REQUEST if self.own_route(raw.id).is_err() => {
                self.destroy_in_kernel(raw.id);
                return None;
            }
            event::CONNECT_REQUEST => {
                let id = self.ids.new_number();
                self.ids.insert(id, raw.id);
                CmSubject::Request { listener: ours, id }
            }
            _ => CmSubject::Id(ours),
        };
        if matches!(kind, event::CONNECT_RESPONSE..=event::DISCONNECTED) {
            self.unanswered.remove(&ours);
        }
        if kind == event::ADDR_RESOLVED
            && let Err(errno) = self.own_route(raw.id)
        {
            kind = event::ADDR_ERROR;
            status = -errno.0;
        }
        Some(CmEvent { subject, kind, status, param: raw.param })
    }
}

fn errno(error: std::io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno)
}

impl ConnectionManager for Manager {
    fn create(&mut self, ps: u16, qp_type: u32) -> Result<u32, Errno> {
        let id = self.ids.new_number();
        let uid = id.into();
        let qp_type = qp_type as u8;
        let reserved = [0; _];
        let create = |response| rdma_ucm_create_id { uid, response, ps, qp_type, reserved };
        // SAFETY: this is the command's structure, and `response` is its only pointer.
        let kernel_id = unsafe { self.ask(command::CREATE_ID, create) }?;
        self.ids.insert(id, kernel_id);
        Ok(id)
    }

    fn destroy(&mut self, id: u32) {
        self.unanswered.remove(&id);
        if let Some(kernel_id) = self.ids.remove(&id) {
            self.destroy_in_kernel(kernel_id);
        }
    }

    fn set_option(&mut self, id: u32, option: CmOption) -> Result<(), Errno> {
        let flag = |is_set: bool| u32::from(is_set).as_bytes().to_vec();
        let ((level, optname), value) = match option {
            CmOption::TypeOfService(value) => (option::TOS, vec![value]),
            CmOption::ReuseAddress(is_set) => (option::REUSEADDR, flag(is_set)),
            CmOption::OneFamily(is_set) => (option::AFONLY, flag(is_set)),
            CmOption::AckTimeout(value) => (option::ACK_TIMEOUT, vec![value]),
            CmOption::Paths(paths) => (option::IB_PATH, paths),
            _ => return Err(Errno::EOPNOTSUPP),
        };
        let id = self.ids[&id];
        let optval = address_of(&value[..]);
        let optlen = value.len() as u32;
        let set = rdma_ucm_set_option { optval, id, level, optname, optlen };
        // SAFETY: `optval` points to `value`, which outlives the call, and `optlen` is its length.
        unsafe { self.tell(command::SET_OPTION, &set) }
    }

    fn bind(&mut self, id: u32, address: SocketAddr) -> Result<(), Errno> {
        let bind = rdma_ucm_bind_ip { response: 0, addr: address.into(), id: self.ids[&id] };
        // SAFETY: this is the command's structure, and the kernel does not use its `response`.
        unsafe { self.tell(command::BIND_IP, &bind) }?;
        self.on_own_adapter(id).map(drop)
    }

    fn resolve_address(
        &mut self,
        id: u32,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout_ms: u32,
    ) -> Result<(), Errno> {
        let src_addr = source.map(Into::into).unwrap_or_default();
        let dst_addr = destination.into();
        let resolve = rdma_ucm_resolve_ip { src_addr, dst_addr, id: self.ids[&id], timeout_ms };
        // SAFETY: this is the command's structure, and it holds no pointer.
        unsafe { self.tell(command::RESOLVE_IP, &resolve) }
    }

    fn resolve_route(&mut self, id: u32, timeout_ms: u32) -> Result<(), Errno> {
        let resolve = rdma_ucm_resolve_route { id: self.on_own_adapter(id)?, timeout_ms };
        // SAFETY: this is the command's structure, and it holds no pointer.
        unsafe { self.tell(command::RESOLVE_ROUTE, &resolve) }
    }

    fn route(&mut self, id: u32) -> Result<rdma_ucm_query_route_resp, Errno> {
        self.own_route(self.ids[&id])
    }

    fn qp_attr(&mut self, id: u32, state: u32) -> Result<ib_uverbs_qp_attr, Errno> {
        // SAFETY: the command has the layout of `rdma_ucm_query`, with the state as `option`.
        unsafe { self.query(command::INIT_QP_ATTR, self.on_own_adapter(id)?, state) }
    }

    fn listen(&mut self, id: u32) -> Result<(), Errno> {
        // Zero asks for the longest backlog.
        let listen = rdma_ucm_listen { id: self.on_own_adapter(id)?, backlog: 0 };
        // SAFETY: this is the command's structure, and it holds no pointer.
        unsafe { self.tell(command::LISTEN, &listen) }
    }

    fn connect(&mut self, ours: u32, param: &rdma_ucm_conn_param) -> Result<(), Errno> {
        let id = self.on_own_adapter(ours)?;
        let connect = rdma_ucm_connect { conn_param: *param, id, reserved: 0 };
        // SAFETY: this is the command's structure, and it holds no pointer.
        unsafe { self.tell(command::CONNECT, &connect) }?;
        self.unanswered.insert(ours);
        Ok(())
    }

    fn accept(&mut self, ours: u32, param: Option<&rdma_ucm_conn_param>) -> Result<(), Errno> {
        let id = self.free_to_reject(ours)?;
        let conn_param = param.copied().unwrap_or_default();
        let accept = rdma_ucm_accept { uid: ours.into(), conn_param, id, reserved: 0 };
        // SAFETY: this is the command's structure, and it holds no pointer.
        unsafe { self.tell(command::ACCEPT, &accept) }?;
        if param.is_some() {
            self.unanswered.insert(ours);
        }
        Ok(())
    }

    fn reject(&mut self, id: u32, reason: u8, data: &[u8]) -> Result<(), Errno> {
        let id = self.free_to_reject(id)?;
        let private_data_len = data.len() as u8;
        let mut reject = rdma_ucm_reject { id, private_data_len, reason, ..Default::default() };
        reject.private_data[..data.len()].copy_from_slice(data);
        // SAFETY: this is the command's structure, and it holds no pointer.
        unsafe { self.tell(command::REJECT, &reject) }
    }

    fn disconnect(&mut self, id: u32) -> Result<(), Errno> {
        // SAFETY: the command consists of the identifier alone.
        unsafe { self.tell(command::DISCONNECT, &self.ids[&id]) }
    }

    fn notify(&mut self, id: u32, event: u32) -> Result<(), Errno> {
        // SAFETY: this is the command's structure, and it holds no pointer.
        unsafe { self.tell(command::NOTIFY, &rdma_ucm_notify { id: self.ids[&id], event }) }
    }

    fn join(&mut self, id: u32, address: SocketAddr) -> Result<u32, Errno> {
        let id = self.on_own_adapter(id)?;
        let group = self.groups.new_number();
        let addr = address.into();
        let join = |response| rdma_ucm_join_ip_mcast { response, uid: group.into(), addr, id };
        // SAFETY: this is the command's structure, and `response` is its only pointer.
        let kernel_id = unsafe { self.ask(command::JOIN_IP_MCAST, join) }?;
        self.groups.insert(group, kernel_id);
        Ok(group)
    }

    fn leave(&mut self, group: u32) {
        if let Some(kernel_id) = self.groups.remove(&group) {
            // SAFETY: the command has the layout of `rdma_ucm_query`, with `option` reserved.
            let _ = unsafe { self.query::<u32>(command::LEAVE_MCAST, kernel_id, 0) };
        }
    }

    fn progress(&mut self, events: &mut Vec<CmEvent>) {
        for _ in 0..BATCH {
            // SAFETY: the command consists of the answer's address alone.
            let answer = unsafe { self.ask(command::GET_EVENT, |response| response) };
            let Ok(raw) = answer else { break };
            events.extend(self.translate(&raw));
        }
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
