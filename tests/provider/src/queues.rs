//! The software adapter's queues with a profile's rules for posting.

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::verbs::{ibv_gid, ibv_qp_attr, ibv_qp_cap, qp_attr_mask, qp_state};
use verbring_host::hca::{Batch, Cq, Events, Qp, Refused};

use crate::adapter::Readable;
use crate::profile::{LateReceive, Profile};
use crate::require;

pub struct CompletionQueue {
    pub soft: Arc<dyn Cq>,
    /// The queue pairs whose receives are flushed by a poll.
    flushed_here: Mutex<Vec<Weak<QueuePair>>>,
}

impl CompletionQueue {
    pub fn around(soft: Arc<dyn Cq>) -> Self {
        Self { soft, flushed_here: Mutex::default() }
    }

    pub fn of(cq: &Arc<dyn Cq>) -> &Self {
        (&**cq as &dyn Any).downcast_ref().expect("one of the stand-in's queues")
    }
}

impl Cq for CompletionQueue {
    fn capacity(&self) -> u32 {
        self.soft.capacity()
    }

    fn poll(&self, out: &mut [Completion]) -> Result<usize, Errno> {
        for pair in self.flushed_here.lock().unwrap().iter().filter_map(Weak::upgrade) {
            for batch in pair.state.lock().unwrap().late.drain(..) {
                pair.soft.post_recv(&batch).expect("room for a receive");
            }
        }
        self.soft.poll(out)
    }

    fn arm(&self, waker: &Waker) {
        self.soft.arm(waker);
    }

    fn notify(&self, solicited_only: bool, channel: &Events) -> Result<(), Errno> {
        self.soft.notify(solicited_only, channel)
    }

    fn resize(&self, entries: u32) -> Result<(), Errno> {
        self.soft.resize(entries)
    }
}

pub struct QueuePair {
    soft: Arc<dyn Qp>,
    profile: Profile,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `ibv_qp.state`, which only `ibv_modify_qp` and `ibv_query_qp` bring up to date.
    cached: u32,
    /// Receives that were posted in the error state, and have not been flushed.
    late: Vec<Batch>,
}

impl QueuePair {
    pub fn around(
        soft: Arc<dyn Qp>,
        profile: Profile,
        receives: Option<&CompletionQueue>,
    ) -> Arc<Self> {
        let pair = Arc::new(Self { soft, profile, state: Mutex::default() });
        if let (LateReceive::FlushedInPoll, Some(cq)) = (profile.late_receive, receives) {
            cq.flushed_here.lock().unwrap().push(Arc::downgrade(&pair));
        }
        pair
    }
}

fn copy_of(receives: &Batch) -> Batch {
    let mut copy = Batch::default();
    for receive in receives.iter() {
        copy.push(receive.head(), [0; 2], receive.sges(), |_, _| Ok(())).expect("no inline data");
    }
    copy
}

impl Qp for QueuePair {
    fn number(&self) -> u32 {
        self.soft.number()
    }

    fn cap(&self) -> ibv_qp_cap {
        self.soft.cap()
    }

    fn modify(&self, attr: &ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        let mut state = self.state.lock().unwrap();
        self.soft.modify(attr, mask)?;
        if mask & qp_attr_mask::STATE != 0 {
            state.cached = attr.qp_state;
        }
        if state.cached == qp_state::RESET {
            state.late.clear();
        }
        Ok(())
    }

    fn query(&self) -> Result<ibv_qp_attr, Errno> {
        self.soft.query().inspect(|attr| self.state.lock().unwrap().cached = attr.qp_state)
    }

    fn post_send(&self, batch: &Batch) -> Result<(), Refused> {
        for head in batch.iter().map(|request| request.head()) {
            let opcode = head.opcode;
            require(
                self.profile.opcodes >> opcode & 1 != 0,
                format_args!("it has no opcode {opcode}"),
            );
            let is_copied = !head.is_inline() || self.profile.copies_inline_data;
            require(is_copied, format_args!("it does not copy inline data"));
        }
        self.soft.post_send(batch)
    }

    fn post_recv(&self, batch: &Batch) -> Result<(), Refused> {
        let mut state = self.state.lock().unwrap();
        let is_flushed = match self.profile.late_receive {
            LateReceive::FlushedByHardware => true,
            LateReceive::FlushedIfKnown => state.cached == qp_state::ERR && state.late.is_empty(),
            LateReceive::FlushedInPoll | LateReceive::Stranded => false,
        };
        if is_flushed || self.soft.query().is_ok_and(|attr| attr.qp_state != qp_state::ERR) {
            return self.soft.post_recv(batch);
        }
        state.late.push(copy_of(batch));
        Ok(())
    }

    fn send_room(&self) -> Result<u32, Errno> {
        self.soft.send_room()
    }

    fn join(&self, gid: ibv_gid, lid: u16) -> Result<(), Errno> {
        self.soft.join(gid, lid)
    }

    fn leave(&self, gid: ibv_gid, lid: u16) -> Result<(), Errno> {
        self.soft.leave(gid, lid)
    }
}

/// A queue pair for raw packets, which checks them and sends them nowhere.
pub struct PacketQueue {
    /// Flushes them in the error state.
    pub soft: Arc<dyn Qp>,
    pub header: u32,
    pub readable: Readable,
}

impl PacketQueue {
    fn has_failed(&self) -> bool {
        self.soft.query().is_ok_and(|attr| attr.qp_state == qp_state::ERR)
    }
}

impl Qp for PacketQueue {
    fn number(&self) -> u32 {
        self.soft.number()
    }

    fn cap(&self) -> ibv_qp_cap {
        self.soft.cap()
    }

    fn modify(&self, attr: &ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        if attr.qp_state != qp_state::ERR {
            return Ok(());
        }
        if !self.has_failed() {
            use qp_attr_mask::{ACCESS_FLAGS, PKEY_INDEX, PORT, STATE};
            let init = ibv_qp_attr { qp_state: qp_state::INIT, port_num: 1, ..Default::default() };
            self.soft.modify(&init, STATE | PKEY_INDEX | PORT | ACCESS_FLAGS)?;
        }
        self.soft.modify(attr, mask)
    }

    fn query(&self) -> Result<ibv_qp_attr, Errno> {
        let qp_state = if self.has_failed() { qp_state::ERR } else { qp_state::RTS };
        Ok(ibv_qp_attr { qp_state, ..Default::default() })
    }

    fn post_send(&self, batch: &Batch) -> Result<(), Refused> {
        for request in batch.iter() {
            let mut first = request.inline_data().len() as u32;
            if !request.head().is_inline() {
                first = request.sges().first().map_or(0, |sge| sge.length);
                let readable = self.readable.lock().unwrap();
                let is_readable = request.sges().iter().all(|sge| readable.contains(&sge.lkey));
                require(is_readable, format_args!("it reads a raw packet at its address"));
            }
            require(
                first >= self.header,
                format_args!("it reads beyond {first} bytes of a raw packet"),
            );
        }
        if self.has_failed() { self.soft.post_send(batch) } else { Ok(()) }
    }

    fn post_recv(&self, _: &Batch) -> Result<(), Refused> {
        Ok(())
    }
}
