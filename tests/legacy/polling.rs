//! Polling an extended completion queue, one field at a time.

use verbring_abi::ports::*;
use verbring_abi::verbs::*;

use crate::guest::Guest;
use crate::program::{Program, QKEY};

pub fn extended(g: &Guest) {
    let mut p @ Program { context, pd, here, .. } = Program::new(g);
    let wc_flags = (wc_fields::STANDARD | wc_fields::TIMESTAMP).into();
    let init_attr = g.put(&ibv_cq_init_attr_ex { cqe: 4, wc_flags, ..Default::default() });
    let (cq, attr) = (g.make(CreateCqEx { context, init_attr }), g.put(&0_u32));
    g.expect(CqExToCq { cq }, cq);
    g.expect(StartPoll { cq, attr }, libc::ENOENT);
    g.expect(StartPoll { cq: p.receives, attr }, libc::EINVAL);

    p.receives = cq;
    let [a, b] = p.pair(p.describe(qp_type::UD));
    let ah = g.make(CreateAh { pd, attr: g.put(&ibv_ah_attr { sl: 5, ..here }) });
    let to = [ah, u64::from(QKEY) << 32 | u64::from(p.number(b)), 0, 0];
    for at in [512, 768] {
        g.ok(PostRecv { qp: b, wr: p.receive(at), bad_wr: 0 });
        p.run(a, ibv_send_wr { imm_data: 9, ..p.request(wr_opcode::SEND_WITH_IMM, b"ab", to) });
    }

    let id = |result| (result, g.get::<ibv_cq_ex>(cq).wr_id, g.get::<ibv_cq_ex>(cq).status);
    g.observe(StartPoll { cq, attr }, id, (0, 512, 0));
    let first = g.call(WcReadCompletionTs { cq });
    g.observe(NextPoll { cq }, id, (0, 768, 0));
    g.observe(WcReadCompletionTs { cq }, |second| [1, first, second].is_sorted(), true);
    g.expect(WcReadOpcode { cq }, wc_opcode::RECV);
    g.expect(WcReadVendorErr { cq }, 0);
    g.expect(WcReadByteLen { cq }, 42);
    g.expect(WcReadImmData { cq }, 9);
    g.expect(WcReadInvalidatedRkey { cq }, 9);
    g.expect(WcReadQpNum { cq }, p.number(b));
    g.expect(WcReadSrcQp { cq }, p.number(a));
    g.expect(WcReadWcFlags { cq }, wc_flags::WITH_IMM);
    g.expect(WcReadSlid { cq }, here.dlid.into());
    g.expect(WcReadSl { cq }, 5);
    g.expect(WcReadDlidPathBits { cq }, 0);
    g.expect(NextPoll { cq }, libc::ENOENT);
    g.observe(EndPoll { cq }, |()| g.call(WcReadQpNum { cq }), 0);
}
