//! `verbring run` behaves like `env`, and explains each failure in one line.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use verbring_testing::{Running, compile_c, has_kvm, has_memory, has_programs, in_repository, run};

use crate::verbring_run;

#[track_caller]
fn is_refused(arguments: &[&str], status: i32, words: &str) {
    let found = run(verbring_run().args(arguments));
    let lines: Vec<&str> = found.stderr.lines().collect();
    // The argument parser, whose status is 2, adds a hint after an empty line.
    let alone = lines.get(1) == (status == 2).then_some(&"");
    assert!(alone && lines[0].contains(words), "{arguments:?}: {}", found.stderr);
    assert_eq!((found.status.code(), &*found.stdout), (Some(status), ""), "{arguments:?}");
}

#[test]
fn a_program_that_cannot_run_is_explained() {
    is_refused(&["verbring-no-such-program"], 127, "no such program; check the name and PATH");
    let folder = tempfile::tempdir().unwrap();
    for (name, content, mode, words) in [
        ("text", "words\n", 0o755, "not an ELF program"),
        ("script", "#!/etc/passwd\n", 0o755, "Permission denied"),
        ("plain", "", 0o644, "Permission denied"),
    ] {
        let path = folder.path().join(name);
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        is_refused(&[path.to_str().unwrap()], 126, words);
    }
}

#[test]
fn a_bad_option_is_explained() {
    is_refused(&["--memory", "lots", "true"], 2, "a size such as 512M");
    is_refused(&["--memory", "1M", "true"], 125, "at least 32 MiB");
    is_refused(&["--memory", "999G", "true"], 125, "at most 256 GiB");
    is_refused(&["--hca", "no-such-adapter", "true"], 125, "\"no-such-adapter\"");
    is_refused(&["--limit", "qps", "true"], 2, "NAME=VALUE");
    is_refused(&["--limit", "qp=1", "true"], 2, "the limits are contexts channels");
    is_refused(&["--workers", "0", "true"], 2, "1..=256");
    is_refused(&["--workers", "257", "true"], 2, "1..=256");
}

#[test]
fn a_machine_without_kvm_is_explained() {
    match fs::File::options().read(true).write(true).open("/dev/kvm") {
        Ok(_) => assert_eq!(run(verbring_run().arg("true")).success(), ""),
        Err(_) => is_refused(&["true"], 125, "/dev/kvm"),
    }
}

#[test]
fn an_option_that_the_machine_refuses_stops_the_program_from_starting() {
    if !has_kvm() {
        return;
    }
    is_refused(&["--worker-cpus", "999", "echo"], 125, "processor 999");
}

#[test]
fn arguments_environment_streams_and_status_pass_through() {
    if !has_kvm() {
        return;
    }
    let script = r#"read line; echo "$line $WORD $1"; echo aside >&2; exit 42"#;
    let mut command = verbring_run();
    command.args(["sh", "-c", script, "sh", "--stats"]).env("WORD", "two").stdin(Stdio::piped());
    let mut shell = Running::start(&mut command);
    shell.say("one");
    let found = shell.finish();
    assert_eq!((&*found.stdout, &*found.stderr), ("one two --stats\n", "aside\n"));
    assert_eq!(found.status.code(), Some(42));
}

#[test]
fn a_signal_reaches_the_program_and_the_statistics_are_still_written() {
    if !has_kvm() {
        return;
    }
    let stats = tempfile::NamedTempFile::new().unwrap();
    for (trap, end) in [("trap 'exit 7' TERM", (Some(7), None)), (":", (None, Some(libc::SIGTERM)))]
    {
        fs::write(&stats, "old content").unwrap();
        let script = format!("{trap}; echo ready; while :; do :; done");
        let mut command = verbring_run();
        command.arg("--stats").arg(stats.path()).args(["sh", "-c", &script]);
        let mut shell = Running::start(&mut command);
        shell.wait_for_line("ready");
        kill_process(Pid::from_child(shell.child()), Signal::TERM).unwrap();
        let found = shell.finish();
        assert_eq!(((found.status.code(), found.status.signal()), &*found.stderr), (end, ""));

        let stats: serde_json::Value = serde_json::from_slice(&fs::read(&stats).unwrap()).unwrap();
        assert!(stats["exits"]["syscall"].as_u64() > Some(0), "{stats}");
        for name in ["/exits/verbs", "/exits/doorbell", "/exits/wait", "/requests", "/completions"]
        {
            assert_eq!(stats.pointer(name), Some(&0.into()), "{name}");
        }
    }
}

#[test]
fn a_fork_is_refused_with_one_warning() {
    if !has_kvm() || !has_programs(&["perl"]) {
        return;
    }
    let found = run(verbring_run().args(["perl", "-e", "fork // print qq{$!\n} for 1, 2"]));
    let [line] = found.stderr.lines().collect::<Vec<_>>()[..] else { panic!("{found:?}") };
    assert!(line.contains("cannot fork") && line.contains("its own `verbring run`"), "{line}");
    assert_eq!(found.success(), "Function not implemented\n".repeat(2));
}

#[test]
fn a_program_that_is_linked_low_can_have_static_data_past_4_gib() {
    if !(has_kvm() && has_memory(6)) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let source = in_repository("host/vm/tests/runner/guests/array.c");
    let program = compile_c(&source, folder.path(), &["-mcmodel=medium", "-fno-PIE", "-no-pie"]);
    let found = run(verbring_run().arg(program));
    assert_eq!(found.status.code(), Some(7), "{found:?}");
}
