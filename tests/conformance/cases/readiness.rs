//! Receivers that are not ready, and the promise that one who has posted is.

use std::sync::mpsc;
use std::thread;

use verbring_fixture::{End, PREFIX, Rig, Setup, Wr};
use verbring_guest::verbs::qp_state::{ERR, RTS};
use verbring_guest::verbs::qp_type::{RC, UC, UD};
use verbring_guest::verbs::wc_status::{RNR_RETRY_EXC_ERR, SUCCESS, WR_FLUSH_ERR};

cases![
    a_send_with_no_receive_fails_once_its_retries_are_spent,
    a_send_that_retries_for_ever_waits_for_a_receive,
    a_receive_is_ready_for_a_go_ahead_on_its_queue_pair,
    a_receive_is_ready_for_a_go_ahead_on_another_queue_pair,
    a_receive_is_ready_for_a_go_ahead_outside_the_verbs,
    receives_posted_in_init_are_ready_in_rtr,
];

const ROUNDS: u64 = 40;

/// One receive at a time, and no second chance.
fn unforgiving() -> Setup {
    Setup { depth: 1, rnr_retry: 0, ..Setup::default() }
}

/// Every kind of pair that loses a message, or fails, when its receive is not ready.
fn unforgiving_pairs(rig: &Rig) -> impl Iterator<Item = (End, End)> {
    let kinds = [(RC, false), (UC, false), (UD, false), (RC, true)].into_iter();
    kinds.map(|(kind, shared)| rig.pair_with(Setup { kind, shared, ..unforgiving() }))
}

fn a_send_with_no_receive_fails_once_its_retries_are_spent(rig: &Rig) {
    for rnr_retry in [0, 1, 6] {
        let (a, b) = rig.pair_with(Setup { rnr_retry, ..Setup::default() });
        a.post([Wr::send(1, [a.slot(0)]), Wr::send(2, [])]);
        a.sends.expect(1, RNR_RETRY_EXC_ERR);
        a.sends.expect(2, WR_FLUSH_ERR);
        a.expect_failed(ERR);
        assert_eq!(b.state(), RTS);
    }
}

fn a_send_that_retries_for_ever_waits_for_a_receive(rig: &Rig) {
    let (a, b) = rig.pair();
    let sent = a.at(0..3000).fill(1);
    a.post([Wr::send(1, [a.at(0..3000)]), Wr::write(2, [a.slot(0)], b.slot(1000))]);
    a.expect_no_completion();
    b.slot(1000).expect_untouched();
    b.receive(3, [b.at(0..3000)]);
    b.receives.expect(3, SUCCESS);
    b.at(0..3000).expect(&sent);
    a.sends.expect_all([1, 2], SUCCESS);
}

/// Has `b` post a receive and give `go_ahead`, on which another thread sends at once.
fn converse((a, b): (&End, &End), go_ahead: impl Fn(u64), await_go_ahead: impl FnMut(u64) + Send) {
    let path = (a.setup.kind == UD).then(|| a.path_to(b));
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut await_go_ahead = await_go_ahead;
            for round in 0..ROUNDS {
                await_go_ahead(round);
                a.post([path.iter().fold(Wr::send(round, [a.slot(1)]), Wr::along)]);
                a.sends.expect(round, SUCCESS);
            }
        });
        for round in 0..ROUNDS {
            b.receive(round, [b.at(8..16 + PREFIX)]);
            go_ahead(round);
            b.receives.expect(round, SUCCESS);
        }
    });
}

/// The go-ahead is a write from `from` to `to`.
fn converse_by_writes(pair: (&End, &End), from: &End, to: &End) {
    let go_ahead = |round| {
        from.at(0..1).set(&[round as u8 + 1]);
        from.post([Wr::write(round, [from.at(0..1)], to.at(0..1))]);
        from.sends.expect(round, SUCCESS);
    };
    converse(pair, go_ahead, |round| to.at(0..1).watch_for(&[round as u8 + 1]));
}

fn converse_by_datagrams(a: &End, b: &End) {
    let back = b.path_to(a);
    let go_ahead = |round| {
        b.post([Wr::send(round, []).along(&back)]);
        b.sends.expect(round, SUCCESS);
    };
    a.receive(0, [a.at(64..64 + PREFIX)]);
    converse((a, b), go_ahead, |round| {
        a.receives.expect(round, SUCCESS);
        a.receive(round + 1, [a.at(64..64 + PREFIX)]);
    });
}

fn a_receive_is_ready_for_a_go_ahead_on_its_queue_pair(rig: &Rig) {
    for (a, b) in unforgiving_pairs(rig) {
        if a.setup.kind == UD {
            converse_by_datagrams(&a, &b);
        } else {
            converse_by_writes((&a, &b), &b, &a);
        }
    }
}

fn a_receive_is_ready_for_a_go_ahead_on_another_queue_pair(rig: &Rig) {
    for (a, b) in unforgiving_pairs(rig) {
        // Made in this order, so that two workers get one of `b`'s queue pairs each.
        let (from, to) = (b.cousin(RC), a.cousin(RC));
        End::join(&from, &to);
        converse_by_writes((&a, &b), &from, &to);
    }
}

fn a_receive_is_ready_for_a_go_ahead_outside_the_verbs(rig: &Rig) {
    for (a, b) in unforgiving_pairs(rig) {
        let (tell, told) = mpsc::channel();
        let hear = move |round| assert_eq!(told.recv(), Ok(round));
        converse((&a, &b), move |round| tell.send(round).unwrap(), hear);
    }
}

fn receives_posted_in_init_are_ready_in_rtr(rig: &Rig) {
    let (a, b) = rig.unconnected(unforgiving());
    a.connect(b.address());
    b.initialise();
    b.receive(1, []);
    b.start_receiving(a.address());
    a.post([Wr::send(2, [])]);
    a.sends.expect(2, SUCCESS);
    b.receives.expect(1, SUCCESS);
}
