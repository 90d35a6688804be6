//! Seven structures have grown since 2017. The ports keep to the old sizes.

use verbring_abi::ports::*;
use verbring_abi::verbs::*;
use zerocopy::transmute;

use crate::guest::{Guest, UNTOUCHED};
use crate::program::Program;

/// Each lies at the very end of memory, so one byte more would be a fault.
pub fn inputs_end_as_in_2017(g: &Guest) {
    let p @ Program { context, .. } = Program::new(g);
    let cq: [u8; 48] = transmute!(ibv_cq_init_attr_ex { cqe: 1, ..Default::default() });
    g.make(CreateCqEx { context, init_attr: g.put_last(&cq) });
    let srq: [u8; 56] = transmute!(p.describe_xrc_queue(p.open_xrcd()));
    g.make(CreateSrqEx { context, init_attr: g.put_last(&srq) });

    let init = ibv_qp_init_attr_ex::basic(p.pd, p.describe(qp_type::RC));
    let qp: [u8; 128] = transmute!(init);
    g.make(CreateQpEx { context, init_attr: g.put_last(&qp) });
    g.expect(CreateQpEx { context, init_attr: g.put_last(&qp) + 1 }, 0);
    let newer = ibv_qp_init_attr_ex { comp_mask: 1 | qp_init_mask::SEND_OPS_FLAGS, ..init };
    g.expect(CreateQpEx { context, init_attr: g.put(&newer) }, 0);
}

/// A guard follows each allocation, and the pool's fresh part is untouched.
pub fn outputs_end_as_in_2017(g: &Guest) {
    let ends_at = |end: u64| {
        assert_ne!(g.get::<u8>(end - 1), UNTOUCHED);
        assert_eq!(g.get::<[u8; 64]>(end), [UNTOUCHED; _]);
    };
    let device = g.get(g.make(GetDeviceList { num_devices: 0 }));
    let context = g.make(OpenDevice { device });
    ends_at(context + 328);
    assert_eq!(g.get::<u64>(context - 8), 496);
    if g.has(Verb::VerbsGetCtx) {
        g.expect(VerbsGetCtx { context }, context + 328 - 496);
    }
    let init_attr = g.put(&ibv_cq_init_attr_ex { cqe: 1, ..Default::default() });
    ends_at(g.make(CreateCqEx { context, init_attr }) + 272);

    let [port, attr] = [48, 352].map(|len| g.allocate(len));
    g.ok(QueryPort { context, port_num: 1, attr: port });
    g.ok(QueryDeviceEx { context, input: g.put(&0_u32), attr });
    ends_at(port + 48);
    ends_at(attr + 352);
}
