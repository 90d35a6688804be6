//! Memory windows.

use core::ffi::c_int;

use verbring_abi::verbs::{ibv_mw, ibv_mw_bind};
use verbring_guest::raw;

use crate::memory::{Mr, Pd};
use crate::object::{Object, code, pointer};
use crate::qp::Qp;

pub type Mw = Object<ibv_mw, raw::Mw>;

pub extern "C" fn allocate(pd: &Pd, mw_type: u32) -> *mut Mw {
    pointer(|| {
        let mw = pd.alloc_mw(mw_type)?;
        Ok(Object::new(
            ibv_mw {
                context: pd.context(),
                pd: pd.address(),
                rkey: mw.rkey(),
                mw_type,
                ..ibv_mw::default()
            },
            mw,
        ))
    })
}

pub unsafe extern "C" fn bind(qp: &Qp, mw: &Mw, bind: &ibv_mw_bind) -> c_int {
    // SAFETY: the verb's contract, by which nobody else uses the window meanwhile.
    code(unsafe {
        let mr = Mr::at(bind.bind_info.mr).ok().map(|mr| &**mr);
        qp.raw.bind_mw(mw, mr, *bind).map(|()| (*mw.shown.get()).rkey = mw.rkey())
    })
}

pub unsafe extern "C" fn deallocate(mw: *mut Mw) -> c_int {
    // SAFETY: by the verb's contract, this library created it and no other thread is using it.
    unsafe { Object::destroy(mw, raw::Mw::destroy) }
}
