//! The state that all of an adapter's objects share.

use std::any::Any;
use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};
use verbring_abi::Errno;
use verbring_host::hca::Pd;

use crate::addresses::Address;
use crate::attributes::{MAX_AH, MAX_CQ, MAX_PD, MAX_QP, MAX_SRQ};
use crate::ethernet::Ethernet;
use crate::fabric::{Fabric, Node};
use crate::groups::Groups;
use crate::guest::Guest;
use crate::keys::KeyTable;
use crate::numbers::{Number, Numbers, Table};
use crate::port::Port;
use crate::progress::Progress;
use crate::qp::QueuePair;
use crate::srq::SharedQueue;
use crate::windows::Windows;
use crate::xrcd::XrcDomain;

/// An object that belongs to one adapter. The device passes it back as a trait object, and
/// `Adapter::own` checks that it came from the same adapter.
pub trait Owned: Any + Send + Sync {
    fn adapter(&self) -> &Adapter;
}

/// Implements `Owned` for a type, given the path of fields that leads to its adapter.
macro_rules! owned {
    ($object:ty, $($field:ident).+) => {
        impl $crate::adapter::Owned for $object {
            fn adapter(&self) -> &Adapter {
                &self.$($field).+
            }
        }
    };
}
pub(crate) use owned;

pub struct Adapter {
    /// This adapter as its peers see it.
    pub node: Node,
    pub fabric: Fabric,
    pub port: Port,
    /// Unused on InfiniBand.
    pub ethernet: Ethernet,
    pub keys: Mutex<KeyTable>,
    pd_numbers: Mutex<Numbers>,
    pub cq_numbers: Mutex<Numbers>,
    pub qps: RwLock<Table<Arc<QueuePair>>>,
    pub srqs: RwLock<Table<Arc<SharedQueue>>>,
    pub addresses: RwLock<Table<Address>>,
    pub windows: Mutex<Windows>,
    pub groups: Mutex<Groups>,
    /// The XRC domains that were opened with a file.
    pub xrcds: Mutex<Vec<Weak<XrcDomain>>>,
    pub progress: Progress,
    pub guest: Guest,
    /// The queue pairs that have looked up a key since the last `Adapter::wait_out_copies`.
    pub copiers: Mutex<BTreeSet<u32>>,
    /// Serialises `Adapter::wait_out_copies`. Without it, a second caller would find `copiers`
    /// empty and return while the first was still waiting.
    waiting: Mutex<()>,
}

impl Adapter {
    pub fn new(is_ethernet: bool) -> io::Result<Self> {
        let (fabric, node) = Fabric::join()?;
        Ok(Self {
            port: Port { lid: node.lid, is_ethernet },
            ethernet: Ethernet::default(),
            node,
            fabric,
            keys: Mutex::new(KeyTable::new()),
            pd_numbers: Mutex::new(Numbers::below("pds", MAX_PD)),
            cq_numbers: Mutex::new(Numbers::below("cqs", MAX_CQ)),
            qps: RwLock::new(Table::below("qps", MAX_QP)),
            srqs: RwLock::new(Table::below("srqs", MAX_SRQ)),
            addresses: RwLock::new(Table::below("ahs", MAX_AH)),
            windows: Mutex::default(),
            groups: Mutex::default(),
            xrcds: Mutex::default(),
            progress: Progress::default(),
            guest: Guest::default(),
            copiers: Mutex::default(),
            waiting: Mutex::default(),
        })
    }

    /// Downcasts `object` to `T`. Fails if it has another type or belongs to another adapter.
    pub fn own<T: Owned>(&self, object: Arc<dyn Any + Send + Sync>) -> Result<Arc<T>, Errno> {
        let object = object.downcast::<T>().map_err(|_| Errno::EINVAL)?;
        if std::ptr::eq(object.adapter(), self) { Ok(object) } else { Err(Errno::EINVAL) }
    }

    pub fn pd_number(&self, pd: &Arc<dyn Pd>) -> Result<u32, Errno> {
        self.own::<Domain>(pd.clone()).map(|domain| domain.tag())
    }

    pub fn find_qp(&self, number: u32) -> Option<Arc<QueuePair>> {
        self.qps.read().get(number).cloned()
    }

    /// Returns once every copy that began before the call has ended, here or in a peer.
    pub fn wait_out_copies(&self) {
        let _waiting = self.waiting.lock();
        let copiers = std::mem::take(&mut *self.copiers.lock());
        for qp in copiers.into_iter().filter_map(|qp| self.find_qp(qp)) {
            qp.wait_out_copies();
        }
        self.node.wait_out_claims(None);
    }
}

/// A protection domain.
pub struct Domain {
    pub adapter: Arc<Adapter>,
    number: Number,
}

impl Domain {
    pub fn new(adapter: &Arc<Adapter>) -> Result<Self, Errno> {
        Ok(Self { number: adapter.pd_numbers.lock().take()?, adapter: adapter.clone() })
    }

    /// The value that identifies this domain in keys and queues: its index plus a generation
    /// number, so that a later domain with the same index does not match.
    pub fn tag(&self) -> u32 {
        self.number.generation.wrapping_mul(MAX_PD) | self.number.index
    }
}

owned!(Domain, adapter);

impl Pd for Domain {}

impl Drop for Domain {
    fn drop(&mut self) {
        self.adapter.pd_numbers.lock().give_back(self.number);
    }
}
