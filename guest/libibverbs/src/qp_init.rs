//! Creating queue pairs.

use core::ptr;

use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_qp, ibv_qp_init_attr, ibv_qp_init_attr_ex, ibv_qp_open_attr, qp_init_mask, wr_opcode,
};
use verbring_guest::raw::{self, QpInit, Rss};

use crate::addresses::Ah;
use crate::context::Context;
use crate::cq::Cq;
use crate::ethernet::Table;
use crate::memory::{Mr, Pd};
use crate::mutex::Mutex;
use crate::object::{Object, pointer};
use crate::qp::{Qp, QueuePair};
use crate::srq::{Srq, Xrcd};
use crate::windows::Mw;
use crate::{events, work};

/// Converts `IBV_QP_EX_WITH_*` flags to a set with one bit for each opcode. Only the atomic write's
/// bit has to move. An unknown flag sets every bit, which no queue pair supports.
fn opcodes(flags: u64) -> u64 {
    const ATOMIC_WRITE: u64 = 1 << 12;
    match flags & !(ATOMIC_WRITE | 0x7ff) {
        0 => {
            flags & !ATOMIC_WRITE | u64::from(flags & ATOMIC_WRITE != 0) << wr_opcode::ATOMIC_WRITE
        }
        _ => u64::MAX,
    }
}

/// # Safety
///
/// The pointers that `attr` uses must be null or valid.
unsafe fn create(attr: &ibv_qp_init_attr_ex) -> Result<raw::Qp, Errno> {
    // Only this library knows of the `ibv_wr_*` functions, so their flag goes no further.
    let comp_mask = attr.comp_mask & !qp_init_mask::SEND_OPS_FLAGS;
    let attr = ibv_qp_init_attr_ex { comp_mask, ..*attr }.checked()?;
    let mut init = QpInit::default();
    init.kind = attr.qp_type;
    init.cap = attr.cap;
    init.signal_all = attr.sq_sig_all != 0;
    init.create_flags = attr.create_flags;
    init.source_qpn = attr.source_qpn;
    init.offsets.ah = Ah::INNER;
    init.offsets.mw = Mw::INNER;
    init.offsets.mr = Mr::INNER;
    // SAFETY: the caller promises that each pointer in use is null or valid, and `checked` has
    // turned the others into null.
    unsafe {
        if let Ok(xrcd) = Xrcd::at(attr.xrcd) {
            return xrcd.create_qp();
        }
        init.send_cq = Cq::at(attr.send_cq).ok().map(|cq| &cq.raw);
        init.recv_cq = Cq::at(attr.recv_cq).ok().map(|cq| &cq.raw);
        init.srq = Srq::at(attr.srq).ok().map(|srq| &**srq);
        if let Ok(table) = Table::at(attr.rwq_ind_tbl) {
            let hash = attr.rx_hash_conf;
            let key = ptr::with_exposed_provenance::<u8>(hash.key as usize);
            let key = ptr::slice_from_raw_parts(key, hash.key_len.into()).as_ref().unwrap_or(&[]);
            init.rss = Some(Rss { table, function: hash.function, key, fields: hash.fields_mask });
        }
        Pd::at(attr.pd)?.create_qp(&init)
    }
}

/// Builds the object that the program gets for `raw`, which was created with `attr`. If it is
/// `extended`, it also has the `ibv_wr_*` functions.
fn wrap(
    context: u64,
    raw: raw::Qp,
    attr: &ibv_qp_init_attr_ex,
    state: u32,
    extended: bool,
) -> *mut Qp {
    let qp = ibv_qp { state, ..attr.to_qp(context, raw.number()) };
    let id = raw.id();
    let batch = extended.then(|| Mutex::new(work::Batch::default()));
    let pair = QueuePair { raw, init: attr.to_basic(), batch };
    events::register(id, Object::new(work::Shown::new(qp), pair))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(pd: &Pd, init: &mut ibv_qp_init_attr) -> *mut Qp {
    pointer(|| {
        let attr = ibv_qp_init_attr_ex::basic(pd.address(), *init);
        // SAFETY: by the verb's contract, the attributes point to live objects or are null.
        let raw = unsafe { create(&attr) }?;
        init.cap = raw.cap();
        Ok(wrap(pd.context(), raw, &ibv_qp_init_attr_ex { cap: init.cap, ..attr }, 0, false))
    })
}

pub unsafe extern "C" fn create_extended(
    context: &Context,
    attr: &mut ibv_qp_init_attr_ex,
) -> *mut Qp {
    pointer(|| {
        let extended = attr.comp_mask & qp_init_mask::SEND_OPS_FLAGS != 0;
        // SAFETY: a program that sets that flag has the newer structure, in which `send_ops_flags`
        // directly follows the fields that `ibv_qp_init_attr_ex` declares here.
        let flags = if extended { unsafe { *ptr::from_mut(attr).add(1).cast() } } else { 0 };
        if opcodes(flags) & !u64::from(context.raw.send_opcodes(attr.qp_type)) != 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        // SAFETY: by the verb's contract, the attributes point to live objects or are null.
        let raw = unsafe { create(attr) }?;
        attr.cap = raw.cap();
        Ok(wrap(context.address(), raw, attr, 0, extended))
    })
}

pub unsafe extern "C" fn open(context: &Context, attr: &ibv_qp_open_attr) -> *mut Qp {
    pointer(|| {
        let init = attr.checked()?;
        // SAFETY: by the verb's contract, the attributes point to live objects or are null.
        let raw = unsafe { Xrcd::at(init.xrcd) }?.open_qp(attr.qp_num)?;
        let state = raw.query()?.qp_state;
        Ok(wrap(context.address(), raw, &init, state, false))
    })
}
