//! What the device needs from an adapter that lets guests carry messages themselves.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use verbring_abi::direct::{Control, QpRecord, ReceiveRecord};
use verbring_abi::entry::{Head, MAX_REQUEST_WORDS};
use verbring_abi::handshake::Watch;
use verbring_abi::ring::{Consumer, Ring};
use verbring_abi::validate::Rules;
use verbring_abi::{Errno, Lines};

use super::Request;

/// Lines of guest memory, which stay mapped while any clone lives.
#[derive(Clone)]
pub struct GuestLines {
    lines: Lines,
    _guard: Arc<dyn Send + Sync>,
}

impl GuestLines {
    /// Lines that `guard` keeps mapped.
    pub fn new(lines: Lines, guard: Arc<dyn Send + Sync>) -> Self {
        Self { lines, _guard: guard }
    }

    pub(crate) fn ring(&self) -> Ring {
        Ring::new(self.lines)
    }

    /// The lines as a control block. Whoever keeps it must keep `self` beside it.
    pub fn control(&self) -> Control {
        Control::new(self.lines)
    }
}

/// A peer whose inboxes the guest should map.
pub struct PeerOffer {
    /// Not zero, and never used for another.
    pub peer: u32,
    /// The index of its record in the control block.
    pub link: u32,
    /// Its LID.
    pub lid: u16,
    /// The files and offsets of the inbox from it, and of that to it.
    pub inboxes: [(Arc<File>, u64); 2],
}

/// The adapter's side of the direct path. It serves one guest.
pub trait DirectPath: Send + Sync {
    /// Takes the guest's control block.
    fn enable(&self, control: GuestLines) -> Result<(), Errno>;
    /// Takes every link back, and lets go of the control block. Another guest may follow.
    fn disable(&self);
    /// The next peer to map. Each is offered once.
    fn next_offer(&self) -> Option<PeerOffer>;
    /// Moves the cursors of an offered peer to the guest, which has its inboxes now.
    fn link(&self, peer: u32);
    /// Takes them back, unless that has happened.
    fn unlink(&self, peer: u32);
    /// Has a peer's host look at all that is new.
    fn wake_peer(&self, peer: u32);
    /// For a guest that waits: returns whether it has something to do itself. Wakes the hosts of
    /// peers that keep it waiting, at once if it has `waited_long` already.
    fn attend(&self, waited_long: bool) -> bool;
}

/// A request ring that the adapter reads itself, since the guest also takes requests from it.
#[derive(Clone)]
pub struct SharedRing(Arc<Inner>);

struct Inner {
    ring: Ring,
    rules: Rules,
    position: u32,
    broken: AtomicBool,
    deferred: AtomicBool,
    uncounted: AtomicUsize,
    hooks: Hooks,
    _lines: GuestLines,
}

/// What the device does for a shared ring.
pub struct Hooks {
    /// Makes every vCPU pass a fence, after the ring has ceased to be watched.
    pub fence: Box<dyn Fn() + Send + Sync>,
    /// Tells the guest that the ring is given up.
    pub report_failure: Box<dyn Fn() + Send + Sync>,
}

impl SharedRing {
    /// The ring in `lines`, whose requests before `position` have been posted to the adapter.
    pub fn new(lines: GuestLines, rules: Rules, position: u32, hooks: Hooks) -> Self {
        let (ring, (broken, deferred, uncounted)) = (lines.ring(), Default::default());
        Self(Arc::new(Inner {
            ring,
            rules,
            position,
            broken,
            deferred,
            uncounted,
            hooks,
            _lines: lines,
        }))
    }

    /// How far the ring had been read when it was shared.
    pub fn first_position(&self) -> u32 {
        self.0.position
    }

    /// The slots that `count` of the largest requests take, as far as the ring has them.
    pub fn slots_for(&self, count: u32) -> u32 {
        count.saturating_mul(self.0.rules.max_slots()).min(self.0.ring.slot_count())
    }

    /// The record in a send ring. Whoever keeps it must keep `self` beside it.
    #[inline]
    pub fn qp_record(&self) -> QpRecord {
        QpRecord::of(self.0.ring)
    }

    /// The same for a receive ring.
    #[inline]
    pub fn receive_record(&self) -> ReceiveRecord {
        ReceiveRecord::of(self.0.ring)
    }

    /// Whether the slot at `position` is published.
    #[inline]
    pub fn has_slot(&self, position: u32) -> bool {
        self.0.ring.is_published(position) && !self.is_broken()
    }

    /// A checked copy of the request at `position`. One that breaks the rules breaks the ring.
    #[inline]
    pub fn read<'a>(
        &self,
        position: u32,
        words: &'a mut [u64; MAX_REQUEST_WORDS],
    ) -> Option<Request<'a>> {
        let mut ring = Consumer::at(self.0.ring, position);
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
        Consumer::new(self.0.ring).close();
        Watch::of(self.0.ring).end();
    }

    /// Says whether the adapter has put reading a send ring off, and will come back by itself.
    #[inline]
    pub fn defer(&self, deferred: bool) {
        self.0.deferred.store(deferred, Relaxed);
    }

    /// Notes that the adapter has read so many sends that were new to both sides.
    pub fn count(&self, sends: usize) {
        self.0.uncounted.fetch_add(sends, Relaxed);
    }

    /// How many it has noted since the last call.
    pub(crate) fn take_count(&self) -> usize {
        self.0.uncounted.swap(0, Relaxed)
    }

    /// Whether a send ring has requests that neither side has taken up.
    #[inline]
    pub(crate) fn has_new_requests(&self) -> bool {
        self.has_slot(self.qp_record().offered().position()) && !self.0.deferred.load(Relaxed)
    }

    /// Lets the guest post receives without telling the host.
    pub fn stop_marks(&self) {
        if !self.is_broken() {
            Watch::of(self.0.ring).begin();
        }
    }

    /// Has it mark the ring for every receive from now on. Look at the ring afterwards.
    pub fn ask_for_marks(&self) {
        Watch::of(self.0.ring).end();
        (self.0.hooks.fence)();
    }
}
