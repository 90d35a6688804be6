//! The adapter that the suite runs on, and the cases that it cannot pass.

use std::env;

use verbring_guest::Transport;
use verbring_testing::{run, verbring_run};

use crate::cases::{self, Case};
use crate::mode::{Mode, Place, Worker};

pub const NESTED_ROLE: &str = "--nested";
/// Names an adapter of libibverbs, to use in place of the software adapter.
const VARIABLE: &str = "VERBRING_TEST_HCA";

/// Parts of the names of cases, and why they are skipped.
type Gaps = &'static [(&'static str, &'static str)];

/// What no real adapter offers.
const THROUGH_LIBIBVERBS: Gaps = &[
    ("an_atomic_write", "ibv_post_send has no atomic write"),
    ("takes_nothing_from_a_stranger", "a packet does not name the queue pair that sent it"),
    ("outgrows_its_receive", "hardware fails the receiver, as Soft-RoCE does before Linux 6.12"),
    ("sleeps_through_plain_receives", "a completion does not say whether it was solicited"),
];

/// What Soft-RoCE lacks, in Linux 6.1.
const SOFT_ROCE: Gaps = &[
    ("xrc::", "it has no XRC"),
    ("a_timestamp_lies", "it has no timestamps"),
    ("both_polls_serve", "it has no timestamps"),
    ("the_flags_name", "it has no XRC and no timestamps"),
    ("a_global_route_shows", "RoCE v2 has an IP header in its place"),
    ("every_member_gets_one", "it does not loop multicast back"),
    ("a_detached_member", "it does not loop multicast back"),
    ("a_responder_reports", "it raises no event for a refused request"),
    ("an_error_does_not_overtake", "it raises no event for a refused request"),
    ("the_notifier_counts_events", "it raises no event for a refused request"),
    ("the_first_message_in_rtr", "it raises no IBV_EVENT_COMM_EST"),
    ("the_last_receive_is_reported", "it raises no IBV_EVENT_QP_LAST_WQE_REACHED"),
    ("a_drain_is_reported_on_request", "it reports a drain unasked"),
    ("a_misaligned_word", "its provider refuses the post, which tests/adapters covers"),
    ("more_than_the_mtu", "it drops such a datagram and reports success"),
    ("halts_only_the_send_queue", "it has no send-queue error"),
    ("a_q_key_with_its_high_bit", "it takes such a Q_Key as it is"),
    ("a_peer_that_starts_receiving_late", "with a timeout of zero it never sends again"),
    ("windows::bounds_and_rights", "it checks the region's bounds, not the window's"),
    ("a_send_invalidates_nothing", "it acknowledges an invalidation that it does not make"),
];

/// The name for [`verbring_fixture::hca::open`].
pub fn chosen() -> String {
    env::var(VARIABLE).unwrap_or_else(|_| "soft".into())
}

/// The name that guests see.
pub fn name() -> String {
    env::var(VARIABLE).unwrap_or_else(|_| "soft0".into())
}

pub fn is_real() -> bool {
    env::var_os(VARIABLE).is_some()
}

fn find(gaps: Gaps, case: Case) -> Option<&'static str> {
    gaps.iter().find(|(part, _)| case.to_string().contains(part)).map(|(_, reason)| *reason)
}

/// Why the chosen adapter cannot pass `case`, if it cannot.
pub fn gap(case: Case) -> Option<&'static str> {
    let of_soft_roce = || find(SOFT_ROCE, case).filter(|_| chosen().starts_with("rxe"));
    find(THROUGH_LIBIBVERBS, case).filter(|_| is_real()).or_else(of_soft_roce)
}

/// The back end for real adapters can also drive a guest's `libibverbs.so.1`, and so the software
/// adapter. That is how the cases that Soft-RoCE lacks get to try it.
pub fn back_end_passes_what_soft_roce_lacks() {
    let mut command = verbring_run!("soft");
    command.arg(env::current_exe().unwrap()).arg(NESTED_ROLE);
    assert_eq!(run(command.env(VARIABLE, "soft0")).success(), "Ring passed\nExit passed\n");
}

/// The guest of that test.
pub fn nested() {
    let is_left = |case: &Case| find(SOFT_ROCE, *case).is_some() && gap(*case).is_none();
    for transport in [Transport::Ring, Transport::Exit] {
        let mode = Mode { place: Place::Process, transport, worker: Worker::Normal };
        let (rig, _machine) = mode.start_in_process();
        cases::all().filter(is_left).for_each(|case| (case.run)(&rig));
        println!("{transport:?} passed");
    }
}
