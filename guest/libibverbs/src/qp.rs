//! The verbs that modify, query, destroy and post to a queue pair.

use core::ffi::c_int;
use core::mem::{MaybeUninit, offset_of};

use verbring_abi::verbs::{ibv_qp_attr, ibv_qp_init_attr, ibv_recv_wr, ibv_send_wr, qp_attr_mask};
use verbring_guest::raw::{self, Refused};

use crate::mutex::Mutex;
use crate::object::{BadRequest, Object, code, posted};
use crate::{events, ucx, work};

pub struct QueuePair {
    pub raw: raw::Qp,
    pub init: ibv_qp_init_attr,
    /// Present if it was created for the `ibv_wr_*` verbs.
    pub batch: Option<Mutex<work::Batch>>,
}

pub type Qp = Object<work::Shown, QueuePair>;

impl Qp {
    fn show_state(&self, state: u32) {
        // SAFETY: the field is in bounds. The program may write other fields, such as `qp_context`,
        // but only reads this one.
        unsafe { (&raw mut (*self.shown.get()).qp.state).write_volatile(state) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_qp(qp: *mut Qp) -> c_int {
    // SAFETY: by the verb's contract, this library created `qp` and no other thread is using it.
    unsafe { Object::destroy(qp, |qp| events::destroy(qp.raw.id(), || qp.raw.destroy())) }
}

/// The size of `ibv_qp_attr` in programs that were built before it gained `rate_limit`.
const OLD_ATTR_LEN: usize = offset_of!(ibv_qp_attr, rate_limit);

fn attr_len(mask: c_int) -> usize {
    const RATE_LIMIT: c_int = 1 << 25;
    if mask & RATE_LIMIT == 0 { OLD_ATTR_LEN } else { size_of::<ibv_qp_attr>() }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_modify_qp(qp: &Qp, given: *const u8, mask: c_int) -> c_int {
    let mut attr = ibv_qp_attr::default();
    // SAFETY: by the verb's contract, `given` has the fields that `mask` implies.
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
        // SAFETY: by the verb's contract, `out` has room for the fields that `mask` implies.
        unsafe { out.copy_from_nonoverlapping((&raw const attr).cast(), attr_len(mask)) };
        init.write(qp.init);
        qp.show_state(attr.qp_state);
    }))
}

/// Reports no ordering guarantee: only the last byte of a write is ordered after the others.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_qp: &Qp, _opcode: c_int, _flags: u32) -> c_int {
    0
}

/// `ibv_post_send`. That is an inline function in the program, which calls this through the table
/// in `context`.
pub unsafe extern "C" fn post_send(
    qp: &Qp,
    first: *const ibv_send_wr,
    bad_wr: BadRequest<ibv_send_wr>,
) -> c_int {
    // SAFETY: by the verb's contract, the list of work requests and all that it points to are
    // readable.
    unsafe {
        match first.as_ref() {
            Some(request) if ucx::may_be_flush(request) => post_flush(qp, request, bad_wr),
            _ => posted(qp.raw.post_send(first), bad_wr),
        }
    }
}

/// # Safety
///
/// As for `ibv_post_send`.
#[cold]
#[inline(never)]
unsafe fn post_flush(qp: &Qp, request: &ibv_send_wr, bad_wr: BadRequest<ibv_send_wr>) -> c_int {
    // SAFETY: the caller promises a readable list, and the mended copy points to nothing else.
    let outcome = unsafe {
        match ucx::mended(request) {
            Some(mended) => qp.raw.post_send(&mended).map_err(|why| Refused { request, ..why }),
            None => qp.raw.post_send(request),
        }
    };
    posted(outcome, bad_wr)
}

/// `ibv_post_recv`, which is reached in the same way as `post_send`.
pub unsafe extern "C" fn post_recv(
    qp: &Qp,
    first: *const ibv_recv_wr,
    bad_wr: BadRequest<ibv_recv_wr>,
) -> c_int {
    // SAFETY: by the verb's contract, the list of work requests and its SGEs are readable.
    posted(unsafe { qp.raw.post_recv(first) }, bad_wr)
}
