//! The C programs in `guests/`.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use verbring_testing::{compile_c, has_file};

const NAMES: [&str; 3] = ["memory", "removal", "sequences"];

/// The compiled program, unless the test is skipped. Compiling takes long in the lab, so there
/// `VERBRING_PREBUILT` takes what [`every_guest_compiles`] has left.
pub fn program(name: &str) -> Option<PathBuf> {
    static COMPILED: OnceLock<bool> = OnceLock::new();
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("adapters");
    let compile = || {
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/adapters/guests");
        fs::create_dir_all(&folder).unwrap();
        for name in NAMES {
            compile_c(&sources.join(name).with_extension("c"), &folder, &["-libverbs"]);
        }
        true
    };
    let ready = env::var_os("VERBRING_PREBUILT").is_some()
        || has_file("/usr/include/infiniband/verbs.h") && *COMPILED.get_or_init(compile);
    ready.then(|| folder.join(name))
}

#[test]
fn every_guest_compiles() {
    assert!(NAMES.into_iter().filter_map(program).all(|program| program.is_file()));
}
