//! Where the vendors' providers are less forgiving than Soft-RoCE. The stand-in plays each of them,
//! and aborts if the host breaks one of its rules.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use verbring_fixture::hca::{Nobody, Observed};
use verbring_fixture::{End, Guest, Receive, Rig, Setup, Span, Wr};
use verbring_guest::raw::{CqInit, QpInit};
use verbring_guest::verbs::qp_state::{ERR, RTS};
use verbring_guest::verbs::send_flags::SOLICITED;
use verbring_guest::verbs::wc_fields::{DLID_PATH_BITS, SLID, TIMESTAMP};
use verbring_guest::verbs::wc_status::{LOC_QP_OP_ERR, REM_ACCESS_ERR, SUCCESS, WR_FLUSH_ERR};
use verbring_guest::verbs::{access, ibv_qp_attr, ibv_qp_cap, qp_attr_mask, qp_type, wr_opcode};
use verbring_guest::{Errno, Transport};
use verbring_ibverbs::ENVIRONMENT;
use verbring_testing::{PROFILES, StandIn, has_kvm, run, verbring_run, with_time_limit};

use crate::guests;

/// Long enough for a worker to go to sleep.
const REST: Duration = Duration::from_millis(30);

/// Runs the present test again for each of `providers`, and there runs `test` on both transports.
fn on(providers: &[&'static str], test: fn(&Rig, Transport)) {
    if let Some(provider) = StandIn::in_use() {
        let device = PROFILES.iter().find(|profile| profile.0 == provider).unwrap().1;
        return with_time_limit(move || {
            for transport in [Transport::Ring, Transport::Exit] {
                let hca = Observed::named(device, Arc::new(Nobody));
                test(&Rig::within(Guest::in_process(hca, 1, transport).0), transport);
            }
        });
    }
    for provider in providers {
        let mut again = Command::new(env::current_exe().unwrap());
        again
            .args(["--exact", thread::current().name().unwrap()])
            .envs(ENVIRONMENT.iter().copied());
        let printed = run(StandIn::new(provider).serve(&mut again)).success();
        assert!(printed.contains("1 passed"), "{provider}: {printed}");
    }
}

fn all() -> [&'static str; 5] {
    PROFILES.map(|(provider, _)| provider)
}

#[test]
fn a_region_lies_where_the_driver_expects_its_iova() {
    on(&all(), |rig, _| {
        let (a, b) = rig.pair();
        let sent = a.at(0..64).fill(1);
        // The first is free in the host, and the second cannot be.
        for iova in [0x4000_0000_3000, 0xffff_8000_0000_5000] {
            let region =
                b.try_register(&b.pd, 0..4096, iova, access::LOCAL_WRITE | access::REMOTE_WRITE);
            if StandIn::in_use().unwrap() == "hfi1verbs" && iova >> 63 == 1 {
                return assert_eq!(region.err(), Some(Errno::EOPNOTSUPP));
            }
            let region = region.unwrap();
            b.at(0..64).fill(0);
            a.post([Wr::write(1, [a.at(0..64)], Span::elsewhere(iova, region.rkey()))]);
            a.sends.expect(1, SUCCESS);
            b.at(0..64).expect(&sent);
        }
    });
}

#[test]
fn a_real_guests_regions_lie_where_the_driver_expects_them() {
    let Some(program) = guests::program("placing").filter(|_| has_kvm()) else { return };
    for (provider, device) in PROFILES {
        let found = run(StandIn::new(provider).serve(verbring_run!(device).arg(&program)));
        assert_eq!((&*found.stderr, &*found.stdout), ("", "passed\n"), "{provider}");
    }
}

/// Fails `b` in a way that leaves it nothing to flush.
fn fail_by_a_bad_write(a: &End, b: &End) {
    a.post([Wr::write(1, [a.slot(0)], Span::elsewhere(8, 0))]);
    a.sends.expect(1, REM_ACCESS_ERR);
    b.expect_event(verbring_guest::verbs::event_type::QP_ACCESS_ERR, b.qp.id());
}

#[test]
fn a_receive_that_is_posted_in_the_error_state_is_flushed() {
    on(&all(), |rig, _| {
        for fail in [fail_by_a_bad_write, |_: &End, b: &End| b.enter(ERR)] {
            let (a, b) = rig.pair_with(Setup { depth: 2, ..Setup::default() });
            fail(&a, &b);
            for id in 0..5 {
                thread::sleep(REST);
                b.receive(id, []);
                b.receives.expect(id, WR_FLUSH_ERR);
            }
            b.expect_no_completion();
        }
    });
}

#[test]
fn a_receive_that_is_posted_before_the_failure_is_known_is_flushed_with_an_event() {
    on(&all(), |rig, _| {
        for round in 0..12 {
            let (a, b) = rig.pair_with(Setup { channel: true, ..Setup::default() });
            b.receives.cq.notify(false).unwrap();
            a.post([Wr::write(1, [a.slot(0)], Span::elsewhere(8, 0))]);
            b.receive(1, []);
            if round % 2 == 1 {
                b.qp.query().unwrap();
            }
            a.sends.expect(1, REM_ACCESS_ERR);
            b.expect_notice(&b.receives);
            b.receives.expect(1, WR_FLUSH_ERR);
        }
    });
}

#[test]
fn an_opcode_that_the_adapter_lacks_is_refused_in_the_call() {
    on(&all(), |rig, _| {
        let (a, b) = rig.pair();
        let mut missing =
            vec![(Wr::atomic_write(1, a.slot(0), b.slot(0)), wr_opcode::ATOMIC_WRITE)];
        if StandIn::in_use().unwrap() == "bnxt_re" {
            missing.push((Wr::invalidate(1, 0), wr_opcode::LOCAL_INV));
            missing.push((Wr::send(1, []).invalidating(0), wr_opcode::SEND_WITH_INV));
        }
        for (request, opcode) in missing {
            assert_eq!(a.context.send_opcodes(qp_type::RC) >> opcode & 1, 0);
            assert_eq!(a.try_post([request]), Err((0, Errno::EINVAL)));
        }
        a.post([Wr::write(2, [a.slot(0)], b.slot(0))]);
        a.sends.expect(2, SUCCESS);
        assert_eq!(a.state(), RTS);
    });
}

#[test]
fn plain_receives_arrive_without_waking_a_guest_that_waits_for_solicited_ones() {
    on(&["mlx5"], |rig, _| {
        let (a, b) = rig.pair_with(Setup { channel: true, ..Setup::default() });
        b.receive_all((0..9).map(|id| Receive::new(id, [])));
        for round in 0..3 {
            thread::sleep(REST);
            b.receives.cq.notify(true).unwrap();
            for (id, flags) in [(0, 0), (1, 0), (2, SOLICITED)] {
                thread::sleep(REST);
                b.expect_no_event();
                a.post([Wr::send(0, []).flagged(flags).unsignalled()]);
                b.receives.expect(3 * round + id, SUCCESS);
            }
            b.expect_notice(&b.receives);
        }
    });
}

#[test]
fn a_queue_has_timestamps_unless_it_also_asks_for_what_cannot_go_with_them() {
    on(&["mlx4", "irdma"], |rig, _| {
        let (a, b) = rig.pair_with(Setup { fields: TIMESTAMP, ..Setup::default() });
        b.receive(1, [b.slot(0)]);
        a.post([Wr::send(2, [a.slot(0)]).with_immediate(7)]);
        let received = b.receives.take_extended();
        assert!(received.timestamp > 0 && received.wc.byte_len == 8, "{received:?}");
        let mut init = CqInit::default();
        init.entries = 1;
        init.fields = (TIMESTAMP | SLID | DLID_PATH_BITS).into();
        assert_eq!(a.context.create_cq_with(&init).err(), Some(Errno::EOPNOTSUPP));
    });
}

#[test]
fn a_raw_packet_without_a_whole_address_never_reaches_the_provider() {
    on(&["mlx4"], |rig, transport| {
        for len in [None, Some(0), Some(5), Some(60)] {
            let (mut a, _) = rig.unconnected(Setup::default());
            let cap = ibv_qp_cap { max_send_wr: 4, max_send_sge: 1, ..Default::default() };
            a.qp =
                a.pd.create_qp(&QpInit::new(&a.sends.cq, &a.sends.cq, qp_type::RAW_PACKET, cap))
                    .unwrap();
            let ready = ibv_qp_attr { qp_state: RTS, ..Default::default() };
            a.qp.modify(&ready, qp_attr_mask::STATE).unwrap();
            let outcome = a.try_post([Wr::send(1, len.map(|len| a.at(0..len)))]);
            let is_refused = transport == Transport::Exit && len != Some(60);
            assert_eq!(outcome, if is_refused { Err((0, Errno::EINVAL)) } else { Ok(()) });
            if transport == Transport::Ring && len != Some(60) {
                a.sends.expect(1, LOC_QP_OP_ERR);
                a.post([Wr::send(2, [a.at(0..60)])]);
                a.sends.expect(2, WR_FLUSH_ERR);
            }
            // A control verb comes after the post.
            a.qp.query().unwrap();
        }
    });
}

#[test]
fn open_mpi_finds_a_profile_for_a_real_adapter() {
    if has_kvm() {
        let mut cat = verbring_run!("mlx4_0");
        cat.args(["cat", "/usr/share/openmpi/mca-btl-openib-device-params.ini"]);
        let profile = run(StandIn::new("mlx4").serve(&mut cat)).success();
        assert!(
            profile.contains("vendor_id = 0xffffff") && profile.contains("mtu = 4096"),
            "{profile}"
        );
    }
}

#[test]
fn auto_says_why_it_passes_over_every_real_adapter() {
    if !has_kvm() {
        return;
    }
    for (provider, reason) in [("hns", "copies small messages"), ("unheard_of", "not been checked")]
    {
        let found = run(StandIn::new(provider).serve(verbring_run!("auto").arg("true")));
        let [line] = found.stderr.lines().collect::<Vec<_>>()[..] else { panic!("{found:?}") };
        for part in ["no other machine is in reach", "other_0: its provider", reason] {
            assert!(line.contains(part), "{line}");
        }
        found.success();
    }
    assert_eq!(run(StandIn::new("mlx5").serve(verbring_run!("auto").arg("true"))).stderr, "");
}

#[test]
fn mlx5_does_not_open_while_it_would_copy_to_a_guests_address() {
    if StandIn::in_use().is_some() {
        let error = verbring_ibverbs::RealHca::open("mlx5_0").err().unwrap().to_string();
        return assert!(error.contains("MLX5_SCATTER_TO_CQE=0"), "{error}");
    }
    let mut again = Command::new(env::current_exe().unwrap());
    again.args(["--exact", thread::current().name().unwrap()]).env("MLX5_SCATTER_TO_CQE", "1");
    assert!(run(StandIn::new("mlx5").serve(&mut again)).success().contains("1 passed"));
}
