//! Compiles the vDSO that the runner maps into every guest.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=vdso");
    let image = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("vdso.so");
    // Only the compiler is taken from the environment: the user's CFLAGS are for hosted code.
    let status = Command::new(cc::Build::new().get_compiler().path())
        .args(["-O2", "-Wall", "-Wextra", "-fPIC", "-fno-stack-protector", "-shared", "-nostdlib"])
        .args(["-s", "-Wl,-T,vdso/vdso.lds,--hash-style=both,--build-id=none,--eh-frame-hdr"])
        .args(["-Wl,-soname,linux-vdso.so.1,-z,max-page-size=4096", "vdso/vdso.c", "-o"])
        .arg(image)
        .status()
        .expect("building verbring-vm needs a C compiler");
    assert!(status.success(), "the C compiler could not build vdso/vdso.c");
}
