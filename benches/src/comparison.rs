//! A whole run: checking the options against the machine, measuring, and writing the results.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use verbring_ibverbs::RealHca;

use crate::cores::Cores;
use crate::load::Reading;
use crate::machine::Machine;
use crate::results::Results;
use crate::subject::Launcher;
use crate::{Options, SOFTWARE_ADAPTER, plan, plot, report, session, targets};

pub fn run(options: &Options) -> Result<()> {
    let cores = Cores::find()?;
    let mut machine = Machine::describe(&cores, options.adapter());
    if machine.has_real_adapter() {
        let mut names = RealHca::names()?;
        let exists = names.contains(&options.hca);
        names.push(SOFTWARE_ADAPTER.into());
        ensure!(exists, "no adapter is named {:?}; choose from {}", options.hca, names.join(", "));
    }
    if options.no_kvm {
        machine.kvm = None;
        machine.kvm_error = Some("--no-kvm was given".into());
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
    let same_file = options.json.is_some() && options.json == options.plot;
    ensure!(!same_file, "--json and --plot name one file");
    for path in options.json.iter().chain(&options.plot) {
        // Check now that the file can be written. Opening it to append keeps its old content, in
        // case the run fails.
        File::options().append(true).create(true).open(path).with_context(|| unwritable(path))?;
    }

    let hca = machine.adapter.clone();
    let launcher = Launcher { cores, kvm, hca, guest: options.guest.clone() };
    let rounds = plan::rounds(options);
    let before = Reading::take();
    let (rows, footprints) = session::measure(&launcher, &rows, rounds)?;
    machine.load = Reading::take().zip(before).map(|(after, before)| after.load_since(&before));
    let guest = options.guest.as_ref().map(|path| path.display().to_string());
    let results = Results { machine, guest, quick: options.quick, rounds, rows, footprints };
    let mut targets =
        if results.machine.has_real_adapter() { Vec::new() } else { targets::judge(&results) };
    if results.quick || results.machine.excess_load().is_some() {
        // The figures of a quick or disturbed run are shown, but are not judged against targets.
        for verdict in &mut targets {
            verdict.met = None;
        }
    }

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
