//! Waiting for gdb, and the connection to it. Whoever connects controls the guest, and through it
//! the user's files, so only the same user and root are let in.

use std::fmt;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};
use rustix::process::geteuid;

/// Where to wait for gdb.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GdbAddress {
    /// A TCP port of 127.0.0.1. Zero asks for a free one.
    Port(u16),
    /// A Unix socket.
    Path(PathBuf),
}

impl FromStr for GdbAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // gdb would take a name with a colon for a host and a port.
        if text.contains(':') {
            Err("give a port number alone, which is bound on 127.0.0.1, or the path of a socket")
        } else if text.bytes().all(|byte| byte.is_ascii_digit()) {
            text.parse().map(Self::Port).or(Err("a port is a number up to 65535"))
        } else {
            Ok(Self::Path(text.into()))
        }
    }
}

impl fmt::Display for GdbAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(port) => write!(f, "port {port}"),
            Self::Path(path) => write!(f, "{path:?}"),
        }
    }
}

/// A socket that gdb can connect to. A Unix socket is removed when this is dropped.
#[derive(Debug)]
pub struct GdbListener(Listener);

#[derive(Debug)]
enum Listener {
    Tcp(TcpListener, SocketAddr),
    Unix(UnixListener, PathBuf),
}

impl GdbListener {
    /// Starts to listen. If the path exists, this fails, unless it is a socket on which nobody
    /// listens. Such a socket is replaced.
    pub fn bind(address: &GdbAddress) -> io::Result<Self> {
        match address {
            GdbAddress::Port(port) => {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, *port))?;
                let address = listener.local_addr()?;
                Ok(Self(Listener::Tcp(listener, address)))
            }
            GdbAddress::Path(path) => {
                if is_abandoned_socket(path) {
                    fs::remove_file(path)?;
                }
                let listener = Self(Listener::Unix(UnixListener::bind(path)?, path.clone()));
                fs::set_permissions(path, Permissions::from_mode(0o600))?;
                Ok(listener)
            }
        }
    }

    /// The argument for gdb's `target remote` command.
    pub fn target(&self) -> String {
        match &self.0 {
            Listener::Tcp(_, address) => address.to_string(),
            Listener::Unix(_, path) => path.display().to_string(),
        }
    }

    /// Waits until this user or root connects and sends at least one byte.
    pub(super) fn accept(self) -> io::Result<Connection> {
        loop {
            let (socket, user): (OwnedFd, _) = match &self.0 {
                Listener::Tcp(listener, own) => {
                    let (stream, peer) = listener.accept()?;
                    stream.set_nodelay(true)?;
                    (stream.into(), tcp_owner(&fs::read_to_string("/proc/net/tcp")?, peer, *own))
                }
                Listener::Unix(listener, _) => {
                    let (stream, _) = listener.accept()?;
                    let user = sockopt::socket_peercred(&stream)?.uid.as_raw();
                    (stream.into(), Some(user))
                }
            };
            if user != Some(geteuid().as_raw()) && user != Some(0) {
                tracing::warn!("refused a connection to the gdb port that is not this user's");
                continue;
            }
            // Skip a connection that closes without sending anything. Another runner makes one when
            // it tests whether this socket is abandoned.
            if let Ok((1, _)) = retry_on_intr(|| recv(&socket, &mut [0], RecvFlags::PEEK)) {
                return Ok(Connection { socket, unsent: Vec::new(), is_muted: false });
            }
        }
    }
}

impl Drop for GdbListener {
    fn drop(&mut self) {
        if let Listener::Unix(_, path) = &self.0 {
            let _ = fs::remove_file(path);
        }
    }
}

/// Whether `path` is a socket that a killed runner has left behind.
fn is_abandoned_socket(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|status| status.file_type().is_socket())
        && UnixStream::connect(path)
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

/// The user whose socket at `from` is connected to `to`, according to `/proc/net/tcp`.
fn tcp_owner(table: &str, from: SocketAddr, to: SocketAddr) -> Option<u32> {
    // Match only established connections. The table lists a closed socket as root's, which would
    // let its real owner in.
    const ESTABLISHED: &str = "01";
    let as_listed = |address| match address {
        SocketAddr::V4(address) => {
            format!("{:08X}:{:04X}", u32::from_ne_bytes(address.ip().octets()), address.port())
        }
        SocketAddr::V6(_) => String::new(),
    };
    let wanted = [&as_listed(from), &as_listed(to), ESTABLISHED];
    table.lines().find_map(|line| {
        let fields = Vec::from_iter(line.split_whitespace());
        if *fields.get(1..4)? == wanted { fields.get(7)?.parse().ok() } else { None }
    })
}

/// The connection to gdb. `gdbstub` writes byte by byte, so this buffers the bytes until it
/// flushes.
pub struct Connection {
    socket: OwnedFd,
    unsent: Vec<u8>,
    /// While this is set, what `gdbstub` writes is thrown away.
    pub is_muted: bool,
}

impl Connection {
    /// Waits for some bytes, and fails once gdb has hung up.
    pub fn receive(&self) -> io::Result<Vec<u8>> {
        let mut bytes = [0; 4096];
        match retry_on_intr(|| recv(&self.socket, &mut bytes, RecvFlags::empty()))? {
            (0, _) => Err(ErrorKind::UnexpectedEof.into()),
            (len, _) => Ok(bytes[..len].to_vec()),
        }
    }

    /// Frames and sends a packet that `gdbstub` cannot produce.
    pub fn send_packet(&mut self, body: &str) -> io::Result<()> {
        let checksum = body.bytes().fold(0, u8::wrapping_add);
        self.unsent.extend(format!("${body}#{checksum:02x}").bytes());
        gdbstub::conn::Connection::flush(self)
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl gdbstub::conn::Connection for Connection {
    type Error = io::Error;

    fn write(&mut self, byte: u8) -> io::Result<()> {
        if !self.is_muted {
            self.unsent.push(byte);
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            let sent = retry_on_intr(|| send(&self.socket, &self.unsent, SendFlags::NOSIGNAL))?;
            self.unsent.drain(..sent);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_port_or_a_path_and_never_a_host() {
        assert_eq!("1234".parse(), Ok(GdbAddress::Port(1234)));
        assert_eq!("./1234".parse(), Ok(GdbAddress::Path("./1234".into())));
        for refused in ["", "65536", ":1234", "0.0.0.0:1234"] {
            assert!(refused.parse::<GdbAddress>().is_err(), "{refused}");
        }
    }

    #[test]
    fn only_the_open_socket_of_the_peer_names_its_owner() {
        let table = "\
            sl local_address rem_address st tx_queue:rx_queue tr:when retrnsmt uid\n\
            0: 0100007F:04D2 0100007F:9000 01 00000000:00000000 00:00000000 00000000 1000\n\
            1: 0100007F:9000 0100007F:04D2 01 00000000:00000000 00:00000000 00000000 1001\n\
            2: 0100007F:9001 0100007F:04D2 05 00000000:00000000 03:00000000 00000000 0\n";
        let local = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        assert_eq!(tcp_owner(table, local(0x9000), local(1234)), Some(1001));
        assert_eq!(tcp_owner(table, local(0x9001), local(1234)), None);
    }
}
