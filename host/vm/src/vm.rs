//! Setting up a VM and running a program in it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use kvm_ioctls::{IoEventAddress, NoDatamatch};
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::eventfd::EventFd;

use crate::cpu::Processors;
use crate::descriptors::Descriptors;
use crate::error::Step;
use crate::memory::layout::{GIB, LARGE_PAGE, MAX_MEMORY, MIN_MEMORY};
use crate::memory::{Mapping, Memory, Place, READ_WRITE, Source};
use crate::ports::Ports;
use crate::stand_ins::{Placeholder, StandIns};
use crate::{Error, Exit, Guest, PortDevice, Program, kvm, process};

/// The size of a guest's address space unless it asks for another. Only pages in use cost memory.
pub const DEFAULT_MEMORY: u64 = 64 * GIB;

/// A VM that has yet to run its program. A process can have one at a time.
pub struct Vm {
    pub(crate) guest: Guest,
    pub(crate) processors: Processors,
    pub(crate) ports: Ports,
    pub(crate) stand_ins: StandIns,
}

impl Vm {
    /// Creates a VM with `memory` bytes of address space. Spawns no thread.
    ///
    /// The guest inherits every descriptor that lacks `FD_CLOEXEC` at this moment.
    pub fn new(memory: u64) -> Result<Self, Error> {
        if memory < MIN_MEMORY {
            return Err(Error::MemoryTooSmall(memory, MIN_MEMORY));
        }
        if memory > MAX_MEMORY {
            return Err(Error::MemoryTooLarge(memory, MAX_MEMORY));
        }
        let kvm = kvm::open()?;
        let descriptors = Arc::new(Descriptors::inherit().step("list /proc/self/fd")?);
        let vm = loop {
            match kvm.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                result => break result.step("create a VM")?,
            }
        };
        let memory = Arc::new(Memory::new(vm, memory.next_multiple_of(LARGE_PAGE))?);
        let processors = Processors::new(&kvm, memory.clone())?;
        let guest = Guest { memory, descriptors, syscalls: Arc::default() };
        Ok(Self { guest, processors, ports: Ports::new(), stand_ins: StandIns::default() })
    }

    /// The devices' view of guest RAM, which the guest's protections never affect.
    ///
    /// It follows the guest's mappings, so memory that must stay as it is needs [`Guest::pin`].
    /// So does a `MAP_SHARED` file, which this view does not show.
    pub fn memory(&self) -> GuestMemoryMmap {
        self.guest.memory.device_view()
    }

    /// Sets aside `len` zeroed, page-aligned bytes below 4 GiB, and returns their address.
    ///
    /// The guest may read and write them, but never maps, unmaps or protects them.
    pub fn reserve(&mut self, len: u64) -> Result<u64, Error> {
        let zeroed = Mapping::zeroed(Place::Below4G, len.max(1), READ_WRITE);
        let mapping = Mapping { source: Source::Reserved, populate: Some(false), ..zeroed };
        self.guest.memory.map(mapping).map_err(|_| Error::NoRoom(len))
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

    /// The same with content that depends on the path. Where `content` gives nothing, the guest
    /// finds what the host has.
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

    /// A handle for devices.
    pub fn guest(&self) -> Guest {
        self.guest.clone()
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
