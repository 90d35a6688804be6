//! The memfd that holds guest RAM, its three views in this process, and KVM's slots.
//!
//! The *guest view* has every byte at its guest address and carries the guest's protections, which
//! bind both the vCPUs and the system calls made for them. The *device view* has the same bytes
//! and is never protected. The *frame view*, which pins use, is the memfd as it is.
//! No Rust reference ever points into any, so remapping them cannot invalidate one.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use libc::PIPE_BUF;
use parking_lot::Mutex;
use rustix::fs::{self, FallocateFlags, MemfdFlags, OFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

use super::READ_WRITE;
use super::layout::{LARGE_PAGE, PROBE_TABLES, SYSTEM_START, USER_START};
use crate::Error;
use crate::kvm::from_kvm;

/// Inaccessible space after the guest view. It stops the kernel when it follows a checked pointer
/// to a string or structure that runs off the end.
const GUARD: u64 = LARGE_PAGE;

pub struct Ram {
    pub vm: VmFd,
    pub size: u64,
    /// The device view, from [`USER_START`].
    pub devices: Arc<MmapRegion>,
    /// The frame view, from [`USER_START`].
    pub frames: Arc<MmapRegion>,
    /// The system area of the guest view.
    pub system: MmapRegion,
    probe: MmapRegion,
    file: Arc<File>,
    /// Empty between two calls of [`Ram::relay`].
    pipe: Mutex<(PipeReader, PipeWriter)>,
    _guest_view: Reservation,
}

/// Ownership of the host addresses from [`SYSTEM_START`], this many bytes long.
struct Reservation(usize);

impl Reservation {
    fn new(end: u64) -> std::result::Result<Self, Error> {
        let len = (end - SYSTEM_START) as usize;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED_NOREPLACE;
        // SAFETY: FIXED_NOREPLACE leaves existing mappings alone.
        match unsafe { mm::mmap_anonymous(SYSTEM_START as _, len, ProtFlags::empty(), flags) } {
            Ok(address) if address as u64 == SYSTEM_START => Ok(Self(len)),
            Ok(_) | Err(Errno::EXIST) => Err(Error::AddressesTaken),
            Err(error) => Err(Error::MemoryUnavailable(error.into())),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: The range is this value's own, and is the last field of `Ram` to be dropped.
        let _ = unsafe { mm::munmap(SYSTEM_START as _, self.0) };
    }
}

impl Ram {
    pub fn new(vm: VmFd, size: u64) -> std::result::Result<Self, Error> {
        Self::map(vm, size, Reservation::new(size + GUARD)?).map_err(Error::MemoryUnavailable)
    }

    fn map(vm: VmFd, size: u64, _guest_view: Reservation) -> io::Result<Self> {
        // Growing a file past the limit would raise SIGXFSZ instead of failing.
        let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
        if limit.is_some_and(|limit| limit < size) {
            return Err(Errno::FBIG.into());
        }
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = Arc::new(File::from(fs::memfd_create("verbring-ram", flags)?));
        file.set_len(size)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        let view = || -> io::Result<_> {
            let offset = FileOffset::from_arc(file.clone(), USER_START);
            let view = MmapRegion::from_file(offset, (size - USER_START) as usize);
            let view = Arc::new(view.map_err(io::Error::other)?);
            advise(&view, 0, view.size(), Advice::LinuxDontDump)?;
            Ok(view)
        };
        let (devices, frames) = (view()?, view()?);

        let (start, len) = (SYSTEM_START as *mut u8, (USER_START - SYSTEM_START) as usize);
        let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED);
        // SAFETY: The range is reserved for as long as `Ram` lives, and is mapped so just below.
        let system = unsafe { MmapRegion::build_raw(start, len, rights, flags) };
        let system = system.map_err(io::Error::other)?;
        let probe = MmapRegion::new((PROBE_TABLES.end - PROBE_TABLES.start) as usize);
        let probe = probe.map_err(io::Error::other)?;
        let (reader, writer) = io::pipe()?;
        fs::fcntl_setfl(&reader, OFlags::NONBLOCK)?;
        let pipe = Mutex::new((reader, writer));
        let ram = Self { vm, size, devices, frames, system, probe, file, pipe, _guest_view };
        ram.restore(&(SYSTEM_START..size))?;
        ram.protect(&(SYSTEM_START..USER_START), READ_WRITE)?;
        Ok(ram)
    }

    fn in_guest_view(&self, range: &Range<u64>) -> (*mut c_void, usize) {
        assert!(SYSTEM_START <= range.start && range.start <= range.end && range.end <= self.size);
        (range.start as _, (range.end - range.start) as usize)
    }

    fn in_device_view(&self, range: &Range<u64>) -> *mut c_void {
        assert!(USER_START <= range.start && range.start <= range.end && range.end <= self.size);
        self.devices.as_ptr().wrapping_add((range.start - USER_START) as usize).cast()
    }

    pub fn protect(&self, range: &Range<u64>, rights: ProtFlags) -> Result<()> {
        let (start, len) = self.in_guest_view(range);
        // SAFETY: The range lies in the guest view.
        unsafe { mm::mprotect(start, len, MprotectFlags::from_bits_retain(rights.bits())) }
    }

    /// Shows `file` in the guest view in place of what was there.
    pub fn overlay(
        &self,
        range: &Range<u64>,
        rights: ProtFlags,
        file: &File,
        offset: u64,
    ) -> Result<()> {
        let (start, len) = self.in_guest_view(range);
        // SAFETY: The range lies in the guest view, and the advice changes no content.
        unsafe {
            mm::mmap(start, len, rights, MapFlags::SHARED | MapFlags::FIXED, file, offset)?;
            mm::madvise(start, len, Advice::LinuxDontDump)
        }
    }

    /// Shows inaccessible RAM in the guest view in place of what was there.
    pub fn restore(&self, range: &Range<u64>) -> Result<()> {
        self.overlay(range, ProtFlags::empty(), &self.file, range.start)
    }

    /// Shows the frames from `first` on at `range`, in the guest view with `rights`.
    pub fn show(&self, range: &Range<u64>, first: u64, rights: ProtFlags) -> Result<()> {
        self.show_in_both(range, rights, MapFlags::SHARED, self.file.as_fd(), first)
    }

    /// Shows `file` at `range`, inaccessible in the guest view. No write reaches the file.
    pub fn show_file(&self, range: &Range<u64>, file: BorrowedFd, offset: u64) -> Result<()> {
        self.show_in_both(range, ProtFlags::empty(), MapFlags::PRIVATE, file, offset)
    }

    fn show_in_both(
        &self,
        range: &Range<u64>,
        rights: ProtFlags,
        kind: MapFlags,
        file: BorrowedFd,
        offset: u64,
    ) -> Result<()> {
        let (start, len) = self.in_guest_view(range);
        let flags = kind | MapFlags::FIXED | MapFlags::NORESERVE;
        for (start, rights) in [(start, rights), (self.in_device_view(range), READ_WRITE)] {
            // SAFETY: The range lies in that view, the device view stays readable and writable
            // throughout, and the advice changes no content.
            unsafe {
                mm::mmap(start, len, rights, flags, file, offset)?;
                mm::madvise(start, len, Advice::LinuxDontDump)?;
            }
        }
        Ok(())
    }

    /// Copies what the device view shows at `range` into the frames of the same address.
    pub fn store(&self, range: &Range<u64>) -> Result<()> {
        self.transfer(range, |rest, len| {
            let (start, frame) = (self.in_device_view(rest), rest.start as i64);
            // SAFETY: The bytes lie in the device view.
            unsafe { libc::pwrite(self.file.as_raw_fd(), start, len, frame) }
        })
        .map(drop)
    }

    /// Frees the frames, which then read as zero.
    pub fn punch(&self, range: &Range<u64>) -> Result<()> {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fs::fallocate(&self.file, mode, range.start, range.end - range.start)
    }

    /// Backs the pages in one step, which is far cheaper than a guest's fault on each.
    pub fn populate(&self, range: &Range<u64>, write: bool) {
        let (start, len) = self.in_guest_view(range);
        // SAFETY: The range lies in the guest view, and the advice changes no content.
        let _ = unsafe { mm::madvise(start, len, populate_advice(write)) };
    }

    /// Reads `file` into `range` until either ends, and returns the address reached.
    pub fn read_file(&self, range: &Range<u64>, file: BorrowedFd, offset: u64) -> Result<u64> {
        self.transfer(range, |rest, len| {
            let position = offset.wrapping_add(rest.start - range.start) as i64;
            // SAFETY: The buffer lies in the guest view.
            unsafe { libc::pread(file.as_raw_fd(), self.in_guest_view(rest).0, len, position) }
        })
    }

    /// Repeats a read or write on what is left of `range`, and returns the address reached.
    fn transfer(
        &self,
        range: &Range<u64>,
        call: impl Fn(&Range<u64>, usize) -> isize,
    ) -> Result<u64> {
        let mut reached = range.start;
        while reached < range.end {
            match call(&(reached..range.end), (range.end - reached) as usize) {
                0 => break,
                -1 => match super::errno(io::Error::last_os_error()) {
                    Errno::INTR => {}
                    error => return Err(error),
                },
                count => reached += count as u64,
            }
        }
        Ok(reached)
    }

    /// Reads the guest view at `address`, and tells whether all of it was there.
    pub fn try_read(&self, address: u64, bytes: &mut [u8]) -> bool {
        let (start, len) = self.in_guest_view(&(address..address + bytes.len() as u64));
        // SAFETY: `bytes` may be written.
        unsafe { self.relay(start, bytes.as_mut_ptr().cast(), len) }
    }

    /// Writes the guest view at `address`, and tells whether all of it was there.
    pub fn try_write(&self, address: u64, bytes: &[u8]) -> bool {
        let (start, len) = self.in_guest_view(&(address..address + bytes.len() as u64));
        // SAFETY: The target lies in the guest view.
        unsafe { self.relay(bytes.as_ptr().cast(), start, len) }
    }

    /// Has the kernel copy, which fails on a missing page where this process would die. It uses a
    /// pipe because a kernel may lack `process_vm_readv`, or a container forbid it.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `to` must be the caller's to write.
    unsafe fn relay(&self, from: *const c_void, to: *mut c_void, len: usize) -> bool {
        let (reader, writer) = &*self.pipe.lock();
        let copied = (0..len).step_by(PIPE_BUF).all(|done| {
            let (from, to) = (from.wrapping_byte_add(done), to.wrapping_byte_add(done));
            let count = PIPE_BUF.min(len - done);
            // SAFETY: The kernel checks both addresses, and the caller answers for the target.
            unsafe {
                libc::write(writer.as_raw_fd(), from, count) == count as isize
                    && libc::read(reader.as_raw_fd(), to, count) == count as isize
            }
        });
        if !copied {
            let _ = rustix::io::read(reader, &mut [0; PIPE_BUF]);
        }
        copied
    }

    /// Gives `range` to KVM as the guest view has it.
    pub fn add_slot(&self, slot: u32, range: &Range<u64>) -> Result<()> {
        let (start, len) = self.in_guest_view(range);
        self.set_slot(slot, range.start, start as u64, len as u64)
    }

    /// Gives KVM a copy of `tables` at [`PROBE_TABLES`].
    pub fn add_probe_slot(&self, slot: u32, tables: &[u8]) -> Result<()> {
        self.probe.as_volatile_slice().write_slice(tables, 0).map_err(|_| Errno::NOMEM)?;
        self.set_slot(slot, PROBE_TABLES.start, self.probe.as_ptr() as u64, tables.len() as u64)
    }

    pub fn remove_slot(&self, slot: u32) -> Result<()> {
        self.set_slot(slot, 0, 0, 0)
    }

    fn set_slot(&self, slot: u32, guest: u64, host: u64, memory_size: u64) -> Result<()> {
        let region = kvm_userspace_memory_region {
            slot,
            flags: 0,
            guest_phys_addr: guest,
            memory_size,
            userspace_addr: host,
        };
        // SAFETY: Slots cover only the guest view and `probe`, which outlive every vCPU.
        unsafe { self.vm.set_user_memory_region(region) }.map_err(from_kvm)
    }
}

fn populate_advice(write: bool) -> Advice {
    if write { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead }
}

/// Backs whole pages of `region`, where the kernel can do so in advance.
pub fn populate_region(region: &MmapRegion, offset: usize, len: usize, write: bool) -> Result<()> {
    match advise(region, offset, len, populate_advice(write)) {
        Err(Errno::INVAL) => Ok(()),
        result => result,
    }
}

fn advise(region: &MmapRegion, offset: usize, len: usize, advice: Advice) -> Result<()> {
    assert!(offset + len <= region.size());
    // SAFETY: The range lies in `region`, and no advice given in this module changes content.
    unsafe { mm::madvise(region.as_ptr().add(offset).cast(), len, advice) }
}
