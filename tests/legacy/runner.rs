//! A legacy guest in C, under `verbring run`.

use verbring_testing::{compile_c, has_kvm, has_verbs_header, in_repository, run, verbring_run};

#[test]
fn a_guest_under_kvm_carries_traffic_and_ends_while_a_thread_waits() {
    if !(has_verbs_header() && has_kvm()) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let source = in_repository("tests/legacy/runner.c");
    let program = compile_c(&source, folder.path(), &[]);
    for map in ["510", "610"] {
        let found = run(verbring_run!("soft").arg(&program).arg(map));
        assert_eq!((&*found.stderr, &*found.stdout), ("", "a datagram\n"), "on {map}");
        found.success();
    }
}
