//! When the adapter is asked to interrupt, and what an interrupt means.
//!
//! A completion does not say whether it was solicited. Only an interrupt does, from an adapter that
//! is armed for solicited completions alone. So while a guest may want that kind of event, the adapter
//! stays armed so, and the listener polls for the other completions in place of a sleeping worker.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use verbring_abi::verbs::wc_opcode;

use super::{CompletionQueue, State};

/// What the adapter is armed for, as far as is known. A wider arming outlasts a narrower one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arming {
    #[default]
    Nothing,
    Solicited,
    Any,
}

#[derive(Default)]
pub struct Interrupts {
    armed: Arming,
    /// The guest's last arming was for solicited completions, or its first may yet be.
    selective: bool,
    /// A solicited receive is among those that have been polled.
    pub solicited: bool,
}

impl CompletionQueue {
    fn request_interrupt(&self, interrupts: &mut Interrupts) {
        let wanted = if interrupts.selective { Arming::Solicited } else { Arming::Any };
        if interrupts.armed < wanted {
            interrupts.armed = wanted;
            // SAFETY: the queue exists. The call fails only with the device, which is reported.
            unsafe { (self.context.basic.req_notify_cq)(self.raw, interrupts.selective.into()) };
        }
    }

    /// Raises the guest's event if it is due, or else makes sure of an interrupt.
    pub(super) fn watch(&self, state: &mut State) {
        state.collect();
        if state.notice.is_some() || state.interrupts.selective {
            self.request_interrupt(&mut state.interrupts);
            state.collect();
        }
        state.source.interrupt_tells = state.interrupts.armed == Arming::Solicited;
    }

    /// Follows the kind of the guest's latest arming.
    pub(super) fn select(&self, state: &mut State, solicited_only: bool) {
        if std::mem::replace(&mut state.interrupts.selective, solicited_only) == solicited_only {
            return;
        }
        state.collect();
        // A sleeping worker needs an interrupt or the listener's polls, whichever it had before.
        self.request_interrupt(&mut state.interrupts);
        self.watch(state);
        self.alert.wake();
    }

    /// Has `waker` woken for the next completion of any kind.
    pub(super) fn wake_for_next(&self, waker: &Waker) {
        let interrupts = &mut self.state.lock().interrupts;
        self.alert.set_waker(waker);
        self.request_interrupt(interrupts);
        if interrupts.armed == Arming::Solicited {
            self.alert.poll_soon(&self.context.listener);
        }
    }

    /// The listener's poll. Returns whether the queue needs further ones.
    pub fn poll_for_sleeper(self: Arc<Self>) -> bool {
        let state = &mut *self.state.lock();
        self.alert.listed.store(false, SeqCst);
        state.collect();
        if !state.held.is_empty() {
            self.alert.wake();
        }
        let is_uncovered = self.alert.has_waker() && state.interrupts.armed != Arming::Any;
        is_uncovered && !self.alert.listed.swap(true, SeqCst)
    }

    /// After an event from the channel, or the loss of the device.
    pub fn interrupt(&self) {
        let state = &mut *self.state.lock();
        state.interrupts.armed = Arming::Nothing;
        if state.notice.is_some() || state.interrupts.selective {
            self.watch(state);
        }
        // Which receive it was is not known. The latest stands in, so that the event comes after all.
        if std::mem::take(&mut state.source.has_unmarked_receives) {
            match state.held.iter_mut().rfind(|entry| entry.wc.opcode & wc_opcode::RECV != 0) {
                Some(latest) => latest.solicited = 1,
                None => state.interrupts.solicited = true,
            }
            state.announce();
        }
        self.alert.wake();
    }

    /// After a change that a provider may answer with flushes in its next poll, and no interrupt.
    pub fn look_again(&self) {
        let state = &mut *self.state.lock();
        if state.notice.is_some() {
            self.watch(state);
        }
        self.alert.wake();
    }
}
