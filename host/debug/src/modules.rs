//! The ELF files that a guest has mapped: its program, its libraries and the vDSO.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSegment, ReadCache};
use rustix::fs::{MemfdFlags, memfd_create};
use verbring_vm::debug::{FileView, Inspector, Region};

use crate::libraries::auxiliary_value;
use crate::text::printable;

/// Larger files are not read. A guest can make a huge sparse or compressed file at no cost to
/// itself.
const MAX_FILE: u64 = 4 << 30;
/// The most bytes that the sections of all files together may take in memory, for the same reason.
const MAX_SECTIONS: u64 = 1 << 30;
/// The highest compression ratio that a section may have. Real debug information reaches about 10,
/// whereas a section of zeros, made to fill the memory, reaches about 1,000.
const MAX_COMPRESSION: u64 = 100;

/// Whether a section may be read, given that it takes `stored` bytes in its file and `len` bytes
/// uncompressed. If so, `len` is added to `total`.
fn admit(total: &AtomicU64, stored: u64, len: u64) -> bool {
    let add = |total: u64| total.checked_add(len).filter(|sum| *sum <= MAX_SECTIONS);
    len / MAX_COMPRESSION <= stored && total.fetch_update(Relaxed, Relaxed, add).is_ok()
}

/// Files are read and not mapped. If a mapped file were truncated, accessing it would kill the
/// runner with `SIGBUS`.
pub type Reader<'a> = ReadCache<&'a File>;
pub type Elf<'a> = ElfFile64<'a, LittleEndian, &'a Reader<'a>>;

/// Calls `read` with the headers of `file`, if that is an ELF file of at most `MAX_FILE` bytes.
pub fn with_elf<T>(file: &File, read: impl for<'a> FnOnce(&Elf<'a>) -> T) -> Option<T> {
    if file.metadata().ok()?.len() > MAX_FILE {
        return None;
    }
    let reader = ReadCache::new(file);
    Some(read(&Elf::parse(&reader).ok()?))
}

/// A section's address and its uncompressed content. A missing or corrupt section is empty.
#[derive(Default)]
pub struct Section<'a> {
    pub address: u64,
    pub content: Cow<'a, [u8]>,
}

impl<'a> Section<'a> {
    pub fn read(elf: &Elf<'a>, name: &str) -> Self {
        static TOTAL: AtomicU64 = AtomicU64::new(0);
        let read = || {
            let section = elf.section_by_name(name)?;
            let range = section.compressed_file_range().ok()?;
            if !admit(&TOTAL, range.compressed_size, range.uncompressed_size) {
                return None;
            }
            Some(Self { address: section.address(), content: section.uncompressed_data().ok()? })
        };
        read().unwrap_or_default()
    }

    fn into_owned(self) -> Section<'static> {
        Section { address: self.address, content: self.content.into_owned().into() }
    }
}

/// One file, with the parts that unwinding needs.
#[derive(Default)]
pub struct Module {
    /// A number that is unique among the guest's modules.
    pub index: usize,
    /// Its file name, escaped for printing.
    pub name: String,
    pub path: PathBuf,
    pub file: Option<Arc<File>>,
    /// The file offsets of each segment, with the address that it was linked at.
    segments: Vec<(Range<u64>, u64)>,
    pub eh_frame: Section<'static>,
    pub eh_frame_hdr: Section<'static>,
    pub debug_frame: Section<'static>,
}

impl Module {
    fn load(index: usize, path: PathBuf, file: Option<Arc<File>>) -> Self {
        let name = path.file_name().map_or(&b"?"[..], OsStrExt::as_bytes);
        // `/proc` shows a library that verbring provides as `memfd:NAME (deleted)`. Keep only NAME.
        let name = name.strip_prefix(b"memfd:").unwrap_or(name);
        let name = printable(name.strip_suffix(b" (deleted)").unwrap_or(name));
        let mut module = Self { index, name, path, file: file.clone(), ..Self::default() };
        if let Some(file) = file {
            with_elf(&file, |elf| module.read_tables(elf));
        }
        module
    }

    fn read_tables(&mut self, elf: &Elf) {
        for segment in elf.segments() {
            let (offset, len) = segment.file_range();
            self.segments.push((offset..offset.saturating_add(len), segment.address()));
        }
        self.eh_frame = Section::read(elf, ".eh_frame").into_owned();
        self.eh_frame_hdr = Section::read(elf, ".eh_frame_hdr").into_owned();
        self.debug_frame = Section::read(elf, ".debug_frame").into_owned();
    }

    /// The link-time address of the byte at file offset `offset`. If no segment holds that byte, it
    /// returns the offset itself.
    fn linked_address(&self, offset: u64) -> u64 {
        let segment = self.segments.iter().find(|(offsets, _)| offsets.contains(&offset));
        segment.map_or(offset, |(offsets, address)| address.wrapping_add(offset - offsets.start))
    }
}

/// A place in a module.
#[derive(Clone)]
pub struct Location {
    pub module: Arc<Module>,
    /// The link-time address, which is what `addr2line` and `objdump` take.
    pub address: u64,
}

impl Location {
    /// A map key that identifies the location.
    pub fn key(&self) -> (usize, u64) {
        (self.module.index, self.address)
    }
}

/// Loads each module when it is first needed.
pub struct Modules {
    pub guest: Inspector,
    /// Keyed by device and inode. The vDSO has neither, so its key is `None`.
    loaded: HashMap<Option<(u64, u64)>, Arc<Module>>,
}

impl Modules {
    pub fn new(guest: Inspector) -> Self {
        Self { guest, loaded: HashMap::new() }
    }

    /// Finds the module that the guest currently has mapped at `address`, and the place within it.
    pub fn locate(&mut self, address: u64) -> Option<Location> {
        let region = self.guest.region_at(address)?;
        let is_vdso =
            || auxiliary_value(&self.guest, libc::AT_SYSINFO_EHDR) == Some(region.addresses.start);
        if region.file.is_none() && !is_vdso() {
            return None;
        }
        let index = self.loaded.len();
        let load = || match &region.file {
            Some(view) => Module::load(index, view.path().unwrap_or_default(), view.open().ok()),
            None => {
                Module::load(index, "linux-vdso.so.1".into(), copy_to_file(&self.guest, &region))
            }
        };
        let identity = region.file.as_ref().map(FileView::identity);
        let module = self.loaded.entry(identity).or_insert_with(|| Arc::new(load())).clone();
        let start = region.file.map_or(0, |view| view.offset);
        let address = module.linked_address(start.wrapping_add(address - region.addresses.start));
        Some(Location { module, address })
    }
}

fn copy_to_file(guest: &Inspector, region: &Region) -> Option<Arc<File>> {
    let mut content = vec![0; (region.addresses.end - region.addresses.start) as usize];
    guest.read(region.addresses.start, &mut content).ok()?;
    let mut file = File::from(memfd_create("vdso", MemfdFlags::CLOEXEC).ok()?);
    file.write_all(&content).ok()?;
    Some(Arc::new(file))
}

#[test]
fn sections_that_cost_their_maker_nothing_cannot_fill_the_memory() {
    let total = AtomicU64::new(0);
    let stored = 50 << 20;
    let len = 400 << 20;
    assert!(!admit(&total, 400 << 10, len));
    assert_eq!([(); 3].map(|()| admit(&total, stored, len)), [true, true, false]);
    assert!(admit(&total, 4096, 4096));
}
