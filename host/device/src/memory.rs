//! Checked access to guest memory. Every access that the device makes goes through this module.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use parking_lot::Mutex;
use rangemap::RangeSet;
use verbring_abi::{Errno, Held, Line};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Config;
use crate::hca::Extent;
use crate::limits::{Budget, Charge, Limit};

/// Finds the host memory behind a range that the guest registers. A VMM needs one only if it
/// remaps or discards guest pages.
pub trait Pinner: Send + Sync {
    /// Keeps `len` bytes at the physical `address` in place until the result is dropped.
    fn pin(&self, address: u64, len: u64, writable: bool) -> Result<Pin, Errno>;
}

/// Guest memory that stays in place.
pub struct Pin {
    pub(crate) extents: Vec<Extent>,
    _guard: Box<dyn Send + Sync>,
}

impl Pin {
    /// Memory that consists of `extents` for as long as `guard` lives.
    pub fn new(extents: Vec<Extent>, guard: impl Send + Sync + 'static) -> Self {
        Self { extents, _guard: Box::new(guard) }
    }
}

impl Pinner for GuestMemoryMmap {
    fn pin(&self, mut address: u64, len: u64, _writable: bool) -> Result<Pin, Errno> {
        let end = address.checked_add(len).ok_or(Errno::EFAULT)?;
        let mut extents = Vec::new();
        while address < end {
            let region = self.find_region(GuestAddress(address)).ok_or(Errno::EFAULT)?;
            let offset = address - region.start_addr().0;
            let size = (end - address).min(region.len() - offset);
            extents.extend(Extent::new(region.get_mmap(), offset as usize, size as usize));
            address += size;
        }
        Ok(Pin::new(extents, ()))
    }
}

/// Guest memory that is not a fixed set of regions, as when the guest is a process that maps its
/// own. All addresses are guest-physical, and each method fails with `EFAULT` where the guest has
/// no memory.
pub trait AddressSpace: Send + Sync {
    /// Copies from the guest.
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno>;

    /// Copies to the guest.
    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno>;

    /// Fails unless `len` bytes at `address` can be written.
    fn check(&self, address: u64, len: usize) -> Result<(), Errno>;

    /// Keeps `len` bytes at `address` in place for a ring. The result must be one writable extent
    /// whose every byte can be touched without a signal.
    fn share(&self, address: u64, len: u64) -> Result<Pin, Errno>;
}

impl AddressSpace for GuestMemoryMmap {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        self.read_slice(bytes, GuestAddress(address)).map_err(|_| Errno::EFAULT)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        self.write_slice(bytes, GuestAddress(address)).map_err(|_| Errno::EFAULT)
    }

    fn check(&self, address: u64, len: usize) -> Result<(), Errno> {
        if self.check_range(GuestAddress(address), len) { Ok(()) } else { Err(Errno::EFAULT) }
    }

    fn share(&self, address: u64, len: u64) -> Result<Pin, Errno> {
        self.pin(address, len, true)
    }
}

/// A pointer in a legacy argument block: a guest-physical address plus `Config::window_base`. It
/// has nothing to do with memory windows.
#[derive(Clone, Copy)]
pub(crate) struct LegacyPointer(pub u64);

/// The [`LegacyPointer`] to one field of the structure at `address`.
macro_rules! field {
    ($address:expr, $structure:ty, $field:ident) => {
        $crate::memory::LegacyPointer($address + std::mem::offset_of!($structure, $field) as u64)
    };
}
pub(crate) use field;

/// A guest-physical address.
#[derive(Clone, Copy)]
pub(crate) struct Physical(pub u64);

pub(crate) trait Address: Copy {
    fn physical(self, memory: &Memory) -> Result<u64, Errno>;
}

impl Address for Physical {
    fn physical(self, _: &Memory) -> Result<u64, Errno> {
        Ok(self.0)
    }
}

impl Address for LegacyPointer {
    fn physical(self, memory: &Memory) -> Result<u64, Errno> {
        self.0.checked_sub(memory.window_base).filter(|_| self.0 != 0).ok_or(Errno::EFAULT)
    }
}

pub(crate) struct Memory {
    ram: Arc<dyn AddressSpace>,
    pub window_base: u64,
    pub pinner: Arc<dyn Pinner>,
    /// The guest-physical ranges that rings and boards occupy, so that no two overlap.
    taken: Taken,
}

type Taken = Arc<Mutex<RangeSet<u64>>>;

impl Memory {
    pub fn new(regions: GuestMemoryMmap, config: &Config) -> Self {
        let regions = Arc::new(regions);
        Self {
            ram: config.address_space.clone().unwrap_or(regions.clone()),
            window_base: config.window_base,
            pinner: config.pinner.clone().unwrap_or(regions),
            taken: Taken::default(),
        }
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, address: impl Address) -> Result<T, Errno> {
        let mut value = T::new_zeroed();
        self.read_into(address, &mut value).map(|()| value)
    }

    pub fn read_into<T>(&self, address: impl Address, value: &mut T) -> Result<(), Errno>
    where
        T: FromBytes + IntoBytes + ?Sized,
    {
        match value.as_mut_bytes() {
            [] => Ok(()),
            bytes => self.ram.read(address.physical(self)?, bytes),
        }
    }

    pub fn write<T>(&self, address: impl Address, value: &T) -> Result<(), Errno>
    where
        T: IntoBytes + Immutable + ?Sized,
    {
        match value.as_bytes() {
            [] => Ok(()),
            bytes => self.ram.write(address.physical(self)?, bytes),
        }
    }

    /// Fails unless the guest has `len` bytes at `address`.
    pub fn check(&self, address: impl Address, len: usize) -> Result<(), Errno> {
        self.ram.check(address.physical(self)?, len)
    }

    /// Pins `count` cache lines at `address` for a ring or a board. They must be aligned, writable
    /// and contiguous in the host, and must overlap no other ring or board.
    pub fn lines(
        &self,
        address: Physical,
        count: usize,
        budget: &Budget,
    ) -> Result<Held<[Line]>, Errno> {
        let len = count.checked_mul(size_of::<Line>()).ok_or(Errno::EINVAL)?;
        let pin = self.ram.share(address.0, len as u64)?;
        let [extent] = &pin.extents[..] else { return Err(Errno::EFAULT) };
        let first = extent.as_ptr().cast::<Line>();
        if !first.is_aligned() {
            return Err(Errno::EINVAL);
        }
        if !extent.is_writable() {
            return Err(Errno::EFAULT);
        }
        let _bytes = budget.charge(Limit::RingBytes, len as u64)?;
        let range = address.0..address.0 + len as u64;
        let mut taken = self.taken.lock();
        if taken.overlaps(&range) {
            return Err(Errno::EBUSY);
        }
        taken.insert(range.clone());
        let owner = PinnedLines { _pin: pin, _bytes, range, taken: self.taken.clone() };
        // SAFETY: the checks above show that the lines are aligned and lie in one writable mapping,
        // which `owner` keeps alive. A `Line` consists of atomics, so any content is valid and the
        // guest may change it.
        Ok(Held::new(Arc::new(owner), |_| unsafe { slice::from_raw_parts(first, count) }))
    }
}

/// Keeps the memory of a ring or a board mapped, and keeps others from overlapping it.
struct PinnedLines {
    _pin: Pin,
    _bytes: Charge,
    range: Range<u64>,
    taken: Taken,
}

impl Drop for PinnedLines {
    fn drop(&mut self) {
        self.taken.lock().remove(self.range.clone());
    }
}
