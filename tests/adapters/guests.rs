//! The C programs in `guests/`.

use std::path::{Path, PathBuf};

use verbring_testing::{compile_once, has_verbs_header, in_repository, is_prebuilt};

const NAMES: [&str; 4] = ["memory", "placing", "removal", "sequences"];

/// The compiled program, unless the test is skipped. The lab takes what [`every_guest_compiles`]
/// has left.
pub fn program(name: &str) -> Option<PathBuf> {
    let source = in_repository(&format!("tests/adapters/guests/{name}.c"));
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("adapters");
    (is_prebuilt() || has_verbs_header())
        .then(|| compile_once(&source, &folder, || "-libverbs".into()))
}

#[test]
fn every_guest_compiles() {
    assert!(NAMES.into_iter().filter_map(program).all(|program| program.is_file()));
}
