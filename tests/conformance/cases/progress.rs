//! Work goes on while the program makes no call.

use std::thread;

use verbring_fixture::{End, Rig, Setup, Wr, pattern};
use verbring_guest::verbs::wc_status::SUCCESS;

cases![
    a_write_is_whole_once_its_last_byte_shows,
    a_send_lands_with_no_poll_at_either_end,
    a_read_lands_with_no_poll,
    a_waiting_send_is_retried_with_no_poll,
    a_waiting_queue_pair_stalls_no_other,
    writes_alone_carry_a_conversation,
];

fn a_write_is_whole_once_its_last_byte_shows(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup { memory: 1 << 18, ..Setup::default() });
    for (id, len) in (0..).zip([1, 8, 63, 4096, 100_001, 1 << 18].repeat(3)) {
        b.at(0..len).set(&vec![0; len]);
        let sent = a.at(0..len).fill(id);
        a.post([Wr::write(id, [a.at(0..len)], b.at(0..len)).unsignalled()]);
        b.at(0..len).watch_for(&sent);
    }
}

fn a_send_lands_with_no_poll_at_either_end(rig: &Rig) {
    let (a, b) = rig.pair();
    let sent = a.at(0..1).fill(1);
    b.receive(1, [b.at(0..1)]);
    a.post([Wr::send(2, [a.at(0..1)])]);
    b.at(0..1).watch_for(&sent);
}

fn a_read_lands_with_no_poll(rig: &Rig) {
    let (a, b) = rig.pair();
    let stored = b.at(0..1).fill(1);
    a.post([Wr::read(1, [a.at(0..1)], b.at(0..1))]);
    a.at(0..1).watch_for(&stored);
}

fn a_waiting_send_is_retried_with_no_poll(rig: &Rig) {
    let (a, b) = rig.pair();
    let sent = a.slot(0).fill(1);
    a.post([Wr::send(1, []), Wr::write(2, [a.slot(0)], b.slot(0))]);
    a.expect_no_completion();
    b.receive(3, []);
    b.slot(0).watch_for(&sent);
}

fn a_waiting_queue_pair_stalls_no_other(rig: &Rig) {
    let (a, b) = rig.pair();
    let (stuck, unready) = (a.sibling(), b.sibling());
    End::join(&stuck, &unready);
    stuck.post((100..164).map(|id| Wr::send(id, [])));
    for id in 0..10 {
        b.receive(id, []);
        a.post([Wr::send(id, [])]);
        a.sends.expect(id, SUCCESS);
    }
}

fn writes_alone_carry_a_conversation(rig: &Rig) {
    const ROUNDS: u8 = 50;
    let (a, b) = rig.pair();
    let message = |round: u8| [pattern(round.into(), 199), vec![round]].concat();
    let say = |from: &End, to: &End, round| {
        from.at(0..200).set(&message(round));
        from.post([Wr::write(0, [from.at(0..200)], to.at(200..400)).unsignalled()]);
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            for round in 1..=ROUNDS {
                b.at(200..400).watch_for(&message(round));
                say(&b, &a, round);
            }
        });
        for round in 1..=ROUNDS {
            say(&a, &b, round);
            a.at(200..400).watch_for(&message(round));
        }
    });
}
