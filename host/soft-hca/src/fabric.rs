//! How adapters find each other, with no daemon and nothing left behind.
//!
//! An adapter holds its LID by binding a name in the abstract socket namespace, which the kernel
//! frees when the process ends. A peer connects to that socket to learn the owner's PID and user.
//! Through `/proc/PID/fd` it then opens the owner's segment, its wake pipe and the files behind its
//! registered memory. The owner takes no part in this.

#[allow(unsafe_code)]
pub mod broker;
pub mod claim;
mod descriptors;
#[allow(unsafe_code)]
mod files;
pub mod incoming;
pub mod link;
mod node;
pub mod pause;
#[allow(unsafe_code)]
pub mod segment;

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use parking_lot::Mutex;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::geteuid;
use rustix::rand::{GetRandomFlags, getrandom};
use verbring_abi::Errno;

pub use claim::Claim;
pub use files::PeerFile;
use link::Peer;
pub use node::Node;

pub const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Unicast LIDs run from 1 to this.
const LAST_LID: u16 = 0xbfff;
/// The most unused LIDs to warn about. There is a limit because a guest can ask for any LID.
const MOST_WARNINGS: usize = 8;

pub struct Fabric {
    /// Holds the LID.
    listener: OwnedFd,
    wake: File,
    peers: Mutex<HashMap<u16, Arc<Peer>>>,
    history: Mutex<History>,
}

/// The LIDs that need no warning.
#[derive(Default)]
struct History {
    /// LIDs that we have been in contact with. If one is unreachable, its adapter has simply ended.
    met: HashSet<u16>,
    warned: HashSet<u16>,
}

pub fn unix_socket(kind: SocketType) -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, kind, SOCKET_FLAGS, None)
}

pub fn abstract_address(name: &str) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(name.as_bytes())
}

pub fn errno(error: impl Into<io::Error>) -> Errno {
    error.into().raw_os_error().map_or(Errno::EIO, Errno)
}

fn name(lid: u16) -> String {
    format!("verbring-soft-{}-{lid}", geteuid().as_raw())
}

/// Binds a socket to the abstract name `name`, which other processes can see until it is closed.
pub fn beacon(name: &str) -> io::Result<OwnedFd> {
    let socket = unix_socket(SocketType::STREAM)?;
    net::bind(&socket, &abstract_address(name)?)?;
    Ok(socket)
}

/// The abstract socket names that begin with `prefix`, without the prefix. This reads the list of
/// all Unix sockets, so it is slow.
pub fn names_after(prefix: &str) -> io::Result<Vec<String>> {
    let sockets = fs::read("/proc/net/unix")?;
    let prefix = format!(" @{prefix}");
    let rest = |line: &str| Some(line.split_once(&prefix)?.1.to_owned());
    Ok(String::from_utf8_lossy(&sockets).lines().filter_map(rest).collect())
}

impl Fabric {
    /// Takes a free LID and publishes a node under it.
    pub fn join() -> io::Result<(Self, Node)> {
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let random = u64::from_ne_bytes(random);
        let listener = unix_socket(SocketType::STREAM)?;
        // From a random start, so that a dead adapter's LID is not reused at once.
        let start = random as u16 % LAST_LID + 1;
        for lid in (start..=LAST_LID).chain(1..start) {
            match net::bind(&listener, &abstract_address(&name(lid))?) {
                Err(rustix::io::Errno::ADDRINUSE) => continue,
                bound => bound?,
            }
            let (wake, waker) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
            let node = Node::create(&name(lid), random << 16 | u64::from(lid), waker.into())?;
            net::listen(&listener, libc::SOMAXCONN)?;
            descriptors::keep_spare();
            let peers = Mutex::default();
            let history = Mutex::default();
            return Ok((Self { listener, wake: wake.into(), peers, history }, node));
        }
        Err(io::Error::other("every LID of the software fabric is taken"))
    }

    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }

    pub fn drain_wake_fd(&self) {
        let mut bytes = [0; 256];
        while (&self.wake).read(&mut bytes).is_ok_and(|count| count == bytes.len()) {}
    }

    /// Accepts and closes the pending connections. Peers connect only to read our credentials.
    pub fn dismiss_visitors(&self) {
        for _ in 0..libc::SOMAXCONN {
            if net::accept_with(&self.listener, SocketFlags::CLOEXEC).is_err() {
                break;
            }
        }
    }

    /// The live adapter with this LID. Connects to it if it is not known yet.
    pub fn peer(&self, own: &Node, lid: u16) -> Option<Arc<Peer>> {
        let mut peers = self.peers.lock();
        if let Some(known) = peers.get(&lid).filter(|peer| peer.node.is_alive()) {
            return Some(known.clone());
        }
        let peer = visit(lid).and_then(|node| Peer::new(own, node));
        let peer = Arc::new(peer.inspect_err(|error| self.explain(lid, error)).ok()?);
        self.note_met(lid);
        peers.insert(lid, peer.clone());
        // Tell our own `progress` to start serving the new peer.
        own.segment.header.changes.fetch_add(1, Release);
        own.wake();
        Some(peer)
    }

    /// Records contact with the adapter of this LID, so that no warning is logged when it ends.
    pub fn note_met(&self, lid: u16) {
        self.history.lock().met.insert(lid);
    }

    fn explain(&self, lid: u16, error: &io::Error) {
        let History { met, warned } = &mut *self.history.lock();
        let absent = error.kind() == io::ErrorKind::ConnectionRefused;
        let expected = absent && (lid == 0 || met.contains(&lid) || warned.len() >= MOST_WARNINGS);
        if expected || !warned.insert(lid) {
            tracing::debug!(lid, %error, "no way to a software adapter");
        } else if absent {
            tracing::warn!(
                lid,
                "no software adapter has this LID. It has ended, or belongs to another user, \
                 network namespace or machine"
            );
        } else {
            tracing::warn!(lid, "cannot reach a software adapter: {error}");
        }
    }

    /// Like [`Fabric::peer`], but makes no system call for a peer that was alive a few milliseconds
    /// ago.
    pub fn recent_peer(&self, own: &Node, lid: u16) -> Option<Arc<Peer>> {
        let known =
            self.peers.lock().get(&lid).filter(|peer| peer.node.was_alive_lately()).cloned();
        known.or_else(|| self.peer(own, lid))
    }

    /// The peers that have been reached.
    pub fn peers(&self) -> Vec<Arc<Peer>> {
        self.peers.lock().values().cloned().collect()
    }

    pub fn forget(&self, peer: &Arc<Peer>) {
        self.peers.lock().retain(|_, known| !Arc::ptr_eq(known, peer));
    }

    /// Whether some adapter holds this LID, even one that cannot be reached.
    pub fn is_taken(&self, lid: u16) -> bool {
        beacon(&name(lid)).is_err()
    }
}

fn visit(lid: u16) -> io::Result<Node> {
    let probe = unix_socket(SocketType::STREAM)?;
    net::connect(&probe, &abstract_address(&name(lid))?)?;
    let hidden = || io::Error::other("it is in another PID namespace; peers must share one");
    // This fails only if the owner has no PID in our PID namespace.
    let owner = net::sockopt::socket_peercred(&probe).map_err(|_| hidden())?;
    drop(probe);
    if owner.uid != geteuid() {
        return Err(io::Error::other("its LID is held by another user"));
    }
    let folder = format!("/proc/{}/fd", owner.pid.as_raw_nonzero());
    let wanted = format!("/memfd:{} (deleted)", name(lid));
    // That process may also have the segment of a dead adapter with the same LID open, as one of
    // its own peers. Skip those.
    let node = (fs::read_dir(&folder)?.flatten())
        .filter(|entry| broker::read_link(&entry.path()).is_ok_and(|to| to.as_os_str() == &*wanted))
        .map(|entry| Node::open(&entry.path(), folder.clone().into()))
        .find(|node| node.as_ref().map_or(true, Node::is_alive))
        .unwrap_or_else(|| Err(io::ErrorKind::ConnectionRefused.into()))?;
    // The PIDs differ if the owner is in a nested PID namespace. It could not see us from there,
    // and the thread IDs in its claims would mean nothing to us.
    let same = node.segment.header.process.load(Relaxed) == owner.pid.as_raw_nonzero().get();
    if same { Ok(node) } else { Err(hidden()) }
}
