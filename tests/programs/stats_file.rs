//! The name of the `--stats` file, and that the file is whole or absent.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use verbring_host::stats::Stats;
use verbring_testing::{Running, has_kvm, run};

use crate::verbring_run;

fn with_stats(folder: &Path, name: &str) -> Command {
    let mut command = verbring_run();
    command.env_clear().current_dir(folder).args(["--stats", name]);
    command
}

fn files_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[track_caller]
fn assert_whole(text: &str) {
    assert_eq!(serde_json::from_str::<Stats>(text).unwrap().requests, 0);
}

#[test]
fn the_name_has_the_rank_and_the_process_id() {
    if !has_kvm() {
        return;
    }
    for launcher in ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = with_stats(folder.path(), "%r-%p-%%r-5%");
        // The guest leaves the folder, and the file must not follow it.
        command.env("SLURM_PROCID", "0").env(launcher, "12").args(["sh", "-c", "cd /; echo $$"]);
        let name = format!("12-{}-%r-5%", run(&mut command).success().trim());
        assert_eq!(files_in(folder.path()), [&*name]);
        assert_whole(&fs::read_to_string(folder.path().join(name)).unwrap());
    }
}

#[test]
fn a_name_that_cannot_be_used_stops_the_program_from_starting() {
    let folder = tempfile::tempdir().unwrap();
    for (name, rank, words) in [
        ("%r.json", None, "no launcher has set one of OMPI_COMM_WORLD_RANK, "),
        ("%r.json", Some("../x"), "PMI_RANK=../x is no rank"),
        ("missing/stats", None, "No such file or directory"),
        ("missing/", None, "No such file or directory"),
        (".", None, "Is a directory"),
    ] {
        let mut command = with_stats(folder.path(), name);
        let end = run(command.envs(rank.map(|rank| ("PMI_RANK", rank))).args(["echo", "ran"]));
        assert!(end.stderr.contains(words), "{name}: {end:?}");
        assert_eq!((end.status.code(), &*end.stdout), (Some(125), ""));
    }
    assert_eq!(files_in(folder.path()), [""; 0]);
}

#[test]
fn a_killed_run_leaves_no_file() {
    if !has_kvm() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut command = with_stats(folder.path(), "stats");
    let mut shell = Running::start(command.args(["sh", "-c", "echo ready; while :; do :; done"]));
    shell.wait_for_line("ready");
    drop(shell);
    assert_eq!(files_in(folder.path()), [""; 0]);
}

#[test]
fn a_write_that_is_cut_short_leaves_the_old_file() {
    if !has_kvm() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("stats");
    fs::write(&file, "old").unwrap();
    let mut command = with_stats(folder.path(), "stats");
    // The limit is the whole process's, and it bites as a full disk would.
    let end = run(command.args(["sh", "-c", "trap '' XFSZ; ulimit -f 0"]));
    assert!(!end.status.success(), "{end:?}");
    assert_eq!(fs::read_to_string(file).unwrap(), "old");
}

#[test]
fn links_and_streams_are_written_through() {
    if !has_kvm() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let (link, target) = (folder.path().join("link"), folder.path().join("target"));
    fs::write(&target, "old").unwrap();
    symlink("target", &link).unwrap();
    run(with_stats(folder.path(), "link").arg("true")).success();
    assert!(link.is_symlink());
    assert_whole(&fs::read_to_string(target).unwrap());

    let printed = run(with_stats(folder.path(), "/dev/stdout").args(["echo", "first"])).success();
    assert_whole(printed.strip_prefix("first\n").unwrap());
}
