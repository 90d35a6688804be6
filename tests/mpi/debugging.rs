//! One rank under gdb while the other waits, as `docs/debugging.md` shows it.

use std::process::Command;

use verbring_testing::{Running, has_programs, run};

use crate::job::Job;
use crate::mpirun::{Mpi, VERBRING};

fn debug_one_rank(mpi: Mpi) {
    let Some(job) = Job::on(mpi, 2).filter(|_| has_programs(&["gdb"])) else { return };
    let heat = mpi.compile("examples/heat.c");
    let runner = [VERBRING, "run", "--hca", "soft", "--only-verbs"];
    let mut mpirun = mpi.mpirun(job.folder(), 1, "");
    mpirun.args(runner).args(["--gdb", "rank0.sock"]).arg(&heat);
    mpirun.args([":", "-np", "1", "env", "LD_PRELOAD="]).args(runner).arg(&heat);
    let mut ranks = Running::start(&mut mpirun);
    ranks.wait_until("socket", |ranks| ranks.stderr().contains("waiting for gdb").then_some(()));

    let mut gdb = Command::new("gdb");
    gdb.args(["-batch", "-nx", "-iex", "set debuginfod enabled off"]).current_dir(job.folder());
    // The pause comes when both ranks are connected, and the other has sent its part.
    let commands = ["target remote rank0.sock", "break MPI_Allreduce", "continue", "continue"];
    for command in commands.into_iter().chain(["backtrace", "shell sleep 2", "delete", "continue"])
    {
        gdb.args(["-ex", command]);
    }
    let answers = run(&mut gdb).success();
    for expected in ["MPI_Allreduce", " in main ()", "exited normally"] {
        assert!(answers.contains(expected), "{answers}");
    }
    let alone = run(mpi.mpirun(job.folder(), 1, "").arg(&heat)).success();
    assert_eq!(ranks.finish().success(), alone);
}

#[test]
fn one_rank_of_open_mpi_stops_in_gdb_and_the_job_then_ends_well() {
    debug_one_rank(Mpi::OpenMpi5);
}

#[test]
fn one_rank_of_mpich_stops_in_gdb_and_the_job_then_ends_well() {
    debug_one_rank(Mpi::Mpich5);
}
