//! The sockets between connection managers, and waiting for them. None of them ever blocks.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketType};
use rustix::process::geteuid;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use zerocopy::{FromZeros, IntoBytes};

use super::message::Message;
use crate::fabric::{SOCKET_FLAGS, abstract_address, unix_socket};

/// How many sockets are served in one go.
const BATCH: usize = 32;
/// The timer's epoll token. No identifier has this number.
const TIMER: u32 = 0;

/// An epoll instance over all of a manager's sockets and its one timer.
pub struct Watcher {
    epoll: Arc<OwnedFd>,
    timer: OwnedFd,
    alarm: Option<Instant>,
}

impl Watcher {
    pub fn new() -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        epoll::add(&epoll, &timer, EventData::new_u64(TIMER.into()), EventFlags::IN)?;
        Ok(Self { epoll, timer, alarm: None })
    }

    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Makes the timer go off at `deadline`, unless it will earlier.
    pub fn wake_by(&mut self, deadline: Instant) {
        if self.alarm.is_some_and(|alarm| alarm <= deadline) {
            return;
        }
        self.alarm = Some(deadline);
        // Zero would stop the timer.
        let left = deadline.saturating_duration_since(Instant::now()) + Duration::from_nanos(1);
        let it_value = left.try_into().expect("a deadline is minutes away");
        let once = Itimerspec { it_value, it_interval: Timespec::default() };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).expect("a valid timer");
    }

    /// Up to `BATCH` ready sources: the identifier of each readable socket, and `None` if the
    /// timer has expired.
    pub fn ready(&mut self) -> Vec<Option<u32>> {
        let mut room = [MaybeUninit::uninit(); BATCH];
        let waited = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default()));
        let Ok((events, _)) = waited else { return Vec::new() };
        let ids = events.iter().map(|event| event.data.u64() as u32);
        let ready = Vec::from_iter(ids.map(|id| (id != TIMER).then_some(id)));
        if ready.contains(&None) {
            let _ = rustix::io::read(&self.timer, &mut [0; 8]);
            self.alarm = None;
        }
        ready
    }

    pub fn watch(&self, socket: OwnedFd, id: u32) -> rustix::io::Result<Socket> {
        epoll::add(&self.epoll, &socket, EventData::new_u64(id.into()), EventFlags::IN)?;
        Ok(Socket { socket, epoll: self.epoll.clone(), id })
    }
}

pub fn listen(name: &str) -> rustix::io::Result<OwnedFd> {
    let socket = unix_socket(SocketType::SEQPACKET)?;
    net::bind(&socket, &abstract_address(name)?)?;
    net::listen(&socket, libc::SOMAXCONN).map(|()| socket)
}

/// Fails with `ECONNREFUSED` if no guest of this user listens, and with `EAGAIN` if the listener's
/// backlog is full.
pub fn connect(name: &str) -> rustix::io::Result<OwnedFd> {
    let socket = unix_socket(SocketType::SEQPACKET)?;
    net::connect(&socket, &abstract_address(name)?)?;
    of_this_user(socket).ok_or(Errno::CONNREFUSED)
}

/// Returns the socket only if its peer runs as this user. Abstract names have no permissions, so
/// any user can bind or connect to one, whichever UID it contains.
fn of_this_user(socket: OwnedFd) -> Option<OwnedFd> {
    let is_ours = net::sockopt::socket_peercred(&socket).is_ok_and(|peer| peer.uid == geteuid());
    if !is_ours {
        tracing::debug!("a process of another user or PID namespace is turned away");
    }
    is_ours.then_some(socket)
}

/// The result of reading from a connection.
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum News {
    Nothing,
    Message(Message),
    /// The peer has closed the connection, or has sent something that is not a message.
    End,
}

/// A socket that is being watched.
pub struct Socket {
    socket: OwnedFd,
    epoll: Arc<OwnedFd>,
    id: u32,
}

impl Socket {
    /// Accepts a listener's next connection. Returns `None` if that came from another user.
    pub fn accept(&self) -> rustix::io::Result<Option<OwnedFd>> {
        net::accept_with(&self.socket, SOCKET_FLAGS).map(of_this_user)
    }

    /// Stops or resumes watching a listener.
    pub fn set_watched(&self, is_watched: bool) {
        let flags = if is_watched { EventFlags::IN } else { EventFlags::empty() };
        let _ = epoll::modify(&self.epoll, &self.socket, EventData::new_u64(self.id.into()), flags);
    }

    /// Sends a message. A connection's few messages always fit in the socket's buffer, so a failure
    /// means that the peer is gone or will never read. The socket is then shut down, and a later
    /// `receive` reports the end.
    pub fn send(&self, message: &Message) {
        if net::send(&self.socket, message.as_bytes(), SendFlags::NOSIGNAL).is_err() {
            let _ = net::shutdown(&self.socket, net::Shutdown::Both);
        }
    }

    pub fn receive(&self) -> News {
        let mut message = Message::new_zeroed();
        match net::recv(&self.socket, message.as_mut_bytes(), RecvFlags::TRUNC) {
            Ok((_, len)) if len == size_of::<Message>() => News::Message(message),
            // If the peer closes without reading all our messages, we get `ECONNRESET` first. Its
            // last messages can still be read afterwards.
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => News::Nothing,
            _ => News::End,
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Closing is not enough, because a child between fork and exec may hold a copy of the
        // descriptor.
        let _ = epoll::delete(&self.epoll, &self.socket);
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
    }
}
