//! Builds the guest. It takes a cargo of its own, because it has no `std` and aborts on a panic.

use std::env;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use verbring_testing::run;

const TARGET: &str = "x86_64-unknown-linux-gnu";
/// Set where cargo would be too slow, after an earlier run has built the guest.
const PREBUILT: &str = "VERBRING_PREBUILT";
const FLAGS: &str = "-Crelocation-model=static -Clink-arg=-nostartfiles -Clink-arg=-nostdlib \
                     -Clink-arg=-static -Clink-arg=-no-pie";

/// The guest's ELF file.
pub fn build() -> Vec<u8> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("freestanding");
    let read = || fs::read(folder.join("target").join(TARGET).join("release/guest")).unwrap();
    if env::var_os(PREBUILT).is_some() {
        return read();
    }
    fs::create_dir_all(&folder).unwrap();
    let lock = File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();

    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap();
    let (main, library) = (root.join("tests/freestanding/guest/main.rs"), root.join("guest/verbs"));
    let manifest = format!(
        r#"
        workspace = {{}}
        package = {{ name = "guest", edition = "2024" }}
        bin = [{{ name = "guest", path = {main:?} }}]
        dependencies.verbring-guest.path = {library:?}
        profile.release = {{ panic = "abort", lto = true }}
        lints.clippy.undocumented_unsafe_blocks = "warn"
        "#
    );
    fs::write(folder.join("Cargo.toml"), manifest).unwrap();
    // The outer build has fetched the versions that its lock file names.
    fs::write(folder.join("Cargo.lock"), fs::read(root.join("Cargo.lock")).unwrap()).unwrap();

    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--release", "--offline", "--target", TARGET, "--target-dir", "target"]);
    cargo.env_remove("CARGO_ENCODED_RUSTFLAGS").env("RUSTFLAGS", FLAGS);
    run(cargo.current_dir(&folder)).success();
    read()
}
