//! A guest's memory on a real adapter.

use std::process::Command;

use verbring_testing::{has_kvm, is_in_lab, run, verbring_run};

use crate::guests;

#[test]
fn registered_pages_stay_put_and_the_limit_on_them_is_explained() {
    let Some(program) = guests::program("memory").filter(|_| is_in_lab() && has_kvm()) else {
        return;
    };
    let verbring = verbring_run!("rxe0");
    // Root may lock any amount, unless it gives that up.
    let mut limited = Command::new("setpriv");
    limited.args(["--bounding-set=-ipc_lock", "prlimit", "--memlock=1048576"]);
    let found = run(limited.arg(verbring.get_program()).args(verbring.get_args()).arg(program));
    let is_explained = ["limit is 1024 KiB", "ulimit -l"].map(|part| found.stderr.contains(part));
    assert!(is_explained == [true; 2] && found.stderr.lines().count() == 1, "{}", found.stderr);
    assert_eq!(found.success(), "passed\n");
}
