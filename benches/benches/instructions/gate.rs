//! A wrapper around the software adapter that blocks the worker between the rounds of its loop. The
//! worker then finds the same work in every round, and never spins or sleeps, so its instruction
//! count does not depend on scheduling.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_device_attr, ibv_gid, ibv_port_attr};
use verbring_host::hca::{Cq, CqSpec, Extent, Hca, Mr, Pd, Qp, QpSpec};
use verbring_soft_hca::SoftHca;

use crate::callgrind;

pub struct Gate {
    hca: SoftHca,
    closed: AtomicBool,
    /// The worker's current round is counted.
    counting: AtomicBool,
    /// Both threads wait here twice in each round: once when the worker arrives at the gate, and
    /// once to release it.
    meeting: Barrier,
}

impl Gate {
    pub fn new(hca: SoftHca) -> Self {
        Self { hca, closed: false.into(), counting: false.into(), meeting: Barrier::new(2) }
    }

    /// Closes the gate, and waits for the worker to arrive at it. Call no control verb until
    /// [`Gate::open`], because the blocked worker holds its shard's lock.
    pub fn close(&self, wake_worker: impl FnOnce()) {
        self.closed.store(true, SeqCst);
        wake_worker();
        self.meeting.wait();
    }

    /// Lets the worker make one round.
    pub fn step(&self, counted: bool) {
        self.counting.store(counted, SeqCst);
        self.meeting.wait();
        self.meeting.wait();
    }

    pub fn open(&self) {
        self.counting.store(false, SeqCst);
        self.closed.store(false, SeqCst);
        self.meeting.wait();
    }
}

macro_rules! delegate {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $name(&self, $($argument: $type),*) $(-> $result)? { self.hca.$name($($argument),*) })*
    };
}

impl Hca for Gate {
    fn progress(&self, submit_receives: &mut dyn FnMut()) -> bool {
        let worked = self.hca.progress(submit_receives);
        if !self.closed.load(SeqCst) {
            return worked;
        }
        callgrind::toggle_if(self.counting.load(SeqCst));
        self.meeting.wait();
        self.meeting.wait();
        callgrind::toggle_if(self.counting.load(SeqCst));
        true
    }

    delegate! {
        name() -> &str;
        query_device() -> Result<ibv_device_attr, Errno>;
        query_port(port: u8) -> Result<ibv_port_attr, Errno>;
        query_gid(port: u8, index: u32) -> Result<ibv_gid, Errno>;
        query_pkey(port: u8, index: u32) -> Result<u16, Errno>;
        alloc_pd() -> Result<Arc<dyn Pd>, Errno>;
        reg_mr(pd: &Arc<dyn Pd>, iova: u64, extents: &[Extent], access: u32)
            -> Result<Box<dyn Mr>, Errno>;
        create_cq(spec: &CqSpec) -> Result<Arc<dyn Cq>, Errno>;
        create_qp(spec: &QpSpec) -> Result<Arc<dyn Qp>, Errno>;
        wake_fd() -> BorrowedFd<'_>;
        prepare_sleep() -> Option<Duration>;
        end_sleep();
        asks_for_receives() -> bool;
    }
}
