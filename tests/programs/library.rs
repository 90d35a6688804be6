//! The guests' `libibverbs.so.1` against rdma-core's, present and future.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use object::read::elf::{ElfFile64, Sym};
use object::{Endianness, elf};
use verbring_testing::{compile_c, conda_prefix, has_kvm, in_repository, run};

use crate::{TRANSPORTS, verbring_run};

/// The library as it is built, before `verbring run` adds the original's names.
const OURS: &str = concat!(env!("OUT_DIR"), "/libibverbs.so.1");
/// An environment with the newest rdma-core that the tests know.
const NEWEST: &str = "openmpi-5";

/// Each function that a library exports under a default version, as `name@@version`.
pub fn exports(path: &Path) -> BTreeSet<String> {
    let data = fs::read(path).unwrap();
    let file = ElfFile64::<Endianness>::parse(&*data).unwrap();
    let (endian, symbols) = (file.endian(), file.elf_dynamic_symbol_table());
    let versions = file.elf_section_table().versions(endian, &*data).unwrap().unwrap();
    let exported = symbols.enumerate().filter_map(|(index, symbol)| {
        let number = versions.version_index(endian, index);
        let version = versions.version(number).unwrap()?.name();
        let name = symbols.symbol_name(endian, symbol).unwrap();
        // Each version is also a symbol.
        let defined = symbol.st_shndx(endian) != elf::SHN_ABS && !symbol.is_undefined(endian);
        (defined && !number.is_hidden())
            .then(|| format!("{}@@{}", name.escape_ascii(), version.escape_ascii()))
    });
    exported.collect()
}

#[test]
fn it_has_every_public_function_under_the_same_version() {
    let Some(prefix) = conda_prefix(NEWEST) else { return };
    let mut public = exports(&prefix.join("lib/libibverbs.so.1"));
    public.retain(|export| !export.contains("@@IBVERBS_PRIVATE"));
    assert!(public.contains("ibv_reg_mr_ex@@IBVERBS_1.15"));
    assert_eq!(Vec::from_iter(public.difference(&exports(OURS.as_ref()))), [""; 0]);
}

#[test]
fn its_lookups_give_the_same_answers() {
    let Some(prefix) = conda_prefix(NEWEST) else { return };
    let folder = tempfile::tempdir().unwrap();
    let source = in_repository("tests/programs/lookups.c");
    let program = compile_c(&source, folder.path(), &["-ldl"]);
    let [theirs, ours] = [prefix.join("lib/libibverbs.so.1"), OURS.into()]
        .map(|path| run(Command::new(&program).arg(path)).success());
    // Its table of opcodes has a gap, for which it returns a null pointer.
    let theirs = theirs.replace("(null)", "unknown");
    assert!(theirs.contains("ibv_wc_status_str(0) = success\n"), "{theirs}");
    theirs.lines().zip(ours.lines()).for_each(|(theirs, ours)| assert_eq!(ours, theirs));
    assert_eq!(ours.len(), theirs.len());
}

#[test]
fn the_verbs_of_the_newest_release_work_or_fail_properly() {
    let Some(prefix) = conda_prefix(NEWEST).filter(|_| has_kvm()) else { return };
    let folder = tempfile::tempdir().unwrap();
    let flags = format!("-I{0}/include -L{0}/lib -Wl,-rpath,{0}/lib -libverbs", prefix.display());
    let source = in_repository("tests/programs/api/newest.c");
    let program = compile_c(&source, folder.path(), &Vec::from_iter(flags.split(' ')));
    for transport in TRANSPORTS {
        let found = run(verbring_run().args(["--transport", transport]).arg(&program));
        assert_eq!((&*found.stderr, &*found.stdout), ("", "passed\n"), "on {transport}");
    }
}

#[test]
fn a_release_that_we_have_never_seen_loads_and_works() {
    if !has_kvm() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let source = |name: &str| in_repository("tests/programs/future").join(name);
    let versions = format!("-Wl,--version-script={}", source("original.map").display());
    let flags = ["-shared", "-fPIC", "-Wl,-soname,libibverbs.so.1", &versions];
    let original = folder.join("libibverbs.so.1");
    fs::rename(compile_c(&source("original.c"), folder, &flags), &original).unwrap();
    std::os::unix::fs::symlink(&original, folder.join("libibverbs.so")).unwrap();
    // The loader tries a folder that lacks the library first.
    let search = format!("-Wl,-z,now,-rpath,{}:{}", source("").display(), folder.display());
    let program =
        compile_c(&source("program.c"), folder, &[original.to_str().unwrap(), &search, "-ldl"]);

    let found = run(verbring_run().arg(program));
    assert_eq!((&*found.stderr, &*found.stdout), ("", "passed\n"));
}
