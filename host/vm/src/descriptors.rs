//! The guest's descriptor table.
//!
//! The guest has numbers of its own, so it cannot name a descriptor of the runner or of a device.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use parking_lot::RwLock;
use rustix::io::{Errno, Result};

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

#[derive(Default)]
pub struct Descriptors(RwLock<BTreeMap<i32, Arc<Descriptor>>>);

impl Descriptors {
    /// Starts with the descriptors that would survive an `exec`.
    pub fn inherit() -> io::Result<Self> {
        let names = fs::read_dir("/proc/self/fd")?.collect::<io::Result<Vec<_>>>()?;
        let numbers = names.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        // SAFETY: Reading the flags is harmless even if the descriptor has been closed.
        let survives = |number: &RawFd| unsafe { libc::fcntl(*number, libc::F_GETFD) } == 0;
        let mut table = BTreeMap::new();
        for number in numbers.filter(survives).collect::<Vec<_>>() {
            // SAFETY: The descriptor is open, and nothing in this process closes inherited ones.
            let host = rustix::io::dup(unsafe { BorrowedFd::borrow_raw(number) })?;
            let descriptor = Descriptor { host, lists_table: false, original: Some(number) };
            table.insert(number, Arc::new(descriptor));
        }
        Ok(Self(RwLock::new(table)))
    }

    pub fn get(&self, number: i32) -> Result<Arc<Descriptor>> {
        self.0.read().get(&number).cloned().ok_or(Errno::BADF)
    }

    pub fn numbers(&self) -> Vec<i32> {
        self.0.read().keys().copied().collect()
    }

    /// Gives `descriptor` the lowest free number from `lowest` on.
    pub fn insert(&self, descriptor: Descriptor, lowest: i32) -> i32 {
        let mut table = self.0.write();
        let taken =
            table.range(lowest..).zip(lowest..).take_while(|((used, _), next)| *used == next);
        let number = lowest + taken.count() as i32;
        table.insert(number, Arc::new(descriptor));
        number
    }

    pub fn replace(&self, number: i32, descriptor: Descriptor) {
        let old = self.0.write().insert(number, Arc::new(descriptor));
        old.inspect(|old| old.close_original());
    }

    pub fn close(&self, number: i32) -> Result<()> {
        let old = self.0.write().remove(&number);
        old.map(|old| old.close_original()).ok_or(Errno::BADF)
    }
}
