//! Completion events for a ring. They are decided here and not by the adapter, so that an event
//! never comes before its entry is in the ring.

use verbring_abi::entry::Completion;
use verbring_abi::ports::arming;
use verbring_abi::ring::Producer;
use verbring_abi::verbs::wc_status;

use crate::events::Events;

pub(super) struct Notification {
    channel: Events,
    /// Whether only solicited entries count, while an event is asked for.
    armed: Option<bool>,
    /// How many entries followed the newest one that no event has announced: of any kind, and
    /// solicited.
    ages: [Option<u32>; 2],
}

impl Notification {
    pub fn new(channel: Events) -> Self {
        Self { channel, armed: None, ages: [None; 2] }
    }

    pub fn published(&mut self, entries: &[Completion]) {
        for entry in entries {
            self.ages = self.ages.map(|age| age.map(|age| age.saturating_add(1)));
            let urgent = entry.solicited != 0 || entry.wc.status != wc_status::SUCCESS;
            if !entry.is_orphan() {
                self.ages = [Some(0), if urgent { Some(0) } else { self.ages[1] }];
            }
        }
        self.fire_if_due();
    }

    /// An entry that is neither announced nor polled fires at once. Programs that poll and only then
    /// arm depend on that.
    pub fn arm(&mut self, flags: i32, ring: &Producer) {
        self.armed = Some(flags & arming::SOLICITED_ONLY != 0 && self.armed != Some(false));
        if flags & arming::HOLDS_ENTRIES == 0 {
            self.ages = self.ages.map(|age| age.filter(|age| ring.is_unread(*age)));
        }
        self.fire_if_due();
    }

    fn fire_if_due(&mut self) {
        if self
            .armed
            .take_if(|solicited_only| self.ages[usize::from(*solicited_only)].is_some())
            .is_some()
        {
            self.ages = [None; 2];
            self.channel.raise(0);
        }
    }
}
