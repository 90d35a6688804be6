//! Shared receive queues and XRC domains.

use core::ffi::c_int;
use core::mem::MaybeUninit;

use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_recv_wr, ibv_srq, ibv_srq_attr, ibv_srq_init_attr, ibv_srq_init_attr_ex, ibv_xrcd,
    ibv_xrcd_init_attr, xrcd_init_mask,
};
use verbring_guest::raw;

use crate::context::Context;
use crate::cq::Cq;
use crate::events;
use crate::memory::Pd;
use crate::object::{BadRequest, Object, code, pointer, posted, store};

pub type Srq = Object<ibv_srq, raw::Srq>;
pub type Xrcd = Object<ibv_xrcd, raw::Xrcd>;

pub extern "C" fn open_xrcd(context: &Context, attr: &ibv_xrcd_init_attr) -> *mut Xrcd {
    pointer(|| {
        if attr.comp_mask != xrcd_init_mask::FD | xrcd_init_mask::OFLAGS {
            return Err(Errno::EINVAL);
        }
        let shown = ibv_xrcd { context: context.address() };
        Ok(Object::new(shown, context.raw.open_xrcd(attr.fd, attr.oflags)?))
    })
}

pub unsafe extern "C" fn close_xrcd(xrcd: *mut Xrcd) -> c_int {
    // SAFETY: by the verb's contract, this library created it and no other thread is using it.
    unsafe { Object::destroy(xrcd, raw::Xrcd::destroy) }
}

fn create(
    pd: &Pd,
    srq_context: u64,
    attr: &mut ibv_srq_attr,
    xrc: Option<(&raw::Xrcd, &raw::Cq)>,
) -> Result<*mut Srq, Errno> {
    let srq = pd.create_srq(*attr, xrc)?;
    (attr.max_wr, attr.max_sge) = srq.cap();
    let shown =
        ibv_srq { context: pd.context(), srq_context, pd: pd.address(), ..ibv_srq::default() };
    Ok(events::register(srq.id(), Object::new(shown, srq)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(pd: &Pd, init: &mut ibv_srq_init_attr) -> *mut Srq {
    pointer(|| create(pd, init.srq_context, &mut init.attr, None))
}

pub unsafe extern "C" fn create_extended(_: &Context, init: &mut ibv_srq_init_attr_ex) -> *mut Srq {
    // SAFETY: by the verb's contract, the pointers that `comp_mask` names are live objects, and
    // `checked` has zeroed the others.
    pointer(|| unsafe {
        let ibv_srq_init_attr_ex { pd, xrcd, cq, .. } = init.checked()?;
        let xrc = if xrcd == 0 { None } else { Some((&**Xrcd::at(xrcd)?, &Cq::at(cq)?.raw)) };
        create(Pd::at(pd)?, init.srq_context, &mut init.attr, xrc)
    })
}

pub extern "C" fn number(srq: &Srq, out: &mut MaybeUninit<u32>) -> c_int {
    code(store(out, srq.number()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(srq: &Srq, attr: &ibv_srq_attr, mask: c_int) -> c_int {
    code(srq.modify(attr, mask as u32))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_srq(srq: &Srq, attr: &mut MaybeUninit<ibv_srq_attr>) -> c_int {
    code(store(attr, srq.query()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_srq(srq: *mut Srq) -> c_int {
    // SAFETY: by the verb's contract, this library created it and no other thread is using it.
    unsafe { Object::destroy(srq, |srq| events::destroy(srq.id(), || srq.destroy())) }
}

pub unsafe extern "C" fn post_recv(
    srq: &Srq,
    first: *const ibv_recv_wr,
    bad_wr: BadRequest<ibv_recv_wr>,
) -> c_int {
    // SAFETY: by the verb's contract, the list of work requests and its SGEs are readable.
    posted(unsafe { srq.post_recv(first) }, bad_wr)
}
