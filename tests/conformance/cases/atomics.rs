//! Atomic operations.

use std::thread;

use verbring_fixture::{End, Rig, Wr};
use verbring_guest::verbs::wc_opcode;
use verbring_guest::verbs::wc_status::{REM_INV_REQ_ERR, SUCCESS};

cases![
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
