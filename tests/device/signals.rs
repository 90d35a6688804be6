//! Signals are the program's.

use std::fs;
use std::sync::Arc;

use verbring_fixture::hca::Nobody;
use verbring_fixture::wait_for;

use crate::observed_rig;

tests![workers_block_the_signals_that_programs_use];

/// The mask in a thread's status, if the thread is a worker.
fn mask_of_worker(status: &str) -> Option<u64> {
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    // A thread that is ending has given up its signal state, and shows no threads.
    let is_worker = field("Name:")?.starts_with("verbring-w") && field("Threads:")? != "0";
    is_worker.then(|| u64::from_str_radix(field("SigBlk:").unwrap(), 16).unwrap())
}

fn workers_block_the_signals_that_programs_use() {
    use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGIO, SIGPROF, SIGTERM, SIGUSR1, SIGUSR2};
    let _rig = observed_rig(Arc::new(Nobody), 2);
    let masks = wait_for("two workers", || {
        let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
        let statuses = threads.flat_map(|thread| fs::read_to_string(thread.path().join("status")));
        let masks: Vec<u64> = statuses.filter_map(|status| mask_of_worker(&status)).collect();
        (masks.len() >= 2).then_some(masks)
    });
    for signal in [SIGHUP, SIGINT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGCHLD, SIGPROF, SIGIO] {
        assert!(masks.iter().all(|mask| mask >> (signal - 1) & 1 == 1), "{signal} in {masks:x?}");
    }
}
