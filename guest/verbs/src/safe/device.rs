//! One port of the adapter, with one protection domain.

use alloc::collections::BTreeMap;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use verbring_abi::verbs::access;

use super::cm_events::CmEvents;
use super::operation::Outstanding;
use super::{Buffer, Error};
use crate::lock::Lock;
use crate::raw::{self, Channel, Context, Id, Pd};
use crate::{Options, Platform};

/// An open port, on which buffers and queue pairs are created. They may outlive it, and may be dropped in any order.
#[derive(Clone)]
pub struct Device(pub(super) Arc<Open>);

pub(super) struct Open {
    pub context: Context,
    pub pd: Pd,
    pub channel: Channel,
    pub port: u8,
    pub gid_index: u8,
    /// What peers may do with exposed memory: all that the adapter can.
    pub remote_rights: u32,
    /// Unused buffers for the results of atomic operations.
    pub spare_words: Lock<Vec<Buffer>>,
    pub has_interrupt: AtomicBool,
    /// The queue pairs, by the ID of their CQ.
    pub queues: Lock<BTreeMap<Id, Weak<Outstanding>>>,
    pub cm_events: Lock<CmEvents>,
}

impl Device {
    /// Connects to the host, and opens the first port with its first GID. A guest can connect once.
    pub fn connect(platform: Arc<dyn Platform>, options: Options) -> Result<Self, Error> {
        Self::open(&raw::Device::connect(platform, options)?, 1, 0)
    }

    /// Opens a port, with the GID that packets are sent from on Ethernet.
    pub fn open(device: &raw::Device, port: u8, gid_index: u8) -> Result<Self, Error> {
        let context = device.open()?;
        context.query_gid(port, gid_index.into())?;
        let pd = context.alloc_pd()?;
        let channel = context.create_channel()?;
        let atomics =
            if context.query_device()?.atomic_cap == 0 { 0 } else { access::REMOTE_ATOMIC };
        let remote_rights = access::REMOTE_READ | access::REMOTE_WRITE | atomics;
        Ok(Self(Arc::new(Open {
            context,
            pd,
            channel,
            port,
            gid_index,
            remote_rights,
            spare_words: Lock::default(),
            has_interrupt: AtomicBool::new(false),
            queues: Lock::default(),
            cm_events: Lock::default(),
        })))
    }

    /// Lets operations sleep until the interrupt that the VMM knows as `number`. Without this, a
    /// pending operation asks its executor to poll it again at once.
    ///
    /// The kernel must then call [`Device::handle_interrupt`]. From then on wakers are cloned,
    /// called and dropped under a lock, so they must only schedule their task, and not poll or drop it.
    pub fn use_interrupt(&self, number: i32) -> Result<(), Error> {
        self.0.channel.attach_notifier(number)?;
        self.use_interrupt_for_connections(number)?;
        self.0.has_interrupt.store(true, Relaxed);
        Ok(())
    }

    /// Wakes the tasks whose operations or connections may have progressed. Call it after each interrupt, but not in the handler,
    /// since it takes locks. After an error, call it again.
    pub fn handle_interrupt(&self) -> Result<(), Error> {
        while let Some(id) = self.0.channel.take_event()? {
            let queue = self.0.pd.host().lock(&self.0.queues).get(&id).and_then(Weak::upgrade);
            if let Some(queue) = queue {
                queue.wake_all();
            }
        }
        self.fetch_cm_events()
    }
}
