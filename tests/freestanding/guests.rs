//! Builds the example guests.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use verbring_testing::{Running, TIME_LIMIT, in_repository, is_prebuilt, run};

/// What `build` leaves at `result` in a folder of its own. It is told that folder and the examples'.
fn built(name: &str, result: &str, build: impl FnOnce(&Path, PathBuf)) -> Vec<u8> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    if is_prebuilt() {
        return fs::read(folder.join(result)).unwrap();
    }
    fs::create_dir_all(&folder).unwrap();
    let lock = File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();
    build(&folder, in_repository("examples").join(name));
    fs::read(folder.join(result)).unwrap()
}

pub fn rust() -> Vec<u8> {
    built("rust-guest", "release/rust-guest", |folder, source| {
        // The outer build has fetched the versions that its lock file names.
        fs::copy(in_repository("Cargo.lock"), source.join("Cargo.lock")).unwrap();
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--release", "--offline", "--target-dir"]).arg(folder);
        cargo.env_remove("CARGO_ENCODED_RUSTFLAGS").env_remove("RUSTFLAGS");
        // The first build compiles every dependency, procedural macros included.
        Running::start(cargo.current_dir(source)).finish_within(2 * TIME_LIMIT).success();
    })
}

/// Puts the header and the library for C unikernels in `folder`.
pub fn write_c_library(folder: &Path) {
    run(Command::new(env!("CARGO_BIN_EXE_verbring")).arg("c-library").arg(folder)).success();
}

pub fn c() -> Vec<u8> {
    built("c-guest", "c-guest", |folder, source| {
        write_c_library(folder);
        let mut compiler = Command::new("cc");
        compiler.args([
            "-O2",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-ffreestanding",
            "-fno-stack-protector",
        ]);
        compiler.args(["-nostdlib", "-static", "-Iinclude", "-o", "c-guest"]);
        compiler.args([source.join("main.c"), source.join("kernel.c")]).arg("lib/libverbring.a");
        run(compiler.current_dir(folder)).success();
    })
}
