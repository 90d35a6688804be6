//! Runs the guest library and the device in one process, where a port write is a function call. It
//! is for tests and for machines without KVM. Its timings say nothing about the cost of exits.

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

/// A device and its guest's memory. The caller's threads act as the guest's vCPUs.
pub struct Machine {
    /// Fields drop in order, so the device stops before the guest's memory is unmapped.
    device: Device,
    ram: Ram,
    started: Instant,
}

impl Machine {
    /// Starts a device on `hca`. As in a VM, the guest trusts the adapter: it must stop using a
    /// buffer when the request has completed, and a region when its `Mr` is dropped.
    pub fn new(hca: Arc<dyn Hca>, mut config: Config) -> io::Result<Arc<Self>> {
        let ram = Ram::new()?;
        config.mapper.get_or_insert_with(|| Arc::new(Overlay(ram.memory.clone())));
        let device = Device::new(ram.memory.clone(), hca, config)?;
        Ok(Arc::new(Self { device, ram, started: Instant::now() }))
    }

    /// Connects the guest library to the device, which can be done only once. Only memory from
    /// [`Machine::buffer`] can be registered.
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
    /// Every [`Device::write`] to it must meet the safety conditions of [`Platform::write_port`],
    /// because the device accesses the guest memory that the value refers to.
    pub unsafe fn device(&self) -> &Device {
        &self.device
    }

    /// `len` zeroed, page-aligned bytes of guest memory, which last as long as the machine.
    pub fn buffer(&self, len: usize) -> Option<NonNull<u8>> {
        self.ram.allocate(len)
    }
}

// SAFETY: `Ram` hands out whole zeroed pages of one mapping. That mapping is contiguous in
// guest-physical memory and ends below 4 GiB, so it meets every `Placement`.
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
