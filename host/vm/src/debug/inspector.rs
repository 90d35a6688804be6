//! A debugger's view of the guest's memory and threads.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use parking_lot::Mutex;

use super::{Crash, Region};
use crate::memory::Memory;
use crate::signal::host;

/// What the runner notes down for an [`Inspector`].
#[derive(Default)]
pub struct Records {
    pub auxiliary_vector: Vec<u64>,
    pub crash: Option<Crash>,
}

/// A handle that looks into a guest, from any thread, while it runs and after it has ended.
#[derive(Clone)]
pub struct Inspector {
    pub(crate) memory: Arc<Memory>,
    pub(crate) records: Arc<Mutex<Records>>,
}

impl Inspector {
    /// Copies from the guest, or fails with EFAULT where the program could not read.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        Ok(self.memory.peek(address, bytes)?)
    }

    /// Copies to the guest, also to its code and other read-only memory unless that is shared.
    ///
    /// Such pages are writable for a moment, so every thread should be stopped.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        Ok(self.memory.poke(address, bytes)?)
    }

    /// The program's mappings and the vDSO, in the order of their addresses.
    pub fn regions(&self) -> Vec<Region> {
        self.memory.regions()
    }

    /// The one of [`Self::regions`] that holds `address`.
    pub fn region_at(&self, address: u64) -> Option<Region> {
        self.memory.region_at(address)
    }

    /// The memory file to which private pages move when a device pins them, and the pages of `range`
    /// that lie there. Each run of pages comes with its offset in the file.
    pub fn moved_pages(&self, range: &Range<u64>) -> (&File, Vec<(Range<u64>, u64)>) {
        self.memory.moved_pages(range)
    }

    /// The content of the guest's `/proc/self/maps`.
    pub fn maps(&self) -> Vec<u8> {
        self.memory.listing()
    }

    /// The pairs of words that the current program was started with, up to and including `AT_NULL`.
    pub fn auxiliary_vector(&self) -> Vec<u64> {
        self.records.lock().auxiliary_vector.clone()
    }

    /// Once [`Vm::run`](crate::Vm::run) has returned, the program's last state if it has crashed.
    pub fn crash(&self) -> Option<Crash> {
        self.records.lock().crash.clone()
    }

    /// Makes a thread report an [`Event::Interrupt`](super::Event::Interrupt). A system call that
    /// it is blocked in starts again afterwards, with its whole time-out.
    pub fn interrupt(&self, thread: i32) {
        host::kick(thread);
    }

    /// Interrupts the calling thread whenever it has used another `period` of processor time, until
    /// the result is dropped. A thread that sleeps is left alone.
    pub fn interrupt_every(&self, period: Duration) -> io::Result<impl Send + use<>> {
        host::KickTimer::start(period)
    }
}

impl fmt::Debug for Inspector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inspector").finish_non_exhaustive()
    }
}
