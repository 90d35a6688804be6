//! The peers whose inboxes are mapped, and the order in which polls look at them.
//!
//! There is no shared bitmap of the peers that have sent something, because one peer could then
//! erase another's bit. Instead every poll checks the *hot* peers, which were busy lately, and one
//! *cold* peer, in rotation.

use alloc::sync::Arc;
use alloc::vec::Vec;

use verbring_abi::direct::{Control, LinkRecord};
use verbring_abi::inbox::{INBOX_LINES, Inbox};
use verbring_abi::ports::{MapPeer, Mapped, UnmapPeer};
use verbring_abi::{Held, Line};

use super::connections::{Connection, Connections};
use crate::host::Host;
use crate::platform::Shared;

/// A poll looks at up to this many peers that were busy lately, and at one of the others.
const HOT: usize = 8;
/// A hot peer cools when it has had no traffic during this many polls.
const COOLING_POLLS: u32 = 1 << 12;
const PAGE: usize = 4096;
/// The allocation for both inboxes, with a spare page so that they can be aligned to a page.
const MEMORY: usize = 2 * INBOX_LINES * size_of::<Line>() + PAGE;

pub(super) struct Peer {
    pub index: usize,
    pub number: u32,
    pub lid: u16,
    pub record: Held<LinkRecord>,
    pub inbox: Held<Inbox>,
    pub outbox: Held<Inbox>,
    /// The queue pairs that are connected to it.
    pub connections: Vec<u32>,
    /// Whether to expect several messages: it had one or an ACK at the last check, or it is cold.
    pub is_streaming: bool,
    is_hot: bool,
    /// It has had traffic since the hot peers were last reviewed.
    was_busy: bool,
    memory: Arc<Shared>,
}

#[derive(Default)]
pub(super) struct Peers {
    /// The value of the control block's `news` word when peers were last mapped and unmapped.
    pub news: u64,
    all: Vec<Peer>,
    /// Indices of `all`.
    hot: Vec<usize>,
    next_to_cool: usize,
    next_cold: usize,
    polls: u32,
    /// Memory left over from the last `MapPeer` call, which failed. The next call reuses it.
    spare: Option<Shared>,
}

impl Peer {
    /// Whether somebody waits for its acknowledgements.
    #[inline(always)]
    pub fn awaits(&self) -> bool {
        self.record.awaited().get() > self.record.settled().get() || self.record.blocked().is_set()
    }

    /// Whether awaited ACKs have arrived. The ACK word is read only when some are awaited, since
    /// each read takes its cache line away from the peer.
    #[inline(always)]
    pub fn has_wanted_acks(&self) -> bool {
        self.awaits() && self.outbox.acknowledged() != self.record.settled().get()
    }

    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.inbox.has_message(self.record.read().get()) | self.has_wanted_acks()
    }

    /// Whether the host still lets the guest use this link.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.record.peer().get() == u64::from(self.number)
    }
}

impl Peers {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    #[inline(always)]
    pub fn of(&self, connection: &Connection) -> Option<&Peer> {
        self.all.get(connection.peer?)
    }

    /// The peer to check at step `turn` of a poll: first the hot ones, and then one cold one.
    #[inline(always)]
    pub fn at_turn(&self, turn: usize) -> Option<&Peer> {
        match self.hot.get(turn) {
            Some(index) => self.all.get(*index),
            None => {
                self.all.get(self.next_cold).filter(|peer| turn == self.hot.len() && !peer.is_hot)
            }
        }
    }

    /// Moves on to the next cold peer, and now and then lets idle peers cool.
    #[inline(always)]
    pub fn end_poll(&mut self) {
        self.next_cold = if self.next_cold + 1 < self.all.len() { self.next_cold + 1 } else { 0 };
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(COOLING_POLLS) {
            self.cool_idle_peers();
        }
    }

    #[cold]
    fn cool_idle_peers(&mut self) {
        self.hot.retain(|index| {
            let peer = &mut self.all[*index];
            peer.is_hot = core::mem::take(&mut peer.was_busy) || peer.awaits();
            peer.is_hot
        });
    }

    #[inline(always)]
    pub fn note_look(&mut self, index: usize, had_news: bool) {
        let peer = &mut self.all[index];
        // A cold peer is seldom checked, so it may have many messages waiting.
        peer.is_streaming = had_news || !peer.is_hot;
    }

    /// Makes a peer hot, so that every poll checks it for a while.
    #[inline(always)]
    pub fn warm(&mut self, index: usize) {
        let peer = &mut self.all[index];
        peer.was_busy = true;
        if !core::mem::replace(&mut peer.is_hot, true) {
            self.make_room_for(index);
        }
    }

    #[cold]
    fn make_room_for(&mut self, index: usize) {
        if self.hot.len() < HOT {
            return self.hot.push(index);
        }
        self.next_to_cool = (self.next_to_cool + 1) % HOT;
        let cooled = core::mem::replace(&mut self.hot[self.next_to_cool], index);
        self.all[cooled].is_hot = false;
    }

    pub fn introduce(&mut self, connection: &mut Connection) {
        connection.peer = self.all.iter().position(|peer| peer.number == connection.peer_number());
        if let Some(index) = connection.peer {
            self.all[index].connections.push(connection.number);
        }
    }

    pub fn forget(&mut self, connection: &Connection) {
        if let Some(index) = connection.peer {
            self.all[index].connections.retain(|number| *number != connection.number);
        }
    }

    /// Unmaps the peers that the host has taken back, and maps those that are new.
    #[cold]
    pub fn follow_news(
        &mut self,
        host: &Host,
        control: &Held<Control>,
        connections: &mut Connections,
    ) {
        self.news = control.news().get();
        for closed in self.all.extract_if(.., |peer| !peer.is_open()) {
            if host.call(UnmapPeer { peer: closed.number }) != Ok(0) {
                closed.memory.keep_for_good();
            }
        }
        // If there is no memory, the host goes on serving the peer. The next change of `news`
        // brings another try.
        while let Some(memory) = self.spare.take().or_else(|| host.allocate(MEMORY).ok()) {
            let skipped = memory.physical.next_multiple_of(PAGE as u64) - memory.physical;
            let Ok(Mapped { errno: 0, peer: number, link: index, lid }) =
                host.call(MapPeer { address: memory.physical + skipped })
            else {
                self.spare = Some(memory);
                break;
            };
            let memory = Arc::new(memory);
            let lines = memory.clone().lines();
            let inbox_at = |start| lines.map(|lines| Inbox::new(&lines[start..][..INBOX_LINES]));
            let first = skipped as usize / size_of::<Line>();
            self.all.push(Peer {
                index: 0,
                number,
                lid: lid as u16,
                record: control.map(|control| control.link(index as usize)),
                inbox: inbox_at(first),
                outbox: inbox_at(first + INBOX_LINES),
                connections: Vec::new(),
                is_streaming: false,
                is_hot: false,
                was_busy: false,
                memory,
            });
        }
        self.hot.clear();
        for (index, peer) in self.all.iter_mut().enumerate() {
            peer.index = index;
            peer.is_hot = false;
            peer.connections.clear();
        }
        connections.iter_mut().for_each(|connection| self.introduce(connection));
    }
}

impl Drop for Peers {
    /// Leaks the inboxes, since the host keeps them mapped for as long as the device lives.
    fn drop(&mut self) {
        self.all.iter().for_each(|peer| peer.memory.keep_for_good());
    }
}
