//! The guest's descriptor table.
//!
//! The guest has numbers of its own, so it cannot name a descriptor of the runner or of a device.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;
use rustix::io::{Errno, FdFlags, Result, fcntl_getfd};

use crate::published::{MAX_DESCRIPTORS, Published};

/// A host descriptor that serves the guest. A system call keeps it open by holding a reference.
pub struct Descriptor {
    host: OwnedFd,
    /// Whether this is `/proc/self/fd`, whose entries must come from the guest's table.
    pub lists_table: bool,
    /// The runner's copy of an inherited descriptor.
    original: Option<RawFd>,
}

impl Descriptor {
    pub fn new(host: OwnedFd, lists_table: bool) -> Self {
        Self { host, lists_table, original: None }
    }

    /// The number to give the host kernel.
    pub fn raw(&self) -> u64 {
        self.host.as_raw_fd() as u64
    }

    /// Gives up the runner's copy too, so that a pipe's other end sees the guest's close.
    /// The runner keeps standard error, and keeps the other two standard numbers occupied.
    fn close_original(&self) {
        match self.original {
            None | Some(libc::STDERR_FILENO) => {}
            Some(standard @ (libc::STDIN_FILENO | libc::STDOUT_FILENO)) => {
                if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
                    // SAFETY: A standard stream may be redirected at any time.
                    unsafe { libc::dup2(null.as_raw_fd(), standard) };
                }
            }
            // SAFETY: The process inherited the descriptor, so nothing else in it is its owner,
            // and an entry leaves the table only once.
            Some(other) => drop(unsafe { OwnedFd::from_raw_fd(other) }),
        }
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.host.as_fd()
    }
}

pub struct Descriptors {
    table: RwLock<BTreeMap<i32, Arc<Descriptor>>>,
    published: Published,
    /// One more than the highest number that a new descriptor may have.
    limit: AtomicU64,
}

/// The numbers from `lowest` on that `table` lacks.
fn free_numbers<T>(table: &BTreeMap<i32, T>, lowest: i32) -> impl Iterator<Item = i32> {
    let mut used = table.range(lowest..).map(|(number, _)| *number).peekable();
    (lowest..).filter(move |number| used.next_if_eq(number).is_none())
}

impl Descriptors {
    pub fn empty() -> io::Result<Self> {
        let limit = AtomicU64::new(MAX_DESCRIPTORS);
        Ok(Self { table: RwLock::default(), published: Published::new()?, limit })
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
            descriptors
                .replace(number, Descriptor { host, lists_table: false, original: Some(number) });
        }
        Ok(descriptors)
    }

    pub fn get(&self, number: i32) -> Result<Arc<Descriptor>> {
        self.table.read().get(&number).cloned().ok_or(Errno::BADF)
    }

    pub fn numbers(&self) -> Vec<i32> {
        self.table.read().keys().copied().collect()
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(Ordering::Relaxed)
    }

    pub fn set_limit(&self, limit: u64) {
        self.limit.store(limit.min(MAX_DESCRIPTORS), Ordering::Relaxed);
    }

    /// Fails unless the limit leaves `count` free numbers from `lowest` on. A call asks before it
    /// acts, because what it has created or accepted cannot be put back.
    pub fn check_room(&self, count: usize, lowest: i32) -> Result<()> {
        let last = free_numbers(&self.table.read(), lowest).nth(count - 1);
        last.filter(|last| (*last as u64) < self.limit()).map(drop).ok_or(Errno::MFILE)
    }

    /// Gives `descriptor` the lowest free number from `lowest` on.
    pub fn insert(&self, descriptor: Descriptor, lowest: i32) -> i32 {
        let mut table = self.table.write();
        let number = free_numbers(&table, lowest).next().expect("the host has fewer than 2^31");
        self.published.set(number, Some(descriptor.host.as_raw_fd()));
        table.insert(number, Arc::new(descriptor));
        number
    }

    pub fn replace(&self, number: i32, descriptor: Descriptor) {
        let mut table = self.table.write();
        self.published.set(number, Some(descriptor.host.as_raw_fd()));
        let old = table.insert(number, Arc::new(descriptor));
        drop(table);
        old.inspect(|old| old.close_original());
    }

    pub fn close(&self, number: i32) -> Result<()> {
        let mut table = self.table.write();
        let old = table.remove(&number).ok_or(Errno::BADF)?;
        self.published.set(number, None);
        drop(table);
        old.close_original();
        Ok(())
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
