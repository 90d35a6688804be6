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
use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::rand::{GetRandomFlags, getrandom};
use verbring_abi::Errno;
use verbring_abi::verbs::cm::{
    event, ib_uverbs_qp_attr, rdma_ucm_conn_param, rdma_ucm_query_route_resp,
};
use verbring_abi::verbs::qp_type;
use verbring_host::hca::{CmEvent, CmOption, CmSubject, ConnectionManager, Hca, Numbered};

use message::Message;
use ports::Port;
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

fn errno(error: impl Into<io::Error>) -> Errno {
    error.into().raw_os_error().map_or(Errno::EIO, Errno)
}

fn random() -> Result<u32, Errno> {
    let mut bytes = [0; 4];
    getrandom(&mut bytes, GetRandomFlags::empty()).map_err(errno)?;
    Ok(u32::from_ne_bytes(bytes))
}

impl Manager {
    pub fn new(hca: &dyn Hca) -> Result<Self, Errno> {
        let (ids, groups, arriving, events) = Default::default();
        let local = LocalPort::of(hca)?;
        let watcher = Watcher::new().map_err(errno)?;
        Ok(Self { local, ids, groups, arriving, events, watcher })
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
        (identifier.state, identifier.deadline) = (state, deadline);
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
        self.bind_to(id, address)
    }

    fn resolve_address(
        &mut self,
        id: u32,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        _timeout_ms: u32,
    ) -> Result<(), Errno> {
        self.resolve(id, source, destination)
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
        self.start_listening(id)
    }

    fn connect(&mut self, id: u32, param: &rdma_ucm_conn_param) -> Result<(), Errno> {
        self.send_request(id, param)
    }

    fn accept(&mut self, id: u32, param: Option<&rdma_ucm_conn_param>) -> Result<(), Errno> {
        self.answer(id, param)
    }

    fn reject(&mut self, id: u32, reason: u8, private_data: &[u8]) -> Result<(), Errno> {
        self.send_rejection(id, reason, private_data)
    }

    fn disconnect(&mut self, id: u32) -> Result<(), Errno> {
        self.send_disconnect(id)
    }

    fn notify(&mut self, id: u32, event_type: u32) -> Result<(), Errno> {
        self.establish_early(id, event_type)
    }

    fn join(&mut self, id: u32, address: SocketAddr) -> Result<u32, Errno> {
        let identifier = &self.ids[&id];
        require(identifier.has_device() && identifier.is_datagram())?;
        require(matches!(identifier.state, State::Bound | State::AddressResolved))?;
        let param = self.local.group(identifier, address.ip())?;
        let group = self.groups.new_number();
        self.groups.insert(group, ());
        self.events
            .push(CmEvent::new(CmSubject::Group(group), event::MULTICAST_JOIN, 0).with(&param));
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
