//! The `verbring` command.

mod adapter;
mod device;
mod presence;
mod run;
mod stats;

use std::process::exit;

use clap::Parser;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// RDMA verbs for KVM guests, over shared-memory rings.
#[derive(Parser)]
#[command(version, after_help = "Set RUST_LOG=debug to see refused verbs and system calls.")]
enum Command {
    /// Run a program in a KVM guest that has a verbs device
    Run(run::Options),
    /// Compare the rings with one exit per call, and with no VM at all
    Bench(verbring_bench::Options),
}

fn start_log() {
    let warnings = || Targets::new().with_default(LevelFilter::WARN);
    // The variable may be meant for the guest, so one that does not parse is no error.
    let asked = std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty());
    let filter = asked.and_then(|filter| filter.parse().ok()).unwrap_or_else(warnings);
    let output = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    tracing_subscriber::registry().with(output).with(filter).init();
}

fn main() {
    let command = Command::parse();
    start_log();
    let (error, status) = match command {
        Command::Run(options) => match run::run(options) {
            Ok(end) => end.end_process(),
            Err(error) => {
                let status = error.downcast_ref().map_or(125, verbring_vm::Error::exit_status);
                (error, status)
            }
        },
        Command::Bench(options) => match verbring_bench::run(options) {
            Ok(()) => return,
            Err(error) => (error, 1),
        },
    };
    eprintln!("verbring: {error:#}");
    exit(status)
}
