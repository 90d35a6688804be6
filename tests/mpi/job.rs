//! One MPI job, and the statistics of its ranks.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::TempDir;
use verbring_fixture::{expect_carried_by, sends_in};
use verbring_host::stats::Stats;
use verbring_testing::{Finished, Running, has_kvm, has_programs};

use crate::mpirun::{VERBRING, compile, mpirun};

pub struct Job {
    pub ranks: usize,
    pub transport: &'static str,
    pub hca: &'static str,
    folder: TempDir,
    /// Ranks spin, so two jobs at once take longer than one after the other.
    _turn: MutexGuard<'static, ()>,
}

impl Job {
    /// Nothing if the test must be skipped.
    pub fn new(ranks: usize) -> Option<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        (has_kvm() && has_programs(&["mpirun", "mpicc"])).then(|| Self {
            ranks,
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
        const RANK: &str = r#"exec "$0" run --stats "stats.$OMPI_COMM_WORLD_RANK" "$@""#;
        let mut command = mpirun(self.folder(), self.ranks, options);
        command.args([
            "sh",
            "-c",
            RANK,
            VERBRING,
            "--transport",
            self.transport,
            "--hca",
            self.hca,
        ]);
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

/// Compiles one of the programs beside this file.
pub fn program(name: &str) -> PathBuf {
    compile(&format!("tests/mpi/programs/{name}.c"))
}

/// Waits for the program to announce its ranks' process ids.
pub fn processes(running: &mut Running) -> Vec<u32> {
    running.wait_for_line("processes ").split(' ').map(|id| id.parse().unwrap()).collect()
}
