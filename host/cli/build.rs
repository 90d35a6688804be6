//! Builds the guests' `libibverbs.so.1` and `libverbring.a`, which the binary carries, two small
//! libraries that MPI ranks preload, and the guests' `libmlx4.so.1`.
//!
//! That takes a cargo of its own, because the libraries have no `std` and abort on a panic, and the
//! host must not. The C compiler links them, because rustc always passes a version script
//! of its own, and the linker takes no second one with it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn variable(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}")).into()
}

fn succeed(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(status.success(), "{command:?}: {status}");
}

fn write_manifest(source: &Path, folder: &Path) {
    let root = source.join("standalone/lib.rs");
    let guest = variable("DEP_VERBRING_LIBIBVERBS_GUEST");
    let abi = variable("DEP_VERBRING_LIBIBVERBS_ABI");
    let mut manifest = format!(
        r#"
        workspace = {{}}
        package = {{ name = "standalone", edition = "2024" }}
        lib = {{ path = {root:?}, crate-type = ["staticlib"] }}
        features.unikernel = ["verbring-libibverbs/unikernel"]
        dependencies.verbring-libibverbs.path = {source:?}
        profile.release = {{ panic = "abort", lto = "fat", codegen-units = 1 }}
        "#
    );
    // A packaged crate depends on our other crates by version and not by path. The patch makes the
    // inner build use the same copies as the outer one.
    if source.join("Cargo.toml.orig").exists() {
        manifest += &format!(
            "patch.crates-io = {{ verbring-guest.path = {guest:?}, verbring-abi.path = {abi:?} }}\n"
        );
    }
    fs::create_dir_all(folder).expect("a folder in OUT_DIR");
    fs::write(folder.join("Cargo.toml"), manifest).expect("a manifest in OUT_DIR");
    // The outer build has fetched the versions that its lock file names.
    let here = variable("CARGO_MANIFEST_DIR");
    if let Some(lock) = here.ancestors().map(|up| up.join("Cargo.lock")).find(|lock| lock.exists())
    {
        fs::write(folder.join("Cargo.lock"), fs::read(lock).expect("the lock file"))
            .expect("a copy");
    }
}

/// Builds the static archive with these features, and returns its path. The next call overwrites it.
fn build_archive(folder: &Path, features: &str) -> PathBuf {
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["build", "--release", "--offline", "--target", TARGET, "--target-dir", "target"]);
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
    // A unikernel may take interrupts on the current stack, which would overwrite a red zone.
    cargo.args(["--features", features]).env("RUSTFLAGS", "-Cno-redzone=yes");
    succeed(cargo.current_dir(folder));

    // Cargo lists every file that went into the archive, with spaces escaped.
    let archive = folder.join("target").join(TARGET).join("release/libstandalone.a");
    let inputs = fs::read_to_string(archive.with_extension("d")).expect("the archive's inputs");
    for input in inputs.replace("\\ ", "\0").split_whitespace().skip(1) {
        println!("cargo::rerun-if-changed={}", input.replace('\0', " "));
    }
    archive
}

fn main() {
    let source = variable("DEP_VERBRING_LIBIBVERBS_SOURCE");
    let out = variable("OUT_DIR");
    let folder = out.join("standalone");
    let versions = source.join("libibverbs.map");
    let tools = cc::Build::new();
    let object = out.join("verbring.o");
    let linker = || Command::new(tools.get_compiler().path());
    write_manifest(&source, &folder);
    succeed(
        linker()
            .args(["-shared", "-Wl,-soname,libibverbs.so.1,-z,defs,-z,now,-z,nodelete"])
            .args(["-Wl,--gc-sections,--strip-debug,--no-undefined-version,-Bsymbolic"])
            // The one kind of hash table that `src/presence/library` writes.
            .arg("-Wl,--hash-style=sysv")
            .args(["-Xlinker", "--version-script", "-Xlinker"])
            .arg(&versions)
            .arg("-Wl,--whole-archive")
            .arg(build_archive(&folder, ""))
            .args(["-Wl,--no-whole-archive,--as-needed", "-ldl", "-o"])
            .arg(out.join("libibverbs.so.1")),
    );
    // Keep only the archive's member that has the verbs, and the members that it needs.
    succeed(
        linker()
            .args(["-r", "-nostdlib", "-Wl,--undefined=ibv_open_device,--strip-debug"])
            .arg(build_archive(&folder, "unikernel"))
            .arg("-o")
            .arg(&object),
    );
    succeed(tools.get_archiver().arg("crsD").arg(out.join("libverbring.a")).arg(object));
    for name in ["spin", "yield"] {
        let source = format!("src/presence/{name}.c");
        succeed(
            linker()
                .args(["-O2", "-Wall", "-shared", "-fPIC", "-nostdlib", "-fno-stack-protector"])
                .args(["-ftls-model=initial-exec", &source, "-o"])
                .arg(out.join(format!("{name}.so"))),
        );
        println!("cargo::rerun-if-changed={source}");
    }
    succeed(
        linker()
            .args(["-O2", "-Wall", "-shared", "-fPIC", "src/presence/mlx4.c"])
            .args(["-Wl,-soname,libmlx4.so.1,--version-script,src/presence/mlx4.map", "-o"])
            .arg(out.join("mlx4.so")),
    );
    println!("cargo::rerun-if-changed=src/presence/mlx4.c");
    println!("cargo::rerun-if-changed=src/presence/mlx4.map");
    println!("cargo::rerun-if-changed={}", versions.display());
    println!("cargo::rustc-env=VERBRING_INCLUDE={}", source.join("include").display());
}
