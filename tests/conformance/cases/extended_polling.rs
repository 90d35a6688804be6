//! Extended completion queues.

use verbring_fixture::{End, Rig, Setup, Wr};
use verbring_guest::Errno;
use verbring_guest::raw::CqInit;
use verbring_guest::verbs::values_mask::RAW_CLOCK;
use verbring_guest::verbs::wc_status::SUCCESS;
use verbring_guest::verbs::{ibv_values_ex, wc_fields};

cases![
    a_timestamp_lies_between_two_readings_of_the_clock,
    both_polls_serve_one_queue,
    a_field_that_the_adapter_lacks_is_refused,
];

fn stamped() -> Setup {
    Setup { fields: wc_fields::TIMESTAMP, ..Setup::default() }
}

fn clock(end: &End) -> u64 {
    let asked = ibv_values_ex { comp_mask: RAW_CLOCK, ..Default::default() };
    let told = end.context.query_values(asked).unwrap();
    assert_eq!(told.comp_mask, RAW_CLOCK);
    told.raw_clock[0] * 1_000_000_000 + told.raw_clock[1]
}

fn a_timestamp_lies_between_two_readings_of_the_clock(rig: &Rig) {
    let (a, b) = rig.pair_with(stamped());
    let before = [&a, &b].map(clock);
    b.receive(1, []);
    a.post([Wr::send(2, [])]);
    for (end, queue, before) in [(&a, &a.sends, before[0]), (&b, &b.receives, before[1])] {
        let times = [before, queue.take_extended().timestamp, clock(end)];
        assert!(times.is_sorted(), "{times:?}");
    }
}

fn both_polls_serve_one_queue(rig: &Rig) {
    let (a, b) = rig.pair_with(stamped());
    (0..3).for_each(|id| b.receive(id, [b.slot(0)]));
    a.post((0..3).map(|id| Wr::send(id, [a.slot(0)]).with_immediate(7)));
    let first = b.receives.take_extended();
    let mut second = b.receives.expect(1, SUCCESS);
    let third = b.receives.take_extended();
    second.wr_id = 0;
    assert_eq!((first.wc, third.wc.wr_id), (second, 2));
    assert!(first.timestamp <= third.timestamp);
}

fn a_field_that_the_adapter_lacks_is_refused(rig: &Rig) {
    let (context, mut init) = (rig.device().open().unwrap(), CqInit::default());
    for fields in [wc_fields::CVLAN, wc_fields::FLOW_TAG, 1 << 20] {
        (init.entries, init.fields) = (1, fields.into());
        assert_eq!(context.create_cq_with(&init).err(), Some(Errno::EOPNOTSUPP));
    }
}
