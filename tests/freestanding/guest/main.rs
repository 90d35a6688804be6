//! A guest that is its own kernel. It writes a message from one scattered buffer to another.
#![no_std]
#![no_main]

extern crate alloc;

mod kernel;
mod layout;

use alloc::sync::Arc;
use core::mem::MaybeUninit;

use verbring_guest::raw::{Device, Qp, QpInit};
use verbring_guest::verbs::qp_attr_mask::*;
use verbring_guest::verbs::{
    access, ibv_ah_attr, ibv_qp_attr, ibv_qp_cap, ibv_send_wr, ibv_sge, qp_state, qp_type,
    send_flags, wc_status, wr_opcode,
};
use verbring_guest::{Options, Transport};

use kernel::Kernel;
use layout::{END, MESSAGE_LEN, SCATTERED, TARGET};

const SOURCE: u64 = SCATTERED + 99;

fn main() {
    let device = Device::connect(Arc::new(Kernel), Options::default()).unwrap();
    assert_eq!(device.transport(), Transport::Ring);
    let context = device.open().unwrap();
    let (pd, cq) = (context.alloc_pd().unwrap(), context.create_cq(1).unwrap());
    let cap = ibv_qp_cap { max_send_wr: 1, max_send_sge: 1, ..Default::default() };
    let qp = pd.create_qp(&QpInit::new(&cq, &cq, qp_type::RC, cap)).unwrap();
    connect_to_itself(&qp, context.query_port(1).unwrap().lid);

    let rights = access::LOCAL_WRITE | access::REMOTE_WRITE;
    // SAFETY: the scattered pages are mapped, and nothing else uses them.
    let region = unsafe {
        (0..MESSAGE_LEN).for_each(|at| ((SOURCE + at) as *mut u8).write(layout::message(at)));
        pd.reg_mr(SCATTERED as *mut u8, (END - SCATTERED) as usize, SCATTERED, rights).unwrap()
    };
    let sge = ibv_sge { addr: SOURCE, length: MESSAGE_LEN as u32, lkey: region.lkey() };
    let write = ibv_send_wr {
        wr_id: 7,
        sg_list: &raw const sge as u64,
        num_sge: 1,
        opcode: wr_opcode::RDMA_WRITE,
        send_flags: send_flags::SIGNALED,
        wr: [TARGET, region.rkey().into(), 0, 0],
        ..Default::default()
    };
    // SAFETY: the request and its list are readable, and its buffer is left alone.
    unsafe { qp.post_send(&write) }.unwrap();
    loop {
        if let [wc] = cq.poll(&mut [MaybeUninit::uninit()]).unwrap() {
            return assert_eq!((wc.wr_id, wc.status), (7, wc_status::SUCCESS));
        }
    }
}

fn connect_to_itself(qp: &Qp, dlid: u16) {
    let attr = ibv_qp_attr {
        port_num: 1,
        path_mtu: 1,
        qp_access_flags: access::REMOTE_WRITE,
        dest_qp_num: qp.number(),
        ah_attr: ibv_ah_attr { dlid, port_num: 1, ..Default::default() },
        ..Default::default()
    };
    for (qp_state, mask) in [
        (qp_state::INIT, PKEY_INDEX | PORT | ACCESS_FLAGS),
        (qp_state::RTR, AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER),
        (qp_state::RTS, TIMEOUT | RETRY_CNT | RNR_RETRY | SQ_PSN | MAX_QP_RD_ATOMIC),
    ] {
        qp.modify(&ibv_qp_attr { qp_state, ..attr }, STATE | mask).unwrap();
    }
}
