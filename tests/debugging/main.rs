//! Seeing inside a guest: backtraces, core files, gdb, the trace and the profile.

mod backtraces;
mod cores;
mod guests;
mod live;
mod profile;
mod sockets;
mod trace;

use std::path::Path;
use std::process::Command;

use verbring_testing::{has_kvm, has_programs};

/// `verbring run` in `folder`, with `ulimit -c` set to `core_limit`. It is ready for options and a program.
fn verbring_run_in(folder: &Path, core_limit: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-c", r#"ulimit -c "$0" && exec "$@""#, core_limit]);
    command.args([env!("CARGO_BIN_EXE_verbring"), "run", "--hca", "soft"]);
    command.env_remove("RUST_LOG").current_dir(folder);
    command
}

/// The same where no core file is wanted.
fn verbring_run() -> Command {
    verbring_run_in("/".as_ref(), "0")
}

fn has_kvm_and_gdb() -> bool {
    has_kvm() && has_programs(&["gdb"])
}

/// A gdb that runs `commands` in `folder` and then quits. It is ready for a program and a core file.
fn gdb(folder: &Path, commands: &[&str]) -> Command {
    let mut gdb = Command::new("gdb");
    gdb.args(["-batch", "-nx", "-iex", "set debuginfod enabled off"]).current_dir(folder);
    // Reading the C library's debug information would take most of each test's time.
    gdb.args(["-iex", "set debug-file-directory /nonexistent"]);
    for command in commands {
        gdb.args(["-ex", command]);
    }
    gdb
}

/// Fails unless `text` has all of `parts`, in this order.
#[track_caller]
fn assert_in_order(text: &str, parts: &[&str]) {
    let mut rest = text;
    for part in parts {
        let Some((_, after)) = rest.split_once(part) else {
            panic!("no {part:?} in its place:\n{text}")
        };
        rest = after;
    }
}
