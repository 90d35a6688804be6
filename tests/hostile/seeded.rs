//! The fuzzers' bodies, on inputs from fixed seeds.

use verbring_testing::{seeded_inputs, with_time_limit};

use crate::log::record_warnings;

#[test]
fn random_calls_do_no_harm() {
    record_warnings();
    with_time_limit(|| seeded_inputs(200, 4000, verbring_fixture::adversary::ports));
}

#[test]
fn random_entries_do_no_harm() {
    record_warnings();
    with_time_limit(|| seeded_inputs(200, 4000, verbring_fixture::adversary::rings));
}

#[test]
fn scribbles_on_the_direct_path_do_no_harm() {
    record_warnings();
    with_time_limit(|| seeded_inputs(200, 2000, verbring_fixture::adversary::inboxes));
}

#[test]
fn random_commands_to_the_connection_manager_do_no_harm() {
    record_warnings();
    with_time_limit(|| seeded_inputs(200, 4000, verbring_fixture::adversary::commands));
}
