//! The connection manager (RDMA-CM). No call blocks: a slow operation reports its result as an
//! event.

use alloc::sync::Arc;
use core::net::SocketAddr;

use verbring_abi::Errno;
use verbring_abi::ports::{AttachNotifier, CloseCmChannel, CmCommand, OpenCmChannel};
use verbring_abi::verbs::cm::*;
use verbring_abi::verbs::ibv_qp_attr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Context;
use crate::handle::Handle;

/// An `rdma_event_channel`.
pub struct CmChannel(Arc<Handle>);

/// An `rdma_cm_id`. Dropping it rejects or disconnects its peer.
pub struct CmId {
    channel: Arc<Handle>,
    id: u32,
}

/// An `rdma_cm_event`.
#[non_exhaustive]
pub struct CmEvent {
    /// An `RDMA_CM_EVENT_*` type.
    pub kind: u32,
    /// A negated error number, or the peer's reason.
    pub status: i32,
    /// The tag of the `rdma_cm_id` that it concerns. For a connection request, that is the
    /// listener.
    pub tag: u64,
    /// The new `rdma_cm_id`, if this is a connection request.
    pub request: Option<CmId>,
    param: [u8; 304],
}

impl CmEvent {
    /// Its parameters, in the TCP port space.
    pub fn connection(&self) -> rdma_ucm_conn_param {
        FromBytes::read_from_prefix(&self.param).expect("the longer form fits too").0
    }

    /// Its parameters, in the UDP port space.
    pub fn datagram(&self) -> rdma_ucm_ud_param {
        zerocopy::transmute!(self.param)
    }
}

/// Sends a command and returns its response. `body` builds the command from the address at which
/// the host is to store the response.
fn ask<B, T>(channel: &Handle, cmd: u32, body: impl FnOnce(u64) -> B) -> Result<T, Errno>
where
    B: IntoBytes + Immutable,
    T: FromBytes,
{
    let mut mailbox = channel.mailbox()?;
    let response = mailbox.reserve(size_of::<T>());
    let in_len = size_of::<B>() as u16;
    let out_len = size_of::<T>() as u16;
    let command = mailbox.put(&rdma_ucm_cmd_hdr { cmd, in_len, out_len });
    mailbox.put(&body(response));
    let len = (size_of::<rdma_ucm_cmd_hdr>() + size_of::<B>()) as u32;
    Errno::check(mailbox.call(CmCommand { channel: channel.get(), command, len }))?;
    Ok(mailbox.get(response))
}

impl Context {
    /// `rdma_create_event_channel`.
    pub fn create_cm_channel(&self) -> Result<CmChannel, Errno> {
        let channel = self.0.mailbox()?.create(OpenCmChannel { context: self.0.get() })?;
        let handle =
            self.0.child(channel, |mailbox, channel| mailbox.call(CloseCmChannel { channel }));
        Ok(CmChannel(Arc::new(handle)))
    }
}

impl CmChannel {
    /// Has the host signal pending events on the notifier that `descriptor` names to the VMM.
    pub fn attach_notifier(&self, descriptor: i32) -> Result<(), Errno> {
        Errno::check(self.0.host.call(AttachNotifier { object: self.0.get(), descriptor })?)
    }

    /// `rdma_create_id`, in the TCP or the UDP port space. Its events carry `tag`, which must not
    /// be zero.
    pub fn create_id(&self, ps: u16, tag: u64) -> Result<CmId, Errno> {
        let create = |response| rdma_ucm_create_id { uid: tag, response, ps, ..Default::default() };
        Ok(CmId { id: ask(&self.0, command::CREATE_ID, create)?, channel: self.0.clone() })
    }

    /// `rdma_get_cm_event`, but it never waits.
    pub fn take_event(&self) -> Result<Option<CmEvent>, Errno> {
        let answer = match ask(&self.0, command::GET_EVENT, |response| response) {
            Err(Errno::EAGAIN) => return Ok(None),
            answer => answer?,
        };
        let rdma_ucm_event_resp { uid: tag, id, event: kind, status, param, .. } = answer;
        let request =
            (kind == event::CONNECT_REQUEST).then(|| CmId { channel: self.0.clone(), id });
        Ok(Some(CmEvent { kind, status, tag, request, param }))
    }
}

impl CmId {
    fn tell(&self, cmd: u32, body: impl IntoBytes + Immutable) -> Result<(), Errno> {
        ask(&self.channel, cmd, |_| body)
    }

    fn query<T: FromBytes>(&self, cmd: u32, option: u32) -> Result<T, Errno> {
        ask(&self.channel, cmd, |response| rdma_ucm_query { response, id: self.id, option })
    }

    /// `rdma_bind_addr`.
    pub fn bind(&self, address: SocketAddr) -> Result<(), Errno> {
        let bind = rdma_ucm_bind_ip { response: 0, addr: address.into(), id: self.id };
        self.tell(command::BIND_IP, bind)
    }

    /// `rdma_resolve_addr`, from the address that it is bound to, if any.
    pub fn resolve_address(&self, destination: SocketAddr, timeout_ms: u32) -> Result<(), Errno> {
        let src_addr = Default::default();
        let dst_addr = destination.into();
        let id = self.id;
        self.tell(command::RESOLVE_IP, rdma_ucm_resolve_ip { src_addr, dst_addr, id, timeout_ms })
    }

    /// `rdma_resolve_route`.
    pub fn resolve_route(&self, timeout_ms: u32) -> Result<(), Errno> {
        self.tell(command::RESOLVE_ROUTE, rdma_ucm_resolve_route { id: self.id, timeout_ms })
    }

    /// Its addresses, and as much of its route as is known.
    pub fn route(&self) -> Result<rdma_ucm_query_route_resp, Errno> {
        self.query(command::QUERY_ROUTE, 0)
    }

    /// `rdma_init_qp_attr`: the attributes and the mask that take a queue pair to `qp_state`.
    pub fn qp_attr(&self, qp_state: u32) -> Result<(ibv_qp_attr, u32), Errno> {
        let answer: ib_uverbs_qp_attr = self.query(command::INIT_QP_ATTR, qp_state)?;
        let mut attr = ibv_qp_attr { qp_state, ..Default::default() };
        answer.copy_to(&mut attr);
        Ok((attr, answer.qp_attr_mask))
    }

    /// `rdma_listen`.
    pub fn listen(&self) -> Result<(), Errno> {
        self.tell(command::LISTEN, rdma_ucm_listen { id: self.id, backlog: 0 })
    }

    /// `rdma_connect`. The caller moves the queue pair through its states.
    pub fn connect(&self, param: &rdma_ucm_conn_param) -> Result<(), Errno> {
        let conn_param = rdma_ucm_conn_param { valid: 1, ..*param };
        self.tell(command::CONNECT, rdma_ucm_connect { conn_param, id: self.id, reserved: 0 })
    }

    /// `rdma_accept`. From now on this identifier gets events, which carry `tag`.
    pub fn accept(&self, tag: u64, param: &rdma_ucm_conn_param) -> Result<(), Errno> {
        let conn_param = rdma_ucm_conn_param { valid: 1, ..*param };
        let accept = rdma_ucm_accept { uid: tag, conn_param, id: self.id, reserved: 0 };
        self.tell(command::ACCEPT, accept)
    }

    /// `rdma_establish`, which confirms the peer's response.
    pub fn establish(&self) -> Result<(), Errno> {
        self.tell(command::ACCEPT, rdma_ucm_accept { id: self.id, ..Default::default() })
    }

    /// `rdma_reject`.
    pub fn reject(&self, private_data: &[u8]) -> Result<(), Errno> {
        let private_data_len = private_data.len().try_into().map_err(|_| Errno::EINVAL)?;
        let mut reject = rdma_ucm_reject { id: self.id, private_data_len, ..Default::default() };
        reject.private_data[..private_data.len()].copy_from_slice(private_data);
        self.tell(command::REJECT, reject)
    }

    /// `rdma_disconnect`. The queue pair stays as it is.
    pub fn disconnect(&self) -> Result<(), Errno> {
        self.tell(command::DISCONNECT, self.id)
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // Retry if no mailbox was free, since one will be in time. Nothing else can fail for an
        // identifier that exists.
        while self.query::<u32>(command::DESTROY_ID, 0) == Err(Errno::ENOMEM) {
            self.channel.host.lend_thread();
        }
    }
}
