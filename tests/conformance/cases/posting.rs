//! What a post call accepts, and what it says about the rest.

use verbring_fixture::{Receive, Rig, Setup, Wr};
use verbring_guest::Errno;
use verbring_guest::verbs::wc_status::SUCCESS;

cases![
    a_list_of_sends_stops_at_its_bad_request,
    a_list_of_receives_stops_at_its_bad_request,
    a_bad_request_far_down_a_list_is_named,
    unknown_opcodes_are_refused,
    receives_need_init_and_sends_need_rts,
    keys_are_not_checked_by_the_call,
    all_bits_of_an_id_come_back,
    a_long_list_runs_in_order,
];

fn a_list_of_sends_stops_at_its_bad_request(rig: &Rig) {
    let (a, b) = rig.pair();
    let sent = a.slot(0).fill(1);
    let too_many = vec![a.slot(0); a.qp.cap().max_send_sge as usize + 1];
    let good = |id| Wr::write(id, [a.slot(0)], b.slot(id));
    let list = [good(0), Wr::write(1, too_many, b.slot(1)), good(2)];
    assert_eq!(a.try_post(list), Err((1, Errno::EINVAL)));
    a.post([good(100)]);
    a.sends.expect_all([0, 100], SUCCESS);
    b.slot(0).expect(&sent);
    b.at(8..800).expect_untouched();
}

fn a_list_of_receives_stops_at_its_bad_request(rig: &Rig) {
    let (a, b) = rig.pair();
    let too_many = vec![b.slot(0); b.qp.cap().max_recv_sge as usize + 1];
    let list = [Receive::new(0, []), Receive::new(1, too_many), Receive::new(2, [])];
    assert_eq!(b.try_receive(list), Err((1, Errno::EINVAL)));
    b.receive(3, []);
    a.post([Wr::send(0, []), Wr::send(1, [])]);
    b.receives.expect_all([0, 3], SUCCESS);
}

fn a_bad_request_far_down_a_list_is_named(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup { depth: 1024, cq_entries: 1024, ..Setup::default() });
    let mut list: Vec<_> = (0..1000).map(|id| Wr::write(id, [a.slot(0)], b.slot(0))).collect();
    list[900].raw.opcode = 99;
    assert_eq!(a.try_post(list), Err((900, Errno::EINVAL)));
    a.sends.expect_all(0..900, SUCCESS);
    a.expect_no_completion();
}

fn unknown_opcodes_are_refused(rig: &Rig) {
    let (a, b) = rig.pair();
    // Among them some whose low bits are those of a write.
    for opcode in [31, 32, 255, 256, 1 << 16, u32::MAX] {
        let mut wr = Wr::write(1, [a.slot(0)], b.slot(0));
        wr.raw.opcode = opcode;
        assert_eq!(a.try_post([wr]), Err((0, Errno::EINVAL)), "opcode {opcode}");
    }
    a.expect_no_completion();
}

fn receives_need_init_and_sends_need_rts(rig: &Rig) {
    let (a, b) = rig.unconnected(Setup::default());
    let refused = Err((0, Errno::EINVAL));
    let (send, receive) =
        (|| a.try_post([Wr::send(1, [])]), || a.try_receive([Receive::new(2, [])]));
    assert_eq!((send(), receive()), (refused, refused));
    a.initialise();
    assert_eq!((send(), receive()), (refused, Ok(())));
    a.start_receiving(b.address());
    assert_eq!((send(), receive()), (refused, Ok(())));
    a.start_sending();
    a.expect_no_completion();
    b.connect(a.address());
    assert_eq!((send(), receive()), (Ok(()), Ok(())));
}

fn keys_are_not_checked_by_the_call(rig: &Rig) {
    let (a, b) = rig.pair();
    assert_eq!(b.try_receive([Receive::new(1, [b.slot(0).with_bad_keys()])]), Ok(()));
    b.expect_no_completion();
    assert_eq!(a.try_post([Wr::send(2, [a.slot(0).with_bad_keys()])]), Ok(()));
}

fn all_bits_of_an_id_come_back(rig: &Rig) {
    let (a, b) = rig.pair();
    let ids = [0, u64::MAX, 1 << 63, 1 << 32, 0x0123_4567_89ab_cdef, 7, 7];
    b.receive_all(ids.map(|id| Receive::new(!id, [])));
    a.post(ids.map(|id| Wr::send(id, [])));
    a.sends.expect_all(ids, SUCCESS);
    b.receives.expect_all(ids.map(|id| !id), SUCCESS);
}

fn a_long_list_runs_in_order(rig: &Rig) {
    const COUNT: u64 = 2000;
    let (a, b) = rig.pair_with(Setup { depth: 2000, cq_entries: 2000, ..Setup::default() });
    let sent = a.at(0..8 * COUNT as usize).fill(1);
    b.receive_all((0..COUNT).map(|id| Receive::new(id, [b.slot(id)])));
    a.post((0..COUNT).map(|id| {
        let wr = Wr::send(id, [a.slot(id)]);
        if id % 3 == 0 { wr.inline() } else { wr }
    }));
    b.receives.expect_all(0..COUNT, SUCCESS);
    a.sends.expect_all(0..COUNT, SUCCESS);
    b.at(0..sent.len()).expect(&sent);
}
