//! The C programs in `guests/`, which use librdmacm in a guest.

use std::path::{Path, PathBuf};

use verbring_testing::{
    compile_once, has_file, has_kvm, in_repository, is_in_lab, is_prebuilt, run,
};

use crate::{LAB_ADDRESS, Side, turn_in_lab};

/// The compiled program, unless the test is skipped. The lab takes what [`every_guest_compiles`]
/// has left.
pub fn program(name: &str) -> Option<PathBuf> {
    let source = in_repository(&format!("tests/cm/guests/{name}.c"));
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cm");
    (is_prebuilt() || has_file("/usr/include/rdma/rdma_cma.h"))
        .then(|| compile_once(&source, &folder, || "-lrdmacm -libverbs".into()))
}

#[test]
fn every_guest_compiles() {
    assert!(["channels", "sequences"].into_iter().filter_map(program).all(|it| it.is_file()));
}

fn channels_pass(side: Side, address: &str) {
    let Some(program) = program("channels").filter(|_| has_kvm()) else { return };
    assert_eq!(run(side.command().arg(program).arg(address)).success(), "passed\n");
}

#[test]
fn channels_behave_as_files() {
    channels_pass(Side::Soft, "127.0.0.1");
}

/// The native run shows that the program expects what Linux does.
#[test]
fn channels_behave_as_files_on_soft_roce() {
    if is_in_lab() {
        let _turn = turn_in_lab();
        channels_pass(Side::Native, LAB_ADDRESS);
        channels_pass(Side::Guest, LAB_ADDRESS);
    }
}
