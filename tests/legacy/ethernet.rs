//! The verbs of Ethernet ports reach the adapter whole, through the legacy ports.

use std::process::Command;
use std::sync::Arc;

use verbring_abi::ports::*;
use verbring_abi::verbs::*;
use verbring_soft_hca::SoftHca;
use verbring_testing::{compile_c, has_verbs_header, in_repository, run, with_time_limit};
use zerocopy::IntoBytes;

use crate::guest::{Guest, Map};
use crate::program::Program;
use crate::recorder::{FIELDS, MAC, PACKET, VLAN};

/// A program whose one extended completion queue belongs to the Ethernet half.
pub fn on_ethernet(mut p: Program) -> Program {
    let init = ibv_cq_init_attr_ex { cqe: 32, wc_flags: FIELDS.into(), ..Default::default() };
    p.sends = p.guest.make(CreateCqEx { context: p.context, init_attr: p.guest.put(&init) });
    p.receives = p.sends;
    p
}

pub fn describe_wq(p: &Program) -> ibv_wq_init_attr {
    ibv_wq_init_attr { max_wr: 4, max_sge: 1, pd: p.pd, cq: p.receives, ..Default::default() }
}

pub fn describe_table(g: &Guest, queues: &[u64]) -> u64 {
    let (log_ind_tbl_size, ind_tbl) = (queues.len().ilog2(), g.put(queues));
    g.put(&ibv_rwq_ind_table_init_attr { log_ind_tbl_size, ind_tbl, ..Default::default() })
}

pub fn describe_rss(p: &Program, rwq_ind_tbl: u64) -> ibv_qp_init_attr_ex {
    let key = p.guest.put(&[7_u8, 8, 9]);
    ibv_qp_init_attr_ex {
        qp_type: qp_type::RAW_PACKET,
        comp_mask: qp_init_mask::PD | qp_init_mask::IND_TABLE | qp_init_mask::RX_HASH,
        pd: p.pd,
        rwq_ind_tbl,
        rx_hash_conf: ibv_rx_hash_conf {
            function: 1,
            key_len: 3,
            key,
            fields_mask: 0x33,
            _padding: [0; _],
        },
        ..Default::default()
    }
}

/// A specification whose filter is a pattern.
pub fn spec(spec_type: u32, size: u16) -> Vec<u8> {
    ibv_flow_spec { spec_type, size }.as_bytes().iter().copied().chain(6..size as u8).collect()
}

pub fn rule(specs: &[Vec<u8>]) -> Vec<u8> {
    let (num_of_specs, specs) = (specs.len() as u8, specs.concat());
    let size = (size_of::<ibv_flow_attr>() + specs.len()) as u16;
    let attr = ibv_flow_attr { size, priority: 3, num_of_specs, port: 1, ..Default::default() };
    [attr.as_bytes(), &specs].concat()
}

pub fn raw_packets(g: &Guest) {
    let p = on_ethernet(Program::new(g));
    let init = ibv_qp_init_attr_ex::basic(p.pd, p.describe(qp_type::RAW_PACKET));
    let comp_mask = init.comp_mask | qp_init_mask::CREATE_FLAGS;
    let qp = p.create_extended(ibv_qp_init_attr_ex { comp_mask, create_flags: 512, ..init });
    p.change(qp, ibv_qp_attr::default(), qp_state::RTS, 0);
    let send = p.request(wr_opcode::SEND, &[0; 60], [0; 4]);
    p.run(qp, ibv_send_wr { send_flags: send_flags::IP_CSUM, ..send });
    let wr = g.put(&ibv_send_wr { opcode: wr_opcode::RDMA_WRITE, ..send });
    g.expect(PostSend { qp, wr, bad_wr: 0 }, libc::EINVAL);
    g.ok(PostRecv { qp, wr: p.receive(512), bad_wr: 0 });
    assert_eq!(p.next(p.receives), ibv_wc { wr_id: 512, qp_num: 101, ..PACKET.wc });
    let asked = "create 101: raw, flags 512; send 101: [60] with checksum; receive 101: [256]";
    assert_eq!(g.log.take(), asked);

    if g.has(Verb::ResolveEthL2FromGid) {
        let mut address = p.here;
        address.grh.dgid.raw[15] = 9;
        let (attr, vid, block) = (g.put(&address), g.allocate(2), g.allocate(34));
        let call = ResolveEthL2FromGid { context: p.context, attr, eth_mac: [0; 6], vid };
        g.observe(call, |result| (result, g.get(vid), g.log.take()), (0, VLAN, "resolve 9".into()));
        assert_eq!((g.call_at(block, call), g.get(block + 16)), (0, MAC));
    }
}

pub fn work_queues(g: &Guest) {
    let p @ Program { context, receives: cq, .. } = on_ethernet(Program::new(g));
    let init_attr = g.put(&ibv_wq_init_attr { comp_mask: 1, create_flags: 2, ..describe_wq(&p) });
    let wq = g.make(CreateWq { context, init_attr });
    let ready = ibv_wq_attr { attr_mask: 1, wq_state: wq_state::RDY, ..Default::default() };
    g.ok(ModifyWq { wq, attr: g.put(&ready) });
    g.expect(ModifyWq { wq, attr: g.put(&ibv_wq_attr { wq_state: 3, ..ready }) }, libc::EINVAL);
    let (shown, granted): (ibv_wq, ibv_wq_init_attr) = (g.get(wq), g.get(init_attr));
    assert_eq!((shown.wq_num, shown.state, shown.cq, granted.max_wr), (101, wq_state::RDY, cq, 5));

    [512, 768].into_iter().for_each(|at| g.ok(PostWqRecv { wq, wr: p.receive(at), bad_wr: 0 }));
    g.ok(StartPoll { cq, attr: g.put(&0_u32) });
    g.expect(WcReadQpNum { cq }, 101);
    g.expect(WcReadVendorErr { cq }, PACKET.wc.vendor_err);
    g.expect(WcReadDlidPathBits { cq }, PACKET.wc.dlid_path_bits);
    g.expect(WcReadCompletionTs { cq }, PACKET.timestamp);
    g.expect(WcReadCvlan { cq }, PACKET.wc.cvlan);
    g.expect(WcReadFlowTag { cq }, PACKET.flow_tag);
    g.call(EndPoll { cq });

    g.expect(DestroyCq { cq }, libc::EBUSY);
    g.ok(DestroyWq { wq });
    let asked = "create 101: queue (4, 1), flags 2; modify 101: state 1; \
        receive 101: [256]; receive 101: [256]; destroy 101";
    assert_eq!(g.log.take(), asked);
}

pub fn scaling(g: &Guest) {
    let p @ Program { context, .. } = on_ethernet(Program::new(g));
    let [a, b] = [(); 2].map(|()| g.make(CreateWq { context, init_attr: g.put(&describe_wq(&p)) }));
    g.log.take();
    let table = g.make(CreateRwqIndTable { context, init_attr: describe_table(g, &[b, a, a, b]) });
    assert_eq!(g.get::<ibv_rwq_ind_table>(table).ind_tbl_num, 103);
    let qp = p.create_extended(describe_rss(&p, table));
    g.expect(PostRecv { qp, wr: p.receive(0), bad_wr: 0 }, libc::EINVAL);
    g.expect(DestroyWq { wq: a }, libc::EBUSY);
    g.expect(DestroyRwqIndTable { table }, libc::EBUSY);
    g.ok(DestroyQp { qp });
    g.ok(DestroyRwqIndTable { table });
    g.ok(DestroyWq { wq: a });
    let asked = "create 103: table [102, 101, 101, 102]; \
        create 104: hash 1 of 0x33 with [7, 8, 9] over 103; destroy 104; destroy 103; destroy 101";
    assert_eq!(g.log.take(), asked);
}

fn raw_qp(g: &Guest) -> u64 {
    let p = on_ethernet(Program::new(g));
    let qp = p.create(p.describe(qp_type::RAW_PACKET));
    g.log.take();
    qp
}

fn is_forwarded(g: &Guest, qp: u64, specs: &[Vec<u8>]) {
    let flow = g.make(CreateFlow { qp, attr: g.put(&rule(specs)[..]) });
    g.expect(DestroyQp { qp }, libc::EBUSY);
    g.ok(DestroyFlow { flow });
    assert_eq!(g.log.take(), format!("rule for 101, priority 3: {specs:?}; destroy 0"));
}

pub fn flow_rules(g: &Guest) {
    let qp = raw_qp(g);
    is_forwarded(g, qp, &[]);
    is_forwarded(g, qp, &[spec(0x20, 40), spec(0x30, 24), spec(0x141, 16), spec(0x1000, 12)]);
}

pub fn bad_flow_rules(g: &Guest) {
    let (qp, p) = (raw_qp(g), Program::new(g));
    let unknown = [spec(0x21, 40), spec(0x1101, 8), spec(0x20, 0)].map(|spec| rule(&[spec]));
    for rule in unknown.into_iter().chain([rule(&vec![spec(0x1001, 8); 11])]) {
        g.expect(CreateFlow { qp, attr: g.put(&rule[..]) }, 0);
    }
    let cut_short: [u8; 59] = rule(&[spec(0x20, 40)])[..59].try_into().unwrap();
    g.expect(CreateFlow { qp, attr: g.put_last(&cut_short) }, 0);
    let connected = p.create(p.describe(qp_type::RC));
    g.expect(CreateFlow { qp: connected, attr: g.put(&rule(&[])[..]) }, 0);
    assert_eq!(g.log.take(), "");
}

#[test]
fn every_specification_has_the_size_in_the_header() {
    if !has_verbs_header() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let source = in_repository("tests/legacy/specs.c");
    let listed = run(&mut Command::new(compile_c(&source, folder.path(), &[]))).success();
    assert_eq!(listed.lines().count(), 24);
    with_time_limit(move || {
        let g = Guest::new(Map::At510);
        let qp = raw_qp(&g);
        for line in listed.lines() {
            let numbers: Vec<u16> = line.split(' ').map(|word| word.parse().unwrap()).collect();
            let [spec_type, size, has_pointer] = numbers[..] else { panic!("{line}") };
            for size in [size - 4, size + 4].into_iter().chain((has_pointer == 1).then_some(size)) {
                let attr = g.put(&rule(&[spec(spec_type.into(), size)])[..]);
                g.expect(CreateFlow { qp, attr }, 0);
            }
            if has_pointer == 0 {
                is_forwarded(&g, qp, &[spec(spec_type.into(), size)]);
            }
        }
    });
}

#[test]
fn the_software_adapter_has_none_of_it() {
    with_time_limit(|| {
        let g = Guest::on(Arc::new(SoftHca::new().unwrap()), Map::At510);
        let p @ Program { context, pd, .. } = Program::new(&g);
        let (qp, init_attr) = (p.create(p.describe(qp_type::UD)), g.put(&describe_wq(&p)));
        g.expect(CreateWq { context, init_attr }, 0);
        g.expect(CreateQp { pd, init_attr: g.put(&p.describe(qp_type::RAW_PACKET)) }, 0);
        g.expect(CreateFlow { qp, attr: g.put(&rule(&[])[..]) }, 0);
        let resolve =
            ResolveEthL2FromGid { context, attr: g.put(&p.here), eth_mac: [0; 6], vid: 0 };
        g.expect(resolve, libc::EOPNOTSUPP);
    });
}
