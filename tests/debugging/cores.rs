//! Core files, as gdb reads them.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;
use verbring_testing::{Running, has_kvm, run};

use crate::guests::{line, program};
use crate::{assert_in_order, gdb, has_kvm_and_gdb, verbring_run_in};

/// Lets a guest crash in `folder`, and returns what the runner has printed.
#[track_caller]
fn crash(folder: &Path, core_limit: &str, name: &str, case: &str) -> String {
    let end = run(verbring_run_in(folder, core_limit).arg(program(name)).arg(case));
    assert_eq!(end.status.signal(), Some(libc::SIGSEGV), "{end:?}");
    end.stderr
}

/// The folder of a crash, and what gdb answers to `commands` there. It must not warn of anything.
fn examine(name: &str, case: &str, commands: &[&str]) -> (TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    crash(folder.path(), "unlimited", name, case);
    let end = run(gdb(folder.path(), commands).arg(program(name)).arg("core"));
    assert!(!end.stderr.contains("warning: "), "{end:#?}");
    (folder, end.stdout + &end.stderr)
}

fn file_names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|it| it.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

#[test]
fn gdb_finds_function_line_and_variable_in_every_thread() {
    if !has_kvm_and_gdb() {
        return;
    }
    let commands = [
        "backtrace",
        "print value",
        "print factor",
        "frame function work",
        "print input",
        "print own",
        "thread apply all -s -q frame function main",
        "thread apply all -s -q frame apply all -s -q print hours",
        "print $_inferior_thread_count",
    ];
    let expected = [
        "Program terminated with signal SIGSEGV",
        "store (value=42, place=0x48) at ",
        &line("libscale.so", "store"),
        "scale (value=14, result=0x48) at ",
        "work (place=0x48) at ",
        &line("threads", "call scale"),
        "$1 = 42\n$2 = 3\n",
        "$3 = 14\n$4 = 77\n",
        "main (argc=2) at ",
        "$5 = 7.5\n$6 = 3\n",
    ];
    assert_in_order(&examine("threads", "crash", &commands).1, &expected);
}

#[test]
fn a_core_file_holds_the_pages_in_use_and_no_others() {
    if !has_kvm_and_gdb() {
        return;
    }
    let commands = [
        r#"printf "%s, %s\n", sparse, sparse + 7 * 64 * 1048576"#,
        r#"printf "%s, %s\n", shared + 100 * 1048576, registered"#,
        r#"printf "%d %d %d\n", sparse[33 * 1048576], shared[0], zeroed[1024]"#,
        "print *secret",
    ];
    let (folder, answers) = examine("crashes", "memory", &commands);
    let expected = ["block 0, block 7\nshared, registered\n0 0 0\n", "Cannot access memory"];
    assert_in_order(&answers, &expected);
    let core = fs::read(folder.path().join("core")).unwrap();
    assert!(core.len() < 2 << 20, "{} bytes", core.len());
    assert!(!core.windows(11).any(|bytes| bytes == b"password 42"));
}

#[test]
fn gdb_gets_the_verbs_library_that_the_guest_had() {
    if has_kvm_and_gdb() {
        let (folder, answers) = examine("crashes", "in_verbs", &["backtrace"]);
        let expected =
            ["ibv_get_device_list () from ", "/core-libibverbs.so.1", "in_verbs", "main"];
        assert_in_order(&answers, &expected);
        assert_eq!(file_names(folder.path()), ["core", "core-libibverbs.so.1"]);
    }
}

#[test]
fn the_limit_is_respected() {
    if !has_kvm() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let silent = crash(folder.path(), "0", "crashes", "in_verbs");
    assert!(!silent.contains("core"), "{silent}");
    let refusal = crash(folder.path(), "16", "crashes", "in_verbs");
    assert_in_order(&refusal, &["cannot dump core: it needs ", " KiB; raise ulimit -c"]);
    assert_eq!(file_names(folder.path()), [""; 0]);
    assert!(crash(folder.path(), "8192", "crashes", "null").contains("core dumped to "));
}

#[test]
fn an_exit_and_a_plain_signal_leave_no_core_file() {
    if !has_kvm() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    for script in ["exit 3", "kill -TERM $$"] {
        let end = run(verbring_run_in(folder.path(), "unlimited").args(["sh", "-c", script]));
        assert_eq!((&*end.stderr, file_names(folder.path()).len()), ("", 0));
    }
}

#[test]
fn a_core_file_is_private_and_replaces_or_follows_nothing() {
    if !has_kvm() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("precious"), "kept").unwrap();
    symlink("absent", folder.path().join("core")).unwrap();
    // The shell has the process id that the runner is going to have.
    let script =
        r#"umask 0; ln precious core.$$; ln -s precious core.$$.2-libibverbs.so.1; exec "$@""#;
    let runner = verbring_run_in(folder.path(), "unlimited");
    let mut shell = Command::new("sh");
    shell.args(["-c", script, "sh"]).arg(runner.get_program()).args(runner.get_args());
    let mut running =
        Running::start(shell.arg(program("crashes")).arg("in_verbs").current_dir(&folder));
    let core = folder.path().join(format!("core.{}.2", running.child().id()));
    let end = running.finish();
    assert!(end.stderr.ends_with(&format!("core dumped to {core:?}\n")), "{end:#?}");
    assert_eq!(fs::metadata(core).unwrap().mode() & 0o7777, 0o600);
    assert_eq!(fs::read_to_string(folder.path().join("precious")).unwrap(), "kept");
    assert!(!folder.path().join("absent").exists());
}

#[test]
fn ranks_that_crash_in_one_folder_keep_a_core_file_each() {
    if !has_kvm_and_gdb() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let crashes = program("crashes");
    let start =
        |case| Running::start(verbring_run_in(folder.path(), "unlimited").arg(&crashes).arg(case));
    let cases = ["bad_call", "failed_assertion", "circular_libraries"];
    for (case, running) in cases.into_iter().zip(cases.map(start)) {
        let stderr = running.finish().stderr;
        let core = stderr.rsplit('"').nth(1).unwrap();
        let answer = run(gdb(folder.path(), &["backtrace"]).arg(&crashes).arg(core)).stdout;
        assert!(answer.contains(&format!(" in {case} ()")), "{stderr}\n{answer}");
    }
    assert_eq!(file_names(folder.path()).len(), cases.len());
}

#[test]
fn a_folder_that_takes_no_file_is_reported() {
    if has_kvm() {
        let report = crash("/proc".as_ref(), "unlimited", "crashes", "null");
        assert_in_order(&report, &["in null", "verbring: cannot dump core: "]);
    }
}

/// Runs the crashing guest's `case` under these options of `ulimit`.
fn run_limited(folder: &Path, limits: &str, case: &str) -> verbring_testing::Finished {
    let script = format!("ulimit {limits} && exec \"$@\"");
    let mut shell = Command::new("bash");
    shell.args(["-c", &script, "bash", env!("CARGO_BIN_EXE_verbring"), "run", "--hca", "soft"]);
    run(shell.arg(program("crashes")).arg(case).current_dir(folder))
}

#[test]
fn a_guest_that_has_used_up_its_descriptors_leaves_a_core_file() {
    if has_kvm() {
        let folder = tempfile::tempdir().unwrap();
        let end = run_limited(folder.path(), "-c unlimited -n 200", "leak");
        assert!(end.stderr.contains("null") && end.stderr.contains("core dumped"), "{end:?}");
    }
}

#[test]
fn a_small_limit_on_file_size_gives_an_error_and_no_signal() {
    if has_kvm() {
        let end = run_limited(tempfile::tempdir().unwrap().path(), "-S -f 4096", "null");
        assert!(end.status.code() == Some(125) && end.stderr.contains("ulimit -f"), "{end:?}");
    }
}
