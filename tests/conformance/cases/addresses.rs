//! Address handles and global routes.

use verbring_fixture::{End, PREFIX, Path, Rig, Setup, Wr};
use verbring_guest::Errno;
use verbring_guest::verbs::qp_state::{RTS, SQD};
use verbring_guest::verbs::qp_type::UD;
use verbring_guest::verbs::wc_status::{LOC_QP_OP_ERR, SUCCESS};
use verbring_guest::verbs::{ibv_ah_attr, ibv_global_route, ibv_grh, wc_flags};
use zerocopy::FromBytes;

cases![
    a_global_route_shows_in_the_prefix,
    a_reply_finds_its_way_by_the_return_address,
    a_handle_may_go_as_soon_as_its_send_is_posted,
    a_handle_of_another_domain_fails_the_send,
    an_address_must_name_a_port_and_a_source,
];

fn routed_to(end: &End) -> ibv_ah_attr {
    let grh = ibv_global_route {
        dgid: end.gid(),
        flow_label: 0xa_bcde,
        hop_limit: 9,
        traffic_class: 0x12,
        ..Default::default()
    };
    ibv_ah_attr { grh, is_global: 1, ..end.port_address() }
}

pub fn prefix(end: &End) -> ibv_grh {
    ibv_grh::read_from_bytes(&end.at(0..PREFIX).get()).unwrap()
}

fn a_global_route_shows_in_the_prefix(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    let sent = a.at(0..4096).fill(1);
    b.receive(1, [b.at(0..PREFIX + 4096)]);
    a.post([Wr::send(2, [a.at(0..4096)]).along(&a.path(&routed_to(&b), b.qp.number()))]);
    assert_eq!(b.receives.expect(1, SUCCESS).wc_flags, wc_flags::GRH);
    let (sgid, dgid) = (a.gid(), b.context.query_gid(1, 0).unwrap());
    // The length counts the two transport headers and the checksum.
    let (version_tclass_flow, paylen) = (0x612a_bcde_u32.to_be(), (4096_u16 + 24).to_be());
    let header = ibv_grh { version_tclass_flow, paylen, next_hdr: 0x1b, hop_limit: 9, sgid, dgid };
    assert_eq!(prefix(&b), header);
    b.at(PREFIX..PREFIX + 4096).expect(&sent);
}

fn a_reply_finds_its_way_by_the_return_address(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    let sl = if a.is_on_ethernet() { 0 } else { 3 };
    for address in [b.port_address(), routed_to(&b)] {
        let flags = if address.is_global == 0 { 0 } else { wc_flags::GRH };
        [&a, &b].into_iter().for_each(|end| end.receive(1, [end.at(0..PREFIX)]));
        a.post([Wr::send(2, []).along(&a.path(&ibv_ah_attr { sl, ..address }, b.qp.number()))]);
        let wc = b.receives.expect(1, SUCCESS);
        let back = b.context.return_address(1, &wc, &prefix(&b)).unwrap();
        b.post([Wr::send(3, []).along(&b.path(&back, wc.src_qp))]);
        let reply = a.receives.expect(1, SUCCESS);
        assert_eq!((reply.src_qp, reply.sl, reply.wc_flags), (b.qp.number(), sl, flags));
    }
    let (there, back) = (prefix(&b), prefix(&a));
    assert_eq!((back.sgid, back.dgid), (b.gid(), a.context.query_gid(1, 0).unwrap()));
    assert_eq!(back.version_tclass_flow, there.version_tclass_flow);
}

fn a_handle_may_go_as_soon_as_its_send_is_posted(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    for state in [RTS, SQD] {
        let path = a.path_to(&b);
        b.receive(1, [b.at(0..PREFIX)]);
        a.enter(state);
        a.post([Wr::send(2, []).along(&path)]);
        assert_eq!(path.ah.destroy(), Ok(()));
        let _successor = a.path(&ibv_ah_attr { dlid: 0, ..b.port_address() }, 0);
        a.resume();
        a.sends.expect(2, SUCCESS);
        b.receives.expect(1, SUCCESS);
    }
}

fn a_handle_of_another_domain_fails_the_send(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    let pd = a.context.alloc_pd().unwrap();
    let path = Path { ah: pd.create_ah(&b.port_address()).unwrap(), ..a.path_to(&b) };
    assert_eq!(pd.destroy(), Err(Errno::EBUSY));
    b.receive(1, [b.at(0..PREFIX)]);
    a.post([Wr::send(2, []).along(&path)]);
    a.sends.expect(2, LOC_QP_OP_ERR);
    b.expect_no_completion();
}

fn an_address_must_name_a_port_and_a_source(rig: &Rig) {
    let (a, b) = rig.unconnected(Setup::of(UD));
    let (mut no_port, mut no_source) = (b.port_address(), routed_to(&b));
    (no_port.port_num, no_source.grh.sgid_index) = (9, 200);
    for address in [no_port, no_source] {
        assert!(matches!(a.pd.create_ah(&address), Err(Errno::EINVAL | Errno::ENODATA)));
    }
}
