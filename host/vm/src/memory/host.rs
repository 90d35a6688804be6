//! The host's memory calls, confined to the addresses that belong to the guest.
//!
//! Guest memory is a set of ordinary mappings of this process, so the host kernel gives them their
//! behaviour, and their protections bind both the vCPUs and the system calls made for them. No Rust
//! reference ever points into them, so no change to them can invalidate one.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::{fs, io, ptr};

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use rangemap::RangeSet;
use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, MsyncFlags, ProtFlags};
use vm_memory::{FileOffset, MmapRegion};

use super::layout::{GIB, PAGE, SYSTEM_END, SYSTEM_START, TIB, USER_END, USER_START, length};
use super::{READ_WRITE, errno};
use crate::Error;
use crate::error::Step;
use crate::kvm::from_kvm;

/// How far the runner's heap and mappings may grow from where they are when the VM is made.
const RUNNER_MARGIN: u64 = 8 * TIB;

pub struct Host {
    pub vm: VmFd,
    /// The addresses that the program may map. The runner has nothing in or near them.
    pub usable: RangeSet<u64>,
    /// The system area. While it is mapped, the process can have no second VM.
    pub system: MmapRegion,
}

/// The addresses that are far from every mapping in `maps`, the runner's `/proc/self/maps`. Each range
/// starts and ends on a GiB, except that the first starts at [`USER_START`].
fn far_from(maps: &str) -> RangeSet<u64> {
    let mut usable = RangeSet::from_iter(Some(USER_START..USER_END));
    for line in maps.lines() {
        let mut bounds = line.split(['-', ' ']).map(|word| u64::from_str_radix(word, 16));
        if let (Some(Ok(start)), Some(Ok(end @ ..=USER_END))) = (bounds.next(), bounds.next()) {
            let margin = RUNNER_MARGIN.min(start / 2);
            usable.remove((start - margin) / GIB * GIB..(end + margin).next_multiple_of(GIB));
        }
    }
    usable
}

/// The host's rights for a mapping with the program's `rights`. On x86-64 any right implies reading,
/// and KVM lets the guest execute whatever it can read.
fn host_rights(rights: ProtFlags) -> ProtFlags {
    if rights.contains(ProtFlags::WRITE) {
        READ_WRITE
    } else if rights.is_empty() {
        ProtFlags::empty()
    } else {
        ProtFlags::READ
    }
}

fn result_of(returned: i32) -> Result<()> {
    if returned == 0 { Ok(()) } else { Err(errno(io::Error::last_os_error())) }
}

impl Host {
    /// Claims the guest's addresses, which must include all below `needed`.
    pub fn new(vm: VmFd, needed: u64) -> std::result::Result<Self, Error> {
        let maps = fs::read("/proc/self/maps").step("read /proc/self/maps")?;
        let usable = far_from(&String::from_utf8_lossy(&maps));
        if usable.get(&USER_START).is_none_or(|low| low.end < needed) {
            return Err(Error::AddressesTaken);
        }
        let len = (SYSTEM_END - SYSTEM_START) as usize;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
        // SAFETY: FIXED_NOREPLACE leaves existing mappings alone.
        let start = match unsafe { mm::mmap_anonymous(SYSTEM_START as _, len, READ_WRITE, flags) } {
            Ok(start) if start as u64 == SYSTEM_START => start.cast(),
            Ok(_) | Err(Errno::EXIST) => return Err(Error::AddressesTaken),
            Err(error) => return Err(Error::MemoryUnavailable(error.into())),
        };
        let rights = READ_WRITE.bits() as i32;
        // SAFETY: The range has just been mapped so, and stays until this value is dropped.
        let system = unsafe { MmapRegion::build_raw(start, len, rights, libc::MAP_PRIVATE) };
        Ok(Self { vm, usable, system: system.expect("the address is aligned") })
    }

    pub fn is_usable(&self, range: &Range<u64>) -> bool {
        self.usable.get(&range.start).is_some_and(|whole| range.end <= whole.end)
    }

    /// The pointer and length for a host call. Panics unless `range` is the guest's, which is what
    /// every `unsafe` block below relies on.
    fn locate(&self, range: &Range<u64>) -> (*mut c_void, usize) {
        assert!(range.start <= range.end && self.is_usable(range), "{range:#x?} is the runner's");
        (range.start as _, length(range) as usize)
    }

    /// Maps zeros, or a file from an offset, in place of what lies in `range`.
    pub fn map(
        &self,
        range: &Range<u64>,
        rights: ProtFlags,
        flags: MapFlags,
        file: Option<(BorrowedFd, u64)>,
    ) -> Result<()> {
        let (start, len) = self.locate(range);
        let rights = host_rights(rights);
        // A mapping that grew by itself would be larger than the runner's table says.
        let flags = flags.difference(MapFlags::GROWSDOWN) | MapFlags::FIXED;
        // SAFETY: The range is the guest's.
        let mapped = unsafe {
            match file {
                Some((file, offset)) => mm::mmap(start, len, rights, flags, file, offset),
                None => mm::mmap_anonymous(start, len, rights, flags),
            }
        };
        mapped.map(drop)
    }

    pub fn unmap(&self, range: &Range<u64>) -> Result<()> {
        let (start, len) = self.locate(range);
        // SAFETY: The range is the guest's.
        unsafe { mm::munmap(start, len) }
    }

    pub fn protect(&self, range: &Range<u64>, rights: ProtFlags) -> Result<()> {
        let (start, len) = self.locate(range);
        let rights = MprotectFlags::from_bits_retain(host_rights(rights).bits());
        // SAFETY: The range is the guest's.
        unsafe { mm::mprotect(start, len, rights) }
    }

    /// Grows the mapping at `old` to `new`, which may start elsewhere and then replaces what is there.
    pub fn remap(&self, old: &Range<u64>, new: &Range<u64>) -> Result<()> {
        let (from, len) = self.locate(old);
        let (to, new_len) = self.locate(new);
        // SAFETY: Both ranges are the guest's.
        let remapped = unsafe {
            if from == to {
                mm::mremap(from, len, new_len, MremapFlags::empty())
            } else {
                mm::mremap_fixed(from, len, new_len, MremapFlags::MAYMOVE, to)
            }
        };
        remapped.map(drop)
    }

    pub fn advise(&self, range: &Range<u64>, advice: i32) -> Result<()> {
        let (start, len) = self.locate(range);
        // SAFETY: The range is the guest's.
        result_of(unsafe { libc::madvise(start, len, advice) })
    }

    pub fn is_mapped(&self, range: &Range<u64>) -> bool {
        let (start, len) = self.locate(range);
        // SAFETY: With this flag the call only checks the range.
        unsafe { mm::msync(start, len, MsyncFlags::ASYNC) }.is_ok()
    }

    /// Whether `mlock` holds any page of `range`.
    pub fn is_locked(&self, range: &Range<u64>) -> bool {
        let (start, len) = self.locate(range);
        // SAFETY: With these flags the call only checks the range.
        let checked = unsafe { mm::msync(start, len, MsyncFlags::ASYNC | MsyncFlags::INVALIDATE) };
        checked == Err(Errno::BUSY)
    }

    pub fn lock(&self, range: &Range<u64>) -> Result<()> {
        let (start, len) = self.locate(range);
        // SAFETY: The range is the guest's.
        unsafe { mm::mlock(start, len) }
    }

    pub fn is_resident(&self, page: u64) -> bool {
        let (start, len) = self.locate(&(page..page + PAGE));
        let mut state = 0;
        // SAFETY: The call writes one byte for the one page.
        unsafe { libc::mincore(start, len, &mut state) == 0 && state & 1 != 0 }
    }

    /// Copies from guest memory, which the caller keeps mapped, readable and free of file pages.
    pub fn read(&self, address: u64, bytes: &mut [u8]) {
        let (start, len) = self.locate(&(address..address + bytes.len() as u64));
        // SAFETY: The source is the guest's, so it is apart from `bytes`. Any value is a valid byte.
        unsafe { ptr::copy_nonoverlapping(start.cast(), bytes.as_mut_ptr(), len) }
    }

    /// Copies to guest memory, which the caller keeps mapped, writable and free of file pages.
    pub fn write(&self, address: u64, bytes: &[u8]) {
        let (start, len) = self.locate(&(address..address + bytes.len() as u64));
        // SAFETY: The target is the guest's, so it is apart from all of the runner's values.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start.cast(), len) }
    }

    /// Adds a KVM slot that puts the guest's addresses in `range` at the guest-physical address `physical`.
    pub fn add_slot(&self, slot: u32, physical: u64, range: &Range<u64>) -> Result<()> {
        self.locate(&(range.start.max(USER_START)..range.end));
        self.set_slot(slot, physical, range.start, length(range))
    }

    /// Adds a KVM slot for page tables at the guest-physical address `physical`. They must outlive
    /// every vCPU.
    pub fn add_table_slot(&self, slot: u32, physical: u64, tables: &MmapRegion) -> Result<()> {
        self.set_slot(slot, physical, tables.as_ptr() as u64, tables.size() as u64)
    }

    pub fn remove_slot(&self, slot: u32) -> Result<()> {
        self.set_slot(slot, 0, 0, 0)
    }

    fn set_slot(&self, slot: u32, physical: u64, host: u64, memory_size: u64) -> Result<()> {
        let region = kvm_userspace_memory_region {
            slot,
            flags: 0,
            guest_phys_addr: physical,
            memory_size,
            userspace_addr: host,
        };
        // SAFETY: Slots cover only the guest's addresses and its page tables.
        unsafe { self.vm.set_user_memory_region(region) }.map_err(from_kvm)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // SAFETY: The mapping is this value's own.
        let _ = unsafe { mm::munmap(self.system.as_ptr().cast(), self.system.size()) };
    }
}

/// Gives advice that changes no content for some pages of `region`.
pub fn advise_region(region: &MmapRegion, pages: &Range<u64>, advice: i32) -> Result<()> {
    assert!(pages.start <= pages.end && pages.end <= region.size() as u64);
    let start = region.as_ptr().wrapping_add(pages.start as usize);
    // SAFETY: The range lies in `region`, which holds no Rust values.
    result_of(unsafe { libc::madvise(start.cast(), length(pages) as usize, advice) })
}

/// Maps runs of pages from files, each with its length, one after the other.
pub fn join(runs: &[(FileOffset, u64)]) -> Result<MmapRegion> {
    let total: u64 = runs.iter().map(|(_, len)| len).sum();
    let region = MmapRegion::new(total as usize).map_err(|_| Errno::NOMEM)?;
    let mut start = region.as_ptr().cast::<c_void>();
    for (file, len) in runs {
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: The range lies in `region`, which nothing uses yet.
        unsafe { mm::mmap(start, *len as usize, READ_WRITE, flags, file.file(), file.start()) }?;
        start = start.wrapping_byte_add(*len as usize);
    }
    Ok(region)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guest_gets_the_addresses_far_from_the_runners() {
        let usable = far_from(
            "560000000000-560000001000 r--p 00000000 fe:00 7 /bin/runner\n\
             7f0000000000-7f0000001000 rw-p 00000000 00:00 0\n\
             ffffffffff600000-ffffffffff601000 --xp 00000000 00:00 0 [vsyscall]\n",
        );
        let expected = [USER_START..0x4e00_0000_0000, 0x5e00_4000_0000..0x7700_0000_0000];
        assert_eq!(Vec::from_iter(usable), expected);
    }

    #[test]
    fn a_runner_that_is_linked_low_leaves_no_low_addresses() {
        assert!(!far_from("00400000-00401000 r--p 00000000 fe:00 7\n").contains(&USER_START));
    }
}
