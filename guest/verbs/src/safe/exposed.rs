//! Memory that peers may read and write.

use core::arch::asm;
use core::ops::Deref;
use core::sync::atomic::{AtomicU8, AtomicU64};
use core::{fmt, slice};

use super::{Buffer, Device, Error};
use crate::raw::Mr;

/// Bytes that connected peers may read and write at any time. Dropping it ends that.
///
/// It derefs to atomic bytes, since a plain slice must not change while it is borrowed.
pub struct Exposed {
    /// Fields drop in order, so peers lose the bytes before they are freed.
    region: Mr,
    /// Must not be dereferenced while the region exists.
    buffer: Buffer,
}

/// The address and rkey of a peer's [`Exposed`] bytes. The peer may send it by any means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The first byte to read or write.
    pub address: u64,
    /// The key that allows it.
    pub key: u32,
}

impl Device {
    /// Opens a buffer to the peers of this device's queue pairs.
    pub fn expose(&self, buffer: Buffer) -> Result<Exposed, Error> {
        // SAFETY: peers may write at any time, and `Exposed` accesses the bytes only as atomics.
        let region = unsafe { self.region(buffer.bytes, self.0.remote_rights) }?;
        Ok(Exposed { region, buffer })
    }
}

impl Exposed {
    /// What a peer needs in order to reach the bytes.
    pub fn remote(&self) -> Remote {
        Remote { address: self.as_ptr().addr() as u64, key: self.region.rkey() }
    }

    /// Fills `bytes` from `offset` on. A peer's write that is under way may show in part.
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let source = self.part(offset, bytes.len())?;
        // SAFETY: `part` has checked the length, and `bytes` is borrowed exclusively, so the two do
        // not overlap.
        unsafe { copy(source, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    /// Stores `bytes` from `offset` on. A peer's read that is under way may see them in part.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        let target = self.part(offset, bytes.len())?;
        // SAFETY: `part` has checked the length. Its bytes are atomics, so they may be written
        // through `&self`, and a plain slice cannot overlap them.
        unsafe { copy(bytes.as_ptr(), target, bytes.len()) };
        Ok(())
    }

    fn part(&self, offset: usize, len: usize) -> Result<*mut u8, Error> {
        let part = self.get(offset..).and_then(|rest| rest.get(..len));
        Ok(part.ok_or(Error::OutOfBounds)?.as_ptr().cast_mut().cast())
    }

    /// The bytes as the words that peers' atomic operations work on, without any odd ones at the end.
    /// Whether this side's read-modify-writes are atomic with the peers' depends on the adapter.
    ///
    /// The borrow is exclusive because Rust forbids atomics of two sizes to race on the same memory.
    pub fn words(&mut self) -> Result<&[AtomicU64], Error> {
        let first = Some(self.as_ptr().cast::<AtomicU64>()).filter(|first| first.is_aligned());
        // SAFETY: the words are aligned and lie within the bytes, which nothing else borrows.
        Ok(unsafe { slice::from_raw_parts(first.ok_or(Error::Misaligned)?, self.len() / 8) })
    }

    /// Shuts peers out, and gives the bytes back as a plain buffer.
    pub fn into_buffer(self) -> Buffer {
        drop(self.region);
        self.buffer
    }
}

/// Copies as relaxed atomic loads and stores of each byte would, at the speed of `memcpy`.
///
/// # Safety
///
/// Both must be valid for `len` bytes, and must not overlap.
unsafe fn copy(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: the caller promises that both ranges are valid. The instruction touches nothing else.
    unsafe {
        asm!(
            "rep movsb",
            inout("rsi") source => _,
            inout("rdi") target => _,
            inout("rcx") len => _,
            options(nostack, preserves_flags),
        );
    }
}

impl Deref for Exposed {
    type Target = [AtomicU8];

    fn deref(&self) -> &[AtomicU8] {
        let bytes = self.buffer.bytes;
        // SAFETY: an `AtomicU8` is laid out as a byte, and may change at any time.
        unsafe { slice::from_raw_parts(bytes.as_ptr().cast(), bytes.len()) }
    }
}

impl fmt::Debug for Exposed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exposed").field("len", &self.len()).finish()
    }
}

impl Remote {
    /// The address that lies `bytes` further on. The responder checks that it is within bounds.
    #[must_use]
    pub fn offset(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), ..self }
    }

    /// Its wire format: the address and then the key, both little-endian.
    pub fn to_bytes(self) -> [u8; 12] {
        zerocopy::transmute!([self.address as u32, (self.address >> 32) as u32, self.key])
    }

    /// The reverse of [`Remote::to_bytes`].
    pub fn from_bytes(bytes: [u8; 12]) -> Self {
        let [low, high, key]: [u32; 3] = zerocopy::transmute!(bytes);
        Self { address: u64::from(high) << 32 | u64::from(low), key }
    }
}

impl TryFrom<&[u8]> for Remote {
    type Error = Error;

    fn try_from(bytes: &[u8]) -> Result<Self, Error> {
        bytes.try_into().map(Self::from_bytes).map_err(|_| Error::WrongLength)
    }
}
