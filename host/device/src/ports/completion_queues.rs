//! The verbs that create, resize and destroy CQs.

use std::sync::Arc;

use parking_lot::Mutex;
use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::ports::{CreateCq, CreateCqEx, DestroyCq, ReqNotifyCq, ResizeCq, arming};
use verbring_abi::verbs::{cq_flags, cq_init_mask, ibv_cq, ibv_cq_init_attr_ex, wc_fields};

use super::Handlers;
use super::capacity::queue_bytes;
use super::discovery::Context;
use super::events::Channel;
use crate::events::Subscription;
use crate::hca::{Cq, CqSpec};
use crate::limits::{Charge, Limit};
use crate::memory::{LegacyPointer, field};
use crate::workers::Attachment;

/// The size of `ibv_cq_ex` in 2017.
const EXTENDED_LEN: usize = 272;

pub(super) struct CompletionQueue {
    pub ring: Option<Attachment>,
    pub cq: Arc<dyn Cq>,
    /// For an extended CQ, the current completion of its poll.
    pub current: Option<Mutex<Completion>>,
    pub channel: Option<Subscription>,
    pub events: Subscription,
    bytes: Charge,
}

impl Handlers {
    pub(super) fn create_cq(&self, call: CreateCq) -> Result<u64, Errno> {
        let CreateCq { context, cqe, cq_context, channel, comp_vector } = call;
        let cqe = cqe as u32;
        let comp_vector = comp_vector as u32;
        let init =
            ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
        self.create_any_cq(context, init, false)
    }

    pub(super) fn create_cq_ex(&self, call: CreateCqEx) -> Result<u64, Errno> {
        self.create_any_cq(call.context, self.memory.read(LegacyPointer(call.init_attr))?, true)
    }

    fn create_any_cq(
        &self,
        context: u64,
        init: ibv_cq_init_attr_ex,
        extended: bool,
    ) -> Result<u64, Errno> {
        use wc_fields::{CVLAN, FLOW_TAG, STANDARD, TIMESTAMP};
        let ibv_cq_init_attr_ex { cqe, cq_context, channel, .. } = init;
        let flags = if init.comp_mask & cq_init_mask::FLAGS == 0 { 0 } else { init.flags };
        let charge = self.budget.charge(Limit::CompletionQueues, 1)?;
        let mut objects = self.objects.write();
        let asynchronous = objects.get::<Context>(context)?.events.0.clone();
        let queue =
            objects.get_optional::<Channel>(context, channel)?.map(|channel| channel.0.0.clone());
        if cqe as i32 <= 0 || init.comp_vector != 0 {
            return Err(Errno::EINVAL);
        }
        if init.comp_mask & !cq_init_mask::FLAGS != 0
            || flags & !(cq_flags::SINGLE_THREADED | cq_flags::IGNORE_OVERRUN) != 0
            || init.wc_flags & !u64::from(STANDARD | TIMESTAMP | CVLAN | FLOW_TAG) != 0
        {
            return Err(Errno::EOPNOTSUPP);
        }

        self.check_depth(cqe, |attr| attr.max_cqe)?;
        let bytes = self.budget.charge(Limit::QueueBytes, queue_bytes(cqe, 1))?;
        let frame = (0, if extended { EXTENDED_LEN - size_of::<ibv_cq>() } else { 0 });
        objects.create_framed(&self.memory, charge, frame, &[context, channel], |handle| {
            let events = Subscription::new(&asynchronous, handle, 0);
            let cq = self.hca.create_cq(&CqSpec {
                entries: cqe,
                fields: init.wc_flags as u32 & !STANDARD,
                standard_fields: init.wc_flags as u32 & STANDARD,
                has_channel: queue.is_some(),
                ignore_overrun: flags & cq_flags::IGNORE_OVERRUN != 0,
                events: events.events(),
            })?;
            let cqe = cq.capacity() as i32;
            let shown = ibv_cq { context, channel, cq_context, cqe, ..ibv_cq::default() };
            let channel = queue.map(|queue| Subscription::new(&queue, handle, cq_context));
            let current = extended.then(Mutex::default);
            Ok((CompletionQueue { ring: None, cq, current, channel, events, bytes }, shown))
        })
    }

    pub(super) fn resize_cq(&self, call: ResizeCq) -> Result<(), Errno> {
        let entries =
            u32::try_from(call.cqe).ok().filter(|entries| *entries > 0).ok_or(Errno::EINVAL)?;
        // Finish pending work first, so that whether the completions fit the new size does not
        // depend on when a worker last ran.
        self.workers.take_over();
        self.workers.catch_up();
        let mut objects = self.after_submitting();
        let CompletionQueue { cq, bytes, .. } = objects.get_mut(call.cq)?;
        self.check_depth(entries, |attr| attr.max_cqe)?;
        let old = bytes.amount();
        let new = queue_bytes(entries, 1);
        bytes.change_to(old.max(new))?;
        let resized = cq.resize(entries);
        bytes.change_to(if resized.is_ok() { new } else { old }).and(resized)?;
        self.memory.write(field!(call.cq, ibv_cq, cqe), &cq.capacity())
    }

    pub(super) fn req_notify_cq(&self, call: ReqNotifyCq) -> Result<(), Errno> {
        let objects = self.objects.read();
        let CompletionQueue { ring, cq, channel, .. } = objects.get(call.cq)?;
        self.budget.charge(Limit::Events, channel.is_some().into())?;
        match (ring, channel) {
            (_, None) => Ok(()),
            (None, Some(channel)) => cq.notify(call.solicited_only != 0, &channel.events()),
            (Some(ring), Some(_)) => {
                cq.expect_events(call.solicited_only & arming::SOLICITED_ONLY != 0);
                ring.notify(call.solicited_only);
                self.workers.take_over();
                self.workers.expect_no_help();
                Ok(())
            }
        }
    }

    pub(super) fn destroy_cq(&self, call: DestroyCq) -> Result<(), Errno> {
        let mut objects = self.objects.write();
        let CompletionQueue { channel, events, .. } = objects.get(call.cq)?;
        channel.iter().chain([events]).try_for_each(Subscription::check_acknowledged)?;
        objects.destroy::<CompletionQueue>(call.cq)
    }
}
