//! Protection domains and memory regions.

use alloc::sync::Arc;
use alloc::vec::Vec;

use verbring_abi::Errno;
use verbring_abi::ports::{AllocPd, DeallocPd, DeregMr, Extent, RegMr, RegMrExtents};
use verbring_abi::verbs::ibv_mr;

use super::Context;
use crate::Platform;
use crate::handle::Handle;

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
    /// `ibv_reg_mr_iova`: registers the `len` bytes at `start`, which requests then address from
    /// `iova` on. Normally the two are equal.
    ///
    /// # Safety
    ///
    /// While the region exists, the adapter reads and writes the bytes as requests and peers say.
    pub unsafe fn reg_mr(
        &self,
        start: *mut u8,
        len: usize,
        iova: u64,
        access: u32,
    ) -> Result<Mr, Errno> {
        let (link, pd) = (&self.0.link, self.0.get());
        let extents = extents(&*link.platform, start.expose_provenance(), len)?;
        let mut mailbox = self.0.mailbox()?;
        let mr = match (&extents[..], i32::try_from(len)) {
            ([only], Ok(length)) if only.address + link.window_base == iova => {
                mailbox.create(RegMr { pd, addr: iova, length, access })
            }
            _ => {
                let count = extents.len().try_into().map_err(|_| Errno::ENOMEM)?;
                let mut list = link.allocate(size_of_val(&extents[..]).max(1))?;
                list.write(0, &extents[..]);
                mailbox.create(RegMrExtents { pd, iova, extents: list.physical, count, access })
            }
        }?;
        let handle = self.0.child(mr, |mailbox, mr| mailbox.call(DeregMr { mr }));
        let ibv_mr { lkey, rkey, .. } = handle.shown();
        Ok(Mr { handle, lkey, rkey })
    }

    /// `ibv_dealloc_pd`.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.0.destroy()
    }
}

/// Where a buffer lies in physical memory, in as few pieces as possible.
fn extents(platform: &dyn Platform, mut address: usize, len: usize) -> Result<Vec<Extent>, Errno> {
    let end = address.checked_add(len).ok_or(Errno::EINVAL)?;
    let mut extents: Vec<Extent> = Vec::new();
    while address < end {
        let found = platform.translate(address, end - address).filter(|extent| extent.len > 0);
        let mut extent = found.ok_or(Errno::EFAULT)?;
        extent.len = extent.len.min((end - address) as u64);
        address += extent.len as usize;
        match extents.last_mut() {
            Some(last) if last.address + last.len == extent.address => last.len += extent.len,
            _ => extents.push(extent),
        }
    }
    Ok(extents)
}

/// A memory region.
pub struct Mr {
    handle: Handle,
    lkey: u32,
    rkey: u32,
}

impl Mr {
    /// The local key.
    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    /// The remote key.
    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    /// `ibv_dereg_mr`.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.handle.destroy()
    }
}
