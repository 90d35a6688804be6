//! The state machine of modify_qp: which transitions are allowed, and with which attributes.

use verbring_abi::Errno;
use verbring_abi::verbs::ibv_qp_attr;
use verbring_abi::verbs::qp_attr_mask::*;
use verbring_abi::verbs::qp_state::{ERR, INIT, RESET, RTR, RTS, SQD, SQE};
use verbring_abi::verbs::qp_type;

use crate::attributes::{self, MAX_MTU, MAX_RD_ATOMIC};
use crate::port::Port;

const BINDING: u32 = PKEY_INDEX | PORT | ACCESS_FLAGS | QKEY;
const RECEIVING: u32 = AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER;
const SENDING: u32 = TIMEOUT | RETRY_CNT | RNR_RETRY | SQ_PSN | MAX_QP_RD_ATOMIC;
const RUNNING: u32 = CUR_STATE | ALT_PATH | ACCESS_FLAGS | MIN_RNR_TIMER | PATH_MIG_STATE | QKEY;
const FIXED: u32 = CUR_STATE | PATH_MTU | DEST_QPN | RQ_PSN | SQ_PSN;

/// The attributes that a type of queue pair has, and those that it accepts and ignores.
fn attributes_of(kind: u32) -> (u32, u32) {
    const RESPONDING: u32 = MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER;
    const REQUESTING: u32 = MAX_QP_RD_ATOMIC | RETRY_CNT | RNR_RETRY;
    match kind {
        qp_type::UD => (CUR_STATE | EN_SQD_ASYNC_NOTIFY | PKEY_INDEX | PORT | QKEY | SQ_PSN, 0),
        qp_type::RAW_PACKET => (CUR_STATE | EN_SQD_ASYNC_NOTIFY | PORT, 0),
        qp_type::UC => (!(QKEY | RESPONDING | REQUESTING | TIMEOUT), 0),
        qp_type::XRC_SEND => (!(QKEY | RESPONDING), RESPONDING),
        qp_type::XRC_RECV => (!(QKEY | REQUESTING), REQUESTING),
        _ => (!QKEY, 0),
    }
}

/// The attributes that a transition requires, and those that it allows besides.
fn masks(from: u32, to: u32) -> Option<(u32, u32)> {
    Some(match (from, to) {
        (_, RESET) | (INIT.., ERR) => (0, 0),
        (RESET, INIT) => (BINDING, 0),
        (INIT, INIT) => (0, BINDING),
        (INIT, RTR) => (RECEIVING, ALT_PATH | ACCESS_FLAGS | PKEY_INDEX | QKEY),
        (RTR, RTS) => (SENDING, RUNNING),
        (RTS | SQD | SQE, RTS) => (0, RUNNING),
        (RTS, SQD) => (0, EN_SQD_ASYNC_NOTIFY),
        (SQD, SQD) => (0, (BINDING | RECEIVING | SENDING | RUNNING) & !FIXED),
        _ => return None,
    })
}

/// Checks a modify_qp in state `from`, and returns the attributes that result.
pub fn apply(
    port: Port,
    kind: u32,
    from: u32,
    current: &ibv_qp_attr,
    changes: &ibv_qp_attr,
    mask: u32,
) -> Result<ibv_qp_attr, Errno> {
    let to = if mask & STATE != 0 { changes.qp_state } else { from };
    let (known, ignored) = attributes_of(kind);
    let (required, optional) = masks(from, to).ok_or(Errno::EINVAL)?;
    let mask = mask & !ignored;
    let required = required & known;
    let optional = optional & known;
    if mask & required != required || mask & !(required | optional | STATE) != 0 {
        return Err(Errno::EINVAL);
    }
    if mask & AV != 0 {
        port.destination(&changes.ah_attr)?;
    }
    let mut attr = if to == RESET { ibv_qp_attr::default() } else { *current };
    attr.qp_state = to;

    macro_rules! take {
        ($($bit:ident: $field:ident $(if $valid:expr)?,)*) => {$(
            if mask & $bit != 0 {
                let $field = changes.$field;
                $(if !$valid { return Err(Errno::EINVAL); })?
                attr.$field = $field;
            }
        )*};
    }
    take! {
        CUR_STATE: cur_qp_state if cur_qp_state == from,
        EN_SQD_ASYNC_NOTIFY: en_sqd_async_notify,
        ACCESS_FLAGS: qp_access_flags,
        PKEY_INDEX: pkey_index if pkey_index == 0,
        PORT: port_num if port_num == attributes::PORT,
        QKEY: qkey,
        AV: ah_attr,
        PATH_MTU: path_mtu if (1..=MAX_MTU).contains(&path_mtu),
        TIMEOUT: timeout if timeout < 32,
        RETRY_CNT: retry_cnt if retry_cnt < 8,
        RNR_RETRY: rnr_retry if rnr_retry < 8,
        RQ_PSN: rq_psn,
        SQ_PSN: sq_psn,
        MAX_QP_RD_ATOMIC: max_rd_atomic if max_rd_atomic <= MAX_RD_ATOMIC,
        MAX_DEST_RD_ATOMIC: max_dest_rd_atomic if max_dest_rd_atomic <= MAX_RD_ATOMIC,
        MIN_RNR_TIMER: min_rnr_timer if min_rnr_timer < 32,
        ALT_PATH: alt_ah_attr,
        PATH_MIG_STATE: path_mig_state,
        DEST_QPN: dest_qp_num if dest_qp_num < 1 << 24,
    }
    attr.rq_psn &= 0xff_ffff;
    attr.sq_psn &= 0xff_ffff;
    Ok(attr)
}
