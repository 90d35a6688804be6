//! `cargo bench --bench mpi [-- WORD...]`: each MPI in guests, beside its own transports without a
//! VM. Prints the tables of `docs/mpi.md`, or those whose titles have one of the words.
#![forbid(unsafe_code)]

#[path = "../../tests/mpi/mpirun.rs"]
#[allow(dead_code, reason = "some of it is for the tests")]
mod mpirun;
#[path = "../src/statistics.rs"]
#[allow(unused_imports, reason = "its tests are compiled but not run without a harness")]
mod statistics;

use std::path::Path;

use verbring_testing::{has_kvm, run};

use mpirun::{Mpi, OPENIB, VERBRING};
use statistics::{Summary, figure};

const ROUNDS: usize = 7;

/// A name, the options of `mpirun`, and those of `verbring run` if there are guests.
type Series = (&'static str, &'static str, Option<&'static str>);

const NATIVE: Series = ("Shared memory, no VM", "", None);
const PLAIN: Series = ("Shared memory, guests", "", Some(""));
const ONLY_VERBS: Series = ("`--only-verbs`", "", Some("--only-verbs"));
const BY_EXIT: Series = ("`--only-verbs`, exit", "", Some("--only-verbs --transport exit"));
const OPENIB_ON_RINGS: Series = ("openib", OPENIB, Some(""));
const OPENIB_BY_EXIT: Series = ("openib, exit", OPENIB, Some("--transport exit"));
const OPENIB_EAGER: Series = (
    "openib, eager RDMA",
    "--mca pml ob1 --mca btl self,openib --mca btl_openib_allow_ib 1 \
     --mca btl_openib_use_eager_rdma 1",
    Some(""),
);
const TCP: Series = ("TCP on loopback, no VM", "--mca pml ob1 --mca btl self,tcp", None);

struct Table {
    title: &'static str,
    mpi: Mpi,
    series: &'static [Series],
    /// Each has a name, the series in the numerator and the series in the denominator.
    ratios: &'static [(&'static str, Series, Series)],
}

const PLAIN_TO_NATIVE: (&str, Series, Series) = ("Shared memory, guests / no VM", PLAIN, NATIVE);
const VERBS_TO_NATIVE: (&str, Series, Series) = ("`--only-verbs` / no VM", ONLY_VERBS, NATIVE);

const TABLES: [Table; 4] = [
    Table {
        title: "Open MPI 5",
        mpi: Mpi::OpenMpi5,
        series: &[NATIVE, PLAIN, ONLY_VERBS],
        ratios: &[PLAIN_TO_NATIVE, VERBS_TO_NATIVE],
    },
    Table {
        title: "MPICH 5",
        mpi: Mpi::Mpich5,
        series: &[NATIVE, PLAIN, ONLY_VERBS],
        ratios: &[PLAIN_TO_NATIVE, VERBS_TO_NATIVE],
    },
    Table {
        title: "Open MPI 4",
        mpi: Mpi::OpenMpi4,
        series: &[NATIVE, PLAIN, ONLY_VERBS, BY_EXIT, OPENIB_ON_RINGS, OPENIB_BY_EXIT, TCP],
        ratios: &[PLAIN_TO_NATIVE, VERBS_TO_NATIVE, ("openib / no VM", OPENIB_ON_RINGS, NATIVE)],
    },
    Table {
        title: "Eager RDMA",
        mpi: Mpi::OpenMpi4,
        series: &[OPENIB_ON_RINGS, OPENIB_EAGER],
        ratios: &[("With / without", OPENIB_EAGER, OPENIB_ON_RINGS)],
    },
];

/// A sample runs one job with each of these numbers of ranks. Together their output has one figure
/// for each of `COLUMNS`.
const RANKS: [usize; 2] = [2, 4];
const COLUMNS: [&str; 6] = [
    "8 B, M/s",
    "One way, µs",
    "8 KiB, GB/s",
    "64 KiB, GB/s",
    "1 MiB, GB/s",
    "Allreduce on 4 ranks, µs",
];

fn sample(mpi: Mpi, folder: &Path, program: &Path, (_, options, guests): Series) -> Vec<f64> {
    let printed = RANKS.map(|ranks| {
        let mut command = mpi.mpirun(folder, ranks, options);
        if let Some(options) = guests {
            command.args([VERBRING, "run", "--hca", "soft"]).args(options.split_whitespace());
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

fn measure(&Table { title, mpi, series, ratios }: &Table) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let program = mpi.compile("benches/mpi/measure.c");
    let mut samples = vec![Vec::new(); series.len()];
    for round in 0..ROUNDS {
        eprintln!("{title}, round {} of {ROUNDS}", round + 1);
        for index in (0..series.len()).map(|turn| (turn + round) % series.len()) {
            samples[index].push(sample(mpi, folder.path(), &program, series[index]));
        }
    }

    println!("\n| {title} | {} |\n|{}", COLUMNS.join(" | "), "---|".repeat(COLUMNS.len() + 1));
    for ((name, ..), samples) in series.iter().zip(&samples) {
        print_row(name, |round, column| samples[round][column]);
    }
    let of = |wanted| &samples[series.iter().position(|one| one == wanted).expect("a series")];
    for (name, above, below) in ratios {
        print_row(name, |round, column| of(above)[round][column] / of(below)[round][column]);
    }
}

fn main() {
    if !has_kvm() {
        return;
    }
    // Cargo adds `--bench`.
    let words = Vec::from_iter(std::env::args().skip(1).filter(|word| !word.starts_with('-')));
    let is_wanted = |title: &str| words.is_empty() || words.iter().any(|word| title.contains(word));
    assert!(TABLES.iter().any(|table| is_wanted(table.title)), "no table's title has {words:?}");

    let cpus = std::thread::available_parallelism().expect("the number of processors");
    println!("{cpus} CPUs, KVM back end {}.", verbring_vm::backend().expect("a back end"));
    println!("Medians of {ROUNDS} interleaved rounds, ± half the interquartile range.");
    for table in &TABLES {
        if is_wanted(table.title) && table.mpi.is_installed() {
            measure(table);
        }
    }
}
