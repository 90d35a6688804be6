//! The verbring device for uhyve, the hypervisor of the Hermit unikernel.
//!
//! The `patch` script beside this crate adds these calls to uhyve's source, in this order:
//!
//! 1. [`Adapter::find`] and [`shared_ram`], before Landlock is applied.
//! 2. [`Adapter::start`] after it, so that the workers are confined like the vCPUs.
//! 3. [`Verbs::register`] on the VM, and [`Verbs::write`] for each `out`.
#![forbid(unsafe_code)]

mod options;

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use kvm_ioctls::{IoEventAddress, NoDatamatch, VcpuFd, VmFd};
use verbring_host::hca::Hca;
use verbring_host::{Config, Device, Overlay};
use verbring_ibverbs::RealHca;
use verbring_soft_hca::SoftHca;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

pub use options::Options;
pub use verbring_host::shared_ram;

/// The adapter that a guest will get.
pub struct Adapter {
    name: String,
    paths: Vec<(PathBuf, bool)>,
    options: Options,
}

fn open(name: &str) -> io::Result<Arc<dyn Hca>> {
    let unusable = |error| io::Error::other(format!("cannot use the adapter {name}: {error}"));
    Ok(match name {
        SoftHca::NAME => Arc::new(SoftHca::new()?),
        SoftHca::ETHERNET_NAME => Arc::new(SoftHca::ethernet()?),
        _ => Arc::new(RealHca::open(name).map_err(unusable)?),
    })
}

impl Adapter {
    /// Chooses the adapter, and does what Landlock would forbid: it loads a real adapter's
    /// libraries, or starts the software adapter's broker.
    pub fn find(options: &Options) -> io::Result<Self> {
        let first_real = || Some(RealHca::first_active()?.name().to_owned());
        let name = match options.adapter.as_str() {
            "auto" => first_real().unwrap_or(SoftHca::NAME.into()),
            "soft" => SoftHca::NAME.into(),
            name => name.into(),
        };
        if SoftHca::is_named(&name) {
            verbring_soft_hca::start_broker()?;
        }
        // It is closed again. Linux refuses commands on an adapter that was opened under other
        // credentials, and Landlock changes those.
        let paths = open(&name)?.host_paths();
        Ok(Self { name, paths, options: options.clone() })
    }

    /// What Landlock must still allow, each with whether for writing too.
    pub fn host_paths(&self) -> Vec<(PathBuf, bool)> {
        self.paths.clone()
    }

    /// Opens the adapter and starts the device, whose workers inherit this thread's Landlock
    /// domain. `memory` must come from [`shared_ram`].
    pub fn start(self, memory: &GuestMemoryMmap) -> io::Result<Verbs> {
        let mut config = Config::default();
        // uhyve's own hypercalls lie among the legacy ports.
        (config.ports.early, config.ports.late) = (None, None);
        (config.rings, config.direct) = (self.options.rings, self.options.direct);
        config.mapper = Some(Arc::new(Overlay(memory.clone())));
        Device::new(memory.clone(), open(&self.name)?, config).map(Verbs)
    }
}

/// A guest's verbs device. It shows as one line of counts.
pub struct Verbs(Device);

impl Verbs {
    /// Lets the doorbell wake the workers with no exit to uhyve.
    pub fn register(&self, vm: &VmFd) -> io::Result<()> {
        let (port, event) = self.0.doorbell();
        Ok(vm.register_ioevent(event, &IoEventAddress::Pio(port.into()), NoDatamatch)?)
    }

    /// Serves an `out` on its vCPU's thread, and returns whether it was meant for the device.
    pub fn write(&self, port: u16, data: &[u8]) -> bool {
        data.try_into().is_ok_and(|value| self.0.write(port, u32::from_le_bytes(value)))
    }
}

impl fmt::Debug for Verbs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Verbs").finish_non_exhaustive()
    }
}

impl fmt::Display for Verbs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stats = self.0.stats();
        let is_data_path = |verb: &str| verb.starts_with("post_") || verb.starts_with("poll_cq");
        let calls = stats.verbs.iter().filter(|(verb, _)| is_data_path(verb));
        let data_path: u64 = calls.map(|(_, count)| count).sum();
        write!(
            f,
            "verbs exits: {data_path} posts and polls, {} other verbs, {} doorbells, {} waits; \
             direct path: {} sent, {} received",
            stats.exits.verbs - data_path,
            stats.exits.doorbell,
            stats.exits.wait,
            stats.direct.sent,
            stats.direct.received,
        )
    }
}

/// Carries out the `xgetbv` that a vCPU has stopped at, and returns false for any other instruction.
///
/// This has nothing to do with verbs. KVM's PVM back end emulates ring 0, and lacks this one
/// instruction of Hermit's start.
pub fn emulate_xgetbv(vcpu: &VcpuFd, memory: &GuestMemoryMmap) -> io::Result<bool> {
    const XGETBV: [u8; 3] = [0x0f, 0x01, 0xd0];
    let mut registers = vcpu.get_regs()?;
    // Hermit's code lies at its physical address.
    let found = memory.read_obj::<[u8; 3]>(GuestAddress(registers.rip));
    if !found.is_ok_and(|code| code == XGETBV) || registers.rcx as u32 != 0 {
        return Ok(false);
    }
    let value = vcpu.get_xcrs()?.xcrs[0].value;
    (registers.rax, registers.rdx) = (value & 0xffff_ffff, value >> 32);
    registers.rip += XGETBV.len() as u64;
    vcpu.set_regs(&registers)?;
    Ok(true)
}
