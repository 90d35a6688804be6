//! Multicast groups.

use verbring_fixture::{End, PREFIX, Path, Rig, Setup, Wr};
use verbring_guest::Errno;
use verbring_guest::verbs::qp_type::{RC, UD};
use verbring_guest::verbs::wc_status::SUCCESS;
use verbring_guest::verbs::{ibv_ah_attr, ibv_gid, ibv_global_route, wc_flags};

use super::addresses::prefix;
use super::datagrams::settle;

cases![
    every_member_gets_one_copy,
    a_detached_member_gets_nothing_and_the_others_still_do,
    a_member_cannot_be_destroyed,
    only_a_datagram_queue_pair_joins_and_only_a_group,
];

const LID: u16 = 0xc001;

/// A group that no other test has, although all of them share the fabric.
pub fn group_of(founder: &End, index: u16) -> ibv_gid {
    // By the GID, since on Ethernet every LID is zero.
    let port = u128::from_be_bytes(founder.gid().raw) & 0xffff;
    let own = port << 48 | u128::from(founder.qp.number()) << 16 | u128::from(index);
    ibv_gid { raw: (0xff12 << 112 | own).to_be_bytes() }
}

fn path_to(sender: &End, dgid: ibv_gid) -> Path {
    let grh = ibv_global_route { dgid, ..Default::default() };
    let address = ibv_ah_attr { grh, dlid: LID, is_global: 1, port_num: 1, ..Default::default() };
    sender.path(&address, 0xff_ffff)
}

fn every_member_gets_one_copy(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    let (c, stranger, group) = (b.cousin(UD), b.cousin(UD), group_of(&b, 0));
    End::join(&c, &stranger);
    stranger.qp.attach_mcast(group_of(&b, 1), LID).unwrap();
    stranger.receive(1, [b.at(0..200)]);
    let members = [(&a, 0), (&b, 0), (&c, 200)];
    for (member, start) in members {
        for id in [1, 2] {
            member.receive(id, [member.at(start..start + 200)]);
            member.qp.attach_mcast(group, LID).unwrap();
        }
    }
    let sent = a.at(1000..1100).fill(1);
    a.post([Wr::send(3, [a.at(1000..1100)]).along(&path_to(&a, group))]);
    a.sends.expect(3, SUCCESS);
    for (member, start) in members {
        let wc = member.receives.expect(1, SUCCESS);
        assert_eq!((wc.src_qp, wc.wc_flags), (a.qp.number(), wc_flags::GRH));
        member.at(start + PREFIX..start + PREFIX + 100).expect(&sent);
    }
    assert_eq!(prefix(&b).dgid, group);
    settle(&a, &b);
    [&a, &b, &c, &stranger].into_iter().for_each(End::expect_no_completion);
}

fn a_detached_member_gets_nothing_and_the_others_still_do(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    let (c, group) = (b.cousin(UD), group_of(&b, 0));
    c.connect(a.address());
    for member in [&b, &c] {
        member.qp.attach_mcast(group, LID).unwrap();
        member.receive(1, [member.at(0..PREFIX)]);
    }
    assert_eq!(b.qp.detach_mcast(group, LID), Ok(()));
    assert_eq!(b.qp.detach_mcast(group, LID), Err(Errno::EINVAL));
    let path = path_to(&a, group);
    a.post([Wr::send(2, []).along(&path)]);
    c.receives.expect(1, SUCCESS);
    c.qp.detach_mcast(group, LID).unwrap();
    a.post([Wr::send(3, []).along(&path)]);
    a.sends.expect_all([2, 3], SUCCESS);
    settle(&a, &b);
    b.expect_no_completion();
}

fn a_member_cannot_be_destroyed(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup::of(UD));
    let group = group_of(&b, 0);
    b.qp.attach_mcast(group, LID).unwrap();
    assert_eq!(b.qp.destroy(), Err(Errno::EBUSY));
    b.receive(1, [b.at(0..PREFIX)]);
    let path = if a.has_soft_roce() { a.path_to(&b) } else { path_to(&a, group) };
    a.post([Wr::send(2, []).along(&path)]);
    b.receives.expect(1, SUCCESS);
    b.qp.detach_mcast(group, LID).unwrap();
    assert_eq!(b.qp.destroy(), Ok(()));
}

fn only_a_datagram_queue_pair_joins_and_only_a_group(rig: &Rig) {
    let (a, _) = rig.unconnected(Setup::of(UD));
    let outcomes = [
        a.cousin(RC).qp.attach_mcast(group_of(&a, 0), LID),
        a.qp.attach_mcast(a.context.query_gid(1, 0).unwrap(), LID),
    ];
    assert_eq!(outcomes, [Err(Errno::EINVAL); 2]);
    if !a.is_on_ethernet() {
        assert_eq!(a.qp.attach_mcast(group_of(&a, 0), a.address().lid), Err(Errno::EINVAL));
    }
    assert_eq!(a.qp.destroy(), Ok(()));
}
