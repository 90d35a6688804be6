//! The state that all of an adapter's objects share.

use std::any::Any;
use std::io;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};
use verbring_abi::Errno;
use verbring_host::hca::Pd;

use crate::addresses::Address;
use crate::attributes::{MAX_AH, MAX_CQ, MAX_PD, MAX_QP, MAX_SRQ};
use crate::fabric::{Fabric, Node};
use crate::groups::Groups;
use crate::keys::KeyTable;
use crate::numbers::{Number, Numbers, Table};
use crate::progress::Progress;
use crate::qp::QueuePair;
use crate::srq::SharedQueue;
use crate::windows::Windows;
use crate::xrcd::XrcDomain;

/// An object that the device hands back to the adapter that made it.
pub trait Owned: Any + Send + Sync {
    fn adapter(&self) -> &Adapter;
}

pub struct Adapter {
    /// This adapter as its peers see it.
    pub node: Node,
    pub fabric: Fabric,
    pub keys: Mutex<KeyTable>,
    pub pd_numbers: Mutex<Numbers>,
    pub cq_numbers: Mutex<Numbers>,
    pub qps: RwLock<Table<Arc<QueuePair>>>,
    pub srqs: RwLock<Table<Arc<SharedQueue>>>,
    pub addresses: RwLock<Table<Address>>,
    pub windows: Mutex<Windows>,
    pub groups: Mutex<Groups>,
    /// The XRC domains that have a file.
    pub xrcds: Mutex<Vec<Weak<XrcDomain>>>,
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
            qps: RwLock::new(Table::below(MAX_QP)),
            srqs: RwLock::new(Table::below(MAX_SRQ)),
            addresses: RwLock::new(Table::below(MAX_AH)),
            windows: Mutex::default(),
            groups: Mutex::default(),
            xrcds: Mutex::default(),
            progress: Progress::default(),
        })
    }

    /// One of this adapter's own objects, by its true type.
    pub fn own<T: Owned>(&self, object: Arc<dyn Any + Send + Sync>) -> Result<Arc<T>, Errno> {
        object
            .downcast::<T>()
            .ok()
            .filter(|object| std::ptr::eq(object.adapter(), self))
            .ok_or(Errno::EINVAL)
    }

    pub fn pd_number(&self, pd: &Arc<dyn Pd>) -> Result<u32, Errno> {
        self.own::<Domain>(pd.clone()).map(|domain| domain.tag())
    }

    pub fn find_qp(&self, number: u32) -> Option<Arc<QueuePair>> {
        self.qps.read().get(number).cloned()
    }

    /// Returns once every copy that began before the call has ended, here or in a peer.
    pub fn wait_out_copies(&self) {
        // Collected first: a requester may need the table while it holds its lock.
        let qps: Vec<Arc<QueuePair>> = self.qps.read().iter().cloned().collect();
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

    /// What keys and queues are tagged with.
    pub fn tag(&self) -> u32 {
        self.number.generation.wrapping_mul(MAX_PD) | self.number.index
    }
}

impl Owned for Domain {
    fn adapter(&self) -> &Adapter {
        &self.adapter
    }
}

impl Pd for Domain {}

impl Drop for Domain {
    fn drop(&mut self) {
        self.adapter.pd_numbers.lock().give_back(self.number);
    }
}
