//! Joins the verbs device to the runner. Neither knows the other.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, RwLock, Weak};

use verbring_abi::Errno;
use verbring_abi::ports::LEGACY_POOL_LEN;
use verbring_host::hca::{Extent, Hca};
use verbring_host::stats::Stats;
use verbring_host::{AddressSpace, CmChannel, Config, Device, Mapper, Mapping, Pin, Pinner, Vmm};
use verbring_vm::{DeviceFile, Guest, Pinned, PortDevice, Vm};

/// The guest's verbs device. An `exec` closes it, as on Linux, and the next program gets a new one.
pub struct Attached {
    /// Absent only if a new one could not be started, which ends the guest.
    device: RwLock<Option<Device>>,
    guest: Guest,
    start: Box<dyn Fn() -> io::Result<Device> + Send + Sync>,
}

impl Attached {
    fn with_device<T: Default>(&self, action: impl FnOnce(&Device) -> T) -> T {
        self.device.read().expect("no restart panics").as_ref().map(action).unwrap_or_default()
    }

    /// Has the device do something that can fail.
    fn ask<T>(&self, action: impl FnOnce(&Device) -> Result<T, Errno>) -> io::Result<T> {
        let outcome = self.with_device(|device| Some(action(device)));
        outcome.unwrap_or(Err(Errno::ENODEV)).map_err(|errno| io::Error::from_raw_os_error(errno.0))
    }

    /// What the device has done for the current program.
    pub fn stats(&self) -> Stats {
        self.with_device(Device::stats)
    }
}

impl PortDevice for Attached {
    fn ports(&self) -> Vec<u16> {
        self.with_device(|device| {
            device.ports().into_iter().filter(|port| *port != device.doorbell().0).collect()
        })
    }

    fn write(&self, port: u16, value: u32) {
        self.with_device(|device| device.write(port, value));
    }

    /// MPI yields after every empty poll when ranks outnumber cores. The thread has left the guest
    /// anyway, so it may as well serve the rings.
    fn use_idle_thread(&self) -> bool {
        self.with_device(Device::use_idle_thread)
    }

    fn restart(&self) -> io::Result<()> {
        let mut slot = self.device.write().expect("no restart panics");
        // A program that has made no verb, such as `env`, leaves the device fit for the next one.
        let Some(old) = slot.take_if(|device| device.stats().exits.verbs > 0) else {
            return Ok(());
        };
        let (port, old_doorbell) = old.doorbell();
        let old_doorbell = old_doorbell.try_clone()?;
        old.shut_down()?;
        let new = slot.insert((self.start)()?);
        self.guest.replace_eventfd(port, &old_doorbell, new.doorbell().1)
    }
}

/// What the device may ask of the runner.
struct Runner(Guest);

impl Vmm for Runner {
    fn open_descriptor(&self, number: i32) -> io::Result<OwnedFd> {
        self.0.duplicate_fd(number)
    }

    fn is_interrupted(&self) -> bool {
        self.0.is_interrupted()
    }
}

fn errno(error: io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno)
}

/// Converts the runner's pin of the guest's memory at `address` to the device's form.
fn as_pin(pinned: Pinned, mut address: u64) -> Result<Pin, Errno> {
    let mut extents = Vec::new();
    for (mapping, offset, len) in pinned.pieces() {
        let extent = Extent::new(mapping.clone(), *offset, *len).ok_or(Errno::EFAULT)?;
        extents.push(extent.with_guest_view(address));
        address += *len as u64;
    }
    Ok(Pin::new(extents, pinned))
}

impl Pinner for Runner {
    fn pin(&self, address: u64, len: u64, writable: bool) -> Result<Pin, Errno> {
        as_pin(self.0.pin(address, len, writable).map_err(errno)?, address)
    }
}

impl AddressSpace for Runner {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        self.0.read(address, bytes).map_err(errno)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        self.0.write(address, bytes).map_err(errno)
    }

    fn check(&self, address: u64, len: usize) -> Result<(), Errno> {
        if self.0.is_writable(address, len as u64) { Ok(()) } else { Err(Errno::EFAULT) }
    }

    fn share(&self, address: u64, len: u64) -> Result<Pin, Errno> {
        as_pin(self.0.share(address, len).map_err(errno)?, address)
    }
}

/// A part of a file that is mapped into the guest until this is dropped.
struct FileMapping {
    guest: Guest,
    address: u64,
    len: u64,
    file: Arc<File>,
}

impl Mapper for Runner {
    fn map(&self, address: u64, len: u64, file: &Arc<File>, offset: u64) -> io::Result<Mapping> {
        self.0.map_shared(address, len, file, offset)?;
        Ok(Box::new(FileMapping { guest: self.0.clone(), address, len, file: file.clone() }))
    }
}

impl Drop for FileMapping {
    fn drop(&mut self) {
        // If this fails the guest keeps the mapping, which shows it only what it was given before.
        let _ = self.guest.unmap_shared(self.address, self.len, &self.file);
    }
}

/// The file through which librdmacm reaches the device's connection manager.
struct ChannelFile {
    /// The device keeps the guest's descriptors, and must end although this one is open.
    device: Weak<Attached>,
    channel: CmChannel,
}

impl DeviceFile for ChannelFile {
    fn write(&self, address: u64, len: u64) -> io::Result<()> {
        let attached = self.device.upgrade().ok_or(io::Error::from_raw_os_error(libc::ENODEV))?;
        attached.ask(|device| device.write_cm_command(&self.channel, address, len))
    }

    /// librdmacm asks the host's kernel for the device number, and refuses a file that has another.
    fn number(&self) -> u64 {
        let text = fs::read_to_string("/sys/class/misc/rdma_cm/dev").unwrap_or_default();
        let parts = text.trim_end().split_once(':');
        let number = |(major, minor): (&str, &str)| {
            Some(libc::makedev(major.parse().ok()?, minor.parse().ok()?))
        };
        parts.and_then(number).unwrap_or(0)
    }
}

fn show_rdma_cm(vm: &mut Vm, device: Arc<Attached>) {
    vm.add_device_file("/dev/infiniband/rdma_cm".as_ref(), move |notifier| {
        let channel = device.ask(|device| device.open_cm_channel(notifier))?;
        Ok(Box::new(ChannelFile { device: Arc::downgrade(&device), channel }))
    });
}

pub fn attach(vm: &mut Vm, hca: Arc<dyn Hca>, mut config: Config) -> anyhow::Result<Arc<Attached>> {
    let pool = vm.reserve_high(LEGACY_POOL_LEN)?;
    config.pool = Some(pool..pool + LEGACY_POOL_LEN);
    let runner = Arc::new(Runner(vm.guest()));
    config.pinner = Some(runner.clone());
    config.address_space = Some(runner.clone());
    config.mapper = Some(runner.clone());
    config.vmm = runner;
    let memory = vm.memory();
    let start = Box::new(move || Device::new(memory.clone(), hca.clone(), config.clone()));
    let device = start()?;
    let (port, doorbell) = device.doorbell();
    vm.attach_eventfd(port, doorbell)?;
    let attached =
        Arc::new(Attached { device: RwLock::new(Some(device)), guest: vm.guest(), start });
    let watched = Arc::downgrade(&attached);
    vm.guest().watch_pins(move |range| {
        // Only an `exec` takes the write lock. No guest thread runs then, so the device has no copy
        // by the guest to stop.
        if let Some(attached) = watched.upgrade()
            && let Ok(Some(device)) = attached.device.try_read().as_deref()
        {
            device.memory_changes(range);
        }
    });
    vm.attach(attached.clone())?;
    show_rdma_cm(vm, attached.clone());
    Ok(attached)
}
