//! Arms the adapter's CQ, and handles the completion events (interrupts) that follow.
//!
//! A work completion does not say whether it was solicited. The only sign is an interrupt from a CQ
//! that is armed for solicited completions alone. So while a guest may want solicited events, the
//! CQ stays armed that way. Other completions then raise no interrupt, so the listener polls for
//! them on a timer while the CQ's worker sleeps. It also does so while a guest that polls by exit
//! has the CQ armed: a failed completion must raise its event, and Soft-RoCE's raise no interrupt.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use verbring_abi::verbs::wc_opcode;

use super::{CompletionQueue, State};

/// What the adapter's CQ is armed for, as far as is known. Once it is armed for any completion,
/// arming it for solicited ones does not narrow that.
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
    /// The guest last armed the CQ for solicited completions only, or has a channel and has not
    /// armed it yet.
    selective: bool,
    /// A solicited receive is among those that have been polled.
    pub solicited: bool,
}

impl CompletionQueue {
    fn request_interrupt(&self, interrupts: &mut Interrupts) {
        let wanted = if interrupts.selective { Arming::Solicited } else { Arming::Any };
        if interrupts.armed < wanted {
            interrupts.armed = wanted;
            // SAFETY: `self` keeps the CQ alive. The result is ignored because the call fails only
            // if the device has failed, which is reported separately.
            unsafe { (self.context.basic.req_notify_cq)(self.raw, interrupts.selective.into()) };
        }
    }

    /// Raises the guest's event if it is due, or else makes sure of an interrupt or a later poll.
    pub(super) fn watch(&self, state: &mut State) {
        state.collect();
        if state.notice.is_some() || state.interrupts.selective {
            self.request_interrupt(&mut state.interrupts);
            state.collect();
        }
        state.source.interrupt_tells = state.interrupts.armed == Arming::Solicited;
        if state.notice.is_some() && state.interrupts.armed == Arming::Solicited {
            self.alert.poll_soon(&self.context.listener);
        }
    }

    /// Records whether the guest's latest arming was for solicited completions only. If that has
    /// changed, it arms the adapter to match.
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
        *self.alert.waker.lock() = Some(waker.clone());
        // Pairs with the load in `Alert::wake`. The worker polls the CQ again after this.
        self.alert.has_waker.store(true, SeqCst);
        self.request_interrupt(interrupts);
        if interrupts.armed == Arming::Solicited {
            self.alert.poll_soon(&self.context.listener);
        }
    }

    /// Polls the CQ for the listener, and wakes the CQ's worker if there are completions. Returns
    /// whether the listener must keep polling, because the worker or the guest waits and no
    /// interrupt would wake it.
    pub fn poll_for_sleeper(self: Arc<Self>) -> bool {
        let state = &mut *self.state.lock();
        self.alert.listed.store(false, SeqCst);
        state.collect();
        if !state.held.is_empty() {
            self.alert.wake();
        }
        let is_awaited = self.alert.has_waker.load(SeqCst) || state.notice.is_some();
        let is_uncovered = is_awaited && state.interrupts.armed != Arming::Any;
        is_uncovered && !self.alert.listed.swap(true, SeqCst)
    }

    /// Handles a completion event from the adapter's channel, or the loss of the device.
    pub fn interrupt(&self) {
        let state = &mut *self.state.lock();
        state.interrupts.armed = Arming::Nothing;
        if state.notice.is_some() || state.interrupts.selective {
            self.watch(state);
        }
        // The interrupt does not say which receive was solicited. Flag the latest, so that the
        // guest's event comes after all the receives that it could have been.
        if std::mem::take(&mut state.source.has_unmarked_receives) {
            match state.held.iter_mut().rfind(|entry| entry.wc.opcode & wc_opcode::RECV != 0) {
                Some(latest) => latest.solicited = 1,
                None => state.interrupts.solicited = true,
            }
            state.announce();
        }
        self.alert.wake();
    }

    /// Has the CQ polled again. Call it after a change to which a provider may respond with flush
    /// completions in its next poll, without an interrupt.
    pub fn look_again(&self) {
        let state = &mut *self.state.lock();
        if state.notice.is_some() {
            self.watch(state);
        }
        self.alert.wake();
    }
}
