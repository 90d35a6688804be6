//! Devices on I/O ports.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use crate::Error;
use crate::cpu::{EXCEPTION_PORT, SYSCALL_PORT};

/// A device that the guest reaches with 32-bit `out` instructions.
pub trait PortDevice: Send + Sync {
    /// The ports that the device serves. Asked once, when it is attached.
    fn ports(&self) -> Vec<u16>;

    /// Serves one write, on the thread of the vCPU that made it; several may do so at once.
    ///
    /// A signal for the guest can make a blocking call in here fail with EINTR. The guest sees
    /// that signal, and can end, only after this returns.
    fn write(&self, port: u16, value: u32);

    /// Offers the device a vCPU thread whose program has called `sched_yield`, and so is probably
    /// waiting for it. Returns whether it took the offer; if no device does, the thread yields.
    fn use_idle_thread(&self) -> bool {
        false
    }

    /// Tells the device that the program has called `exec`. No vCPU runs, and the old program's
    /// memory is still there. The device should let go of all that it holds for that program.
    fn restart(&self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Ports {
    /// Indexed by port.
    devices: Vec<Option<Arc<dyn PortDevice>>>,
    taken: BTreeSet<u16>,
    attached: Vec<Arc<dyn PortDevice>>,
}

impl Ports {
    pub fn new() -> Self {
        let taken = [SYSCALL_PORT, EXCEPTION_PORT].into();
        Self { devices: Vec::new(), taken, attached: Vec::new() }
    }

    /// Takes all of `ports` or none.
    pub fn claim(&mut self, ports: &[u16]) -> Result<(), Error> {
        if let Some(port) = ports.iter().find(|port| self.taken.contains(port)) {
            return Err(Error::PortTaken(*port));
        }
        self.taken.extend(ports);
        Ok(())
    }

    pub fn attach(&mut self, device: Arc<dyn PortDevice>) -> Result<(), Error> {
        let ports = device.ports();
        self.claim(&ports)?;
        for port in ports.into_iter().map(usize::from) {
            self.devices.resize(self.devices.len().max(port + 1), None);
            self.devices[port] = Some(device.clone());
        }
        self.attached.push(device);
        Ok(())
    }

    pub fn offer_idle_thread(&self) -> bool {
        self.attached.iter().any(|device| device.use_idle_thread())
    }

    pub fn restart(&self) -> io::Result<()> {
        for device in &self.attached {
            device.restart()?;
        }
        Ok(())
    }

    pub fn device(&self, port: u16) -> Option<&dyn PortDevice> {
        self.devices.get(usize::from(port))?.as_deref()
    }
}
