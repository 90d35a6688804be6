//! Completion events (`ibv_req_notify_cq`) for a CQ that has a ring. The device raises them, not
//! the adapter, so that an event never comes before its CQE is in the ring.

use verbring_abi::entry::Completion;
use verbring_abi::ports::arming;
use verbring_abi::ring::Producer;
use verbring_abi::verbs::wc_status;

use crate::events::Events;

pub(super) struct Notification {
    channel: Events,
    /// `Some(solicited_only)` while the CQ is armed.
    armed: Option<bool>,
    /// How many CQEs have been published since the newest one of each kind: index 0 for any CQE,
    /// and index 1 for a solicited or failed one. `None` if there is no such CQE to announce.
    ages: [Option<u32>; 2],
    /// Whether an event has been raised for each of the two CQEs in `ages`.
    announced: [bool; 2],
    /// How many CQEs would be unread if the guest had polled none since the last event. If fewer
    /// are, it has polled.
    untouched: u32,
}

impl Notification {
    pub fn new(channel: Events) -> Self {
        Self { channel, armed: None, ages: [None; 2], announced: [false; 2], untouched: 0 }
    }

    pub fn published(&mut self, entries: &[Completion], ring: &Producer) {
        for entry in entries {
            self.ages = self.ages.map(|age| age.map(|age| age.saturating_add(1)));
            let urgent = entry.solicited != 0 || entry.wc.status != wc_status::SUCCESS;
            let kinds = if entry.is_orphan() { 0 } else { 1 + usize::from(urgent) };
            self.ages[..kinds].fill(Some(0));
            self.announced[..kinds].fill(false);
        }
        self.untouched = self.untouched.saturating_add(entries.len() as u32);
        if self.is_due() {
            self.fire(ring);
        }
    }

    /// Notes that the adapter has learnt, late, that a published CQE was solicited. It is not known
    /// which, so the newest counts as that one.
    pub fn solicited(&mut self, ring: &Producer) {
        self.ages[1] = Some(0);
        self.announced[1] = false;
        if self.is_due() {
            self.fire(ring);
        }
    }

    /// Arms the CQ. A CQE that has not been polled raises the event at once if no event has
    /// announced it yet, or if the guest has polled since that event and left the CQE behind.
    /// Programs that poll once and only then arm depend on this.
    pub fn arm(&mut self, flags: i32, ring: &Producer) {
        self.armed = Some(flags & arming::SOLICITED_ONLY != 0 && self.armed != Some(false));
        if flags & arming::HOLDS_ENTRIES == 0 {
            self.ages = self.ages.map(|age| age.filter(|age| ring.is_unread(*age)));
        }
        if ring.unread() < self.untouched || flags & arming::HAS_POLLED != 0 {
            self.announced = [false; 2];
        }
        if self.is_due() || flags & arming::HOLDS_NEWS != 0 {
            self.fire(ring);
        }
    }

    pub fn is_armed(&self) -> bool {
        self.armed.is_some()
    }

    /// Raises the event if the CQ is armed, so that a waiting guest polls and finds the ring
    /// closed.
    pub fn end(&mut self) {
        if self.armed.take().is_some() {
            self.channel.raise(0);
        }
    }

    fn is_due(&self) -> bool {
        let kind = self.armed.map(usize::from);
        kind.is_some_and(|kind| self.ages[kind].is_some() && !self.announced[kind])
    }

    fn fire(&mut self, ring: &Producer) {
        self.armed = None;
        self.announced = [true; 2];
        self.untouched = ring.unread();
        self.channel.raise(0);
    }
}
