//! Shared receive queues and XRC domains.

use alloc::sync::Arc;
use core::sync::atomic::Ordering::Relaxed;

use verbring_abi::Errno;
use verbring_abi::ports::{
    CloseXrcd, CreateSrq, CreateSrqEx, DestroySrq, GetSrqNum, ModifySrq, OpenXrcd, PostSrqRecv,
    QuerySrq, ring_kind,
};
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{
    ibv_recv_wr, ibv_srq_attr, ibv_srq_init_attr_ex, ibv_xrcd_init_attr, srq_init_mask, srq_type,
    xrcd_init_mask,
};

use super::{Context, Cq, CqState, Id, Pd};
use crate::handle::Handle;
use crate::queue::Queue;
use crate::request::{List, Pointers, Refused};
use crate::rings::{Requests, SrqSlots, SrqWrIds};

/// An XRC domain.
pub struct Xrcd(pub(super) Arc<Handle>);

impl Context {
    /// `ibv_open_xrcd`. The VMM says what file a `descriptor` other than -1 stands for.
    pub fn open_xrcd(&self, descriptor: i32, oflags: i32) -> Result<Xrcd, Errno> {
        let mut mailbox = self.0.mailbox()?;
        let comp_mask = xrcd_init_mask::FD | xrcd_init_mask::OFLAGS;
        let init_attr = mailbox.put(&ibv_xrcd_init_attr { comp_mask, fd: descriptor, oflags });
        let xrcd = mailbox.create(OpenXrcd { context: self.0.get(), init_attr })?;
        Ok(Xrcd(Arc::new(self.0.child(xrcd, |mailbox, xrcd| mailbox.call(CloseXrcd { xrcd })))))
    }
}

impl Xrcd {
    /// `ibv_close_xrcd`.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.0.destroy()
    }
}

/// A shared receive queue.
pub struct Srq(pub(super) Arc<SrqState>);

pub(super) struct SrqState {
    pub handle: Handle,
    pub queue: Queue<SrqSlots>,
    /// Absent on the exit transport.
    wr_ids: Option<Arc<SrqWrIds>>,
    attr: ibv_srq_attr,
    _xrcd: Option<Arc<Handle>>,
}

impl Pd {
    /// `ibv_create_srq`, or with an XRC domain and a completion queue `ibv_create_srq_ex`.
    pub fn create_srq(&self, attr: ibv_srq_attr, xrc: Option<(&Xrcd, &Cq)>) -> Result<Srq, Errno> {
        use srq_init_mask::{CQ, PD, TYPE, XRCD};
        let pd = self.0.get();
        let mut mailbox = self.0.mailbox()?;
        // `ibv_srq_init_attr_ex` begins with `ibv_srq_init_attr`, so one copy serves either verb.
        let init_attr = mailbox.put(&ibv_srq_init_attr_ex {
            attr,
            comp_mask: TYPE | PD | XRCD | CQ,
            srq_type: srq_type::XRC,
            pd,
            xrcd: self.0.optional(xrc.map(|(xrcd, _)| &*xrcd.0))?,
            cq: self.0.optional(xrc.map(|(_, cq)| &cq.0.handle))?,
            ..Default::default()
        });
        let srq = match xrc {
            None => mailbox.create(CreateSrq { pd, init_attr }),
            Some(_) => mailbox.create(CreateSrqEx { context: self.0.context().get(), init_attr }),
        }?;
        let attr = mailbox.get::<ibv_srq_init_attr_ex>(init_attr).attr;
        drop(mailbox);

        let mut state = SrqState {
            handle: self.0.child(srq, |mailbox, srq| mailbox.call(DestroySrq { srq })),
            queue: Queue::new(Rules::for_receives(attr.max_sge), xrc.map(|(_, cq)| cq.0.clone())),
            wr_ids: self.0.host.has_rings().then(|| SrqWrIds::new(attr.max_wr)),
            attr,
            _xrcd: xrc.map(|(xrcd, _)| xrcd.0.clone()),
        };
        if let Some(slots) = state.wr_ids.clone().map(SrqSlots::new) {
            let rules = &state.queue.rules;
            let ring =
                Requests::attach(&state.handle, ring_kind::RECEIVE, attr.max_wr, rules, slots);
            state.queue.ring.get_mut().insert(ring.map_err(|(_, errno)| errno)?).open = true;
        }
        if let Some((_, cq)) = xrc {
            state.complete_to(&cq.0);
        }
        Ok(Srq(Arc::new(state)))
    }
}

impl Srq {
    /// The ID that identifies this SRQ in events.
    pub fn id(&self) -> Id {
        Id(self.0.handle.get())
    }

    /// The `max_wr` and `max_sge` that were granted.
    pub fn cap(&self) -> (u32, u32) {
        (self.0.attr.max_wr, self.0.attr.max_sge)
    }

    /// `ibv_get_srq_num`.
    pub fn number(&self) -> Result<u32, Errno> {
        self.0.handle.mailbox()?.query(|srq_num| GetSrqNum { srq: self.0.handle.get(), srq_num })
    }

    /// `ibv_post_srq_recv`.
    ///
    /// # Safety
    ///
    /// As for [`Qp::post_send`](super::Qp::post_send).
    #[inline(always)]
    pub unsafe fn post_recv(&self, first: *const ibv_recv_wr) -> Result<(), Refused<ibv_recv_wr>> {
        // SAFETY: the caller promises that the list and its SGEs are readable.
        let list = unsafe { List::new(first, &Pointers::NO_OFFSETS) };
        self.0.queue.post(&self.0.handle, list, |mailbox, srq, wr, bad_wr| {
            mailbox.call(PostSrqRecv { srq, wr, bad_wr })
        })
    }

    /// `ibv_modify_srq`.
    pub fn modify(&self, attr: &ibv_srq_attr, attr_mask: u32) -> Result<(), Errno> {
        let mut mailbox = self.0.handle.mailbox()?;
        let call = ModifySrq { srq: self.0.handle.get(), attr: mailbox.put(attr), attr_mask };
        Errno::check(mailbox.call(call))
    }

    /// `ibv_query_srq`.
    pub fn query(&self) -> Result<ibv_srq_attr, Errno> {
        self.0.handle.mailbox()?.query(|attr| QuerySrq { srq: self.0.handle.get(), attr })
    }

    /// `ibv_destroy_srq`.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.0.handle.destroy().inspect(|()| self.0.detach())
    }
}

impl SrqState {
    /// Adds the SRQ to `cq`'s queue table, so that polling can match its CQEs with their receives.
    pub fn complete_to(&self, cq: &CqState) {
        if let (Some(wr_ids), Some(ring)) = (&self.wr_ids, &cq.ring) {
            self.handle.host.lock(ring).queues.add_srq(wr_ids);
        }
    }

    fn detach(&self) {
        if let (Some(_), Some(wr_ids)) = (self.queue.take_ring(&self.handle), &self.wr_ids) {
            wr_ids.is_destroyed.store(true, Relaxed);
            if let Some(completions) = self.queue.completions() {
                self.handle.host.lock(completions).compact(None);
            }
        }
    }
}

impl Drop for SrqState {
    fn drop(&mut self) {
        self.handle.release();
        self.detach();
    }
}
