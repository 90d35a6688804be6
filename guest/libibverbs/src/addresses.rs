//! Address handles and multicast groups.

use core::ffi::c_int;
use core::mem::MaybeUninit;

use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_ah, ibv_ah_attr, ibv_gid, ibv_grh, ibv_wc, wc_flags};
use verbring_guest::raw;

use crate::context::Context;
use crate::memory::Pd;
use crate::object::{Object, code, minus_one, pointer, store};
use crate::qp::Qp;

pub type Ah = Object<ibv_ah, raw::Ah>;

fn create(pd: &Pd, attr: &ibv_ah_attr) -> Result<*mut Ah, Errno> {
    let shown = ibv_ah { context: pd.context(), pd: pd.address(), ..ibv_ah::default() };
    Ok(Object::new(shown, pd.create_ah(attr)?))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: &Pd, attr: &ibv_ah_attr) -> *mut Ah {
    pointer(|| create(pd, attr))
}

/// # Safety
///
/// If the completion has the GRH flag, `header` must be readable. It lies in a receive buffer, and
/// so may be unaligned.
unsafe fn return_address(
    context: &Context,
    port: u8,
    wc: &ibv_wc,
    header: *const ibv_grh,
) -> Result<ibv_ah_attr, Errno> {
    // SAFETY: the GRH flag is set, so the caller promises that `header` is readable.
    let header = (wc.wc_flags & wc_flags::GRH != 0).then(|| unsafe { header.read_unaligned() });
    context.raw.return_address(port, wc, &header.unwrap_or_default())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_init_ah_from_wc(
    context: &Context,
    port: u8,
    wc: &ibv_wc,
    header: *const ibv_grh,
    attr: &mut MaybeUninit<ibv_ah_attr>,
) -> c_int {
    // SAFETY: by the verb's contract, `header` is readable if the completion has a GRH.
    minus_one(store(attr, unsafe { return_address(context, port, wc, header) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_ah_from_wc(
    pd: &Pd,
    wc: &ibv_wc,
    header: *const ibv_grh,
    port: u8,
) -> *mut Ah {
    // SAFETY: the verb's contract, by which the domain's context is open.
    pointer(|| unsafe {
        create(pd, &return_address(Context::at(pd.context())?, port, wc, header)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_ah(ah: *mut Ah) -> c_int {
    // SAFETY: by the verb's contract, this library created it and no other thread is using it.
    unsafe { Object::destroy(ah, raw::Ah::destroy) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resolve_eth_l2_from_gid(
    context: &Context,
    attr: &ibv_ah_attr,
    mac: &mut MaybeUninit<[u8; 6]>,
    vlan: Option<&mut MaybeUninit<u16>>,
) -> c_int {
    code(context.raw.resolve_ethernet(attr).map(|found| {
        mac.write(found.0);
        if let Some(vlan) = vlan {
            vlan.write(found.1);
        }
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_attach_mcast(qp: &Qp, gid: &[u8; 16], lid: u16) -> c_int {
    code(qp.raw.attach_mcast(ibv_gid { raw: *gid }, lid))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_detach_mcast(qp: &Qp, gid: &[u8; 16], lid: u16) -> c_int {
    code(qp.raw.detach_mcast(ibv_gid { raw: *gid }, lid))
}
