//! Sends, writes and reads that succeed.

use verbring_fixture::{ALL_RIGHTS, Receive, Rig, Setup, Span, Wr};
use verbring_guest::verbs::wc_status::SUCCESS;
use verbring_guest::verbs::{ibv_wc, send_flags, wc_flags, wc_opcode};

cases![
    a_send_fills_the_start_of_a_receive,
    a_write_changes_its_target_and_nothing_else,
    a_read_fetches_its_source,
    immediate_data_arrives_with_a_send,
    a_write_with_immediate_data_takes_a_receive_but_not_its_buffer,
    lists_are_gathered_and_scattered_in_order,
    the_longest_lists_work,
    empty_requests_complete,
    empty_elements_are_skipped,
    a_region_is_addressed_by_its_iova,
    a_physical_address_serves_as_an_iova,
    regions_may_be_unaligned_and_overlap,
    one_queue_runs_in_posting_order,
    a_fenced_write_sends_what_a_read_fetched,
];

const SIZES: [usize; 10] = [1, 7, 8, 64, 256, 257, 1025, 4096, 65_537, 1 << 20];

/// Without the one flag that means something only for a datagram.
fn flags(wc: &ibv_wc) -> u32 {
    wc.wc_flags & !wc_flags::GRH
}

fn roomy() -> Setup {
    Setup { memory: (1 << 20) + 4096, ..Setup::default() }
}

fn a_send_fills_the_start_of_a_receive(rig: &Rig) {
    let (a, b) = rig.pair_with(roomy());
    for (id, len) in (0..).zip(SIZES) {
        let sent = a.at(3..3 + len).fill(id);
        b.receive(id, [b.at(0..len + 100)]);
        a.post([Wr::send(id, [a.at(3..3 + len)])]);
        let wc = b.receives.expect(id, SUCCESS);
        assert_eq!((wc.opcode, wc.byte_len, flags(&wc)), (wc_opcode::RECV, len as u32, 0));
        assert_eq!(wc.qp_num, b.qp.number());
        b.at(0..len).expect(&sent);
        b.at(len..len + 100).expect_untouched();
        let wc = a.sends.expect(id, SUCCESS);
        assert_eq!((wc.opcode, wc.qp_num), (wc_opcode::SEND, a.qp.number()));
    }
}

fn a_write_changes_its_target_and_nothing_else(rig: &Rig) {
    let (a, b) = rig.pair_with(roomy());
    for (id, len) in (0..).zip(SIZES) {
        let sent = a.at(0..len).fill(id);
        a.post([Wr::write(id, [a.at(0..len)], b.at(5..5 + len))]);
        assert_eq!(a.sends.expect(id, SUCCESS).opcode, wc_opcode::RDMA_WRITE);
        b.at(5..5 + len).expect(&sent);
        b.at(0..5).expect_untouched();
        b.at(5 + len..100 + len).expect_untouched();
    }
    b.expect_no_completion();
}

fn a_read_fetches_its_source(rig: &Rig) {
    let (a, b) = rig.pair_with(roomy());
    for (id, len) in (0..).zip(SIZES) {
        let stored = b.at(1..1 + len).fill(id);
        a.post([Wr::read(id, [a.at(0..len)], b.at(1..1 + len))]);
        let wc = a.sends.expect(id, SUCCESS);
        assert_eq!((wc.opcode, wc.byte_len), (wc_opcode::RDMA_READ, len as u32));
        a.at(0..len).expect(&stored);
        a.at(len..len + 100).expect_untouched();
    }
    b.expect_no_completion();
}

fn immediate_data_arrives_with_a_send(rig: &Rig) {
    let (a, b) = rig.pair();
    let sent = a.slot(0).fill(1);
    b.receive(1, [b.slot(0)]);
    a.post([Wr::send(2, [a.slot(0)]).with_immediate(0x0102_03f4).flagged(send_flags::SOLICITED)]);
    let wc = b.receives.expect(1, SUCCESS);
    assert_eq!((wc.opcode, wc.byte_len), (wc_opcode::RECV, 8));
    assert_eq!((flags(&wc), wc.imm_data), (wc_flags::WITH_IMM, 0x0102_03f4));
    b.slot(0).expect(&sent);
    a.sends.expect(2, SUCCESS);
}

fn a_write_with_immediate_data_takes_a_receive_but_not_its_buffer(rig: &Rig) {
    let (a, b) = rig.pair();
    for (id, len) in (0..).zip([0, 8, 5000]) {
        let sent = a.at(0..len).fill(id);
        b.receive(id, [b.slot(0)]);
        a.post([Wr::write(id, [a.at(0..len)], b.at(8..8 + len)).with_immediate(!0 - 1)]);
        let wc = b.receives.expect(id, SUCCESS);
        assert_eq!((wc.opcode, wc.byte_len), (wc_opcode::RECV_RDMA_WITH_IMM, len as u32));
        assert_eq!((flags(&wc), wc.imm_data), (wc_flags::WITH_IMM, !0 - 1));
        b.at(8..8 + len).expect(&sent);
        b.slot(0).expect_untouched();
        assert_eq!(a.sends.expect(id, SUCCESS).opcode, wc_opcode::RDMA_WRITE);
    }
}

fn joined(list: &[Span]) -> Vec<u8> {
    list.iter().flat_map(|span| span.get()).collect()
}

fn lists_are_gathered_and_scattered_in_order(rig: &Rig) {
    let (a, b) = rig.pair();
    for unit in [1, 100] {
        let from = [a.at(9000..9000 + 5 * unit), a.at(0..unit), a.at(4090..4090 + 14 * unit)];
        let to = [b.at(5000..5000 + 9 * unit), b.at(100..100 + 11 * unit)];
        a.at(0..10_000).fill(unit as u64);
        let (sent, whole) = (joined(&from), b.at(20_000..20_000 + 20 * unit));
        b.receive(1, to);
        a.post([Wr::send(2, from), Wr::write(3, from, whole)]);
        a.sends.expect_all([2, 3], SUCCESS);
        assert_eq!(b.receives.expect(1, SUCCESS).byte_len as usize, sent.len());
        assert_eq!(joined(&to), sent);
        whole.expect(&sent);

        let stored = whole.fill(7);
        a.post([Wr::read(4, from, whole)]);
        a.sends.expect(4, SUCCESS);
        assert_eq!(joined(&from), stored);
    }
}

fn the_longest_lists_work(rig: &Rig) {
    let sges = rig.device().open().unwrap().query_device().unwrap().max_sge as usize;
    let (a, b) = rig.pair_with(Setup { sges: sges as u32, ..Setup::default() });
    a.at(0..100 * sges).fill(1);
    let from: Vec<_> = (0..sges).map(|index| a.at(100 * index..100 * index + 33)).collect();
    let to: Vec<_> = (0..sges).rev().map(|index| b.at(50 * index..50 * index + 33)).collect();
    b.receive(1, to.clone());
    a.post([Wr::send(2, from.clone())]);
    b.receives.expect(1, SUCCESS);
    assert_eq!(joined(&to), joined(&from));
}

fn empty_requests_complete(rig: &Rig) {
    let (a, b) = rig.pair();
    // A request of no length has no use for a key.
    let nowhere = b.at(0..0).with_bad_keys();
    b.receive_all([Receive::new(0, []), Receive::new(1, [b.slot(0)]), Receive::new(2, [])]);
    a.post([
        Wr::send(0, []),
        Wr::send(1, [a.at(0..0)]),
        Wr::send(2, []).inline(),
        Wr::write(3, [], nowhere),
        Wr::read(4, [], nowhere),
    ]);
    a.sends.expect_all(0..5, SUCCESS);
    (0..3).for_each(|id| assert_eq!(b.receives.expect(id, SUCCESS).byte_len, 0));
    b.slot(0).expect_untouched();
}

fn empty_elements_are_skipped(rig: &Rig) {
    let (a, b) = rig.pair();
    let sent = a.at(0..600).fill(1);
    b.receive(1, [b.at(0..0), b.at(0..100), b.at(900..900), b.at(100..600)]);
    a.post([Wr::send(2, [a.at(0..10), a.at(700..700), a.at(10..600), a.at(0..0)])]);
    assert_eq!(b.receives.expect(1, SUCCESS).byte_len, 600);
    b.at(0..600).expect(&sent);
}

fn a_region_is_addressed_by_its_iova(rig: &Rig) {
    let (a, b) = rig.pair();
    let source = a.try_register(&a.pd, 4096..8192, 0, ALL_RIGHTS).unwrap();
    let target = b.try_register(&b.pd, 4096..8192, 1 << 60, ALL_RIGHTS).unwrap();
    let sent = a.at(4100..4200).fill(1);
    let from = a.at(4100..4200).under(&source).addressed_as(4);
    a.post([Wr::write(1, [from], b.at(0..100).under(&target).addressed_as((1 << 60) + 16))]);
    a.sends.expect(1, SUCCESS);
    b.at(4112..4212).expect(&sent);
}

fn a_physical_address_serves_as_an_iova(rig: &Rig) {
    let (a, b) = rig.pair();
    let region = b.try_register(&b.pd, 8..16, b.physical(8), ALL_RIGHTS).unwrap();
    let sent = a.slot(0).fill(1);
    a.post([Wr::write(1, [a.slot(0)], b.slot(1).under(&region).addressed_as(b.physical(8)))]);
    a.sends.expect(1, SUCCESS);
    b.slot(1).expect(&sent);
}

fn regions_may_be_unaligned_and_overlap(rig: &Rig) {
    let (a, b) = rig.pair();
    let [first, second] = [1..5001, 4095..9003].map(|range| b.register(range, ALL_RIGHTS));
    first.destroy().unwrap();
    let sent = a.at(0..4908).fill(1);
    a.post([Wr::write(1, [a.at(0..4908)], b.at(4095..9003).under(&second))]);
    a.sends.expect(1, SUCCESS);
    b.at(4095..9003).expect(&sent);
}

fn one_queue_runs_in_posting_order(rig: &Rig) {
    let (a, b) = rig.pair();
    for round in 0..10 {
        let [_, second, third] = [0, 1, 2].map(|slot| a.slot(slot).fill(3 * round + slot));
        b.receive(round, [b.slot(0)]);
        a.post([Wr::send(0, [a.slot(0)]), Wr::write(1, [a.slot(1)], b.slot(0)).inline()]);
        a.post([Wr::read(2, [a.slot(3)], b.slot(0))]);
        a.post([Wr::write(3, [a.slot(2)], b.slot(0)).flagged(send_flags::FENCE)]);
        a.sends.expect_all(0..4, SUCCESS);
        b.receives.expect(round, SUCCESS);
        a.slot(3).expect(&second);
        b.slot(0).expect(&third);
    }
}

fn a_fenced_write_sends_what_a_read_fetched(rig: &Rig) {
    let (a, b) = rig.pair();
    let stored = b.at(0..9000).fill(1);
    a.post([
        Wr::read(1, [a.at(0..9000)], b.at(0..9000)).unsignalled(),
        Wr::write(2, [a.at(0..9000)], b.at(9000..18_000)).flagged(send_flags::FENCE),
    ]);
    a.sends.expect(2, SUCCESS);
    b.at(9000..18_000).expect(&stored);
}
