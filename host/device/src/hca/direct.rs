//! The adapter's interface for the direct path, on which guests pass short sends to each other
//! through shared inboxes without their hosts. `docs/abi.md` has the protocol.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use verbring_abi::direct::{Control, QpRecord, ReceiveRecord};
use verbring_abi::entry::{Head, MAX_REQUEST_WORDS};
use verbring_abi::handshake::Watch;
use verbring_abi::ring::{Consumer, Ring};
use verbring_abi::validate::Rules;
use verbring_abi::{Errno, Held};

use super::Request;

/// A peer whose inboxes the guest should map.
pub struct PeerOffer {
    /// The peer's number. It is not zero, and is never reused for another peer.
    pub peer: u32,
    /// The index of its record in the control block.
    pub link: u32,
    /// Its LID.
    pub lid: u16,
    /// The file and offset of the inbox from the peer, and then those of the inbox to the peer.
    pub inboxes: [(Arc<File>, u64); 2],
}

/// The adapter's side of the direct path. It serves one guest.
pub trait DirectPath: Send + Sync {
    /// Takes the guest's control block.
    fn enable(&self, control: Held<Control>) -> Result<(), Errno>;
    /// Takes every link back, and lets go of the control block. Another guest may follow.
    fn disable(&self);
    /// The next peer to map. Each is offered once.
    fn next_offer(&self) -> Option<PeerOffer>;
    /// Hands an offered peer's inbox cursors over to the guest, which has now mapped the inboxes.
    fn link(&self, peer: u32);
    /// Takes a peer's cursors back from the guest, if it still has them.
    fn unlink(&self, peer: u32);
    /// Wakes a peer's host, so that it processes new messages and ACKs.
    fn wake_peer(&self, peer: u32);
    /// Called in a wait exit. Returns whether the guest has messages or ACKs that it can process
    /// itself. It also wakes the hosts of peers whose ACKs are overdue, or with `waited_long` of
    /// all peers that owe one.
    fn attend(&self, waited_long: bool) -> bool;
}

/// A request ring that the adapter reads itself, since the guest also takes requests from it.
#[derive(Clone)]
pub struct SharedRing(Arc<Inner>);

struct Inner {
    ring: Held<Ring>,
    rules: Rules,
    position: u32,
    broken: AtomicBool,
    deferred: AtomicBool,
    uncounted: AtomicUsize,
    hooks: Hooks,
}

/// The device's callbacks for a shared ring.
pub struct Hooks {
    /// The host's fence after it has cleared the ring's watch word. It pairs with the guest's fence
    /// between publishing a request and loading that word, so that no request goes unnoticed.
    pub fence: Box<dyn Fn() + Send + Sync>,
    /// Raises the fatal event that tells the guest that the host no longer reads the ring.
    pub report_failure: Box<dyn Fn() + Send + Sync>,
}

impl SharedRing {
    /// Shares `ring`, whose requests before `position` have been posted to the adapter.
    pub fn new(ring: Held<Ring>, rules: Rules, position: u32, hooks: Hooks) -> Self {
        let broken = AtomicBool::new(false);
        let deferred = AtomicBool::new(false);
        let uncounted = AtomicUsize::new(0);
        Self(Arc::new(Inner { ring, rules, position, broken, deferred, uncounted, hooks }))
    }

    /// How far the ring had been read when it was shared.
    pub fn first_position(&self) -> u32 {
        self.0.position
    }

    /// How many slots `count` requests of the largest size take, but at most the size of the ring.
    pub fn slots_for(&self, count: u32) -> u32 {
        count.saturating_mul(self.0.rules.max_slots()).min(self.0.ring.slot_count())
    }

    /// The direct path's fields in a send ring's header.
    #[inline]
    pub fn qp_record(&self) -> &QpRecord {
        QpRecord::of(&self.0.ring)
    }

    /// The same for a receive ring.
    #[inline]
    pub fn receive_record(&self) -> &ReceiveRecord {
        ReceiveRecord::of(&self.0.ring)
    }

    /// Whether the slot at `position` is published.
    #[inline]
    pub fn has_slot(&self, position: u32) -> bool {
        self.0.ring.is_published(position) && !self.is_broken()
    }

    /// Copies the request at `position` into `words` and checks it. An invalid request closes the
    /// ring and is reported to the guest.
    #[inline]
    pub fn read<'a>(
        &self,
        position: u32,
        words: &'a mut [u64; MAX_REQUEST_WORDS],
    ) -> Option<Request<'a>> {
        let mut ring = Consumer::at(&*self.0.ring, position);
        let first @ [a, b, c, d, ..] = ring.peek().filter(|_| !self.is_broken())?;
        let head = Head::from_words([a, b, c, d]);
        if self.0.rules.check(head).is_err() {
            self.close();
            (self.0.hooks.report_failure)();
            return None;
        }
        words[..8].copy_from_slice(&first);
        ring.advance(&mut words[8..][..head.extra_words()]);
        Request::first_in(words)
    }

    /// Whether the ring is no longer read. Its queue must then fail.
    #[inline]
    pub fn is_broken(&self) -> bool {
        self.0.broken.load(Relaxed)
    }

    pub(crate) fn close(&self) {
        self.0.broken.store(true, Relaxed);
        self.0.ring.close();
        Watch::of(&self.0.ring).end();
    }

    /// Records whether the adapter has postponed reading this send ring and will resume by itself.
    /// While it has, the worker does not treat the ring's requests as new work.
    #[inline]
    pub fn defer(&self, deferred: bool) {
        self.0.deferred.store(deferred, Relaxed);
    }

    /// Counts, for the statistics, sends that the adapter has read and that neither it nor the
    /// guest had seen before.
    pub fn count(&self, sends: usize) {
        self.0.uncounted.fetch_add(sends, Relaxed);
    }

    /// Returns and resets the total of [`SharedRing::count`].
    pub(crate) fn take_count(&self) -> usize {
        self.0.uncounted.swap(0, Relaxed)
    }

    /// Whether a send ring has requests that neither the guest nor the adapter has started on.
    #[inline]
    pub(crate) fn has_new_requests(&self) -> bool {
        self.has_slot(self.qp_record().offered().position()) && !self.0.deferred.load(Relaxed)
    }

    /// Sets the watch word, so that the guest posts receives without marking the ring.
    pub fn stop_marks(&self) {
        if !self.is_broken() {
            Watch::of(&self.0.ring).begin();
        }
    }

    /// Clears the watch word and fences, so that the guest marks the ring for every receive from
    /// now on. Check the ring afterwards, for a receive that was posted just before.
    pub fn ask_for_marks(&self) {
        Watch::of(&self.0.ring).end();
        (self.0.hooks.fence)();
    }
}
