//! Builds the guests' `libibverbs.so.1`, which the binary carries.
//!
//! It takes a cargo of its own, because the library has no `std` and aborts on a panic, and the
//! host must not. The C compiler links it, because rustc's own version script rules out another.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn variable(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}")).into()
}

fn succeed(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(status.success(), "{command:?}: {status}");
}

fn build_archive(source: &Path, folder: &Path) -> PathBuf {
    let root = source.join("standalone/lib.rs");
    let manifest = format!(
        r#"
        workspace = {{}}
        package = {{ name = "standalone", edition = "2024" }}
        lib = {{ path = {root:?}, crate-type = ["staticlib"] }}
        dependencies.verbring-libibverbs.path = {source:?}
        profile.release = {{ panic = "abort", lto = "fat", codegen-units = 1 }}
        "#
    );
    fs::create_dir_all(folder).expect("a folder in OUT_DIR");
    fs::write(folder.join("Cargo.toml"), manifest).expect("a manifest in OUT_DIR");
    // The outer build has fetched the versions that its lock file names.
    let here = variable("CARGO_MANIFEST_DIR");
    if let Some(lock) = here.ancestors().map(|up| up.join("Cargo.lock")).find(|lock| lock.exists())
    {
        fs::write(folder.join("Cargo.lock"), fs::read(lock).expect("the lock file"))
            .expect("a copy");
    }

    let target = "x86_64-unknown-linux-gnu";
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["build", "--release", "--offline", "--target", target, "--target-dir", "target"]);
    for (name, _) in env::vars_os() {
        let outer = [
            "RUSTC_WORKSPACE_WRAPPER",
            "CARGO_ENCODED_RUSTFLAGS",
            "CARGO_PROFILE_",
            "CARGO_BUILD_",
        ];
        if outer.iter().any(|start| name.to_string_lossy().starts_with(start)) {
            cargo.env_remove(name);
        }
    }
    succeed(cargo.env_remove("RUSTFLAGS").current_dir(folder));
    folder.join("target").join(target).join("release/libstandalone.a")
}

fn main() {
    let (source, out) = (variable("DEP_VERBRING_LIBIBVERBS_SOURCE"), variable("OUT_DIR"));
    let archive = build_archive(&source, &out.join("standalone"));
    let versions = source.join("libibverbs.map");
    succeed(
        Command::new(cc::Build::new().get_compiler().path())
            .args(["-shared", "-Wl,-soname,libibverbs.so.1,-z,defs,-z,now,-z,nodelete"])
            .args(["-Wl,--gc-sections,--strip-debug,--no-undefined-version,-Bsymbolic"])
            .args(["-Xlinker", "--version-script", "-Xlinker"])
            .arg(&versions)
            .arg("-Wl,--whole-archive")
            .arg(&archive)
            .args(["-Wl,--no-whole-archive,--as-needed", "-ldl", "-o"])
            .arg(out.join("libibverbs.so.1")),
    );

    // Cargo lists every file that went into the archive, with spaces escaped.
    let inputs = fs::read_to_string(archive.with_extension("d")).expect("the archive's inputs");
    for input in inputs.replace("\\ ", "\0").split_whitespace().skip(1) {
        println!("cargo::rerun-if-changed={}", input.replace('\0', " "));
    }
    println!("cargo::rerun-if-changed={}", versions.display());
}
