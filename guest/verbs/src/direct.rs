//! The direct path: this guest puts its sends into its peers' inboxes, and delivers from its own.
//!
//! The guest handles only operations that succeed. It leaves any other in its ring or inbox, and
//! notifies the host, which deals with retries and errors.

mod connections;
#[allow(unsafe_code)]
mod keys;
mod peers;
#[allow(unsafe_code)]
mod steps;

use alloc::sync::Arc;
use core::sync::atomic::Ordering::Relaxed;

use verbring_abi::direct::{AWAITING_POLLS, CONTROL_LINES, Control, Holder};
use verbring_abi::handshake::BOARD_RINGS;
use verbring_abi::ports::{EnableDirect, WakePeer};
use verbring_abi::{Errno, Held, Line};

use crate::host::Host;
use crate::lock::{Guard, Lock};
pub(crate) use connections::Connection;
use connections::Connections;
pub(crate) use keys::Key;
use keys::Keys;
use peers::{Peer, Peers};
pub(crate) use steps::Polled;
use steps::{Steps, Stop};

/// The most messages that one poll delivers from one peer.
const TURN: usize = 32;

pub(crate) struct Direct {
    control: Held<Control>,
    /// Control verbs hold this lock too, so that no other thread can take the control block's lock
    /// while the host needs it.
    pub tables: Lock<Tables>,
}

#[derive(Default)]
pub(crate) struct Tables {
    pub connections: Connections,
    pub keys: Keys,
    peers: Peers,
}

/// The result of running the direct path from a poll that found its CQ empty.
#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    /// Some peer had a new message or an awaited ACK.
    pub served: bool,
    /// Work was left for the host, which is short of cores, so the guest should make a wait exit.
    pub needs_exit: bool,
    /// Empty polls before a wait exit, if the board's advice does not apply.
    pub patience: Option<u32>,
}

/// The two locks that a post on the direct path holds: the tables' and the control block's.
pub(crate) struct Turn<'a> {
    direct: &'a Direct,
    tables: Guard<'a, Tables>,
}

impl Direct {
    pub fn enable(host: &Host) -> Result<Self, Errno> {
        let memory = host.allocate(CONTROL_LINES * size_of::<Line>())?;
        Errno::check(host.call(EnableDirect { control: memory.physical })?)?;
        memory.keep_for_good();
        Ok(Self { control: Arc::new(memory).lines().map(Control::new), tables: Lock::default() })
    }

    /// Whether there has ever been a peer.
    #[inline(always)]
    pub fn is_in_use(&self) -> bool {
        self.control.news().is_set()
    }

    /// Tries to lock the tables, and first maps or unmaps any peers that the host has announced.
    #[inline(always)]
    fn try_tables<'a>(&'a self, host: &Host) -> Option<Guard<'a, Tables>> {
        let mut tables = host.try_lock(&self.tables)?;
        let Tables { connections, peers, .. } = &mut *tables;
        if peers.news != self.control.news().get() {
            peers.follow_news(host, &self.control, connections);
        }
        Some(tables)
    }

    /// Takes both locks if they are free. Call this before publishing the WQE, or a worker that
    /// watches the ring would race with the guest to send it.
    #[inline(always)]
    pub fn begin<'a>(&'a self, host: &Host) -> Option<Turn<'a>> {
        let tables = self.try_tables(host)?;
        self.control.try_lock(Holder::Guest).then(|| Turn { direct: self, tables })
    }

    /// Checks for messages and ACKs from the peers that were busy lately, and from one of the other
    /// peers, in rotation.
    #[inline(always)]
    pub fn progress(&self, host: &Host, mut polled: Polled) -> Progress {
        let control = &*self.control;
        if !control.polling().is_set() {
            control.polling().set(true);
        }
        let Some(mut tables) = self.try_tables(host) else { return Progress::default() };
        let mut served = false;
        let mut needs_host = false;
        let mut awaits = false;
        for turn in 0.. {
            let Some(peer) = tables.peers.at_turn(turn) else { break };
            awaits |= peer.awaits();
            let index = peer.index;
            let has_news = peer.has_news();
            if has_news {
                served = true;
                needs_host |= self.serve(host, &tables, peer, &mut polled) == Err(Stop::Host);
                tables.peers.warm(index);
            }
            tables.peers.note_look(index, has_news);
        }
        tables.peers.end_poll();
        let patience = control.patience().position();
        let quiet = !tables.peers.is_empty() && control.is_quiet();
        let patience =
            quiet.then_some(if awaits { patience.min(AWAITING_POLLS) } else { patience });
        Progress { served, needs_exit: needs_host && self.call_host(host), patience }
    }

    #[inline(never)]
    fn serve(
        &self,
        host: &Host,
        tables: &Tables,
        peer: &Peer,
        polled: &mut Polled,
    ) -> Result<(), Stop> {
        // Do not spin: the host may hold the lock for as long as its copies take.
        if !self.control.try_lock(Holder::Guest) {
            return Err(Stop::Host);
        }
        let mut steps = Steps::new(host, &self.control, tables, peer);
        // Checking for a second message costs a cache miss. Skip that unless the peer is streaming,
        // so that a lone message is not delayed.
        let outcome = steps.serve(polled, if peer.is_streaming { TURN } else { 1 });
        self.control.unlock();
        notify(host, peer, &steps);
        outcome
    }

    /// Asks the host to handle what the guest has left for it. Returns true if cores are short, in
    /// which case the caller must make a wait exit.
    #[cold]
    fn call_host(&self, host: &Host) -> bool {
        self.control.call().set(true);
        let crowded = host.boards[0].patience().crowded;
        // Any mark will do: it makes the first worker run its loop once more.
        if !crowded && host.boards[0].mark(BOARD_RINGS - 1) {
            host.ring_doorbell();
        }
        crowded
    }

    /// Puts a connection on the direct path.
    pub fn add(&self, host: &Host, connection: Connection) {
        let Tables { connections, peers, .. } = &mut *host.lock(&self.tables);
        if let Some(old) = connections.remove(connection.number) {
            peers.forget(&old);
        }
        peers.introduce(connections.insert(connection));
    }

    /// Takes a queue pair off the direct path. Call this before freeing its rings.
    pub fn remove(&self, host: &Host, number: u32) {
        let Tables { connections, peers, .. } = &mut *host.lock(&self.tables);
        if let Some(old) = connections.remove(number) {
            peers.forget(&old);
        }
    }
}

impl Turn<'_> {
    /// Starts the sends that queue pair `number` has published, and releases both locks. Returns
    /// false if the caller must notify the worker, as after an ordinary post.
    #[inline]
    pub fn send(self, host: &Host, number: u32) -> bool {
        let Self { direct: Direct { control, .. }, mut tables } = self;
        let connection = tables.connections.get(number);
        let Some((connection, peer)) =
            connection.and_then(|its| Some((its, tables.peers.of(its)?)))
        else {
            control.unlock();
            return false;
        };
        let mut steps = Steps::new(host, control, &tables, peer);
        let started = steps.start(connection);
        control.unlock();
        notify(host, peer, &steps);
        let index = peer.index;
        tables.peers.warm(index);
        started
    }

    /// Frees the locks after a post that published nothing.
    pub fn cancel(self) {
        self.direct.control.unlock();
    }
}

/// Wakes the peer's host, unless the peer's guest polls for every queue pair that has just been
/// sent a message or an ACK.
#[inline(always)]
fn notify(host: &Host, peer: &Peer, steps: &Steps) {
    // After a send, fence before reading the hint. After only ACKs, skip the fence, which would
    // stall every delivery until the ACK's cache line is ours. A host that is waiting for ACKs
    // checks again on a timer, so reading a stale hint only delays it.
    let hint = if steps.sent_to == 0 { peer.outbox.hint() } else { peer.outbox.hint_after_news() };
    if (steps.sent_to | steps.acknowledged) & !hint != 0 {
        wake(host, peer);
    }
}

#[cold]
fn wake(host: &Host, peer: &Peer) {
    // Without this call the peer might never wake, so retry. It fails only if there is no mailbox,
    // and one will come free.
    while host.call(WakePeer { peer: peer.number }).is_err() {
        host.platform.relax();
    }
    host.progressed.store(true, Relaxed);
}
