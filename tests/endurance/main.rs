//! Long runs that lose nothing and leak nothing. `VERBRING_FULL=1` makes them as long as the manual
//! says, which wants `--release`.

mod connections;
mod leaks;
mod soak;
mod wakeups;

use std::env;

use libtest_mimic::{Arguments, Trial};
use verbring_testing::with_time_limit_as;

/// A name, a body, and its count in a short run and in a full one.
type Test = (&'static str, fn(u64), u64, u64);

fn main() {
    if let [_, role, place] = &Vec::from_iter(env::args())[..]
        && role == leaks::VICTIM_ROLE
    {
        leaks::victim(place);
    }
    let tests: [Test; _] = [
        (
            "operations_are_neither_lost_repeated_nor_reordered",
            soak::many_queues,
            2_000_000,
            1_000_000_000,
        ),
        ("one_ring_goes_round_and_round", soak::one_queue, 1_000_000, (1 << 32) + 1_000_000),
        (
            "guests_hand_messages_to_and_from_their_hosts",
            soak::direct_path,
            1_000_000,
            (1 << 32) + 1_000_000,
        ),
        ("no_wake_up_is_lost_between_guests", wakeups::conversations, 4_000, 1_000_000),
        ("no_wake_up_is_lost", wakeups::sleeps, 4_000, 1_000_000),
        ("creating_and_destroying_leaks_nothing", leaks::cycles, 3_000, 100_000),
        ("connections_in_turn_leak_nothing", connections::in_turn, 10_000, 1_000_000),
        ("a_thousand_connections_at_once_leak_nothing", connections::at_once, 2, 100),
        ("killed_guests_leave_nothing_behind", leaks::kills, 30, 1_000),
    ];
    let trials = tests.map(|(name, test, short, full)| {
        Trial::test(name, move || {
            // A full run may take any time, but each of its waits has a limit.
            match env::var_os("VERBRING_FULL") {
                Some(_) => test(full),
                None => with_time_limit_as(name, move || test(short)),
            }
            Ok(())
        })
    });
    // One at a time, since some take stock of the whole process.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials.into()).exit()
}
