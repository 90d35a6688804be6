//! The Ethernet half of the back end for real adapters, which Soft-RoCE lacks.
//!
//! The back end runs in a guest and drives that guest's `libibverbs.so.1`. Behind the guest is the
//! recorder, so whatever the back end is asked must come out there unchanged.

#[expect(dead_code, reason = "only the command reads statistics")]
#[path = "../../host/cli/src/device.rs"]
mod device;
#[path = "../../host/cli/src/presence/mod.rs"]
mod presence;

use std::ffi::OsString;
use std::process::Command;
use std::sync::Arc;
use std::{env, thread};

use verbring_abi::Errno;
use verbring_abi::entry::{Completion, Head};
use verbring_abi::verbs::*;
use verbring_fixture::wait_for;
use verbring_host::Config;
use verbring_host::hca::{Batch, Cq, CqSpec, Extent, FlowRule, Hca, QpSpec, Rss, WqSpec};
use verbring_ibverbs::RealHca;
use verbring_testing::{has_kvm, run};
use verbring_vm::{Program, Vm};
use vm_memory::MmapRegion;

use crate::program::CAP;
use crate::recorder::{FIELDS, Log, MAC, PACKET, Recorder, VLAN};

/// Set for a test that runs itself again as a VMM or a guest.
pub const NESTED: &str = "VERBRING_TEST_NESTED";
const IOVA: u64 = 0x1000;

/// The arguments with which this program runs the present test alone.
pub fn this_test() -> [OsString; 4] {
    let name = thread::current().name().expect("the test's name").into();
    ["--exact".into(), name, "--nocapture".into(), "--test-threads=1".into()]
}

fn request(opcode: u32, flags: u32, sge: ibv_sge) -> Batch {
    let (mut batch, opcode, flags) = (Batch::default(), opcode as u8, flags as u8);
    batch.push_plain(Head { opcode, flags, body_len: 16, wr_id: 7, ..Head::default() }, sge);
    batch
}

fn next(cq: &dyn Cq) -> Completion {
    let mut out = [Completion::default()];
    wait_for("a completion", || (cq.poll(&mut out) == Ok(1)).then_some(out[0]))
}

fn expect_packet(cq: &dyn Cq, qp_num: u32) {
    let Completion { wc, flow_tag, timestamp, .. } = next(cq);
    assert_eq!(wc, ibv_wc { wr_id: 7, qp_num, ..PACKET.wc });
    assert_eq!((flow_tag, timestamp), (PACKET.flow_tag, PACKET.timestamp));
}

fn use_ethernet(hca: &dyn Hca, rule: &FlowRule, is_back_end: bool) {
    let mut spec = CqSpec::new(32);
    spec.fields = FIELDS;
    let (pd, cq) = (hca.alloc_pd().unwrap(), hca.create_cq(&spec).unwrap());
    let page = [Extent::new(Arc::new(MmapRegion::new(4096).unwrap()), 0, 4096).unwrap()];
    let region = hca.reg_mr(&pd, IOVA, &page, access::LOCAL_WRITE).unwrap();
    let frame = ibv_sge { addr: IOVA, length: 60, lkey: region.lkey() };

    let mut spec = QpSpec::new(pd.clone(), cq.clone(), cq.clone(), qp_type::RAW_PACKET, CAP);
    spec.create_flags = 1 << 8;
    let raw = hca.create_qp(&spec).unwrap();
    let ready = ibv_qp_attr { qp_state: qp_state::RTS, ..Default::default() };
    raw.modify(&ready, qp_attr_mask::STATE).unwrap();
    raw.post_recv(&request(0, 0, frame)).unwrap();
    expect_packet(&*cq, raw.number());
    let send = |sge| {
        let batch = request(wr_opcode::SEND, send_flags::SIGNALED | send_flags::IP_CSUM, sge);
        raw.post_send(&batch).map_err(|refused| refused.errno)
    };
    assert_eq!((send(frame), next(&*cq).wc.wr_id), (Ok(()), 7));
    if is_back_end {
        let strays = [ibv_sge { addr: IOVA + 4037, ..frame }, ibv_sge { lkey: !0, ..frame }];
        assert_eq!(strays.map(send), [Err(Errno::EINVAL); 2]);
        let foreign = hca.reg_mr(&hca.alloc_pd().unwrap(), IOVA, &page, 0).unwrap();
        assert_eq!(send(ibv_sge { lkey: foreign.lkey(), ..frame }), Err(Errno::EINVAL));
        let no_port = ibv_qp_attr { port_num: 200, ..Default::default() };
        assert_eq!(raw.modify(&no_port, qp_attr_mask::PORT), Err(Errno::EINVAL));
        const SOURCE_QPN: u32 = 1 << 10;
        spec.create_flags = SOURCE_QPN;
        assert_eq!(hca.create_qp(&spec).err(), Some(Errno::EOPNOTSUPP));
    }

    let mut spec = WqSpec::new(pd.clone(), cq.clone(), (4, 1));
    spec.flags = 2;
    let queues = [(); 2].map(|()| hca.create_wq(&spec).unwrap());
    assert_eq!(queues[1].cap(), (5, 1));
    let ready = ibv_wq_attr { attr_mask: 1, wq_state: wq_state::RDY, ..Default::default() };
    queues[1].modify(&ready).unwrap();
    queues[1].post_recv(&request(0, 0, frame)).unwrap();
    expect_packet(&*cq, queues[1].number());

    let table = hca.create_indirection_table(&queues).unwrap();
    let mut spec = QpSpec::default();
    (spec.kind, spec.pd) = (qp_type::RAW_PACKET, Some(pd));
    spec.rss = Some(Rss::new(table, 1, vec![7, 8, 9], 0x33));
    let scaled = hca.create_qp(&spec).unwrap();
    let _flow = scaled.create_flow(rule).unwrap();
    assert_eq!(hca.resolve_ethernet(&ibv_ah_attr::default()), Ok((MAC, VLAN)));
}

#[test]
fn the_ethernet_verbs_pass_through_unchanged() {
    let (log, this) = (Log::default(), env::current_exe().unwrap());
    let mut rule = FlowRule::new(ibv_flow_attr { priority: 3, port: 1, ..Default::default() });
    rule.specs.push([0x1000_u32, 12, 5].map(u32::to_ne_bytes).concat());
    if env::var_os(NESTED).is_none() {
        if has_kvm() {
            use_ethernet(&Recorder::new(log.clone()), &rule, false);
            let printed = run(Command::new(this).args(this_test()).env(NESTED, "")).success();
            let (expected, found) = (log.take(), printed.lines().last().unwrap());
            assert!(expected.contains("rule for") && found == expected, "{found}\n{expected}");
        }
    } else if let Ok(back_end) = RealHca::open("soft0") {
        use_ethernet(&back_end, &rule, true);
    } else {
        let (hca, mut vm) = (Arc::new(Recorder::new(log.clone())), Vm::new(1 << 30).unwrap());
        presence::announce(&mut vm, &*hca).unwrap();
        device::attach(&mut vm, hca, Config::default()).unwrap();
        let end = vm.run(Program::find(this.as_os_str(), &this_test()).unwrap()).unwrap();
        println!("{}", log.take());
        end.end_process();
    }
}
