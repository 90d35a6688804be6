//! Reading and checking the headers of an ELF executable.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache, elf};
use rustix::mm::ProtFlags;

use crate::Error;
use crate::memory::layout::PAGE;

/// An executable or dynamic loader whose segments lie inside its file.
#[derive(Debug)]
pub struct Elf {
    pub path: PathBuf,
    pub file: File,
    pub relocatable: bool,
    pub entry: u64,
    /// The address of the program headers, before relocation.
    pub headers: u64,
    pub header_count: u64,
    /// Never empty, and in ascending order.
    pub segments: Vec<Segment>,
    pub loader: Option<PathBuf>,
}

#[derive(Debug)]
pub struct Segment {
    pub address: u64,
    pub memory_size: u64,
    pub offset: u64,
    pub file_size: u64,
    pub rights: ProtFlags,
}

impl Elf {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let unreadable = |error| Error::NotExecutable(path.into(), error);
        let malformed = |reason| Error::Malformed(path.into(), reason);
        let file = File::open(path).map_err(unreadable)?;
        let size = file.metadata().map_err(unreadable)?.len();
        let mut start = [0; 20];
        let read = file.read_at(&mut start, 0).map_err(unreadable)?;
        identify(path, &start[..read])?;

        let data = &ReadCache::new(&file);
        let header = elf::FileHeader64::<LE>::parse(data).map_err(|_| malformed("bad header"))?;
        if ![elf::ET_EXEC, elf::ET_DYN].contains(&header.e_type(LE)) {
            return Err(malformed("not linked as an executable"));
        }
        let table = header.program_headers(LE, data).map_err(|_| malformed("bad segment table"))?;
        let mut segments = Vec::new();
        let mut loader = None;
        for entry in table {
            if let Some(name) = entry.interpreter(LE, data).map_err(|_| malformed("bad loader"))? {
                loader = Some(PathBuf::from(OsStr::from_bytes(name)));
            } else if entry.p_type(LE) == elf::PT_LOAD && entry.p_memsz(LE) > 0 {
                segments.push(Segment::check(entry, size).map_err(malformed)?);
            }
        }
        if !segments.is_sorted_by(|low, high| low.end() <= high.address) {
            return Err(malformed("segments overlap"));
        }
        let entry = header.e_entry(LE);
        if !segments.iter().any(|segment| (segment.address..segment.end()).contains(&entry)) {
            return Err(malformed("no entry point"));
        }
        let headers = segments.iter().find_map(|segment| segment.address_of(header.e_phoff(LE)));
        Ok(Self {
            path: path.into(),
            relocatable: header.e_type(LE) == elf::ET_DYN,
            entry,
            headers: headers.unwrap_or(0),
            header_count: table.len() as u64,
            segments,
            loader,
            file: file.try_clone().map_err(unreadable)?,
        })
    }
}

/// Tells from its first bytes whether a file is for this machine.
fn identify(path: &Path, start: &[u8]) -> Result<(), Error> {
    if !start.starts_with(&elf::ELFMAG) {
        return Err(Error::NotElf(path.into()));
    }
    let Some(start) = start.get(..20) else {
        return Err(Error::Malformed(path.into(), "bad header"));
    };
    let machine = u16::from_le_bytes([start[18], start[19]]);
    match (start[4], start[5], machine) {
        (elf::ELFCLASS64, elf::ELFDATA2LSB, elf::EM_X86_64) => Ok(()),
        _ => Err(Error::WrongArchitecture(path.into())),
    }
}

impl Segment {
    fn check(entry: &elf::ProgramHeader64<LE>, file_size: u64) -> Result<Self, &'static str> {
        let mut rights = ProtFlags::READ;
        rights.set(ProtFlags::WRITE, entry.p_flags(LE) & elf::PF_W != 0);
        rights.set(ProtFlags::EXEC, entry.p_flags(LE) & elf::PF_X != 0);
        let segment = Self {
            address: entry.p_vaddr(LE),
            memory_size: entry.p_memsz(LE),
            offset: entry.p_offset(LE),
            file_size: entry.p_filesz(LE),
            rights,
        };
        if segment.file_size > 0 && segment.offset.saturating_add(segment.file_size) > file_size {
            Err("a segment lies past the end of the file")
        } else if segment.file_size > segment.memory_size
            || segment.address.saturating_add(segment.memory_size) > 1 << 47
            || segment.address % PAGE != segment.offset % PAGE
        {
            Err("a segment has an impossible size or address")
        } else {
            Ok(segment)
        }
    }

    pub fn end(&self) -> u64 {
        self.address + self.memory_size
    }

    fn address_of(&self, offset: u64) -> Option<u64> {
        let inside = offset.checked_sub(self.offset).filter(|inside| *inside < self.file_size)?;
        Some(self.address + inside)
    }
}
