//! Shared receive queues.

use verbring_fixture::{End, PREFIX, Receive, Rig, Setup, Wr};
use verbring_guest::Errno;
use verbring_guest::verbs::event_type::{QP_LAST_WQE_REACHED, SRQ_LIMIT_REACHED};
use verbring_guest::verbs::qp_state::{ERR, RESET};
use verbring_guest::verbs::qp_type::{RC, UC, UD};
use verbring_guest::verbs::wc_status::{LOC_PROT_ERR, REM_OP_ERR, SUCCESS};
use verbring_guest::verbs::{ibv_srq_attr, srq_attr_mask};

cases![
    queue_pairs_of_every_type_take_receives_in_turn,
    slots_come_back_in_the_order_of_polling,
    a_full_queue_or_a_long_list_is_refused,
    a_send_waits_for_an_empty_queue,
    a_queue_pair_on_it_has_no_receive_queue,
    a_key_is_checked_only_when_a_message_comes,
    the_limit_fires_once_when_it_is_passed,
    a_refill_comes_before_the_arming,
    the_last_receive_is_reported_after_its_completion,
    unpolled_slots_come_back_when_their_queue_pair_is_reset_or_destroyed,
    a_queue_in_use_is_busy_and_keeps_its_size,
];

fn sharing(depth: u32) -> Setup {
    Setup { depth, shared: true, ..Setup::default() }
}

/// One more connection to the shared queue of `b`, with completion queues of its own.
fn another(a: &End, b: &End, kind: u32) -> (End, End) {
    let (c, d) = (a.cousin(kind), b.cousin(kind));
    End::join(&c, &d);
    (c, d)
}

fn empty(ids: impl IntoIterator<Item = u64>) -> impl Iterator<Item = Receive<'static>> {
    ids.into_iter().map(|id| Receive::new(id, []))
}

fn send(from: &End, count: u64) {
    from.post((0..count).map(|id| Wr::send(id, [])));
    from.sends.expect_all(0..count, SUCCESS);
}

#[track_caller]
fn expect_room(end: &End, slots: u64) {
    let slots = slots + u64::from(end.srq().cap().0 - end.setup.depth);
    assert_eq!(end.try_receive(empty(100..=100 + slots)), Err((slots as usize, Errno::ENOMEM)));
}

fn set_limit(end: &End, srq_limit: u32) -> Result<(), Errno> {
    end.srq().modify(&ibv_srq_attr { srq_limit, ..Default::default() }, srq_attr_mask::LIMIT)
}

fn queue_pairs_of_every_type_take_receives_in_turn(rig: &Rig) {
    let (a, b) = rig.unconnected(sharing(8));
    let buffer = |id: u64| b.at(id as usize * 2000..(id as usize + 1) * 2000);
    let pieces = |id| [buffer(id).at(0..100), buffer(id).at(100..2000)];
    b.receive_all((0..3).map(|id| Receive::new(!id, pieces(id))));
    for (id, kind) in (0..).zip([RC, UC, UD]) {
        let ((c, d), sent) = (another(&a, &b, kind), a.at(0..1000).fill(id));
        let (path, start) = if kind == UD { (Some(c.path_to(&d)), PREFIX) } else { (None, 0) };
        c.post([path.iter().fold(Wr::send(9, [a.at(0..1000)]), Wr::along)]);
        assert_eq!(d.receives.expect(!id, SUCCESS).qp_num, d.qp.number());
        buffer(id).at(start..start + 1000).expect(&sent);
    }
}

fn slots_come_back_in_the_order_of_polling(rig: &Rig) {
    let (a, b) = rig.pair_with(sharing(4));
    let (c, d) = another(&a, &b, RC);
    b.receive_all(empty(0..4));
    send(&a, 1);
    for id in 1..20 {
        send(&c, 1);
        d.receives.expect(id, SUCCESS);
        b.receive(id + 3, []);
    }
    b.receives.expect(0, SUCCESS);
    expect_room(&b, 1);
}

fn a_full_queue_or_a_long_list_is_refused(rig: &Rig) {
    let (a, b) = rig.pair_with(sharing(3));
    let attr = b.srq().query().unwrap();
    assert_eq!([(attr.max_wr, attr.max_sge), b.srq().cap()], [(3, 4); 2]);
    let list = [Receive::new(0, [b.slot(0); 4]), Receive::new(1, [b.slot(0); 5])];
    assert_eq!(b.try_receive(list), Err((1, Errno::EINVAL)));
    expect_room(&b, 2);
    send(&a, 2);
    b.receives.expect_all([0, 100], SUCCESS);
    expect_room(&b, 2);
}

fn a_send_waits_for_an_empty_queue(rig: &Rig) {
    let (a, b) = rig.pair_with(sharing(1));
    a.post([Wr::send(1, [])]);
    a.expect_no_completion();
    b.receive(2, []);
    a.sends.expect(1, SUCCESS);
    b.receives.expect(2, SUCCESS);
}

fn a_queue_pair_on_it_has_no_receive_queue(rig: &Rig) {
    let (_a, b) = rig.pair_with(sharing(4));
    assert_eq!(b.try_receive_on(None, empty([1])), Err((0, Errno::EINVAL)));
    assert_eq!(b.qp.cap().max_recv_wr, 0);
}

fn a_key_is_checked_only_when_a_message_comes(rig: &Rig) {
    let (a, b) = rig.pair_with(sharing(4));
    let (c, d) = another(&a, &b, RC);
    b.receive(1, [b.slot(0).with_bad_keys()]);
    b.receive(2, []);
    b.expect_no_completion();
    a.post([Wr::send(3, [a.slot(0)])]);
    b.receives.expect(1, LOC_PROT_ERR);
    a.sends.expect(3, REM_OP_ERR);
    if !b.has_soft_roce() {
        b.expect_event(QP_LAST_WQE_REACHED, b.qp.id());
    }
    send(&c, 1);
    d.receives.expect(2, SUCCESS);
    expect_room(&b, 4);
}

fn the_limit_fires_once_when_it_is_passed(rig: &Rig) {
    let (a, b) = rig.pair_with(sharing(8));
    b.receive_all(empty(0..8));
    let too_high = b.srq().cap().0 + 1;
    assert_eq!([set_limit(&b, too_high), set_limit(&b, 5)], [Err(Errno::EINVAL), Ok(())]);
    send(&a, 3);
    b.expect_no_event();
    assert_eq!(b.srq().query().unwrap().srq_limit, 5);
    send(&a, 1);
    b.expect_event(SRQ_LIMIT_REACHED, b.srq().id());
    assert_eq!(b.srq().query().unwrap().srq_limit, 0);
    send(&a, 2);
    b.expect_no_event();
}

fn a_refill_comes_before_the_arming(rig: &Rig) {
    let (a, b) = rig.pair_with(sharing(8));
    b.receive(0, []);
    b.srq().query().unwrap();
    b.receive_all(empty(1..8));
    set_limit(&b, 4).unwrap();
    send(&a, 4);
    b.expect_no_event();
}

fn the_last_receive_is_reported_after_its_completion(rig: &Rig) {
    let (a, b) = rig.pair_with(sharing(8));
    b.receive_all(empty(0..8));
    send(&a, 3);
    b.enter(ERR);
    b.expect_event(QP_LAST_WQE_REACHED, b.qp.id());
    (0..3).for_each(|id| assert_eq!(b.receives.poll().unwrap().map(|wc| wc.wr_id), Some(id)));
    b.enter(ERR);
    b.expect_no_event();
    b.expect_no_completion();
    expect_room(&b, 3);
}

fn unpolled_slots_come_back_when_their_queue_pair_is_reset_or_destroyed(rig: &Rig) {
    let endings: [fn(&End); 2] = [|end| end.enter(RESET), |end| end.qp.destroy().unwrap()];
    for ending in endings {
        let (a, b) = rig.pair_with(sharing(4));
        let (c, d) = (a.sibling(), b.sibling());
        End::join(&c, &d);
        b.receive_all(empty(0..4));
        [&a, &c, &a].into_iter().for_each(|sender| send(sender, 1));
        ending(&b);
        b.receive_all(empty(4..6));
        d.receives.expect(1, SUCCESS);
        d.expect_no_completion();
        expect_room(&b, 1);
    }
}

fn a_queue_in_use_is_busy_and_keeps_its_size(rig: &Rig) {
    let (a, b) = rig.pair_with(sharing(4));
    let larger = ibv_srq_attr { max_wr: 8, ..Default::default() };
    assert_eq!(b.srq().modify(&larger, srq_attr_mask::MAX_WR), Err(Errno::EINVAL));
    assert_eq!(b.srq().destroy(), Err(Errno::EBUSY));
    expect_room(&b, 4);
    set_limit(&b, 4).unwrap();
    send(&a, 1);
    assert_eq!([b.qp.destroy(), b.srq().destroy()], [Ok(()); 2]);
    b.expect_no_event();
    assert_eq!(b.try_receive(empty([1])), Err((0, Errno::EINVAL)));
}
