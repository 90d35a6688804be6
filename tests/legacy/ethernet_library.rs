//! The verbs of Ethernet ports through the guest library, on both transports.

use std::mem::MaybeUninit;
use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::verbs::*;
use verbring_fixture::{Guest, wait_for};
use verbring_guest::raw::{Context, Cq, CqInit, Pd, QpInit, Rss};
use verbring_guest::{Completion, Transport};
use verbring_inproc::Machine;
use verbring_testing::with_time_limit;

use crate::ethernet::{rule, spec};
use crate::program::CAP;
use crate::recorder::{FIELDS, Log, MAC, PACKET, Recorder, VLAN};

/// The recorder never follows it.
static ELEMENT: [ibv_sge; 2] = [ibv_sge { addr: 0, length: 60, lkey: 0 }; 2];

struct Rig {
    cq: Cq,
    pd: Pd,
    context: Context,
    log: Log,
    machine: Arc<Machine>,
    transport: Transport,
}

fn with_fields(context: &Context, fields: u32) -> Result<Cq, Errno> {
    let mut init = CqInit::default();
    (init.entries, init.fields) = (32, fields.into());
    context.create_cq_with(&init)
}

fn on_both_transports(test: fn(&Rig)) {
    with_time_limit(move || {
        for transport in [Transport::Ring, Transport::Exit] {
            let log = Log::default();
            let (guest, machine) = Guest::in_process(Recorder::new(log.clone()), 1, transport);
            let context = guest.device.open().unwrap();
            let (cq, pd) = (with_fields(&context, FIELDS).unwrap(), context.alloc_pd().unwrap());
            test(&Rig { cq, pd, context, log, machine, transport });
        }
    });
}

impl Rig {
    fn next(&self) -> Completion {
        wait_for("a completion", || {
            self.cq.poll_extended(&mut [MaybeUninit::uninit()]).unwrap().first().copied()
        })
    }

    #[track_caller]
    fn expect_packet(&self, wr_id: u64) {
        let Completion { wc, flow_tag, timestamp, .. } = self.next();
        assert_eq!(wc, ibv_wc { wr_id, qp_num: 101, ..PACKET.wc });
        assert_eq!((flow_tag, timestamp), (PACKET.flow_tag, PACKET.timestamp));
    }

    #[track_caller]
    fn exits_only_without_rings(&self, verb: &str) {
        let exited = self.machine.stats().verbs.contains_key(verb);
        assert_eq!(exited, self.transport == Transport::Exit);
    }
}

fn receive(wr_id: u64, num_sge: i32) -> ibv_recv_wr {
    let sg_list = ELEMENT.as_ptr().expose_provenance() as u64;
    ibv_recv_wr { wr_id, sg_list, num_sge, ..Default::default() }
}

#[test]
fn raw_packets_are_posted() {
    on_both_transports(|rig| {
        let qp =
            rig.pd.create_qp(&QpInit::new(&rig.cq, &rig.cq, qp_type::RAW_PACKET, CAP)).unwrap();
        let ready = ibv_qp_attr { qp_state: qp_state::RTS, ..Default::default() };
        qp.modify(&ready, qp_attr_mask::STATE).unwrap();
        let receive = receive(7, 2);
        let send = ibv_send_wr {
            wr_id: 8,
            sg_list: receive.sg_list,
            num_sge: 1,
            opcode: wr_opcode::SEND,
            send_flags: send_flags::SIGNALED | send_flags::IP_CSUM,
            ..Default::default()
        };
        // SAFETY: the request points to a static list.
        assert!(unsafe { qp.post_recv(&receive) }.is_ok());
        rig.expect_packet(7);
        // SAFETY: as above.
        assert!(unsafe { qp.post_send(&send) }.is_ok());
        assert_eq!(rig.next().wc.wr_id, 8);
        let asked = "create 101: raw, flags 0; receive 101: [60, 60]; send 101: [60] with checksum";
        assert_eq!(rig.log.take(), asked);
        rig.exits_only_without_rings("post_send");
    });
}

#[test]
fn work_queues_are_posted_to() {
    on_both_transports(|rig| {
        let wq = rig.pd.create_wq(&rig.cq, (4, 1), 2).unwrap();
        assert_eq!((wq.number(), wq.cap()), (101, (5, 1)));
        let ready = ibv_wq_attr { attr_mask: 1, wq_state: wq_state::RDY, ..Default::default() };
        wq.modify(&ready).unwrap();
        assert_eq!(rig.log.take(), "create 101: queue (4, 1), flags 2; modify 101: state 1");
        // SAFETY: the request points to a static list.
        let post = |wr| unsafe { wq.post_recv(&wr) }.map_err(|refused| refused.errno);
        assert_eq!(post(receive(0, 2)), Err(Errno::EINVAL));
        for first in [0, 5, 10] {
            (first..first + 5).for_each(|id| post(receive(id, 1)).unwrap());
            (first..first + 5).for_each(|id| rig.expect_packet(id));
            assert_eq!(rig.log.take(), ["receive 101: [60]"; 5].join("; "));
        }
        assert_eq!((rig.cq.destroy(), wq.destroy()), (Err(Errno::EBUSY), Ok(())));
        assert_eq!(rig.log.take(), "destroy 101");
        rig.exits_only_without_rings("post_wq_recv");
    });
}

#[test]
fn tables_rules_and_addresses_reach_the_adapter() {
    on_both_transports(|Rig { cq, pd, context, log, .. }| {
        let [a, b] = [(); 2].map(|()| pd.create_wq(cq, (4, 1), 0).unwrap());
        log.take();
        assert_eq!(context.create_indirection_table(&[&a; 3]).err(), Some(Errno::EINVAL));
        let table = context.create_indirection_table(&[&b, &a]).unwrap();
        let mut init = QpInit::default();
        init.kind = qp_type::RAW_PACKET;
        init.rss = Some(Rss { table: &table, function: 1, key: &[7, 8, 9], fields: 0x33 });
        let qp = pd.create_qp(&init).unwrap();
        let made =
            "create 103: table [102, 101]; create 104: hash 1 of 0x33 with [7, 8, 9] over 103";
        assert_eq!(log.take(), made);

        let longest = vec![spec(0x31, 88); 10];
        let flow = qp.create_flow(&rule(&longest)).unwrap();
        assert_eq!(log.take(), format!("rule for 104, priority 3: {longest:?}"));
        assert_eq!(qp.create_flow(&rule(&[spec(0x1003, 16)])).err(), Some(Errno::EOPNOTSUPP));
        for cut in [20, 107] {
            assert_eq!(qp.create_flow(&rule(&longest[..1])[..cut]).err(), Some(Errno::EINVAL));
        }

        assert_eq!([a.destroy(), table.destroy(), qp.destroy()], [Err(Errno::EBUSY); 3]);
        drop((a, b, qp, table));
        assert_eq!(log.take(), "");
        drop(flow);
        assert_eq!(log.take(), "destroy 0; destroy 104; destroy 103; destroy 102; destroy 101");
        assert_eq!(context.resolve_ethernet(&ibv_ah_attr::default()), Ok((MAC, VLAN)));
    });
}

#[test]
fn the_software_adapter_says_that_it_has_none_of_it() {
    with_time_limit(|| {
        let (guest, _machine) = Guest::soft(1, Transport::Ring);
        let context = guest.device.open().unwrap();
        let (cq, pd) = (context.create_cq(1).unwrap(), context.alloc_pd().unwrap());
        let create = |kind| pd.create_qp(&QpInit::new(&cq, &cq, kind, CAP));
        let refusals = [
            create(qp_type::RAW_PACKET).err(),
            create(qp_type::UD).unwrap().create_flow(&rule(&[])).err(),
            pd.create_wq(&cq, (1, 1), 0).err(),
            with_fields(&context, wc_fields::CVLAN).err(),
            with_fields(&context, wc_fields::FLOW_TAG).err(),
            context.resolve_ethernet(&ibv_ah_attr::default()).err(),
        ];
        assert_eq!(refusals, [Some(Errno::EOPNOTSUPP); 6]);
    });
}
