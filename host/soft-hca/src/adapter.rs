//! The state that all of an adapter's objects share.

use std::io;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use verbring_abi::Errno;
use verbring_host::hca::Pd;

use crate::attributes::{MAX_CQ, MAX_PD, MAX_QP};
use crate::fabric::{Fabric, Node};
use crate::keys::KeyTable;
use crate::numbers::{Number, Numbers};
use crate::progress::Progress;
use crate::qp::QueuePair;

pub struct Adapter {
    /// This adapter as its peers see it.
    pub node: Node,
    pub fabric: Fabric,
    pub keys: Mutex<KeyTable>,
    pub pd_numbers: Mutex<Numbers>,
    pub cq_numbers: Mutex<Numbers>,
    pub qp_numbers: Mutex<Numbers>,
    /// By the low bits of their numbers.
    pub qps: RwLock<Vec<Option<Arc<QueuePair>>>>,
    pub progress: Progress,
}

impl Adapter {
    pub fn new() -> io::Result<Self> {
        let (fabric, node) = Fabric::join()?;
        Ok(Self {
            node,
            fabric,
            keys: Mutex::new(KeyTable::new()),
            pd_numbers: Mutex::new(Numbers::below(MAX_PD)),
            cq_numbers: Mutex::new(Numbers::below(MAX_CQ)),
            qp_numbers: Mutex::new(Numbers::below(MAX_QP)),
            qps: RwLock::default(),
            progress: Progress::default(),
        })
    }

    pub fn find_qp(&self, number: u32) -> Option<Arc<QueuePair>> {
        let qps = self.qps.read();
        qps.get((number % MAX_QP) as usize)?.as_ref().filter(|qp| qp.number == number).cloned()
    }

    /// Returns once every copy that began before the call has ended, here or in a peer.
    pub fn wait_out_copies(&self) {
        // Collected first: a requester may need the table while it holds its lock.
        let qps: Vec<Arc<QueuePair>> = self.qps.read().iter().flatten().cloned().collect();
        qps.iter().for_each(|qp| qp.wait_out_copies());
    }
}

/// A protection domain.
pub struct Domain {
    adapter: Arc<Adapter>,
    number: Number,
}

impl Domain {
    pub fn new(adapter: &Arc<Adapter>) -> Result<Self, Errno> {
        Ok(Self { number: adapter.pd_numbers.lock().take()?, adapter: adapter.clone() })
    }

    /// What keys and queue pairs are tagged with, if the domain is one of `adapter`'s.
    pub fn number_in(&self, adapter: &Arc<Adapter>) -> Option<u32> {
        let Number { index, generation } = self.number;
        Arc::ptr_eq(adapter, &self.adapter).then_some(generation.wrapping_mul(MAX_PD) | index)
    }
}

impl Pd for Domain {}

impl Drop for Domain {
    fn drop(&mut self) {
        self.adapter.pd_numbers.lock().give_back(self.number);
    }
}
