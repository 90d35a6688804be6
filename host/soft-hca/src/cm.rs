//! The software adapter's connection manager. `docs/rdma-cm.md` describes it.
//!
//! Ports and listeners are names in the abstract socket namespace, and each connection has its own
//! socket. So when a guest dies, the kernel frees its ports and its peers see their sockets close.
//! No call waits for a peer.

mod addressing;
mod handshake;
mod message;
mod ports;
mod route;
mod sockets;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::rand::{GetRandomFlags, getrandom};
use verbring_abi::Errno;
use verbring_abi::verbs::cm::reject_reason::CONSUMER_DEFINED;
use verbring_abi::verbs::cm::{
    event, ib_uverbs_qp_attr, rdma_ucm_conn_param, rdma_ucm_query_route_resp,
};
use verbring_abi::verbs::{event_type, qp_type};
use verbring_host::hca::{CmEvent, CmOption, CmSubject, ConnectionManager, Hca, Numbered};

use crate::fabric::errno;
use addressing::{is_local, source_for, wildcard};
use handshake::{ANSWER_TIME, DISCONNECT_TIME, TIME_WAIT};
use message::{Message, kind};
use ports::{Port, Scope};
use route::{LocalPort, Station};
use sockets::{Socket, Watcher};

/// The states of an identifier: first those of binding and address resolution, then those of the
/// InfiniBand CM handshake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    /// A peer has connected to a listener's socket, but has not sent its REQ yet. The device does
    /// not know of this identifier.
    Arriving {
        listener: u32,
    },
    /// The REQ has been sent or, if there is no socket, waits for another try at the listener.
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    TimeWait,
    Closed,
}

#[derive(Default)]
struct Identifier {
    space: u16,
    qp_type: u32,
    state: State,
    source: Option<SocketAddr>,
    destination: Option<SocketAddr>,
    port: Option<Port>,
    /// The listening socket, or the connection to the peer.
    socket: Option<Socket>,
    /// Where the route leads, once there is one.
    remote: Option<Station>,
    /// This side's request or reply, and the peer's.
    sent: Option<Message>,
    received: Option<Message>,
    /// How many messages the peer has sent.
    heard: u8,
    /// The starting PSN for the peer's send queue.
    psn: u32,
    deadline: Option<Instant>,
    /// The deadline for retrying a listener whose backlog is full.
    asks_until: Option<Instant>,
    reuses_address: bool,
    one_family: Option<bool>,
    ack_timeout: Option<u8>,
    type_of_service: u8,
}

impl Identifier {
    fn is_datagram(&self) -> bool {
        self.qp_type == qp_type::UD
    }

    /// Whether it is bound to the adapter. An identifier with a wildcard address is not.
    fn has_device(&self) -> bool {
        self.source.is_some_and(|source| !source.ip().is_unspecified())
    }
}

pub struct Manager {
    local: LocalPort,
    ids: Numbered<Identifier>,
    /// The multicast joins. Each is only a number, because the program attaches its queue pairs
    /// itself.
    groups: Numbered<()>,
    /// The identifiers in [`State::Arriving`], oldest first.
    arriving: VecDeque<u32>,
    events: Vec<CmEvent>,
    watcher: Watcher,
}

fn require(condition: bool) -> Result<(), Errno> {
    if condition { Ok(()) } else { Err(Errno::EINVAL) }
}

fn random() -> Result<u32, Errno> {
    let mut bytes = [0; 4];
    getrandom(&mut bytes, GetRandomFlags::empty()).map_err(errno)?;
    Ok(u32::from_ne_bytes(bytes))
}

impl Manager {
    pub fn new(hca: &dyn Hca) -> Result<Self, Errno> {
        Ok(Self {
            local: LocalPort::of(hca)?,
            ids: Numbered::default(),
            groups: Numbered::default(),
            arriving: VecDeque::new(),
            events: Vec::new(),
            watcher: Watcher::new().map_err(errno)?,
        })
    }

    fn id(&mut self, id: u32) -> &mut Identifier {
        self.ids.get_mut(&id).expect("the identifier exists")
    }

    fn raise(&mut self, id: u32, kind: u32, status: i32) {
        self.events.push(CmEvent::new(CmSubject::Id(id), kind, status));
    }

    /// Changes the state, and has [`Manager::time_out`] called if it lasts longer than `patience`.
    fn enter(&mut self, id: u32, state: State, patience: Option<Duration>) {
        let deadline = patience.map(|patience| Instant::now() + patience);
        let identifier = self.id(id);
        identifier.state = state;
        identifier.deadline = deadline;
        if matches!(state, State::TimeWait | State::Closed) {
            identifier.socket = None;
        }
        if let Some(deadline) = deadline {
            self.watcher.wake_by(deadline);
        }
    }

    fn pass_deadlines(&mut self, now: Instant) {
        let mut due = Vec::new();
        for (id, identifier) in self.ids.iter_mut() {
            if identifier.deadline.take_if(|deadline| *deadline <= now).is_some() {
                due.push(*id);
            } else if let Some(deadline) = identifier.deadline {
                self.watcher.wake_by(deadline);
            }
        }
        for id in due {
            self.time_out(id, now);
        }
    }
}

impl ConnectionManager for Manager {
    fn create(&mut self, space: u16, qp_type: u32) -> Result<u32, Errno> {
        let id = self.ids.new_number();
        let psn = random()? & 0xff_ffff;
        self.ids.insert(id, Identifier { space, qp_type, psn, ..Identifier::default() });
        Ok(id)
    }

    /// Sends no message: the peer sees the socket close, which tells it enough.
    fn destroy(&mut self, id: u32) {
        if self.ids.remove(&id).is_some_and(|identifier| identifier.state == State::Listening) {
            self.turn_away_arrivals(id);
        }
    }

    fn set_option(&mut self, id: u32, option: CmOption) -> Result<(), Errno> {
        let identifier = self.id(id);
        let state = identifier.state;
        match option {
            CmOption::TypeOfService(value) => identifier.type_of_service = value,
            CmOption::ReuseAddress(value) => {
                require(state == State::Idle || value && state != State::Listening)?;
                identifier.reuses_address = value;
            }
            CmOption::OneFamily(value) => {
                require(matches!(state, State::Idle | State::Bound))?;
                identifier.one_family = Some(value);
            }
            CmOption::AckTimeout(value) => {
                require(matches!(identifier.qp_type, qp_type::RC | qp_type::XRC_SEND))?;
                identifier.ack_timeout = Some(value);
            }
            _ => return Err(Errno::EOPNOTSUPP),
        }
        Ok(())
    }

    fn bind(&mut self, id: u32, address: SocketAddr) -> Result<(), Errno> {
        require(self.id(id).state == State::Idle)?;
        if !address.ip().is_unspecified() && !is_local(address.ip())? {
            return Err(Errno::EADDRNOTAVAIL);
        }
        self.take_port(id, address)
    }

    fn resolve_address(
        &mut self,
        id: u32,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        _timeout_ms: u32,
    ) -> Result<(), Errno> {
        let nearest = source_for(destination)?;
        match (self.id(id).state, source) {
            (State::Idle, Some(source)) => self.bind(id, source)?,
            (State::Idle, None) => {
                let mut source = destination;
                source.set_ip(nearest.unwrap_or(wildcard(destination)));
                source.set_port(0);
                self.take_port(id, source)?;
            }
            (state, _) => require(state == State::Bound)?,
        }
        let identifier = self.id(id);
        let source = identifier.source.as_mut().expect("a bound identifier has an address");
        require(source.is_ipv4() == destination.is_ipv4())?;
        identifier.destination = Some(destination);
        let Some(nearest) = nearest else {
            tracing::debug!(%destination, "the software adapter reaches only this machine");
            self.raise(id, event::ADDR_ERROR, -Errno::EHOSTUNREACH.0);
            return Ok(());
        };
        if source.ip().is_unspecified() {
            source.set_ip(nearest);
        }
        self.enter(id, State::AddressResolved, None);
        self.raise(id, event::ADDR_RESOLVED, 0);
        Ok(())
    }

    fn resolve_route(&mut self, id: u32, timeout_ms: u32) -> Result<(), Errno> {
        require(timeout_ms != 0 && self.id(id).state == State::AddressResolved)?;
        self.id(id).remote = Some(self.likely_peer(id));
        self.enter(id, State::RouteResolved, None);
        self.raise(id, event::ROUTE_RESOLVED, 0);
        Ok(())
    }

    fn route(&mut self, id: u32) -> Result<rdma_ucm_query_route_resp, Errno> {
        Ok(self.local.describe(&self.ids[&id]))
    }

    fn qp_attr(&mut self, id: u32, state: u32) -> Result<ib_uverbs_qp_attr, Errno> {
        self.local.qp_attr(&self.ids[&id], state)
    }

    fn listen(&mut self, id: u32) -> Result<(), Errno> {
        if self.id(id).state != State::Bound {
            self.bind(id, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let identifier = self.id(id);
        let (source, port) = identifier.source.zip(identifier.port.as_mut()).expect("it is bound");
        port.make_exclusive(Scope::new(source.ip(), identifier.one_family))?;
        let socket = sockets::listen(&port.binding.listener()).map_err(errno)?;
        self.id(id).socket = Some(self.watcher.watch(socket, id).map_err(errno)?);
        self.enter(id, State::Listening, None);
        Ok(())
    }

    fn connect(&mut self, id: u32, param: &rdma_ucm_conn_param) -> Result<(), Errno> {
        use qp_type::{RC, UC, UD, XRC_SEND};
        let identifier = self.id(id);
        require(identifier.state == State::RouteResolved)?;
        require(matches!(identifier.qp_type, RC | UC | UD | XRC_SEND))?;
        self.id(id).sent = Some(self.offer(id, kind::REQUEST, param)?);
        self.id(id).asks_until = Some(Instant::now() + ANSWER_TIME);
        self.call_listener(id, true).inspect_err(|_| self.id(id).sent = None)
    }

    /// Sends the REP for a REQ, or the RTU for a REP. If that fails, the peer gets a REJ.
    fn accept(&mut self, id: u32, param: Option<&rdma_ucm_conn_param>) -> Result<(), Errno> {
        let outcome = match (self.id(id).state, param) {
            (State::RequestReceived, Some(param)) => self.send_reply(id, param),
            (State::ReplyReceived, None) => {
                self.send(id, &Message::of_kind(kind::READY));
                self.enter(id, State::Established, None);
                Ok(())
            }
            _ => Err(Errno::EINVAL),
        };
        if outcome.is_err() {
            let _ = self.reject(id, CONSUMER_DEFINED, &[]);
        }
        outcome
    }

    fn reject(&mut self, id: u32, reason: u8, data: &[u8]) -> Result<(), Errno> {
        let state = self.id(id).state;
        let is_datagram = self.id(id).is_datagram();
        let is_connecting =
            matches!(state, State::RequestSent | State::ReplySent | State::ReplyReceived);
        require(state == State::RequestReceived || is_connecting && !is_datagram)?;
        let mut message = Message::rejection(reason);
        message.param.private_data[..data.len()].copy_from_slice(data);
        message.param.private_data_len = data.len() as u8;
        message.check_length(is_datagram)?;
        self.send(id, &message);
        self.enter(id, State::Closed, None);
        Ok(())
    }

    fn disconnect(&mut self, id: u32) -> Result<(), Errno> {
        match self.id(id).state {
            State::Idle | State::Bound | State::AddressResolved | State::RouteResolved => {
                return Err(Errno::EINVAL);
            }
            State::Listening => require(self.id(id).has_device())?,
            State::Established => {
                self.send(id, &Message::of_kind(kind::DISCONNECT));
                self.enter(id, State::DisconnectSent, Some(DISCONNECT_TIME));
            }
            State::DisconnectReceived => {
                self.send(id, &Message::of_kind(kind::DISCONNECTED));
                self.enter(id, State::TimeWait, Some(TIME_WAIT));
            }
            _ => {}
        }
        Ok(())
    }

    /// Implements `rdma_notify`: the queue pair has received a message before the peer's RTU.
    fn notify(&mut self, id: u32, event_type: u32) -> Result<(), Errno> {
        require(event_type == event_type::COMM_EST)?;
        match self.id(id).state {
            State::ReplySent => self.take(id, &Message::of_kind(kind::READY)),
            State::Established => return Err(Errno::EISCONN),
            _ => return Err(Errno::EINVAL),
        }
        Ok(())
    }

    fn join(&mut self, id: u32, address: SocketAddr) -> Result<u32, Errno> {
        let identifier = &self.ids[&id];
        require(identifier.has_device() && identifier.is_datagram())?;
        require(matches!(identifier.state, State::Bound | State::AddressResolved))?;
        let param = self.local.group(identifier, address.ip())?;
        let group = self.groups.new_number();
        self.groups.insert(group, ());
        let joined = CmEvent::new(CmSubject::Group(group), event::MULTICAST_JOIN, 0);
        self.events.push(joined.with(&param));
        Ok(group)
    }

    fn leave(&mut self, group: u32) {
        self.groups.remove(&group);
    }

    fn progress(&mut self, events: &mut Vec<CmEvent>) {
        for ready in self.watcher.ready() {
            match ready {
                Some(id) => self.attend_to(id),
                None => self.pass_deadlines(Instant::now()),
            }
        }
        events.append(&mut self.events);
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        self.watcher.wake_fd()
    }
}
