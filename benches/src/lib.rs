//! `verbring bench`: one workload on one adapter, reached natively, through rings and through
//! exits. `docs/performance.md` describes the method.
//!
//! The workload runs in child processes, called *subjects*, which take their jobs from standard
//! input. The report has a *row* for each thing that is measured, and each row has a *series* of
//! samples for each way of doing it. A *round* takes one sample of every series.
//!
//! **This crate is a part of the `verbring` binary, and not a library for other programs.** [`run`]
//! starts copies of the calling program with verbring's hidden options, and any release may change
//! both it and [`Options`].
#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod child;
mod comparison;
mod cores;
mod load;
mod machine;
mod plan;
mod plot;
mod protocol;
mod reference;
mod report;
mod results;
mod session;
mod statistics;
mod subject;
mod targets;
mod verbs;
mod workload;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::builder::RangedI64ValueParser;
use clap::value_parser;
use verbring_host::hca::Hca;
use verbring_ibverbs::RealHca;
use verbring_soft_hca::SoftHca;

use workload::serve;

const SOFTWARE_ADAPTER: &str = SoftHca::NAME;

/// What to measure, and where to put the results.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The adapter: `soft`, or a real one such as `mlx5_0`, whose first active port is used
    #[arg(long, value_name = "NAME", default_value = "soft")]
    hca: String,
    /// Take fewer and shorter samples, for a few seconds in all, and judge no target
    #[arg(long)]
    quick: bool,
    /// Write every sample and verdict as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw rates and bandwidth as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Use this guest in place of the built-in one, such as benches/c/workload.c compiled
    #[arg(long, value_name = "PROGRAM")]
    guest: Option<PathBuf>,
    /// Measure only the rows whose names contain one of these
    #[arg(long, value_name = "SUBSTRING,...", value_delimiter = ',')]
    only: Vec<String>,
    /// Add rows for each of these numbers of workers
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = at_least_one())]
    workers: Vec<u8>,
    /// Add rows for each of these numbers of vCPU threads
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = at_least_one())]
    threads: Vec<u8>,
    /// The number of samples of each figure [default: 11, or 3 with --quick]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// The usual length of a sample [default: 30, or 4 with --quick]
    #[arg(long, value_name = "MILLISECONDS", value_parser = value_parser!(u16).range(1..=10_000))]
    millis: Option<u16>,
    /// Be a subject: do the jobs on standard input
    #[arg(long, hide = true)]
    subject: Option<Backend>,
    /// Where an in-process subject puts its workers, one on each
    #[arg(long, hide = true, value_delimiter = ',')]
    worker_cpus: Vec<usize>,
    /// Measure as on a machine without KVM
    #[arg(long, hide = true)]
    no_kvm: bool,
}

impl Options {
    /// The adapter's device name, with `soft` replaced by the software adapter's real name.
    fn adapter(&self) -> &str {
        if self.hca == "soft" { SOFTWARE_ADAPTER } else { &self.hca }
    }
}

fn at_least_one() -> RangedI64ValueParser<u8> {
    value_parser!(u8).range(1..)
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Backend {
    Native,
    Library,
    InProcess,
}

/// Runs the benchmark and prints its report. It fails if a check of the transferred data or of a
/// completion fails, but not if a target is missed.
pub fn run(options: Options) -> Result<()> {
    let name = options.adapter();
    match options.subject {
        Some(Backend::Native) if name == SOFTWARE_ADAPTER => serve(verbs::Native::open()?, None),
        Some(Backend::Native) => serve(verbs::Library::open(name)?, None),
        Some(Backend::Library) => serve(verbs::Library::open(name)?, Some(verbs::ring_doorbell)),
        Some(Backend::InProcess) => {
            let hca: Arc<dyn Hca> = match name {
                SOFTWARE_ADAPTER => {
                    Arc::new(SoftHca::new().context("cannot start the software adapter")?)
                }
                _ => Arc::new(RealHca::open(name)?),
            };
            serve(verbs::InProcess::open(hca, options.worker_cpus)?, None)
        }
        None => comparison::run(&options),
    }
}
