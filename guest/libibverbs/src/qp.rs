//! Queue pairs.

use core::ffi::c_int;
use core::mem::{MaybeUninit, offset_of};

use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_qp, ibv_qp_attr, ibv_qp_init_attr, ibv_recv_wr, ibv_send_wr, qp_attr_mask,
};
use verbring_guest::raw::{self, QpInit, Refused};

use crate::cq::Cq;
use crate::memory::Pd;
use crate::object::{Object, code, pointer, set_errno};

pub struct QueuePair {
    raw: raw::Qp,
    init: ibv_qp_init_attr,
}

pub type Qp = Object<ibv_qp, QueuePair>;

impl Qp {
    fn show_state(&self, state: u32) {
        // SAFETY: the field is in bounds, and the program only reads it.
        unsafe { (&raw mut (*self.shown.get()).state).write_volatile(state) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(pd: &Pd, init: &mut ibv_qp_init_attr) -> *mut Qp {
    pointer(|| {
        if init.srq != 0 {
            return Err(Errno::EINVAL);
        }
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, qp_type, .. } = *init;
        // SAFETY: the verb's contract.
        let mut spec =
            unsafe { QpInit::new(Cq::at(send_cq)?, Cq::at(recv_cq)?, qp_type, init.cap) };
        spec.signal_all = init.sq_sig_all != 0;
        let raw = pd.create_qp(&spec)?;
        init.cap = raw.cap();
        let shown = ibv_qp {
            context: pd.context(),
            qp_context,
            pd: pd.address(),
            send_cq,
            recv_cq,
            qp_num: raw.number(),
            qp_type,
            ..ibv_qp::default()
        };
        Ok(Object::new(shown, QueuePair { raw, init: *init }))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_qp(qp: *mut Qp) -> c_int {
    // SAFETY: the verb's contract.
    unsafe { Object::destroy(qp, |qp| qp.raw.destroy()) }
}

/// The structure ended here before it gained `rate_limit`, and so it does in old programs.
const OLD_ATTR_LEN: usize = offset_of!(ibv_qp_attr, rate_limit);

fn attr_len(mask: c_int) -> usize {
    const RATE_LIMIT: c_int = 1 << 25;
    if mask & RATE_LIMIT == 0 { OLD_ATTR_LEN } else { size_of::<ibv_qp_attr>() }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_qp(qp: &Qp, given: *const u8, mask: c_int) -> c_int {
    let mut attr = ibv_qp_attr::default();
    // SAFETY: the verb's contract.
    unsafe { (&raw mut attr).cast::<u8>().copy_from_nonoverlapping(given, attr_len(mask)) };
    code(qp.raw.modify(&attr, mask as u32).map(|()| {
        if mask as u32 & qp_attr_mask::STATE != 0 {
            qp.show_state(attr.qp_state);
        }
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_qp(
    qp: &Qp,
    out: *mut u8,
    mask: c_int,
    init: &mut MaybeUninit<ibv_qp_init_attr>,
) -> c_int {
    code(qp.raw.query().map(|attr| {
        // SAFETY: the verb's contract.
        unsafe { out.copy_from_nonoverlapping((&raw const attr).cast(), attr_len(mask)) };
        init.write(qp.init);
        qp.show_state(attr.qp_state);
    }))
}

/// Only the last byte of a write is ordered after the others.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_qp: &Qp, _opcode: c_int, _flags: u32) -> c_int {
    0
}

#[inline(always)]
fn posted<W>(outcome: Result<(), Refused<W>>, bad_wr: Option<&mut MaybeUninit<*const W>>) -> c_int {
    let Err(Refused { request, errno }) = outcome else { return 0 };
    if let Some(place) = bad_wr {
        place.write(request);
    }
    set_errno(errno)
}

pub unsafe extern "C" fn post_send(
    qp: &Qp,
    first: *const ibv_send_wr,
    bad_wr: Option<&mut MaybeUninit<*const ibv_send_wr>>,
) -> c_int {
    // SAFETY: the verb's contract.
    posted(unsafe { qp.raw.post_send(first) }, bad_wr)
}

pub unsafe extern "C" fn post_recv(
    qp: &Qp,
    first: *const ibv_recv_wr,
    bad_wr: Option<&mut MaybeUninit<*const ibv_recv_wr>>,
) -> c_int {
    // SAFETY: the verb's contract.
    posted(unsafe { qp.raw.post_recv(first) }, bad_wr)
}
