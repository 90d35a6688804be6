//! The guest library and the device in one process, with a function call for a port. It serves
//! tests and machines without KVM, and says nothing about the cost of exits.

mod ram;

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbring_guest::{Extent, Options, Placement, Platform, raw};
use verbring_host::hca::Hca;
use verbring_host::stats::Stats;
use verbring_host::{Config, Device, Overlay};

use ram::Ram;

/// A device and the memory of its guest, whose vCPUs are the caller's threads.
pub struct Machine {
    /// Dropped first, so that it stops before its memory goes.
    device: Device,
    ram: Ram,
    started: Instant,
}

impl Machine {
    /// Starts a device on `hca`.
    pub fn new(hca: Arc<dyn Hca>, mut config: Config) -> io::Result<Arc<Self>> {
        let ram = Ram::new()?;
        config.mapper.get_or_insert_with(|| Arc::new(Overlay(ram.memory.clone())));
        let device = Device::new(ram.memory.clone(), hca, config)?;
        Ok(Arc::new(Self { device, ram, started: Instant::now() }))
    }

    /// Connects the guest library, once. Only memory from [`Machine::buffer`] can be registered.
    pub fn connect(self: &Arc<Self>, options: Options) -> io::Result<raw::Device> {
        raw::Device::connect(self.clone(), options).map_err(|e| io::Error::from_raw_os_error(e.0))
    }

    /// What the device has done so far.
    pub fn stats(&self) -> Stats {
        self.device.stats()
    }

    /// The device itself.
    ///
    /// # Safety
    ///
    /// Each [`Device::write`] to it has the conditions of [`Platform::write_port`].
    pub unsafe fn device(&self) -> &Device {
        &self.device
    }

    /// `len` zeroed, page-aligned bytes of guest memory, which last as long as the machine.
    pub fn buffer(&self, len: usize) -> Option<NonNull<u8>> {
        self.ram.allocate(len)
    }
}

// SAFETY: `Ram` hands out zeroed pages of one mapping that lies below 4 GiB in the guest.
unsafe impl Platform for Machine {
    unsafe fn write_port(&self, port: u16, value: u32) {
        self.device.write(port, value);
    }

    fn allocate(&self, len: usize, _: Placement) -> Option<NonNull<u8>> {
        self.ram.allocate(len)
    }

    unsafe fn free(&self, start: NonNull<u8>, len: usize) {
        self.ram.free(start, len);
    }

    fn translate(&self, address: usize, len: usize) -> Option<Extent> {
        self.ram.translate(address, len)
    }

    fn now(&self) -> Option<Duration> {
        Some(self.started.elapsed())
    }
}
