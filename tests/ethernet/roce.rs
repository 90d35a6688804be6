//! Addresses and headers of RoCE v2. The conformance suite covers its traffic.

use std::net::Ipv6Addr;

use verbring_fixture::{End, PREFIX, Setup, Wr};
use verbring_guest::Errno;
use verbring_guest::verbs::qp_type::UD;
use verbring_guest::verbs::wc_status::SUCCESS;
use verbring_guest::verbs::{gid_type, ibv_ah_attr, ibv_gid, ibv_global_route, ibv_grh, wc_flags};
use zerocopy::FromBytes;

use crate::alone;
use crate::port::Port;

fn datagram_end(port: &Port) -> End {
    let end = End::new(&port.guest, Setup::of(UD));
    end.connect(end.address());
    end
}

fn gid(end: &End, index: u8) -> ibv_gid {
    end.context.query_gid(1, index.into()).unwrap()
}

fn route(dgid: ibv_gid, sgid_index: u8) -> ibv_ah_attr {
    let (flow_label, hop_limit, traffic_class) = (0xa_bcde, 9, 0x68);
    let grh = ibv_global_route {
        dgid,
        sgid_index,
        flow_label,
        hop_limit,
        traffic_class,
        ..Default::default()
    };
    ibv_ah_attr { grh, is_global: 1, port_num: 1, ..Default::default() }
}

/// Sends 10 bytes, and returns the 40 before them.
fn header_of_datagram(a: &End, b: &End, index: u8) -> Vec<u8> {
    b.receive(1, [b.at(0..PREFIX + 10)]);
    a.post(
        [Wr::send(2, [a.at(0..10)]).along(&a.path(&route(gid(b, index), index), b.qp.number()))],
    );
    let wc = b.receives.expect(1, SUCCESS);
    assert_eq!((wc.wc_flags, wc.slid), (wc_flags::GRH, 0));
    let header = b.at(0..PREFIX).get();
    let back =
        b.context.return_address(1, &wc, &ibv_grh::read_from_bytes(&header).unwrap()).unwrap();
    assert_eq!((back.grh.dgid, back.grh.sgid_index), (gid(a, index), index));
    assert_eq!((back.is_global, back.grh.traffic_class), (1, 0x68));
    header
}

#[test]
fn a_datagram_comes_behind_its_ip_header() {
    alone(|| {
        let ports = [Port::new(), Port::new()];
        let [a, b] = ports.each_ref().map(datagram_end);
        // UDP, the two transport headers, 12 bytes with the padding, and the checksum.
        let len = 8 + 12 + 8 + 12 + 4;
        let ipv6 = [&[0x66, 0x8a, 0xbc, 0xde, 0, len, 17, 9][..], &gid(&a, 0).raw, &gid(&b, 0).raw];
        assert_eq!(header_of_datagram(&a, &b, 0), ipv6.concat());

        let header = header_of_datagram(&a, &b, 1);
        assert_eq!(header[20..30], [0x45, 0x68, 0, 20 + len, 0, 0, 0x40, 0, 9, 17]);
        assert_eq!(header[32..], [&gid(&a, 1).raw[12..], &gid(&b, 1).raw[12..]].concat());
        let words =
            header[20..].as_chunks().0.iter().map(|word| u32::from(u16::from_be_bytes(*word)));
        assert_eq!(words.sum::<u32>() % 0xffff, 0, "the checksum");
    });
}

#[test]
fn an_address_needs_a_gid_of_the_switch_and_a_source_of_the_same_version() {
    alone(|| {
        let port = Port::new();
        let end = datagram_end(&port);
        for index in [0, 1] {
            assert_eq!(end.context.query_gid_entry(1, index).unwrap().gid_type, gid_type::ROCE_V2);
        }
        let refusal = |address: ibv_ah_attr| end.pd.create_ah(&address).err();
        let elsewhere = ibv_gid { raw: "::ffff:192.0.2.1".parse::<Ipv6Addr>().unwrap().octets() };
        assert_eq!(
            refusal(ibv_ah_attr { is_global: 0, ..route(gid(&end, 0), 0) }),
            Some(Errno::EINVAL)
        );
        assert_eq!(refusal(route(gid(&end, 0), 1)), Some(Errno::EINVAL));
        assert_eq!(refusal(route(gid(&end, 1), 2)), Some(Errno::EINVAL));
        assert_eq!(refusal(route(elsewhere, 1)), Some(Errno::EHOSTUNREACH));
        assert_eq!(end.context.resolve_ethernet(&route(gid(&end, 1), 1)), Ok((port.mac(), 0xffff)));
    });
}

#[test]
fn an_ipv4_group_needs_no_lid() {
    alone(|| {
        let ports = [Port::new(), Port::new()];
        let [a, b] = ports.each_ref().map(datagram_end);
        let group = ibv_gid { raw: "::ffff:239.129.2.3".parse::<Ipv6Addr>().unwrap().octets() };
        b.qp.attach_mcast(group, 0).unwrap();
        b.receive(1, [b.at(0..PREFIX)]);
        a.post([Wr::send(2, []).along(&a.path(&route(group, 1), 0xff_ffff))]);
        b.receives.expect(1, SUCCESS);
        b.at(36..40).expect(&[239, 129, 2, 3]);
        assert_eq!(
            a.context.resolve_ethernet(&route(group, 1)),
            Ok(([1, 0, 0x5e, 1, 2, 3], 0xffff))
        );
    });
}
