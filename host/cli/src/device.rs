//! Joins the verbs device to the runner. Neither knows the other.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::ports::LEGACY_POOL_LEN;
use verbring_host::hca::{Extent, Hca};
use verbring_host::{Config, Device, Pin, Pinner, Vmm};
use verbring_vm::{Guest, PortDevice, Vm};

struct Ports(Arc<Device>);

impl PortDevice for Ports {
    fn ports(&self) -> Vec<u16> {
        self.0.ports().into_iter().filter(|port| *port != self.0.doorbell().0).collect()
    }

    fn write(&self, port: u16, value: u32) {
        self.0.write(port, value);
    }

    /// MPI yields after every empty poll when ranks outnumber cores. The exit is paid for already.
    fn use_idle_thread(&self) -> bool {
        self.0.use_idle_thread()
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

impl Pinner for Runner {
    fn pin(&self, address: u64, len: u64, writable: bool) -> Result<Pin, Errno> {
        let pinned = self.0.pin(address, len, writable).map_err(errno)?;
        let extents = (pinned.pieces().iter())
            .map(|(mapping, offset, len)| Extent::new(mapping.clone(), *offset, *len))
            .collect::<Option<Vec<Extent>>>();
        Ok(Pin::new(extents.ok_or(Errno::EFAULT)?, pinned))
    }
}

pub fn attach(vm: &mut Vm, hca: Arc<dyn Hca>, mut config: Config) -> anyhow::Result<Arc<Device>> {
    let pool = vm.reserve(LEGACY_POOL_LEN)?;
    config.pool = Some(pool..pool + LEGACY_POOL_LEN);
    let runner = Arc::new(Runner(vm.guest()));
    config.pinner = Some(runner.clone());
    config.vmm = runner;
    let device = Arc::new(Device::new(vm.memory(), hca, config)?);
    let (port, event) = device.doorbell();
    vm.attach_eventfd(port, event)?;
    vm.attach(Arc::new(Ports(device.clone())))?;
    Ok(device)
}
