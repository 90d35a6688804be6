//! What a guest sees when the adapter refuses a request, loses its link, or goes.

use std::sync::Arc;

use verbring_fixture::hca::{Nobody, Observed};
use verbring_fixture::{End, Guest, Path, Rig, Setup, Wr, wait_for};
use verbring_guest::verbs::event_type::{PORT_ACTIVE, PORT_ERR};
use verbring_guest::verbs::qp_state::{ERR, RTS};
use verbring_guest::verbs::qp_type::UD;
use verbring_guest::verbs::wc_status::{LOC_QP_OP_ERR, SUCCESS, WR_FLUSH_ERR};
use verbring_guest::{Errno, Transport};
use verbring_testing::{Running, has_kvm, is_in_lab, verbring_run, with_time_limit};

use crate::devices::Device;
use crate::{TRANSPORTS, guests};

fn rig(hca: &str, transport: Transport) -> Rig {
    Rig::within(Guest::in_process(Observed::named(hca, Arc::new(Nobody)), 1, transport).0)
}

fn in_lab(test: fn()) {
    if is_in_lab() {
        with_time_limit(test);
    }
}

/// Soft-RoCE's provider refuses an atomic on a misaligned word, which no guest checks.
fn around_a_refusal<'a>(a: &'a End, b: &End) -> [Wr<'a>; 3] {
    let write = |id| Wr::write(id, [a.slot(0)], b.slot(id));
    [write(1), Wr::fetch_add(2, a.slot(0), b.at(1..9), 1), write(3).unsignalled()]
}

#[test]
fn a_refusal_comes_back_from_an_exit() {
    in_lab(|| {
        let (a, b) = rig("rxe0", Transport::Exit).pair_with(Setup { depth: 3, ..Setup::default() });
        for _ in 0..4 {
            assert_eq!(a.try_post(around_a_refusal(&a, &b)), Err((1, Errno::EINVAL)));
            a.sends.expect(1, SUCCESS);
        }
        a.expect_no_completion();
        assert_eq!(a.state(), RTS);
    });
}

#[test]
fn a_refusal_behind_a_ring_fails_the_request_and_flushes_the_rest() {
    in_lab(|| {
        let (a, b) = rig("rxe0", Transport::Ring).pair();
        a.post(around_a_refusal(&a, &b));
        let first = a.sends.take();
        assert!(first.wr_id == 1 && matches!(first.status, SUCCESS | WR_FLUSH_ERR), "{first:?}");
        a.sends.expect(2, LOC_QP_OP_ERR);
        a.sends.expect(3, WR_FLUSH_ERR);
        assert_eq!(a.state(), ERR);
    });
}

#[test]
fn a_datagram_whose_handle_the_adapter_does_not_know_fails_in_its_turn() {
    in_lab(|| {
        let (a, b) = rig("rxe0", Transport::Ring).pair_with(Setup::of(UD));
        // Another guest's handle has a number that this guest's adapter has not given out.
        let (stranger, _) = rig("rxe0", Transport::Ring).unconnected(Setup::of(UD));
        let mut strange = [(); 2].map(|()| stranger.path_to(&b)).into_iter();
        let (_first, unknown) = (strange.next(), strange.next().unwrap().ah);
        let paths = [a.path_to(&b), Path { ah: unknown, qp: b.qp.number(), qkey: 0 }];
        a.post([Wr::send(1, []).along(&paths[1]), Wr::send(2, []).along(&paths[0])]);
        a.sends.expect(1, LOC_QP_OP_ERR);
        a.sends.expect(2, WR_FLUSH_ERR);
    });
}

#[test]
fn every_context_hears_of_a_port_going_down_and_up() {
    in_lab(|| {
        let device = Device::add("shaky0", 2);
        device.set_link("up");
        let rig = rig(device.0, Transport::Ring);
        let contexts = [(); 2].map(|()| rig.device().open().unwrap());
        for (link, kind, state) in [("down", PORT_ERR, 1), ("up", PORT_ACTIVE, 4)] {
            device.set_link(link);
            for context in &contexts {
                let next = || context.take_event().unwrap().filter(|event| event.kind == kind);
                let event = wait_for("the port's event", next);
                assert_eq!((event.port, event.subject), (Some(1), None));
                assert_eq!(context.query_port(1).unwrap().state, state);
            }
        }
    });
}

#[test]
fn removing_the_device_under_traffic_ends_in_errors() {
    let Some(program) = guests::program("removal").filter(|_| is_in_lab() && has_kvm()) else {
        return;
    };
    let device = Device::add("vanishing0", 3);
    device.set_link("up");
    let start = |transport| {
        Running::start(verbring_run!(device.0).args(["--transport", transport]).arg(&program))
    };
    let mut guests = TRANSPORTS.map(start);
    for guest in &mut guests {
        guest.wait_for_line("under way");
    }
    let removal = device.begin_removal();
    for guest in guests {
        let end = guest.finish();
        assert!(end.stderr.contains("has been removed"), "{end:?}");
        assert_eq!(end.success(), "under way\npassed\n");
    }
    removal.finish().success();
}
