//! `verbring run` as its users meet it: Debian's unmodified programs, the library that they are
//! given, and the command line.

mod command_line;
mod library;
mod pairs;

use std::process::Command;

/// `verbring run`, ready for options and a program.
fn verbring_run() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_verbring"));
    command.arg("run").env_remove("RUST_LOG");
    command
}
