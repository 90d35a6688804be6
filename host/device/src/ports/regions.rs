//! Protection domains and memory regions.

use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::ports::{AllocPd, DeallocPd, DeregMr, Extent, RegMr, RegMrExtents};
use verbring_abi::verbs::{access, ibv_mr, ibv_pd};

use super::Handlers;
use super::discovery::Context;
use crate::hca::{self, Mr, Pd};
use crate::memory::{Address, Physical, Pin, Window};

/// The most extents in one region: 1 GiB of scattered pages.
const MAX_EXTENTS: u32 = 1 << 18;

/// Fields drop in order, so the adapter lets go of the memory before it is unpinned.
struct Region {
    _mr: Box<dyn Mr>,
    _pins: Vec<Pin>,
}

impl Handlers {
    pub(super) fn alloc_pd(&self, AllocPd { context }: AllocPd) -> Result<u64, Errno> {
        let mut objects = self.objects.write();
        objects.get::<Context>(context)?;
        let show = |handle| ibv_pd { context, handle, ..ibv_pd::default() };
        objects.insert(&self.memory, self.hca.alloc_pd()?, &[context], show)
    }

    pub(super) fn dealloc_pd(&self, call: DeallocPd) -> Result<(), Errno> {
        self.objects.write().destroy::<Arc<dyn Pd>>(call.pd)
    }

    pub(super) fn reg_mr(&self, call: RegMr) -> Result<u64, Errno> {
        let len = u64::try_from(call.length).map_err(|_| Errno::EINVAL)?;
        let address = Window(call.addr).physical(&self.memory)?;
        self.register(call.pd, call.addr, &[Extent { address, len }], call.access)
    }

    pub(super) fn reg_mr_extents(&self, call: RegMrExtents) -> Result<u64, Errno> {
        if call.count > MAX_EXTENTS {
            return Err(Errno::ENOMEM);
        }
        let mut extents = vec![Extent::default(); call.count as usize];
        self.memory.read_into(Physical(call.extents), &mut extents[..])?;
        self.register(call.pd, call.iova, &extents, call.access)
    }

    fn register(&self, pd: u64, iova: u64, parts: &[Extent], access: u32) -> Result<u64, Errno> {
        let end = parts.iter().try_fold(iova, |end, part| end.checked_add(part.len));
        let length = end.ok_or(Errno::EINVAL)? - iova;
        let writes = access::LOCAL_WRITE | access::REMOTE_WRITE | access::REMOTE_ATOMIC;
        let writable = access & (writes | access::MW_BIND) != 0;
        // Pinning may fault in gigabytes, so it comes before the table is locked.
        let pins = (parts.iter().filter(|part| part.len != 0))
            .map(|part| self.memory.pinner.pin(part.address, part.len, writable))
            .collect::<Result<Vec<Pin>, Errno>>()?;
        let extents: Vec<hca::Extent> = pins.iter().flat_map(|pin| pin.extents.clone()).collect();

        // A request that was published with a key that does not exist yet must still fail.
        let mut objects = self.after_submitting();
        let mr = self.hca.reg_mr(objects.get(pd)?, iova, &extents, access)?;
        let (context, lkey, rkey) = (objects.context_of(pd)?, mr.lkey(), mr.rkey());
        let region = Region { _mr: mr, _pins: pins };
        objects.insert(&self.memory, region, &[context, pd], |handle| ibv_mr {
            context,
            pd,
            addr: iova,
            length,
            handle,
            lkey,
            rkey,
            ..ibv_mr::default()
        })
    }

    pub(super) fn dereg_mr(&self, call: DeregMr) -> Result<(), Errno> {
        self.after_submitting().destroy::<Region>(call.mr)
    }
}
