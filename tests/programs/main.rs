//! `verbring run` as its users meet it: Debian's unmodified programs, the library that they are
//! given, and the command line.

mod api;
mod bench;
mod command_line;
mod commands;
mod environment;
mod layouts;
mod library;
mod pairs;
mod pyverbs;
mod releases;
mod stats_file;
mod subcommands;

use std::process::Command;

const TRANSPORTS: [&str; 2] = ["ring", "exit"];

/// `verbring run` on the software adapter, ready for options and a program.
fn verbring_run() -> Command {
    verbring_testing::verbring_run!("soft")
}
