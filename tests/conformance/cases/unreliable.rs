//! UC: a connection on which the sender learns nothing of the receiver.

use verbring_fixture::{End, Rig, Setup, Wr};
use verbring_guest::Errno;
use verbring_guest::verbs::qp_state::{ERR, RTS};
use verbring_guest::verbs::qp_type::{RC, UC};
use verbring_guest::verbs::wc_opcode;
use verbring_guest::verbs::wc_status::{LOC_LEN_ERR, LOC_PROT_ERR, SUCCESS, WR_FLUSH_ERR};

cases![
    sends_and_writes_arrive_in_order,
    a_send_with_no_receive_is_dropped_and_not_retried,
    reads_and_atomics_are_refused_by_the_call,
    a_bad_remote_key_leaves_both_ends_alive,
    a_short_receive_fails_the_receiver_only,
    a_bad_local_key_fails_the_sender_only,
    a_peer_that_is_gone_or_of_another_type_goes_unnoticed,
];

fn sends_and_writes_arrive_in_order(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UC));
    for len in [1, 256, 257, 20_000] {
        let (from, first, second) = (a.at(0..len), b.at(0..len), b.at(20_000..20_000 + len));
        let (third, sent) = (b.at(40_000..40_000 + len), from.fill(len as u64));
        b.receive(1, [first]);
        b.receive(2, []);
        a.post([
            Wr::send(3, [from]),
            Wr::write(4, [from], second),
            Wr::write(5, [from], third).with_immediate(7),
        ]);
        assert_eq!(b.receives.expect(1, SUCCESS).byte_len as usize, len);
        let wc = b.receives.expect(2, SUCCESS);
        assert_eq!((wc.opcode, wc.imm_data), (wc_opcode::RECV_RDMA_WITH_IMM, 7));
        [first, second, third].into_iter().for_each(|span| span.expect(&sent));
        a.sends.expect_all(3..=5, SUCCESS);
    }
}

fn a_send_with_no_receive_is_dropped_and_not_retried(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UC));
    a.post([Wr::send(1, [a.slot(0)]), Wr::send(2, [a.at(0..5000)])]);
    a.sends.expect_all([1, 2], SUCCESS);
    b.give_time();
    b.receive(3, [b.at(0..5000)]);
    b.expect_no_completion();
    a.post([Wr::send(4, [a.at(0..3)])]);
    assert_eq!(b.receives.expect(3, SUCCESS).byte_len, 3);
}

fn reads_and_atomics_are_refused_by_the_call(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UC));
    for request in [
        Wr::read(1, [a.slot(0)], b.slot(0)),
        Wr::fetch_add(1, a.slot(0), b.slot(0), 1),
        Wr::compare_swap(1, a.slot(0), b.slot(0), 0, 1),
        Wr::atomic_write(1, a.slot(0), b.slot(0)),
    ] {
        assert_eq!(a.try_post([request]), Err((0, Errno::EINVAL)));
    }
    a.expect_no_completion();
}

fn a_bad_remote_key_leaves_both_ends_alive(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UC));
    let sent = a.slot(0).fill(1);
    let stray = |id| Wr::write(id, [a.slot(0)], b.slot(0).with_bad_keys());
    b.receive(4, [b.slot(1)]);
    a.post([stray(1), stray(2).with_immediate(0), Wr::send(3, [a.slot(0)])]);
    a.sends.expect_all(1..=3, SUCCESS);
    assert_eq!(b.receives.expect(4, SUCCESS).opcode, wc_opcode::RECV);
    b.slot(0).expect_untouched();
    b.slot(1).expect(&sent);
    assert_eq!((a.state(), b.state()), (RTS, RTS));
    b.expect_no_event();
}

fn a_short_receive_fails_the_receiver_only(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UC));
    b.receive(1, [b.at(0..7)]);
    a.post([Wr::send(2, [a.slot(0)])]);
    b.receives.expect(1, LOC_LEN_ERR);
    a.sends.expect(2, SUCCESS);
    b.expect_failed(ERR);
    assert_eq!(a.state(), RTS);
}

fn a_bad_local_key_fails_the_sender_only(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UC));
    a.post([Wr::send(1, []), Wr::send(2, [a.slot(0).with_bad_keys()]), Wr::send(3, [])]);
    a.sends.expect(1, SUCCESS);
    a.sends.expect(2, LOC_PROT_ERR);
    a.sends.expect(3, WR_FLUSH_ERR);
    a.expect_failed(a.send_error_state());
    assert_eq!(b.state(), RTS);
}

fn a_peer_that_is_gone_or_of_another_type_goes_unnoticed(rig: &Rig) {
    let (a, b) = rig.unconnected(Setup::of(UC));
    let b = b.cousin(RC);
    End::join(&a, &b);
    b.receive(1, [b.slot(0)]);
    a.slot(0).fill(1);
    let go_unnoticed = || {
        a.post([Wr::send(2, [a.slot(0)]), Wr::write(3, [a.slot(0)], b.slot(0))]);
        a.sends.expect_all([2, 3], SUCCESS);
        b.expect_no_completion();
        b.slot(0).expect_untouched();
    };
    go_unnoticed();
    b.qp.destroy().unwrap();
    go_unnoticed();
}
