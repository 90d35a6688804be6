//! Making and connecting queue pairs.

use anyhow::{Context, Result};
use verbring_abi::verbs::qp_attr_mask::*;
use verbring_abi::verbs::{RETRY_FOR_EVER, ibv_qp_attr, ibv_qp_cap, qp_state};

use crate::verbs::{ACCESS, Port, Verbs};

pub fn capacity(sends: u64, receives: u64) -> ibv_qp_cap {
    ibv_qp_cap {
        max_send_wr: sends as u32,
        max_recv_wr: receives as u32,
        max_send_sge: 1,
        max_recv_sge: 1,
        max_inline_data: 0,
    }
}

/// Takes a new queue pair to the ready-to-send state.
pub fn connect<V: Verbs>(verbs: &V, qp: &mut V::Qp, peer: Port, dest_qp_num: u32) -> Result<()> {
    let attr = ibv_qp_attr {
        port_num: peer.address.port_num,
        qp_access_flags: ACCESS,
        path_mtu: peer.mtu,
        dest_qp_num,
        ah_attr: peer.address,
        min_rnr_timer: 1,
        timeout: 20,
        retry_cnt: 7,
        rnr_retry: RETRY_FOR_EVER,
        ..ibv_qp_attr::default()
    };
    for (qp_state, mask) in [
        (qp_state::INIT, PKEY_INDEX | PORT | ACCESS_FLAGS),
        (qp_state::RTR, AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER),
        (qp_state::RTS, TIMEOUT | RETRY_CNT | RNR_RETRY | SQ_PSN | MAX_QP_RD_ATOMIC),
    ] {
        let changed = verbs.modify_qp(qp, &ibv_qp_attr { qp_state, ..attr }, STATE | mask);
        changed.with_context(|| format!("cannot take a queue pair to state {qp_state}"))?;
    }
    Ok(())
}

/// Creates two queue pairs, and connects them to each other through the adapter's own `port`.
pub fn pair<V: Verbs>(
    verbs: &V,
    port: Port,
    cq: &V::Cq,
    caps: [ibv_qp_cap; 2],
) -> Result<[V::Qp; 2]> {
    let (mut first, first_number) = verbs.create_qp(cq, caps[0])?;
    let (mut second, second_number) = verbs.create_qp(cq, caps[1])?;
    connect(verbs, &mut first, port, second_number)?;
    connect(verbs, &mut second, port, first_number)?;
    Ok([first, second])
}
