//! One MPI job, and the statistics of its ranks.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::TempDir;
use verbring_fixture::{expect_carried_by, sends_in};
use verbring_host::stats::Stats;
use verbring_testing::{Finished, Running, has_kvm};

use crate::mpirun::{Mpi, VERBRING};

pub struct Job {
    pub mpi: Mpi,
    pub ranks: usize,
    pub only_verbs: bool,
    pub transport: &'static str,
    pub hca: &'static str,
    folder: TempDir,
    /// Ranks spin, so two jobs at once take longer than one after the other.
    _turn: MutexGuard<'static, ()>,
}

impl Job {
    /// On Debian's Open MPI. Nothing if the test must be skipped.
    pub fn new(ranks: usize) -> Option<Self> {
        Self::on(Mpi::OpenMpi4, ranks)
    }

    pub fn on(mpi: Mpi, ranks: usize) -> Option<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        (has_kvm() && mpi.is_installed()).then(|| Self {
            mpi,
            ranks,
            only_verbs: false,
            transport: "ring",
            hca: "soft",
            folder: tempfile::tempdir().unwrap(),
            _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner),
        })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Starts `program` in a guest per rank. More arguments are the program's.
    pub fn command(&self, options: &str, program: &Path) -> Command {
        let mut command = self.mpi.mpirun(self.folder(), self.ranks, options);
        command.args([VERBRING, "run", "--stats", "stats.%r"]);
        command.args(["--transport", self.transport, "--hca", self.hca]);
        command.args(self.only_verbs.then_some("--only-verbs"));
        command.arg("--").arg(program);
        command
    }

    /// Checks that every rank passed, and that nothing else was printed, such as a warning.
    #[track_caller]
    pub fn assert_passed(&self, end: Finished) {
        let mut lines: Vec<&str> = end.stdout.lines().chain(end.stderr.lines()).collect();
        lines.retain(|line| !line.starts_with("processes "));
        let mut expected: Vec<_> =
            (0..self.ranks).map(|rank| format!("rank {rank} passed")).collect();
        lines.sort();
        expected.sort();
        assert!(end.status.success() && lines == expected, "{end:#?}");
    }

    /// Checks that each rank posted at least `sends`, and that its transport carried everything.
    #[track_caller]
    pub fn assert_carried(&self, sends: u64) {
        for rank in 0..self.ranks {
            let file = fs::read(self.folder().join(format!("stats.{rank}"))).unwrap();
            let stats: Stats = serde_json::from_slice(&file).unwrap();
            assert!(sends_in(&stats) >= sends, "rank {rank}: {stats:#?}");
            expect_carried_by(self.transport, &stats);
        }
    }
}

/// Compiles one of the programs beside this file, for Debian's Open MPI.
pub fn program(name: &str) -> PathBuf {
    program_for(Mpi::OpenMpi4, name)
}

pub fn program_for(mpi: Mpi, name: &str) -> PathBuf {
    mpi.compile(&format!("tests/mpi/programs/{name}.c"))
}

/// Waits for the program to announce its ranks' process ids.
pub fn processes(running: &mut Running) -> Vec<u32> {
    running.wait_for_line("processes ").split(' ').map(|id| id.parse().unwrap()).collect()
}
