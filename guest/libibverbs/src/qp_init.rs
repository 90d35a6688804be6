//! Creating queue pairs.

use core::{ptr, slice};

use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_qp, ibv_qp_init_attr, ibv_qp_init_attr_ex, ibv_qp_open_attr, qp_init_mask, qp_open_mask,
    qp_type, wr_opcode,
};
use verbring_guest::raw::{self, Offsets, QpInit, Rss};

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
    use qp_init_mask::{
        CREATE_FLAGS, IND_TABLE, MAX_TSO_HEADER, PD, RX_HASH, SEND_OPS_FLAGS, XRCD,
    };
    let has = |bits: u32| attr.comp_mask & bits != 0;
    let given = |bits: u32, address: u64| if has(bits) { address } else { 0 };
    if has(!(PD | XRCD | CREATE_FLAGS | MAX_TSO_HEADER | IND_TABLE | RX_HASH | SEND_OPS_FLAGS))
        || has(MAX_TSO_HEADER) && attr.max_tso_header != 0
    {
        return Err(Errno::EOPNOTSUPP);
    }
    let mut init = QpInit::default();
    (init.kind, init.cap, init.signal_all) = (attr.qp_type, attr.cap, attr.sq_sig_all != 0);
    (init.create_flags, init.source_qpn) =
        (given(CREATE_FLAGS, attr.create_flags.into()) as u32, attr.source_qpn);
    let Offsets { ah, mw, mr, .. } = &mut init.offsets;
    (*ah, *mw, *mr) = (Ah::INNER, Mw::INNER, Mr::INNER);
    // SAFETY: the caller promises that each pointer in use is null or valid. `given` turns those
    // that `comp_mask` leaves out into null.
    unsafe {
        if attr.qp_type == qp_type::XRC_RECV {
            return Xrcd::at(given(XRCD, attr.xrcd))?.create_qp();
        }
        let scaled = has(IND_TABLE | RX_HASH);
        if !scaled || attr.cap.max_send_wr != 0 {
            init.send_cq = Cq::at(attr.send_cq).ok().map(|cq| &cq.raw);
        }
        if scaled {
            let hash = attr.rx_hash_conf;
            let table = &**Table::at(given(IND_TABLE, given(RX_HASH, attr.rwq_ind_tbl)))?;
            let key = match hash.key {
                0 => &[],
                key => slice::from_raw_parts(
                    ptr::with_exposed_provenance(key as usize),
                    hash.key_len.into(),
                ),
            };
            init.rss = Some(Rss { table, function: hash.function, key, fields: hash.fields_mask });
        } else if attr.qp_type != qp_type::XRC_SEND {
            init.recv_cq = Cq::at(attr.recv_cq).ok().map(|cq| &cq.raw);
            init.srq = Srq::at(attr.srq).ok().map(|srq| &**srq);
        }
        Pd::at(given(PD, attr.pd))?.create_qp(&init)
    }
}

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
    events::register(
        id,
        Object::new(work::Shown::new(qp), QueuePair { raw, init: attr.to_basic(), batch }),
    )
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
    use qp_open_mask::{CONTEXT, NUM, TYPE, XRCD};
    pointer(|| {
        if attr.comp_mask | CONTEXT != NUM | XRCD | CONTEXT | TYPE
            || attr.qp_type != qp_type::XRC_RECV
        {
            return Err(Errno::EINVAL);
        }
        // SAFETY: by the verb's contract, the attributes point to live objects or are null.
        let raw = unsafe { Xrcd::at(attr.xrcd) }?.open_qp(attr.qp_num)?;
        let state = raw.query()?.qp_state;
        let qp_context = if attr.comp_mask & CONTEXT == 0 { 0 } else { attr.qp_context };
        let attr = ibv_qp_init_attr_ex { qp_context, qp_type: attr.qp_type, ..Default::default() };
        Ok(wrap(context.address(), raw, &attr, state, false))
    })
}
