//! What a guest and its host share so that either can carry messages between guests.
//!
//! The guest does only what succeeds, and leaves everything else in place for the host. So the
//! cursors of queues and inboxes lie in guest memory, and belong to whoever holds the guest's one
//! lock. The host only ever tries that lock, and bounds every cursor that it reads.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::memory::Lines;
use crate::ring::Ring;
use crate::sync::{AtomicU64, fence};

/// How many peers a guest can have mapped.
pub const MAX_LINKS: usize = 1024;
/// How many keys have a bit in the control block.
pub const MAX_KEYS: usize = 1 << 18;
/// The size of the control block.
pub const CONTROL_LINES: usize = KEYS_LINE + MAX_KEYS / 512;

/// The most empty polls before a wait exit, for a guest that waits for an acknowledgement.
pub const AWAITING_POLLS: u32 = 1 << 11;

const LINKS_LINE: usize = 8;
const KEYS_LINE: usize = LINKS_LINE + MAX_LINKS;

/// A word of a record. The lock orders its accesses, or nothing needs to.
#[derive(Clone, Copy)]
pub struct Field<'a>(&'a AtomicU64);

impl Field<'_> {
    /// The value.
    #[inline(always)]
    pub fn get(self) -> u64 {
        self.0.load(Relaxed)
    }

    /// The value of a field that holds a ring's position.
    #[inline(always)]
    pub fn position(self) -> u32 {
        self.get() as u32
    }

    /// Whether it is not zero.
    #[inline(always)]
    pub fn is_set(self) -> bool {
        self.get() != 0
    }

    /// Replaces the value.
    #[inline(always)]
    pub fn set(self, value: impl Into<u64>) {
        self.0.store(value.into(), Relaxed);
    }

    /// Adds to the value. Only one may do so at a time.
    #[inline(always)]
    pub fn add(self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    /// Clears it, and returns whether it was set.
    #[inline(always)]
    pub fn take(self) -> bool {
        self.is_set() && self.0.swap(0, Relaxed) != 0
    }
}

/// Declares a record's fields, each by its line and its word.
macro_rules! fields {
    ($record:ident { $($(#[$doc:meta])* $name:ident = $line:literal, $word:literal;)* }) => {
        impl $record {$(
            $(#[$doc])*
            #[inline(always)]
            pub fn $name(&self) -> Field<'_> {
                Field(&self.0[$line].0[$word])
            }
        )*}
    };
}

/// Who holds the lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// One of the guest's threads.
    Guest = 1,
    /// Any number of the host's.
    Host = 2,
}

/// The guest's control block, which starts out zeroed.
#[derive(Clone, Copy)]
pub struct Control(Lines);

fields!(Control {
    /// How many sends the guest has put into inboxes.
    sent = 0, 1;
    /// How many messages it has delivered.
    received = 0, 2;
    /// Set by the guest whenever it polls, and cleared by the host.
    polling = 2, 0;
    /// Set by the guest when it has left something for the host, which clears it.
    call = 2, 1;
    /// The guest's own [hint](crate::inbox::Inbox::hint). It leaves other queue pairs to the host.
    hint = 4, 0;
    /// Changes when there is a peer to map or to unmap.
    news = 4, 1;
    /// Empty polls before a wait exit, in place of the board's advice while the host is quiet.
    patience = 4, 2;
    /// Set while the host has work that a wait exit would speed up.
    busy = 4, 3;
    /// How many workers are awake. While any is, it may have lost its core to the guest.
    awake = 4, 4;
});

impl Control {
    /// Lays a control block over `lines`, normally [`CONTROL_LINES`] of them.
    pub fn new(lines: Lines) -> Self {
        Self(lines)
    }

    #[inline(always)]
    fn lock_word(&self) -> &AtomicU64 {
        &self.0[0].0[0]
    }

    /// Takes the lock if it is free.
    #[inline(always)]
    #[must_use]
    pub fn try_lock(&self, holder: Holder) -> bool {
        // Pairs with `unlock`: the cursors are as the last holder left them.
        self.lock_word().compare_exchange(0, holder as u64, Acquire, Relaxed).is_ok()
    }

    /// Frees the lock.
    #[inline(always)]
    pub fn unlock(&self) {
        self.lock_word().store(0, Release);
    }

    /// Host, after [`Control::set_key`] has taken a key away: whether the guest may be using it.
    pub fn is_held_by_guest(&self) -> bool {
        self.lock_word().load(Relaxed) == Holder::Guest as u64
    }

    /// Whether the host has nothing under way, so that the guest finds all its news by polling.
    #[inline(always)]
    pub fn is_quiet(&self) -> bool {
        self.busy().get() | self.awake().get() == 0
    }

    /// The record of the link with this index. Panics unless that is below [`MAX_LINKS`].
    pub fn link(&self, index: usize) -> LinkRecord {
        assert!(index < MAX_LINKS);
        LinkRecord(self.0.split_at(LINKS_LINE + index).1.split_at(1).0)
    }

    #[inline(always)]
    fn key_bit(&self, key: u32) -> (&AtomicU64, u64) {
        let index = key_index(key);
        (&self.0[KEYS_LINE + index / 512].0[index / 64 % 8], 1 << (index % 64))
    }

    /// Guest, with the lock: whether it may copy through its own addresses for this local key.
    #[inline(always)]
    pub fn has_key(&self, key: u32) -> bool {
        let (word, bit) = self.key_bit(key);
        word.load(Relaxed) & bit != 0
    }

    /// Host: allows or forbids that. Only one thread may do so at a time.
    pub fn set_key(&self, key: u32, allowed: bool) {
        let (word, bit) = self.key_bit(key);
        word.store(word.load(Relaxed) & !bit | if allowed { bit } else { 0 }, Relaxed);
        // The guest's locked instruction is the other fence: it sees the bit, or we see its lock.
        fence(SeqCst); // Not modelled: loom does not take a locked instruction for a fence.
    }
}

/// Which bit of the control block stands for a local key. No two living keys share one.
#[inline(always)]
pub fn key_index(key: u32) -> usize {
    (key >> 8) as usize % MAX_KEYS
}

/// The cursors in the two inboxes that join a guest to one peer.
#[derive(Clone, Copy)]
pub struct LinkRecord(Lines);

fields!(LinkRecord {
    /// The peer's number, which the host replaces with zero when it takes the link back.
    peer = 0, 0;
    /// The position of the next message to the peer.
    written = 0, 1;
    /// Every message to the peer before this position is acknowledged, and has completed.
    settled = 0, 2;
    /// Somebody waits for the acknowledgements up to this position.
    awaited = 0, 3;
    /// Set while a request waits for acknowledgements, or for the room that they bring.
    blocked = 0, 4;
    /// The position of the next message from the peer.
    read = 0, 5;
});

impl LinkRecord {
    /// Lays a record over one line.
    pub fn new(line: Lines) -> Self {
        Self(line)
    }
}

/// A queue pair's state, in the header of its send ring.
#[derive(Clone, Copy)]
pub struct QpRecord(Lines);

fields!(QpRecord {
    /// The connection's [permit] while the guest may send and settle, and otherwise zero.
    send_permit = 1, 0;
    /// The send ring's position of the oldest request that has not finished.
    finished = 1, 1;
    /// The position of the oldest that is not in the peer's inbox.
    started = 1, 2;
    /// The position from which a worker that watches the ring looks for new requests.
    offered = 1, 3;
    /// The next message's sequence number.
    sequence = 1, 4;
    /// Acknowledgements before this position of the inbox are for messages that were taken back.
    oldest = 1, 5;
    /// How many entries of the send queue's completion ring must come before one of the guest's.
    send_barrier = 1, 6;
    /// The permit while the guest may deliver, and otherwise zero.
    receive_permit = 3, 0;
    /// The sequence number of the message that is due.
    expected = 3, 1;
    /// As [`QpRecord::send_barrier`], for receives.
    receive_barrier = 3, 2;
});

impl QpRecord {
    /// The record in the header of `sends`.
    pub fn of(sends: Ring) -> Self {
        Self(sends.header())
    }
}

/// What names a connection: the peer's number, and the number of its queue pair.
pub fn permit(peer: u32, qp: u32) -> u64 {
    u64::from(peer) << 32 | u64::from(qp)
}

/// A receive queue's state, in the header of its ring.
#[derive(Clone, Copy)]
pub struct ReceiveRecord(Lines);

fields!(ReceiveRecord {
    /// The position of the oldest receive that no message has taken.
    taken = 3, 0;
    /// The guest takes a receive only if the slot this far on is published too.
    reserve = 3, 1;
});

impl ReceiveRecord {
    /// The record in the header of `receives`.
    pub fn of(receives: Ring) -> Self {
        Self(receives.header())
    }
}
