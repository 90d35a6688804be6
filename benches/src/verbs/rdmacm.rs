//! Calls `librdmacm.so.1` as a C program would that creates its own queue pairs and changes their
//! states itself.

use std::ffi::{c_int, c_void};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::ptr::{null, null_mut};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use verbring_abi::verbs::cm::{event, port_space, sockaddr_in6};
use verbring_abi::verbs::{RETRY_FOR_EVER, ibv_qp_attr};

use super::library::functions;

const TIMEOUT_MS: c_int = 2000;

type Raw = *mut c_void;

/// `struct rdma_conn_param`.
#[derive(Default)]
#[repr(C)]
struct Parameters {
    private_data: *const u8,
    private_data_len: u8,
    /// `responder_resources`, `initiator_depth` and `flow_control`, which are all zero here.
    unused: [u8; 3],
    retry_counts: [u8; 2],
    srq: u8,
    qp_num: u32,
}

/// The first fields of `struct rdma_cm_event`.
#[repr(C)]
struct Event {
    id: Raw,
    listen_id: Raw,
    kind: u32,
    status: c_int,
    param: Parameters,
}

functions! {
    "librdmacm.so.1":
    rdma_create_event_channel() -> Raw;
    rdma_create_id(Raw, &mut Raw, Raw, c_int) -> c_int;
    rdma_destroy_id(Raw) -> c_int;
    rdma_bind_addr(Raw, &sockaddr_in6) -> c_int;
    rdma_listen(Raw, c_int) -> c_int;
    rdma_get_src_port(Raw) -> u16;
    rdma_resolve_addr(Raw, *const sockaddr_in6, &sockaddr_in6, c_int) -> c_int;
    rdma_resolve_route(Raw, c_int) -> c_int;
    rdma_init_qp_attr(Raw, &mut ibv_qp_attr, &mut u32) -> c_int;
    rdma_connect(Raw, &Parameters) -> c_int;
    rdma_accept(Raw, &Parameters) -> c_int;
    rdma_establish(Raw) -> c_int;
    rdma_disconnect(Raw) -> c_int;
    rdma_get_cm_event(Raw, &mut *mut Event) -> c_int;
    rdma_ack_cm_event(*mut Event) -> c_int;
}

pub fn is_installed() -> bool {
    Functions::load().is_ok()
}

/// A blocking event channel. It is never closed.
pub struct Channel {
    functions: Functions,
    raw: Raw,
}

/// An `rdma_cm_id`, which is destroyed when this is dropped. Its events are acknowledged as they
/// are read, so destroying it does not block.
pub struct Id {
    channel: Rc<Channel>,
    raw: Raw,
}

/// Calls a function of the library on an identifier, with arguments that are references or numbers.
macro_rules! call {
    ($id:expr, $name:ident $(, $argument:expr)*) => {{
        // SAFETY: an `Id` owns its identifier. Every other argument is a reference, a number, or a
        // null pointer where the function allows one.
        let code = unsafe { ($id.channel.functions.$name)($id.raw $(, $argument)*) };
        check(code).context(stringify!($name))
    }};
}

fn check(code: c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn loopback(port: u16) -> sockaddr_in6 {
    SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into()
}

fn parameters(qp_num: u32, private_data: &u8) -> Parameters {
    let retry_counts = [7, RETRY_FOR_EVER];
    Parameters { private_data, private_data_len: 1, retry_counts, qp_num, ..Default::default() }
}

impl Channel {
    pub fn open() -> Result<Rc<Self>> {
        let functions = Functions::load()?;
        // SAFETY: the call has no preconditions.
        let raw = unsafe { (functions.rdma_create_event_channel)() };
        check(raw.is_null().into()).context("rdma_create_event_channel")?;
        Ok(Rc::new(Self { functions, raw }))
    }

    fn create_id(self: &Rc<Self>) -> Result<Id> {
        let create = self.functions.rdma_create_id;
        let mut raw = null_mut();
        // SAFETY: the channel is open.
        check(unsafe { create(self.raw, &mut raw, null_mut(), port_space::TCP.into()) })?;
        Ok(Id { channel: self.clone(), raw })
    }

    /// Waits for the next event, and fails unless it is of this kind. Returns its identifier and
    /// its *note*, which is the first byte of its private data, or zero if it has none.
    fn next(&self, kind: u32) -> Result<(Raw, u8)> {
        let mut event = null_mut();
        // SAFETY: the channel is open.
        check(unsafe { (self.functions.rdma_get_cm_event)(self.raw, &mut event) })?;
        // SAFETY: the call has succeeded, so the event is valid until it is acknowledged.
        let Event { id, kind: found, status, param, .. } = unsafe { event.read() };
        // SAFETY: the private data is null, or is valid until the event is acknowledged.
        let note = unsafe { param.private_data.as_ref() }.map_or(0, |note| *note);
        // SAFETY: the event came from the library, and is not used after this.
        unsafe { (self.functions.rdma_ack_cm_event)(event) };
        ensure!(found == kind, "event {kind} was due, but {found} came with status {status}");
        Ok((id, note))
    }

    pub fn expect(&self, kind: u32) -> Result<()> {
        self.next(kind).map(drop)
    }

    /// Listens on a free loopback port. Returns the listener and that port.
    pub fn listen(self: &Rc<Self>) -> Result<(Id, u16)> {
        let id = self.create_id()?;
        call!(id, rdma_bind_addr, &loopback(0))?;
        call!(id, rdma_listen, 0)?;
        // SAFETY: `id` owns the identifier.
        let port = unsafe { (self.functions.rdma_get_src_port)(id.raw) };
        Ok((id, u16::from_be(port)))
    }

    /// Waits for a connection request. Returns its new identifier and its byte of private data.
    pub fn take_request(self: &Rc<Self>) -> Result<(Id, u8)> {
        let (raw, note) = self.next(event::CONNECT_REQUEST)?;
        Ok((Id { channel: self.clone(), raw }, note))
    }

    /// Asks the listener at `port` for a connection, and waits for its response.
    pub fn request(self: &Rc<Self>, port: u16, qp_num: u32, note: u8) -> Result<Id> {
        let id = self.create_id()?;
        call!(id, rdma_resolve_addr, null(), &loopback(port), TIMEOUT_MS)?;
        self.expect(event::ADDR_RESOLVED)?;
        call!(id, rdma_resolve_route, TIMEOUT_MS)?;
        self.expect(event::ROUTE_RESOLVED)?;
        call!(id, rdma_connect, &parameters(qp_num, &note))?;
        self.expect(event::CONNECT_RESPONSE).map(|()| id)
    }
}

impl Id {
    pub fn qp_attr(&self, qp_state: u32) -> Result<(ibv_qp_attr, u32)> {
        let mut attr = ibv_qp_attr { qp_state, ..Default::default() };
        let mut mask = 0;
        call!(self, rdma_init_qp_attr, &mut attr, &mut mask).map(|()| (attr, mask))
    }

    pub fn accept(&self, qp_num: u32) -> Result<()> {
        call!(self, rdma_accept, &parameters(qp_num, &0))?;
        self.channel.expect(event::ESTABLISHED)
    }

    pub fn establish(&self) -> Result<()> {
        call!(self, rdma_establish)
    }

    pub fn disconnect(&self) -> Result<()> {
        call!(self, rdma_disconnect)
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        let _ = call!(self, rdma_destroy_id);
    }
}
