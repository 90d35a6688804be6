//! The provider's function tables, which the inline functions of `verbs.h` call through.
//!
//! They are read here even when rdma-sys is linked, because on a 64-bit machine its wrappers
//! wrongly conclude that no context has the extended verbs.

use std::ffi::c_int;
use std::mem::offset_of;

use verbring_abi::verbs::*;

use crate::library::{Created, Grown, Object};

pub type Post<Q, W> = unsafe extern "C" fn(Object<Q>, *mut W, &mut *mut W) -> c_int;
pub type Destroy<T> = unsafe extern "C" fn(Object<T>) -> c_int;
type QueryDevice =
    unsafe extern "C" fn(Object<ibv_context>, usize, &mut ibv_device_attr_ex, usize) -> c_int;
type Create<A, T> = unsafe extern "C" fn(Object<ibv_context>, &mut A) -> Created<T>;
type Read<T> = unsafe extern "C" fn(Object<ibv_cq>) -> T;

/// `struct ibv_context_ops`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Basic {
    _first: [usize; 7],
    pub alloc_mw: Option<unsafe extern "C" fn(Object<ibv_pd>, u32) -> Created<ibv_mw>>,
    pub bind_mw:
        Option<unsafe extern "C" fn(Object<ibv_qp>, Object<ibv_mw>, &mut ibv_mw_bind) -> c_int>,
    pub dealloc_mw: Option<Destroy<ibv_mw>>,
    _second: usize,
    pub poll_cq: unsafe extern "C" fn(Object<ibv_cq>, c_int, *mut ibv_wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(Object<ibv_cq>, c_int) -> c_int,
    _third: [usize; 7],
    pub post_srq_recv: Option<Post<ibv_srq, ibv_recv_wr>>,
    _fourth: [usize; 4],
    pub post_send: Post<ibv_qp, ibv_send_wr>,
    pub post_recv: Post<ibv_qp, ibv_recv_wr>,
    _last: [usize; 5],
}

/// The last fields of `struct verbs_context`, which lie right before the `ibv_context`. New
/// releases add fields at the start of that structure, so these keep their offsets from the
/// context.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Extended {
    pub destroy_rwq_ind_table: Option<Destroy<ibv_rwq_ind_table>>,
    pub create_rwq_ind_table: Option<Create<ibv_rwq_ind_table_init_attr, ibv_rwq_ind_table>>,
    pub destroy_wq: Option<Destroy<ibv_wq>>,
    pub modify_wq: Option<unsafe extern "C" fn(Object<ibv_wq>, &mut ibv_wq_attr) -> c_int>,
    pub create_wq: Option<Create<ibv_wq_init_attr, ibv_wq>>,
    pub query_rt_values:
        Option<unsafe extern "C" fn(Object<ibv_context>, &mut ibv_values_ex) -> c_int>,
    pub create_cq_ex: Option<Create<Grown<ibv_cq_init_attr_ex>, ibv_cq>>,
    _private: usize,
    pub query_device_ex: Option<QueryDevice>,
    pub ibv_destroy_flow: Option<Destroy<ibv_flow>>,
    _first_gap: usize,
    pub ibv_create_flow:
        Option<unsafe extern "C" fn(Object<ibv_qp>, *mut u64) -> Created<ibv_flow>>,
    _second_gap: usize,
    pub open_qp: Option<Create<ibv_qp_open_attr, ibv_qp>>,
    pub create_qp_ex: Option<Create<Grown<ibv_qp_init_attr_ex>, ibv_qp>>,
    pub get_srq_num: Option<unsafe extern "C" fn(Object<ibv_srq>, &mut u32) -> c_int>,
    pub create_srq_ex: Option<Create<Grown<ibv_srq_init_attr_ex>, ibv_srq>>,
    pub open_xrcd: Option<Create<ibv_xrcd_init_attr, ibv_xrcd>>,
    pub close_xrcd: Option<Destroy<ibv_xrcd>>,
    _third_gap: u64,
    /// The size of the whole `verbs_context`, including the `ibv_context`.
    pub sz: usize,
}

/// The functions that follow `ibv_cq_ex`. Those that were not asked for may be absent.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Polling {
    pub start_poll: unsafe extern "C" fn(Object<ibv_cq>, &mut u32) -> c_int,
    pub next_poll: Read<c_int>,
    pub end_poll: Read<()>,
    pub read_opcode: Option<Read<u32>>,
    pub read_vendor_err: Option<Read<u32>>,
    pub read_byte_len: Option<Read<u32>>,
    pub read_imm_data: Option<Read<u32>>,
    pub read_qp_num: Option<Read<u32>>,
    pub read_src_qp: Option<Read<u32>>,
    pub read_wc_flags: Option<Read<u32>>,
    pub read_slid: Option<Read<u32>>,
    pub read_sl: Option<Read<u8>>,
    pub read_dlid_path_bits: Option<Read<u8>>,
    pub read_completion_ts: Option<Read<u64>>,
    pub read_cvlan: Option<Read<u16>>,
    pub read_flow_tag: Option<Read<u32>>,
}

/// Copies both tables. If the extended table is missing or shorter than `Extended`, all its
/// functions count as absent.
///
/// # Safety
///
/// `context` must be open.
pub unsafe fn of(context: Object<ibv_context>) -> (Basic, Extended) {
    const { assert!(size_of::<Basic>() == size_of::<[u64; 32]>()) };
    let context = context.as_ptr();
    // SAFETY: the caller guarantees an open context. An `abi_compat` of all ones means that the
    // word before the context is `sz`, and `sz` shows whether all of `Extended` lies there.
    unsafe {
        let basic = context.byte_add(offset_of!(ibv_context, ops)).cast::<Basic>().read();
        let is_extended = (*context).abi_compat == u64::MAX
            && context.cast::<usize>().sub(1).read()
                >= size_of::<Extended>() + size_of::<ibv_context>();
        let extended = context.cast::<Extended>();
        (basic, if is_extended { extended.sub(1).read() } else { Extended::default() })
    }
}
