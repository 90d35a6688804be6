//! Completion queues.

use core::ffi::{c_int, c_void};
use core::mem::MaybeUninit;
use core::slice;

use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_cq, ibv_wc};
use verbring_guest::raw;

use crate::device::Context;
use crate::object::{Object, pointer, set_errno};

pub type Cq = Object<ibv_cq, raw::Cq>;

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: &Context,
    entries: c_int,
    cq_context: *mut c_void,
    channel: *mut c_void,
    vector: c_int,
) -> *mut Cq {
    pointer(|| {
        if !channel.is_null() || vector != 0 {
            return Err(Errno::EINVAL);
        }
        let cq = context.create_cq(entries as u32)?;
        let (context, cq_context, cqe) =
            (context.address(), cq_context as u64, cq.capacity() as i32);
        Ok(Object::new(ibv_cq { context, cq_context, cqe, ..ibv_cq::default() }, cq))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_cq(cq: *mut Cq) -> c_int {
    // SAFETY: the verb's contract.
    unsafe { Object::destroy(cq, raw::Cq::destroy) }
}

pub unsafe extern "C" fn poll(cq: &Cq, room: c_int, out: *mut MaybeUninit<ibv_wc>) -> c_int {
    if room <= 0 {
        return 0;
    }
    // SAFETY: the verb's contract.
    let out = unsafe { slice::from_raw_parts_mut(out, room as usize) };
    cq.poll(out).map_or_else(|errno| -set_errno(errno), |found| found.len() as c_int)
}
