//! Real adapters. Most of this needs Soft-RoCE, and runs only in the lab: `.ci/run lab`.

mod choice;
mod devices;
mod failures;
mod guests;
mod memory;
mod peers;
mod receipts;
mod sequences;

use std::process::Command;

const TRANSPORTS: [&str; 2] = ["ring", "exit"];

/// `verbring run` on the adapter `hca`, ready for more options and a program.
fn verbring_run(hca: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_verbring"));
    command.args(["run", "--hca", hca]).env_remove("RUST_LOG");
    command
}
