//! Destroying things, in use or not.

use verbring_fixture::{ALL_RIGHTS, End, Receive, Rig, Setup, Wr};
use verbring_guest::Errno;
use verbring_guest::verbs::wc_status::{LOC_PROT_ERR, REM_ACCESS_ERR, REM_OP_ERR, SUCCESS};

cases![
    what_is_in_use_is_busy_and_stays_usable,
    a_destroyed_object_refuses_its_verbs,
    a_destroyed_queue_pair_leaves_no_completion_and_takes_no_other,
    a_successor_inherits_nothing,
    deregistration_comes_after_earlier_posts,
    a_deregistered_key_stays_bad_when_the_memory_is_registered_again,
    a_waiting_send_fails_when_its_region_goes,
    a_waiting_receive_fails_when_its_region_goes,
    closing_submits_and_then_destroys_everything,
];

fn what_is_in_use_is_busy_and_stays_usable(rig: &Rig) {
    let (a, b) = rig.pair();
    let destroy = || [a.sends.cq.destroy(), a.receives.cq.destroy(), a.pd.destroy()];
    assert_eq!(destroy(), [Err(Errno::EBUSY); 3]);
    a.post([Wr::write(1, [a.slot(0)], b.slot(0))]);
    a.sends.expect(1, SUCCESS);
    a.qp.destroy().unwrap();
    assert_eq!(destroy(), [Ok(()), Ok(()), Err(Errno::EBUSY)]);
    assert_eq!([a.region.destroy(), a.pd.destroy()], [Ok(()); 2]);
}

fn a_destroyed_object_refuses_its_verbs(rig: &Rig) {
    let (a, _b) = rig.pair();
    assert_eq!([a.qp.destroy(), a.region.destroy(), a.pd.destroy()], [Ok(()); 3]);
    assert_eq!([a.qp.destroy(), a.region.destroy(), a.pd.destroy()], [Err(Errno::EINVAL); 3]);
    assert_eq!(a.try_post([Wr::send(1, [])]), Err((0, Errno::EINVAL)));
    assert_eq!(a.try_receive([Receive::new(1, [])]), Err((0, Errno::EINVAL)));
    assert_eq!(a.qp.query().err(), Some(Errno::EINVAL));
    assert_eq!(a.try_register(&a.pd, 0..8, 0, 0).err(), Some(Errno::EINVAL));
}

fn a_destroyed_queue_pair_leaves_no_completion_and_takes_no_other(rig: &Rig) {
    let (a, b) = rig.pair();
    let (doomed, peer) = (a.sibling(), b.sibling());
    End::join(&doomed, &peer);
    for id in 0..20 {
        doomed.post([Wr::write(100 + id, [a.slot(0)], b.slot(0))]);
        a.post([Wr::write(id, [a.slot(0)], b.slot(0))]);
    }
    doomed.qp.destroy().unwrap();
    a.sends.expect_all(0..20, SUCCESS);
    a.expect_no_completion();
}

fn a_successor_inherits_nothing(rig: &Rig) {
    let (a, b) = rig.unconnected(Setup { depth: 8, cq_entries: 8, ..Setup::default() });
    for round in 0..20 {
        let (sender, receiver) = (a.sibling(), b.sibling());
        End::join(&sender, &receiver);
        let ids = 8 * round..8 * round + 8;
        let sent = a.slot(0).fill(round);
        receiver.receive_all(ids.clone().map(|id| Receive::new(id, [b.slot(id)])));
        sender.post(ids.take(4).map(|id| Wr::send(id, [a.slot(0)]).inline()));
        assert_eq!(a.sends.expect(8 * round, SUCCESS).qp_num, sender.qp.number());
        assert_eq!(b.receives.expect(8 * round, SUCCESS).qp_num, receiver.qp.number());
        b.slot(8 * round).expect(&sent);
    }
    (0..20).for_each(|round| b.at(64 * round + 32..64 * round + 64).expect_untouched());
}

fn deregistration_comes_after_earlier_posts(rig: &Rig) {
    let (a, b) = rig.pair();
    for id in 0..20 {
        let (region, sent) = (a.register(0..8, 0), a.slot(0).fill(id));
        a.post([Wr::write(id, [a.slot(0).under(&region)], b.slot(0))]);
        region.destroy().unwrap();
        a.slot(0).set(&[0; 8]);
        a.sends.expect(id, SUCCESS);
        b.slot(0).expect(&sent);
    }
}

fn a_deregistered_key_stays_bad_when_the_memory_is_registered_again(rig: &Rig) {
    let (a, b) = rig.pair();
    let old = b.register(0..8, ALL_RIGHTS);
    let write = Wr::write(1, [a.slot(0)], b.slot(0).under(&old));
    a.post([write.clone()]);
    a.sends.expect(1, SUCCESS);
    old.destroy().unwrap();
    let _new = b.register(0..8, ALL_RIGHTS);
    a.slot(0).fill(1);
    a.post([write]);
    a.sends.expect(1, REM_ACCESS_ERR);
    b.slot(0).expect_untouched();
}

fn a_waiting_send_fails_when_its_region_goes(rig: &Rig) {
    /// A shorter one may have left whole, and still be on its way when the receive is posted.
    const LEN: usize = 20_000;
    let (a, b) = rig.pair();
    let region = a.register(0..LEN, 0);
    a.post([Wr::send(1, [a.at(0..LEN).under(&region)])]);
    region.destroy().unwrap();
    a.at(0..LEN).fill(1);
    b.receive(2, [b.at(0..LEN)]);
    a.sends.expect(1, LOC_PROT_ERR);
    b.at(0..LEN).expect_untouched();
}

fn a_waiting_receive_fails_when_its_region_goes(rig: &Rig) {
    let (a, b) = rig.pair();
    let region = b.register(0..8, ALL_RIGHTS);
    b.receive(1, [b.slot(0).under(&region)]);
    region.destroy().unwrap();
    a.slot(0).fill(1);
    a.post([Wr::send(2, [a.slot(0)])]);
    b.receives.expect(1, LOC_PROT_ERR);
    a.sends.expect(2, REM_OP_ERR);
    b.slot(0).expect_untouched();
}

fn closing_submits_and_then_destroys_everything(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::with_silent_peer());
    let sent = a.slot(0).fill(1);
    a.post([Wr::write(1, [a.slot(0)], b.slot(0))]);
    a.give_time();
    a.context.destroy().unwrap();
    b.slot(0).expect(&sent);
    assert_eq!([a.qp.destroy(), a.pd.destroy(), a.context.destroy()], [Err(Errno::EINVAL); 3]);
    b.post([Wr::write(2, [b.slot(0)], a.slot(1))]);
    assert_ne!(b.sends.take().status, SUCCESS);
    a.slot(1).expect_untouched();
}
