//! Files that the guest finds and the host does not have.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

/// What the guest finds at a path that programs test before they use a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placeholder {
    /// A folder that is empty and stays so.
    Folder,
    /// A character device that behaves like `/dev/null`.
    Device,
}

#[derive(Default)]
pub struct StandIns {
    /// Sealed files, by the name that they stand in for.
    files: HashMap<Vec<u8>, File>,
    placeholders: HashMap<PathBuf, Placeholder>,
}

impl StandIns {
    pub fn add_file(&mut self, name: &str, content: &[u8]) -> io::Result<()> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let mut file = File::from(memfd_create(name, flags)?);
        file.write_all(content)?;
        fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW)?;
        self.files.insert(name.into(), file);
        Ok(())
    }

    pub fn add_placeholder(&mut self, path: &Path, kind: Placeholder) {
        self.placeholders.insert(path.into(), kind);
    }

    /// The file that stands in for the last component of `path`.
    pub fn file(&self, path: &[u8]) -> Option<&File> {
        self.files.get(path.rsplit(|byte| *byte == b'/').next()?)
    }

    /// Opens the placeholder for `path`, unless the host has the real thing.
    pub fn placeholder(&self, path: &[u8]) -> Option<File> {
        let path = Path::new(std::ffi::OsStr::from_bytes(path));
        let opened = match self.placeholders.get(path).filter(|_| !path.exists())? {
            Placeholder::Device => File::open("/dev/null"),
            Placeholder::Folder => removed_folder(&std::env::temp_dir())
                .or_else(|_| removed_folder("/dev/shm".as_ref())),
        };
        opened.inspect_err(|error| tracing::warn!("cannot present {path:?}: {error}")).ok()
    }
}

/// No path is an empty folder on every host, but one that was removed while open stays empty.
fn removed_folder(parent: &Path) -> io::Result<File> {
    let folder = tempfile::tempdir_in(parent)?;
    File::open(folder.path())
}
