//! State changes, and what they do to the requests before and after them.

use verbring_fixture::{End, Receive, Rig, Setup, Wr};
use verbring_guest::Errno;
use verbring_guest::verbs::qp_state::{ERR, INIT, RESET, RTR, RTS, SQD};
use verbring_guest::verbs::wc_status::{LOC_PROT_ERR, RETRY_EXC_ERR, SUCCESS, WR_FLUSH_ERR};
use verbring_guest::verbs::{ibv_qp_attr, qp_attr_mask};

cases![
    a_query_tells_the_state_and_attributes,
    an_illegal_transition_changes_nothing,
    a_query_comes_after_earlier_posts,
    err_flushes_every_request_in_order_and_later_ones_too,
    requests_before_err_get_one_completion_each,
    a_failure_comes_first_even_if_unsignalled,
    a_peer_that_is_not_receiving_exhausts_the_retries,
    a_peer_that_starts_receiving_late_is_reached,
    a_queue_pair_takes_nothing_from_a_stranger,
    sqd_lets_earlier_sends_go_and_holds_later_ones,
    sqd_still_receives,
    reset_discards_completions_and_frees_every_slot,
    reset_leaves_old_buffers_alone,
    reset_revives_a_failed_connection,
];

fn a_query_tells_the_state_and_attributes(rig: &Rig) {
    let (a, b) = rig.unconnected(Setup { rnr_retry: 3, ..Setup::default() });
    assert_eq!(a.state(), RESET);
    a.initialise();
    assert_eq!(a.state(), INIT);
    a.start_receiving(b.address());
    assert_eq!(a.state(), RTR);
    a.start_sending();
    let attr = a.qp.query().unwrap();
    assert_eq!((attr.qp_state, attr.rnr_retry, attr.cap), (RTS, 3, a.qp.cap()));
    assert_eq!((attr.ah_attr.dlid, attr.dest_qp_num), (b.address().lid, b.qp.number()));
}

fn an_illegal_transition_changes_nothing(rig: &Rig) {
    let (a, _) = rig.unconnected(Setup::default());
    // INIT is legal, but not without its attributes.
    for qp_state in [INIT, RTR, RTS, SQD, 99] {
        let attr = ibv_qp_attr { qp_state, ..Default::default() };
        assert_eq!(a.qp.modify(&attr, qp_attr_mask::STATE), Err(Errno::EINVAL));
        assert_eq!(a.try_receive([Receive::new(1, [])]), Err((0, Errno::EINVAL)));
    }
    assert_eq!(a.state(), RESET);
}

fn a_query_comes_after_earlier_posts(rig: &Rig) {
    let (a, _b) = rig.pair();
    a.post([Wr::send(1, [a.slot(0).with_bad_keys()])]);
    a.expect_failed(ERR);
}

fn err_flushes_every_request_in_order_and_later_ones_too(rig: &Rig) {
    let (a, _b) = rig.pair();
    // The peer posts no receive, so none of these can finish.
    let send = |id| Wr::send(id, [a.slot(0)]);
    a.post((0..40).map(|id| if id % 2 == 0 { send(id).unsignalled() } else { send(id).inline() }));
    a.receive_all((0..40).map(|id| Receive::new(id, [a.slot(1)])));
    a.enter(ERR);
    a.post([send(40).unsignalled()]);
    a.receive(40, []);
    a.sends.expect_all(0..=40, WR_FLUSH_ERR);
    a.receives.expect_all(0..=40, WR_FLUSH_ERR);
    a.expect_no_completion();
}

fn requests_before_err_get_one_completion_each(rig: &Rig) {
    let (a, b) = rig.pair();
    b.receive_all((0..20).map(|id| Receive::new(id, [])));
    (0..40).for_each(|id| a.post([Wr::send(id, [])]));
    a.enter(ERR);
    let found: Vec<_> = (0..40).map(|_| a.sends.take()).map(|wc| (wc.wr_id, wc.status)).collect();
    let done = found.iter().take(20).take_while(|(_, status)| *status == SUCCESS).count() as u64;
    let status = |id| if id < done { SUCCESS } else { WR_FLUSH_ERR };
    assert_eq!(found, Vec::from_iter((0..40).map(|id| (id, status(id)))));
    a.expect_no_completion();
}

fn a_failure_comes_first_even_if_unsignalled(rig: &Rig) {
    let (a, b) = rig.pair();
    let sent = a.slot(0).fill(1);
    let write = |id| Wr::write(id, [a.slot(0)], b.slot(id));
    let bad = Wr::write(2, [a.slot(0).with_bad_keys()], b.slot(2)).unsignalled();
    a.receive(9, []);
    a.post([write(0), write(1).unsignalled(), bad, write(3).unsignalled(), write(4)]);
    a.post([write(5)]);
    a.sends.expect(0, SUCCESS);
    a.sends.expect(2, LOC_PROT_ERR);
    a.sends.expect_all(3..6, WR_FLUSH_ERR);
    a.receives.expect(9, WR_FLUSH_ERR);
    b.slot(1).expect(&sent);
    b.at(16..48).expect_untouched();
}

fn a_peer_that_is_not_receiving_exhausts_the_retries(rig: &Rig) {
    let silence: [fn(&End); 3] =
        [|b| b.enter(ERR), |b| b.enter(RESET), |b| b.qp.destroy().unwrap()];
    for (silence, by_send) in silence.into_iter().flat_map(|way| [(way, false), (way, true)]) {
        let (a, b) = rig.pair_with(Setup::with_silent_peer());
        a.slot(0).fill(1);
        b.receive(0, [b.slot(0)]);
        silence(&b);
        let (send, write) = (Wr::send(1, [a.slot(0)]), Wr::write(1, [a.slot(0)], b.slot(0)));
        a.post([if by_send { send } else { write }]);
        a.sends.expect(1, RETRY_EXC_ERR);
        b.slot(0).expect_untouched();
    }
}

fn a_peer_that_starts_receiving_late_is_reached(rig: &Rig) {
    // With a timeout of zero the retries never run out.
    let (a, b) = rig.unconnected(Setup { timeout: 0, ..Setup::default() });
    a.connect(b.address());
    let sent = a.slot(0).fill(1);
    a.post([Wr::write(1, [a.slot(0)], b.slot(0))]);
    a.expect_no_completion();
    b.connect(a.address());
    a.sends.expect(1, SUCCESS);
    b.slot(0).expect(&sent);
}

fn a_queue_pair_takes_nothing_from_a_stranger(rig: &Rig) {
    let (a, b) = rig.pair();
    let stranger = a.sibling();
    stranger.connect(b.address());
    a.slot(0).fill(1);
    stranger.post([Wr::write(1, [a.slot(0)], b.slot(0))]);
    stranger.sends.expect(1, RETRY_EXC_ERR);
    b.slot(0).expect_untouched();
    assert_eq!(b.state(), RTS);
}

fn sqd_lets_earlier_sends_go_and_holds_later_ones(rig: &Rig) {
    let (a, b) = rig.pair();
    let sent = a.slot(0).fill(1);
    let write = |id| Wr::write(id, [a.slot(0)], b.slot(id));
    a.post((0..8).map(write));
    a.enter(SQD);
    a.post((8..16).map(write));
    // A real adapter finishes only the requests that it has begun, and may hold the earlier ones too.
    let first_held = if crate::adapters::is_real() {
        a.give_time();
        0
    } else {
        a.sends.expect_all(0..8, SUCCESS);
        a.expect_no_completion();
        8
    };
    assert_eq!(a.state(), SQD);
    b.at(64..128).expect_untouched();
    a.resume();
    a.sends.expect_all(first_held..16, SUCCESS);
    b.slot(15).expect(&sent);
}

fn sqd_still_receives(rig: &Rig) {
    let (a, b) = rig.pair();
    b.enter(SQD);
    b.receive(1, []);
    a.post([Wr::send(2, [])]);
    b.receives.expect(1, SUCCESS);
}

fn reconnect(a: &End, b: &End) {
    a.enter(RESET);
    b.enter(RESET);
    End::join(a, b);
}

fn reset_discards_completions_and_frees_every_slot(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup { depth: 8, cq_entries: 8, ..Setup::default() });
    let exchange = |ids: std::ops::Range<u64>| {
        b.receive_all(ids.clone().map(|id| Receive::new(id, [])));
        a.post(ids.map(|id| Wr::send(id, [])));
    };
    // More in all than any ring of these queues holds, so that discarded entries must take no room.
    for _ in 0..20 {
        exchange(0..8);
        reconnect(&a, &b);
    }
    exchange(100..108);
    a.sends.expect_all(100..108, SUCCESS);
    b.receives.expect_all(100..108, SUCCESS);
}

fn reset_leaves_old_buffers_alone(rig: &Rig) {
    let (a, b) = rig.pair();
    let sent = a.slot(0).fill(1);
    b.receive(1, [b.slot(0)]);
    b.post([Wr::send(2, []), Wr::read(3, [b.slot(1)], a.slot(0))]);
    b.enter(RESET);
    assert_eq!(b.try_post([Wr::send(9, [])]), Err((0, Errno::EINVAL)));
    reconnect(&a, &b);
    b.receive(4, [b.slot(2)]);
    a.post([Wr::send(5, [a.slot(0)])]);
    b.receives.expect(4, SUCCESS);
    b.expect_no_completion();
    b.at(0..16).expect_untouched();
    b.slot(2).expect(&sent);
}

fn reset_revives_a_failed_connection(rig: &Rig) {
    let (a, b) = rig.pair();
    a.post([Wr::send(1, [a.slot(0).with_bad_keys()]), Wr::send(2, [])]);
    a.sends.expect(1, LOC_PROT_ERR);
    reconnect(&a, &b);
    b.receive(3, []);
    a.post([Wr::send(4, [])]);
    a.sends.expect(4, SUCCESS);
    b.receives.expect(3, SUCCESS);
}
