//! The adapter that the suite runs on, and the cases that it cannot pass.

use std::process::Command;
use std::{env, fs};

use verbring_ibverbs::ENVIRONMENT;
use verbring_soft_hca::SoftHca;
use verbring_testing::{StandIn, run};

use crate::cases::Case;

/// Names `soft-eth` or an adapter of libibverbs, to use in place of `soft0`.
const VARIABLE: &str = "VERBRING_TEST_HCA";

/// Parts of the names of cases, and why they are skipped.
type Gaps = &'static [(&'static str, &'static str)];

/// What no real adapter offers.
const THROUGH_LIBIBVERBS: Gaps = &[
    ("an_atomic_write", "ibv_post_send has no atomic write"),
    ("takes_nothing_from_a_stranger", "a packet does not name the queue pair that sent it"),
];

/// What Soft-RoCE lacks.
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
    ("a_drain_is_reported_on_request", "it reports a drain unasked"),
    ("a_misaligned_word", "its provider refuses the post, which tests/adapters covers"),
    ("more_than_the_mtu", "it drops such a datagram and reports success"),
    ("halts_only_the_send_queue", "it has no send-queue error"),
    ("a_q_key_with_its_high_bit", "it takes such a Q_Key as it is"),
    ("a_peer_that_starts_receiving_late", "with a timeout of zero it never sends again"),
    ("windows::bounds_and_rights", "it checks the region's bounds, not the window's"),
    ("a_send_invalidates_nothing", "it acknowledges an invalidation that it does not make"),
];

/// What it also lacks in Linux 6.1.
const SOFT_ROCE_6_1: Gaps = &[
    ("the_last_receive_is_reported", "it raises no IBV_EVENT_QP_LAST_WQE_REACHED"),
    ("outgrows_its_receive", "it fails the receiver"),
];

const AS_FLUSHED: &str = "it completes a request that has a local error as flushed";

/// What it also lacks in Linux 6.12.
const SOFT_ROCE_6_12: Gaps = &[
    ("a_handle_of_another_domain", AS_FLUSHED),
    ("a_waiting_send_fails_when", AS_FLUSHED),
    ("a_bad_local_key_fails", AS_FLUSHED),
    ("local_bounds_are_exact", AS_FLUSHED),
    ("a_local_key_of_another_domain", AS_FLUSHED),
    ("a_change_comes_after_earlier_posts", AS_FLUSHED),
    ("a_failure_comes_first", AS_FLUSHED),
    ("reset_revives_a_failed", AS_FLUSHED),
    ("must_be_invalidated_before", AS_FLUSHED),
    ("a_window_cannot_exceed", AS_FLUSHED),
    ("a_window_is_no_local_key", AS_FLUSHED),
    ("a_window_stays_in_its_domain", AS_FLUSHED),
    ("deregistration_comes_after_earlier", "it looks a key up after the post has returned"),
];

const WITH_RAW_PACKETS: Gaps = &[("what_is_not_reported", "it has raw packets")];

const WITHOUT_WINDOWS_OR_TIMESTAMPS: Gaps = &[
    ("windows::", "it binds no windows"),
    ("window_invalidation::", "it binds no windows"),
    ("a_bind_from_another_thread", "it binds no windows"),
    ("a_timestamp_lies", "it has no timestamps"),
    ("both_polls_serve", "it has no timestamps"),
];

const RDMAVT: Gaps = &[
    ("a_remote_address_cannot_wrap", "it needs an IOVA that can be a host address"),
    ("a_region_is_addressed_by_its_iova", "it needs an IOVA that can be a host address"),
];

/// These cases describe `soft0`. `tests/ethernet` has their counterparts.
const SOFT_ETH: Gaps = &[
    ("a_global_route_shows", "RoCE v2 has an IP header in its place"),
    ("the_flags_name", "it has flow steering too"),
    ("what_is_not_reported", "it has raw packets"),
    ("a_field_that_the_adapter_lacks", "it has VLAN and flow tags"),
];

/// By the start of the device's name.
const BY_DEVICE: &[(&str, Gaps)] = &[
    ("soft-eth", SOFT_ETH),
    ("rxe", SOFT_ROCE),
    ("mlx", WITH_RAW_PACKETS),
    ("bnxt_re", WITHOUT_WINDOWS_OR_TIMESTAMPS),
    ("hfi1", WITHOUT_WINDOWS_OR_TIMESTAMPS),
    ("hfi1", RDMAVT),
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
    !SoftHca::is_named(&name())
}

pub fn is_default() -> bool {
    env::var_os(VARIABLE).is_none()
}

fn find(gaps: Gaps, case: Case) -> Option<&'static str> {
    gaps.iter().find(|(part, _)| case.to_string().contains(part)).map(|(_, reason)| *reason)
}

/// Why the chosen adapter cannot pass `case`, if it cannot.
pub fn gap(case: Case) -> Option<&'static str> {
    let is_chosen = |(start, _): &&(&str, Gaps)| chosen().starts_with(start);
    let mut lists = BY_DEVICE.iter().filter(is_chosen).map(|(_, gaps)| *gaps).collect::<Vec<_>>();
    if chosen().starts_with("rxe") {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").expect("a release");
        lists.push(if release.starts_with("6.1.") { SOFT_ROCE_6_1 } else { SOFT_ROCE_6_12 });
    }
    if is_real() {
        lists.push(THROUGH_LIBIBVERBS);
    }
    lists.into_iter().find_map(|gaps| find(gaps, case))
}

/// Runs the suite in another process, on the stand-in for a vendor's provider.
pub fn suite_passes_on(provider: &'static str, device: &str) {
    let stand_in = StandIn::new(provider);
    for filter in ["process::ring::asleep::", "process::exit::normal::", "kvm::ring::normal::"] {
        let mut suite = Command::new(env::current_exe().expect("a path"));
        suite.arg(filter).env(VARIABLE, device).envs(ENVIRONMENT.iter().copied());
        run(stand_in.serve(&mut suite)).success();
    }
}

/// Runs the suite in another process, on the software adapter's Ethernet port.
pub fn suite_passes_on_ethernet() {
    for filter in ["fabric::ring::idle::", "process::exit::normal::", "kvm::ring::normal::"] {
        let mut suite = Command::new(env::current_exe().expect("a path"));
        run(suite.arg(filter).env(VARIABLE, SoftHca::ETHERNET_NAME)).success();
    }
}
