//! The `verbring` command.

mod adapter;
mod c_library;
mod debugging;
mod device;
mod doctor;
mod environment;
mod output_file;
mod presence;
mod run;
mod stats;

use std::io::{self, Write};
use std::process::exit;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

const EXAMPLES: &str = "\
Examples:
  verbring doctor
  verbring bench --quick
  verbring run ibv_devinfo

Set RUST_LOG=debug to see refused verbs and system calls.";

const RUN_EXAMPLES: &str = "\
Examples:
  verbring run ibv_devinfo -v
  mpirun -np 2 verbring run --only-verbs --stats rank-%r.json ./heat
  verbring run --transport exit --stats exits.json ib_write_bw localhost
  verbring run --hca mlx5_0 --workers 2 --worker-cpus 2,3 --memory 1.5GiB ./server
  verbring run --gdb 1234 ./app
  verbring run --limit qps=100 --limit registered-bytes=2g -- ./app --its-own-flag";

const BENCH_EXAMPLES: &str = "\
Examples:
  verbring bench --json samples.json --plot rates.svg
  verbring bench --only write-single,bandwidth --rounds 21";

/// RDMA verbs for KVM guests, over shared-memory rings.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
enum Command {
    /// Run a program in a KVM guest that has a verbs device
    #[command(after_help = RUN_EXAMPLES)]
    Run(run::Options),
    /// Compare the rings with one exit per call, and with no VM at all
    #[command(after_help = BENCH_EXAMPLES)]
    Bench(verbring_bench::Options),
    /// Check this machine, and say how to mend what it lacks
    Doctor,
    /// Write the static library and the header for C unikernels
    #[command(after_help = "Example:\n  verbring c-library /opt/verbring")]
    CLibrary(c_library::Options),
    /// Print a completion script
    #[command(after_help = "Example:\n  source <(verbring completions bash)")]
    Completions { shell: Shell },
}

fn start_log(traces_calls: bool) {
    let warnings = || Targets::new().with_default(LevelFilter::WARN);
    // The variable may be meant for the guest, so a value that does not parse is ignored.
    let asked = std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty());
    let mut filter = asked.and_then(|filter| filter.parse().ok()).unwrap_or_else(warnings);
    if traces_calls {
        filter =
            filter.with_targets(debugging::TRACE_TARGETS.map(|name| (name, LevelFilter::TRACE)));
    }
    let output = tracing_subscriber::fmt::layer().with_ansi(false).with_writer(io::stderr);
    tracing_subscriber::registry().with(output).with(filter).init();
}

fn print_completions(shell: Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "verbring", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

fn main() {
    let command = Command::parse();
    start_log(matches!(&command, Command::Run(options) if options.debugging.trace));
    let failure = |error| (error, 1);
    let outcome = match command {
        Command::Run(options) => run::run(options).map(|end| end.end_process()).map_err(|error| {
            let status = error.downcast_ref().map_or(125, verbring_vm::Error::exit_status);
            (error, status)
        }),
        Command::Bench(options) => verbring_bench::run(options).map_err(failure),
        Command::Doctor => {
            // SAFETY: no thread has been started.
            unsafe { adapter::prepare_environment() };
            doctor::run().map_err(failure)
        }
        Command::CLibrary(options) => c_library::run(options).map_err(failure),
        Command::Completions { shell } => print_completions(shell).map_err(failure),
    };
    if let Err((error, status)) = outcome {
        eprintln!("verbring: {error:#}");
        exit(status)
    }
}
