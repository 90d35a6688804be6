//! Setting up a VM and running a program in it.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use kvm_ioctls::{IoEventAddress, NoDatamatch};
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::eventfd::EventFd;

use crate::cpu::Processors;
use crate::debug::{Debugger, Hooks, Inspector, SystemCall};
use crate::descriptors::Descriptors;
use crate::error::Step;
use crate::limits::Limits;
use crate::memory::layout::{GIB, LARGE_PAGE, MAX_MEMORY, MIN_MEMORY};
use crate::memory::{Memory, Place};
use crate::ports::Ports;
use crate::stand_ins::{DeviceFile, Placeholder, StandIns};
use crate::{Error, Exit, Guest, PortDevice, Program, kvm, process};

/// How much a guest may map unless it asks for another size. Only pages in use cost memory.
pub const DEFAULT_MEMORY: u64 = 64 * GIB;

/// A VM that has yet to run its program. A process can have one at a time.
pub struct Vm {
    pub(crate) guest: Guest,
    pub(crate) processors: Processors,
    pub(crate) ports: Ports,
    pub(crate) stand_ins: StandIns,
    pub(crate) limits: Limits,
    pub(crate) hooks: Hooks,
}

impl Vm {
    /// Creates a VM whose program may map `memory` bytes. Spawns no thread.
    ///
    /// The guest inherits every descriptor that lacks `FD_CLOEXEC` at this moment. It also takes over
    /// the process's `RLIMIT_AS`, `RLIMIT_DATA` and `RLIMIT_NOFILE`, whose soft limits rise to the
    /// hard ones.
    pub fn new(memory: u64) -> Result<Self, Error> {
        if memory < MIN_MEMORY {
            return Err(Error::MemoryTooSmall(memory, MIN_MEMORY));
        }
        if memory > MAX_MEMORY {
            return Err(Error::MemoryTooLarge(memory, MAX_MEMORY));
        }
        let kvm = kvm::open()?;
        let limits = Limits::take_over().step("raise the runner's limits")?;
        let vm = loop {
            match kvm.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                result => break result.step("create a VM")?,
            }
        };
        let memory = Arc::new(Memory::new(vm, memory.next_multiple_of(LARGE_PAGE))?);
        let processors = Processors::new(&kvm, memory.clone())?;
        let descriptors = Arc::new(Descriptors::inherit().step("take over the descriptors")?);
        let guest =
            Guest { memory, descriptors, syscalls: Arc::default(), records: Arc::default() };
        limits.apply(&guest);
        Ok(Self {
            guest,
            processors,
            ports: Ports::new(),
            stand_ins: StandIns::default(),
            limits,
            hooks: Hooks::default(),
        })
    }

    /// The memory that has been reserved so far. Devices reach all other memory through [`Guest`].
    pub fn memory(&self) -> GuestMemoryMmap {
        self.guest.memory.reserved()
    }

    /// Sets aside `len` zeroed, page-aligned bytes below 4 GiB, and returns their address.
    ///
    /// The guest may read and write them, but never maps, unmaps or protects them.
    pub fn reserve(&mut self, len: u64) -> Result<u64, Error> {
        self.guest.memory.reserve(Place::Below4G, len).map_err(|_| Error::NoRoom(len))
    }

    /// Like [`Self::reserve`], but above 4 GiB, which leaves the low addresses to programs that are
    /// linked there.
    pub fn reserve_high(&mut self, len: u64) -> Result<u64, Error> {
        self.guest.memory.reserve(Place::Anywhere, len).map_err(|_| Error::NoRoom(len))
    }

    /// Lets `device` serve its ports.
    pub fn attach(&mut self, device: Arc<dyn PortDevice>) -> Result<(), Error> {
        self.ports.attach(device)
    }

    /// Makes any write to `port` signal `event`, without leaving the kernel.
    pub fn attach_eventfd(&mut self, port: u16, event: &EventFd) -> Result<(), Error> {
        self.ports.claim(&[port])?;
        let address = IoEventAddress::Pio(port.into());
        self.guest
            .memory
            .vm()
            .register_ioevent(event, &address, NoDatamatch)
            .step("attach an eventfd")
    }

    /// Makes the guest find `content` whenever it opens, for reading only, a path whose last
    /// component is `file_name`, whether or not such a file exists.
    pub fn substitute_file(&mut self, file_name: &str, content: &[u8]) -> Result<(), Error> {
        let content = content.to_vec();
        self.substitute_file_with(file_name, move |_| Some(content.clone()));
        Ok(())
    }

    /// Like [`Self::substitute_file`], with content that depends on the path. If `content` returns
    /// `None`, the guest opens the host's file.
    pub fn substitute_file_with(
        &mut self,
        file_name: &str,
        content: impl Fn(&Path) -> Option<Vec<u8>> + Send + Sync + 'static,
    ) {
        self.stand_ins.add_substitute(file_name, Box::new(content));
    }

    /// Makes the guest find something of this kind at the absolute `path`, if the host has nothing
    /// there. It does not show in a listing of the folder above.
    pub fn add_placeholder(&mut self, path: &Path, kind: Placeholder) {
        self.stand_ins.add_placeholder(path, kind);
    }

    /// Has `open` serve each opening of the absolute `path`, whatever the host has there. It is given
    /// an eventfd, and the guest's descriptor is readable when that is.
    pub fn add_device_file(
        &mut self,
        path: &Path,
        open: impl Fn(OwnedFd) -> io::Result<Box<dyn DeviceFile>> + Send + Sync + 'static,
    ) {
        self.stand_ins.add_device(path, Box::new(open));
    }

    /// A handle for devices.
    pub fn guest(&self) -> Guest {
        self.guest.clone()
    }

    /// A handle for debugging aids.
    pub fn inspector(&self) -> Inspector {
        Inspector { memory: self.guest.memory.clone(), records: self.guest.records.clone() }
    }

    /// Puts every thread under `debugger`, which takes the place of an earlier one.
    pub fn set_debugger(&mut self, debugger: Arc<dyn Debugger>) {
        self.hooks.debugger = Some(debugger);
    }

    /// Calls `tracer` after each system call, on the thread that made it.
    pub fn trace_system_calls(&mut self, tracer: impl Fn(&SystemCall) + Send + Sync + 'static) {
        self.hooks.tracer = Some(Box::new(tracer));
    }

    /// Runs `program`, and returns once no vCPU runs guest code or is inside a device.
    ///
    /// The calling thread becomes the program's first thread and passes on its signal mask.
    /// Meanwhile the process's signals belong to the guest, so other threads should block them all.
    pub fn run(self, program: Program) -> Result<Exit, Error> {
        process::run(self, program)
    }
}

impl fmt::Debug for Vm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vm").field("memory", &self.guest.memory.size()).finish_non_exhaustive()
    }
}
