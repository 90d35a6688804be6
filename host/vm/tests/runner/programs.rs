//! Whole programs: every link mode, and programs that were not written for the runner.

use std::env;
use std::process::Command;
use std::sync::mpsc;

use libtest_mimic::Trial;
use verbring_testing::{has_file, has_memory, run};

use crate::launcher::{MEMORY, guest};
use crate::{guests, kvm_test, kvm_tests};

/// The first argument that makes this test binary a Rust guest.
pub const RUST_ROLE: &str = "--rust-guest";

pub fn trials() -> Vec<Trial> {
    let mut trials = kvm_tests![
        ls_lists_as_it_does_natively,
        the_shell_redirects_and_traps,
        further_descriptors_are_inherited,
        wrappers_and_scripts_reach_their_program,
        static_data_can_pass_4_gib,
        python_runs_threads,
        rust_runs_threads,
        the_smallest_and_largest_memory_work
    ];
    for (mode, arguments) in [
        ("pie", ["-fPIE", "-pie"]),
        ("non_pie", ["-fno-PIE", "-no-pie"]),
        ("static", ["-fno-PIE", "-static"]),
        ("static_pie", ["-fPIE", "-static-pie"]),
    ] {
        trials.push(kvm_test(&format!("a_{mode}_program_runs"), move || {
            let end = run(guest(guests::greet(&arguments)).arg("hello").env("GREETING", "guest"));
            assert_eq!((end.status.code(), &*end.stdout), (Some(7), "hello guest 42\n"), "{end:?}");
        }));
    }
    trials
}

fn ls_lists_as_it_does_natively() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("file"), "content").unwrap();
    let list = |mut ls: Command| run(ls.arg("-l").arg(folder.path())).success();
    assert_eq!(list(guest("ls")), list(Command::new("ls")));
}

fn the_shell_redirects_and_traps() {
    let folder = tempfile::tempdir().unwrap();
    let script = "trap 'echo trapped' USR1; echo $0 >f; read x <f; kill -USR1 $$; echo $x; exit 3";
    let end = run(guest("sh").args(["-c", script]).current_dir(folder.path()));
    assert_eq!((end.status.code(), &*end.stdout), (Some(3), "trapped\nsh\n"), "{end:?}");
}

fn further_descriptors_are_inherited() {
    let inner = guest("sh");
    let mut outer = Command::new("sh");
    outer.args(["-c", r#"exec "$@" -c 'echo seven >&7' 7>&1"#, "sh"]);
    assert_eq!(run(outer.arg(inner.get_program()).args(inner.get_args())).success(), "seven\n");
}

fn wrappers_and_scripts_reach_their_program() {
    let folder = tempfile::tempdir().unwrap();
    // Written by another process, since a thread here that forks would keep them open for writing.
    let write = "printf '#!/bin/sh -e\\nexec env A=\"$0 $*\" taskset -c 0 printenv A\\n' >inner
        printf '#!./inner one two\\n' >outer; chmod +x inner outer";
    run(Command::new("sh").args(["-c", write]).current_dir(&folder)).success();
    for start in [guest("./outer").arg("three"), guest("env").args(["./outer", "three"])] {
        assert_eq!(run(start.current_dir(&folder)).success(), "./inner one two ./outer three\n");
    }
}

fn static_data_can_pass_4_gib() {
    if !has_memory(6) {
        return;
    }
    let end = run(&mut guest(guests::array(&["-mcmodel=medium"])));
    assert_eq!(end.status.code(), Some(7), "{end:?}");
}

fn python_runs_threads() {
    let script = "import threading
done = []
threads = [threading.Thread(target=done.append, args=[n]) for n in range(4)]
for step in threading.Thread.start, threading.Thread.join: list(map(step, threads))
print(sum(done))";
    if has_file("/usr/bin/python3") {
        assert_eq!(run(guest("/usr/bin/python3").args(["-S", "-c", script])).success(), "6\n");
    }
}

fn rust_runs_threads() {
    assert_eq!(run(guest(env::current_exe().unwrap()).arg(RUST_ROLE)).success(), "6\n");
}

pub fn rust_guest() {
    let (sender, receiver) = mpsc::channel();
    for (number, sender) in (0..4).zip(std::iter::repeat_n(sender, 4)) {
        std::thread::spawn(move || sender.send(number));
    }
    println!("{}", receiver.iter().sum::<i32>());
}

fn the_smallest_and_largest_memory_work() {
    for size in [32u64 << 20, (4 << 30) - 1, 256 << 30] {
        let end = run(guest("sh").args(["-c", "echo fits"]).env(MEMORY, size.to_string()));
        // Some processors cannot address the largest size.
        assert!(
            end.stdout == "fits\n" || size > 64 << 30 && end.stderr.contains("at most"),
            "{end:?}"
        );
    }
}
