//! The guest's descriptor table.
//!
//! The guest has numbers of its own, so it cannot name a descriptor of the runner or of a device.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use rangemap::RangeSet;
use rustix::io::{Errno, FdFlags, Result, fcntl_getfd};

use crate::DeviceFile;
use crate::memory::MappedFile;
use crate::published::{MAX_DESCRIPTORS, Published};

/// A host descriptor that serves the guest. A system call keeps it open by holding a reference.
pub struct Descriptor {
    host: OwnedFd,
    /// Whether this is `/proc/self/fd`, whose entries must come from the guest's table.
    pub lists_table: bool,
    /// Takes the writes, if this is a device's file.
    pub device: Option<Arc<dyn DeviceFile>>,
    /// Set once the descriptor has taken a record lock. Closing any descriptor of a file drops the
    /// process's locks on it, so this keeps the runner's own descriptors of that file open.
    pub locked_file: OnceLock<Arc<MappedFile>>,
    /// For an inherited descriptor other than the standard three, the number under which the runner
    /// inherited it. That is closed together with the guest's.
    original: Option<RawFd>,
}

impl Descriptor {
    pub fn new(host: OwnedFd, lists_table: bool) -> Self {
        Self { host, lists_table, device: None, locked_file: OnceLock::new(), original: None }
    }

    /// The number to give the host kernel.
    pub fn raw(&self) -> u64 {
        self.host.as_raw_fd() as u64
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.host.as_fd()
    }
}

pub struct Descriptors {
    table: RwLock<Table>,
    published: Published,
    /// One more than the highest number that a new descriptor may have.
    limit: AtomicU64,
    /// Whether the runner's standard input and output are the guest's.
    shares_streams: bool,
}

#[derive(Default)]
struct Table {
    open: BTreeMap<i32, Arc<Descriptor>>,
    /// The keys of `open`, in runs, so that a free number is quick to find.
    used: RangeSet<i32>,
    highest_ever: i32,
}

impl Table {
    /// The first free number from `lowest` on, after passing over `skipped` free ones.
    fn free_number(&self, lowest: i32, skipped: usize) -> i32 {
        self.used.gaps(&(lowest..i32::MAX)).flatten().nth(skipped).unwrap_or(i32::MAX)
    }
}

impl Descriptors {
    pub fn empty() -> io::Result<Self> {
        let limit = AtomicU64::new(MAX_DESCRIPTORS);
        Ok(Self {
            table: RwLock::default(),
            published: Published::new()?,
            limit,
            shares_streams: false,
        })
    }

    /// Starts with the descriptors that would survive an `exec`.
    pub fn inherit() -> io::Result<Self> {
        let descriptors = Self::empty()?;
        let names = fs::read_dir("/proc/self/fd")?.collect::<io::Result<Vec<_>>>()?;
        let numbers = names.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        // SAFETY: Reading the flags is harmless even if the descriptor has been closed.
        let survives = |number: &RawFd| unsafe { libc::fcntl(*number, libc::F_GETFD) } == 0;
        for number in numbers.filter(survives).collect::<Vec<_>>() {
            // SAFETY: The descriptor is open, and nothing in this process closes inherited ones.
            let host = rustix::io::dup(unsafe { BorrowedFd::borrow_raw(number) })?;
            let original = (number > libc::STDERR_FILENO).then_some(number);
            descriptors.replace(number, Descriptor { original, ..Descriptor::new(host, false) });
        }
        Ok(Self { shares_streams: true, ..descriptors })
    }

    pub fn get(&self, number: i32) -> Result<Arc<Descriptor>> {
        self.table.read().open.get(&number).cloned().ok_or(Errno::BADF)
    }

    pub fn numbers(&self) -> Vec<i32> {
        self.table.read().open.keys().copied().collect()
    }

    /// The size to which Linux would have grown the table. `select` reads no further.
    pub fn table_size(&self) -> u64 {
        (self.table.read().highest_ever as u64 + 1).next_power_of_two().max(64)
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(Ordering::Relaxed)
    }

    pub fn set_limit(&self, limit: u64) {
        self.limit.store(limit.min(MAX_DESCRIPTORS), Ordering::Relaxed);
    }

    /// Fails unless the limit leaves `count` free numbers from `lowest` on. A system call checks this
    /// first, because it could not undo creating a file or accepting a connection.
    pub fn check_room(&self, count: usize, lowest: i32) -> Result<()> {
        let last = self.table.read().free_number(lowest, count - 1);
        if (last as u64) < self.limit() { Ok(()) } else { Err(Errno::MFILE) }
    }

    /// Gives `descriptor` the lowest free number from `lowest` on.
    pub fn insert(&self, descriptor: Descriptor, lowest: i32) -> i32 {
        let mut table = self.table.write();
        let number = table.free_number(lowest, 0);
        self.set(&mut table, number, Some(descriptor));
        number
    }

    pub fn replace(&self, number: i32, descriptor: Descriptor) {
        // Closing can block, so the old one is dropped after the lock.
        let _old = self.set(&mut self.table.write(), number, Some(descriptor));
    }

    pub fn close(&self, number: i32) -> Result<()> {
        self.get(number)?;
        let old = self.set(&mut self.table.write(), number, None);
        old.map(drop).ok_or(Errno::BADF)
    }

    /// Changes one entry, and returns the old one.
    fn set(
        &self,
        table: &mut Table,
        number: i32,
        new: Option<Descriptor>,
    ) -> Option<Arc<Descriptor>> {
        self.published.set(number, new.as_ref().map(|new| new.host.as_raw_fd()));
        if self.shares_streams && number < libc::STDERR_FILENO {
            redirect(number, new.as_ref());
        }
        let old = if let Some(new) = new {
            table.used.insert(number..number + 1);
            table.highest_ever = table.highest_ever.max(number);
            table.open.insert(number, Arc::new(new))
        } else {
            table.used.remove(number..number + 1);
            table.open.remove(&number)
        };
        // Otherwise a pipe's other end would never see the guest's close.
        if let Some(original) = old.as_ref().and_then(|old| old.original) {
            // SAFETY: The process inherited the descriptor, so nothing else in it is its owner,
            // and an entry leaves the table only once.
            drop(unsafe { OwnedFd::from_raw_fd(original) });
        }
        old
    }

    /// Closes the descriptors that have `FD_CLOEXEC`.
    pub fn close_for_exec(&self) {
        for number in self.numbers() {
            let flags = self.get(number).and_then(fcntl_getfd);
            if flags.is_ok_and(|flags| flags.contains(FdFlags::CLOEXEC)) {
                let _ = self.close(number);
            }
        }
    }
}

/// Points the runner's standard input or output at what the guest has under that number. The host
/// resolves a link such as `log -> /dev/stdout`, and must arrive at the guest's output. When the
/// guest closes the stream the runner's becomes `/dev/null`, so that the number is not reused.
fn redirect(stream: RawFd, descriptor: Option<&Descriptor>) {
    let null = File::options().read(true).write(true).open("/dev/null").ok();
    if let Some(source) = descriptor.map(AsFd::as_fd).or(null.as_ref().map(AsFd::as_fd)) {
        // SAFETY: A standard stream may be redirected at any time.
        unsafe { libc::dup2(source.as_raw_fd(), stream) };
    }
}
