//! Data that travels in the request.

use verbring_fixture::{Receive, Rig, Setup, Span, Wr, pattern};
use verbring_guest::Errno;
use verbring_guest::verbs::qp_state;
use verbring_guest::verbs::wc_status::SUCCESS;

cases![
    every_length_arrives,
    several_elements_are_joined,
    the_buffer_is_reusable_on_return_and_needs_no_key,
    too_much_is_refused_by_the_call,
    the_flag_means_nothing_on_a_read,
    requests_of_many_slots_survive_the_end_of_the_ring,
];

fn largest(rig: &Rig) -> Setup {
    Setup { inline: rig.most_inline(), ..Setup::default() }
}

fn every_length_arrives(rig: &Rig) {
    let (a, b) = rig.pair_with(largest(rig));
    let lengths: Vec<usize> = (1..=a.qp.cap().max_inline_data as usize).collect();
    for lengths in lengths.chunks(32) {
        let place = |len: usize| len % 32 * 1024..len % 32 * 1024 + len;
        lengths.iter().for_each(|&len| drop(a.at(place(len)).fill(len as u64)));
        b.receive_all(lengths.iter().map(|&len| Receive::new(len as u64, [b.at(place(len))])));
        a.post(lengths.iter().map(|&len| Wr::send(len as u64, [a.at(place(len))]).inline()));
        for &len in lengths {
            a.sends.expect(len as u64, SUCCESS);
            assert_eq!(b.receives.expect(len as u64, SUCCESS).byte_len as usize, len);
            b.at(place(len)).expect(&pattern(len as u64, len));
        }
    }
}

fn several_elements_are_joined(rig: &Rig) {
    let (a, b) = rig.pair();
    a.at(0..1000).fill(1);
    let list = [a.at(500..503), a.at(0..0), a.at(7..207), a.at(900..953)];
    a.post([Wr::write(1, list, b.at(0..256)).inline()]);
    a.sends.expect(1, SUCCESS);
    b.at(0..256).expect(&list.map(Span::get).concat());
}

fn the_buffer_is_reusable_on_return_and_needs_no_key(rig: &Rig) {
    let (a, b) = rig.pair();
    let mut on_the_stack = [0; 200];
    let buffer = Span::unregistered(&mut on_the_stack);
    // Nothing is sent in this state, so every request must have kept its own copy.
    a.enter(qp_state::SQD);
    for id in 0..16 {
        buffer.fill(id);
        a.post([Wr::send(id, [buffer]).inline()]);
    }
    buffer.fill(99);
    let place = |id: u64| b.at(id as usize * 200..id as usize * 200 + 200);
    b.receive_all((0..16).map(|id| Receive::new(id, [place(id)])));
    a.resume();
    b.receives.expect_all(0..16, SUCCESS);
    (0..16).for_each(|id| place(id).expect(&pattern(id, 200)));
}

fn too_much_is_refused_by_the_call(rig: &Rig) {
    let (a, b) = rig.pair();
    let most = a.qp.cap().max_inline_data as usize;
    for list in [[a.at(0..most + 1), a.at(0..0)], [a.at(0..most), a.at(0..1)], [a.at(0..32_768); 2]]
    {
        assert_eq!(a.try_post([Wr::write(1, list, b.slot(0)).inline()]), Err((0, Errno::EINVAL)));
    }
    a.expect_no_completion();
}

fn the_flag_means_nothing_on_a_read(rig: &Rig) {
    let (a, b) = rig.pair();
    let stored = b.slot(0).fill(1);
    a.post([Wr::read(1, [a.slot(0)], b.slot(0)).inline()]);
    a.sends.expect(1, SUCCESS);
    a.slot(0).expect(&stored);
}

fn requests_of_many_slots_survive_the_end_of_the_ring(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup { depth: 3, sges: 16, ..largest(rig) });
    // Sizes with no common period, so that the end of the rings falls everywhere in a request.
    for round in 0..100 {
        let len = |id: u64| 1 + (round * 389 + id as usize * 211) % a.setup.inline as usize;
        let place = |id: u64| id as usize * 1024..id as usize * 1024 + len(id);
        let sent = [0, 1, 2].map(|id| a.at(place(id)).fill(3 * round as u64 + id));
        let pieces = |id: u64| {
            let (whole, count) = (b.at(place(id)), 1 + (round + id as usize) % 16);
            let edge = move |piece: usize| len(id) * piece / count;
            (0..count).map(move |piece| whole.at(edge(piece)..edge(piece + 1)))
        };
        b.receive_all((0..3).map(|id| Receive::new(id, pieces(id))));
        a.post((0..3).map(|id| Wr::send(id, [a.at(place(id))]).inline()));
        a.sends.expect_all(0..3, SUCCESS);
        b.receives.expect_all(0..3, SUCCESS);
        (0..3).for_each(|id| b.at(place(id)).expect(&sent[id as usize]));
    }
}
