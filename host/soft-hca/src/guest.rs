//! The adapter's view of its guest on the direct path: the lock that the two share, and the *hint*,
//! a mask of the queue pairs that the guest is currently expected to poll for.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use verbring_abi::Held;
use verbring_abi::direct::{Control, Holder};
use verbring_abi::inbox::Inbox;

/// The mask of every [class](verbring_abi::inbox::Service::class) of queue pairs. `CONNECTED`
/// leaves out the class of datagram queue pairs.
pub const ALL_CLASSES: u64 = (1 << CLASSES) - 1;
const CONNECTED: u64 = ALL_CLASSES >> 1;
const CLASSES: usize = 33;
/// How often to try the guest's lock. A guest that is running releases it within this many tries.
const TRIES: usize = 256;

#[derive(Default)]
pub struct Guest {
    /// Whether the direct path is on. If it is not, `enter` need not lock `state`.
    enabled: AtomicBool,
    hint: AtomicU64,
    /// Taken after every other lock.
    state: Mutex<State>,
}

struct State {
    control: Option<Held<Control>>,
    /// The number of live `Session`s. The first takes the guest's lock and the last releases it.
    sessions: usize,
    /// The guest has stopped polling.
    away: bool,
    /// For each class, the number of armed CQs that serve a queue pair of that class.
    awaited: [u32; CLASSES],
    /// The inboxes that the guest has mapped, each with its index.
    inboxes: Vec<(usize, Held<Inbox>)>,
}

impl Default for State {
    fn default() -> Self {
        Self { control: None, sessions: 0, away: false, awaited: [0; _], inboxes: Vec::new() }
    }
}

/// A hold on the guest's lock. While it lives, the guest leaves the shared ring indices alone.
pub struct Session<'a>(Option<&'a Guest>);

impl Guest {
    pub fn set_control(&self, control: Option<Held<Control>>) {
        self.enabled.store(control.is_some(), Relaxed);
        self.change(|state| {
            state.control = control;
            state.away = false;
        });
    }

    /// Takes the guest's lock, or shares it with the host threads that already hold it. Returns
    /// `None` if the guest does not release it in time. The guest's library does not hold the lock
    /// during a control verb.
    #[inline]
    pub fn enter(&self) -> Option<Session<'_>> {
        if self.enabled.load(Relaxed) { self.try_lock() } else { Some(Session(None)) }
    }

    fn try_lock(&self) -> Option<Session<'_>> {
        let mut state = self.state.lock();
        if let (0, Some(control)) = (state.sessions, &state.control) {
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

    /// Whether the guest may be asleep, waiting for a send to complete.
    pub fn may_sleep(&self) -> bool {
        !self.polls(CONNECTED)
    }

    /// Records whether the guest has stopped polling. After this, `set_awaited` or `add_inbox`, the
    /// caller must check the inboxes again, since a peer may have acted on the old hint.
    pub fn set_away(&self, away: bool) {
        self.change(|state| state.away = away);
    }

    /// Records that a CQ which serves queue pairs of `classes` has been armed, or no longer is.
    pub fn set_awaited(&self, classes: u64, awaited: bool) {
        self.change(|state| {
            for (class, count) in state.awaited.iter_mut().enumerate() {
                let step = (classes >> class & 1) as u32;
                *count = if awaited { *count + step } else { *count - step };
            }
        });
    }

    pub fn add_inbox(&self, index: usize, inbox: Held<Inbox>) {
        self.change(|state| state.inboxes.push((index, inbox)));
    }

    pub fn remove_inbox(&self, index: usize) {
        let mut state = self.state.lock();
        for (_, inbox) in state.inboxes.extract_if(.., |(known, _)| *known == index) {
            inbox.set_hint(0);
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let mut hint = 0;
        if let Some(control) = &state.control {
            for (class, count) in state.awaited.iter().enumerate() {
                hint |= u64::from(*count == 0 && !state.away) << class;
            }
            control.hint().set(hint);
        }
        self.hint.store(hint, Relaxed);
        for (_, inbox) in &state.inboxes {
            inbox.set_hint(hint);
        }
    }
}

impl Drop for Session<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(guest) = self.0 else { return };
        let mut state = guest.state.lock();
        state.sessions -= 1;
        if let (0, Some(control)) = (state.sessions, &state.control) {
            control.unlock();
        }
    }
}
