//! Guest memory, and the runner's checked access to it.

mod frames;
pub mod layout;
mod mapping;
mod paging;
mod pin;
mod ram;
mod remapping;
mod sharing;
mod space;

use std::ffi::CString;
use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicU64;

use kvm_ioctls::VmFd;
use parking_lot::{Mutex, RwLock};
use rustix::io::{Errno, Result};
use rustix::mm::ProtFlags;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap, GuestRegionMmap, VolatileMemory};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::layout::{HOLE, PAGE, SYSTEM_START, USER_START};
pub use self::mapping::{Mapping, Source};
pub use self::pin::Pinned;
use self::ram::Ram;
pub use self::remapping::Destination;
pub use self::space::Place;
use self::space::{Backing, Space};
use crate::Error;

pub const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub struct Memory {
    ram: Ram,
    space: RwLock<Space>,
    /// From the end of the program to its break.
    heap: Mutex<Range<u64>>,
    probing: Mutex<()>,
}

impl Memory {
    pub fn new(vm: VmFd, size: u64) -> std::result::Result<Self, Error> {
        let (ram, space) = (Ram::new(vm, size)?, RwLock::new(Space::new(size)));
        let memory = Self { ram, space, heap: Mutex::default(), probing: Mutex::default() };
        memory.start_paging();
        // Every program uses these three. Once an eventfd is attached, a new slot can have to
        // wait several timer ticks for KVM's readers.
        for end in [USER_START, size.min(HOLE.start), size] {
            memory
                .activate(&(end - PAGE..end))
                .map_err(|error| Error::MemoryUnavailable(error.into()))?;
        }
        Ok(memory)
    }

    pub fn vm(&self) -> &VmFd {
        &self.ram.vm
    }

    pub fn size(&self) -> u64 {
        self.ram.size
    }

    pub fn device_view(&self) -> GuestMemoryMmap {
        let region = GuestRegionMmap::with_arc(self.ram.devices.clone(), GuestAddress(USER_START));
        GuestMemoryMmap::from_regions(Vec::from_iter(region)).expect("one region is valid")
    }

    /// Passes a pointer that the host kernel may follow for the guest: null, or into guest memory.
    /// The guest view itself refuses the pages that the program could not touch.
    pub fn check(&self, address: u64, len: u64) -> Result<u64> {
        let inside = address >= USER_START && address.saturating_add(len.max(1)) <= self.size();
        if inside || address == 0 { Ok(address) } else { Err(Errno::FAULT) }
    }

    /// The program's rights at `address`, if it is mapped.
    pub fn rights(&self, address: u64) -> Option<ProtFlags> {
        self.space.read().areas.get(&address).map(|area| area.rights)
    }

    /// Calls `copy` for each part of a buffer, with its address, its place in the buffer and
    /// whether it shows a file. The runner must not touch such a part: the file may end before it.
    fn access(
        &self,
        address: u64,
        len: usize,
        rights: ProtFlags,
        mut copy: impl FnMut(u64, Range<usize>, bool) -> bool,
    ) -> Result<()> {
        let range = address..address.checked_add(len as u64).ok_or(Errno::FAULT)?;
        let space = self.space.read();
        let copied = space.allows(&range, rights)
            && space.parts(&range).all(|(part, area)| {
                let window = (part.start - address) as usize..(part.end - address) as usize;
                let overlaid = matches!(area.backing, Backing::Overlay(_));
                copy(part.start, window, overlaid || space.shared.overlaps(&part))
            });
        copied.then_some(()).ok_or(Errno::FAULT)
    }

    pub fn read_bytes(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let ram = self.ram.devices.as_volatile_slice();
        self.access(address, bytes.len(), ProtFlags::READ, |at, window, shows_file| {
            if shows_file {
                self.ram.try_read(at, &mut bytes[window])
            } else {
                ram.read_slice(&mut bytes[window], (at - USER_START) as usize).is_ok()
            }
        })
    }

    pub fn write_bytes(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let ram = self.ram.devices.as_volatile_slice();
        self.access(address, bytes.len(), ProtFlags::WRITE, |at, window, shows_file| {
            if shows_file {
                self.ram.try_write(at, &bytes[window])
            } else {
                ram.write_slice(&bytes[window], (at - USER_START) as usize).is_ok()
            }
        })
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read_bytes(address, value.as_mut_bytes())?;
        Ok(value)
    }

    pub fn write<T: IntoBytes + Immutable + ?Sized>(&self, address: u64, value: &T) -> Result<()> {
        self.write_bytes(address, value.as_bytes())
    }

    /// Reads `count` values, and fails with EINVAL if that is more than `limit`.
    pub fn read_array<T>(&self, address: u64, count: u64, limit: u64) -> Result<Vec<T>>
    where
        T: FromBytes + IntoBytes,
    {
        if count > limit {
            return Err(Errno::INVAL);
        }
        let mut values: Vec<T> = (0..count).map(|_| T::new_zeroed()).collect();
        self.read_bytes(address, values.as_mut_slice().as_mut_bytes())?;
        Ok(values)
    }

    pub fn read_path(&self, mut address: u64) -> Result<CString> {
        let mut path = Vec::new();
        while path.len() < libc::PATH_MAX as usize {
            let chunk = &mut [0; 256][..(PAGE - address % PAGE).min(256) as usize];
            self.read_bytes(address, chunk)?;
            let end = chunk.iter().position(|byte| *byte == 0);
            path.extend_from_slice(&chunk[..end.unwrap_or(chunk.len())]);
            if end.is_some() {
                return CString::new(path).map_err(|_| Errno::INVAL);
            }
            address += chunk.len() as u64;
        }
        Err(Errno::NAMETOOLONG)
    }

    pub fn write_system(&self, address: u64, bytes: &[u8]) {
        let system = self.ram.system.as_volatile_slice();
        system.write_slice(bytes, (address - SYSTEM_START) as usize).expect("a system address");
    }

    pub fn system_word(&self, address: u64) -> &AtomicU64 {
        self.ram.system.get_atomic_ref((address - SYSTEM_START) as usize).expect("a system address")
    }
}

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
