//! What only Ethernet ports have: work queues, indirection tables and flow rules.

use alloc::sync::Arc;
use alloc::vec::Vec;

use verbring_abi::Errno;
use verbring_abi::ports::{
    CreateFlow, CreateRwqIndTable, CreateWq, DestroyFlow, DestroyRwqIndTable, DestroyWq, ModifyWq,
    PostWqRecv, ring_kind,
};
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{
    ibv_flow_attr, ibv_flow_spec, ibv_recv_wr, ibv_rwq_ind_table, ibv_rwq_ind_table_init_attr,
    ibv_wq, ibv_wq_attr, ibv_wq_init_attr, wq_attr_mask, wq_state,
};
use zerocopy::FromBytes;

use super::qp::QpState;
use super::{Context, Cq, Id, Pd, Qp};
use crate::handle::Handle;
use crate::queue::Queue;
use crate::request::{List, Pointers, Refused};
use crate::rings::OrderedSlots;

/// A work queue for receives.
pub struct Wq(Arc<WqState>);

struct WqState {
    handle: Handle,
    queue: Queue<OrderedSlots>,
    number: u32,
    cap: (u32, u32),
}

impl Pd {
    /// `ibv_create_wq`, with the minimum `max_wr` and `max_sge`, and `IBV_WQ_FLAGS_*` flags.
    pub fn create_wq(
        &self,
        cq: &Cq,
        (max_wr, max_sge): (u32, u32),
        create_flags: u32,
    ) -> Result<Wq, Errno> {
        let mut mailbox = self.0.mailbox()?;
        let init_attr = mailbox.put(&ibv_wq_init_attr {
            max_wr,
            max_sge,
            pd: self.0.get(),
            cq: self.0.optional(Some(&cq.0.handle))?,
            comp_mask: (create_flags != 0).into(),
            create_flags,
            ..Default::default()
        });
        let wq = mailbox.create(CreateWq { context: self.0.context().get(), init_attr })?;
        let ibv_wq_init_attr { max_wr, max_sge, .. } = mailbox.get(init_attr);
        let handle = self.0.child(wq, |mailbox, wq| mailbox.call(DestroyWq { wq }));
        let queue = Queue::new(Rules::for_receives(max_sge), Some(cq.0.clone()));
        let number = handle.shown::<ibv_wq>().wq_num;
        let mut state = WqState { number, handle, queue, cap: (max_wr, max_sge) };
        state.queue.attach(&state.handle, ring_kind::RECEIVE, max_wr)?;
        Ok(Wq(Arc::new(state)))
    }
}

impl Wq {
    /// The ID that identifies this work queue in events.
    pub fn id(&self) -> Id {
        Id(self.0.handle.get())
    }

    /// The number that its completions report in `qp_num`.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// The `max_wr` and `max_sge` that were granted.
    pub fn cap(&self) -> (u32, u32) {
        self.0.cap
    }

    /// `ibv_post_wq_recv`.
    ///
    /// # Safety
    ///
    /// As for [`Qp::post_send`].
    pub unsafe fn post_recv(&self, first: *const ibv_recv_wr) -> Result<(), Refused<ibv_recv_wr>> {
        // SAFETY: the caller promises that the list and its SGEs are readable.
        let list = unsafe { List::new(first, &Pointers::NO_OFFSETS) };
        self.0.queue.post(&self.0.handle, list, |mailbox, wq, wr, bad_wr| {
            mailbox.call(PostWqRecv { wq, wr, bad_wr })
        })
    }

    /// `ibv_modify_wq`.
    pub fn modify(&self, attr: &ibv_wq_attr) -> Result<(), Errno> {
        let WqState { handle, queue, .. } = &*self.0;
        let mut ring = handle.host.lock(&queue.ring);
        let mut mailbox = handle.mailbox()?;
        let call = ModifyWq { wq: handle.get(), attr: mailbox.put(attr) };
        Errno::check(mailbox.call(call))?;
        if attr.attr_mask & wq_attr_mask::STATE != 0 {
            let reset = attr.wq_state == wq_state::RESET;
            queue.follow(&handle.host, &mut ring, !reset, reset);
        }
        Ok(())
    }

    /// `ibv_destroy_wq`.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.0.handle.destroy().inspect(|()| self.0.queue.detach(&self.0.handle))
    }
}

impl Drop for WqState {
    fn drop(&mut self) {
        self.handle.release();
        self.queue.detach(&self.handle);
    }
}

/// A table of work queues.
pub struct IndirectionTable(pub(super) Arc<TableState>);

pub(super) struct TableState {
    pub handle: Handle,
    number: u32,
    _queues: Vec<Arc<WqState>>,
}

impl Context {
    /// `ibv_create_rwq_ind_table`. The number of queues must be a power of two.
    pub fn create_indirection_table(&self, queues: &[&Wq]) -> Result<IndirectionTable, Errno> {
        if !queues.len().is_power_of_two() {
            return Err(Errno::EINVAL);
        }
        let handles: Result<Vec<u64>, Errno> =
            queues.iter().map(|wq| self.0.optional(Some(&wq.0.handle))).collect();
        let mut list = self.0.host.allocate(8 * queues.len())?;
        let mut mailbox = self.0.mailbox()?;
        list.write(0, &handles?[..]);
        let log_ind_tbl_size = queues.len().ilog2();
        let ind_tbl = list.physical + self.0.host.window_base;
        let attr = ibv_rwq_ind_table_init_attr { log_ind_tbl_size, ind_tbl, ..Default::default() };
        let init_attr = mailbox.put(&attr);
        let table = mailbox.create(CreateRwqIndTable { context: self.0.get(), init_attr })?;
        let handle =
            self.0.child(table, |mailbox, table| mailbox.call(DestroyRwqIndTable { table }));
        let number = handle.shown::<ibv_rwq_ind_table>().ind_tbl_num;
        let _queues = queues.iter().map(|wq| wq.0.clone()).collect();
        Ok(IndirectionTable(Arc::new(TableState { handle, number, _queues })))
    }
}

impl IndirectionTable {
    /// `ind_tbl_num`.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// `ibv_destroy_rwq_ind_table`.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.0.handle.destroy()
    }
}

/// A flow rule.
pub struct Flow {
    handle: Handle,
    _qp: Arc<QpState>,
}

/// Whether every specification ends within `rule`. The host cannot tell where the slice ends.
fn is_whole<'a>(rule: &'a [u8]) -> bool {
    let skip_spec = |rest: &'a [u8], _| {
        let size = ibv_flow_spec::read_from_prefix(rest).ok()?.0.size;
        rest.get(usize::from(size)..)
    };
    ibv_flow_attr::read_from_prefix(rule)
        .is_ok_and(|(attr, specs)| (0..attr.num_of_specs).try_fold(specs, skip_spec).is_some())
}

impl Qp {
    /// `ibv_create_flow`. `rule` is an `ibv_flow_attr` and the specifications behind it.
    pub fn create_flow(&self, rule: &[u8]) -> Result<Flow, Errno> {
        /// More than the longest rule that the host accepts.
        const ROOM: usize = 1024;
        if rule.len() > ROOM || !is_whole(rule) {
            return Err(Errno::EINVAL);
        }
        let qp = &self.0.handle;
        let mut mailbox = qp.mailbox()?;
        let call = CreateFlow { qp: qp.get(), attr: mailbox.put(rule) };
        let flow = mailbox.create(call)?;
        let handle = qp.context().child(flow, |mailbox, flow| mailbox.call(DestroyFlow { flow }));
        Ok(Flow { handle, _qp: self.0.clone() })
    }
}

impl Flow {
    /// `ibv_destroy_flow`.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.handle.destroy()
    }
}
