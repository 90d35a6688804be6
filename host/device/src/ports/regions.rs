//! Protection domains and memory regions.

use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::ports::{
    AllocPd, DeallocPd, DeregMr, Extent, RegMr, RegMrExtents, ReregMr, ReregMrExtents,
};
use verbring_abi::verbs::{access, ibv_mr, ibv_pd, rereg_flags};

use super::Handlers;
use super::discovery::Context;
use crate::direct::Grant;
use crate::hca::{self, Mr, Pd};
use crate::limits::{Charge, Limit};
use crate::memory::{Address, LegacyPointer, Physical, Pin};

/// Fields drop in order, so the adapter lets go of the memory before it is unpinned.
pub(super) struct Region {
    grant: Option<Grant>,
    pub mr: Box<dyn Mr>,
    pub pd: u64,
    memory: Pinned,
}

/// Guest memory, and the address that it is registered under.
#[derive(Clone)]
struct Placement {
    iova: u64,
    length: u64,
    parts: Arc<Parts>,
}

struct Parts {
    list: Vec<Extent>,
    _charges: [Charge; 2],
}

struct Pinned {
    placement: Placement,
    access: u32,
    pins: Vec<Pin>,
}

impl Pinned {
    fn extents(&self) -> Vec<hca::Extent> {
        self.pins.iter().flat_map(|pin| pin.extents.clone()).collect()
    }
}

impl Region {
    fn shown(&self, context: u64) -> ibv_mr {
        let Placement { iova: addr, length, .. } = self.memory.placement;
        let lkey = self.mr.lkey();
        let rkey = self.mr.rkey();
        ibv_mr { context, pd: self.pd, addr, length, lkey, rkey, ..ibv_mr::default() }
    }
}

impl Handlers {
    pub(super) fn alloc_pd(&self, AllocPd { context }: AllocPd) -> Result<u64, Errno> {
        let charge = self.budget.charge(Limit::ProtectionDomains, 1)?;
        let mut objects = self.objects.write();
        objects.get::<Context>(context)?;
        let shown = ibv_pd { context, ..ibv_pd::default() };
        objects.create(&self.memory, charge, &[context], |_| Ok((self.hca.alloc_pd()?, shown)))
    }

    pub(super) fn dealloc_pd(&self, call: DeallocPd) -> Result<(), Errno> {
        self.objects.write().destroy::<Arc<dyn Pd>>(call.pd)
    }

    fn in_window(&self, addr: u64, length: i32) -> Result<Placement, Errno> {
        let len = u64::try_from(length).map_err(|_| Errno::EINVAL)?;
        let address = if len == 0 { 0 } else { LegacyPointer(addr).physical(&self.memory)? };
        self.place(addr, vec![Extent { address, len }], self.budget.charge(Limit::Extents, 1)?)
    }

    fn scattered(&self, iova: u64, list: u64, count: u32) -> Result<Placement, Errno> {
        let extents = self.budget.charge(Limit::Extents, count.into())?;
        let mut parts = vec![Extent::default(); count as usize];
        self.memory.read_into(Physical(list), &mut parts[..])?;
        self.place(iova, parts, extents)
    }

    fn place(&self, iova: u64, list: Vec<Extent>, extents: Charge) -> Result<Placement, Errno> {
        let end = list.iter().try_fold(iova, |end, part| end.checked_add(part.len));
        let length = end.ok_or(Errno::EINVAL)? - iova;
        let _charges = [extents, self.budget.charge(Limit::RegisteredBytes, length)?];
        Ok(Placement { iova, length, parts: Arc::new(Parts { list, _charges }) })
    }

    /// Pins a region's memory. That may fault in gigabytes, so call it before locking the object
    /// table.
    fn pin(&self, placement: Placement, access: u32) -> Result<Pinned, Errno> {
        let writes = access::LOCAL_WRITE | access::REMOTE_WRITE | access::REMOTE_ATOMIC;
        let writable = access & (writes | access::MW_BIND) != 0;
        if access & access::ON_DEMAND != 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        let pins = (placement.parts.list.iter().filter(|part| part.len != 0))
            .map(|part| self.memory.pinner.pin(part.address, part.len, writable))
            .collect::<Result<Vec<Pin>, Errno>>()?;
        Ok(Pinned { placement, access, pins })
    }

    /// Lets the guest copy direct-path messages to and from a region itself, unless the region lies
    /// in a file that could be truncated during a copy.
    fn grant(&self, mr: &dyn Mr, memory: &Pinned) -> Option<Grant> {
        let direct = self.workers.direct()?;
        let mut extents = memory.pins.iter().flat_map(|pin| &pin.extents);
        let lasts = !extents.any(hca::Extent::may_shrink);
        lasts.then(|| direct.grant(mr.lkey(), memory.placement.parts.list.clone()))
    }

    pub(super) fn reg_mr(&self, call: RegMr) -> Result<u64, Errno> {
        self.register(call.pd, self.pin(self.in_window(call.addr, call.length)?, call.access)?)
    }

    pub(super) fn reg_mr_extents(&self, call: RegMrExtents) -> Result<u64, Errno> {
        let placement = self.scattered(call.iova, call.extents, call.count)?;
        self.register(call.pd, self.pin(placement, call.access)?)
    }

    fn register(&self, pd: u64, memory: Pinned) -> Result<u64, Errno> {
        let charge = self.budget.charge(Limit::Regions, 1)?;
        // Submit earlier requests first. One that names this region's key before it exists must
        // still fail.
        let mut objects = self.after_submitting();
        let domain = objects.get(pd)?;
        let mr =
            self.hca.reg_mr(domain, memory.placement.iova, &memory.extents(), memory.access)?;
        let grant = self.grant(&*mr, &memory);
        let context = objects.context_of(pd)?;
        let region = Region { grant, mr, pd, memory };
        let shown = region.shown(context);
        objects.create(&self.memory, charge, &[context, pd], |_| Ok((region, shown)))
    }

    /// Every failure leaves the region as it was, which is what `IBV_REREG_MR_ERR_INPUT`, -1, says.
    pub(super) fn rereg_mr(&self, call: ReregMr) -> Result<(), Errno> {
        self.reregister(call.mr, call.flags, call.pd, call.access, || {
            self.in_window(call.addr, call.length)
        })
    }

    pub(super) fn rereg_mr_extents(&self, call: ReregMrExtents) -> Result<(), Errno> {
        self.reregister(call.mr, call.flags, call.pd, call.access, || {
            self.scattered(call.iova, call.extents, call.count)
        })
    }

    fn reregister(
        &self,
        mr: u64,
        flags: u32,
        pd: u64,
        access: u32,
        placement: impl FnOnce() -> Result<Placement, Errno>,
    ) -> Result<(), Errno> {
        use rereg_flags::{ACCESS, PD, TRANSLATION};
        if flags == 0 || flags & !(TRANSLATION | PD | ACCESS) != 0 {
            return Err(Errno::EINVAL);
        }
        let old = |region: &Region| (region.memory.placement.clone(), region.memory.access);
        let old = self.objects.read().get(mr).map(old)?;
        let placement = if flags & TRANSLATION == 0 { old.0 } else { placement()? };
        let memory = self.pin(placement, if flags & ACCESS == 0 { old.1 } else { access })?;
        if flags & TRANSLATION != 0 && memory.placement.length == 0 {
            return Err(Errno::EINVAL);
        }

        let mut objects = self.after_submitting();
        let context = objects.context_of(mr)?;
        let old_pd = objects.get::<Region>(mr)?.pd;
        let pd = if flags & PD == 0 { old_pd } else { pd };
        let domain = objects.get_in::<Arc<dyn Pd>>(context, pd)?.clone();
        let region = objects.get_mut::<Region>(mr)?;
        region.mr.reregister(&domain, memory.placement.iova, &memory.extents(), memory.access)?;
        region.pd = pd;
        region.memory = memory;
        region.grant = None;
        region.grant = self.grant(&*region.mr, &region.memory);
        let shown = region.shown(context);
        objects.reparent(mr, old_pd, pd);
        self.memory.write(LegacyPointer(mr), &shown)
    }

    pub(super) fn dereg_mr(&self, call: DeregMr) -> Result<(), Errno> {
        let mut objects = self.after_submitting();
        objects.get_mut::<Region>(call.mr)?.mr.release()?;
        objects.destroy::<Region>(call.mr)
    }
}
