//! Taking the key of a memory window back.

use verbring_fixture::{ALL_RIGHTS, End, Rig, Wr};
use verbring_guest::verbs::mw_type::{TYPE_1, TYPE_2};
use verbring_guest::verbs::wc_status::{MW_BIND_ERR, REM_ACCESS_ERR, SUCCESS};
use verbring_guest::verbs::{next_rkey, wc_flags, wc_opcode};

use super::windows::{REMOTE, Window, binding, write};

cases![
    rebinding_a_type_1_window_retires_its_old_key,
    an_empty_bind_closes_a_type_1_window,
    a_type_2_window_must_be_invalidated_before_it_is_bound_again,
    only_the_current_key_of_a_type_2_window_can_be_invalidated,
    a_send_invalidates_a_window_of_its_receiver,
    a_send_invalidates_nothing_that_its_connection_does_not_own,
    the_last_key_of_a_window_does_not_pass_to_its_successor,
];

fn rebinding_a_type_1_window_retires_its_old_key(rig: &Rig) {
    let (a, b) = rig.pair();
    let window = Window::new(&b, TYPE_1);
    let [old, new] = [(); 2].map(|()| window.bind(b.slot(0), REMOTE));
    assert_eq!([new, old].map(|key| write(&a, b.slot(0).keyed(key))), [SUCCESS, REM_ACCESS_ERR]);
}

fn an_empty_bind_closes_a_type_1_window(rig: &Rig) {
    let (a, b) = rig.pair();
    let window = Window::new(&b, TYPE_1);
    let key = window.bind(b.slot(0), REMOTE);
    b.qp.bind_mw(&window.mw, None, binding(b.at(0..0), 0)).unwrap();
    b.sends.expect(0, SUCCESS);
    assert_eq!(write(&a, b.slot(0).keyed(key)), REM_ACCESS_ERR);
    assert_eq!(window.region.destroy(), Ok(()));
}

fn a_type_2_window_must_be_invalidated_before_it_is_bound_again(rig: &Rig) {
    let (a, b) = rig.pair();
    let window = Window::new(&b, TYPE_2);
    let old = window.bind(b.slot(0), REMOTE);
    let bind = |id, key| Wr::bind(id, &window.mw, key, &window.region, b.slot(1), REMOTE);
    b.post([Wr::invalidate(1, old), bind(2, old ^ 0x80)]);
    assert_eq!(b.sends.expect(1, SUCCESS).opcode, wc_opcode::LOCAL_INV);
    b.sends.expect(2, SUCCESS);
    assert_eq!(write(&a, b.slot(1).keyed(old ^ 0x80)), SUCCESS);
    b.post([bind(3, old)]);
    b.sends.expect(3, MW_BIND_ERR);
}

fn only_the_current_key_of_a_type_2_window_can_be_invalidated(rig: &Rig) {
    for (kind, error, allowed) in [(TYPE_2, 0, true), (TYPE_2, 1, false), (TYPE_1, 0, false)] {
        let (a, b) = rig.pair();
        let window = Window::new(&b, kind);
        let key = window.bind(b.slot(0), REMOTE);
        b.post([Wr::invalidate(1, key ^ error)]);
        assert_eq!(b.sends.take().status == SUCCESS, allowed);
        if allowed {
            assert_eq!(write(&a, b.slot(0).keyed(key)), REM_ACCESS_ERR);
        }
        assert_eq!(window.region.destroy().is_ok(), allowed);
    }
}

fn a_send_invalidates_a_window_of_its_receiver(rig: &Rig) {
    for len in [8, 5000] {
        let (a, b) = rig.pair();
        let (window, sent) = (Window::new(&b, TYPE_2), a.at(0..len).fill(1));
        let key = window.bind(b.at(0..16), REMOTE);
        b.receive(4, [b.at(100..100 + len)]);
        a.post([
            Wr::write(1, [a.slot(0)], b.slot(0).keyed(key)),
            Wr::send(2, [a.at(0..len)]).invalidating(key),
            Wr::write(3, [a.slot(0)], b.slot(1).keyed(key)),
        ]);
        let wc = b.receives.expect(4, SUCCESS);
        // Soft-RoCE leaves the flag at the kernel's place for it.
        let flags = if b.has_soft_roce() { wc_flags::GRH | 1 << 2 } else { wc_flags::WITH_INV };
        assert_eq!((wc.wc_flags, wc.imm_data), (flags, key));
        a.sends.expect_all([1, 2], SUCCESS);
        a.sends.expect(3, REM_ACCESS_ERR);
        b.at(100..100 + len).expect(&sent);
        b.slot(1).expect_untouched();
        assert_eq!(window.region.destroy(), Ok(()));
    }
}

fn a_send_invalidates_nothing_that_its_connection_does_not_own(rig: &Rig) {
    let (a, b) = rig.pair();
    let windows = [TYPE_1, TYPE_2].map(|kind| Window::new(&b, kind));
    let keys = windows.each_ref().map(|window| window.bind(b.slot(0), REMOTE));
    for key in keys.into_iter().chain([b.region.rkey()]) {
        let (c, d) = (a.sibling(), b.sibling());
        End::join(&c, &d);
        d.receive(1, []);
        c.post([Wr::send(2, []).invalidating(key)]);
        c.sends.expect(2, REM_ACCESS_ERR);
        assert_eq!(write(&a, b.slot(0).keyed(key)), SUCCESS);
    }
}

fn the_last_key_of_a_window_does_not_pass_to_its_successor(rig: &Rig) {
    let (_a, b) = rig.pair();
    let window = Window::new(&b, TYPE_2);
    let key = window.bind(b.slot(0), REMOTE);
    assert_eq!(key, next_rkey(window.mw.rkey()));
    drop(window);
    (0..100).for_each(|_| assert_ne!(b.register(0..8, ALL_RIGHTS).rkey(), key));
}
