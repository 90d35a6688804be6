//! Memory regions. Guest memory is registered without a copy, with the guest's address as its IOVA.

use std::sync::{Arc, OnceLock};

use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_mr, ibv_sge};
use verbring_host::hca::{Extent, Mr, Pd};

use super::alias::Contiguous;
use super::{Domain, locked};
use crate::context::{Context, Owned, own};

/// Fields drop in order, so the adapter lets go of the memory before it is unmapped.
pub struct Registration {
    /// A second registration of the same bytes, whose IOVA is a host address that the provider can
    /// read. It is made on first use, for raw packets.
    twin: OnceLock<Result<(Owned<ibv_mr>, Contiguous), Errno>>,
    pub(super) mr: Owned<ibv_mr>,
    extents: Vec<Extent>,
    pub iova: u64,
    pd: Arc<Domain>,
}

fn register(
    pd: &Domain,
    memory: &Contiguous,
    iova: u64,
    access: u32,
) -> Result<Owned<ibv_mr>, Errno> {
    let verbs = pd.0.context.verbs;
    // SAFETY: `pd` keeps the PD alive, and `memory` stays mapped during the call.
    let create =
        || unsafe { (verbs.ibv_reg_mr_iova2)(pd.0.raw, memory.as_ptr(), memory.len, iova, access) };
    // SAFETY: `ibv_dereg_mr` is the destructor for a region.
    let created = unsafe { pd.0.context.create(verbs.ibv_dereg_mr, create) };
    created.inspect_err(|errno| locked::explain(*errno, memory.len))
}

/// The local and the remote key.
fn keys(mr: &Owned<ibv_mr>) -> (u32, u32) {
    // SAFETY: `mr` owns the region, and its keys do not change after registration.
    unsafe { ((*mr.raw.as_ptr()).lkey, (*mr.raw.as_ptr()).rkey) }
}

impl Registration {
    pub fn new(pd: Arc<Domain>, iova: u64, extents: &[Extent], access: u32) -> Result<Self, Errno> {
        let mut mr = Err(Errno::EFAULT);
        if let Some(view) = Contiguous::guest_view(extents, iova) {
            mr = register(&pd, &view, iova, access);
        }
        // `EFAULT` means that there is no guest view, or that the kernel refused it. Before Linux
        // 6.2 it needs write access even to memory that it will only read. Use a host mapping then.
        if matches!(mr, Err(Errno::EFAULT)) {
            let memory = Contiguous::for_iova(extents, iova, pd.0.context.provider.placing)?;
            mr = register(&pd, &memory, iova, access);
        }
        Ok(Self { twin: OnceLock::new(), mr: mr?, extents: extents.to_vec(), iova, pd })
    }

    pub fn lkey(&self) -> u32 {
        keys(&self.mr).0
    }

    /// Translates an SGE to a host address and a matching key. Fails unless this region covers the
    /// SGE and belongs to `pd`. Both must be checked here, because a provider may read the start of
    /// a raw packet itself, and the adapter then checks neither.
    pub fn by_host_address(&self, pd: &Arc<Domain>, sge: &ibv_sge) -> Result<ibv_sge, Errno> {
        if !Arc::ptr_eq(pd, &self.pd) {
            return Err(Errno::EINVAL);
        }
        let twin = self.twin.get_or_init(|| {
            let memory = Contiguous::anywhere(&self.extents)?;
            let start = memory.as_ptr().expose_provenance() as u64;
            Ok((register(&self.pd, &memory, start, 0)?, memory))
        });
        let (twin, memory) = twin.as_ref().map_err(|errno| *errno)?;
        let offset = offset_within(self.iova, memory.len, sge).ok_or(Errno::EINVAL)?;
        let addr = memory.as_ptr().expose_provenance() as u64 + offset;
        Ok(ibv_sge { addr, length: sge.length, lkey: keys(twin).0 })
    }
}

fn offset_within(iova: u64, len: usize, sge: &ibv_sge) -> Option<u64> {
    let offset = sge.addr.checked_sub(iova)?;
    (offset.checked_add(sge.length.into())? <= len as u64).then_some(offset)
}

/// A guest's memory region. It owns an entry in the context's table of regions.
pub struct Region {
    context: Arc<Context>,
    keys: (u32, u32),
    listed: bool,
}

impl Region {
    pub fn new(pd: Arc<Domain>, iova: u64, extents: &[Extent], access: u32) -> Result<Self, Errno> {
        let registration = Registration::new(pd, iova, extents, access)?;
        let context = registration.mr.context.clone();
        let keys = keys(&registration.mr);
        context.keys.write().regions.insert(keys.0, registration);
        Ok(Self { context, keys, listed: true })
    }
}

impl Mr for Region {
    fn lkey(&self) -> u32 {
        self.keys.0
    }

    fn rkey(&self) -> u32 {
        self.keys.1
    }

    fn release(&mut self) -> Result<(), Errno> {
        let mut tables = self.context.keys.write();
        let Some(registration) = tables.regions.get_mut(&self.keys.0) else { return Ok(()) };
        // SAFETY: on success the entry is removed while the table is still locked, so nothing uses
        // the destroyed region.
        //
        // Any failure becomes `EBUSY`: a bound window is the only cause that the man page gives,
        // and adapters differ in the error number for it.
        unsafe { registration.mr.destroy() }.map_err(|_| Errno::EBUSY)?;
        tables.regions.remove(&self.keys.0);
        self.listed = false;
        Ok(())
    }

    /// Registers anew, because `ibv_rereg_mr` takes no IOVA and may ruin the region when it fails.
    fn reregister(
        &mut self,
        pd: &Arc<dyn Pd>,
        iova: u64,
        extents: &[Extent],
        access: u32,
    ) -> Result<(), Errno> {
        let successor = Self::new(own(pd.clone())?, iova, extents, access)?;
        self.release().map(|()| *self = successor)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.listed {
            // The binding delays the deregistration until the tables are unlocked.
            let _registration = self.context.keys.write().regions.remove(&self.keys.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_element_has_a_host_address_only_within_its_region() {
        let offset = |addr, length| offset_within(100, 50, &ibv_sge { addr, length, lkey: 0 });
        assert_eq!([offset(100, 50), offset(149, 1)], [Some(0), Some(49)]);
        assert_eq!([offset(99, 1), offset(149, 2), offset(u64::MAX, 200)], [None; 3]);
    }
}
