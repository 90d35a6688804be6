//! The handlers of the I/O ports through which a guest calls verbs, and the state that they share.
//! They run on the thread of the vCPU that made the exit.

mod addresses;
mod block;
mod capacity;
mod cm;
mod completion_queues;
mod direct;
mod discovery;
mod dispatch;
mod ethernet;
mod events;
mod lookups;
mod negotiation;
mod polling;
mod posting;
mod queue_pairs;
mod regions;
mod shared_queues;
mod trace;
mod windows;

use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use verbring_abi::Errno;
use verbring_abi::ports::PortMap;

use crate::cm::Connections;
use crate::hca::{Batch, Hca};
use crate::limits::Budget;
use crate::log::warn_rarely;
use crate::memory::{Memory, Physical};
use crate::objects::Objects;
use crate::stats::Tally;
use crate::workers::Workers;
use crate::{Mapper, Vmm};

pub(crate) struct Handlers {
    memory: Memory,
    budget: Budget,
    pub hca: Arc<dyn Hca>,
    pub workers: Workers,
    pub ports: PortMap,
    /// Control verbs lock this for writing and data-path verbs for reading, so no object is
    /// destroyed while a call is using it.
    objects: RwLock<Objects>,
    connections: Connections,
    /// The ring-related feature bits that `hello` offers.
    ring_features: u64,
    vmm: Arc<dyn Vmm>,
    pub mapper: Option<Arc<dyn Mapper>>,
    /// The features that the guest accepted.
    enabled: OnceLock<u64>,
    spare_batches: Mutex<Vec<Batch>>,
    tally: Mutex<Tally>,
}

impl Handlers {
    pub fn new(
        memory: Memory,
        budget: Budget,
        hca: Arc<dyn Hca>,
        workers: Workers,
        ring_features: u64,
        ports: PortMap,
        vmm: Arc<dyn Vmm>,
    ) -> Self {
        Self {
            memory,
            hca,
            workers,
            ports,
            objects: RwLock::default(),
            connections: Connections::default(),
            budget,
            ring_features,
            vmm,
            mapper: None,
            enabled: OnceLock::new(),
            spare_batches: Mutex::default(),
            tally: Mutex::default(),
        }
    }

    /// Reads a port number from the `u64` at a guest-physical address, for the any-verb ports.
    pub fn port_named_at(&self, address: u64) -> Option<u16> {
        self.memory.read::<u64>(Physical(address)).ok()?.try_into().ok()
    }

    /// The calls that the exit path made to the adapter.
    pub fn exit_tally(&self) -> Tally {
        *self.tally.lock()
    }

    /// Fails the device after a panic on a vCPU's thread, and returns what to tell the guest.
    pub fn survive_panic(&self) -> Errno {
        warn_rarely!("the device panicked while it served a port");
        self.workers.fail();
        Errno::EIO
    }

    /// Submits every request published in the rings, and then locks the object table. This is for a
    /// verb that must take effect after those requests.
    fn after_submitting(&self) -> RwLockWriteGuard<'_, Objects> {
        self.workers.submit_published();
        self.objects.write()
    }
}

impl Drop for Handlers {
    fn drop(&mut self) {
        self.workers.stop();
        self.connections.stop();
        self.objects.get_mut().destroy_within(None);
        // Unmap the inboxes from the guest before the adapter is dropped, because its peers then
        // reuse them for other guests.
        if let Some(direct) = self.workers.direct() {
            direct.path.disable();
            direct.mappings.lock().clear();
        }
    }
}
