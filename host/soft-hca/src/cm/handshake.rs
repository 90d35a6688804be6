//! Making and ending connections, with the events that Linux gives on InfiniBand.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno as SystemError;
use verbring_abi::Errno;
use verbring_abi::verbs::cm::reject_reason::{CONSUMER_DEFINED, INVALID_SERVICE_ID};
use verbring_abi::verbs::cm::{event, rdma_ucm_conn_param, rdma_ucm_ud_param};
use verbring_abi::verbs::qp_type;
use verbring_host::hca::{CmEvent, CmSubject, ConnectionManager};

use super::State::*;
use super::message::{Message, kind};
use super::ports::{Binding, Scope};
use super::sockets::{self, News};
use super::{Manager, errno, require};

/// Roughly Linux's timeouts: for the answer to a REQ or REP, and for the answer to a DREQ.
pub const ANSWER_TIME: Duration = Duration::from_secs(1100);
pub const DISCONNECT_TIME: Duration = Duration::from_secs(70);
/// Roughly Linux's time-wait period, in which stray packets die out. Some programs wait for the
/// `TIMEWAIT_EXIT` event at its end.
pub const TIME_WAIT: Duration = Duration::from_secs(1);
/// The pause before another try, when nobody listens, a backlog is full or the process has no
/// descriptor left.
const PAUSE: Duration = Duration::from_millis(100);

/// How many peers may be connected without having sent a REQ. Beyond that, the oldest is dropped.
const MOST_ARRIVING: usize = 128;
/// The most messages that a peer which follows the handshake sends on one connection.
const MOST_MESSAGES: u8 = 4;

/// The event statuses for a refused request to a datagram service (SIDR).
const UNSUPPORTED: i32 = 1;
const REJECTED: i32 = 2;

impl Manager {
    pub(super) fn send(&self, id: u32, message: &Message) {
        if let Some(socket) = &self.ids[&id].socket {
            socket.send(message);
        }
    }

    /// This side's request or reply.
    pub(super) fn offer(
        &self,
        id: u32,
        kind: u8,
        param: &rdma_ucm_conn_param,
    ) -> Result<Message, Errno> {
        let identifier = &self.ids[&id];
        let message = Message {
            station: self.local.station,
            qp_type: identifier.qp_type,
            psn: identifier.psn,
            source: identifier.source.map(Into::into).unwrap_or_default(),
            destination: self.target(id).into(),
            param: *param,
            ..Message::of_kind(kind)
        };
        message.check_length(identifier.is_datagram()).map(|()| message)
    }

    /// Connects to the listener's socket and sends the REQ.
    ///
    /// If nobody listens at the first try, it tries once more after a pause. On a shared core a
    /// client can get ahead of its server far more easily than across a network, and perftest
    /// assumes that it does not.
    pub(super) fn call_listener(&mut self, id: u32, is_first_try: bool) -> Result<(), Errno> {
        let space = self.id(id).space;
        let target = self.target(id);
        let mut tries_again = is_first_try;
        for scope in Scope::around(target.ip()) {
            match sockets::connect(&Binding { space, number: target.port(), scope }.listener()) {
                Err(SystemError::CONNREFUSED) => {}
                // The backlog is full, so we cannot tell whether the listener is this user's. Retry
                // later, but first try the wider scopes, where ours may be.
                Err(SystemError::AGAIN) => tries_again = true,
                socket => {
                    let socket = socket.and_then(|socket| self.watcher.watch(socket, id));
                    let identifier = self.id(id);
                    let request = identifier.sent.expect("there is a request");
                    identifier.socket.insert(socket.map_err(errno)?).send(&request);
                    self.enter(id, RequestSent, Some(ANSWER_TIME));
                    return Ok(());
                }
            }
        }
        if tries_again {
            self.enter(id, RequestSent, Some(PAUSE));
        } else {
            self.take_rejection(id, &Message::rejection(INVALID_SERVICE_ID));
        }
        Ok(())
    }

    pub(super) fn send_reply(&mut self, id: u32, param: &rdma_ucm_conn_param) -> Result<(), Errno> {
        let reply = self.offer(id, kind::REPLY, param)?;
        self.send(id, &reply);
        self.id(id).sent = Some(reply);
        if self.id(id).is_datagram() {
            self.enter(id, Closed, None);
        } else {
            self.enter(id, ReplySent, Some(ANSWER_TIME));
        }
        Ok(())
    }

    /// Takes one connection or one message from the identifier's socket.
    pub(super) fn attend_to(&mut self, id: u32) {
        // An earlier event of the same batch may have removed the identifier.
        let Some(identifier) = self.ids.get_mut(&id) else { return };
        let Some(socket) = &identifier.socket else { return };
        if identifier.state == Listening {
            match socket.accept() {
                Ok(Some(socket)) => drop(self.admit(id, socket)),
                Ok(None) | Err(SystemError::AGAIN | SystemError::CONNABORTED) => {}
                Err(error) => {
                    tracing::debug!(%error, "a connection request must wait");
                    socket.set_watched(false);
                    self.enter(id, Listening, Some(PAUSE));
                }
            }
            return;
        }
        match socket.receive() {
            News::Nothing => {}
            News::Message(message) if identifier.heard < MOST_MESSAGES => {
                identifier.heard += 1;
                self.take(id, &message);
            }
            _ => self.lose_peer(id),
        }
    }

    /// Creates an identifier for a newly accepted socket. On failure the socket is closed, which
    /// the peer takes as a rejection.
    fn admit(&mut self, listener: u32, socket: OwnedFd) -> Result<(), Errno> {
        let space = self.id(listener).space;
        let qp_type = self.id(listener).qp_type;
        let id = self.create(space, qp_type)?;
        let socket = self.watcher.watch(socket, id).inspect_err(|_| self.destroy(id));
        self.id(id).socket = Some(socket.map_err(errno)?);
        self.enter(id, Arriving { listener }, None);
        self.arriving.push_back(id);
        // The request is nearly always there already.
        self.attend_to(id);
        if self.arriving.len() > MOST_ARRIVING {
            self.lose_peer(self.arriving[0]);
        }
        Ok(())
    }

    pub(super) fn turn_away_arrivals(&mut self, listener: u32) {
        for id in self.arriving.clone() {
            if self.id(id).state == (Arriving { listener }) {
                self.lose_peer(id);
            }
        }
    }

    pub(super) fn take(&mut self, id: u32, message: &Message) {
        match (self.id(id).state, message.kind) {
            (Arriving { listener }, _) => {
                self.take_request(id, listener, message).unwrap_or_else(|_| self.lose_peer(id));
            }
            (RequestSent, kind::REPLY) => self.take_reply(id, message),
            (ReplySent, kind::READY) => {
                self.enter(id, Established, None);
                self.raise(id, event::ESTABLISHED, 0);
            }
            (
                RequestSent | RequestReceived | ReplySent | ReplyReceived | Established
                | DisconnectSent,
                kind::REJECT,
            ) => self.take_rejection(id, message),
            (ReplySent | ReplyReceived | Established | DisconnectSent, kind::DISCONNECT) => {
                self.enter(id, DisconnectReceived, None);
                self.raise(id, event::DISCONNECTED, 0);
            }
            (DisconnectSent, kind::DISCONNECTED) => {
                self.enter(id, TimeWait, Some(TIME_WAIT));
                self.raise(id, event::DISCONNECTED, 0);
            }
            (DisconnectReceived, kind::DISCONNECTED) => self.enter(id, TimeWait, Some(TIME_WAIT)),
            // Ignore anything else, such as an RTU that arrives after `rdma_notify`.
            _ => {}
        }
    }

    fn take_request(&mut self, id: u32, listener: u32, request: &Message) -> Result<(), Errno> {
        let binding = self.id(listener).port.as_ref().expect("a listener has a port").binding;
        let theirs = SocketAddr::try_from(request.source)?;
        let ours = SocketAddr::try_from(request.destination)?;
        let wanted = match request.qp_type {
            qp_type::XRC_SEND => qp_type::XRC_RECV,
            other => other,
        };
        require(request.kind == kind::REQUEST && wanted == self.id(id).qp_type)?;
        require(binding.number == ours.port() && binding.scope.covers(Scope::One(ours.ip())))?;
        require(!ours.ip().is_unspecified() && ours.is_ipv4() == theirs.is_ipv4())?;

        let type_of_service = self.id(listener).type_of_service;
        let identifier = self.id(id);
        identifier.source = Some(ours);
        identifier.destination = Some(theirs);
        identifier.remote = Some(request.station);
        identifier.received = Some(*request);
        identifier.type_of_service = type_of_service;
        let event = CmEvent::new(CmSubject::Request { listener, id }, event::CONNECT_REQUEST, 0);
        let event = if identifier.is_datagram() {
            event.with(&with_private_data(request, rdma_ucm_ud_param::default()))
        } else {
            event.with(&request.as_received(false))
        };
        self.events.push(event);
        self.arriving.retain(|other| *other != id);
        self.enter(id, RequestReceived, None);
        Ok(())
    }

    fn take_reply(&mut self, id: u32, reply: &Message) {
        let subject = CmSubject::Id(id);
        let identifier = self.id(id);
        identifier.remote = Some(reply.station);
        identifier.received = Some(*reply);
        if identifier.is_datagram() {
            let qp_num = reply.as_received(true).qp_num;
            let way = self.local.datagrams_to(reply.station, qp_num, &self.ids[&id]);
            let param = with_private_data(reply, way);
            self.events.push(CmEvent::new(subject, event::ESTABLISHED, 0).with(&param));
            self.enter(id, Closed, None);
        } else {
            let param = reply.as_received(false);
            self.events.push(CmEvent::new(subject, event::CONNECT_RESPONSE, 0).with(&param));
            self.enter(id, ReplyReceived, None);
        }
    }

    fn take_rejection(&mut self, id: u32, rejection: &Message) {
        let subject = CmSubject::Id(id);
        let event = if self.id(id).is_datagram() {
            let status =
                if rejection.reason == INVALID_SERVICE_ID { UNSUPPORTED } else { REJECTED };
            let param = with_private_data(rejection, rdma_ucm_ud_param::default());
            CmEvent::new(subject, event::UNREACHABLE, status).with(&param)
        } else {
            let rdma_ucm_conn_param { private_data, private_data_len, .. } =
                rejection.as_received(false);
            let param =
                rdma_ucm_conn_param { private_data, private_data_len, ..Default::default() };
            // A status of zero would pass for success.
            let reason = if rejection.reason == 0 { CONSUMER_DEFINED } else { rejection.reason };
            CmEvent::new(subject, event::REJECTED, reason.into()).with(&param)
        };
        self.events.push(event);
        self.enter(id, Closed, None);
    }

    /// Handles a peer that has destroyed its identifier, died or broken the protocol. This acts as
    /// if the peer had sent the message that Linux sends for a program that exits.
    fn lose_peer(&mut self, id: u32) {
        let identifier = self.id(id);
        identifier.socket = None;
        match identifier.state {
            Arriving { .. } => {
                self.arriving.retain(|other| *other != id);
                self.ids.remove(&id);
            }
            // For a datagram service there is no event, and our answer will simply be lost.
            RequestReceived if identifier.is_datagram() => {}
            RequestSent | RequestReceived | ReplySent | ReplyReceived => {
                self.take(id, &Message::rejection(CONSUMER_DEFINED))
            }
            Established => self.take(id, &Message::of_kind(kind::DISCONNECT)),
            DisconnectSent => self.take(id, &Message::of_kind(kind::DISCONNECTED)),
            _ => {}
        }
    }

    pub(super) fn time_out(&mut self, id: u32, now: Instant) {
        let identifier = self.id(id);
        let (kind, status) = match (identifier.state, &identifier.socket) {
            (Listening, Some(socket)) => return socket.set_watched(true),
            (RequestSent, None) if Some(now) < identifier.asks_until => {
                match self.call_listener(id, false) {
                    Ok(()) => return,
                    Err(errno) => (event::UNREACHABLE, -errno.0),
                }
            }
            (RequestSent | ReplySent, _) => (event::UNREACHABLE, -Errno::ETIMEDOUT.0),
            (DisconnectSent, _) => {
                self.raise(id, event::DISCONNECTED, -Errno::ETIMEDOUT.0);
                return self.enter(id, TimeWait, Some(TIME_WAIT));
            }
            _ => (event::TIMEWAIT_EXIT, 0),
        };
        self.raise(id, kind, status);
        self.enter(id, Closed, None);
    }
}

fn with_private_data(message: &Message, param: rdma_ucm_ud_param) -> rdma_ucm_ud_param {
    let rdma_ucm_conn_param { private_data, private_data_len, .. } = message.as_received(true);
    rdma_ucm_ud_param { private_data, private_data_len, ..param }
}
