//! Registered memory, which belongs either to the program or to the adapter.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::ops::{Bound, Deref, DerefMut, RangeBounds};
use core::ptr::NonNull;
use core::sync::atomic::AtomicU8;
use core::{fmt, slice};

use verbring_abi::verbs::{access, ibv_sge};

use super::{Device, Error};
use crate::raw::Mr;

/// Fields drop in order, so the adapter lets go of the bytes before they are freed.
struct Registered {
    region: Mr,
    start: NonNull<u8>,
    len: usize,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: the bytes are this value's alone, like a box's.
unsafe impl Send for Registered {}
// SAFETY: as above.
unsafe impl Sync for Registered {}

/// Bytes that operations can use. It derefs to them.
///
/// An operation takes the buffer and gives it back when it is over. So a buffer can be neither
/// touched nor freed while the adapter has it. Peers cannot reach it.
pub struct Buffer(Registered);

/// Bytes that connected peers may read and write at any time. Dropping it ends that.
pub struct Exposed(Registered);

/// Where a peer has [`Exposed`] bytes. Take it there by any means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The first byte to read or write. Add to it to reach others.
    pub address: u64,
    /// The key that allows it.
    pub key: u32,
}

/// Keeps memory that is reached only through a pointer. Moving a box would claim its bytes anew.
struct Keeper<M>(NonNull<M>);

// SAFETY: it can only be dropped, which is a use of `M` on one thread.
unsafe impl<M: Send> Send for Keeper<M> {}
// SAFETY: a reference to it allows nothing.
unsafe impl<M> Sync for Keeper<M> {}

impl<M> Drop for Keeper<M> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and the loan of its bytes has ended.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl Device {
    /// `len` zeroed bytes from the [`Platform`](crate::Platform).
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        let memory = self.0.pd.link().allocate(len.max(1))?;
        self.adopt(memory.start(), len, Arc::new(memory), 0).map(Buffer)
    }

    /// Makes a buffer of memory that need not be physically contiguous, such as a `Vec<u8>` or a
    /// `&'static mut [u8]`.
    pub fn register<M: AsMut<[u8]> + Send + 'static>(&self, memory: M) -> Result<Buffer, Error> {
        let mut keeper = Keeper(NonNull::from(Box::leak(Box::new(memory))));
        // SAFETY: the keeper does not touch the memory until it is dropped, which ends this loan.
        let bytes = NonNull::from(unsafe { keeper.0.as_mut() }.as_mut());
        self.adopt(bytes.cast(), bytes.len(), Arc::new(keeper), 0).map(Buffer)
    }

    /// Opens a buffer to the peers of this device's queue pairs.
    pub fn expose(&self, Buffer(memory): Buffer) -> Result<Exposed, Error> {
        let rights = access::REMOTE_READ | access::REMOTE_WRITE;
        self.adopt(memory.start, memory.len, memory._owner, rights).map(Exposed)
    }

    /// `_owner` must keep the `len` bytes at `start`, for the result's use alone.
    fn adopt(
        &self,
        start: NonNull<u8>,
        len: usize,
        _owner: Arc<dyn Send + Sync>,
        rights: u32,
    ) -> Result<Registered, Error> {
        let (address, rights) = (start.addr().get() as u64, rights | access::LOCAL_WRITE);
        // SAFETY: the adapter touches a buffer only while an operation holds it, and exposed bytes
        // are only seen as atomics.
        let region = unsafe { self.0.pd.reg_mr(start.as_ptr(), len, address, rights) }?;
        Ok(Registered { region, start, len, _owner })
    }
}

impl Buffer {
    pub(super) fn sge(&self, range: impl RangeBounds<usize>) -> Result<ibv_sge, Error> {
        let range: (Bound<usize>, _) = (range.start_bound().cloned(), range.end_bound().cloned());
        let part = self.get(range).ok_or(Error::OutOfBounds)?;
        let length = part.len().try_into().map_err(|_| Error::OutOfBounds)?;
        Ok(ibv_sge { addr: part.as_ptr().addr() as u64, length, lkey: self.0.region.lkey() })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are this buffer's, and no operation holds it.
        unsafe { slice::from_raw_parts(self.0.start.as_ptr(), self.0.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.0.start.as_ptr(), self.0.len) }
    }
}

impl Exposed {
    /// What a peer needs in order to reach the bytes.
    pub fn remote(&self) -> Remote {
        Remote { address: self.0.start.addr().get() as u64, key: self.0.region.rkey() }
    }
}

impl Deref for Exposed {
    type Target = [AtomicU8];

    fn deref(&self) -> &[AtomicU8] {
        // SAFETY: an `AtomicU8` is laid out as a byte, and may change at any time.
        unsafe { slice::from_raw_parts(self.0.start.as_ptr().cast(), self.0.len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len()).finish()
    }
}

impl fmt::Debug for Exposed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exposed").field("len", &self.len()).finish()
    }
}
