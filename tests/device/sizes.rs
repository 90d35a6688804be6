//! Regions that are too large for the conformance matrix, and rings that are full.

use std::sync::Arc;

use verbring_fixture::hca::Nobody;
use verbring_fixture::{End, Guest, Receive, Setup, Wr};
use verbring_guest::verbs::wc_status::{LOC_LEN_ERR, REM_ACCESS_ERR, SUCCESS};
use verbring_guest::{Errno, Transport};

use crate::observed_rig;

tests![
    a_send_queue_is_rounded_up_to_a_power_of_two,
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

fn a_send_queue_is_rounded_up_to_a_power_of_two() {
    let guest = guest(Transport::Ring);
    let granted =
        |depth| End::new(&guest, Setup { depth, ..Setup::default() }).qp.cap().max_send_wr;
    assert_eq!([0, 1, 256, 257].map(granted), [0, 1, 256, 512]);
}
