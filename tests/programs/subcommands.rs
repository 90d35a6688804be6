//! The commands beside `run` and `bench`, and the help.

use std::process::Command;

use verbring_testing::{Finished, has_kvm, has_programs, run};

use crate::verbring_run;

fn verbring(arguments: &[&str]) -> Finished {
    run(Command::new(env!("CARGO_BIN_EXE_verbring")).args(arguments))
}

#[test]
fn the_doctor_looks_at_everything_and_fails_only_without_kvm() {
    let found = verbring(&["doctor"]);
    let line = |topic| found.stdout.lines().find(|line| line[8..].starts_with(topic)).expect(topic);
    for topic in
        ["io_uring", "software adapter", "real adapter", "locked memory", "huge pages", "cores"]
    {
        assert!(line(topic).starts_with("ok") || line(topic).contains("; "), "{}", line(topic));
    }
    let kvm = has_kvm();
    assert_eq!(
        [found.status.success(), !line("KVM").starts_with("PROBLEM")],
        [kvm; 2],
        "{found:?}"
    );
}

#[test]
fn bash_completes_options() {
    if !has_programs(&["bash"]) {
        return;
    }
    let ask = "COMP_WORDS=(verbring run --tra); COMP_CWORD=2; _verbring verbring --tra run; echo $COMPREPLY";
    let script = verbring(&["completions", "bash"]).success() + ask;
    assert_eq!(run(Command::new("bash").args(["-c", &script])).success(), "--transport\n");
}

#[test]
fn a_folder_that_cannot_take_the_c_library_is_explained() {
    let found = verbring(&["c-library", "/dev/null"]);
    assert!(found.stderr.starts_with("verbring: cannot write \"/dev/null/lib/libverbring.a\""));
    assert_eq!(found.status.code(), Some(1));
}

#[test]
fn the_manual_has_every_option_and_the_help_has_examples() {
    let manual = include_str!("../../docs/command-line.md");
    for command in ["run", "bench", "c-library", "completions"] {
        let help = verbring(&[command, "--help"]).success();
        let (options, _) = help.split_once("Example").expect(command);
        for option in
            options.split_whitespace().filter(|word| word.starts_with("--") && *word != "--help")
        {
            let name = option.split(['[', ']', ',']).next().unwrap();
            assert!(manual.contains(&format!("`{name}")), "{option}");
        }
    }
}

#[test]
fn a_limit_reaches_the_guest_and_rust_log_shows_the_refusal() {
    if !has_kvm() || !has_programs(&["ibv_devinfo", "ibv_rc_pingpong"]) {
        return;
    }
    let shown = run(verbring_run().args(["--limit", "qps=2k", "ibv_devinfo", "-v"])).success();
    assert!(shown.lines().any(|line| line.split_whitespace().eq(["max_qp:", "2048"])), "{shown}");
    let mut command = verbring_run();
    let found = run(command.env("RUST_LOG", "debug").args(["--limit", "pds=0", "ibv_rc_pingpong"]));
    assert!(
        found.stderr.contains("pds=0") && found.stderr.contains("alloc_pd"),
        "{}",
        found.stderr
    );
}
