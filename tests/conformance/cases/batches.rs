//! Lists that are posted whole or not at all, as by `ibv_wr_complete`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use verbring_fixture::{Rig, Setup, Wr};
use verbring_guest::Errno;
use verbring_guest::verbs::mw_type::TYPE_1;
use verbring_guest::verbs::qp_type::UD;
use verbring_guest::verbs::wc_status::SUCCESS;

use super::windows::binding;

cases![
    an_invalid_member_stops_the_whole_batch,
    a_member_whose_object_is_gone_stops_the_whole_batch,
    a_batch_needs_room_for_every_member,
    a_batch_needs_a_queue_pair_that_may_send,
    a_bind_from_another_thread_stays_out_of_a_batch,
];

/// More requests than one exit carries.
const LONG: u64 = 600;

fn deep(depth: u64) -> Setup {
    Setup { depth: depth as u32, cq_entries: depth as u32, inline: 0, ..Setup::default() }
}

fn an_invalid_member_stops_the_whole_batch(rig: &Rig) {
    let (a, b) = rig.pair_with(deep(LONG + 1));
    a.slot(0).fill(1);
    let write = |id| Wr::write(id, [a.slot(0)], b.slot(0));
    for (count, invalid) in
        [(2, Wr::send(0, [a.slot(0); 5])), (LONG, Wr::send(0, [a.at(0..2000)]).inline())]
    {
        assert_eq!(a.post_all((0..count).map(write).chain([invalid])), Err(Errno::EINVAL));
    }
    a.expect_no_completion();
    b.slot(0).expect_untouched();
    assert_eq!(a.post_all((0..=LONG).map(write)), Ok(()));
    a.sends.expect_all(0..=LONG, SUCCESS);
}

fn a_member_whose_object_is_gone_stops_the_whole_batch(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    let paths = [a.path_to(&b), a.path_to(&b)];
    paths[1].ah.destroy().unwrap();
    assert_eq!(
        a.post_all(paths.iter().map(|path| Wr::send(1, []).along(path))),
        Err(Errno::EINVAL)
    );
    a.expect_no_completion();
}

fn a_batch_needs_room_for_every_member(rig: &Rig) {
    for depth in [3, LONG] {
        let (a, b) = rig.pair_with(Setup { cq_entries: 4 * LONG as u32, ..deep(depth) });
        let depth = a.qp.cap().max_send_wr.into();
        let batch = || (1..=depth).map(|id| Wr::write(id, [a.slot(0)], b.slot(0)));
        a.post([Wr::write(0, [], b.slot(0))]);
        assert_eq!(a.post_all(batch()), Err(Errno::ENOMEM));
        a.sends.expect(0, SUCCESS);
        a.expect_no_completion();
        assert_eq!(a.post_all(batch()), Ok(()));
        a.sends.expect_all(1..=depth, SUCCESS);
    }
}

fn a_batch_needs_a_queue_pair_that_may_send(rig: &Rig) {
    let (a, b) = rig.unconnected(Setup::default());
    a.initialise();
    a.start_receiving(b.address());
    assert_eq!(a.post_all([1, 2].map(|id| Wr::write(id, [], b.slot(0)))), Err(Errno::EINVAL));
    a.start_sending();
    a.expect_no_completion();
}

fn a_bind_from_another_thread_stays_out_of_a_batch(rig: &Rig) {
    const BINDS: u64 = 10_000;
    let (a, b) = rig.pair_with(deep(4 * LONG + BINDS));
    let (window, posted) = (a.pd.alloc_mw(TYPE_1).unwrap(), AtomicBool::new(false));
    let bind = || a.qp.bind_mw(&window, None, binding(a.at(0..0), 0)).unwrap();
    let batch: Vec<_> = (1..=4 * LONG).map(|id| Wr::write(id, [], b.slot(0))).collect();
    thread::scope(|scope| {
        scope.spawn(|| (0..BINDS).take_while(|_| !posted.load(Relaxed)).for_each(|_| bind()));
        a.sends.expect(0, SUCCESS);
        a.post_all(batch).unwrap();
        posted.store(true, Relaxed);
    });
    while a.sends.take().wr_id == 0 {}
    a.sends.expect_all(2..=4 * LONG, SUCCESS);
}
