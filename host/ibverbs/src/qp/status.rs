//! Tracks a queue pair's state, and makes sure that requests posted in the error state are flushed,
//! which providers handle in different ways.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use verbring_abi::Errno;
use verbring_abi::verbs::{event_type, ibv_qp, ibv_qp_attr, qp_attr_mask, qp_state};
use verbring_host::hca::Events;

use crate::context::Context;
use crate::cq::Alert;
use crate::events::Subject;
use crate::library::{Object, done, filled};
use crate::providers::LateFlush;

/// How long the adapter may take to say that a queue pair has taken its last shared receive.
const LAST_RECEIVE_PATIENCE: Duration = Duration::from_millis(500);

/// The part of a queue pair that its CQs and the event listener share. The queue pair takes it away
/// from them before `ibv_destroy_qp`, so `raw` is valid whenever they use it.
pub struct Status {
    context: Arc<Context>,
    raw: Object<ibv_qp>,
    /// The state as last set or queried. The adapter may since have moved to an error state.
    state: AtomicU32,
    /// Held while the state is changed or asked for.
    changing: Mutex<()>,
    /// The queue pair is, or may be, in an error state.
    failed: AtomicBool,
    /// `note_failure` has run, and so has dealt with receives posted before the failure was known.
    failure_noted: AtomicBool,
    /// The adapter will flush no more receives, so the back end must.
    strands_receives: AtomicBool,
    /// Do not pass `IBV_EVENT_QP_LAST_WQE_REACHED` to the guest. Either it has had that event, or
    /// it was the back end and not the guest that asked for the error state.
    last_receive_muted: AtomicBool,
    last_receive_taken: AtomicBool,
    alerts: Vec<Arc<Alert>>,
    events: Events,
}

impl Status {
    pub fn new(
        (context, raw): (Arc<Context>, Object<ibv_qp>),
        alerts: Vec<Arc<Alert>>,
        events: Events,
    ) -> Self {
        Self {
            strands_receives: (context.provider.late_flush == LateFlush::Never).into(),
            context,
            raw,
            state: qp_state::RESET.into(),
            changing: Mutex::default(),
            failed: false.into(),
            failure_noted: false.into(),
            last_receive_muted: false.into(),
            last_receive_taken: false.into(),
            alerts,
            events,
        }
    }

    #[inline]
    pub fn state(&self) -> u32 {
        self.state.load(Relaxed)
    }

    #[inline]
    pub fn wake_queues(&self) {
        self.alerts.iter().for_each(|alert| alert.wake());
    }

    fn ask_to_modify(&self, attr: &ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        // SAFETY: a `Status` is not used after its queue pair is destroyed, so `raw` is valid.
        done(|| unsafe { (self.context.verbs.ibv_modify_qp)(self.raw, &mut { *attr }, mask) })
    }

    fn ask(&self, mask: u32) -> Result<ibv_qp_attr, Errno> {
        let query = self.context.verbs.ibv_query_qp;
        // SAFETY: a `Status` is not used after its queue pair is destroyed, so `raw` is valid.
        filled(|attr| unsafe { query(self.raw, attr, mask, &mut Default::default()) })
    }

    fn follow(&self, state: u32) {
        self.state.store(state, Relaxed);
        if state == qp_state::ERR {
            self.failed.store(true, SeqCst);
        }
    }

    pub fn modify(&self, attr: &ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        // A provider may use the port as an index before the kernel has checked it.
        if mask & qp_attr_mask::PORT != 0
            && !(1..=self.context.device.query()?.phys_port_cnt).contains(&attr.port_num)
        {
            return Err(Errno::EINVAL);
        }
        let changing = self.changing.lock();
        self.ask_to_modify(attr, mask)?;
        if mask & qp_attr_mask::STATE == 0 {
            return Ok(());
        }
        // A datagram queue pair may recover from a failed send.
        if attr.qp_state == qp_state::RTS {
            self.failed.store(false, SeqCst);
            self.failure_noted.store(false, SeqCst);
        }
        self.follow(attr.qp_state);
        drop(changing);
        if attr.qp_state == qp_state::ERR {
            self.recheck_later();
        }
        if attr.qp_state == qp_state::RESET {
            // Events from before the reset must not count for after it.
            self.context.listener.take_asynchronous_events();
            self.failed.store(false, SeqCst);
            self.failure_noted.store(false, SeqCst);
            self.last_receive_muted.store(false, SeqCst);
            self.last_receive_taken.store(false, SeqCst);
            let never_flushes = self.context.provider.late_flush == LateFlush::Never;
            self.strands_receives.store(never_flushes, SeqCst);
        }
        Ok(())
    }

    pub fn query(&self) -> Result<ibv_qp_attr, Errno> {
        let _changing = self.changing.lock();
        self.ask(2 * qp_attr_mask::DEST_QPN - 1).inspect(|attr| self.follow(attr.qp_state))
    }

    /// Moves to the error or reset state. That fails only if the device is gone, so errors are
    /// ignored.
    pub fn enter(&self, qp_state: u32) {
        let _ = self.ask_to_modify(&in_state(qp_state), qp_attr_mask::STATE);
    }

    /// Called when one of its requests has failed, or an asynchronous event reports an error on it.
    #[cold]
    pub fn note_failure(&self) {
        if !self.failure_noted.swap(true, SeqCst) {
            self.failed.store(true, SeqCst);
            self.flush_and_poll();
            self.recheck_later();
        }
    }

    /// Has late requests flushed, and has the listener poll the CQs. Some providers make flush
    /// completions only during a poll, and the guest may be asleep waiting for their event.
    fn flush_and_poll(&self) {
        self.flush_late_requests();
        self.alerts.iter().for_each(|alert| alert.poll_soon(&self.context.listener));
    }

    /// For a provider that may have missed a receive posted around the failure: has the listener
    /// call `recheck` later, after which the back end flushes receives itself.
    fn recheck_later(&self) {
        if self.context.provider.late_flush == LateFlush::OnceQueried {
            self.context.listener.recheck_later(self.raw.address());
        }
    }

    #[inline]
    pub fn may_have_failed(&self) -> bool {
        self.failed.load(SeqCst)
    }

    /// Whether it is in the error state. Asking the adapter also brings the provider up to date.
    pub fn is_in_error(&self) -> bool {
        self.state() == qp_state::ERR
            || self.may_have_failed()
                && self.query().is_ok_and(|attr| attr.qp_state == qp_state::ERR)
    }

    /// Call this before a post. Some providers handle a post according to the state that they last
    /// saw, so this queries the state if the queue pair may have failed. Returns whether a receive
    /// posted now would never be flushed by the provider.
    #[inline]
    pub fn learn_of_failure(&self) -> bool {
        let matters =
            matches!(self.context.provider.late_flush, LateFlush::OnceQueried | LateFlush::Never);
        matters && self.is_in_error() && self.strands_receives.load(SeqCst)
    }

    /// Makes sure that requests posted in the error state are flushed. It runs after a post, and
    /// after `note_failure` sets `failed`. So if the two race, either the poster sees `failed`, or
    /// the thread that sets it gets here after the post.
    #[inline]
    pub fn flush_late_requests(&self) {
        if !self.may_have_failed() {
            return;
        }
        if self.strands_receives.load(SeqCst) {
            self.alerts.iter().for_each(|alert| alert.flush_stranded());
        } else if self.context.provider.late_flush == LateFlush::OnceModified {
            self.enter_error_again();
        }
    }

    #[inline]
    pub fn flush_late_receives(&self) {
        match self.context.provider.late_flush {
            // A queue pair that had nothing outstanding may have failed with no sign.
            LateFlush::OnceModified => self.enter_error_again(),
            _ => self.flush_late_requests(),
        }
    }

    fn enter_error_again(&self) {
        let _changing = self.changing.lock();
        if self.ask(qp_attr_mask::STATE).is_ok_and(|attr| attr.qp_state == qp_state::ERR) {
            self.enter(qp_state::ERR);
        }
    }

    /// Moves the queue pair to the error state, and waits until every receive that it took from its
    /// SRQ has completed. The wait ends early if the device is gone, or after
    /// `LAST_RECEIVE_PATIENCE`.
    pub fn stop_receiving(&self) {
        let listener = &self.context.listener;
        if self.state() < qp_state::RTR || self.last_receive_taken.load(SeqCst) {
            return;
        }
        self.last_receive_muted.store(true, SeqCst);
        if self.modify(&in_state(qp_state::ERR), qp_attr_mask::STATE).is_err() {
            return;
        }
        let start = Instant::now();
        while !self.last_receive_taken.load(SeqCst)
            && self.context.tells_last_receive.get() != Some(&false)
        {
            if start.elapsed() > LAST_RECEIVE_PATIENCE || listener.is_gone() {
                // Soft-RoCE in Linux 6.1 never raises the event. Remember that, so that later queue
                // pairs do not wait for it.
                self.context.tells_last_receive.get_or_init(|| false);
                return;
            }
            listener.await_asynchronous_event();
        }
    }
}

fn in_state(qp_state: u32) -> ibv_qp_attr {
    ibv_qp_attr { qp_state, ..ibv_qp_attr::default() }
}

impl Subject for Status {
    fn report(&self, event_type: u32) {
        // Wake the CQs' workers first, so that earlier completions are forwarded before the guest
        // gets the event.
        if matches!(event_type, event_type::QP_FATAL..=event_type::QP_ACCESS_ERR) {
            self.note_failure();
        }
        self.wake_queues();
        if event_type == event_type::QP_LAST_WQE_REACHED {
            self.context.tells_last_receive.get_or_init(|| true);
            self.last_receive_taken.store(true, SeqCst);
            if self.last_receive_muted.swap(true, SeqCst) {
                return;
            }
        }
        self.events.raise(event_type);
    }

    fn recheck(&self) {
        if self.may_have_failed() {
            self.strands_receives.store(true, SeqCst);
            self.flush_and_poll();
        }
    }

    fn stop(&self) {
        self.enter(qp_state::ERR);
    }
}
