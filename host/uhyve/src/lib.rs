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
    /// Chooses the adapter. Call this before Landlock is applied, because it loads a real adapter's
    /// libraries or starts the software adapter's broker, and Landlock would forbid both.
    pub fn find(options: &Options) -> io::Result<Self> {
        let name = match options.adapter.as_str() {
            "auto" => RealHca::first_active().map_or(SoftHca::NAME.into(), |hca| hca.name().into()),
            "soft" => SoftHca::NAME.into(),
            name => name.to_owned(),
        };
        if SoftHca::is_named(&name) {
            verbring_soft_hca::start_broker()?;
        }
        // Open the adapter only to learn its paths, and leave it to `start` to open it for good.
        // Linux refuses commands on an adapter that was opened under other credentials, and
        // applying Landlock changes the credentials.
        Ok(Self { paths: open(&name)?.host_paths(), name, options: options.clone() })
    }

    /// The paths that Landlock must allow for the adapter. The flag is true if a path must be
    /// writable too.
    pub fn host_paths(&self) -> Vec<(PathBuf, bool)> {
        self.paths.clone()
    }

    /// Opens the adapter and starts the device, whose workers inherit this thread's Landlock
    /// domain. `memory` must come from [`shared_ram`].
    pub fn start(self, memory: &GuestMemoryMmap) -> io::Result<Verbs> {
        let mut config = Config::default();
        // Turn the legacy ports off, because uhyve's own hypercalls use ports in their ranges.
        config.ports.early = None;
        config.ports.late = None;
        config.rings = self.options.rings;
        config.direct = self.options.direct;
        config.mapper = Some(Arc::new(Overlay(memory.clone())));
        Device::new(memory.clone(), open(&self.name)?, config).map(Verbs)
    }
}

/// A guest's verbs device. `Display` prints its statistics on one line.
pub struct Verbs(Device);

impl Verbs {
    /// Registers the doorbell port as an ioeventfd, so that KVM wakes the workers without an exit
    /// to uhyve.
    pub fn register(&self, vm: &VmFd) -> io::Result<()> {
        let (port, event) = self.0.doorbell();
        Ok(vm.register_ioevent(event, &IoEventAddress::Pio(port.into()), NoDatamatch)?)
    }

    /// Handles a guest's `out` instruction, and returns whether it was meant for the device. Call
    /// it on the thread of the vCPU that exited.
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

/// Emulates the `xgetbv` that a vCPU has stopped at. Returns false if it is at any other
/// instruction.
///
/// This has nothing to do with verbs. KVM's PVM back end emulates ring 0, and `xgetbv` is the one
/// instruction in Hermit's boot code that its emulator lacks.
pub fn emulate_xgetbv(vcpu: &VcpuFd, memory: &GuestMemoryMmap) -> io::Result<bool> {
    const XGETBV: [u8; 3] = [0x0f, 0x01, 0xd0];
    let mut registers = vcpu.get_regs()?;
    // Hermit's code is identity-mapped, so rip is also a guest-physical address.
    let found = memory.read_obj::<[u8; 3]>(GuestAddress(registers.rip));
    if !found.is_ok_and(|code| code == XGETBV) || registers.rcx as u32 != 0 {
        return Ok(false);
    }
    let value = vcpu.get_xcrs()?.xcrs[0].value;
    registers.rax = value & 0xffff_ffff;
    registers.rdx = value >> 32;
    registers.rip += XGETBV.len() as u64;
    vcpu.set_regs(&registers)?;
    Ok(true)
}
