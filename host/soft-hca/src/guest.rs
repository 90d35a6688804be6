//! The guest, as far as it shares the adapter's work: its lock, and what it is trusted to poll for.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use verbring_abi::direct::Holder;
use verbring_abi::inbox::Inbox;
use verbring_host::hca::GuestLines;

/// Every [class](verbring_abi::inbox::Service::class) of queue pairs, and the connected ones.
pub const ALL_CLASSES: u64 = (1 << CLASSES) - 1;
const CONNECTED: u64 = ALL_CLASSES >> 1;
const CLASSES: usize = 33;
/// A guest that has a core holds its lock for less time than this many tries take.
const TRIES: usize = 256;

#[derive(Default)]
pub struct Guest {
    /// Spares an adapter without the direct path the lock.
    enabled: AtomicBool,
    hint: AtomicU64,
    /// Comes after every other lock.
    state: Mutex<State>,
}

struct State {
    control: Option<GuestLines>,
    /// The sessions that share the guest's lock.
    sessions: usize,
    /// The guest has stopped polling.
    away: bool,
    /// For each class, the armed completion queues that have a queue pair in it.
    awaited: [u32; CLASSES],
    /// The guest's inboxes, by their indices.
    inboxes: Vec<(usize, Inbox)>,
}

impl Default for State {
    fn default() -> Self {
        Self { control: None, sessions: 0, away: false, awaited: [0; _], inboxes: Vec::new() }
    }
}

/// Keeps the guest off the cursors that it shares with the host.
pub struct Session<'a>(Option<&'a Guest>);

impl Guest {
    pub fn set_control(&self, control: Option<GuestLines>) {
        self.enabled.store(control.is_some(), Relaxed);
        self.change(|state| (state.control, state.away) = (control, false));
    }

    /// Takes the guest's lock, or joins the threads that have it. `None` if the guest keeps it. The
    /// guest's library stays off it during a control verb.
    #[inline]
    pub fn enter(&self) -> Option<Session<'_>> {
        if self.enabled.load(Relaxed) { self.try_lock() } else { Some(Session(None)) }
    }

    fn try_lock(&self) -> Option<Session<'_>> {
        let mut state = self.state.lock();
        if let (0, Some(control)) =
            (state.sessions, state.control.as_ref().map(GuestLines::control))
        {
            let mut tries = 0;
            while !control.try_lock(Holder::Host) {
                tries += 1;
                if tries == TRIES {
                    return None;
                }
                std::hint::spin_loop();
            }
        }
        state.sessions += 1;
        Some(Session(Some(self)))
    }

    /// Whether the guest polls for the queue pairs of `classes`.
    #[inline]
    pub fn polls(&self, classes: u64) -> bool {
        self.hint.load(Relaxed) & classes == classes
    }

    /// Whether it may be asleep until a send completes.
    pub fn may_sleep(&self) -> bool {
        !self.polls(CONNECTED)
    }

    /// After each of these the caller must look at the inboxes again.
    pub fn set_away(&self, away: bool) {
        self.change(|state| state.away = away);
    }

    /// Counts an armed completion queue with queue pairs of `classes`, or ceases to.
    pub fn set_awaited(&self, classes: u64, awaited: bool) {
        self.change(|state| {
            for (class, count) in state.awaited.iter_mut().enumerate() {
                let step = (classes >> class & 1) as u32;
                *count = if awaited { *count + step } else { *count - step };
            }
        });
    }

    pub fn add_inbox(&self, index: usize, inbox: Inbox) {
        self.change(|state| state.inboxes.push((index, inbox)));
    }

    pub fn remove_inbox(&self, index: usize) {
        let mut state = self.state.lock();
        let removed = state.inboxes.extract_if(.., |(known, _)| *known == index);
        removed.for_each(|(_, inbox)| inbox.set_hint(0));
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let mut hint = 0;
        if let Some(control) = state.control.as_ref().map(GuestLines::control) {
            for (class, count) in state.awaited.iter().enumerate() {
                hint |= u64::from(*count == 0 && !state.away) << class;
            }
            control.hint().set(hint);
        }
        self.hint.store(hint, Relaxed);
        state.inboxes.iter().for_each(|(_, inbox)| inbox.set_hint(hint));
    }
}

impl Drop for Session<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(guest) = self.0 else { return };
        let mut state = guest.state.lock();
        state.sessions -= 1;
        if let (0, Some(control)) = (state.sessions, &state.control) {
            control.control().unlock();
        }
    }
}
