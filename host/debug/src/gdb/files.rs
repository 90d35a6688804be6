//! Read-only access to files for gdb, through the remote protocol's host I/O packets. A library's
//! path leads to the file that the guest has mapped, so gdb gets verbring's `libibverbs.so.1` and
//! not the installed one.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use gdbstub::target::ext::host_io::*;
use verbring_vm::debug::Inspector;

use super::target::{Debuggee, copy_part};
use crate::libraries::loaded_libraries;

/// `gdbstub` tells gdb that the guest is process 1.
const GUEST_PROC_FOLDER: &str = "/proc/1";

enum Content {
    File(Arc<File>),
    Text(Vec<u8>),
}

#[derive(Default)]
pub struct OpenFiles {
    by_number: HashMap<u32, Content>,
    last_number: u32,
}

impl OpenFiles {
    fn get(&self, number: u32) -> HostIoResult<&Content, Debuggee> {
        self.by_number.get(&number).ok_or(HostIoError::Errno(HostIoErrno::EBADF))
    }
}

fn find(guest: &Inspector, name: &[u8]) -> io::Result<Content> {
    let path = Path::new(OsStr::from_bytes(name));
    if path.starts_with(GUEST_PROC_FOLDER) && path.ends_with("maps") {
        return Ok(Content::Text(guest.maps()));
    }
    if let Some(library) = loaded_libraries(guest).iter().find(|library| library.name == name) {
        return library.file.open().map(Content::File);
    }
    // Open only regular files. The guest chooses the library names that gdb asks for, and opening
    // a named pipe could block for ever.
    if path.starts_with(GUEST_PROC_FOLDER) || !path.is_file() {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(Content::File(Arc::new(File::open(path)?)))
}

impl HostIo for Debuggee {
    fn support_open(&mut self) -> Option<HostIoOpenOps<'_, Self>> {
        Some(self)
    }

    fn support_close(&mut self) -> Option<HostIoCloseOps<'_, Self>> {
        Some(self)
    }

    fn support_pread(&mut self) -> Option<HostIoPreadOps<'_, Self>> {
        Some(self)
    }

    fn support_fstat(&mut self) -> Option<HostIoFstatOps<'_, Self>> {
        Some(self)
    }
}

impl HostIoOpen for Debuggee {
    fn open(
        &mut self,
        name: &[u8],
        flags: HostIoOpenFlags,
        _: HostIoOpenMode,
    ) -> HostIoResult<u32, Self> {
        if flags != HostIoOpenFlags::O_RDONLY {
            return Err(HostIoError::Errno(HostIoErrno::EROFS));
        }
        let content = find(&self.threads.guest, name)?;
        self.files.last_number += 1;
        self.files.by_number.insert(self.files.last_number, content);
        Ok(self.files.last_number)
    }
}

impl HostIoClose for Debuggee {
    fn close(&mut self, number: u32) -> HostIoResult<(), Self> {
        self.files.by_number.remove(&number);
        Ok(())
    }
}

impl HostIoPread for Debuggee {
    fn pread(
        &mut self,
        number: u32,
        wanted: usize,
        offset: u64,
        buffer: &mut [u8],
    ) -> HostIoResult<usize, Self> {
        let len = wanted.min(buffer.len());
        match self.files.get(number)? {
            Content::File(file) => Ok(file.read_at(&mut buffer[..len], offset)?),
            Content::Text(text) => Ok(copy_part(text, offset, len, buffer)),
        }
    }
}

impl HostIoFstat for Debuggee {
    fn fstat(&mut self, number: u32) -> HostIoResult<HostIoStat, Self> {
        let Content::File(file) = self.files.get(number)? else {
            return Err(HostIoError::Errno(HostIoErrno::EINVAL));
        };
        let status = file.metadata()?;
        Ok(HostIoStat {
            st_dev: status.dev() as u32,
            st_ino: status.ino() as u32,
            st_mode: HostIoOpenMode::from_bits_truncate(status.mode()),
            st_nlink: status.nlink() as u32,
            st_uid: status.uid(),
            st_gid: status.gid(),
            st_rdev: 0,
            st_size: status.size(),
            st_blksize: status.blksize(),
            st_blocks: status.blocks(),
            st_atime: status.atime() as u32,
            st_mtime: status.mtime() as u32,
            st_ctime: status.ctime() as u32,
        })
    }
}
