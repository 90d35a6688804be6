//! Memory windows, and binding them.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use verbring_abi::Errno;
use verbring_abi::verbs::{access, ibv_mw, ibv_mw_bind, ibv_qp, ibv_send_wr, mw_type, next_rkey};
use verbring_host::hca::{Extent, Mw};
use vm_memory::MmapRegion;

use super::{Domain, Registration};
use crate::context::{Context, Owned, provided};
use crate::library::done;
use crate::posting::post_sends;
use crate::wr_ids::{Kept, WrIdTable};

/// Tracks a memory window's R_Key. A provider reads the current key from `ibv_mw`, and expects the
/// program to restore the old one after a failed bind.
pub struct WindowKey(Mutex<Known>);

struct Known {
    /// The key that the window will have if every posted bind succeeds.
    expected: u32,
    /// The key from the last bind that has succeeded.
    confirmed: u32,
}

impl WindowKey {
    /// Records a completed bind: `Some` with the new key if it succeeded, or `None` if it failed.
    pub fn settle(&self, key: Option<u32>) {
        let mut known = self.0.lock();
        match key {
            Some(key) => known.confirmed = key,
            None => known.expected = known.confirmed,
        }
    }
}

pub struct Binder {
    mw: Owned<ibv_mw>,
    kind: u32,
    key: Arc<WindowKey>,
    /// A placeholder region for zero-length binds, which need none. Soft-RoCE's provider
    /// dereferences the region pointer anyway.
    blank: OnceLock<Result<Registration, Errno>>,
    pd: Arc<Domain>,
}

impl Binder {
    fn blank(&self) -> Result<&Registration, Errno> {
        let register = || {
            let page = MmapRegion::new(1).ok().and_then(|page| Extent::new(Arc::new(page), 0, 1));
            let page = page.ok_or(Errno::ENOMEM)?;
            Registration::new(self.pd.clone(), page.as_ptr() as u64, &[page], access::MW_BIND)
        };
        self.blank.get_or_init(register).as_ref().map_err(|errno| *errno)
    }

    /// Fills in the window and region pointers of the bind `wr`, and posts it. It must be the
    /// request that was last entered in `wr_ids`.
    ///
    /// # Safety
    ///
    /// `qp` must not have been destroyed, and `wr` must have no SGE list and no link.
    pub unsafe fn bind(
        &self,
        qp: &Owned<ibv_qp>,
        wr_ids: &WrIdTable,
        mut wr: ibv_send_wr,
        region: Option<&Registration>,
    ) -> Result<(), Errno> {
        let region = match region {
            Some(region) if wr.bind_info.length != 0 => region,
            None if wr.bind_info.length != 0 => return Err(Errno::EINVAL),
            _ => {
                wr.bind_info.addr = self.blank()?.iova;
                self.blank()?
            }
        };
        wr.mw = self.mw.raw.address();
        wr.bind_info.mr = region.mr.raw.address();
        let ibv_send_wr { wr_id, send_flags, bind_info, mw_rkey, .. } = wr;
        wr_ids.keep(Kept::Binding(self.key.clone(), mw_rkey));
        let mut known = self.key.0.lock();
        // SAFETY: the caller guarantees that `qp` exists, and the window and the region are
        // borrowed. The lock on `known` keeps other threads from accessing the window's `rkey`.
        unsafe {
            (*self.mw.raw.as_ptr()).rkey = known.expected;
            if self.kind == mw_type::TYPE_1 && mw_rkey == next_rkey(known.expected) {
                let bind = provided(self.mw.context.basic.bind_mw)?;
                let mut request = ibv_mw_bind { wr_id, send_flags, bind_info, _padding: 0 };
                done(|| bind(qp.raw, self.mw.raw, &mut request))?;
            } else {
                // A type 1 window also comes here after a failed bind, because `ibv_bind_mw` would
                // then choose a different key from the one that the guest has.
                post_sends(qp, &mut [wr]).map_err(|refused| refused.errno)?;
            }
        }
        known.expected = mw_rkey;
        Ok(())
    }
}

/// A guest's memory window. It owns an entry in the context's table of windows.
pub struct Window {
    context: Arc<Context>,
    rkey: u32,
}

impl Window {
    pub fn new(pd: Arc<Domain>, kind: u32) -> Result<Self, Errno> {
        let context = pd.0.context.clone();
        let create = provided(context.basic.alloc_mw)?;
        let destroy = provided(context.basic.dealloc_mw)?;
        // SAFETY: `pd` keeps the PD alive, and `dealloc_mw` is the destructor for what `alloc_mw`
        // returns.
        let mw = unsafe { context.create(destroy, || create(pd.0.raw, kind)) }?;
        // SAFETY: `mw` owns the window, and no other thread has it yet.
        let rkey = unsafe { (*mw.raw.as_ptr()).rkey };
        let key = Arc::new(WindowKey(Mutex::new(Known { expected: rkey, confirmed: rkey })));
        let binder = Binder { mw, kind, key, blank: OnceLock::new(), pd };
        context.keys.write().windows.insert(rkey >> 8, binder);
        Ok(Self { context, rkey })
    }
}

impl Mw for Window {
    fn rkey(&self) -> u32 {
        self.rkey
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.context.keys.write().windows.remove(&(self.rkey >> 8));
        self.context.destroy_survivors();
    }
}
