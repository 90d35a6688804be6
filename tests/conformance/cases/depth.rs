//! When a queue is full, and when its slots come back.

use verbring_fixture::{End, Receive, Rig, Setup, Wr};
use verbring_guest::Errno;
use verbring_guest::verbs::wc_status::SUCCESS;

cases![
    send_slots_come_back_when_a_later_completion_is_polled,
    a_completion_frees_no_later_slot,
    receive_slots_come_back_when_polled,
    a_list_is_accepted_as_far_as_it_fits,
    the_whole_depth_holds_the_largest_requests,
    depth_zero_accepts_nothing,
    depth_one_carries_a_conversation,
];

const FULL: Result<(), (usize, Errno)> = Err((0, Errno::ENOMEM));

fn of_depth(depth: u32) -> Setup {
    Setup { depth, ..Setup::default() }
}

fn send_slots_come_back_when_a_later_completion_is_polled(rig: &Rig) {
    let (a, b) = rig.pair_with(of_depth(10));
    let depth = a.qp.cap().max_send_wr.into();
    let write = |id| Wr::write(id, [a.slot(0)], b.slot(id));
    for round in 0..3 {
        let sent = a.slot(0).fill(round);
        b.slot(depth).set(&[0; 8]);
        (1..depth).for_each(|id| a.post([write(id).unsignalled()]));
        a.post([write(depth)]);
        b.slot(depth).watch_for(&sent);
        assert_eq!(a.try_post([write(0)]), FULL);
        a.sends.expect(depth, SUCCESS);
    }
}

fn a_completion_frees_no_later_slot(rig: &Rig) {
    let (a, b) = rig.pair_with(of_depth(8));
    let depth = a.qp.cap().max_send_wr.into();
    let write = |id| Wr::write(id, [a.slot(0)], b.slot(0));
    a.post((0..depth).map(|id| if id == 2 { write(id) } else { write(id).unsignalled() }));
    a.sends.expect(2, SUCCESS);
    assert_eq!(a.try_post((0..4).map(write)), Err((3, Errno::ENOMEM)));
}

fn receive_slots_come_back_when_polled(rig: &Rig) {
    let (a, b) = rig.pair_with(of_depth(5));
    b.receive_all((0..b.qp.cap().max_recv_wr.into()).map(|id| Receive::new(id, [])));
    a.post([Wr::send(0, []), Wr::send(1, [])]);
    a.sends.expect_all(0..2, SUCCESS);
    assert_eq!(b.try_receive([Receive::new(9, [])]), FULL);
    b.receives.expect(0, SUCCESS);
    assert_eq!(b.try_receive(vec![Receive::new(9, []); 2]), Err((1, Errno::ENOMEM)));
}

fn a_list_is_accepted_as_far_as_it_fits(rig: &Rig) {
    let (a, b) = rig.pair_with(of_depth(37));
    let depth = u64::from(a.qp.cap().max_send_wr);
    let list = (0..depth + 40).map(|id| Wr::write(id, [a.slot(0)], b.slot(0)));
    assert_eq!(a.try_post(list), Err((depth as usize, Errno::ENOMEM)));
    a.sends.expect_all(0..depth, SUCCESS);
    a.expect_no_completion();
}

fn the_whole_depth_holds_the_largest_requests(rig: &Rig) {
    let inline = rig.most_inline();
    let (a, b) = rig.pair_with(Setup { inline, sges: 32, ..of_depth(200) });
    let (len, piece) = (inline as usize, inline as usize / 32);
    let sent = a.at(0..len).fill(1);
    // With no receive posted, none of them can leave.
    a.post((0..200).map(|id| Wr::send(id, [a.at(0..len)]).inline()));
    let pieces = || (0..32).map(|index| b.at(piece * index..piece * (index + 1)));
    b.receive_all((0..200).map(|id| Receive::new(id, pieces())));
    a.sends.expect_all(0..200, SUCCESS);
    b.receives.expect_all(0..200, SUCCESS);
    b.at(0..len).expect(&sent);
}

fn depth_zero_accepts_nothing(rig: &Rig) {
    let (a, _) = rig.unconnected(Setup::default());
    let (_, b) = rig.unconnected(of_depth(0));
    End::join(&a, &b);
    assert_eq!((b.qp.cap().max_send_wr, b.qp.cap().max_recv_wr), (0, 0));
    assert_eq!((b.try_post([Wr::send(1, [])]), b.try_receive([Receive::new(1, [])])), (FULL, FULL));
    let stored = b.slot(0).fill(1);
    a.post([Wr::read(2, [a.slot(0)], b.slot(0))]);
    a.sends.expect(2, SUCCESS);
    a.slot(0).expect(&stored);
}

fn depth_one_carries_a_conversation(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup { cq_entries: 1, ..of_depth(1) });
    for (id, (from, to)) in (0..40).zip([(&a, &b), (&b, &a)].into_iter().cycle()) {
        let sent = from.slot(0).fill(id);
        to.receive(id, [to.slot(1)]);
        from.post([Wr::send(id, [from.slot(0)])]);
        if from.qp.cap().max_send_wr == 1 {
            assert_eq!(from.try_post([Wr::send(99, [])]), FULL);
        }
        to.receives.expect(id, SUCCESS);
        to.slot(1).expect(&sent);
        from.sends.expect(id, SUCCESS);
    }
}
