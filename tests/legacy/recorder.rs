//! The software adapter with an Ethernet half, which records what it is asked and completes every
//! request at once.

use std::any::Any;
use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::verbs::*;
use verbring_host::hca::*;
use verbring_soft_hca::SoftHca;

pub const MAC: [u8; 6] = [2, 3, 5, 7, 11, 13];
pub const VLAN: u16 = 17;
/// The fields that make a completion queue the Ethernet half's.
pub const FIELDS: u32 = wc_fields::CVLAN | wc_fields::FLOW_TAG | wc_fields::TIMESTAMP;

/// What every receive completes with, apart from its id and its queue's number.
pub const PACKET: Completion = Completion {
    solicited: 0,
    flow_tag: 21,
    timestamp: 22 << 32,
    wc: ibv_wc {
        wr_id: 0,
        status: wc_status::SUCCESS,
        opcode: wc_opcode::RECV,
        vendor_err: 23,
        byte_len: 24,
        imm_data: 25,
        qp_num: 0,
        src_qp: 26,
        wc_flags: wc_flags::WITH_IMM,
        pkey_index: 0,
        slid: 27,
        sl: 8,
        dlid_path_bits: 29,
        cvlan: 30,
    },
};

#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    fn note(&self, line: String) {
        self.0.lock().unwrap().push(line);
    }

    /// The lines since the last time.
    pub fn take(&self) -> String {
        std::mem::take(&mut *self.0.lock().unwrap()).join("; ")
    }
}

pub struct Recorder {
    soft: SoftHca,
    log: Log,
    numbers: AtomicU32,
}

/// A queue pair, a work queue, a table or a rule. They are numbered from 101.
struct Object {
    number: u32,
    log: Log,
    cap: ibv_qp_cap,
    queues: [Option<Arc<dyn Cq>>; 2],
    state: AtomicU32,
}

impl Recorder {
    pub fn new(log: Log) -> Self {
        Self { soft: SoftHca::new().unwrap(), log, numbers: 101.into() }
    }

    fn create(&self, what: String, cap: ibv_qp_cap, queues: [Option<Arc<dyn Cq>>; 2]) -> Object {
        let number = self.numbers.fetch_add(1, Relaxed);
        self.log.note(format!("create {number}: {what}"));
        Object { number, log: self.log.clone(), cap, queues, state: 0.into() }
    }
}

macro_rules! pass_on {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $type),*) -> $result {
            self.soft.$name($($argument),*)
        }
    )*};
}

impl Hca for Recorder {
    pass_on! {
        fn name() -> &str;
        fn query_device() -> Result<ibv_device_attr, Errno>;
        fn query_device_ex() -> Result<ibv_device_attr_ex, Errno>;
        fn query_port(port: u8) -> Result<ibv_port_attr, Errno>;
        fn query_gid(port: u8, index: u32) -> Result<ibv_gid, Errno>;
        fn query_pkey(port: u8, index: u32) -> Result<u16, Errno>;
        fn read_clock() -> Result<u64, Errno>;
        fn alloc_pd() -> Result<Arc<dyn Pd>, Errno>;
        fn reg_mr(pd: &Arc<dyn Pd>, iova: u64, extents: &[Extent], access: u32)
            -> Result<Box<dyn Mr>, Errno>;
        fn alloc_mw(pd: &Arc<dyn Pd>, kind: u32) -> Result<Box<dyn Mw>, Errno>;
        fn create_ah(pd: &Arc<dyn Pd>, address: &ibv_ah_attr) -> Result<Box<dyn Ah>, Errno>;
        fn create_srq(spec: &SrqSpec) -> Result<Arc<dyn Srq>, Errno>;
        fn open_xrcd(file: Option<File>, flags: i32) -> Result<Arc<dyn Xrcd>, Errno>;
        fn open_qp(xrcd: &Arc<dyn Xrcd>, number: u32) -> Result<Arc<dyn Qp>, Errno>;
        fn progress(submit_receives: &mut dyn FnMut()) -> bool;
        fn wake_fd() -> BorrowedFd<'_>;
        fn prepare_sleep() -> Option<Duration>;
        fn end_sleep() -> ();
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<Arc<dyn Cq>, Errno> {
        match spec.fields {
            FIELDS => Ok(Arc::new(Packets(spec.entries, Mutex::default()))),
            _ => self.soft.create_cq(spec),
        }
    }

    fn create_qp(&self, spec: &QpSpec) -> Result<Arc<dyn Qp>, Errno> {
        let what = match &spec.rss {
            _ if spec.kind != qp_type::RAW_PACKET => return self.soft.create_qp(spec),
            None => format!("raw, flags {}", spec.create_flags),
            Some(Rss { table, function, key, fields, .. }) => {
                format!("hash {function} of {fields:#x} with {key:?} over {}", table.number())
            }
        };
        Ok(Arc::new(self.create(what, spec.cap, [spec.send_cq.clone(), spec.recv_cq.clone()])))
    }

    /// Grants one request more than it is asked for.
    fn create_wq(&self, spec: &WqSpec) -> Result<Arc<dyn Wq>, Errno> {
        let (max_recv_wr, max_recv_sge) = (spec.cap.0 + 1, spec.cap.1);
        let cap = ibv_qp_cap { max_recv_wr, max_recv_sge, ..Default::default() };
        let what = format!("queue {:?}, flags {}", spec.cap, spec.flags);
        Ok(Arc::new(self.create(what, cap, [None, Some(spec.cq.clone())])))
    }

    fn create_indirection_table(
        &self,
        queues: &[Arc<dyn Wq>],
    ) -> Result<Arc<dyn IndirectionTable>, Errno> {
        let what = format!("table {:?}", Vec::from_iter(queues.iter().map(|wq| wq.number())));
        Ok(Arc::new(self.create(what, ibv_qp_cap::default(), [None, None])))
    }

    fn resolve_ethernet(&self, address: &ibv_ah_attr) -> Result<([u8; 6], u16), Errno> {
        self.log.note(format!("resolve {}", address.grh.dgid.raw[15]));
        Ok((MAC, VLAN))
    }
}

impl Object {
    fn post(&self, queue: usize, model: Completion, batch: &Batch) -> Result<(), Refused> {
        let cq: &dyn Any = &**self.queues[queue].as_ref().unwrap();
        for request in batch.iter() {
            let (head, verb) = (request.head(), ["send", "receive"][queue]);
            let checksum = u32::from(head.flags) & send_flags::IP_CSUM != 0;
            let lengths = Vec::from_iter(request.sges().iter().map(|sge| sge.length));
            let note = if checksum { " with checksum" } else { "" };
            self.log.note(format!("{verb} {}: {lengths:?}{note}", self.number));
            let wc = ibv_wc { wr_id: head.wr_id, qp_num: self.number, ..model.wc };
            cq.downcast_ref::<Packets>().unwrap().add(Completion { wc, ..model });
        }
        Ok(())
    }
}

impl Qp for Object {
    fn number(&self) -> u32 {
        self.number
    }

    fn cap(&self) -> ibv_qp_cap {
        self.cap
    }

    fn modify(&self, attr: &ibv_qp_attr, _: u32) -> Result<(), Errno> {
        self.state.store(attr.qp_state, Relaxed);
        Ok(())
    }

    fn query(&self) -> Result<ibv_qp_attr, Errno> {
        Ok(ibv_qp_attr { qp_state: self.state.load(Relaxed), ..Default::default() })
    }

    fn post_send(&self, batch: &Batch) -> Result<(), Refused> {
        self.post(0, Completion::default(), batch)
    }

    fn post_recv(&self, batch: &Batch) -> Result<(), Refused> {
        self.post(1, PACKET, batch)
    }

    fn create_flow(&self, FlowRule { attr, specs, .. }: &FlowRule) -> Result<Box<dyn Flow>, Errno> {
        self.log.note(format!("rule for {}, priority {}: {specs:?}", self.number, attr.priority));
        let (log, cap, queues, state) = (self.log.clone(), self.cap, [None, None], 0.into());
        Ok(Box::new(Object { number: 0, log, cap, queues, state }))
    }
}

impl Wq for Object {
    fn number(&self) -> u32 {
        self.number
    }

    fn cap(&self) -> (u32, u32) {
        (self.cap.max_recv_wr, self.cap.max_recv_sge)
    }

    fn modify(&self, attr: &ibv_wq_attr) -> Result<(), Errno> {
        self.log.note(format!("modify {}: state {}", self.number, attr.wq_state));
        Ok(())
    }

    fn post_recv(&self, batch: &Batch) -> Result<(), Refused> {
        self.post(1, PACKET, batch)
    }
}

impl IndirectionTable for Object {
    fn number(&self) -> u32 {
        self.number
    }
}

impl Flow for Object {}

impl Drop for Object {
    fn drop(&mut self) {
        self.log.note(format!("destroy {}", self.number));
    }
}

struct Packets(u32, Mutex<(VecDeque<Completion>, Option<Waker>)>);

impl Packets {
    fn add(&self, completion: Completion) {
        let mut state = self.1.lock().unwrap();
        state.0.push_back(completion);
        state.1.take().inspect(|waker| waker.wake_by_ref());
    }
}

impl Cq for Packets {
    fn capacity(&self) -> u32 {
        self.0
    }

    fn poll(&self, out: &mut [Completion]) -> Result<usize, Errno> {
        let waiting = &mut self.1.lock().unwrap().0;
        Ok(out.iter_mut().map_while(|place| waiting.pop_front().map(|next| *place = next)).count())
    }

    fn arm(&self, waker: &Waker) {
        self.1.lock().unwrap().1 = Some(waker.clone());
    }
}
