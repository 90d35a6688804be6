//! On the rings, no variant of posting or polling calls a verb by exit.

use std::sync::Arc;

use verbring_fixture::hca::Nobody;
use verbring_fixture::{PREFIX, Setup, Wr};
use verbring_guest::verbs::access::{MW_BIND, REMOTE_READ};
use verbring_guest::verbs::mw_type::{TYPE_1, TYPE_2};
use verbring_guest::verbs::qp_type::{UD, XRC_SEND};
use verbring_guest::verbs::wc_status::SUCCESS;
use verbring_guest::verbs::{ibv_mw_bind, wc_fields};
use verbring_inproc::Machine;

use crate::observed_rig;

tests![
    datagrams_to_a_shared_queue_call_no_verb,
    xrc_batches_and_extended_polls_call_no_verb,
    binds_and_invalidations_call_no_verb,
];

const ROUNDS: u64 = 500;

fn expect_no_verb(machine: &Machine, requests_per_round: u64, round: impl FnMut(u64)) {
    let before = machine.stats();
    (0..ROUNDS).for_each(round);
    let after = machine.stats();
    assert_eq!(after.verbs, before.verbs);
    assert_eq!(after.requests - before.requests, ROUNDS * requests_per_round);
}

fn datagrams_to_a_shared_queue_call_no_verb() {
    let (rig, machine) = observed_rig(Arc::new(Nobody), 1);
    let (a, b) = rig.pair_with(Setup { shared: true, ..Setup::of(UD) });
    let path = a.path_to(&b);
    expect_no_verb(&machine, 2, |id| {
        b.receive(id, [b.at(0..PREFIX + 8)]);
        a.post([Wr::send(id, [a.slot(0)]).along(&path)]);
        a.sends.expect(id, SUCCESS);
        b.receives.expect(id, SUCCESS);
    });
}

fn xrc_batches_and_extended_polls_call_no_verb() {
    let (rig, machine) = observed_rig(Arc::new(Nobody), 1);
    let (a, b) = rig.pair_with(Setup { fields: wc_fields::TIMESTAMP, ..Setup::of(XRC_SEND) });
    let number = b.srq().number().unwrap();
    expect_no_verb(&machine, 3, |id| {
        b.receive(id, []);
        let batch = [Wr::write(id, [a.slot(0)], b.slot(0)).unsignalled(), Wr::send(id, [])];
        a.post_all(batch.map(|request| request.for_queue(number))).unwrap();
        for queue in [&a.sends, &b.receives] {
            let wc = queue.take_extended().wc;
            assert_eq!((wc.wr_id, wc.status), (id, SUCCESS));
        }
    });
}

fn binds_and_invalidations_call_no_verb() {
    let (rig, machine) = observed_rig(Arc::new(Nobody), 1);
    let (a, _b) = rig.pair();
    let region = a.register(0..8, MW_BIND);
    let [first, second] = [TYPE_1, TYPE_2].map(|kind| a.pd.alloc_mw(kind).unwrap());
    let bind = ibv_mw_bind { bind_info: a.slot(0).binding(REMOTE_READ), ..Default::default() };
    expect_no_verb(&machine, 3, |id| {
        let key = second.rkey() ^ u32::from(id as u8);
        a.qp.bind_mw(&first, Some(&region), bind).unwrap();
        a.post([
            Wr::bind(id, &second, key, &region, a.slot(0), REMOTE_READ),
            Wr::invalidate(id, key),
        ]);
        a.sends.expect_all([id; 2], SUCCESS);
    });
}
