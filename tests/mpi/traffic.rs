//! Programs that check what they receive, on routes that the options of Debian's `mpirun` choose.

use verbring_testing::{has_programs, is_in_lab, run};

use crate::job::{Job, program};
use crate::mpirun::{OPENIB, UCX};

const UNBOUND: &str = "--bind-to none";

/// A test for each line: the program, its ranks and transport, the options of `mpirun`, and the
/// least number of sends that a rank must have posted.
macro_rules! jobs {
    ($($name:ident: $program:literal, $ranks:literal, $transport:literal, $options:expr, $sends:literal;)*) => {$(
        #[test]
        fn $name() {
            let Some(mut job) = Job::new($ranks) else { return };
            job.transport = $transport;
            passes(&job, $program, &$options.join(" "), $sends);
        }
    )*};
}

jobs! {
    two_ranks_on_a_core_each: "traffic", 2, "ring", [OPENIB], 3000;
    two_ranks_by_exit: "traffic", 2, "exit", [OPENIB], 3000;
    four_ranks: "traffic", 4, "ring", [OPENIB, UNBOUND], 3000;
    eight_ranks: "traffic", 8, "ring", [OPENIB, UNBOUND], 3000;
    three_ranks_on_one_core: "traffic", 3, "ring", [OPENIB, "--cpu-set 0 --bind-to core:overload-allowed"], 3000;
    queues_per_peer: "traffic", 2, "ring", [OPENIB, "--mca btl_openib_receive_queues P,65536,256,192,128"], 3000;
    one_sided: "windows", 3, "ring", [OPENIB], 10;
    threads: "threads", 2, "ring", [OPENIB], 120;
    ucx_two_ranks: "traffic", 2, "ring", [UCX], 3000;
    ucx_four_ranks: "traffic", 4, "ring", [UCX, UNBOUND], 3000;
    ucx_one_sided: "windows", 2, "ring", [UCX], 10;
    ucx_threads: "threads", 2, "ring", [UCX, "-x UCX_USE_MT_MUTEX=y"], 120;
}

fn passes(job: &Job, name: &str, options: &str, sends: u64) {
    job.assert_passed(run(&mut job.command(options, &program(name))));
    job.assert_carried(sends);
}

#[test]
fn ucx_on_soft_roce() {
    let Some(mut job) = Job::new(2).filter(|_| is_in_lab()) else { return };
    (job.hca, job.only_verbs) = ("rxe0", true);
    passes(&job, "traffic", "-x UCX_IB_GID_INDEX=0", 3000);
}

#[test]
fn netpipe_finds_every_byte_intact() {
    let Some(job) = Job::new(2).filter(|_| has_programs(&["NPopenmpi"])) else { return };
    let end = run(job.command(OPENIB, "NPopenmpi".as_ref()).args(["-i", "-n", "20"]));
    let sizes: Vec<&str> = end.stderr.lines().filter(|line| line.contains(" bytes ")).collect();
    assert!(sizes.iter().all(|line| line.ends_with("Integrity check passed")), "{end:#?}");
    assert!(sizes.last().is_some_and(|line| line.contains(" 8388609 bytes")), "{end:#?}");
    end.success();
    job.assert_carried(20 * 40);
}
