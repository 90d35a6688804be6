//! Protection domains, memory regions and memory windows.

use alloc::sync::Arc;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use verbring_abi::Errno;
use verbring_abi::ports::{
    AllocMw, AllocPd, DeallocMw, DeallocPd, DeregMr, Extent, RegMr, RegMrExtents, ReregMrExtents,
};
use verbring_abi::verbs::{ibv_mr, ibv_mw, rereg_flags};

use super::Context;
use crate::direct::Key;
use crate::handle::Handle;
use crate::host::Host;
use crate::lock::Lock;
use crate::platform::{Shared, extents};

/// A protection domain.
pub struct Pd(pub(super) Arc<Handle>);

impl Context {
    /// `ibv_alloc_pd`.
    pub fn alloc_pd(&self) -> Result<Pd, Errno> {
        let pd = self.0.mailbox()?.create(AllocPd { context: self.0.get() })?;
        Ok(Pd(Arc::new(self.0.child(pd, |mailbox, pd| mailbox.call(DeallocPd { pd })))))
    }
}

impl Pd {
    /// `ibv_reg_mr_iova`: registers the `len` bytes at `start`. Work requests address the first of
    /// them as `iova`, which normally equals `start`.
    ///
    /// # Safety
    ///
    /// While the region exists, the adapter may read and write the bytes at any time, for local
    /// work requests and for remote peers. The caller must allow for that.
    pub unsafe fn reg_mr(
        &self,
        start: *mut u8,
        len: usize,
        iova: u64,
        access: u32,
    ) -> Result<Mr, Errno> {
        let host = &self.0.host;
        let pd = self.0.get();
        let extents = extents(&*host.platform, start.expose_provenance(), len)?;
        let mut mailbox = self.0.mailbox()?;
        let mr = match (&extents[..], i32::try_from(len)) {
            ([only], Ok(length)) if only.address + host.window_base == iova => {
                mailbox.create(RegMr { pd, addr: iova, length, access })
            }
            _ => {
                let (list, count) = share(host, &extents)?;
                mailbox.create(RegMrExtents { pd, iova, extents: list.physical, count, access })
            }
        }?;
        // The parent is the context, since reregistration may move the region to another domain.
        let handle = self.0.context().child(mr, |mailbox, mr| mailbox.call(DeregMr { mr }));
        let ibv_mr { lkey, rkey, .. } = handle.shown();
        let len = len as u64;
        let start = start.expose_provenance();
        remember(host, Some(Key { lkey, access, domain: pd, iova, len, start }));
        Ok(Mr { handle, lkey: lkey.into(), rkey: rkey.into(), pd: Lock::new(self.0.clone()) })
    }

    pub(crate) fn host(&self) -> &Host {
        &self.0.host
    }

    /// `ibv_alloc_mw`.
    pub fn alloc_mw(&self, kind: u32) -> Result<Mw, Errno> {
        let mw = self.0.mailbox()?.create(AllocMw { pd: self.0.get(), mw_type: kind })?;
        let handle = self.0.child(mw, |mailbox, mw| mailbox.call(DeallocMw { mw }));
        Ok(Mw { rkey: handle.shown::<ibv_mw>().rkey.into(), handle, kind })
    }

    /// `ibv_dealloc_pd`.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.0.destroy()
    }
}

/// Lets the direct path use a key.
fn remember(host: &Host, key: Option<Key>) {
    if let (Some(direct), Some(key)) = (&host.direct, key) {
        host.lock(&direct.tables).keys.insert(key);
    }
}

/// A copy of `extents` that the host can read, and their number.
fn share(host: &Host, extents: &[Extent]) -> Result<(Shared, u32), Errno> {
    let mut list = host.allocate(size_of_val(extents).max(1))?;
    list.write(0, extents);
    Ok((list, extents.len().try_into().map_err(|_| Errno::ENOMEM)?))
}

/// A memory region.
pub struct Mr {
    handle: Handle,
    lkey: AtomicU32,
    rkey: AtomicU32,
    pd: Lock<Arc<Handle>>,
}

/// What to change about a region.
#[derive(Default)]
#[non_exhaustive]
pub struct Rereg<'a> {
    /// A new start and length. The IOVA becomes the new start.
    pub memory: Option<(*mut u8, usize)>,
    /// Its protection domain.
    pub pd: Option<&'a Pd>,
    /// Its access flags.
    pub access: Option<u32>,
}

impl Mr {
    /// The local key.
    pub fn lkey(&self) -> u32 {
        self.lkey.load(Relaxed)
    }

    /// The remote key.
    pub fn rkey(&self) -> u32 {
        self.rkey.load(Relaxed)
    }

    /// Its handle, which names it in a legacy block, and its local key, which names it in a WQE.
    pub(crate) fn names(&self) -> (&Handle, u32) {
        (&self.handle, self.lkey())
    }

    pub(super) fn shares_domain(&self, window: &Handle) -> bool {
        window.parent().is_some_and(|pd| Arc::ptr_eq(pd, &self.handle.host.lock(&self.pd)))
    }

    /// `ibv_rereg_mr`. The keys may change. A failure changes nothing.
    ///
    /// # Safety
    ///
    /// As for [`Pd::reg_mr`].
    pub unsafe fn reregister(&self, change: &Rereg) -> Result<(), Errno> {
        let host = &self.handle.host;
        let (start, len) = change.memory.unwrap_or_default();
        let (list, count) =
            share(host, &extents(&*host.platform, start.expose_provenance(), len)?)?;
        let flag = |wanted: bool, flag: u32| if wanted { flag } else { 0 };
        let mut pd = host.lock(&self.pd);
        // The key may stay the same while the memory changes, so take it off the direct path first.
        let old = self.forget();
        let outcome = self.handle.optional(change.pd.map(|pd| &*pd.0)).and_then(|domain| {
            host.call(ReregMrExtents {
                mr: self.handle.get(),
                flags: flag(change.memory.is_some(), rereg_flags::TRANSLATION)
                    | flag(change.pd.is_some(), rereg_flags::PD)
                    | flag(change.access.is_some(), rereg_flags::ACCESS),
                pd: domain,
                iova: start as u64,
                extents: list.physical,
                count,
                access: change.access.unwrap_or(0),
            })
        });
        outcome.and_then(Errno::check).inspect_err(|_| remember(host, old))?;
        let ibv_mr { lkey, rkey, .. } = self.handle.shown();
        self.lkey.store(lkey, Relaxed);
        self.rkey.store(rkey, Relaxed);
        if let Some(new) = change.pd {
            *pd = new.0.clone();
        }
        if let Some(old) = old {
            let access = change.access.unwrap_or(old.access);
            let key = Key { lkey, access, domain: pd.get(), ..old };
            let moved = Key { iova: start as u64, len: len as u64, start: start.addr(), ..key };
            remember(host, Some(if change.memory.is_some() { moved } else { key }));
        }
        Ok(())
    }

    fn forget(&self) -> Option<Key> {
        let host = &self.handle.host;
        host.lock(&host.direct.as_ref()?.tables).keys.remove(self.lkey())
    }

    /// `ibv_dereg_mr`. This fails while a memory window is bound to the region, and dropping the
    /// region then leaks it.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.handle.destroy().inspect(|()| _ = self.forget())
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        self.forget();
    }
}

/// A memory window.
pub struct Mw {
    handle: Handle,
    kind: u32,
    rkey: AtomicU32,
}

impl Mw {
    /// Its first key, or that of the latest [`Qp::bind_mw`](super::Qp::bind_mw).
    pub fn rkey(&self) -> u32 {
        self.rkey.load(Relaxed)
    }

    pub(super) fn set_rkey(&self, rkey: u32) {
        self.rkey.store(rkey, Relaxed);
    }

    /// Its handle and its key. Fails unless the window is of type `kind`, since type 1 and type 2
    /// windows are bound by different verbs.
    pub(crate) fn names(&self, kind: u32) -> Result<(&Handle, u32), Errno> {
        if self.kind == kind { Ok((&self.handle, self.rkey())) } else { Err(Errno::EINVAL) }
    }

    /// `ibv_dealloc_mw`.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.handle.destroy()
    }
}
