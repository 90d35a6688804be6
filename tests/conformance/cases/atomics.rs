//! Atomic operations.

use std::thread;

use verbring_fixture::{ALL_RIGHTS, End, Rig, Wr};
use verbring_guest::verbs::wc_status::{LOC_LEN_ERR, REM_ACCESS_ERR, REM_INV_REQ_ERR, SUCCESS};
use verbring_guest::verbs::{access, send_flags, wc_opcode};

cases![
    an_atomic_write_stores_a_word_from_a_buffer_or_inline,
    an_atomic_write_is_checked_like_a_write_and_an_atomic,
    a_fenced_send_carries_what_an_atomic_fetched,
    fetch_and_add_returns_the_old_value_and_wraps,
    compare_and_swap_swaps_only_on_a_match,
    a_misaligned_word_is_refused,
    additions_from_several_queue_pairs_are_atomic,
];

fn fetch_and_add_returns_the_old_value_and_wraps(rig: &Rig) {
    let (a, b) = rig.pair();
    b.slot(1).set(&(u64::MAX - 1).to_ne_bytes());
    a.post([Wr::fetch_add(1, a.slot(0), b.slot(1), 1 << 40)]);
    let wc = a.sends.expect(1, SUCCESS);
    assert_eq!((wc.opcode, wc.byte_len), (wc_opcode::FETCH_ADD, 8));
    assert_eq!((a.slot(0).word(), b.slot(1).word()), (u64::MAX - 1, (1 << 40) - 2));
}

fn compare_and_swap_swaps_only_on_a_match(rig: &Rig) {
    const NEW: u64 = 0x0123_4567_89ab_cdef;
    let (a, b) = rig.pair();
    b.slot(0).set(&5_u64.to_ne_bytes());
    for (compare, after) in [(5 | 1 << 63, 5), (5, NEW)] {
        a.post([Wr::compare_swap(1, a.slot(0), b.slot(0), compare, NEW)]);
        assert_eq!(a.sends.expect(1, SUCCESS).opcode, wc_opcode::COMP_SWAP);
        assert_eq!((a.slot(0).word(), b.slot(0).word()), (5, after));
    }
}

fn a_misaligned_word_is_refused(rig: &Rig) {
    let (a, b) = rig.pair();
    a.post([Wr::fetch_add(1, a.slot(0), b.at(4..12), 1)]);
    a.sends.expect(1, REM_INV_REQ_ERR);
    b.at(0..16).expect_untouched();
}

fn additions_from_several_queue_pairs_are_atomic(rig: &Rig) {
    const EACH: u64 = 320;
    let (first, target) = rig.pair();
    let (second, other_target) = (rig.unconnected(first.setup).0, target.sibling());
    End::join(&second, &other_target);
    let add = |end: &End| {
        for start in (0..EACH).step_by(32) {
            let ids = start..start + 32;
            end.post(ids.clone().map(|id| Wr::fetch_add(id, end.slot(id), target.slot(0), 1)));
            end.sends.expect_all(ids, SUCCESS);
        }
        (0..EACH).map(|id| end.slot(id).word()).collect::<Vec<_>>()
    };
    let mut seen = thread::scope(|scope| {
        let other = scope.spawn(|| add(&second));
        [add(&first), other.join().unwrap()].concat()
    });
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..2 * EACH));
}

fn an_atomic_write_stores_a_word_from_a_buffer_or_inline(rig: &Rig) {
    let (a, b) = rig.pair();
    let sent = a.at(1..17).fill(1);
    a.post([
        Wr::atomic_write(1, a.at(1..9), b.slot(1)),
        Wr::atomic_write(2, a.at(9..17).with_bad_keys(), b.slot(2)).inline(),
    ]);
    for id in [1, 2] {
        assert_eq!(a.sends.expect(id, SUCCESS).opcode, wc_opcode::ATOMIC_WRITE);
    }
    b.at(0..32).expect(&[&[0; 8], &sent[..], &[0; 8]].concat());
}

fn an_atomic_write_is_checked_like_a_write_and_an_atomic(rig: &Rig) {
    let no_writes = ALL_RIGHTS & !access::REMOTE_WRITE;
    for (len, start, rights, status) in [
        (8, 4, ALL_RIGHTS, REM_INV_REQ_ERR),
        (4, 0, ALL_RIGHTS, LOC_LEN_ERR),
        (8, 0, no_writes, REM_ACCESS_ERR),
    ] {
        let (a, b) = rig.pair();
        let region = b.register(0..16, rights);
        a.slot(0).fill(1);
        a.post([Wr::atomic_write(1, a.at(0..len), b.at(start..start + 8).under(&region))]);
        a.sends.expect(1, status);
        b.at(0..16).expect_untouched();
    }
}

fn a_fenced_send_carries_what_an_atomic_fetched(rig: &Rig) {
    let (a, b) = rig.pair();
    let old = b.slot(0).fill(1);
    b.receive(3, [b.slot(1)]);
    a.post([
        Wr::fetch_add(1, a.slot(0), b.slot(0), 1),
        Wr::send(2, [a.slot(0)]).flagged(send_flags::FENCE),
    ]);
    a.sends.expect_all([1, 2], SUCCESS);
    b.receives.expect(3, SUCCESS);
    b.slot(1).expect(&old);
}
