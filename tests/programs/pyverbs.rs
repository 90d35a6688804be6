//! rdma-core's own test suite, inside the guest.

use std::collections::BTreeSet;
use std::process::Command;

use verbring_testing::{has_file, has_kvm, has_programs, is_root, run, verbring_run};

const SUITE: &str = "/usr/share/doc/rdma-core/tests";
/// The only Python that finds Debian's packages.
const PYTHON: &str = "/usr/bin/python3";
/// The suite skips whatever answers `EOPNOTSUPP`, so its own verdict would hide a lost verb.
const MUST_PASS: &str = include_str!("pyverbs-passes.txt");
const MUST_ALSO_PASS_ON_ETHERNET: &str = include_str!("pyverbs-passes-on-ethernet.txt");

/// The tests that a verbose report shows as passed. A verdict may come lines after its name.
fn passes(report: &str) -> BTreeSet<&str> {
    let mut current = None;
    let passed = report.lines().filter_map(|line| {
        if let Some((_, rest)) = line.split_once(" (tests.") {
            current = rest.split(')').next();
        }
        current.take_if(|_| line == "ok" || line.ends_with(" ... ok"))
    });
    passed.collect()
}

fn run_suite(adapter: &str, transport: &str, must_pass: &[&str]) {
    let installed = has_file(&format!("{SUITE}/run_tests.py")) && has_file(PYTHON);
    if !(installed && has_programs(&["gunzip"]) && has_kvm()) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    run(Command::new("cp").args(["-RL", SUITE]).arg(folder.path())).success();
    run(Command::new("gunzip").arg("-r").arg(folder.path())).success();

    let mut suite = verbring_run!(adapter);
    suite.args(["--transport", transport, PYTHON, "tests/run_tests.py", "--dev", adapter, "-v"]);
    let found = run(suite.current_dir(&folder));
    let verdict = found.stderr.lines().rfind(|line| line.starts_with("OK"));
    assert!(found.status.success() && verdict.is_some(), "{}\n{}", found.status, found.stderr);
    let passed = passes(&found.stderr);
    let lost: Vec<&str> = must_pass
        .iter()
        .flat_map(|list| list.lines())
        .filter(|name| !passed.contains(name))
        .collect();
    assert!(lost.is_empty(), "these did not pass: {lost:#?}\n{}", found.stderr);
}

#[test]
fn ring() {
    run_suite("soft0", "ring", &[MUST_PASS]);
}

#[test]
fn exit() {
    run_suite("soft0", "exit", &[MUST_PASS]);
}

/// One transport after the other, since two guests would get each other's frames.
#[test]
fn ethernet() {
    // The suite skips raw packets for any other user, although this adapter needs no privilege.
    if is_root() {
        for transport in ["ring", "exit"] {
            run_suite("soft-eth", transport, &[MUST_PASS, MUST_ALSO_PASS_ON_ETHERNET]);
        }
    }
}
