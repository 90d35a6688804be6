//! Which queue a frame goes to.

use verbring_fixture::{Receive, wait_for};
use verbring_guest::verbs::flow_flags::{DONT_TRAP, EGRESS};
use verbring_guest::verbs::flow_spec_type as spec;
use verbring_guest::verbs::flow_type::{ALL_DEFAULT, MC_DEFAULT, SNIFFER};
use verbring_guest::verbs::qp_state::{RTS, SQE};
use verbring_guest::verbs::wc_status::{LOC_LEN_ERR, LOC_QP_OP_ERR};
use verbring_guest::verbs::{ibv_gid, send_flags, wc_opcode};
use verbring_guest::{Errno, Transport};

use crate::alone;
use crate::frame::*;
use crate::port::{Port, Queue};

const LAST: u16 = u16::MAX;

/// Whether `rule` takes `frame`. If not, a later rule must get it.
fn takes(sender: &Queue, receiver: &Port, rule: &Rule, frame: &[u8]) -> bool {
    let queue = receiver.queue(&[rule.clone().tag(1), Rule::normal().priority(LAST).tag(2)]);
    sender.send(frame);
    queue.expect(frame).flow_tag == 1
}

#[test]
fn each_field_is_matched_under_its_mask() {
    alone(|| {
        let (sender, receiver) = (Port::new(), Port::new());
        let sender = sender.queue(&[]);
        let any = Rule::normal;
        let tagged = |tag| Frame { vlan: Some(tag), ..IPV4 };
        let tcp = Frame { protocol: TCP, ..IPV4 };
        let label = FLOW_LABEL.to_be_bytes();
        // Each rule with a frame that it takes, and one that it does not.
        let cases = [
            (any().exactly(spec::ETH, 0, &BOB), IPV4, Frame { to: BROADCAST, ..IPV4 }),
            (any().filter(spec::ETH, 0, &[0xff], &[1]), Frame { to: [3; 6], ..IPV4 }, IPV4),
            (any().exactly(spec::ETH, 6, &ALICE), IPV4, Frame { from: [4; 6], ..IPV4 }),
            (any().exactly(spec::ETH, 12, &[0x08, 0x00]), tagged(5), IPV6),
            (any().filter(spec::ETH, 14, &[0, 5], &[0xf, 0xff]), tagged(0xa005), tagged(6)),
            (any().filter(spec::ETH, 14, &[0, 0], &[0xf, 0xff]), tagged(0xa000), IPV4),
            (any().exactly(spec::IPV4, 0, &[]), tagged(5), IPV6),
            (
                any().exactly(spec::IPV4, 0, &[10, 1]),
                IPV4,
                Frame { source: &[10, 2, 2, 3], ..IPV4 },
            ),
            (any().exactly(spec::IPV4, 7, &[6]), IPV4, Frame { destination: &[9; 4], ..IPV4 }),
            (any().exactly(spec::IPV4_EXT, 8, &[UDP]), IPV4, tcp),
            (any().exactly(spec::IPV4_EXT, 9, &[0x28, TTL]), IPV4, Frame { tos: 0, ..IPV4 }),
            (any().exactly(spec::IPV4_EXT, 11, &[2]), IPV4, Frame { fragment: 0, ..IPV4 }),
            (any().exactly(spec::IPV6, 0, &[]), IPV6, IPV4),
            (any().exactly(spec::IPV6, 0, IPV6.source), IPV6, Frame { source: &[1; 16], ..IPV6 }),
            (any().exactly(spec::IPV6, 31, &[0x62]), IPV6, Frame { destination: &[1; 16], ..IPV6 }),
            (any().exactly(spec::IPV6, 32, &label), IPV6, IPV4),
            (any().exactly(spec::IPV6, 36, &[UDP, 0x28, TTL]), IPV6, Frame { tos: 0, ..IPV6 }),
            (any().exactly(spec::TCP, 0, &[]), Frame { protocol: TCP, ..IPV6 }, IPV6),
            (
                any().exactly(spec::UDP, 0, &2000_u16.to_be_bytes()),
                Frame { options: 3, ..IPV4 },
                tcp,
            ),
            (any().exactly(spec::UDP, 2, &[3, 0xe8]), IPV6, Frame { source_port: 1, ..IPV6 }),
            (any().exactly(spec::UDP, 0, &[]), IPV4, Frame { fragment: 0x2000, ..IPV4 }),
            (any().exactly(spec::IPV6, 0, &[]).exactly(spec::UDP, 0, &[]), IPV6, IPV4),
        ];
        for (index, (rule, taken, left)) in cases.into_iter().enumerate() {
            let found = [taken, left].map(|frame| takes(&sender, &receiver, &rule, &frame.bytes()));
            assert_eq!(found, [true, false], "case {index}");
        }
    });
}

#[test]
fn a_header_that_is_cut_short_or_malformed_matches_nothing() {
    alone(|| {
        let (sender, receiver) = (Port::new(), Port::new());
        let sender = sender.queue(&[]);
        let [ipv4, ipv6, udp] =
            [spec::IPV4, spec::IPV6, spec::UDP].map(|kind| Rule::normal().exactly(kind, 0, &[]));
        let with_first_byte = |frame: Frame, byte| {
            let mut bytes = frame.bytes();
            bytes[14] = byte;
            bytes
        };
        assert!(!takes(&sender, &receiver, &ipv4, &with_first_byte(IPV4, 0x44)));
        assert!(!takes(&sender, &receiver, &ipv4, &with_first_byte(IPV4, 0x65)));
        assert!(!takes(&sender, &receiver, &ipv4, &with_first_byte(IPV4, 0x4f)[..60]));
        assert!(!takes(&sender, &receiver, &ipv6, &with_first_byte(IPV6, 0x40)));
        assert!(!takes(&sender, &receiver, &udp, &IPV6.bytes()[..61]));
        assert!(takes(&sender, &receiver, &udp, &IPV6.bytes()[..62]));
    });
}

/// Sends `frame` to a port that has a queue pair for each rule, and returns which of them got it.
fn receivers(rules: &[Rule], frame: Frame) -> Vec<usize> {
    let (sender, receiver) = (Port::new(), Port::new());
    let queues =
        Vec::from_iter(rules.iter().map(|rule| receiver.queue(std::slice::from_ref(rule))));
    sender.queue(&[]).send(&frame.bytes());
    wait_for("the frame", || {
        let counts = receiver.counts();
        (counts.received + counts.no_rule + counts.dropped_by_rule > 0).then_some(())
    });
    let has_it = |index: &usize| {
        let frames = queues[*index].frames();
        assert!(frames.is_empty() || frames == [frame.bytes()]);
        !frames.is_empty()
    };
    (0..rules.len()).filter(has_it).collect()
}

#[test]
fn the_lowest_priority_number_wins_and_equals_share() {
    alone(|| {
        let at = |priority| Rule::normal().priority(priority);
        assert_eq!(receivers(&[at(7), at(3), at(5)], IPV4), [1]);
        assert_eq!(receivers(&[at(3), at(5), at(3)], IPV4), [0, 2]);
        assert_eq!(receivers(&[at(7), at(3).flags(DONT_TRAP), at(5)], IPV4), [1, 2]);
        assert_eq!(receivers(&[at(7), at(3).exactly(spec::IPV6, 0, &[])], IPV4), [0]);
    });
}

#[test]
fn defaults_get_what_no_rule_takes_and_sniffers_get_everything() {
    alone(|| {
        let rules = [
            Rule::of_type(ALL_DEFAULT),
            Rule::of_type(MC_DEFAULT),
            Rule::of_type(SNIFFER),
            Rule::normal().priority(LAST).exactly(spec::IPV6, 0, &[]),
            Rule::normal().exactly(spec::TCP, 0, &[]).dropping(),
        ];
        assert_eq!(receivers(&rules, IPV4), [0, 2]);
        assert_eq!(receivers(&rules, Frame { to: BROADCAST, ..IPV4 }), [0, 1, 2]);
        assert_eq!(receivers(&rules, Frame { to: BROADCAST, ..IPV6 }), [2, 3]);
        assert_eq!(receivers(&rules, Frame { protocol: TCP, ..IPV6 }), [2]);
    });
}

#[test]
fn a_queue_pair_gets_one_copy_with_the_fields_of_a_receive() {
    alone(|| {
        for transport in [Transport::Ring, Transport::Exit] {
            let (sender, receiver) = (Port::on(transport), Port::on(transport));
            let queue = receiver.queue(&[
                Rule::of_type(SNIFFER),
                Rule::normal().tag(0xc0ffee),
                Rule::normal(),
            ]);
            sender.queue(&[]).send(&IPV4.bytes());
            let found = queue.expect(&IPV4.bytes());
            let wc = found.wc;
            assert_eq!(
                (found.flow_tag, wc.opcode, wc.qp_num),
                (0xc0ffee, wc_opcode::RECV, queue.end.qp.number())
            );
            assert_eq!((wc.wc_flags, wc.imm_data, wc.slid, wc.cvlan), (0, 0, 0, 0));
            assert_eq!(receiver.counts().received, 1);
        }
    });
}

#[test]
fn each_frame_that_is_dropped_is_counted_and_harms_no_queue() {
    alone(|| {
        let (sender, receiver) = (Port::new(), Port::new());
        let from = sender.queue(&[]);
        let only = |kind| Rule::normal().exactly(kind, 0, &[]);
        let queue = receiver.empty_queue(&[only(spec::UDP), only(spec::TCP).dropping()]);
        from.send(&Frame { protocol: 1, ..IPV4 }.bytes());
        receiver.expect_count(|counts| counts.no_rule, 1);
        from.send(&Frame { protocol: TCP, ..IPV4 }.bytes());
        receiver.expect_count(|counts| counts.dropped_by_rule, 1);
        from.send(&IPV4.bytes());
        receiver.expect_count(|counts| counts.no_receive, 1);
        queue.end.receive_all([Receive::new(0, [queue.end.at(0..IPV4.bytes().len())])]);
        from.send(&IPV6.bytes());
        receiver.expect_count(|counts| counts.refused, 1);
        from.send(&IPV4.bytes());
        queue.expect(&IPV4.bytes());
        drop(queue);
        from.send(&IPV4.bytes());
        receiver.expect_count(|counts| counts.no_rule, 2);
        assert_eq!((sender.counts().sent, receiver.counts().received), (6, 1));
    });
}

#[test]
fn a_raw_queue_pair_joins_the_group_in_the_end_of_a_gid() {
    alone(|| {
        let (sender, receiver) = (Port::new(), Port::new());
        let (from, queue) = (sender.queue(&[]), receiver.queue(&[]));
        let mut group = ibv_gid::default();
        assert_eq!(queue.end.qp.attach_mcast(group, 0), Err(Errno::EINVAL));
        let frame = Frame { to: [1, 0, 0x5e, 1, 2, 3], ..IPV4 };
        group.raw[10..].copy_from_slice(&frame.to);
        queue.end.qp.attach_mcast(group, 0).unwrap();
        from.send(&Frame { to: BROADCAST, ..IPV4 }.bytes());
        from.send(&frame.bytes());
        queue.expect(&frame.bytes());
        queue.end.qp.detach_mcast(group, 0).unwrap();
        from.send(&frame.bytes());
        receiver.expect_count(|counts| counts.no_rule, 2);
    });
}

#[test]
fn a_malformed_rule_is_refused() {
    alone(|| {
        let port = Port::new();
        let queue = port.queue(&[]);
        let only = |kind| Rule::normal().exactly(kind, 0, &[]);
        let mut on_another_port = Rule::normal();
        on_another_port.attr.port = 2;
        let invalid = [
            on_another_port,
            only(spec::IPV4).exactly(spec::IPV6, 0, &[]),
            only(spec::TCP).exactly(spec::UDP, 0, &[]),
            only(spec::ETH).tag(1).dropping(),
            only(spec::ETH).dropping().flags(DONT_TRAP),
            Rule::normal().exactly(spec::IPV6, 32, &[0, 0x10, 0, 0]),
            Rule::normal().spec(spec::ETH, 36, 6, &[]),
            Rule::of_type(SNIFFER).exactly(spec::ETH, 0, &BOB),
            Rule::of_type(SNIFFER).dropping(),
            Rule::of_type(ALL_DEFAULT).flags(DONT_TRAP),
            Rule::of_type(4),
        ];
        let unsupported =
            [only(spec::VXLAN_TUNNEL), only(spec::TCP | spec::INNER), Rule::normal().flags(EGRESS)];
        for (rules, errno) in [(&invalid[..], Errno::EINVAL), (&unsupported, Errno::EOPNOTSUPP)] {
            for (index, rule) in rules.iter().enumerate() {
                assert_eq!(queue.end.qp.create_flow(&rule.bytes()).err(), Some(errno), "{index}");
            }
        }
    });
}

#[test]
fn a_malformed_frame_fails_its_send_and_a_short_one_is_padded() {
    const LONGEST: usize = 9234;
    alone(|| {
        let (sender, receiver) = (Port::new(), Port::new());
        let (from, queue) = (sender.queue(&[]), receiver.queue(&[Rule::normal()]));
        let failures = [
            (0, 0, LOC_LEN_ERR),
            (13, 0, LOC_LEN_ERR),
            (LONGEST + 1, 0, LOC_LEN_ERR),
            (60, send_flags::IP_CSUM, LOC_QP_OP_ERR),
        ];
        for (len, flags, status) in failures {
            assert_eq!(from.try_send(&vec![0xff; len], flags), status);
            assert_eq!(from.end.state(), SQE);
            from.end.enter(RTS);
        }
        from.send(&[0xff; LONGEST]);
        from.send(&[0xff; 14]);
        queue.expect(&[0xff; LONGEST]);
        queue.expect(&[&[0xff; 14][..], &[0; 46]].concat());
    });
}

#[test]
fn any_bytes_arrive_as_they_were_sent() {
    alone(|| {
        let (sender, receiver) = (Port::new(), Port::new());
        let (from, queue) = (sender.queue(&[]), receiver.queue(&[Rule::of_type(ALL_DEFAULT)]));
        let starts = [IPV4, IPV6, Frame { vlan: Some(1), ..IPV4 }].map(Frame::bytes);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut frame = random.choice(&starts).unwrap().clone();
            frame.truncate(random.usize(60..=frame.len()));
            for _ in 0..4 {
                frame[random.usize(12..60)] = random.u8(..);
            }
            from.send(&frame);
            queue.expect(&frame);
        }
    });
}
