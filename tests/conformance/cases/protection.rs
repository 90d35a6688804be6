//! Keys, bounds, rights and domains: what each end hears of a request that breaks them.

use verbring_fixture::{ALL_RIGHTS, End, Rig, Setup, Span, Wr};
use verbring_guest::Errno;
use verbring_guest::verbs::access::{LOCAL_WRITE, REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE};
use verbring_guest::verbs::qp_state::{ERR, RTS};
use verbring_guest::verbs::wc_status::*;
use verbring_guest::verbs::wr_opcode::RDMA_WRITE_WITH_IMM;

cases![
    a_bad_local_key_fails_the_sender_only,
    local_bounds_are_exact,
    a_read_needs_a_writable_buffer,
    a_local_key_of_another_domain_is_bad,
    a_bad_remote_key_fails_both_ends,
    a_receive_after_a_refused_write_is_flushed,
    remote_bounds_are_exact,
    a_remote_address_cannot_wrap,
    each_operation_needs_its_right_on_the_region,
    each_operation_needs_its_right_on_the_queue_pair,
    a_remote_key_of_another_domain_is_bad,
    a_receive_that_is_too_short_fails_both_ends,
    a_receive_with_a_bad_buffer_fails_both_ends,
    remote_writing_cannot_be_granted_without_local,
];

type Operation = for<'a> fn(Span<'a>, Span) -> Wr<'a>;

/// Each one-sided operation, with the right that it needs. All have the id 1.
const OPERATIONS: [(u32, Operation); 4] = [
    (REMOTE_WRITE, |own, remote| Wr::write(1, [own], remote)),
    (REMOTE_WRITE, |own, remote| Wr::write(1, [own], remote).with_immediate(0)),
    (REMOTE_READ, |own, remote| Wr::read(1, [own], remote)),
    (REMOTE_ATOMIC, |own, remote| Wr::fetch_add(1, own, remote, 1)),
];

/// Posts `wr`, which must fail with `status` before it reaches the peer.
#[track_caller]
fn fails_locally(a: &End, b: &End, wr: Wr, status: u32) {
    b.receive(2, [b.at(0..1024)]);
    a.post([wr]);
    assert_eq!(a.sends.expect(1, status).qp_num, a.qp.number());
    b.expect_no_completion();
    a.expect_failed(ERR);
    assert_eq!(b.state(), RTS);
    b.at(0..1024).expect_untouched();
}

/// Posts `wr`, which the peer must refuse with `status`, failing too.
#[track_caller]
fn fails_remotely(a: &End, b: &End, wr: Wr, status: u32) {
    let own = a.at(0..1024).fill(1);
    // Soft-RoCE reports the error on the receive that a write with immediate data has taken.
    let takes_it = a.has_soft_roce() && wr.raw.opcode == RDMA_WRITE_WITH_IMM;
    b.receive(2, []);
    a.post([wr]);
    a.sends.expect(1, status);
    let wc = b.receives.take();
    assert!(
        wc.wr_id == 2 && (wc.status == WR_FLUSH_ERR || takes_it && wc.status == status),
        "{wc:?}"
    );
    a.expect_failed(ERR);
    b.expect_failed(ERR);
    a.at(0..1024).expect(&own);
    b.at(0..1024).expect_untouched();
}

fn a_bad_local_key_fails_the_sender_only(rig: &Rig) {
    let send: Operation = |own, _| Wr::send(1, [own]);
    // An adapter may look at the key of an atomic only when the result comes, so this changes nothing.
    let atomic: Operation = |own, remote| Wr::compare_swap(1, own, remote, 1, 2);
    for operation in OPERATIONS[..3].iter().map(|(_, operation)| *operation).chain([send, atomic]) {
        let (a, b) = rig.pair();
        a.slot(0).fill(1);
        fails_locally(&a, &b, operation(a.slot(0).with_bad_keys(), b.slot(0)), LOC_PROT_ERR);
    }
}

fn local_bounds_are_exact(rig: &Rig) {
    for range in [99..200, 100..201] {
        let (a, b) = rig.pair();
        let region = a.register(100..200, 0);
        a.at(0..300).fill(1);
        a.post([Wr::write(0, [a.at(100..200).under(&region)], b.at(2000..2100))]);
        a.sends.expect(0, SUCCESS);
        fails_locally(&a, &b, Wr::send(1, [a.slot(0), a.at(range).under(&region)]), LOC_PROT_ERR);
    }
}

fn a_read_needs_a_writable_buffer(rig: &Rig) {
    let (a, b) = rig.pair();
    let (region, own) = (a.register(0..8, REMOTE_READ), a.slot(0).fill(1));
    fails_locally(&a, &b, Wr::read(1, [a.slot(0).under(&region)], b.slot(0)), LOC_PROT_ERR);
    a.slot(0).expect(&own);
}

fn a_local_key_of_another_domain_is_bad(rig: &Rig) {
    let (a, b) = rig.pair();
    let other = a.context.alloc_pd().unwrap();
    let region = a.try_register(&other, 0..8, a.slot(0).address, ALL_RIGHTS).unwrap();
    fails_locally(&a, &b, Wr::send(1, [a.slot(0).under(&region)]), LOC_PROT_ERR);
}

fn a_bad_remote_key_fails_both_ends(rig: &Rig) {
    for (_, operation) in OPERATIONS {
        let (a, b) = rig.pair();
        fails_remotely(&a, &b, operation(a.slot(0), b.slot(0).with_bad_keys()), REM_ACCESS_ERR);
    }
}

fn a_receive_after_a_refused_write_is_flushed(rig: &Rig) {
    let (a, b) = rig.pair();
    a.post([Wr::write(1, [a.slot(0)], b.slot(0).with_bad_keys())]);
    a.sends.expect(1, REM_ACCESS_ERR);
    b.receive(2, []);
    b.receives.expect(2, WR_FLUSH_ERR);
}

fn remote_bounds_are_exact(rig: &Rig) {
    for (_, operation) in OPERATIONS {
        for covered in [9..100, 0..15] {
            let (a, b) = rig.pair();
            let region = b.register(covered, ALL_RIGHTS);
            fails_remotely(&a, &b, operation(a.slot(0), b.slot(1).under(&region)), REM_ACCESS_ERR);
        }
    }
}

fn a_remote_address_cannot_wrap(rig: &Rig) {
    let (a, b) = rig.pair();
    let region = b.try_register(&b.pd, 0..64, 0, ALL_RIGHTS).unwrap();
    let target = b.slot(0).under(&region).addressed_as(u64::MAX - 3);
    fails_remotely(&a, &b, Wr::write(1, [a.slot(0)], target), REM_ACCESS_ERR);
}

fn each_operation_needs_its_right_on_the_region(rig: &Rig) {
    for (right, operation) in OPERATIONS {
        let (a, b) = rig.pair();
        let enough = b.register(2048..2056, LOCAL_WRITE | right);
        let (helper, peer) = (a.sibling(), b.sibling());
        End::join(&helper, &peer);
        peer.receive(3, []);
        helper.post([operation(a.slot(0), b.slot(256).under(&enough))]);
        helper.sends.expect(1, SUCCESS);
        drop((helper, peer));

        let region = b.register(0..8, ALL_RIGHTS & !right);
        fails_remotely(&a, &b, operation(a.slot(0), b.slot(0).under(&region)), REM_ACCESS_ERR);
    }
}

fn each_operation_needs_its_right_on_the_queue_pair(rig: &Rig) {
    for (right, operation) in OPERATIONS {
        let (a, b) = rig.pair_with(Setup { rights: ALL_RIGHTS & !right, ..Setup::default() });
        fails_remotely(&a, &b, operation(a.slot(0), b.slot(0)), REM_INV_REQ_ERR);
    }
}

fn a_remote_key_of_another_domain_is_bad(rig: &Rig) {
    let (a, b) = rig.pair();
    let other = b.context.alloc_pd().unwrap();
    let region = b.try_register(&other, 0..8, b.slot(0).address, ALL_RIGHTS).unwrap();
    fails_remotely(&a, &b, Wr::write(1, [a.slot(0)], b.slot(0).under(&region)), REM_ACCESS_ERR);
}

fn a_receive_that_is_too_short_fails_both_ends(rig: &Rig) {
    for len in [8, 5000] {
        let (a, b) = rig.pair();
        a.at(0..len).fill(1);
        b.receive(1, [b.at(0..len - 1)]);
        b.receive(2, [b.at(0..len)]);
        a.post([Wr::send(3, [a.at(0..len)])]);
        a.sends.expect(3, REM_INV_REQ_ERR);
        b.receives.expect(1, LOC_LEN_ERR);
        b.receives.expect(2, WR_FLUSH_ERR);
        a.expect_failed(ERR);
        b.expect_failed(ERR);
        b.at(len - 1..len).expect_untouched();
    }
}

fn a_receive_with_a_bad_buffer_fails_both_ends(rig: &Rig) {
    for (covered, access) in [(0..8, REMOTE_READ), (0..7, ALL_RIGHTS)] {
        let (a, b) = rig.pair();
        let region = b.register(covered, access);
        a.slot(0).fill(1);
        b.receive(1, [b.slot(0).under(&region)]);
        a.post([Wr::send(2, [a.slot(0)])]);
        a.sends.expect(2, REM_OP_ERR);
        b.receives.expect(1, LOC_PROT_ERR);
        a.expect_failed(ERR);
        b.expect_failed(ERR);
        b.slot(0).expect_untouched();
    }
}

fn remote_writing_cannot_be_granted_without_local(rig: &Rig) {
    let (a, _) = rig.unconnected(Setup::default());
    for access in [REMOTE_WRITE, REMOTE_ATOMIC] {
        let region = a.try_register(&a.pd, 0..8, a.slot(0).address, access);
        assert_eq!(region.err(), Some(Errno::EINVAL));
    }
}
