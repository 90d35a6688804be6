//! Protection domains and memory regions.

use core::ffi::{c_int, c_uint, c_void};

use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_mr, ibv_pd, rereg_flags};
use verbring_guest::raw::{self, Rereg};

use crate::context::Context;
use crate::object::{Object, minus_one, pointer};

pub type Pd = Object<ibv_pd, raw::Pd>;
pub type Mr = Object<ibv_mr, raw::Mr>;

impl Pd {
    pub fn context(&self) -> u64 {
        // SAFETY: nobody changes this field.
        unsafe { (*self.shown.get()).context }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: &Context) -> *mut Pd {
    let shown = ibv_pd { context: context.address(), ..ibv_pd::default() };
    pointer(|| Ok(Object::new(shown, context.raw.alloc_pd()?)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: *mut Pd) -> c_int {
    // SAFETY: by the verb's contract, this library created it and no other thread is using it.
    unsafe { Object::destroy(pd, raw::Pd::destroy) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: &Pd,
    start: *mut c_void,
    len: usize,
    iova: u64,
    access: c_uint,
) -> *mut Mr {
    pointer(|| {
        // SAFETY: by the verb's contract, the program lets the adapter use these bytes until it
        // deregisters them.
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
    // SAFETY: by the verb's contract, the program lets the adapter use these bytes until it
    // deregisters them.
    unsafe { ibv_reg_mr_iova2(pd, start, len, iova, access as c_uint) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(pd: &Pd, start: *mut c_void, len: usize, access: c_int) -> *mut Mr {
    // SAFETY: by the verb's contract, the program lets the adapter use these bytes until it
    // deregisters them.
    unsafe { ibv_reg_mr_iova(pd, start, len, start as u64, access) }
}

/// A failure leaves the region unchanged, so it always returns -1, `IBV_REREG_MR_ERR_INPUT`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_rereg_mr(
    mr: &Mr,
    flags: c_uint,
    pd: u64,
    start: *mut c_void,
    len: usize,
    access: c_uint,
) -> c_int {
    use rereg_flags::{ACCESS, PD, TRANSLATION};
    // SAFETY: the verb's contract, by which nobody else uses the region meanwhile.
    let change = || unsafe {
        if flags & !(TRANSLATION | PD | ACCESS) != 0 || flags & ACCESS == 0 && access != 0 {
            return Err(Errno::EINVAL);
        }
        let mut change = Rereg::default();
        let shown = &mut *mr.shown.get();
        change.memory = (flags & TRANSLATION != 0).then_some((start.cast(), len));
        change.pd = (flags & PD != 0).then(|| Pd::at(pd).map(|pd| &**pd)).transpose()?;
        change.access = (flags & ACCESS != 0).then_some(access);
        mr.reregister(&change)?;
        shown.lkey = mr.lkey();
        shown.rkey = mr.rkey();
        shown.pd = change.pd.map_or(shown.pd, |_| pd);
        if change.memory.is_some() {
            shown.addr = start as u64;
            shown.length = len as u64;
        }
        Ok(())
    };
    minus_one(change())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut Mr) -> c_int {
    // SAFETY: by the verb's contract, this library created it and no other thread is using it.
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
