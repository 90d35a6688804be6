//! Seeded random sequences of verbs, by one program that prints all that it can observe.
//!
//! `docs/adapters.md` lists what the program leaves out of its account, and why.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use verbring_testing::{has_kvm, is_in_lab, run, verbring_run};

use crate::guests;

/// Each round has a seed of its own, counted from this variable or from 1.
const SEED: &str = "VERBRING_SEED";
const ROUNDS: &str = "VERBRING_ROUNDS";

/// What the specification names, and what Soft-RoCE may say in its place, with or without verbring.
const COARSER_IN_SOFT_ROCE: &[(&str, &str)] = &[
    ("local protection error", "local QP operation error"),
    ("local length error", "local QP operation error"),
    ("remote invalid request error", "remote operation error"),
];

fn account(command: &mut Command, program: &Path, device: &str) -> String {
    let [seed, rounds] = [(SEED, "1"), (ROUNDS, "150")]
        .map(|(variable, default)| env::var(variable).unwrap_or(default.into()));
    run(command.arg(program).args([device, &seed, &rounds])).success()
}

fn through(hca: &str, transport: &str, program: &Path) -> String {
    account(verbring_run!(hca).args(["--transport", transport]), program, hca)
}

#[track_caller]
fn expect_same(found: &str, expected: &str, allowed: &[(&str, &str)]) {
    let mut round = "";
    for (found, expected) in found.lines().zip(expected.lines()) {
        round = if found.starts_with("seed") { found } else { round };
        let is_allowed = |(ours, theirs): &(&str, &str)| found.replace(ours, theirs) == expected;
        assert!(
            found == expected || allowed.iter().any(is_allowed),
            "{round}\n{found}\n{expected}"
        );
    }
    assert_eq!(found.lines().count(), expected.lines().count());
}

#[test]
fn both_transports_agree_and_meet_every_outcome() {
    let Some(program) = guests::program("sequences").filter(|_| has_kvm()) else { return };
    let account = through("soft0", "ring", &program);
    expect_same(&account, &through("soft0", "exit", &program), &[]);
    let met = BTreeSet::from_iter(account.lines().filter_map(|line| line.split(": ").nth(1)));
    for outcome in [
        "success",
        "local length error",
        "local protection error",
        "Work Request Flushed Error",
        "remote access error",
        "remote invalid request error",
        "remote operation error",
        "RNR retry counter exceeded",
        "Invalid argument",
        "Device or resource busy",
    ] {
        assert!(met.contains(outcome), "no {outcome:?} in {met:?}");
    }
}

#[test]
fn native_and_ring_agree_on_soft_roce_and_the_software_adapter_with_them() {
    let Some(program) = guests::program("sequences").filter(|_| is_in_lab() && has_kvm()) else {
        return;
    };
    if !fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("6.1.") {
        let reason = "after a local error this Soft-RoCE flushes whatever is still under way";
        return writeln!(io::stderr(), "SKIPPED sequences on Soft-RoCE: {reason}").unwrap();
    }
    let native = account(&mut Command::new("env"), &program, "rxe0");
    expect_same(&through("rxe0", "ring", &program), &native, &[]);
    expect_same(&through("soft0", "ring", &program), &native, COARSER_IN_SOFT_ROCE);
}
