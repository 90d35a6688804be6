//! `cargo bench --bench mpi`: Open MPI in guests, on rings and on exits, beside its own transports
//! without a VM. Prints the tables of `docs/mpi.md`.
#![forbid(unsafe_code)]

#[path = "../../tests/mpi/mpirun.rs"]
mod mpirun;
#[path = "../src/statistics.rs"]
#[allow(unused_imports, reason = "its tests are compiled but not run without a harness")]
mod statistics;

use std::path::Path;

use verbring_testing::{has_kvm, has_programs, run};

use mpirun::{OPENIB, UCX, VERBRING, compile, mpirun};
use statistics::{Summary, figure};

const ROUNDS: usize = 7;

/// A name, the options of `mpirun`, and the guests' transport if there are guests.
type Series = (&'static str, &'static str, Option<&'static str>);

const SERIES: [Series; 6] = [
    ("openib, ring", OPENIB, Some("ring")),
    ("openib, exit", OPENIB, Some("exit")),
    ("UCX, ring", UCX, Some("ring")),
    ("UCX, exit", UCX, Some("exit")),
    ("Shared memory, no VM", "--mca pml ob1 --mca btl self,vader", None),
    ("TCP on loopback, no VM", "--mca pml ob1 --mca btl self,tcp", None),
];
/// Each with the series on rings and the one on exits.
const RATIOS: [(&str, usize, usize); 2] =
    [("openib, ring / exit", 0, 1), ("UCX, ring / exit", 2, 3)];
/// Jobs of these sizes print the figures of `COLUMNS` between them.
const RANKS: [usize; 2] = [2, 4];
const COLUMNS: [&str; 4] =
    ["8 B messages, M/s", "One way, µs", "1 MiB messages, GB/s", "Allreduce on 4 ranks, µs"];

fn sample(folder: &Path, program: &Path, (_, options, transport): Series) -> Vec<f64> {
    let printed = RANKS.map(|ranks| {
        let mut command = mpirun(folder, ranks, options);
        if let Some(transport) = transport {
            command.args([VERBRING, "run", "--hca", "soft", "--transport", transport, "--"]);
        }
        run(command.arg(program)).success()
    });
    let printed = printed.concat();
    let figures: Vec<f64> = printed.split_whitespace().flat_map(str::parse).collect();
    assert_eq!(figures.len(), COLUMNS.len(), "{printed}");
    figures
}

/// Prints a row of the table. `value` gives the figure of a round and a column.
fn print_row(name: &str, value: impl Fn(usize, usize) -> f64) {
    let cells = (0..COLUMNS.len()).map(|column| {
        let summary = Summary::of((0..ROUNDS).map(|round| value(round, column))).expect("samples");
        format!("{} ±{:.0}%", figure(summary.median), summary.spread() * 100.0)
    });
    println!("| {name} | {} |", Vec::from_iter(cells).join(" | "));
}

fn main() {
    if !(has_kvm() && has_programs(&["mpirun", "mpicc"])) {
        return;
    }
    let folder = tempfile::tempdir().expect("a temporary folder");
    let program = compile("benches/mpi/measure.c");
    let mut samples = SERIES.map(|_| Vec::new());
    for round in 0..ROUNDS {
        eprintln!("round {} of {ROUNDS}", round + 1);
        for index in (0..SERIES.len()).map(|turn| (turn + round) % SERIES.len()) {
            samples[index].push(sample(folder.path(), &program, SERIES[index]));
        }
    }

    let cpus = std::thread::available_parallelism().expect("the number of processors");
    println!("{cpus} CPUs, KVM back end {}.", verbring_vm::backend().expect("a back end"));
    println!("Medians of {ROUNDS} interleaved rounds, ± half the interquartile range.\n");
    println!("| | {} |\n|{}", COLUMNS.join(" | "), "---|".repeat(COLUMNS.len() + 1));
    for ((name, ..), samples) in SERIES.iter().zip(&samples) {
        print_row(name, |round, column| samples[round][column]);
    }
    for (name, ring, exit) in RATIOS {
        print_row(name, |round, column| {
            samples[ring][round][column] / samples[exit][round][column]
        });
    }
}
