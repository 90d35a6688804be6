//! The files behind mappings. The runner needs them again when a mapping is pinned or listed.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::{FileType, MemfdFlags, Mode, OFlags, SealFlags, Stat};
use rustix::io::{Errno, Result};
use rustix::process::{Resource, getrlimit};

use super::{Memory, errno};

pub struct MappedFile {
    pub device: u64,
    pub inode: u64,
    /// An `O_PATH` descriptor. Unlike a duplicate, it keeps no `flock` alive, and closing it drops
    /// none of the program's record locks. Only regular files have one, while there are enough.
    handle: Option<OwnedFd>,
    /// The file opened for reading and for writing, once a pin has needed that. Closing these would
    /// drop the program's record locks on the file, so a descriptor with such a lock keeps this
    /// `MappedFile` alive.
    opened: Mutex<[Option<Arc<File>>; 2]>,
    /// A device has mapped a part of this file into the guest. The program must not see the rest, so
    /// it cannot `mremap` that mapping.
    pub is_lent: AtomicBool,
    _counted: Arc<()>,
}

impl PartialEq for MappedFile {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for MappedFile {}

fn link_to(descriptor: BorrowedFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd()).into()
}

impl MappedFile {
    pub fn path(&self) -> Option<PathBuf> {
        fs::read_link(link_to(self.handle.as_ref()?.as_fd())).ok()
    }

    pub fn open(&self, write: bool) -> Result<Arc<File>> {
        let opened = &mut self.opened.lock()[usize::from(write)];
        if let Some(file) = opened {
            return Ok(file.clone());
        }
        let link = link_to(self.handle.as_ref().ok_or(Errno::FAULT)?.as_fd());
        let file = Arc::new(File::options().read(true).write(write).open(link).map_err(errno)?);
        Ok(opened.insert(file).clone())
    }
}

/// Has one entry for a file, however often it is mapped.
#[derive(Default)]
pub struct Files {
    by_inode: HashMap<(u64, u64), Weak<MappedFile>>,
    /// Each live entry holds a clone.
    count: Arc<()>,
}

impl Files {
    pub fn enter(&mut self, descriptor: BorrowedFd, status: &Stat) -> Arc<MappedFile> {
        let key = (status.st_dev, status.st_ino);
        if let Some(known) = self.by_inode.get(&key).and_then(Weak::upgrade) {
            return known;
        }
        let live = Arc::strong_count(&self.count);
        if self.by_inode.len() > 2 * live {
            self.by_inode.retain(|_, file| file.strong_count() > 0);
        }
        // On Linux a mapping uses up no descriptor. So the runner spends at most a quarter of them
        // on handles, and leaves the rest to the program.
        let spare = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4;
        let mut handle = None;
        if FileType::from_raw_mode(status.st_mode).is_file() && live as u64 <= spare {
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            handle = rustix::fs::open(link_to(descriptor), flags, Mode::empty()).ok();
        }
        let file = Arc::new(MappedFile {
            device: status.st_dev,
            inode: status.st_ino,
            handle,
            opened: Mutex::default(),
            is_lent: false.into(),
            _counted: self.count.clone(),
        });
        self.by_inode.insert(key, Arc::downgrade(&file));
        file
    }
}

impl Memory {
    /// The entry that mappings of this file have, or will have.
    pub fn file_entry(&self, descriptor: BorrowedFd) -> Result<Arc<MappedFile>> {
        let status = rustix::fs::fstat(descriptor)?;
        Ok(self.space.write().files.enter(descriptor, &status))
    }
}

/// A memfd of `len` zeros whose size nobody can change.
pub fn sealed_memfd(name: impl rustix::path::Arg, len: u64) -> Result<File> {
    // Growing a file past the limit would raise SIGXFSZ instead of failing.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len) {
        return Err(Errno::FBIG);
    }
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, len)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(file.into())
}
