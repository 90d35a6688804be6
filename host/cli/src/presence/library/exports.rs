//! Reading what a shared library exports.

use anyhow::{Context, Result};
use object::read::elf::{ElfFile64, FileHeader, Sym};
use object::{LittleEndian as LE, elf};

/// A function or a variable, under a version.
#[derive(Clone, Copy)]
pub struct Export<'a> {
    pub name: &'a str,
    pub version: &'a str,
    /// Whether a program that names no version gets this one.
    pub is_default: bool,
    pub is_function: bool,
    pub section: u16,
    pub address: u64,
    pub size: u64,
}

pub fn is_for_x86_64(file: &[u8]) -> bool {
    elf::FileHeader64::<LE>::parse(file).is_ok_and(|header| header.e_machine(LE) == elf::EM_X86_64)
}

/// The default version of each name. The other versions serve programs built before 2007. Their
/// structures differ from ours, so it is better that they fail to load.
pub fn exports(library: &[u8]) -> Result<Vec<Export<'_>>> {
    let file = ElfFile64::<LE>::parse(library)?;
    let symbols = file.elf_dynamic_symbol_table();
    let versions = file.elf_section_table().versions(LE, library)?.context("it has no versions")?;
    let mut exports = Vec::new();
    for (index, symbol) in symbols.enumerate() {
        let number = versions.version_index(LE, index);
        // Each version is also a symbol, which is in no section.
        let is_defined = !symbol.is_undefined(LE) && !symbol.is_absolute(LE);
        let Some(version) = versions.version(number)? else { continue };
        if is_defined && !number.is_hidden() {
            exports.push(Export {
                name: str::from_utf8(symbols.symbol_name(LE, symbol)?)?,
                version: str::from_utf8(version.name())?,
                is_default: true,
                is_function: symbol.st_type() != elf::STT_OBJECT,
                section: symbol.st_shndx(LE),
                address: symbol.st_value(LE),
                size: symbol.st_size(LE),
            });
        }
    }
    Ok(exports)
}
