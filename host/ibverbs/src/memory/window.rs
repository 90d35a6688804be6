//! Memory windows, and binding them.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use verbring_abi::Errno;
use verbring_abi::verbs::{access, ibv_mw, ibv_mw_bind, ibv_qp, ibv_send_wr, mw_type, next_rkey};
use verbring_host::hca::{Extent, Mw};
use vm_memory::MmapRegion;

use super::{Domain, Registration};
use crate::context::{Context, Owned, provided};
use crate::ledger::{Kept, Ledger};
use crate::library::{Object, done};
use crate::posting::post_list;

/// A provider reads a window's present key from its structure, and leaves it to the program to put
/// the old one back after a bind has failed.
pub struct WindowKey(Mutex<Known>);

struct Known {
    /// Once every posted bind has succeeded.
    expected: u32,
    /// From the last that did.
    confirmed: u32,
}

impl WindowKey {
    /// A bind has given the window this key, or has failed.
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
    /// For a bind that names no region, since Soft-RoCE's provider follows the pointer anyway.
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

    /// Posts the bind `wr`, whose pointers are still unset, and which `ledger` has entered last.
    ///
    /// # Safety
    ///
    /// `qp` must exist.
    pub unsafe fn bind(
        &self,
        qp: Object<ibv_qp>,
        ledger: &Ledger,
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
        (wr.mw, wr.bind_info.mr) = (self.mw.raw.address(), region.raw().address());
        let (basic, mw) = (&self.mw.context.basic, self.mw.raw);
        let ibv_send_wr { wr_id, send_flags, bind_info, mw_rkey, .. } = wr;
        ledger.keep(Kept::Binding(self.key.clone(), mw_rkey));
        let mut known = self.key.0.lock();
        // SAFETY: the caller's promise, the window and the region exist, and the lock keeps others
        // from the window's key.
        unsafe {
            (*mw.as_ptr()).rkey = known.expected;
            if self.kind == mw_type::TYPE_1 && mw_rkey == next_rkey(known.expected) {
                let bind = provided(basic.bind_mw)?;
                let mut request = ibv_mw_bind { wr_id, send_flags, bind_info, _padding: 0 };
                done(|| bind(qp, mw, &mut request))?;
            } else {
                // Also for type 1 once a bind has failed: `ibv_bind_mw` would choose another key
                // than the guest has.
                post_list(basic.post_send, qp, &mut [wr]).map_err(|refused| refused.errno)?;
            }
        }
        known.expected = mw_rkey;
        Ok(())
    }
}

/// The guest's hold on an entry of the table of windows.
pub struct Window {
    context: Arc<Context>,
    rkey: u32,
}

impl Window {
    pub fn new(pd: Arc<Domain>, kind: u32) -> Result<Self, Errno> {
        let context = pd.0.context.clone();
        let (create, destroy) = provided(context.basic.alloc_mw.zip(context.basic.dealloc_mw))?;
        // SAFETY: the domain exists, the two verbs belong together, and the result is a window.
        let (rkey, mw) = unsafe {
            let mw = context.create(destroy, || create(pd.0.raw, kind))?;
            ((*mw.raw.as_ptr()).rkey, mw)
        };
        let key = Arc::new(WindowKey(Mutex::new(Known { expected: rkey, confirmed: rkey })));
        let binder = Binder { mw, kind, key, blank: OnceLock::new(), pd };
        context.keys.0.write().windows.insert(rkey >> 8, binder);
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
        self.context.keys.0.write().windows.remove(&(self.rkey >> 8));
        self.context.destroy_survivors();
    }
}
