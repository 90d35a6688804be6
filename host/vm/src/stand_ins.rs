//! Files that the guest finds and the host does not have.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{SealFlags, fcntl_add_seals};
use rustix::io::Errno;

use crate::memory::sealed_memfd;

/// What the guest finds at a path that programs test before they use a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placeholder {
    /// A folder that is empty and stays so.
    Folder,
    /// A character device that behaves like `/dev/null`.
    Device,
}

/// An open character device, which takes commands by `write`. Dropping it is the last `close`.
pub trait DeviceFile: Send + Sync {
    /// Takes the `len` bytes at `address`, on the thread of the vCPU. After `EAGAIN` the runner reads
    /// the file's eventfd, which waits unless the guest has set `O_NONBLOCK`, and tries again.
    fn write(&self, address: u64, len: u64) -> io::Result<()>;

    /// The device number that `fstat` shows.
    fn number(&self) -> u64;
}

/// Opens a device. The guest's descriptor is readable when the given eventfd is.
pub type OpenDevice = Box<dyn Fn(OwnedFd) -> io::Result<Box<dyn DeviceFile>> + Send + Sync>;

/// Gives the content that the guest finds at a path, or nothing to leave the path as it is.
pub type Substitute = Box<dyn Fn(&Path) -> Option<Vec<u8>> + Send + Sync>;

#[derive(Default)]
pub struct StandIns {
    /// By the last component of the paths that they stand in for.
    substitutes: HashMap<OsString, Substitute>,
    /// Sealed files by their content, so that a loader which opens one twice sees one inode.
    files: Mutex<HashMap<Vec<u8>, Arc<File>>>,
    placeholders: HashMap<PathBuf, Placeholder>,
    devices: HashMap<PathBuf, OpenDevice>,
}

impl StandIns {
    pub fn add_substitute(&mut self, name: &str, substitute: Substitute) {
        self.substitutes.insert(name.into(), substitute);
    }

    pub fn add_placeholder(&mut self, path: &Path, kind: Placeholder) {
        self.placeholders.insert(path.into(), kind);
    }

    pub fn add_device(&mut self, path: &Path, open: OpenDevice) {
        self.add_placeholder(path, Placeholder::Device);
        self.devices.insert(path.into(), open);
    }

    pub fn device(&self, path: &[u8]) -> Option<&OpenDevice> {
        self.devices.get(Path::new(OsStr::from_bytes(path)))
    }

    /// The file that stands in for `path`. It stays open for as long as `self` lives.
    pub fn file(&self, path: &[u8]) -> rustix::io::Result<Option<Arc<File>>> {
        let path = Path::new(OsStr::from_bytes(path));
        let Some(name) = path.file_name() else { return Ok(None) };
        let content = self.substitutes.get(name).and_then(|substitute| substitute(path));
        let Some(content) = content else { return Ok(None) };
        let mut files = self.files.lock();
        if let Some(file) = files.get(&content) {
            return Ok(Some(file.clone()));
        }
        let file = sealed_file(name, &content)?;
        Ok(Some(files.entry(content).or_insert(Arc::new(file)).clone()))
    }

    /// Opens the placeholder for `path`, unless the host has the real thing.
    pub fn placeholder(&self, path: &[u8]) -> Option<File> {
        let path = Path::new(OsStr::from_bytes(path));
        let opened = match self.placeholders.get(path).filter(|_| !path.exists())? {
            Placeholder::Device => File::open("/dev/null"),
            Placeholder::Folder => removed_folder(&std::env::temp_dir())
                .or_else(|_| removed_folder("/dev/shm".as_ref())),
        };
        opened.inspect_err(|error| tracing::warn!("cannot present {path:?}: {error}")).ok()
    }
}

/// A file that holds `content` and cannot change.
pub fn sealed_file(name: &OsStr, content: &[u8]) -> rustix::io::Result<File> {
    let mut file = sealed_memfd(name, content.len() as u64)?;
    file.write_all(content).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
    fcntl_add_seals(&file, SealFlags::WRITE)?;
    Ok(file)
}

/// Opens a folder that is empty and stays so. No path is such a folder on every host, so this creates
/// one and removes it while it is open.
fn removed_folder(parent: &Path) -> io::Result<File> {
    let folder = tempfile::tempdir_in(parent)?;
    File::open(folder.path())
}
