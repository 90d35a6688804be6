//! Joining a group makes the sender one of its members, which it seldom is otherwise.

use verbring_fixture::{Guest, Rig, Setup, Wr};
use verbring_guest::Transport;
use verbring_guest::verbs::wc_status::SUCCESS;
use verbring_guest::verbs::{ibv_ah_attr, ibv_gid, ibv_global_route, qp_state, qp_type};
use verbring_testing::with_time_limit;

/// `mckey` ends like this.
#[test]
fn datagrams_reach_the_group_although_their_sender_ends_at_once() {
    const LID: u16 = 0xc001;
    with_time_limit(|| {
        for transport in [Transport::Ring, Transport::Exit] {
            let [first, second] = [(); 2].map(|()| Guest::soft(1, transport).0);
            let (sender, member) = Rig::between(first, second).pair_with(Setup::of(qp_type::UD));
            let own = u128::from(member.address().lid);
            let dgid = ibv_gid { raw: (0xff12 << 112 | own).to_be_bytes() };
            [&sender, &member].iter().for_each(|end| end.qp.attach_mcast(dgid, LID).unwrap());
            (0..60).for_each(|id| member.receive(id, [member.at(0..64)]));
            let grh = ibv_global_route { dgid, ..Default::default() };
            let address =
                ibv_ah_attr { grh, dlid: LID, is_global: 1, port_num: 1, ..Default::default() };
            let path = sender.path(&address, 0xff_ffff);
            sender.post((0..60).map(|id| Wr::send(id, []).along(&path).unsignalled()));
            sender.enter(qp_state::RESET);
            (0..60).for_each(|id| _ = member.receives.expect(id, SUCCESS));
        }
    });
}
