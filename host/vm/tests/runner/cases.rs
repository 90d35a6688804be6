//! The cases of `guests/cases.c`.

use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, fs};

use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGTERM};
use libtest_mimic::Trial;
use rustix::process::{Pid, Signal, kill_process};
use verbring_testing::{Finished, Running, TIME_LIMIT, run, with_time_limit};

use crate::launcher::{LIBRARY, MAILBOX, guest};
use crate::{guests, kvm_test, kvm_tests};

/// Cases that Linux passes too. They also run natively, which keeps them honest.
const LIKE_LINUX: &[&str] = &[
    "fresh_pages_are_zero",
    "large_mappings_are_sparse_unless_populated",
    "files_map_shared_and_private",
    "read_only_files_are_copied_only_for_writing",
    "calls_reach_every_kind_of_shared_mapping",
    "calls_fail_past_the_end_of_a_mapped_file",
    "mappings_shrink_grow_and_move",
    "shared_files_move_and_grow",
    "segments_attach_until_the_last_detach",
    "discarded_pages_show_their_origin_again",
    "a_private_mapping_shows_what_its_file_gains",
    "bad_mappings_fail_as_on_linux",
    "a_program_can_choose_its_addresses",
    "proc_lists_the_programs_mappings",
    "blocks_that_grow_in_turn_stay_one_mapping_each",
    "growth_by_pages_neither_backs_nor_often_moves_a_block",
    "every_kind_of_mapping_grows",
    "untouched_memory_costs_little",
    "threads_can_have_large_stacks",
    "the_stack_follows_its_limit",
    "mappings_need_no_descriptors",
    "a_mapping_keeps_record_locks_as_they_are",
    "memory_is_no_file_to_the_size_limit",
    "the_address_limit_counts_only_the_program",
    "the_data_limit_counts_only_private_writable_memory",
    "exec_keeps_and_drops_what_linux_does",
    "a_failed_exec_says_why_and_changes_nothing",
    "a_handler_repairs_faults",
    "faults_are_exact_while_another_thread_protects",
    "an_alternate_stack_survives_overflow",
    "threads_share_memory_and_have_their_own",
    "threads_can_outnumber_vcpus_over_time",
    "exit_stops_spinning_and_blocked_threads",
    "the_first_thread_may_end_first",
    "threads_can_be_cancelled_and_abandon_mutexes",
    "affinity_and_usage_are_the_hosts",
    "clocks_never_go_back_and_agree_with_the_kernel",
    "masks_defer_signals",
    "a_fault_can_be_queued_again",
    "no_trap_is_lost_to_a_signal",
    "calls_restart_only_with_sa_restart",
    "a_spinning_thread_takes_signals_and_keeps_its_registers",
    "no_signal_is_lost_among_system_calls",
    "poll_select_and_epoll_see_the_same",
    "select_reads_no_further_than_the_table",
    "poll_writes_only_its_results",
    "a_link_to_stdout_follows_a_redirection",
    "sockets_connect_on_loopback",
    "descriptors_travel_over_sockets",
    "proc_names_the_program_and_its_descriptors",
    "names_in_the_descriptor_folder_are_the_programs",
];

const GUEST_ONLY: &[&str] = &[
    "stacks_lie_below_4_gib",
    "bad_pointers_give_efault",
    "there_is_no_fork",
    "port_writes_reach_the_device_from_all_threads",
    "doorbells_reach_the_eventfd",
    "reserved_memory_stays_the_devices",
    "pinned_pages_outlive_their_mapping",
    "new_pages_can_take_the_address_of_pinned_ones",
    "frames_are_freed_with_their_last_holder",
    "a_pin_loses_no_write_of_another_thread",
    "a_pin_neither_fails_nor_shortens_a_blocked_call",
    "a_pin_loses_no_futex_waiter",
    "a_pin_keeps_the_lock_of_each_page",
    "pinned_pages_move_and_grow_with_their_mapping",
    "a_ring_is_one_piece_wherever_its_frames_lie",
    "a_device_lends_a_file_and_takes_it_back",
    "a_device_hears_of_each_change_to_pinned_pages",
    "exec_restarts_devices",
    "scattered_pins_come_to_share_mappings",
    "the_runner_survives_a_program_that_takes_all_mappings",
    "devices_see_read_only_files",
    "pins_check_rights_and_follow_shared_files",
    "pins_show_a_shared_mapping_as_asked_or_fail",
    "the_runners_descriptors_are_out_of_reach",
    "placeholders_fill_in_for_what_the_host_lacks",
    "only_system_calls_count_as_exits",
];

/// Cases that die: by which signal, and with what in the runner's one line.
const FATAL: &[(&str, i32, &[&str])] = &[
    ("null_pointer", SIGSEGV, &["null pointer dereference at rip 0x", "address 0x10\n"]),
    ("unmapped_address", SIGSEGV, &["unmapped memory", "address 0x50000008\n"]),
    ("far_address", SIGSEGV, &["unmapped memory", "address 0x123400000000\n"]),
    ("read_only_memory", SIGSEGV, &["write to read-only", "address 0x60000005\n"]),
    ("past_end_of_file", SIGBUS, &["past the end", "address 0x60000000\n"]),
    ("invalid_instruction", SIGILL, &["#UD"]),
    ("division_by_zero", SIGFPE, &["#DE"]),
    ("privileged_instruction", SIGSEGV, &["#GP"]),
    ("unserved_port", SIGSEGV, &["no device"]),
    ("stack_overflow", SIGSEGV, &["stack overflow", "address"]),
    ("thread_stack_overflow", SIGSEGV, &["stack overflow", "address"]),
    ("redirect_stderr_and_fault", SIGSEGV, &["null pointer"]),
    ("non_canonical_handler", SIGSEGV, &["(#GP) at rip 0x4000000000000000\n"]),
    ("non_canonical_return", SIGSEGV, &["(#GP) at rip 0x4000000000000000\n"]),
    ("abort", SIGABRT, &["signal 6"]),
    ("broken_pipe", SIGPIPE, &["signal 13"]),
];

pub fn trials() -> Vec<Trial> {
    let mut trials = kvm_tests![
        a_substituted_library_loads,
        guests_share_a_segment,
        a_guest_opens_a_peers_descriptor,
        a_pin_loses_no_write_of_another_guest,
        random_changes_end_as_on_linux,
        clocks_need_no_exits,
        a_signal_from_outside_ends_the_guest,
        ignored_and_blocked_signals_are_inherited,
        closing_stdout_reaches_the_reader
    ];
    trials.extend(LIKE_LINUX.iter().map(|name| {
        crate::test(&format!("native::{name}"), || passes(Command::new(guests::cases()).arg(*name)))
    }));
    let passing = LIKE_LINUX.iter().chain(GUEST_ONLY);
    trials.extend(passing.map(|name| kvm_test(name, || passes(&mut case(name)))));
    trials.extend(FATAL.iter().map(|(name, signal, words)| {
        kvm_test(&format!("dies_of_{name}"), || dies(run(&mut case(name)), *signal, words))
    }));
    trials
}

fn case(name: &str) -> Command {
    let mut command = guest(guests::cases());
    command.args([name, MAILBOX]);
    command
}

fn passes(command: &mut Command) {
    assert_eq!(run(command).success(), "ok\n");
}

fn dies(end: Finished, signal: i32, words: &[&str]) {
    assert_eq!((end.status.signal(), end.status.core_dumped()), (Some(signal), false), "{end:?}");
    assert!(words.iter().all(|word| end.stderr.contains(word)), "{end:?}");
    assert_eq!(end.stderr.lines().count(), 1, "{end:?}");
}

fn a_substituted_library_loads() {
    passes(case("a_substituted_library_loads").env(LIBRARY, guests::greet(&["-shared", "-fPIC"])));
}

/// Runs the case `taker` with what `offerer` prints after `prefix`, and then lets that one finish.
fn meet(offerer: &str, prefix: &str, taker: &str) {
    let mut first = Running::start(case(offerer).stdin(Stdio::piped()));
    passes(case(taker).env("OFFER", first.wait_for_line(prefix)));
    first.say("done");
    first.finish().success();
}

fn guests_share_a_segment() {
    meet("offer_a_segment", "segment ", "write_to_a_segment");
}

fn a_guest_opens_a_peers_descriptor() {
    meet("offer_a_descriptor", "process ", "open_a_peers_descriptor");
}

fn a_pin_loses_no_write_of_another_guest() {
    meet("pin_under_a_peers_writes", "memory ", "write_to_a_peer");
}

fn random_changes_end_as_on_linux() {
    for seed in 0..env::var("VERBRING_TEST_SEEDS").map_or(3, |count| count.parse().unwrap()) {
        let seeded = |command: &mut Command| run(command.env("SEED", seed.to_string())).success();
        let native = seeded(Command::new(guests::cases()).arg("random_changes"));
        let in_guest = seeded(&mut case("random_changes"));
        for (expected, found) in native.lines().zip(in_guest.lines()) {
            assert_eq!(found, expected, "seed {seed}");
        }
        for outcome in ["mremap 0", "mremap 12", "pinned", "signal 7.2", "signal 11.2", "pread 14"]
        {
            assert!(native.contains(outcome), "seed {seed} never reaches {outcome}");
        }
    }
}

fn clocks_need_no_exits() {
    let sources = "/sys/devices/system/clocksource/clocksource0/available_clocksource";
    if fs::read_to_string(sources).is_ok_and(|names| !names.contains("tsc")) {
        return eprintln!("SKIPPED clocks_need_no_exits: the kernel does not trust the TSC");
    }
    passes(&mut case("clocks_need_no_exits"));
}

fn a_signal_from_outside_ends_the_guest() {
    let mut running = Running::start(&mut case("spin_until_killed"));
    let deadline = Instant::now() + TIME_LIMIT;
    while running.stdout().is_empty() && Instant::now() < deadline {
        sleep(Duration::from_millis(5));
    }
    kill_process(Pid::from_child(running.child()), Signal::TERM).unwrap();
    dies(running.finish(), SIGTERM, &["signal 15"]);
}

fn ignored_and_blocked_signals_are_inherited() {
    let inner = case("inherits_ignores_and_mask");
    let mut command = Command::new("env");
    command.args(["--ignore-signal=HUP,PIPE", "--block-signal=USR2"]);
    passes(command.arg(inner.get_program()).args(inner.get_args()));
}

fn closing_stdout_reaches_the_reader() {
    with_time_limit(|| {
        let mut command = case("close_stdout_and_wait");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(child.stdout.take().unwrap().read(&mut [0]).unwrap(), 0);
        assert_eq!(child.try_wait().unwrap(), None);
        assert!(child.wait().unwrap().success());
    });
}
