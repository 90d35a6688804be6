//! Joins the guests' library to a device in the same process. The "guest" is the process itself.

use std::cell::Cell;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io};

use verbring_abi::Errno;
use verbring_guest::{Extent, Placement, Platform};
use verbring_host::{AddressSpace, Config, Device, Pin, Pinner, Vmm, hca};
use vm_memory::{GuestMemoryMmap, MmapRegion};

use crate::adapter::Adapter;
use crate::profile::Profile;

const PAGE: usize = 4 << 10;
/// Physical addresses below this are the low memory's. Above it lies the whole process.
const PROCESS_BASE: u64 = 1 << 32;
const LOW_LEN: usize = 256 << 20;

thread_local! {
    /// The address that this thread last gave to `ibv_reg_mr`.
    pub static REGISTERED_AT: Cell<u64> = const { Cell::new(0) };
}

struct Process {
    low: MmapRegion,
}

impl Process {
    fn pointer(&self, physical: u64) -> *mut u8 {
        match physical.checked_sub(PROCESS_BASE) {
            Some(address) => address as *mut u8,
            None => self.low.as_ptr().wrapping_add(physical as usize),
        }
    }
}

impl AddressSpace for Process {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        // SAFETY: the library in this process names only memory of its own.
        unsafe { ptr::copy(self.pointer(address), bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        // SAFETY: as above.
        unsafe { ptr::copy(bytes.as_ptr(), self.pointer(address), bytes.len()) };
        Ok(())
    }

    fn check(&self, _: u64, _: usize) -> Result<(), Errno> {
        Ok(())
    }

    fn share(&self, _: u64, _: u64) -> Result<Pin, Errno> {
        Err(Errno::EOPNOTSUPP)
    }
}

/// A second mapping of shared pages, which keeps them as the kernel's pin would.
struct Duplicate(usize, usize);

impl Drop for Duplicate {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own.
        unsafe { libc::munmap(self.0 as _, self.1) };
    }
}

/// Where the mapping that holds `address` ends, and its rights as `/proc` gives them.
fn mapping_at(maps: &str, address: usize) -> Option<(usize, &str)> {
    maps.lines().find_map(|line| {
        let mut words = line.split(['-', ' ']).map(|word| usize::from_str_radix(word, 16));
        let range = words.next()?.ok()?..words.next()?.ok()?;
        range.contains(&address).then_some((range.end, line.split(' ').nth(1)?))
    })
}

impl Pinner for Process {
    fn pin(&self, physical: u64, len: u64, writable: bool) -> Result<Pin, Errno> {
        let mut address = self.pointer(physical) as usize;
        let end = address + len as usize;
        REGISTERED_AT.set(address as u64);
        let maps = fs::read_to_string("/proc/self/maps").expect("the list of mappings");
        let (mut extents, mut duplicates) = (Vec::new(), Vec::new());
        while address < end {
            let (mapping_end, rights) = mapping_at(&maps, address).ok_or(Errno::EFAULT)?;
            if !rights.starts_with(if writable { "rw" } else { "r" }) {
                return Err(Errno::EFAULT);
            }
            let (lead, size) = (address % PAGE, mapping_end.min(end) - address);
            let (mut start, pages) = (address - lead, (lead + size).next_multiple_of(PAGE));
            if rights.ends_with('s') {
                // SAFETY: with no old length the call only adds a mapping.
                start =
                    unsafe { libc::mremap(start as _, 0, pages, libc::MREMAP_MAYMOVE) } as usize;
                duplicates.push(Duplicate(start, pages));
            }
            let rights = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
            // SAFETY: shared pages stay with their duplicate, and the host keeps private ones.
            let region =
                unsafe { MmapRegion::build_raw(start as _, pages, rights, libc::MAP_PRIVATE) };
            extents.extend(hca::Extent::new(
                Arc::new(region.map_err(|_| Errno::ENOMEM)?),
                lead,
                size,
            ));
            address += size;
        }
        Ok(Pin::new(extents, duplicates))
    }
}

impl Vmm for Process {
    fn open_descriptor(&self, number: i32) -> io::Result<OwnedFd> {
        // SAFETY: the descriptor is only duplicated, which fails if it is not open.
        unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned()
    }
}

pub struct Machine {
    device: Device,
    process: Arc<Process>,
    low_used: AtomicUsize,
}

impl Machine {
    pub fn start() -> Self {
        let process = Arc::new(Process { low: MmapRegion::new(LOW_LEN).expect("low memory") });
        let mut config = Config::default();
        // As with a provider, each verb has taken effect when it returns.
        config.rings = false;
        config.address_space = Some(process.clone());
        config.pinner = Some(process.clone());
        config.vmm = process.clone();
        let adapter = Arc::new(Adapter::new(Profile::chosen()));
        let device = Device::new(GuestMemoryMmap::new(), adapter, config).expect("a device");
        Self { device, process, low_used: PAGE.into() }
    }
}

// SAFETY: all memory is fresh mappings, and `translate` is the inverse of `Process::pointer`.
unsafe impl Platform for Machine {
    unsafe fn write_port(&self, port: u16, value: u32) {
        self.device.write(port, value);
    }

    /// The library keeps what it allocates without rings, so nothing is ever given back.
    fn allocate(&self, len: usize, _: Placement) -> Option<NonNull<u8>> {
        let len = len.next_multiple_of(PAGE);
        let offset = self.low_used.fetch_add(len, Ordering::Relaxed);
        NonNull::new(self.process.pointer(offset as u64)).filter(|_| offset + len <= LOW_LEN)
    }

    unsafe fn free(&self, _: NonNull<u8>, _: usize) {}

    fn translate(&self, address: usize, len: usize) -> Option<Extent> {
        let offset = address.wrapping_sub(self.process.low.as_ptr() as usize);
        let physical = if offset < LOW_LEN { offset as u64 } else { address as u64 + PROCESS_BASE };
        Some(Extent { address: physical, len: len as u64 })
    }
}
