//! What only Ethernet ports have: work queues, indirection tables and flow rules.

use alloc::vec::Vec;
use core::ffi::c_int;
use core::{ptr, slice};

use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_flow, ibv_flow_attr, ibv_flow_spec, ibv_recv_wr, ibv_rwq_ind_table,
    ibv_rwq_ind_table_init_attr, ibv_wq, ibv_wq_attr, ibv_wq_init_attr, wq_attr_mask,
};
use verbring_guest::raw;

use crate::context::Context;
use crate::cq::Cq;
use crate::events;
use crate::memory::Pd;
use crate::object::{BadRequest, Object, code, pointer, posted};
use crate::qp::Qp;

type Wq = Object<ibv_wq, raw::Wq>;
pub type Table = Object<ibv_rwq_ind_table, raw::IndirectionTable>;
type Flow = Object<ibv_flow, raw::Flow>;

pub unsafe extern "C" fn create_wq(context: &Context, init: &mut ibv_wq_init_attr) -> *mut Wq {
    pointer(|| {
        let ibv_wq_init_attr { wq_context, pd, cq, .. } = *init;
        let flags = match (init.wq_type, init.comp_mask) {
            (0, 0) => 0,
            (0, 1) => init.create_flags,
            _ => return Err(Errno::EINVAL),
        };
        // SAFETY: by the verb's contract, `pd` and `cq` are null or live objects.
        let wq =
            unsafe { Pd::at(pd)?.create_wq(&Cq::at(cq)?.raw, (init.max_wr, init.max_sge), flags) }?;
        (init.max_wr, init.max_sge) = wq.cap();
        let context = context.address();
        let post_recv = (post_recv as *const ()).expose_provenance() as u64;
        let wq_num = wq.number();
        let shown = ibv_wq { context, wq_context, pd, cq, wq_num, post_recv, ..ibv_wq::default() };
        Ok(events::register(wq.id(), Object::new(shown, wq)))
    })
}

pub extern "C" fn modify_wq(wq: &Wq, attr: &ibv_wq_attr) -> c_int {
    code(wq.modify(attr).map(|()| {
        if attr.attr_mask & wq_attr_mask::STATE != 0 {
            // SAFETY: the field is in bounds, and the program only reads it.
            unsafe { (*wq.shown.get()).state = attr.wq_state };
        }
    }))
}

pub unsafe extern "C" fn destroy_wq(wq: *mut Wq) -> c_int {
    // SAFETY: by the verb's contract, this library created it and no other thread is using it.
    unsafe { Object::destroy(wq, |wq| events::destroy(wq.id(), || wq.destroy())) }
}

unsafe extern "C" fn post_recv(
    wq: &Wq,
    first: *const ibv_recv_wr,
    bad_wr: BadRequest<ibv_recv_wr>,
) -> c_int {
    // SAFETY: by the verb's contract, the list of work requests and its SGEs are readable.
    posted(unsafe { wq.post_recv(first) }, bad_wr)
}

pub unsafe extern "C" fn create_table(
    context: &Context,
    init: &ibv_rwq_ind_table_init_attr,
) -> *mut Table {
    pointer(|| {
        if init.comp_mask != 0 || init.log_ind_tbl_size >= u16::BITS || init.ind_tbl == 0 {
            return Err(Errno::EINVAL);
        }
        // SAFETY: by the verb's contract, `ind_tbl` points to that many live work queues.
        let queues: Result<Vec<&raw::Wq>, Errno> = unsafe {
            let first = ptr::with_exposed_provenance::<u64>(init.ind_tbl as usize);
            let list = slice::from_raw_parts(first, 1 << init.log_ind_tbl_size);
            list.iter().map(|wq| Wq::at(*wq).map(|wq| &**wq)).collect()
        };
        let table = context.raw.create_indirection_table(&queues?)?;
        let context = context.address();
        let shown =
            ibv_rwq_ind_table { context, ind_tbl_num: table.number(), ..Default::default() };
        Ok(Object::new(shown, table))
    })
}

pub unsafe extern "C" fn destroy_table(table: *mut Table) -> c_int {
    // SAFETY: by the verb's contract, this library created it and no other thread is using it.
    unsafe { Object::destroy(table, raw::IndirectionTable::destroy) }
}

pub unsafe extern "C" fn create_flow(qp: &Qp, attr: *const ibv_flow_attr) -> *mut Flow {
    // SAFETY: the verb's contract, by which the specifications follow the attributes.
    pointer(|| unsafe {
        let after = |len: usize, _| {
            len + usize::from(attr.byte_add(len).cast::<ibv_flow_spec>().read().size)
        };
        let len = (0..attr.read_unaligned().num_of_specs).fold(size_of::<ibv_flow_attr>(), after);
        let flow = qp.raw.create_flow(slice::from_raw_parts(attr.cast(), len))?;
        let shown = ibv_flow { context: (*qp.shown.get()).qp.context, ..ibv_flow::default() };
        Ok(Object::new(shown, flow))
    })
}

pub unsafe extern "C" fn destroy_flow(flow: *mut Flow) -> c_int {
    // SAFETY: by the verb's contract, this library created it and no other thread is using it.
    unsafe { Object::destroy(flow, raw::Flow::destroy) }
}
