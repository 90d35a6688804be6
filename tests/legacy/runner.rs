//! A legacy guest in C, under `verbring run`.

use std::path::Path;
use std::process::Command;

use verbring_testing::{compile_c, has_file, has_kvm, run};

#[test]
fn a_guest_under_kvm_carries_traffic_and_ends_while_a_thread_waits() {
    if !(has_file("/usr/include/infiniband/verbs.h") && has_kvm()) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/legacy/runner.c");
    let program = compile_c(&source, folder.path(), &[]);
    for map in ["510", "610"] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_verbring"));
        let found = run(command
            .args(["run", "--hca", "soft"])
            .arg(&program)
            .arg(map)
            .env_remove("RUST_LOG"));
        assert_eq!((&*found.stderr, &*found.stdout), ("", "a datagram\n"), "on {map}");
        found.success();
    }
}
