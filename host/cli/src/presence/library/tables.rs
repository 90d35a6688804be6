//! Adding exports to a linked library, by writing longer tables into room that it has set aside.
//!
//! Existing symbols, strings and versions keep their numbers, so relocations stay valid.

use anyhow::{Context, Result, ensure};
use object::elf::{self, Dyn64, SectionHeader64, Sym64, Verdaux, Verdef};
use object::pod::{bytes_of, bytes_of_slice, slice_from_bytes_mut};
use object::read::elf::{ElfFile64, SectionHeader};
use object::read::{SectionIndex, StringTable};
use object::{LittleEndian as LE, U16, U32, U64};

use super::exports::Export;

type File<'a> = ElfFile64<'a, LE>;

/// The section of each table, and the tag under which the loader finds it.
const PLACES: [(&str, u32); 5] = [
    (".dynsym", elf::DT_SYMTAB),
    (".hash", elf::DT_HASH),
    (".gnu.version", elf::DT_VERSYM),
    (".gnu.version_d", elf::DT_VERDEF),
    (".dynstr", elf::DT_STRTAB),
];

/// A version that the library defines.
struct Definition {
    number: u16,
    flags: u16,
    /// An offset in the strings.
    name: u32,
}

struct Tables {
    symbols: Vec<Sym64<LE>>,
    /// The version of each symbol.
    versions: Vec<U16<LE>>,
    definitions: Vec<Definition>,
    /// The highest version number, which may be that of a version needed from the C library.
    last_version: u16,
    strings: Vec<u8>,
}

fn section<'a>(file: &File<'a>, name: &str) -> Result<(SectionIndex, &'a SectionHeader64<LE>)> {
    let found = file.elf_section_table().section_by_name(LE, name.as_bytes());
    found.with_context(|| format!("our library has no {name}"))
}

impl Tables {
    fn read(file: &File) -> Result<Self> {
        let data = file.data();
        let versions: &[U16<LE>] = section(file, ".gnu.version")?.1.data_as_array(LE, data)?;
        let (mut list, _) =
            file.elf_section_table().gnu_verdef(LE, data)?.context("no versions")?;
        let mut definitions = Vec::new();
        while let Some((entry, mut names)) = list.next()? {
            let name = names.next()?.context("a version has no name")?.vda_name.get(LE);
            let number = entry.vd_ndx.get(LE);
            let flags = entry.vd_flags.get(LE);
            definitions.push(Definition { number, flags, name });
        }
        let used = versions.iter().map(|version| version.get(LE) & elf::VERSYM_VERSION);
        let numbers = used.chain(definitions.iter().map(|definition| definition.number));
        Ok(Self {
            symbols: file.elf_dynamic_symbol_table().symbols().to_vec(),
            versions: versions.to_vec(),
            last_version: numbers.max().unwrap_or(elf::VER_NDX_GLOBAL),
            definitions,
            strings: section(file, ".dynstr")?.1.data(LE, data)?.to_vec(),
        })
    }

    fn string(&self, offset: u32) -> &[u8] {
        let table = StringTable::new(&self.strings[..], 0, self.strings.len() as u64);
        table.get(offset).unwrap_or_default()
    }

    fn add_string(&mut self, text: &str) -> u32 {
        let offset = self.strings.len() as u32;
        self.strings.extend(text.bytes().chain([0]));
        offset
    }

    /// The number of the version with this name. One that the library lacks is added.
    fn version(&mut self, name: &str) -> u16 {
        let mut definitions = self.definitions.iter();
        if let Some(known) = definitions.find(|known| self.string(known.name) == name.as_bytes()) {
            return known.number;
        }
        self.last_version += 1;
        let name = self.add_string(name);
        self.definitions.push(Definition { number: self.last_version, flags: 0, name });
        self.last_version
    }

    fn add(&mut self, export: &Export) {
        let hidden = if export.is_default { 0 } else { elf::VERSYM_HIDDEN };
        let version = self.version(export.version) | hidden;
        self.versions.push(U16::new(LE, version));
        let kind = if export.is_function { elf::STT_FUNC } else { elf::STT_OBJECT };
        let name = self.add_string(export.name);
        self.symbols.push(Sym64 {
            st_name: U32::new(LE, name),
            st_info: elf::STB_GLOBAL << 4 | kind,
            st_other: elf::STV_DEFAULT,
            st_shndx: U16::new(LE, export.section),
            st_value: U64::new(LE, export.address),
            st_size: U64::new(LE, export.size),
        });
    }

    /// The System V hash table: two counts, the first symbol of each bucket, and the next of each symbol.
    fn hash_table(&self) -> Vec<u8> {
        let count = self.symbols.len();
        let mut buckets = vec![0; count];
        let mut chains = vec![0; count];
        for (index, symbol) in self.symbols.iter().enumerate().skip(1) {
            let bucket = elf::hash(self.string(symbol.st_name.get(LE))) as usize % count;
            chains[index] = std::mem::replace(&mut buckets[bucket], index as u32);
        }
        let words = [count as u32; 2].into_iter().chain(buckets).chain(chains);
        words.flat_map(u32::to_le_bytes).collect()
    }

    fn definition_list(&self) -> Vec<u8> {
        const STEP: usize = size_of::<Verdef<LE>>() + size_of::<Verdaux<LE>>();
        let mut list = Vec::new();
        for (index, definition) in self.definitions.iter().enumerate() {
            let is_last = index + 1 == self.definitions.len();
            list.extend(bytes_of(&Verdef {
                vd_version: U16::new(LE, elf::VER_DEF_CURRENT),
                vd_flags: U16::new(LE, definition.flags),
                vd_ndx: U16::new(LE, definition.number),
                vd_cnt: U16::new(LE, 1),
                vd_hash: U32::new(LE, elf::hash(self.string(definition.name))),
                vd_aux: U32::new(LE, size_of::<Verdef<LE>>() as u32),
                vd_next: U32::new(LE, if is_last { 0 } else { STEP as u32 }),
            }));
            let vda_name = U32::new(LE, definition.name);
            list.extend(bytes_of(&Verdaux { vda_name, vda_next: U32::new(LE, 0) }));
        }
        list
    }

    /// In the order of [`PLACES`].
    fn contents(&self) -> [Vec<u8>; 5] {
        [
            bytes_of_slice(&self.symbols).to_vec(),
            self.hash_table(),
            bytes_of_slice(&self.versions).to_vec(),
            self.definition_list(),
            self.strings.clone(),
        ]
    }
}

/// A copy of a library that is being changed.
struct Image<'a> {
    old: File<'a>,
    bytes: Vec<u8>,
}

impl Image<'_> {
    fn header(&mut self, name: &str) -> Result<&mut SectionHeader64<LE>> {
        let table = self.old.elf_header().e_shoff.get(LE) as usize;
        let count = self.old.elf_section_table().len();
        let headers = slice_from_bytes_mut(&mut self.bytes[table..], count).ok();
        Ok(&mut headers.context("no section headers")?.0[section(&self.old, name)?.0.0])
    }

    fn set_dynamic(&mut self, tag: u32, value: u64) -> Result<()> {
        let (_, dynamic) = section(&self.old, ".dynamic")?;
        let count = dynamic.sh_size(LE) as usize / size_of::<Dyn64<LE>>();
        let bytes = &mut self.bytes[dynamic.sh_offset(LE) as usize..];
        let (entries, _) =
            slice_from_bytes_mut::<Dyn64<LE>>(bytes, count).ok().context("no dynamic section")?;
        let entry = entries.iter_mut().find(|entry| entry.d_tag.get(LE) == u64::from(tag));
        entry.with_context(|| format!("no dynamic tag {tag:#x}"))?.d_val.set(LE, value);
        Ok(())
    }
}

/// A copy of `library` that also exports `added`. The new tables overwrite its variable `room`.
pub fn with_exports(library: &[u8], added: &[Export], room: &Export) -> Result<Vec<u8>> {
    let mut image = Image { old: File::parse(library)?, bytes: library.to_vec() };
    let mut tables = Tables::read(&image.old)?;
    ensure!(added.len() * size_of::<Sym64<LE>>() <= room.size as usize, "too many names");
    for export in added {
        tables.add(export);
    }

    let home = image.old.elf_section_table().section(SectionIndex(room.section.into()))?;
    let mut address = room.address;
    for ((name, tag), content) in PLACES.into_iter().zip(tables.contents()) {
        let size = content.len() as u64;
        ensure!(address + size <= room.address + room.size, "too many names");
        let offset = home.sh_offset(LE) + (address - home.sh_addr(LE));
        image.bytes[offset as usize..][..content.len()].copy_from_slice(&content);
        image.set_dynamic(tag, address)?;
        // Debuggers read the section headers, and the loader does not.
        let header = image.header(name)?;
        header.sh_addr.set(LE, address);
        header.sh_offset.set(LE, offset);
        header.sh_size.set(LE, size);
        address += size.next_multiple_of(8);
    }
    let definitions = tables.definitions.len() as u32;
    image.set_dynamic(elf::DT_STRSZ, tables.strings.len() as u64)?;
    image.set_dynamic(elf::DT_VERDEFNUM, definitions.into())?;
    image.header(".gnu.version_d")?.sh_info.set(LE, definitions);
    Ok(image.bytes)
}
