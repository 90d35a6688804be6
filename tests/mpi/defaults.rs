//! Each MPI as a user starts it: with no variable at all, and with `--only-verbs`.

use verbring_testing::{in_own_network, is_in_lab, run, verbring_run};

use crate::job::{Job, program_for};
use crate::mpirun::{Mpi, loopback_shim};

/// Each program, and the least number of sends that a rank posts when it has only verbs.
const TRAFFIC: (&str, u64) = ("traffic", 3000);
const WINDOWS: (&str, u64) = ("windows", 10);
const THREADS: (&str, u64) = ("threads", 120);
const SHARED: (&str, u64) = ("shared", 1);

const HEAT: &str = "examples/heat.c";

fn passes(mpi: Mpi, only_verbs: bool, ranks: usize, (name, sends): (&str, u64)) {
    let Some(mut job) = Job::on(mpi, ranks) else { return };
    job.only_verbs = only_verbs;
    job.assert_passed(run(&mut job.command("", &program_for(mpi, name))));
    if only_verbs {
        job.assert_carried(sends);
    }
}

fn the_example_gives_what_it_gives_without_guests(mpi: Mpi) {
    let Some(mut job) = Job::on(mpi, 2) else { return };
    job.only_verbs = true;
    let heat = mpi.compile(HEAT);
    let native = run(mpi.mpirun(job.folder(), 1, "").arg(&heat)).success();
    assert!(native.contains("steps"), "{native}");
    let end = run(&mut job.command("", &heat));
    assert_eq!((&*end.stdout, &*end.stderr), (&*native, ""));
    end.success();
    job.assert_carried(500);

    let alone = run(verbring_run!("soft").env("TMPDIR", job.folder()).arg(&heat));
    assert_eq!((&*alone.stdout, &*alone.stderr), (&*native, ""), "without mpirun");
}

fn shared_memory_makes_no_exit_per_message(mpi: Mpi) {
    let Some(job) = Job::on(mpi, 2) else { return };
    let stream = || job.command("", &program_for(mpi, "stream"));
    assert!(run(&mut stream()).success().contains("single copy is off"));

    let (name, value) = match mpi {
        Mpi::OpenMpi4 => ("OMPI_MCA_btl_vader_single_copy_mechanism", "cma"),
        Mpi::OpenMpi5 => ("OMPI_MCA_smsc", "cma"),
        Mpi::Mpich5 => ("MPIR_CVAR_CH4_CMA_ENABLE", "1"),
    };
    assert!(run(stream().env(name, value)).success().contains("single copy is on"));
}

macro_rules! mpis {
    ($($name:ident: $mpi:ident,)*) => {$(
        mod $name {
            use super::*;

            mpis!(@route plain, $mpi, false);
            mpis!(@route only_verbs, $mpi, true);

            #[test]
            fn example() {
                the_example_gives_what_it_gives_without_guests(Mpi::$mpi);
            }

            #[test]
            fn single_copy_is_off_unless_asked_for() {
                shared_memory_makes_no_exit_per_message(Mpi::$mpi);
            }
        }
    )*};
    (@route $route:ident, $mpi:ident, $only_verbs:literal) => {
        mod $route {
            use super::*;

            mpis!(@jobs $mpi, $only_verbs,
                traffic: 2, TRAFFIC;
                traffic_on_three_ranks: 3, TRAFFIC;
                one_sided: 2, WINDOWS;
                shared_window: 2, SHARED;
                threads: 2, THREADS;
            );
        }
    };
    (@jobs $mpi:ident, $only_verbs:literal, $($test:ident: $ranks:literal, $program:ident;)*) => {$(
        #[test]
        fn $test() {
            passes(Mpi::$mpi, $only_verbs, $ranks, $program);
        }
    )*};
}

mpis! {
    open_mpi_4: OpenMpi4,
    open_mpi_5: OpenMpi5,
    mpich_5: Mpich5,
}

/// libfabric connects through RDMA-CM, by the address of an interface other than loopback.
#[test]
fn mpich_runs_on_libfabrics_verbs_provider() {
    in_own_network(|| {
        let Some(mut job) = Job::on(Mpi::Mpich5, 2) else { return };
        job.only_verbs = true;
        for (name, sends) in [TRAFFIC, WINDOWS] {
            let mut command = job.command("", &program_for(job.mpi, name));
            command.env("MPIR_CVAR_CH4_NETMOD", "ofi").env("FI_PROVIDER", "verbs");
            job.assert_passed(run(&mut command));
            job.assert_carried(sends);
        }
    });
}

/// The fences of one-sided MPI need the guest library's help on a real adapter too.
#[test]
fn one_sided_on_soft_roce() {
    let Some(mut job) = Job::on(Mpi::OpenMpi5, 2).filter(|_| is_in_lab()) else { return };
    (job.hca, job.only_verbs) = ("rxe0", true);
    let (name, sends) = WINDOWS;
    let mut command = job.command("-x UCX_IB_GID_INDEX=0", &program_for(job.mpi, name));
    job.assert_passed(run(&mut command));
    job.assert_carried(sends);
}

/// Debian's OpenSHMEM crashes with no VM too, so this is Open MPI 5's.
fn openshmem_program() -> std::path::PathBuf {
    Mpi::OpenMpi5.compile_as("oshcc", "tests/mpi/programs/symmetric.c")
}

#[test]
fn openshmem_reaches_its_heap_and_its_static_data() {
    let Some(mut job) = Job::on(Mpi::OpenMpi5, 2) else { return };
    for only_verbs in [false, true] {
        job.only_verbs = only_verbs;
        job.assert_passed(run(&mut job.command("", &openshmem_program())));
    }
    job.assert_carried(60);
}

/// Needs no KVM, and leaves what the lab runs.
#[test]
fn the_programs_compile() {
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich5] {
        if !mpi.is_installed() {
            continue;
        }
        let names = ["crowd", "endless", "shared", "stream", "threads", "traffic", "windows"];
        let mut programs = Vec::from(names.map(|name| program_for(mpi, name)));
        programs.extend([mpi.compile(HEAT), loopback_shim()]);
        programs.extend((mpi == Mpi::OpenMpi5).then(openshmem_program));
        assert!(programs.iter().all(|file| file.is_file()));
    }
}
