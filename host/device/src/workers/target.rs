//! One interface to the adapter's send queues, receive queues, SRQs and work queues. Requests go
//! through it whether they come from a ring or from a VM exit.

use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{
    event_type, ibv_qp_attr, ibv_wq_attr, qp_attr_mask, qp_state, wq_attr_mask, wq_state,
};

use crate::events::Events;
use crate::hca::{Batch, Qp, Refused, SharedRing, Srq, Wq};
use crate::stats::{Histogram, Tally};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Receive,
    Send,
}

impl Direction {
    #[inline]
    pub fn histogram(self, tally: &mut Tally) -> &mut Histogram {
        match self {
            Self::Send => &mut tally.send,
            Self::Receive => &mut tally.recv,
        }
    }
}

#[derive(Clone)]
pub(crate) enum Sink {
    Sends(Arc<dyn Qp>),
    Receives(Arc<dyn Qp>),
    Srq(Arc<dyn Srq>),
    Work(Arc<dyn Wq>),
}

#[derive(Clone)]
pub(crate) struct Target {
    pub sink: Sink,
    pub rules: Rules,
    pub events: Events,
}

impl Target {
    pub fn direction(&self) -> Direction {
        if matches!(self.sink, Sink::Sends(_)) { Direction::Send } else { Direction::Receive }
    }

    #[inline]
    pub fn post(&self, batch: &Batch) -> Result<(), Refused> {
        match &self.sink {
            Sink::Sends(qp) => qp.post_send(batch),
            Sink::Receives(qp) => qp.post_recv(batch),
            Sink::Srq(srq) => srq.post_recv(batch),
            Sink::Work(wq) => wq.post_recv(batch),
        }
    }

    pub fn share(&self, ring: SharedRing) -> Result<(), Errno> {
        match &self.sink {
            Sink::Sends(qp) => qp.share_sends(ring),
            Sink::Receives(qp) => qp.share_receives(ring),
            Sink::Srq(srq) => srq.share_receives(ring),
            Sink::Work(_) => Err(Errno::EOPNOTSUPP),
        }
    }

    /// Has the adapter look at a shared ring.
    pub fn take_requests(&self) {
        if let Sink::Sends(qp) | Sink::Receives(qp) = &self.sink {
            qp.take_requests();
        }
    }

    /// The `qp_num` of the queue's completions, if they all have the same.
    pub fn number(&self) -> Option<u32> {
        match &self.sink {
            Sink::Sends(qp) | Sink::Receives(qp) => Some(qp.number()),
            Sink::Srq(_) => None,
            Sink::Work(wq) => Some(wq.number()),
        }
    }

    /// Moves the queue to its error state, if it has one.
    pub fn fail(&self) {
        let outcome = match &self.sink {
            Sink::Sends(qp) | Sink::Receives(qp) => {
                let attr = ibv_qp_attr { qp_state: qp_state::ERR, ..ibv_qp_attr::default() };
                qp.modify(&attr, qp_attr_mask::STATE)
            }
            Sink::Srq(_) => Ok(()),
            Sink::Work(wq) => {
                let attr_mask = wq_attr_mask::STATE;
                let wq_state = wq_state::ERR;
                wq.modify(&ibv_wq_attr { attr_mask, wq_state, ..ibv_wq_attr::default() })
            }
        };
        if let Err(errno) = outcome {
            tracing::debug!(queue = self.number(), %errno, "no change to the error state");
        }
    }

    /// Raises the queue's fatal asynchronous event, for a failure that no completion reports.
    pub fn report_failure(&self) {
        self.events.raise(self.fatal_event());
    }

    pub fn fatal_event(&self) -> u32 {
        match self.sink {
            Sink::Sends(_) | Sink::Receives(_) => event_type::QP_FATAL,
            Sink::Srq(_) => event_type::SRQ_ERR,
            Sink::Work(_) => event_type::WQ_FATAL,
        }
    }
}
