//! The verbs that only answer a question.

use verbring_abi::ports::*;
use verbring_abi::verbs::*;

use crate::guest::{Guest, Map};
use crate::program::Program;

pub fn lookups(g: &Guest) {
    g.expect(RateToMult { rate: 3 }, 4);
    g.expect(MultToRate { mult: 4 }, 3);
    g.expect(RateToMbps { rate: 3 }, 10_000);
    g.expect(MbpsToRate { mbps: 10_000 }, 3);
    g.expect(IncRkey { rkey: 0x1234_56ff }, 0x1234_5600);
    g.expect(IsQptSupported { caps: 1 << qp_type::UD, qp_type: qp_type::UD }, 1);
    g.expect(IsQptSupported { caps: 1 << qp_type::UD, qp_type: 99 }, 0);
    g.ok(ForkInit {});
    if g.map == Map::At610 {
        return;
    }
    let text = |address| g.text(address);
    g.observe(WcStatusStr { status: 10 }, text, "remote access error".into());
    g.observe(WcStatusStr { status: -1 }, text, "unknown".into());
    g.observe(
        NodeTypeStr { node_type: node_type::CA as _ },
        text,
        "InfiniBand channel adapter".into(),
    );
    g.observe(PortStateStr { port_state: 4 }, text, "active".into());
    g.observe(EventTypeStr { event_type: 15 }, text, "SRQ limit reached".into());
    g.expect(PortStateStr { port_state: 4 }, g.make(PortStateStr { port_state: 4 }));

    let p = Program::new(g);
    let qp = p.create(p.describe(qp_type::RC));
    g.expect(GetMrLkey { mr: p.mr }, g.get::<ibv_mr>(p.mr).lkey);
    g.expect(GetQpNum { qp }, p.number(qp));
}

pub fn device_and_port(g: &Guest) {
    let num_devices = g.allocate(4);
    let list = g.make(GetDeviceList { num_devices });
    let [device, end]: [u64; 2] = g.get(list);
    assert_eq!((g.get::<i32>(num_devices), end), (1, 0));
    g.observe(GetDeviceName { device }, |name| g.text(name), "soft0".into());
    let context = g.make(OpenDevice { device });
    assert_eq!(g.get::<ibv_context>(context).device, device);

    let attr: ibv_device_attr = g.ask(|attr| QueryDevice { context, attr });
    assert_eq!((attr.phys_port_cnt, attr.vendor_id), (1, 0xff_ffff));
    g.expect(GetDeviceGuid { device }, attr.node_guid);
    let extended: ibv_device_attr_ex = g.ask(|attr| QueryDeviceEx { context, input: 0, attr });
    assert_eq!((extended.orig_attr, extended.hca_core_clock), (attr, 1_000_000));

    let port: ibv_port_attr = g.ask(|attr| QueryPort { context, port_num: 1, attr });
    assert!(port.state == port_state::ACTIVE && port.lid != 0, "{port:?}");
    if g.has(Verb::QueryPortInline) {
        assert_eq!(port, g.ask(|attr| QueryPortInline { context, port_num: 1, attr }));
    }
    let gid: [u64; 2] = g.ask(|gid| QueryGid { context, port_num: 1, index: 0, gid });
    assert_eq!(gid, [0x80fe, attr.node_guid]);
    let pkey: u16 = g.ask(|pkey| QueryPkey { context, port_num: 1, index: 0, pkey });
    assert_eq!(pkey, 0xffff);
    g.expect(QueryPort { context, port_num: 2, attr: g.allocate(0) }, libc::EINVAL);
    g.expect(QueryGid { context, port_num: 1, index: -1, gid: g.allocate(0) }, -1);

    let clock = || {
        let values = g.put(&ibv_values_ex { comp_mask: 1, ..Default::default() });
        g.ok(QueryRtValuesEx { context, values });
        g.get::<ibv_values_ex>(values).raw_clock
    };
    assert!([[0, 1], clock(), clock()].is_sorted());

    g.ok(CloseDevice { context });
    g.observe(FreeDeviceList { list }, |()| g.call(GetDeviceName { device }), 0);
}
