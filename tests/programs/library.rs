//! The guests' `libibverbs.so.1` against the system's.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use object::read::elf::{ElfFile64, Sym};
use object::{Endianness, elf};
use verbring_testing::{compile_c, has_file, in_repository, run};

const SYSTEM: &str = "/usr/lib/x86_64-linux-gnu/libibverbs.so.1";
const OURS: &str = concat!(env!("OUT_DIR"), "/libibverbs.so.1");

/// Each function that a library exports under a default version, as `name@@version`.
fn exports(path: &str) -> BTreeSet<String> {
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
fn it_exports_every_symbol_under_the_same_version() {
    if !has_file(SYSTEM) {
        return;
    }
    let (system, ours) = (exports(SYSTEM), exports(OURS));
    assert!(system.contains("ibv_create_qp@@IBVERBS_1.1"));
    assert_eq!(Vec::from_iter(system.difference(&ours)), [""; 0]);
}

#[test]
fn its_lookups_give_the_same_answers() {
    if !has_file(SYSTEM) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let source = in_repository("tests/programs/lookups.c");
    let program = compile_c(&source, folder.path(), &["-ldl"]);
    let [system, ours] = [SYSTEM, OURS].map(|path| run(Command::new(&program).arg(path)).success());
    assert!(system.contains("ibv_wc_status_str(0) = success\n"), "{system}");
    system.lines().zip(ours.lines()).for_each(|(system, ours)| assert_eq!(ours, system));
    assert_eq!(ours.len(), system.len());
}
