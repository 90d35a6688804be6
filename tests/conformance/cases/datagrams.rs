//! UD: what a datagram carries, and when it is dropped.

use verbring_fixture::{End, PREFIX, Path, QKEY, Receive, Rig, Setup, Wr};
use verbring_guest::Errno;
use verbring_guest::verbs::qp_state::{RTS, SQE};
use verbring_guest::verbs::qp_type::UD;
use verbring_guest::verbs::wc_status::{LOC_LEN_ERR, LOC_PROT_ERR, SUCCESS, WR_FLUSH_ERR};
use verbring_guest::verbs::{ibv_ah_attr, ibv_qp_attr, qp_attr_mask, wc_flags};

cases![
    the_payload_follows_forty_bytes,
    the_completion_names_the_sender,
    only_the_right_q_key_is_let_in,
    a_q_key_with_its_high_bit_stands_for_the_senders_own,
    more_than_the_mtu_fails_the_sender,
    a_datagram_that_outgrows_its_receive_is_dropped,
    a_local_error_halts_only_the_send_queue,
    a_datagram_that_nobody_awaits_is_dropped,
    only_sends_with_an_address_are_accepted,
    a_burst_of_full_datagrams_arrives_in_order,
];

const MTU: usize = 4096;

/// Returns once what `from` has sent to the adapter of `to` has been delivered or dropped.
pub fn settle(from: &End, to: &End) {
    let witness = to.cousin(UD);
    witness.connect(from.address());
    witness.receive(0, [witness.at(60_000..60_000 + PREFIX)]);
    from.post([Wr::send(0, []).along(&from.path_to(&witness)).unsignalled()]);
    witness.receives.expect(0, SUCCESS);
}

fn the_payload_follows_forty_bytes(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    let path = a.path_to(&b);
    for (len, split) in [(0, 0), (1, PREFIX), (200, 13), (257, PREFIX + 1), (MTU, PREFIX)] {
        let (sent, end) = (a.at(0..len).fill(len as u64), PREFIX + len);
        let send = Wr::send(1, [a.at(0..len / 2), a.at(len / 2..len)]).along(&path);
        b.receive(2, [b.at(0..split), b.at(split..end)]);
        a.post([if len == 200 { send.inline() } else { send }]);
        assert_eq!(b.receives.expect(2, SUCCESS).byte_len as usize, end);
        b.at(PREFIX..end).expect(&sent);
        b.at(end..end + 8).expect_untouched();
        a.sends.expect(1, SUCCESS);
    }
}

fn the_completion_names_the_sender(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    let sl = if a.is_on_ethernet() { 0 } else { 5 };
    let path = a.path(&ibv_ah_attr { sl, ..b.port_address() }, b.qp.number());
    b.receive(1, [b.at(0..PREFIX)]);
    a.post([Wr::send(2, []).with_immediate(0x0102_0304).along(&path)]);
    let wc = b.receives.expect(1, SUCCESS);
    assert_eq!((wc.src_qp, wc.slid, wc.sl), (a.qp.number(), a.address().lid, sl));
    let routed = if a.is_on_ethernet() { wc_flags::GRH } else { 0 };
    assert_eq!((wc.wc_flags, wc.imm_data), (wc_flags::WITH_IMM | routed, 0x0102_0304));
    assert_eq!(wc.qp_num, b.qp.number());
}

/// Sends an empty datagram under each Q_Key, and returns the first that is let in.
fn first_admitted(a: &End, b: &End, qkeys: &[u32]) -> u32 {
    b.receive(1, [b.at(0..PREFIX)]);
    for &qkey in qkeys {
        a.post([Wr::send(2, []).with_immediate(qkey).along(&Path { qkey, ..a.path_to(b) })]);
        a.sends.expect(2, SUCCESS);
    }
    b.receives.expect(1, SUCCESS).imm_data
}

fn only_the_right_q_key_is_let_in(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    assert_eq!(first_admitted(&a, &b, &[0, QKEY + 1, QKEY]), QKEY);
}

fn a_q_key_with_its_high_bit_stands_for_the_senders_own(rig: &Rig) {
    const HIGH: u32 = 1 << 31;
    let (a, b) = rig.pair_with(Setup::of(UD));
    let set = |end: &End, qkey| {
        end.qp.modify(&ibv_qp_attr { qkey, ..Default::default() }, qp_attr_mask::QKEY).unwrap();
    };
    assert_eq!(first_admitted(&a, &b, &[HIGH]), HIGH);
    set(&b, HIGH | 7);
    a.post([Wr::send(3, []).along(&Path { qkey: HIGH | 7, ..a.path_to(&b) })]);
    b.receive(4, [b.at(0..PREFIX)]);
    a.sends.expect(3, SUCCESS);
    settle(&a, &b);
    b.expect_no_completion();
    set(&a, HIGH | 7);
    a.post([Wr::send(5, []).along(&Path { qkey: HIGH, ..a.path_to(&b) })]);
    b.receives.expect(4, SUCCESS);
}

fn more_than_the_mtu_fails_the_sender(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    assert_eq!(128 << a.context.query_port(1).unwrap().active_mtu, MTU);
    let path = a.path_to(&b);
    b.receive(3, [b.at(0..2 * MTU)]);
    a.post([Wr::send(1, [a.at(0..MTU + 1)]).along(&path), Wr::send(2, []).along(&path)]);
    a.sends.expect(1, LOC_LEN_ERR);
    a.sends.expect(2, WR_FLUSH_ERR);
    b.expect_no_completion();
    a.expect_failed(a.send_error_state());
    assert_eq!(b.state(), RTS);
}

fn a_datagram_that_outgrows_its_receive_is_dropped(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    let (path, sent) = (a.path_to(&b), a.at(0..65).fill(1));
    b.receive(1, [b.at(0..PREFIX + 64)]);
    a.post([65, 64].map(|len| Wr::send(2, [a.at(0..len)]).along(&path)));
    assert_eq!(b.receives.expect(1, SUCCESS).byte_len as usize, PREFIX + 64);
    a.sends.expect_all([2, 2], SUCCESS);
    b.at(PREFIX..PREFIX + 64).expect(&sent[..64]);
    b.at(PREFIX + 64..200).expect_untouched();
    assert_eq!((a.state(), b.state()), (RTS, RTS));
}

fn a_local_error_halts_only_the_send_queue(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    let (there, back) = (a.path_to(&b), b.path_to(&a));
    a.receive(1, [a.at(100..100 + PREFIX)]);
    b.receive(2, [b.at(0..PREFIX)]);
    a.post([Wr::send(3, [a.slot(0).with_bad_keys()]).along(&there)]);
    a.sends.expect(3, LOC_PROT_ERR);
    a.post([Wr::send(4, []).along(&there)]);
    a.sends.expect(4, WR_FLUSH_ERR);
    b.post([Wr::send(5, []).along(&back)]);
    a.receives.expect(1, SUCCESS);
    a.expect_failed(SQE);
    a.enter(RTS);
    a.post([Wr::send(6, []).with_immediate(6).along(&there)]);
    a.sends.expect(6, SUCCESS);
    assert_eq!(b.receives.expect(2, SUCCESS).imm_data, 6);
}

fn a_datagram_that_nobody_awaits_is_dropped(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    let (early, gone) = (b.sibling(), b.sibling());
    early.initialise();
    early.receive(1, [b.at(0..PREFIX)]);
    let nowhere = a.path(&ibv_ah_attr { dlid: 0, ..b.port_address() }, b.qp.number());
    let paths = [a.path_to(&b), a.path_to(&early), a.path_to(&gone), nowhere];
    drop(gone);
    a.post(paths.iter().map(|path| Wr::send(2, []).along(path)));
    a.sends.expect_all([2; 4], SUCCESS);
    settle(&a, &b);
    early.start_receiving(a.address());
    b.receive(3, [b.at(0..PREFIX)]);
    b.expect_no_completion();
}

fn only_sends_with_an_address_are_accepted(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    let (path, mut unaddressed) = (a.path_to(&b), Wr::send(1, []));
    unaddressed.raw.wr[0] = 0;
    for request in [
        unaddressed,
        Wr::write(1, [], b.slot(0)).along(&path),
        Wr::read(1, [], b.slot(0)).along(&path),
        Wr::send(1, []).invalidating(1).along(&path),
    ] {
        assert_eq!(a.try_post([request]), Err((0, Errno::EINVAL)));
    }
    a.expect_no_completion();
}

fn a_burst_of_full_datagrams_arrives_in_order(rig: &Rig) {
    const COUNT: u64 = 200;
    let (a, b) = rig.pair_with(Setup { depth: COUNT as u32, ..Setup::of(UD) });
    let (path, sent) = (a.path_to(&b), a.at(0..MTU).fill(1));
    b.receive_all((0..COUNT).map(|id| Receive::new(id, [b.at(0..PREFIX + MTU)])));
    let send = |id| Wr::send(id, [a.at(0..MTU)]).with_immediate(id as u32).along(&path);
    a.post((0..COUNT).map(send));
    (0..COUNT).for_each(|id| assert_eq!(b.receives.expect(id, SUCCESS).imm_data, id as u32));
    a.sends.expect_all(0..COUNT, SUCCESS);
    b.at(PREFIX..PREFIX + MTU).expect(&sent);
}
