//! A queue pair's state, and the part of it that events and completions reach.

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
use crate::library::{Object, done};

/// How long the adapter may take to say that a queue pair has taken its last shared receive.
const LAST_RECEIVE_PATIENCE: Duration = Duration::from_millis(500);

/// Its queue pair lets nobody else keep it past `ibv_destroy_qp`.
pub struct Status {
    context: Arc<Context>,
    raw: Object<ibv_qp>,
    /// As last set or told. The adapter may since have moved it to an error state.
    state: AtomicU32,
    /// Held while the state is changed or asked for.
    changing: Mutex<()>,
    /// It is, or may be, in an error state.
    failed: AtomicBool,
    /// The event for the last shared receive is not the guest's to see: it has had one, or it did
    /// not ask for the error state.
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
        let (changing, failed, last_receive_muted, last_receive_taken) = Default::default();
        let state = qp_state::RESET.into();
        Self {
            context,
            raw,
            state,
            changing,
            failed,
            last_receive_muted,
            last_receive_taken,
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
        // SAFETY: the queue pair exists.
        done(|| unsafe { (self.context.verbs.ibv_modify_qp)(self.raw, &mut { *attr }, mask) })
    }

    fn ask(&self, mask: u32) -> Result<ibv_qp_attr, Errno> {
        let (query, mut attr) = (self.context.verbs.ibv_query_qp, ibv_qp_attr::default());
        // SAFETY: the queue pair exists.
        done(|| unsafe { query(self.raw, &mut attr, mask, &mut Default::default()) })?;
        Ok(attr)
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
        self.follow(attr.qp_state);
        drop(changing);
        if attr.qp_state == qp_state::RESET {
            // Events from before the reset must not count for after it.
            self.context.listener.take_asynchronous_events();
            for flag in [&self.failed, &self.last_receive_muted, &self.last_receive_taken] {
                flag.store(false, SeqCst);
            }
        }
        Ok(())
    }

    pub fn query(&self) -> Result<ibv_qp_attr, Errno> {
        let _changing = self.changing.lock();
        self.ask(2 * qp_attr_mask::DEST_QPN - 1).inspect(|attr| self.follow(attr.qp_state))
    }

    /// A change that only the loss of the device can prevent.
    pub fn enter(&self, qp_state: u32) {
        let _ = self.ask_to_modify(&in_state(qp_state), qp_attr_mask::STATE);
    }

    /// One of its requests has failed.
    #[cold]
    pub fn note_failure(&self) {
        if !self.failed.swap(true, SeqCst) {
            self.flush_late_requests();
        }
    }

    /// Soft-RoCE may learn of a request that is posted in the error state only when it is sent there
    /// again. Either the poster sees `failed` here, or `note_failure` comes after the post.
    #[inline]
    pub fn flush_late_requests(&self) {
        if self.failed.load(SeqCst) {
            let _changing = self.changing.lock();
            match self.ask(qp_attr_mask::STATE).map(|attr| attr.qp_state) {
                Ok(qp_state::ERR) => self.enter(qp_state::ERR),
                // A datagram queue pair may recover from a failed send.
                Ok(qp_state::RTS) => self.failed.store(false, SeqCst),
                _ => {}
            }
        }
    }

    /// A queue pair that had nothing outstanding may have failed with no sign, so its state is asked for.
    #[inline]
    pub fn flush_late_receives(&self) {
        if !self.context.fails_silently {
            return self.flush_late_requests();
        }
        let _changing = self.changing.lock();
        if self.ask(qp_attr_mask::STATE).is_ok_and(|attr| attr.qp_state == qp_state::ERR) {
            self.enter(qp_state::ERR);
        }
    }

    /// Returns once every receive that it took from a shared queue has completed.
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
                // Soft-RoCE in Linux 6.1 never does, and must not cost this every time.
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
        // So that the completions before the event are forwarded before the guest has it.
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

    fn stop(&self) {
        self.enter(qp_state::ERR);
    }
}
