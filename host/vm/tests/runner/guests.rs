//! The C guests, each compiled once for a given content.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use verbring_testing::compile_c;

macro_rules! sources {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("guests/", $name)))),*] };
}

pub fn cases() -> PathBuf {
    let sources = sources![
        "cases.c",
        "memory.c",
        "faults.c",
        "threads.c",
        "signals.c",
        "descriptors.c",
        "devices.c",
        "growth.c",
        "moves.c",
        "random.c",
        "exec.c"
    ];
    build(sources, &["-O1", "-rdynamic", "-ldl"])
}

pub fn greet(arguments: &[&str]) -> PathBuf {
    build(sources!["greet.c"], arguments)
}

pub fn array(arguments: &[&str]) -> PathBuf {
    build(sources!["array.c"], arguments)
}

/// Compiles the first of `sources`, which includes the others.
fn build(sources: &[(&str, &str)], arguments: &[&str]) -> PathBuf {
    let mut hash = DefaultHasher::new();
    (sources, arguments).hash(&mut hash);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("vm-{:x}", hash.finish()));
    let program = folder.join(sources[0].0).with_extension("");
    if program.exists() {
        return program;
    }
    fs::create_dir_all(&folder).unwrap();
    let lock = File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();
    if !program.exists() {
        let work = tempfile::tempdir_in(&folder).unwrap();
        for (name, text) in sources {
            fs::write(work.path().join(name), text).unwrap();
        }
        let built = compile_c(&work.path().join(sources[0].0), work.path(), arguments);
        fs::rename(built, &program).unwrap();
    }
    program
}
