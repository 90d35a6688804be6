//! Completion queues: what they yield, and how much they hold.

use std::mem::MaybeUninit;

use verbring_fixture::{End, Receive, Rig, Setup, Wr, mirror, wait_for};
use verbring_guest::verbs::qp_state::{ERR, RTS};
use verbring_guest::verbs::wc_status::{SUCCESS, WR_FLUSH_ERR};

cases![
    an_empty_queue_yields_nothing_however_often_it_is_polled,
    only_signalled_sends_complete,
    signal_all_overrides_the_request,
    a_poll_takes_no_more_than_it_has_room_for,
    a_shared_queue_keeps_each_order,
    a_shared_queue_tells_flushed_sends_from_flushed_receives,
    a_queue_holds_its_capacity,
    an_overrun_is_reported_and_leaves_no_gap,
    a_full_queue_stops_neither_control_verbs_nor_other_queues,
];

fn an_empty_queue_yields_nothing_however_often_it_is_polled(rig: &Rig) {
    let (a, _b) = rig.pair();
    (0..200).for_each(|_| assert_eq!(a.sends.poll(), Ok(None)));
}

fn only_signalled_sends_complete(rig: &Rig) {
    let (a, b) = rig.pair();
    let write = |id| Wr::write(id, [a.slot(0)], b.slot(0));
    a.post((0..32).map(|id| if id % 10 == 0 { write(id) } else { write(id).unsignalled() }));
    a.sends.expect_all([0, 10, 20, 30], SUCCESS);
    a.expect_no_completion();
}

fn signal_all_overrides_the_request(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup { signal_all: true, ..Setup::default() });
    a.post((0..5).map(|id| Wr::write(id, [a.slot(0)], b.slot(0)).unsignalled()));
    a.sends.expect_all(0..5, SUCCESS);
}

fn a_poll_takes_no_more_than_it_has_room_for(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup { depth: 200, ..Setup::default() });
    a.post((0..200).map(|id| Wr::write(id, [a.slot(0)], b.slot(0))));
    let (mut ids, mut rooms) = (Vec::new(), [0, 1, 7, 32, 33, 100].into_iter().cycle());
    wait_for("every completion", || {
        let mut room = vec![MaybeUninit::uninit(); rooms.next()?];
        ids.extend(a.sends.cq.poll(&mut room).unwrap().iter().map(|wc| wc.wr_id));
        (ids.len() >= 200).then_some(())
    });
    assert_eq!(ids, Vec::from_iter(0..200));
}

fn a_shared_queue_keeps_each_order(rig: &Rig) {
    let (a, b) = rig.unconnected(Setup::default());
    let pairs = [(); 5].map(|()| (a.sibling(), b.sibling()));
    pairs.iter().for_each(|(sender, receiver)| End::join(sender, receiver));
    for id in 0..20 {
        for (sender, receiver) in &pairs {
            receiver.receive(id, []);
            sender.post([Wr::send(id, [])]);
        }
    }
    let found: Vec<_> = (0..100).flat_map(|_| [a.sends.take(), b.receives.take()]).collect();
    assert!(found.iter().all(|wc| wc.status == SUCCESS));
    for (side, end) in pairs.iter().flat_map(|(sender, receiver)| [(0, sender), (1, receiver)]) {
        let own = found.iter().skip(side).step_by(2).filter(|wc| wc.qp_num == end.qp.number());
        assert_eq!(Vec::from_iter(own.map(|wc| wc.wr_id)), Vec::from_iter(0..20));
    }
}

fn a_shared_queue_tells_flushed_sends_from_flushed_receives(rig: &Rig) {
    let (a, _b) = rig.pair_with(Setup { depth: 4, one_cq: true, ..Setup::default() });
    a.enter(ERR);
    // Each round needs every slot of both queues back.
    for _ in 0..3 {
        a.post((0..4).map(|id| Wr::send(id, [])));
        a.receive_all((4..8).map(|id| Receive::new(id, [])));
        let mut found = [(); 8].map(|()| a.sends.take()).map(|wc| (wc.wr_id, wc.status));
        found.sort_by_key(|(id, _)| *id >= 4);
        assert_eq!(found, std::array::from_fn(|id| (id as u64, WR_FLUSH_ERR)));
    }
}

fn a_queue_holds_its_capacity(rig: &Rig) {
    for cq_entries in [1, 5, 1000] {
        let (a, b) = rig.pair_with(Setup { depth: 1024, cq_entries, ..Setup::default() });
        let capacity = a.sends.cq.capacity();
        assert!(capacity >= cq_entries);
        a.post((0..capacity.into()).map(|id| Wr::write(id, [a.slot(0)], b.slot(0))));
        assert_eq!(a.state(), RTS);
        a.sends.expect_all(0..capacity.into(), SUCCESS);
        a.expect_no_completion();
    }
}

fn an_overrun_is_reported_and_leaves_no_gap(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup { depth: 512, cq_entries: 4, ..Setup::default() });
    for ids in (0..128).map(|list| 4 * list..4 * list + 4) {
        a.post(ids.map(|id| Wr::write(id, [a.slot(0)], b.slot(0))));
    }
    a.qp.query().unwrap();
    a.give_time();
    let mut ids = 0..512;
    // One step, since it is a matter of timing how many come.
    mirror::in_step(|| {
        while let Ok(wc) = wait_for("the overrun", || a.sends.poll().transpose()) {
            assert_eq!((Some(wc.wr_id), wc.status), (ids.next(), SUCCESS));
        }
    });
    assert!(a.sends.poll().is_err(), "the queue came back to life");
    assert_eq!([a.qp.destroy(), a.sends.cq.destroy()], [Ok(()); 2]);
}

fn a_full_queue_stops_neither_control_verbs_nor_other_queues(rig: &Rig) {
    // A queue this large gets a ring with no spare slots.
    let (a, b) = rig.pair_with(Setup { depth: 1100, cq_entries: 1024, ..Setup::default() });
    for ids in [0..1024, 1024..1100] {
        a.post(ids.map(|id| Wr::write(id, [a.slot(0)], b.slot(0))));
        a.qp.query().unwrap();
    }
    a.register(0..8, 0).destroy().unwrap();
    let (c, d) = rig.pair();
    c.post([Wr::write(1, [c.slot(0)], d.slot(0))]);
    c.sends.expect(1, SUCCESS);
    a.enter(ERR);
    for id in 0..1024 {
        // A real adapter may still have been at work.
        let wc = a.sends.take();
        let was_cut_short = wc.status == WR_FLUSH_ERR && crate::adapters::is_real();
        assert!(wc.wr_id == id && (wc.status == SUCCESS || was_cut_short), "{wc:?}");
    }
}
