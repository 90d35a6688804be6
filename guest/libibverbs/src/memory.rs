//! Protection domains and memory regions.

use core::ffi::{c_int, c_uint, c_void};

use verbring_abi::verbs::{ibv_mr, ibv_pd};
use verbring_guest::raw;

use crate::device::Context;
use crate::object::{Object, pointer};

pub type Pd = Object<ibv_pd, raw::Pd>;
type Mr = Object<ibv_mr, raw::Mr>;

impl Pd {
    pub fn context(&self) -> u64 {
        // SAFETY: nobody changes this field.
        unsafe { (*self.shown.get()).context }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: &Context) -> *mut Pd {
    let shown = ibv_pd { context: context.address(), ..ibv_pd::default() };
    pointer(|| Ok(Object::new(shown, context.alloc_pd()?)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: *mut Pd) -> c_int {
    // SAFETY: the verb's contract.
    unsafe { Object::destroy(pd, raw::Pd::destroy) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: &Pd,
    start: *mut c_void,
    len: usize,
    iova: u64,
    access: c_uint,
) -> *mut Mr {
    pointer(|| {
        // SAFETY: the verb's contract.
        let mr = unsafe { pd.reg_mr(start.cast(), len, iova, access) }?;
        let shown = ibv_mr {
            context: pd.context(),
            pd: pd.address(),
            addr: start as u64,
            length: len as u64,
            lkey: mr.lkey(),
            rkey: mr.rkey(),
            ..ibv_mr::default()
        };
        Ok(Object::new(shown, mr))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova(
    pd: &Pd,
    start: *mut c_void,
    len: usize,
    iova: u64,
    access: c_int,
) -> *mut Mr {
    // SAFETY: the verb's contract.
    unsafe { ibv_reg_mr_iova2(pd, start, len, iova, access as c_uint) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(pd: &Pd, start: *mut c_void, len: usize, access: c_int) -> *mut Mr {
    // SAFETY: the verb's contract.
    unsafe { ibv_reg_mr_iova(pd, start, len, start as u64, access) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut Mr) -> c_int {
    // SAFETY: the verb's contract.
    unsafe { Object::destroy(mr, raw::Mr::destroy) }
}

// A guest cannot fork, so there is nothing to protect registered memory from.

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_int {
    const UNNEEDED: c_int = 2;
    UNNEEDED
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dontfork_range(_start: *mut c_void, _len: usize) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dofork_range(_start: *mut c_void, _len: usize) -> c_int {
    0
}
