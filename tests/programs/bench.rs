//! `verbring bench` measures what it says. How fast anything was is not looked at.

use std::fs;
use std::process::Command;

use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use serde_json::Value;
use verbring_testing::{Running, compile_c, has_kvm, has_verbs_header, in_repository, run};

/// The report, the samples and the plot of one short round.
fn bench(arguments: &[&str]) -> (String, Value, String) {
    one_round(&[&["--quick"], arguments].concat())
}

fn one_round(arguments: &[&str]) -> (String, Value, String) {
    let folder = tempfile::tempdir().unwrap();
    let [json, plot] = ["samples.json", "plot.svg"].map(|name| folder.path().join(name));
    let mut command = Command::new(env!("CARGO_BIN_EXE_verbring"));
    command.args(["bench", "--rounds", "1"]).args(arguments);
    let report = run(command.arg("--json").arg(&json).arg("--plot").arg(&plot)).success();
    let [json, plot] = [json, plot].map(|path| fs::read_to_string(path).unwrap());
    (report, serde_json::from_str(&json).unwrap(), plot)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn sample<'a>(results: &'a Value, row: &str, series: &str) -> Option<&'a Value> {
    let row = list(&results["rows"]).iter().find(|found| found["id"] == row)?;
    list(&row["series"]).iter().find(|found| found["name"] == series).map(|it| &it["samples"][0])
}

fn only_the_exit_column_calls_verbs(results: &Value) {
    let [ring, exit] = ["ring", "exit"].map(|name| sample(results, "write-single", name).unwrap());
    assert!(ring["operations"].as_u64() > Some(0) && ring["exits"]["verbs"] == 0, "{ring}");
    assert!(exit["exits"]["verbs"].as_u64() > exit["operations"].as_u64(), "{exit}");
}

#[test]
fn every_row_is_measured_under_kvm() {
    if !has_kvm() {
        return;
    }
    let (report, results, plot) = bench(&[]);
    assert!(report.contains("KVM back end") && plot.contains("exit"), "{report}");
    only_the_exit_column_calls_verbs(&results);
    for row in list(&results["rows"]) {
        assert!(report.contains(row["title"].as_str().unwrap()), "{}", row["title"]);
        let ring = sample(&results, row["id"].as_str().unwrap(), "ring").unwrap();
        assert!(ring["operations"].as_u64() > Some(0), "{row}");
    }
    let rung = sample(&results, "doorbell", "ring").unwrap();
    assert!(rung["exits"]["doorbell"].as_u64() >= rung["operations"].as_u64(), "{rung}");
}

#[test]
fn without_kvm_no_exit_is_reported() {
    let (report, results, plot) =
        bench(&["--no-kvm", "--only", "write-,send-,bandwidth-4K,ranks-"]);
    assert!(report.contains("--no-kvm was given") && plot.contains("ring"), "{report}");
    assert!(sample(&results, "write-single", "ring").unwrap()["operations"].as_u64() > Some(0));
    assert_eq!(sample(&results, "write-single", "exit"), None);
}

#[test]
fn the_c_program_can_be_the_guest() {
    if !has_kvm() || !has_verbs_header() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let source = in_repository("benches/c/workload.c");
    let guest = compile_c(&source, folder.path(), &["-libverbs"]);
    let (_, results, _) =
        bench(&["--guest", guest.to_str().unwrap(), "--only", "write-,send-,two"]);
    only_the_exit_column_calls_verbs(&results);
}

#[track_caller]
fn nothing_is_judged(report: &str, results: &Value) {
    let targets = list(&results["targets"]);
    assert!(targets.iter().any(|target| target["measured"].is_object()), "{targets:?}");
    assert!(targets.iter().all(|target| target["met"].is_null()), "{targets:?}");
    assert!(report.contains("not judged") && !report.contains("Targets:"), "{report}");
}

#[test]
fn a_quick_run_gives_no_verdicts() {
    let (report, results, _) = bench(&["--no-kvm", "--only", "write-single"]);
    nothing_is_judged(&report, &results);
}

#[test]
fn a_busy_machine_is_reported_and_gives_no_verdicts() {
    // This thread's children share the one processor that it is on.
    let mut processor = CpuSet::new();
    processor.set(sched_getcpu());
    sched_setaffinity(None, &processor).unwrap();
    let _rival = Running::start(Command::new("sh").args(["-c", "while :; do :; done"]));
    let (report, results, _) =
        one_round(&["--no-kvm", "--only", "write-single", "--millis", "200"]);
    assert!(
        report.contains("too busy") && results["machine"]["load"]["is_busy"] == true,
        "{report}"
    );
    nothing_is_judged(&report, &results);
}

#[test]
fn the_software_adapter_has_its_own_rows_under_either_name() {
    for name in ["soft", "soft0"] {
        let (_, results, _) = bench(&["--no-kvm", "--hca", name, "--only", "idle-peers"]);
        assert!(sample(&results, "idle-peers", "ring").is_some(), "{name}: {results}");
    }
}
