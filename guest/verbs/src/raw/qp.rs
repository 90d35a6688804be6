//! Queue pairs: their states, and posting to them.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;

use verbring_abi::Errno;
use verbring_abi::ports::{
    AttachMcast, BindMw, DetachMcast, ModifyQp, PostRecv, PostSend, PostSendAll, QueryQp, ShareQp,
};
use verbring_abi::verbs::{
    RETRY_FOR_EVER, ibv_gid, ibv_mw_bind, ibv_qp_attr, ibv_qp_cap, ibv_qp_init_attr, ibv_recv_wr,
    ibv_send_wr, mw_type, next_rkey, qp_attr_mask, qp_state, qp_type,
};

use super::srq::SrqState;
use super::{Id, Mr, Mw};
use crate::direct::Connection;
use crate::handle::Handle;
use crate::host::Mailbox;
use crate::lock::Lock;
use crate::queue::Queue;
use crate::request::{List, Pointers, Refused};
use crate::rings::OrderedSlots;

/// A queue pair.
pub struct Qp(pub(super) Arc<QpState>);

pub(super) struct QpState {
    pub handle: Handle,
    pub send: Queue<OrderedSlots>,
    pub receive: Queue<OrderedSlots>,
    pub pointers: Pointers,
    pub number: u32,
    pub kind: u32,
    pub signal_all: bool,
    pub cap: ibv_qp_cap,
    pub srq: Option<Arc<SrqState>>,
    pub groups: Lock<Vec<(ibv_gid, u16)>>,
    pub _table: Option<Arc<dyn Any + Send + Sync>>,
}

impl Qp {
    /// The ID that identifies this queue pair in events.
    pub fn id(&self) -> Id {
        Id(self.0.handle.get())
    }

    /// The queue pair number.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// The capacities that were granted.
    pub fn cap(&self) -> ibv_qp_cap {
        self.0.cap
    }

    /// `ibv_post_send`. Where a work request points to an address handle, memory window or region,
    /// this library's object must lie at that pointer plus the queue pair's
    /// [`Offsets`](super::Offsets).
    ///
    /// # Safety
    ///
    /// The work requests from `first` on must be readable, as must their SGE lists, their inline
    /// data and the objects that they point to. Buffers that are not inline belong to the adapter
    /// until their work request completes.
    #[inline(always)]
    pub unsafe fn post_send(&self, first: *const ibv_send_wr) -> Result<(), Refused<ibv_send_wr>> {
        // SAFETY: the caller promises that the list and all that it points to are readable.
        self.0.post_send(unsafe { List::new(first, &self.0.pointers) })
    }

    /// The same, but every request is posted or none, as by `ibv_wr_complete`.
    ///
    /// # Safety
    ///
    /// As for [`Qp::post_send`].
    pub unsafe fn post_send_all(&self, first: *const ibv_send_wr) -> Result<(), Errno> {
        // SAFETY: the caller promises that the list and all that it points to are readable.
        let Some(list) = (unsafe { List::new(first, &self.0.pointers) }) else { return Ok(()) };
        self.0.send.post_all(&self.0.handle, list, |mailbox, qp, wr, bad_wr, count| {
            mailbox.call(PostSendAll { qp, wr, bad_wr, count })
        })
    }

    /// `ibv_post_recv`.
    ///
    /// # Safety
    ///
    /// As for [`Qp::post_send`].
    #[inline(always)]
    pub unsafe fn post_recv(&self, first: *const ibv_recv_wr) -> Result<(), Refused<ibv_recv_wr>> {
        // SAFETY: the caller promises that the list and all that it points to are readable.
        let list = unsafe { List::new(first, &Pointers::NO_OFFSETS) };
        self.0.receive.post(&self.0.handle, list, |mailbox, qp, wr, bad_wr| {
            mailbox.call(PostRecv { qp, wr, bad_wr })
        })
    }

    /// `ibv_bind_mw`, with `mr` in place of the pointer in `bind`. The window has its new key on
    /// return. Peers can reach the memory once the request has completed.
    pub fn bind_mw(&self, mw: &Mw, mr: Option<&Mr>, mut bind: ibv_mw_bind) -> Result<(), Errno> {
        let qp = &self.0.handle;
        let (window, old) = mw.names(mw_type::TYPE_1)?;
        if mr.is_some_and(|mr| !mr.shares_domain(window)) {
            return Err(Errno::EPERM);
        }
        if qp.host.has_rings() {
            bind.bind_info.mr =
                mr.map_or(0, |mr| core::ptr::from_ref(mr).expose_provenance() as u64);
            let request =
                bind.to_request(core::ptr::from_ref(mw).expose_provenance() as u64, next_rkey(old));
            let pointers = Pointers { windows: mw_type::TYPE_1, ..Pointers::NO_OFFSETS };
            // SAFETY: the work request has no SGEs and no successor, and its pointers come from
            // references that outlive the post.
            let list = unsafe { List::new(&raw const request, &pointers) };
            self.0.post_send(list).map_err(|refused| refused.errno)?;
        } else {
            bind.bind_info.mr = qp.optional(mr.map(|mr| mr.names().0))?;
            // Hold the send queue's lock as any post does, so that the bind cannot land in the
            // middle of another thread's list.
            let _posting = qp.host.lock(&self.0.send.ring);
            let mut mailbox = qp.mailbox()?;
            let call = BindMw { qp: qp.get(), mw: window.get(), bind: mailbox.put(&bind) };
            Errno::check(mailbox.call(call))?;
        }
        mw.set_rkey(next_rkey(old));
        Ok(())
    }

    /// `ibv_modify_qp`.
    pub fn modify(&self, attr: &ibv_qp_attr, attr_mask: u32) -> Result<(), Errno> {
        let mut mailbox = self.0.handle.mailbox()?;
        let call = ModifyQp { qp: self.0.handle.get(), attr: mailbox.put(attr), attr_mask };
        let state = (attr_mask & qp_attr_mask::STATE != 0).then_some(attr.qp_state);
        if state == Some(qp_state::RESET) {
            self.0.make_room_for_shared_receives();
        }
        // A finite RNR retry count lets a late receive break the connection. It is the remote
        // requester's count that matters, but both ends usually set the same one.
        if attr_mask & qp_attr_mask::RNR_RETRY != 0 && attr.rnr_retry < RETRY_FOR_EVER {
            self.0.beware_of_late_receives();
        }
        self.0.follow_state(|| Errno::check(mailbox.call(call)).map(|()| ((), state)))?;
        if state == Some(qp_state::RTR) {
            self.0.share(&mut mailbox);
        }
        Ok(())
    }

    /// `ibv_query_qp`, for all attributes.
    pub fn query(&self) -> Result<ibv_qp_attr, Errno> {
        let mut mailbox = self.0.handle.mailbox()?;
        let qp = self.0.handle.get();
        let init_attr = mailbox.reserve(size_of::<ibv_qp_init_attr>());
        self.0.follow_state(|| {
            let attr: ibv_qp_attr =
                mailbox.query(|attr| QueryQp { qp, attr, attr_mask: !0, init_attr })?;
            Ok((attr, Some(attr.qp_state)))
        })
    }

    /// `ibv_attach_mcast`.
    pub fn attach_mcast(&self, group: ibv_gid, lid: u16) -> Result<(), Errno> {
        let QpState { handle, groups, .. } = &*self.0;
        let mut groups = handle.host.lock(groups);
        let mut mailbox = handle.mailbox()?;
        let call = AttachMcast { qp: handle.get(), gid: mailbox.put(&group), lid };
        Errno::check(mailbox.call(call)).map(|()| groups.push((group, lid)))
    }

    /// `ibv_detach_mcast`.
    pub fn detach_mcast(&self, group: ibv_gid, lid: u16) -> Result<(), Errno> {
        self.0.leave(group, lid)
    }

    /// `ibv_destroy_qp`.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.0.make_room_for_shared_receives();
        self.0.handle.destroy().inspect(|()| self.0.detach())
    }
}

impl QpState {
    #[inline(always)]
    fn post_send(&self, list: Option<List<ibv_send_wr>>) -> Result<(), Refused<ibv_send_wr>> {
        self.send.post(&self.handle, list, |mailbox, qp, wr, bad_wr| {
            mailbox.call(PostSend { qp, wr, bad_wr })
        })
    }

    /// Puts a new connection on the direct path, if the host lets it.
    fn share(&self, mailbox: &mut Mailbox) -> Option<()> {
        let host = &self.handle.host;
        let direct = host.direct.as_ref().filter(|_| self.kind == qp_type::RC)?;
        let mut sends = host.lock(&self.send.ring);
        let sends = sends.as_mut()?;
        let (receives, receiver) = match &self.srq {
            Some(srq) => (host.lock(&srq.queue.ring).as_ref()?.ring(), &srq.handle),
            None => (host.lock(&self.receive.ring).as_ref()?.ring(), &self.handle),
        };
        let connection = Connection {
            number: self.number,
            peer: None,
            sends: sends.ring(),
            board: sends.board.clone(),
            ring_number: sends.number,
            receives,
            signal_all: self.signal_all,
            domains: [self.handle.parent()?.get(), receiver.parent()?.get()],
            send_cq: self.send.cq.clone()?,
            recv_cq: self.receive.cq.clone()?,
            permit: mailbox.create(ShareQp { qp: self.handle.get() }).ok()?,
        };
        direct.add(host, connection);
        sends.direct = Some(self.number);
        Some(())
    }

    pub fn beware_of_late_receives(&self) {
        match &self.srq {
            Some(srq) => srq.queue.beware_of_late_receives(&self.handle.host),
            None => self.receive.beware_of_late_receives(&self.handle.host),
        }
    }

    /// Runs `verb` with both queues locked, so that no post is under way. If it returns the queue
    /// pair's state, updates both queues to match.
    fn follow_state<T>(
        &self,
        verb: impl FnOnce() -> Result<(T, Option<u32>), Errno>,
    ) -> Result<T, Errno> {
        let host = &self.handle.host;
        let mut sends = host.lock(&self.send.ring);
        let mut receives = host.lock(&self.receive.ring);
        let (result, state) = verb()?;
        if let Some(state) = state {
            let reset = state == qp_state::RESET;
            self.send.follow(host, &mut sends, state >= qp_state::RTS, reset);
            self.receive.follow(host, &mut receives, !reset, reset);
            if reset {
                self.disown_shared_receives();
            }
        }
        Ok(result)
    }

    /// Drains the receive CQ's ring before a reset or destruction. The host then has room for a CQE
    /// for each SRQ receive that this queue pair has taken, which frees that receive's slot.
    fn make_room_for_shared_receives(&self) {
        self.compact_shared_receives(None);
    }

    fn disown_shared_receives(&self) {
        self.compact_shared_receives(Some(self.number));
    }

    fn compact_shared_receives(&self, gone: Option<u32>) {
        if let Some(ring) = self.receive.completions().filter(|_| self.srq.is_some()) {
            self.handle.host.lock(ring).compact(gone);
        }
    }

    fn leave(&self, group: ibv_gid, lid: u16) -> Result<(), Errno> {
        let mut groups = self.handle.host.lock(&self.groups);
        let mut mailbox = self.handle.mailbox()?;
        let call = DetachMcast { qp: self.handle.get(), gid: mailbox.put(&group), lid };
        Errno::check(mailbox.call(call)).map(|()| groups.retain(|known| *known != (group, lid)))
    }

    fn leave_direct_path(&self) {
        let host = &self.handle.host;
        let number = host.lock(&self.send.ring).as_mut().and_then(|ring| ring.direct.take());
        if let (Some(direct), Some(number)) = (&host.direct, number) {
            direct.remove(host, number);
        }
    }

    fn detach(&self) {
        self.leave_direct_path();
        self.send.detach(&self.handle);
        self.receive.detach(&self.handle);
        self.disown_shared_receives();
    }
}

impl Drop for QpState {
    fn drop(&mut self) {
        // This is needed even if the context was closed, which has destroyed the host's queue pair.
        self.leave_direct_path();
        if self.handle.get() != 0 {
            // If a multicast group cannot be left, the host's queue pair cannot be destroyed, and
            // its rings are leaked.
            for (group, lid) in self.groups.get_mut().clone() {
                let _ = self.leave(group, lid);
            }
            self.make_room_for_shared_receives();
            self.handle.release();
            self.detach();
        }
    }
}
