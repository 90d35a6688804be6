//! Resizing completion queues.

use std::ops::Range;
use std::thread;

use verbring_fixture::{End, Rig, Setup, Wr};
use verbring_guest::Errno;
use verbring_guest::verbs::wc_status::SUCCESS;

cases![
    growing_keeps_unpolled_entries_in_order,
    shrinking_stops_at_the_unpolled_entries,
    resizing_beside_traffic_loses_nothing,
];

fn complete(a: &End, b: &End, ids: Range<u64>) {
    a.post(ids.map(|id| Wr::write(id, [], b.slot(0))));
}

fn growing_keeps_unpolled_entries_in_order(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup { depth: 2000, cq_entries: 4, ..Setup::default() });
    let mut posted = 0;
    for entries in [4, 100, 2000] {
        a.sends.cq.resize(entries).unwrap();
        assert!(a.sends.cq.capacity() >= entries);
        complete(&a, &b, posted..entries.into());
        posted = entries.into();
    }
    a.expect_no_event();
    a.sends.expect_all(0..posted, SUCCESS);
    a.expect_no_completion();
}

fn shrinking_stops_at_the_unpolled_entries(rig: &Rig) {
    let (a, b) = rig.pair();
    let (cq, before) = (&a.sends.cq, a.sends.cq.capacity());
    let too_many = a.context.query_device().unwrap().max_cqe as u32 + 1;
    complete(&a, &b, 0..10);
    a.give_time();
    assert_eq!([9, 0, too_many].map(|entries| cq.resize(entries)), [Err(Errno::EINVAL); 3]);
    assert_eq!(cq.capacity(), before);
    a.sends.expect(0, SUCCESS);
    assert_eq!(cq.resize(9), Ok(()));
    assert!((9..16).contains(&cq.capacity()));
    a.sends.expect_all(1..10, SUCCESS);
    complete(&a, &b, 10..19);
    a.sends.expect_all(10..19, SUCCESS);
}

fn resizing_beside_traffic_loses_nothing(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup { cq_entries: 16, ..Setup::default() });
    thread::scope(|scope| {
        scope.spawn(|| (5..14).for_each(|power| a.sends.cq.resize(1 << power).unwrap()));
        for ids in (0..20).map(|round| 16 * round..16 * round + 16) {
            complete(&a, &b, ids.clone());
            a.sends.expect_all(ids, SUCCESS);
        }
    });
    a.expect_no_completion();
}
