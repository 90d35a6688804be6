//! From a port write to its handler: reads the block once, and stores the result behind it.

mod data_path;
mod discovery;
mod negotiation;
mod queues;
mod regions;

use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use verbring_abi::Errno;
use verbring_abi::ports::{Call, Verb, WANT_ERRNO};

use crate::hca::{Batch, Hca};
use crate::memory::{Memory, Physical};
use crate::objects::Objects;
use crate::stats::Tally;
use crate::workers::Workers;

pub(crate) struct Handlers {
    memory: Memory,
    hca: Arc<dyn Hca>,
    pub workers: Workers,
    /// Control verbs write and data-path verbs read, so nothing is destroyed under a call.
    objects: RwLock<Objects>,
    offer_rings: bool,
    /// The features that the guest accepted.
    enabled: OnceLock<u64>,
    spare_batches: Mutex<Vec<Batch>>,
    tally: Mutex<Tally>,
}

impl Handlers {
    pub fn new(memory: Memory, hca: Arc<dyn Hca>, workers: Workers, offer_rings: bool) -> Self {
        Self {
            memory,
            hca,
            workers,
            objects: RwLock::default(),
            offer_rings,
            enabled: OnceLock::new(),
            spare_batches: Mutex::default(),
            tally: Mutex::default(),
        }
    }

    /// The calls that the exit path made to the adapter.
    pub fn exit_tally(&self) -> Tally {
        *self.tally.lock()
    }

    pub fn call(&self, verb: Verb, block: u64) {
        let block = Block { handlers: self, address: block };
        let outcome = match verb {
            Verb::GetDeviceList => block.pointer(Self::get_device_list),
            Verb::FreeDeviceList => block.value(Self::free_device_list),
            Verb::GetDeviceName => block.pointer(Self::get_device_name),
            Verb::GetDeviceGuid => block.value(Self::get_device_guid),
            Verb::OpenDevice => block.pointer(Self::open_device),
            Verb::CloseDevice => block.minus_one(Self::close_device),
            Verb::QueryDevice => block.errno(Self::query_device),
            Verb::QueryPort => block.errno(Self::query_port),
            Verb::QueryGid => block.minus_one(Self::query_gid),
            Verb::QueryPkey => block.minus_one(Self::query_pkey),
            Verb::AllocPd => block.pointer(Self::alloc_pd),
            Verb::DeallocPd => block.errno(Self::dealloc_pd),
            Verb::RegMr => block.pointer(Self::reg_mr),
            Verb::RegMrExtents => block.pointer(Self::reg_mr_extents),
            Verb::DeregMr => block.errno(Self::dereg_mr),
            Verb::CreateCq => block.pointer(Self::create_cq),
            Verb::DestroyCq => block.errno(Self::destroy_cq),
            Verb::CreateQp => block.pointer(Self::create_qp),
            Verb::ModifyQp => block.errno(Self::modify_qp),
            Verb::QueryQp => block.errno(Self::query_qp),
            Verb::DestroyQp => block.errno(Self::destroy_qp),
            Verb::PostSend => block.errno(Self::post_send),
            Verb::PostRecv => block.errno(Self::post_recv),
            Verb::PollCq => block.value(Self::poll_cq),
            Verb::Hello => block.value(Self::hello),
            Verb::Enable => block.errno(Self::enable),
            Verb::AttachRing => block.value(Self::attach_ring),
            _ => Err(Errno::EOPNOTSUPP),
        };
        if let Err(errno) = outcome {
            tracing::debug!(verb = verb.name(), block.address, %errno, "an unusable block");
        }
    }

    /// The table, for a verb that must come after every request published before it.
    fn after_submitting(&self) -> RwLockWriteGuard<'_, Objects> {
        self.workers.submit_published();
        self.objects.write()
    }
}

impl Drop for Handlers {
    fn drop(&mut self) {
        self.workers.submit_published();
        self.workers.stop();
        self.objects.get_mut().destroy_within(None);
    }
}

/// An argument block. Each method is one of the ways in which C verbs report their outcome.
struct Block<'a> {
    handlers: &'a Handlers,
    address: u64,
}

impl Block<'_> {
    fn result_of<C>(&self) -> Physical {
        Physical(self.address + size_of::<C>() as u64)
    }

    fn value<C: Call>(&self, handler: impl FnOnce(&Handlers, C) -> C::Result) -> Result<(), Errno> {
        let memory = &self.handlers.memory;
        // A verb whose result has nowhere to go must not take effect.
        memory.check(Physical(self.address), size_of::<C>() + size_of::<C::Result>())?;
        let result = handler(self.handlers, memory.read(Physical(self.address))?);
        memory.write(self.result_of::<C>(), &result)
    }

    fn fallible<C: Call, T>(
        &self,
        handler: fn(&Handlers, C) -> Result<T, Errno>,
        report: impl FnOnce(Result<T, Errno>) -> C::Result,
    ) -> Result<(), Errno> {
        self.value(|handlers, call| {
            let outcome = handler(handlers, call);
            match &outcome {
                Ok(_) => tracing::trace!(verb = C::VERB.name(), "done"),
                Err(errno) => tracing::debug!(verb = C::VERB.name(), %errno, "refused"),
            }
            report(outcome)
        })
    }

    fn errno<C: Call<Result = i32>>(
        &self,
        handler: fn(&Handlers, C) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        self.fallible(handler, Errno::code)
    }

    fn minus_one<C: Call<Result = i32>>(
        &self,
        handler: fn(&Handlers, C) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        self.fallible(handler, |outcome| outcome.map_or(-1, |()| 0))
    }

    fn pointer<C: Call<Result = u64>>(
        &self,
        handler: fn(&Handlers, C) -> Result<u64, Errno>,
    ) -> Result<(), Errno> {
        let wants_errno = self.handlers.memory.read(self.result_of::<C>()) == Ok(WANT_ERRNO);
        let failure = |errno: Errno| if wants_errno { -i64::from(errno.0) as u64 } else { 0 };
        self.fallible(handler, |outcome| outcome.unwrap_or_else(failure))
    }
}
