//! Regions that are too large for the conformance matrix, and rings that are full.

use std::sync::Arc;

use verbring_fixture::hca::Nobody;
use verbring_fixture::{End, Guest, Receive, Setup, Wr};
use verbring_guest::verbs::wc_status::{LOC_LEN_ERR, REM_ACCESS_ERR, SUCCESS};
use verbring_guest::{Errno, Transport};

use crate::observed_rig;

tests![
    a_send_queue_has_slack_at_every_depth,
    a_server_may_have_a_channel_for_each_connection,
    a_region_over_two_gibibytes_is_reached_to_its_end,
    a_message_over_two_gibibytes_fails,
    shared_slots_come_back_from_behind_a_full_ring,
];

const LIMIT: usize = 1 << 31;
/// Only the pages that a test touches take memory.
const HUGE: usize = LIMIT + (1 << 20);

fn guest(transport: Transport) -> Arc<Guest> {
    Arc::new(Guest::soft(1, transport).0)
}

fn huge_end(guest: &Arc<Guest>) -> End {
    End::new(guest, Setup { memory: HUGE, ..Setup::default() })
}

fn a_region_over_two_gibibytes_is_reached_to_its_end() {
    for (transport, apart) in [(Transport::Ring, false), (Transport::Exit, true)] {
        let home = guest(transport);
        let a = End::new(&if apart { guest(transport) } else { home.clone() }, Setup::default());
        let b = huge_end(&home);
        End::join(&a, &b);
        for start in [LIMIT - 500, HUGE - 1000] {
            let (far, sent) = (b.at(start..start + 1000), a.at(0..1000).fill(start as u64));
            a.post([Wr::write(1, [a.at(0..1000)], far)]);
            a.sends.expect(1, SUCCESS);
            far.expect(&sent);
            a.receive(2, [a.at(1000..2000)]);
            b.post([Wr::send(3, [far])]);
            a.receives.expect(2, SUCCESS);
            a.at(1000..2000).expect(&sent);
        }
        a.post([Wr::write(4, [a.slot(0)], b.at(HUGE - 7..HUGE))]);
        a.sends.expect(4, REM_ACCESS_ERR);
    }
}

fn a_message_over_two_gibibytes_fails() {
    let a = huge_end(&guest(Transport::Ring));
    a.connect(a.address());
    assert_eq!(a.context.query_port(1).unwrap().max_msg_sz as usize, LIMIT);
    a.post([Wr::write(1, [a.at(0..LIMIT + 1)], a.at(0..0))]);
    a.sends.expect(1, LOC_LEN_ERR);
}

fn shared_slots_come_back_from_behind_a_full_ring() {
    // A queue this large gets a ring with no spare slots.
    let setup = Setup { depth: 1100, cq_entries: 1024, shared: true, ..Setup::default() };
    let (a, b) = observed_rig(Arc::new(Nobody), 1).0.pair_with(setup);
    let receives = |count| (0..count).map(|id| Receive::new(id, []));
    b.receive_all(receives(1100));
    for ids in [0..1024, 1024..1100] {
        a.post(ids.clone().map(|id| Wr::send(id, [])));
        a.sends.expect_all(ids, SUCCESS);
        b.qp.query().unwrap();
    }
    assert_eq!([b.qp.destroy(), b.receives.cq.destroy()], [Ok(()); 2]);
    assert_eq!(b.try_receive(receives(1101)), Err((1100, Errno::ENOMEM)));
}

fn a_send_queue_has_slack_at_every_depth() {
    let guest = guest(Transport::Ring);
    for (depth, granted) in [(0, 0), (1, 16), (16, 32), (17, 32), (256, 512), (257, 512)] {
        let end = End::new(&guest, Setup { depth, ..Setup::default() });
        assert_eq!((end.qp.cap().max_send_wr, end.qp.cap().max_recv_wr), (granted, depth));
    }
}

fn a_server_may_have_a_channel_for_each_connection() {
    let context = guest(Transport::Ring).device.open().unwrap();
    let channels: Result<Vec<_>, _> = (0..5000).map(|_| context.create_channel()).collect();
    assert_eq!(channels.map(|channels| channels.len()), Ok(5000));
}
