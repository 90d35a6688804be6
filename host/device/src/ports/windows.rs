//! Memory windows.

use verbring_abi::Errno;
use verbring_abi::ports::{AllocMw, BindMw, DeallocMw};
use verbring_abi::validate::Reference;
use verbring_abi::verbs::{ibv_mw, ibv_mw_bind, mw_type, next_rkey};

use super::Handlers;
use super::posting::resolve;
use super::queue_pairs::QueuePair;
use super::regions::Region;
use crate::hca::Mw;
use crate::limits::Limit;
use crate::memory::{LegacyPointer, field};

pub(super) struct MemoryWindow {
    _mw: Box<dyn Mw>,
    kind: u32,
    pd: u64,
    /// The first key, or the latest from [`Handlers::bind_mw`].
    rkey: u32,
}

impl MemoryWindow {
    /// The window's R_Key. Fails unless the window is of type `kind`, since each type is bound in
    /// its own way.
    pub fn rkey_of(&self, kind: u32) -> Result<u32, Errno> {
        if self.kind == kind { Ok(self.rkey) } else { Err(Errno::EINVAL) }
    }
}

impl Handlers {
    pub(super) fn alloc_mw(&self, AllocMw { pd, mw_type }: AllocMw) -> Result<u64, Errno> {
        if !matches!(mw_type, mw_type::TYPE_1 | mw_type::TYPE_2) {
            return Err(Errno::EINVAL);
        }
        let charge = self.budget.charge(Limit::Windows, 1)?;
        let mut objects = self.after_submitting();
        let context = objects.context_of(pd)?;
        let mw = self.hca.alloc_mw(objects.get(pd)?, mw_type)?;
        let rkey = mw.rkey();
        let shown = ibv_mw { context, pd, rkey, mw_type, ..ibv_mw::default() };
        objects.create(&self.memory, charge, &[context, pd], |_| {
            Ok((MemoryWindow { _mw: mw, kind: mw_type, pd, rkey }, shown))
        })
    }

    pub(super) fn dealloc_mw(&self, call: DeallocMw) -> Result<(), Errno> {
        self.after_submitting().destroy::<MemoryWindow>(call.mw)
    }

    pub(super) fn bind_mw(&self, BindMw { qp, mw, bind }: BindMw) -> Result<(), Errno> {
        let bind: ibv_mw_bind = self.memory.read(LegacyPointer(bind))?;
        let mut objects = self.objects.write();
        let window = objects.get::<MemoryWindow>(mw)?;
        let rkey = next_rkey(window.rkey_of(mw_type::TYPE_1)?);
        if objects.get::<Region>(bind.bind_info.mr).is_ok_and(|region| region.pd != window.pd) {
            return Err(Errno::EPERM);
        }
        let target = objects.get::<QueuePair>(qp)?.sends.target_if_no_ring()?;
        let wr = target.rules.resolve(&bind.to_request(mw, rkey), |kind, handle| match kind {
            Reference::Window => Ok(rkey.into()),
            _ => resolve(&objects, kind, handle),
        })?;
        self.with_batch(|batch| {
            batch.push(target.rules.send_head(&wr, &[])?, wr.operands(), &[], |_, _| Ok(()))?;
            self.post_batch(target, batch).map_err(|(_, errno)| errno)
        })?;
        objects.get_mut::<MemoryWindow>(mw)?.rkey = rkey;
        self.memory.write(field!(mw, ibv_mw, rkey), &rkey)
    }
}
