//! The programs in `guests`.

use std::fs;
use std::path::{Path, PathBuf};

use verbring_testing::{compile_once, has_verbs_header, in_repository};

fn source(name: &str) -> PathBuf {
    in_repository(&format!("tests/debugging/guests/{name}.c"))
}

/// `variant` names a folder for the programs that are built with these flags.
fn compile(name: &str, variant: &str, flags: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("debugging").join(variant);
    compile_once(&source(name), &folder, || format!("-O0 {flags}"))
}

/// With debug information, and linked to the library.
pub fn program(name: &str) -> PathBuf {
    let library = compile("libscale.so", "plain", "-g -shared -fPIC");
    compile(name, "plain", &format!("-g {}", library.display()))
}

pub fn stripped_crashes() -> PathBuf {
    compile("crashes", "stripped", "-s")
}

/// Static, at a fixed address, and with its unwind table only among the debug information.
pub fn static_threads() -> PathBuf {
    let flags = "-g -static -fomit-frame-pointer -fno-asynchronous-unwind-tables";
    compile("threads", "static", &format!("{flags} {}", source("libscale.so").display()))
}

pub fn verbs() -> PathBuf {
    compile("verbs", "plain", "-libverbs")
}

pub fn nested() -> PathBuf {
    compile("forged", "nested", "")
}

pub fn slow_to_read() -> PathBuf {
    compile("forged", "slow", "-DSLOW")
}

/// The file and number of the line that ends with this comment, such as `threads.c:12`.
pub fn line(name: &str, comment: &str) -> String {
    let text = fs::read_to_string(source(name)).unwrap();
    let index = text.lines().position(|line| line.ends_with(&format!("/* {comment} */")));
    format!("{name}.c:{}", index.expect("a line with the comment") + 1)
}

/// This leaves the programs for the lab.
#[test]
fn every_guest_compiles() {
    let plain = ["threads", "crashes", "running"].map(program);
    for program in
        plain.into_iter().chain([stripped_crashes(), static_threads(), nested(), slow_to_read()])
    {
        assert!(program.is_file());
    }
    assert!(!has_verbs_header() || verbs().is_file());
}
