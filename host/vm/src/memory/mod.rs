//! Guest memory: ordinary mappings of the runner's process, at the addresses that the program sees.
//!
//! `space` has the table of what the program has mapped. Every change to a mapping holds the table's
//! write lock, so whoever holds its read lock finds the host's mappings just as the table has them.
//!
//! Devices and other processes cannot reach private pages. When one is pinned, its content therefore
//! moves to a *frame*: a page of one large memfd, which is then mapped at the same address.

mod access;
mod advice;
mod devices;
mod files;
mod frames;
mod growth;
mod host;
mod inspection;
pub mod layout;
mod listing;
mod mapping;
mod moving;
mod paging;
mod pin;
mod prefault;
mod probe;
mod remapping;
mod space;
mod usage;
mod writers;

use std::fs::File;
use std::io;
use std::sync::Arc;

use kvm_ioctls::VmFd;
use parking_lot::{Mutex, RwLock};
use rustix::io::Errno;
use rustix::mm::ProtFlags;
use vm_memory::{FileOffset, MmapRegion};

pub use self::access::bytes_at;
use self::devices::Watcher;
pub use self::files::{MappedFile, sealed_memfd};
use self::host::Host;
pub use self::inspection::{FileView, Region};
use self::layout::{LOW_STACK, USER_END};
pub use self::mapping::Mapping;
pub use self::paging::ROOT_TABLE;
use self::paging::{Paging, Tables};
pub use self::pin::Pinned;
pub use self::probe::Probe;
pub use self::remapping::Destination;
pub use self::space::Place;
use self::space::{Space, default_top};
use self::writers::Writers;
use crate::Error;
use crate::error::Step;

pub const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub struct Memory {
    pub writers: Writers,
    size: u64,
    host: Host,
    space: RwLock<Space>,
    /// The memfd that holds the frames.
    frame_file: Arc<File>,
    /// A writable mapping of that whole file, which the program's `mprotect` does not affect.
    frame_view: Arc<MmapRegion>,
    /// `/proc/self/mem`, for copies from and to mapped files. Where such a file has ended, this
    /// gives an error, and a plain copy would kill the runner.
    own_memory: File,
    watcher: RwLock<Option<Watcher>>,
    paging: Mutex<Paging>,
    probe_tables: Mutex<Option<Tables>>,
}

impl Memory {
    /// Memory of which at most `size` bytes are mapped at a time.
    pub fn new(vm: VmFd, size: u64) -> Result<Self, Error> {
        let unavailable = |error: Errno| Error::MemoryUnavailable(error.into());
        let host = Host::new(vm, default_top(size))?;
        let frame_file = Arc::new(sealed_memfd("verbring-ram", size).map_err(unavailable)?);
        let view =
            MmapRegion::from_file(FileOffset::from_arc(frame_file.clone(), 0), size as usize);
        let frame_view = view.map_err(|error| Error::MemoryUnavailable(io::Error::other(error)))?;
        host::advise_region(&frame_view, &(0..size), libc::MADV_DONTDUMP).map_err(unavailable)?;
        let own_memory = File::options().read(true).write(true).open("/proc/self/mem");
        let mut paging = Paging::new(&host).map_err(unavailable)?;
        // Every program uses these two GiB, so they get their KVM slots now. Once an eventfd is
        // attached, adding a slot can take several timer ticks.
        for top in [LOW_STACK.end, default_top(size)] {
            paging.translate(&host, top - 1).map_err(unavailable)?;
        }
        Ok(Self {
            writers: Writers::default(),
            size,
            space: RwLock::new(Space::new(size, host.usable.clone())),
            host,
            frame_file,
            frame_view: Arc::new(frame_view),
            own_memory: own_memory.step("open /proc/self/mem")?,
            watcher: RwLock::default(),
            paging: Mutex::new(paging),
            probe_tables: Mutex::default(),
        })
    }

    pub fn vm(&self) -> &VmFd {
        &self.host.vm
    }

    pub fn size(&self) -> u64 {
        self.size
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        for (part, _) in self.space.get_mut().parts(&(0..USER_END)) {
            let _ = self.host.unmap(&part);
        }
    }
}

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
