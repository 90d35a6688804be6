//! Guest memory as a debugger sees it. That includes the vDSO, and code can be written to.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::io::{Errno, Result};
use rustix::mm::ProtFlags;

use super::files::MappedFile;
use super::layout::{GDT, USER_END, VDSO, page_down, page_up};
use super::space::{Area, Origin};
use super::{Memory, READ_WRITE, bytes_at};

const VDSO_PAGES: Range<u64> = VDSO..GDT;

/// Pages that the program has mapped alike.
#[derive(Clone)]
#[non_exhaustive]
pub struct Region {
    /// Where they are.
    pub addresses: Range<u64>,
    /// The `PROT_` flags that the program asked for.
    pub rights: i32,
    /// Whether the mapping is `MAP_SHARED`.
    pub is_shared: bool,
    /// False if the program has advised `MADV_DONTDUMP`.
    pub is_dumpable: bool,
    /// The file that is mapped there, unless they are anonymous.
    pub file: Option<FileView>,
}

/// The file behind a [`Region`].
#[derive(Clone)]
pub struct FileView {
    /// Where in the file the region starts.
    pub offset: u64,
    file: Arc<MappedFile>,
}

impl FileView {
    /// The file's device and inode.
    pub fn identity(&self) -> (u64, u64) {
        (self.file.device, self.file.inode)
    }

    /// The file's name as `/proc` gives it. Only a regular file has one.
    pub fn path(&self) -> Option<PathBuf> {
        self.file.path()
    }

    /// Opens the very file that is mapped for reading, even if it has been renamed or deleted.
    pub fn open(&self) -> io::Result<Arc<File>> {
        Ok(self.file.open(false)?)
    }
}

impl Region {
    fn new(addresses: Range<u64>, area: &Area) -> Self {
        let file = match &area.origin {
            Origin::File { file, shift, .. } => {
                Some(FileView { offset: addresses.start.wrapping_add(*shift), file: file.clone() })
            }
            Origin::Anonymous | Origin::Reserved => None,
        };
        let rights = area.rights.bits() as i32;
        Self { addresses, rights, is_shared: area.is_shared(), is_dumpable: area.is_dumpable, file }
    }

    fn vdso() -> Self {
        Self::new(VDSO_PAGES, &Area::new(ProtFlags::READ | ProtFlags::EXEC, Origin::Anonymous))
    }
}

fn is_in_vdso(bytes: &Range<u64>) -> bool {
    VDSO_PAGES.start <= bytes.start && bytes.end <= VDSO_PAGES.end
}

impl Memory {
    pub fn regions(&self) -> Vec<Region> {
        let mut regions = vec![Region::vdso()];
        for (part, area) in self.space.read().parts(&(0..USER_END)) {
            regions.push(Region::new(part, area));
        }
        regions
    }

    pub fn region_at(&self, address: u64) -> Option<Region> {
        if VDSO_PAGES.contains(&address) {
            return Some(Region::vdso());
        }
        self.space.read().area(address).map(|(whole, area)| Region::new(whole.clone(), area))
    }

    pub fn moved_pages(&self, range: &Range<u64>) -> (&File, Vec<(Range<u64>, u64)>) {
        let runs = self.space.read().frames.runs(range);
        (&self.frame_file, runs.into_iter().map(|run| (run.pages, run.frames.start)).collect())
    }

    pub fn peek(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        if is_in_vdso(&bytes_at(address, bytes.len() as u64)?) {
            return self.own_memory.read_exact_at(bytes, address).or(Err(Errno::FAULT));
        }
        self.read_bytes(address, bytes)
    }

    pub fn poke(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let range = bytes_at(address, bytes.len() as u64)?;
        let write = || self.own_memory.write_all_at(bytes, address).or(Err(Errno::FAULT));
        if is_in_vdso(&range) {
            return write();
        }
        let mut space = self.space.write();
        let mut read_only = space.copied_parts(&(page_down(range.start)..page_up(range.end)?));
        read_only.retain(|(_, area)| !area.is_writable());
        // A change to a shared mapping would reach its file, and every other process that maps it.
        if !space.allows(&range, false) || read_only.iter().any(|(_, area)| area.is_shared()) {
            return Err(Errno::FAULT);
        }
        let opened = read_only.iter().try_for_each(|(part, _)| self.host.protect(part, READ_WRITE));
        let written = opened.and_then(|()| write());
        for (part, area) in &read_only {
            self.recover(&mut space, part, area.rights);
        }
        written
    }
}
