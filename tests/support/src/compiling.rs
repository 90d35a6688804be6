//! The C programs that tests run.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::{env, fs};

use crate::run;

/// Where the file is that has this path from the root of the repository.
pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// Whether tests are to take the programs that an earlier run has left. `VERBRING_PREBUILT` says so
/// in the lab, which compiles slowly.
pub fn is_prebuilt() -> bool {
    env::var_os("VERBRING_PREBUILT").is_some()
}

/// Compiles the C program `source` into `folder`, with warnings as errors.
pub fn compile_c(source: &Path, folder: &Path, arguments: &[&str]) -> PathBuf {
    let program = program_of(source, folder);
    let mut compiler = Command::new("cc");
    compiler.args(["-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"]);
    run(compiler.arg(&program).arg(source).args(arguments)).success();
    program
}

/// The same into a folder that lasts, once in a process, and not at all if it [`is_prebuilt`].
pub fn compile_once(source: &Path, folder: &Path, arguments: impl FnOnce() -> String) -> PathBuf {
    static DONE: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let program = program_of(source, folder);
    let mut done = DONE.lock().unwrap_or_else(PoisonError::into_inner);
    if !done.contains(&program) && !is_prebuilt() {
        fs::create_dir_all(folder).expect("a folder for programs");
        done.insert(compile_c(source, folder, &Vec::from_iter(arguments().split_whitespace())));
    }
    program
}

fn program_of(source: &Path, folder: &Path) -> PathBuf {
    folder.join(source.file_stem().expect("a file name"))
}
