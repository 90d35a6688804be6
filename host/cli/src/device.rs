//! Joins the verbs device to the runner. Neither knows the other.

use std::io;
use std::sync::Arc;

use verbring_abi::Errno;
use verbring_host::hca::{Extent, Hca};
use verbring_host::{Config, Device, Pin, Pinner};
use verbring_vm::{Guest, PortDevice, Vm};

/// For guests that bring no pool: the size that legacy guests expect.
const POOL_LEN: u64 = 4 << 20;

struct Ports(Arc<Device>);

impl PortDevice for Ports {
    fn ports(&self) -> Vec<u16> {
        self.0.ports().into_iter().filter(|port| *port != self.0.doorbell().0).collect()
    }

    fn write(&self, port: u16, value: u32) {
        self.0.write(port, value);
    }
}

struct GuestPages(Guest);

fn errno(error: io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno)
}

impl Pinner for GuestPages {
    fn pin(&self, address: u64, len: u64, writable: bool) -> Result<Pin, Errno> {
        let pinned = self.0.pin(address, len, writable).map_err(errno)?;
        let extents = (pinned.pieces().iter())
            .map(|(mapping, offset, len)| Extent::new(mapping.clone(), *offset, *len))
            .collect::<Option<Vec<Extent>>>();
        Ok(Pin::new(extents.ok_or(Errno::EFAULT)?, pinned))
    }
}

pub fn attach(vm: &mut Vm, hca: Arc<dyn Hca>, mut config: Config) -> anyhow::Result<Arc<Device>> {
    let pool = vm.reserve(POOL_LEN)?;
    config.pool = Some(pool..pool + POOL_LEN);
    config.pinner = Some(Arc::new(GuestPages(vm.guest())));
    let device = Arc::new(Device::new(vm.memory(), hca, config)?);
    let (port, event) = device.doorbell();
    vm.attach_eventfd(port, event)?;
    vm.attach(Arc::new(Ports(device.clone())))?;
    Ok(device)
}
