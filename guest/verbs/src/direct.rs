//! The direct path: this guest puts its sends into its peers' inboxes, and delivers from its own.
//!
//! It does only what succeeds. Anything else stays where it is, and the host is called for it.

mod connections;
#[allow(unsafe_code)]
mod keys;
mod peers;
#[allow(unsafe_code)]
mod steps;

use core::sync::atomic::Ordering::Relaxed;

use verbring_abi::direct::{AWAITING_POLLS, CONTROL_LINES, Control, Holder};
use verbring_abi::handshake::BOARD_RINGS;
use verbring_abi::ports::{EnableDirect, WakePeer};
use verbring_abi::{Errno, Line};

use crate::link::Link;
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
    control: Control,
    /// Control verbs hold this, so that the host finds the lock in the control block free.
    pub tables: Lock<Tables>,
}

#[derive(Default)]
pub(crate) struct Tables {
    pub connections: Connections,
    pub keys: Keys,
    peers: Peers,
}

/// What an empty poll has learnt.
#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    /// Some peer had news.
    pub served: bool,
    /// The host has work, and no core to do it on.
    pub needs_exit: bool,
    /// Empty polls before a wait exit, if the board's advice does not apply.
    pub patience: Option<u32>,
}

/// Both locks, for a post.
pub(crate) struct Turn<'a> {
    direct: &'a Direct,
    tables: Guard<'a, Tables>,
}

impl Direct {
    pub fn enable(link: &Link) -> Result<Self, Errno> {
        let mut memory = link.allocate(CONTROL_LINES * size_of::<Line>())?;
        Errno::check(link.call(EnableDirect { control: memory.physical })?)?;
        memory.keep_for_good();
        Ok(Self { control: Control::new(memory.lines()), tables: Lock::default() })
    }

    /// Whether there has ever been a peer.
    #[inline(always)]
    pub fn is_in_use(&self) -> bool {
        self.control.news().is_set()
    }

    /// The tables, with every peer mapped that the host has announced.
    #[inline(always)]
    fn try_tables<'a>(&'a self, link: &Link) -> Option<Guard<'a, Tables>> {
        let mut tables = link.try_lock(&self.tables)?;
        let Tables { connections, peers, .. } = &mut *tables;
        if peers.news != self.control.news().get() {
            peers.follow_news(link, self.control, connections);
        }
        Some(tables)
    }

    /// Takes the locks if they are free. That comes before a send is published, or a worker that
    /// watches the ring would race for it.
    #[inline(always)]
    pub fn begin<'a>(&'a self, link: &Link) -> Option<Turn<'a>> {
        let tables = self.try_tables(link)?;
        self.control.try_lock(Holder::Guest).then(|| Turn { direct: self, tables })
    }

    /// Looks at the peers that were busy lately, and at one of the others in turn.
    #[inline(always)]
    pub fn progress(&self, link: &Link, mut polled: Polled) -> Progress {
        let control = self.control;
        if !control.polling().is_set() {
            control.polling().set(true);
        }
        let Some(mut tables) = self.try_tables(link) else { return Progress::default() };
        let (mut served, mut needs_host, mut awaits) = (false, false, false);
        for turn in 0.. {
            let Some(peer) = tables.peers.at_turn(turn) else { break };
            awaits |= peer.awaits();
            let (index, has_news) = (peer.index, peer.has_news());
            if has_news {
                served = true;
                needs_host |= self.serve(link, &tables, peer, &mut polled) == Err(Stop::Host);
                tables.peers.warm(index);
            }
            tables.peers.note_look(index, has_news);
        }
        tables.peers.end_poll();
        let patience = control.patience().position();
        let quiet = !tables.peers.is_empty() && control.is_quiet();
        let patience =
            quiet.then_some(if awaits { patience.min(AWAITING_POLLS) } else { patience });
        Progress { served, needs_exit: needs_host && self.call_host(link), patience }
    }

    #[inline(never)]
    fn serve(
        &self,
        link: &Link,
        tables: &Tables,
        peer: &Peer,
        polled: &mut Polled,
    ) -> Result<(), Stop> {
        // The host may have it for as long as its copies take.
        if !self.control.try_lock(Holder::Guest) {
            return Err(Stop::Host);
        }
        let mut steps = Steps::new(link, self.control, tables, peer);
        // Looking for a second message costs a cache miss, which a lone one should not wait for.
        let outcome = steps.serve(polled, if peer.is_streaming { TURN } else { 1 });
        self.control.unlock();
        notify(link, peer, &steps);
        outcome
    }

    /// Has the host look at what was left for it. Returns whether that takes a wait exit.
    #[cold]
    fn call_host(&self, link: &Link) -> bool {
        self.control.call().set(true);
        let crowded = link.boards[0].patience().crowded;
        // Any mark makes the first worker go round once more.
        if !crowded && link.boards[0].mark(BOARD_RINGS - 1) {
            link.ring_doorbell();
        }
        crowded
    }

    /// Takes a connection up.
    pub fn add(&self, link: &Link, connection: Connection) {
        let Tables { connections, peers, .. } = &mut *link.lock(&self.tables);
        if let Some(old) = connections.remove(connection.number) {
            peers.forget(&old);
        }
        peers.introduce(connections.insert(connection));
    }

    /// Comes before the rings of a queue pair are freed.
    pub fn remove(&self, link: &Link, number: u32) {
        let Tables { connections, peers, .. } = &mut *link.lock(&self.tables);
        if let Some(old) = connections.remove(number) {
            peers.forget(&old);
        }
    }
}

impl Turn<'_> {
    /// Starts the sends that the queue pair has published. Returns false if the host must be told
    /// of its ring.
    #[inline]
    pub fn send(self, link: &Link, number: u32) -> bool {
        let Self { direct: Direct { control, .. }, mut tables } = self;
        let connection = tables.connections.get(number);
        let Some((connection, peer)) =
            connection.and_then(|its| Some((its, tables.peers.of(its)?)))
        else {
            control.unlock();
            return false;
        };
        let mut steps = Steps::new(link, *control, &tables, peer);
        let started = steps.start(connection);
        control.unlock();
        notify(link, peer, &steps);
        let index = peer.index;
        tables.peers.warm(index);
        started
    }

    /// Frees the locks after a post that published nothing.
    pub fn cancel(self) {
        self.direct.control.unlock();
    }
}

/// Wakes the peer's host, unless its guest polls for all the queue pairs that have news.
#[inline(always)]
fn notify(link: &Link, peer: &Peer, steps: &Steps) {
    // A fence would keep every delivery waiting for the acknowledgement's line. A host that awaits
    // acknowledgements looks again by itself, so missing its hint by nanoseconds only delays it.
    let hint = if steps.sent_to == 0 { peer.outbox.hint() } else { peer.outbox.hint_after_news() };
    if (steps.sent_to | steps.acknowledged) & !hint != 0 {
        wake(link, peer);
    }
}

#[cold]
fn wake(link: &Link, peer: &Peer) {
    // The peer may be asleep for good, so this must not fail. A mailbox comes free in time.
    while link.call(WakePeer { peer: peer.number }).is_err() {
        link.platform.relax();
    }
    link.progressed.store(true, Relaxed);
}
