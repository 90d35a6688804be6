//! Instructions per operation, counted by callgrind. Unlike times, they are the same on a busy
//! machine, so a small regression shows.
//!
//! `cargo bench -p verbring-bench` compares with `baseline.json`; add `-- --save` to replace it.
#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod callgrind;
mod gate;
mod traffic;

/// The benchmark's own back ends, which its library does not export.
#[path = "../../src"]
#[allow(dead_code, unused_imports, reason = "only a part is needed here")]
mod source {
    pub mod cores;
    pub mod verbs;
    pub mod workload {
        pub mod connection;
    }
}

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use source::{cores, verbs};
use traffic::{Operation, Part};

const BASELINE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/instructions/baseline.json");
/// Another compiler or C library moves the counts by a few percent.
const TOLERANCE: f64 = 0.05;

#[derive(Parser)]
struct Options {
    /// Make these counts the baseline
    #[arg(long)]
    save: bool,
    /// Cargo passes this for `cargo bench`, and not for `cargo test`
    #[arg(long, hide = true)]
    bench: bool,
    /// What to run under callgrind
    #[arg(long, hide = true, requires = "part")]
    operation: Option<Operation>,
    #[arg(long, hide = true)]
    part: Option<Part>,
    /// Count only what has this in its name
    filter: Option<String>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some((operation, part)) = options.operation.zip(options.part) {
        return traffic::run(operation, part);
    }
    // Only `cargo bench` builds the code that the baseline is for. `cargo test` counts nothing, and
    // checks that the traffic passes the gate.
    if !options.bench {
        traffic::run(Operation::Write, Part::Worker)?;
        return traffic::run(Operation::Message, Part::Worker);
    }
    let obstacles = [
        (!callgrind::is_installed(), "valgrind is not installed"),
        (cores::allowed()?.len() < 2, "the device takes other paths when it has only one core"),
    ];
    match obstacles.iter().find(|(applies, _)| *applies) {
        Some((_, reason)) => println!("SKIPPED: no instructions were counted, because {reason}."),
        None => compare(&options)?,
    }
    Ok(())
}

fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().to_owned()
}

fn compare(options: &Options) -> Result<()> {
    let text = fs::read_to_string(BASELINE).with_context(|| format!("cannot read {BASELINE}"))?;
    let mut baseline: BTreeMap<String, f64> = serde_json::from_str(&text)?;
    let mut regressions = Vec::new();
    println!("{:26} {:>8} {:>8} {:>7}", "Instructions per operation", "now", "baseline", "change");
    for operation in Operation::value_variants().iter().map(name) {
        for part in Part::value_variants().iter().map(name) {
            let label = format!("{operation}/{part}");
            if options.filter.as_ref().is_some_and(|filter| !label.contains(filter)) {
                continue;
            }
            let total = callgrind::count(&["--operation", &operation, "--part", &part])?;
            let now = (total as f64 / traffic::OPERATIONS as f64 * 10.0).round() / 10.0;
            match baseline.insert(label.clone(), now) {
                Some(before) => {
                    let change = now / before - 1.0;
                    println!("{label:26} {now:8.1} {before:8.1} {:+6.1}%", change * 100.0);
                    if change > TOLERANCE {
                        regressions.push(label);
                    }
                }
                None => println!("{label:26} {now:8.1}"),
            }
        }
    }
    if options.save {
        return Ok(fs::write(BASELINE, serde_json::to_string_pretty(&baseline)? + "\n")?);
    }
    let limit = TOLERANCE * 100.0;
    let labels = regressions.join(", ");
    ensure!(regressions.is_empty(), "more than {limit}% over the baseline: {labels}");
    Ok(())
}
