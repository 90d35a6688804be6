//! The shared state of the direct path, on which guests pass RC sends to each other without a
//! worker. Either the guest or its host can move a message along.
//!
//! The guest handles only operations that succeed, and leaves every other one in place for the
//! host. So the indices of the queues and inboxes are in guest memory, where both can reach them,
//! under a single lock for each guest. The host never waits for that lock, and checks the bounds of
//! every index that it reads.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use ref_cast::RefCast;

use crate::memory::Line;
use crate::ring::{HEADER_LINES, Ring};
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

/// One word of a shared record. Accesses are relaxed: either the control block's lock orders them,
/// or they need no ordering.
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

    /// Adds to the value. This is a load and a store, so only one thread may do it at a time.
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
    /// The host, whose threads may hold it together.
    Host = 2,
}

/// The guest's control block, which starts out zeroed.
#[derive(RefCast)]
#[repr(transparent)]
pub struct Control([Line]);

fields!(Control {
    /// How many sends the guest has put into inboxes.
    sent = 0, 1;
    /// How many messages it has delivered.
    received = 0, 2;
    /// Set by the guest whenever it polls, and cleared by the host.
    polling = 2, 0;
    /// Set by the guest when it finds work that only the host can do. The host clears it.
    call = 2, 1;
    /// The guest's own [hint](crate::inbox::Inbox::hint). The guest leaves queue pairs of any other
    /// class to the host.
    hint = 4, 0;
    /// Changes when there is a peer to map or to unmap.
    news = 4, 1;
    /// How many empty polls to make before a wait exit. It replaces the board's advice while
    /// [`Control::is_quiet`] is true.
    patience = 4, 2;
    /// Set while the host has work that a wait exit would speed up.
    busy = 4, 3;
    /// How many workers are awake. An awake worker may be waiting for the core that the guest uses.
    awake = 4, 4;
});

impl Control {
    /// Lays a control block over `lines`, normally [`CONTROL_LINES`] of them.
    pub fn new(lines: &[Line]) -> &Self {
        Self::ref_cast(lines)
    }

    #[inline(always)]
    fn lock_word(&self) -> &AtomicU64 {
        &self.0[0].0[0]
    }

    /// Takes the lock if it is free.
    #[inline(always)]
    #[must_use]
    pub fn try_lock(&self, holder: Holder) -> bool {
        // Pairs with the release in `unlock`, so we see the indices as the last holder left them.
        self.lock_word().compare_exchange(0, holder as u64, Acquire, Relaxed).is_ok()
    }

    /// Frees the lock.
    #[inline(always)]
    pub fn unlock(&self) {
        self.lock_word().store(0, Release);
    }

    /// Whether the guest holds the lock. The host asks this after revoking a key with
    /// [`Control::set_key`], since the guest may then still be copying with that key.
    pub fn is_held_by_guest(&self) -> bool {
        self.lock_word().load(Relaxed) == Holder::Guest as u64
    }

    /// Whether the host has no work in progress, so that a wait exit would bring the guest nothing
    /// that polling does not.
    #[inline(always)]
    pub fn is_quiet(&self) -> bool {
        self.busy().get() | self.awake().get() == 0
    }

    /// The record of the link with this index. Panics unless that is below [`MAX_LINKS`].
    pub fn link(&self, index: usize) -> &LinkRecord {
        assert!(index < MAX_LINKS);
        LinkRecord::new(&self.0[LINKS_LINE + index])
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

    /// Host: allows or forbids the guest's own copies for this local key. Only one thread may call
    /// this at a time.
    pub fn set_key(&self, key: u32, allowed: bool) {
        let (word, bit) = self.key_bit(key);
        word.store(word.load(Relaxed) & !bit | if allowed { bit } else { 0 }, Relaxed);
        // Pairs with the guest's locked compare-and-swap in `try_lock`, which is a full fence on
        // x86. Either the guest sees the changed bit, or the host sees that it holds the lock.
        fence(SeqCst); // Not modelled: loom does not take a locked instruction for a fence.
    }
}

/// Which bit of the control block stands for a local key. No two live keys share a bit.
#[inline(always)]
pub fn key_index(key: u32) -> usize {
    (key >> 8) as usize % MAX_KEYS
}

/// The guest's positions in the two inboxes, one for each direction, that link it to one peer.
#[derive(RefCast)]
#[repr(transparent)]
pub struct LinkRecord([Line; 1]);

fields!(LinkRecord {
    /// The peer's number, which the host replaces with zero when it takes the link back.
    peer = 0, 0;
    /// The position of the next message to the peer.
    written = 0, 1;
    /// Every message to the peer before this position is acknowledged, and has completed.
    settled = 0, 2;
    /// The end of the last message whose ACK somebody is waiting for.
    awaited = 0, 3;
    /// Set while a work request is waiting for ACKs, or for the inbox slots that they free.
    blocked = 0, 4;
    /// The position of the next message from the peer.
    read = 0, 5;
});

impl LinkRecord {
    /// Lays a record over one line.
    pub fn new(line: &Line) -> &Self {
        Self::ref_cast(core::array::from_ref(line))
    }
}

/// A queue pair's state, in the header of its send ring.
#[derive(RefCast)]
#[repr(transparent)]
pub struct QpRecord([Line; HEADER_LINES]);

fields!(QpRecord {
    /// The connection's [permit] while the guest may send and settle, and otherwise zero.
    send_permit = 1, 0;
    /// The send ring's position of the oldest request that has not finished.
    finished = 1, 1;
    /// The position of the oldest WQE that has not been copied to the peer's inbox.
    started = 1, 2;
    /// The position from which a worker that watches the ring looks for new requests.
    offered = 1, 3;
    /// The next message's sequence number.
    sequence = 1, 4;
    /// Acknowledgements before this position of the inbox are for messages that were taken back.
    oldest = 1, 5;
    /// How many CQEs the guest must have read from the send CQ's ring before it may add a send
    /// completion of its own. This keeps the host's and the guest's completions in order.
    send_barrier = 1, 6;
    /// The permit while the guest may deliver, and otherwise zero.
    receive_permit = 3, 0;
    /// The sequence number that the next incoming message must have.
    expected = 3, 1;
    /// As [`QpRecord::send_barrier`], for receives.
    receive_barrier = 3, 2;
});

impl QpRecord {
    /// The record in the header of `sends`.
    #[inline(always)]
    pub fn of(sends: &Ring) -> &Self {
        Self::ref_cast(&sends.header)
    }
}

/// The value that identifies a connection: the peer's number in the high half, and the remote queue
/// pair's number in the low half.
pub fn permit(peer: u32, qp: u32) -> u64 {
    u64::from(peer) << 32 | u64::from(qp)
}

/// A receive queue's state, in the header of its ring.
#[derive(RefCast)]
#[repr(transparent)]
pub struct ReceiveRecord([Line; HEADER_LINES]);

fields!(ReceiveRecord {
    /// The position of the oldest receive that no message has taken.
    taken = 3, 0;
    /// Unless this is zero, the guest takes a receive only if the slot this many positions further
    /// on is published too. The host sets it from an SRQ's limit, so that it takes the receive that
    /// crosses the limit itself.
    reserve = 3, 1;
});

impl ReceiveRecord {
    /// The record in the header of `receives`.
    #[inline(always)]
    pub fn of(receives: &Ring) -> &Self {
        Self::ref_cast(&receives.header)
    }
}
