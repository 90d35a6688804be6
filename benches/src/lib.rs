//! `verbring bench`: one workload on one adapter, reached natively, through rings and through
//! exits. `docs/performance.md` describes the method.
//!
//! The program that calls [`run`] starts copies of itself, so it must pass the arguments after
//! `bench` to [`Options`], and have verbring's `run` command.
#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod child;
mod cores;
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
#[allow(unsafe_code)]
mod verbs;
mod workload;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::RangedI64ValueParser;
use clap::value_parser;
use serde::Serialize;
use verbring_host::hca::Hca;
use verbring_ibverbs::RealHca;
use verbring_soft_hca::SoftHca;

use cores::Cores;
use machine::Machine;
use results::Results;
use subject::Launcher;

const SOFTWARE_ADAPTER: &str = "soft0";

/// What to measure, and where to put the results.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The adapter: `soft`, or a real one such as `mlx5_0`, whose first active port is used
    #[arg(long, value_name = "NAME", default_value = "soft")]
    hca: String,
    /// Take fewer and shorter samples, for a few seconds in all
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
    /// The adapter's name, as verbs tell it.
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

/// Runs the benchmark and prints its report. A missed target is no error; a failed check is.
pub fn run(options: Options) -> Result<()> {
    let name = options.adapter();
    match options.subject {
        Some(Backend::Native) if name == SOFTWARE_ADAPTER => {
            workload::serve(verbs::Native::open()?, None)
        }
        Some(Backend::Native) => workload::serve(verbs::Library::open(name)?, None),
        Some(Backend::Library) => {
            workload::serve(verbs::Library::open(name)?, Some(verbs::ring_doorbell))
        }
        Some(Backend::InProcess) => {
            let hca: Arc<dyn Hca> = match name {
                SOFTWARE_ADAPTER => {
                    Arc::new(SoftHca::new().context("cannot start the software adapter")?)
                }
                _ => Arc::new(RealHca::open(name)?),
            };
            workload::serve(verbs::InProcess::open(hca, options.worker_cpus)?, None)
        }
        None => compare(&options),
    }
}

fn compare(options: &Options) -> Result<()> {
    let cores = Cores::find()?;
    let mut machine = Machine::describe(&cores, options.adapter());
    if machine.has_real_adapter() {
        let mut names = RealHca::names()?;
        let exists = names.contains(&options.hca);
        names.push(SOFTWARE_ADAPTER.into());
        ensure!(exists, "no adapter is named {:?}; choose from {}", options.hca, names.join(", "));
    }
    if options.no_kvm {
        (machine.kvm, machine.kvm_error) = (None, Some("--no-kvm was given".into()));
    }
    if let (Some(_), Some(error)) = (&options.guest, &machine.kvm_error) {
        bail!("--guest needs KVM: {error}");
    }
    let kvm = machine.kvm.is_some();
    let rows = plan::rows(options, kvm, machine.ucx);
    if rows.is_empty() {
        let all = plan::rows(&Options { only: Vec::new(), ..options.clone() }, kvm, machine.ucx);
        let names = Vec::from_iter(all.into_iter().map(|row| row.id)).join(", ");
        bail!("--only matches no row; there are {names}");
    }
    ensure!(
        options.json.is_none() || options.json != options.plot,
        "--json and --plot name one file"
    );
    for path in options.json.iter().chain(&options.plot) {
        // What the file holds stays until there is something to replace it.
        File::options().append(true).create(true).open(path).with_context(|| unwritable(path))?;
    }

    let hca = machine.adapter.clone();
    let (launcher, rounds) =
        (Launcher { cores, kvm, hca, guest: options.guest.clone() }, plan::rounds(options));
    let (rows, footprints) = session::measure(&launcher, &rows, rounds)?;
    let guest = options.guest.as_ref().map(|path| path.display().to_string());
    let results = Results { machine, guest, quick: options.quick, rounds, rows, footprints };
    let targets =
        if results.machine.has_real_adapter() { Vec::new() } else { targets::judge(&results) };

    let printed = report::write(&mut io::stdout().lock(), &results, &targets);
    if let Some(path) = &options.json {
        let text = serde_json::to_string_pretty(&Json { results: &results, targets: &targets })?;
        fs::write(path, text + "\n").with_context(|| unwritable(path))?;
    }
    if let Some(path) = &options.plot {
        fs::write(path, plot::draw(&results)?).with_context(|| unwritable(path))?;
    }
    printed.context("cannot print the report")
}

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    results: &'a Results,
    targets: &'a [targets::Verdict],
}

fn unwritable(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
