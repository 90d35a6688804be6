//! gdb on a running guest.

use std::ffi::OsStr;
use std::os::unix::process::ExitStatusExt;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use verbring_testing::{Finished, Running};

use crate::guests::{line, program, static_threads};
use crate::{assert_in_order, gdb, has_kvm_and_gdb, verbring_run_in};

/// A guest and its gdb, which learns from the runner what the program is.
struct Session {
    guest: Running,
    gdb: Running,
    _folder: TempDir,
}

impl Session {
    fn start(command: &[&OsStr], commands: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut guest = Running::start(
            verbring_run_in(folder.path(), "0").args(["--gdb", "socket"]).args(command),
        );
        guest
            .wait_until("socket", |guest| guest.stderr().contains("waiting for gdb").then_some(()));
        let connect = ["set breakpoint pending on", "target remote socket"];
        let gdb = Running::start(&mut gdb(folder.path(), &[&connect, commands].concat()));
        Self { guest, gdb, _folder: folder }
    }

    fn of_case(name: &str, case: &str, commands: &[&str]) -> Self {
        Self::start(&[program(name).as_ref(), case.as_ref()], commands)
    }

    /// Checks gdb's answers, and returns how the guest has ended.
    #[track_caller]
    fn expect(self, answers: &[&str]) -> Finished {
        let gdb = self.gdb.finish();
        assert_in_order(&(gdb.stdout + &gdb.stderr), answers);
        self.guest.finish()
    }
}

#[test]
fn breakpoints_and_steps_work_in_a_second_thread_and_in_a_library() {
    if !has_kvm_and_gdb() {
        return;
    }
    let commands = [
        &format!("break {}", line("threads", "call scale")),
        "continue",
        "print input",
        "info threads",
        "step",
        "set var value = 20",
        "next",
        "print product",
        "backtrace",
        "finish",
        "thread apply all -s -q frame apply all -s -q print hours",
        "continue",
    ];
    let answers = [
        "hit Breakpoint 1, work (place=",
        &line("threads", "call scale"),
        "$1 = 14\n",
        "(worker)",
        "scale (value=14, result=",
        &line("libscale.so", "multiply"),
        "$2 = 60\n",
        &line("libscale.so", "call store"),
        " in work ",
        "Value returned is $3 = 60\n",
        "$4 = 7.5\n",
        "exited with code 07",
    ];
    let end = Session::start(&[program("threads").as_ref()], &commands).expect(&answers);
    assert_eq!((end.status.code(), &*end.stdout), (Some(7), "result 60\n"));
}

#[test]
fn breakpoints_follow_an_exec_to_a_dynamic_or_a_static_program() {
    if !has_kvm_and_gdb() {
        return;
    }
    for threads in [program("threads"), static_threads()] {
        let commands = [
            &format!("break {}", line("libscale.so", "multiply")),
            "continue",
            "print factor",
            "continue",
        ];
        let answers =
            ["is executing new program", "scale (value=14", "$1 = 3", "exited with code 07"];
        Session::start(&["env".as_ref(), threads.as_ref()], &commands).expect(&answers);
    }
}

#[test]
fn threads_that_meet_one_breakpoint_together_each_hit_it_once() {
    if has_kvm_and_gdb() {
        let commands = ["break count", "ignore 1 1000", "continue", "info breakpoints"];
        let answers = ["exited normally", "already hit 200 times"];
        let end = Session::of_case("running", "crowd", &commands).expect(&answers);
        assert_eq!(end.success(), "total 5100\n");
    }
}

#[test]
fn a_step_over_an_exit_runs_one_instruction() {
    if !has_kvm_and_gdb() {
        return;
    }
    let mut commands = vec!["break *at_syscall", "continue"];
    for _ in 0..5 {
        commands.extend(["stepi", "output $pc - (long)&at_syscall", "echo ;"]);
    }
    commands.push("continue");
    // The instructions have 2, 5, 1, 5 and 1 bytes.
    let answers = ["0x2;", "0x7;", "0x8;", "0xd;", "0xe;", "exited normally"];
    Session::of_case("running", "exits", &commands).expect(&answers).success();
}

#[test]
fn vector_registers_can_be_changed_and_survive_a_call_from_gdb() {
    if !has_kvm_and_gdb() || !is_x86_feature_detected!("avx") {
        return;
    }
    let commands = [
        "break *at_vector",
        "continue",
        "print $ymm3.v4_double",
        "set var $ymm3.v4_double[3] = 9",
        "continue",
    ];
    let end = Session::of_case("running", "vectors", &commands).expect(&["$1 = {1, 2, 3, 4}"]);
    assert_eq!(end.success(), "lanes 1 2 3 9\n");
    let commands = ["break *at_vector", "continue", "print half(5)", "continue"];
    let end = Session::of_case("running", "vectors", &commands).expect(&["$1 = 2.5"]);
    assert_eq!(end.success(), "lanes 1 2 3 4\n");
}

#[test]
fn gdb_passes_drops_or_replaces_a_signal() {
    if has_kvm_and_gdb() {
        let commands = ["continue", "continue", "signal 0", "signal SIGUSR2"];
        let received = "received signal SIGUSR1";
        let answers = [received, received, received, "exited normally"];
        let end = Session::of_case("running", "signals", &commands).expect(&answers);
        assert_eq!(end.success(), "signal 10\nsignal 12\n");
    }
}

#[test]
fn a_fault_stops_in_gdb_before_it_ends_the_guest() {
    if has_kvm_and_gdb() {
        let commands = ["continue", "backtrace", "info sharedlibrary", "continue"];
        let answers = [
            "received signal SIGSEGV",
            "ibv_get_device_list",
            "in_verbs",
            "terminated with signal SIGSEGV",
        ];
        let end = Session::of_case("crashes", "in_verbs", &commands).expect(&answers);
        assert_eq!(end.status.signal(), Some(libc::SIGSEGV));
    }
}

#[test]
fn gdb_interrupts_a_spinning_guest_and_detaches() {
    if has_kvm_and_gdb() {
        let commands = ["continue", "backtrace", "set var is_done = 1", "detach"];
        let mut session = Session::of_case("running", "spin", &commands);
        session.guest.wait_for_line("spinning");
        kill_process(Pid::from_child(session.gdb.child()), Signal::INT).unwrap();
        let end = session.expect(&["received signal SIGINT", "spin ()", "detached"]);
        assert_eq!(end.success(), "spinning\ndone\n");
    }
}

#[test]
fn gdb_kills_the_guest() {
    if has_kvm_and_gdb() {
        let commands = ["break scale", "continue", "kill"];
        let end = Session::start(&[program("threads").as_ref()], &commands).expect(&["killed]"]);
        assert_eq!((end.status.signal(), &*end.stdout), (Some(libc::SIGKILL), ""));
    }
}

#[test]
fn a_guest_whose_gdb_dies_runs_on_without_its_breakpoints() {
    if has_kvm_and_gdb() {
        let commands = [
            "set breakpoint always-inserted on",
            "break count",
            "continue",
            "shell kill -KILL $PPID",
        ];
        let end = Session::of_case("running", "crowd", &commands).expect(&["Breakpoint 1, count"]);
        assert!(end.stderr.contains("lost gdb"), "{end:?}");
        assert_eq!(end.success(), "total 5100\n");
    }
}

#[test]
fn gdb_gets_the_guest_back_when_the_only_thread_that_may_run_exits() {
    if has_kvm_and_gdb() {
        let commands = [
            "break scale",
            "continue",
            "set scheduler-locking on",
            "continue",
            "print $_inferior_thread_count",
            "set scheduler-locking off",
            "continue",
        ];
        let answers =
            ["Breakpoint 1, scale", "received signal SIGINT", "$1 = 2", "exited with code 07"];
        Session::start(&[program("threads").as_ref()], &commands).expect(&answers);
    }
}

#[test]
fn a_software_watchpoint_finds_the_line_that_changes_a_variable() {
    if has_kvm_and_gdb() {
        let commands = [
            "break scale",
            "continue",
            "set can-use-hw-watchpoints 0",
            "watch -l *result",
            "continue",
            "delete",
            "continue",
        ];
        let answers = ["Old value = 0\nNew value = 42", "libscale.so.c", "exited with code 07"];
        Session::start(&[program("threads").as_ref()], &commands).expect(&answers);
    }
}
