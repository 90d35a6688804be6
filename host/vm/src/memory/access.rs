//! The runner's and the devices' checked access to guest memory.

use std::ffi::CString;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;

use rustix::io::{Errno, Result};
use rustix::mm::ProtFlags;
use vm_memory::{Bytes, VolatileMemory};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Memory;
use super::layout::{PAGE, SYSTEM_START};
use super::space::{Area, Origin};

/// The `len` bytes at `address`, unless they wrap around.
pub fn bytes_at(address: u64, len: u64) -> Result<Range<u64>> {
    Ok(address..address.checked_add(len).ok_or(Errno::FAULT)?)
}

impl Memory {
    /// Checks a pointer that is going to the host kernel: it must be null, or lie among the guest's
    /// addresses. That is enough, because the kernel refuses pages that the program could not touch.
    /// A string or structure that runs off the end of those addresses meets unmapped space.
    pub fn check(&self, address: u64, len: u64) -> Result<u64> {
        let inside = self.host.is_usable(&bytes_at(address, len.max(1))?);
        if inside || address == 0 { Ok(address) } else { Err(Errno::FAULT) }
    }

    /// Whether the program can read `len` bytes at `address` and, if `write`, write them.
    pub fn allows(&self, address: u64, len: u64, write: bool) -> bool {
        bytes_at(address, len).is_ok_and(|bytes| self.space.read().allows(&bytes, write))
    }

    /// The program's rights at `address`, if it is mapped.
    pub fn rights(&self, address: u64) -> Option<ProtFlags> {
        self.space.read().area(address).map(|(_, area)| area.rights)
    }

    /// Whether any of `len` bytes at `address` lies in a `MAP_PRIVATE` mapping.
    pub fn is_private(&self, address: u64, len: u64) -> bool {
        let bytes = address..address.saturating_add(len);
        self.space.read().parts(&bytes).any(|(_, area)| !area.is_shared())
    }

    /// Calls `copy` for each part of a buffer, with its area, its address and its place in the buffer.
    fn access(
        &self,
        address: u64,
        len: usize,
        write: bool,
        mut copy: impl FnMut(&Area, u64, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let bytes = bytes_at(address, len as u64)?;
        let space = self.space.read();
        if !space.allows(&bytes, write) {
            return Err(Errno::FAULT);
        }
        for (part, area) in space.parts(&bytes) {
            copy(area, part.start, (part.start - address) as usize..(part.end - address) as usize)?;
        }
        Ok(())
    }

    /// Reads from one readable area, while the caller holds the lock on `space`.
    pub(super) fn read_part(&self, area: &Area, address: u64, bytes: &mut [u8]) -> Result<()> {
        match area.origin {
            Origin::File { .. } => {
                self.own_memory.read_exact_at(bytes, address).map_err(|_| Errno::FAULT)?
            }
            _ => self.host.read(address, bytes),
        }
        Ok(())
    }

    pub fn read_bytes(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.access(address, bytes.len(), false, |area, address, place| {
            self.read_part(area, address, &mut bytes[place])
        })
    }

    pub fn write_bytes(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.access(address, bytes.len(), true, |area, address, place| {
            let bytes = &bytes[place];
            match area.origin {
                Origin::File { .. } => {
                    self.own_memory.write_all_at(bytes, address).map_err(|_| Errno::FAULT)?
                }
                _ => self.host.write(address, bytes),
            }
            Ok(())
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

    /// Reads a string, and fails with ENAMETOOLONG if it needs more than `limit` bytes.
    pub fn read_string(&self, mut address: u64, limit: usize) -> Result<CString> {
        let mut string = Vec::new();
        while string.len() < limit {
            let chunk = &mut [0; 256][..(PAGE - address % PAGE).min(256) as usize];
            self.read_bytes(address, chunk)?;
            let end = chunk.iter().position(|byte| *byte == 0);
            string.extend_from_slice(&chunk[..end.unwrap_or(chunk.len())]);
            if end.is_some() && string.len() < limit {
                return CString::new(string).map_err(|_| Errno::INVAL);
            }
            address += chunk.len() as u64;
        }
        Err(Errno::NAMETOOLONG)
    }

    pub fn read_path(&self, address: u64) -> Result<CString> {
        self.read_string(address, libc::PATH_MAX as usize)
    }

    pub fn write_system(&self, address: u64, bytes: &[u8]) {
        let system = self.host.system.as_volatile_slice();
        system.write_slice(bytes, (address - SYSTEM_START) as usize).expect("a system address");
    }

    pub fn system_word(&self, address: u64) -> &AtomicU64 {
        let offset = (address - SYSTEM_START) as usize;
        self.host.system.get_atomic_ref(offset).expect("a system address")
    }
}
