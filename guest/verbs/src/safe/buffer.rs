//! Registered memory, which belongs either to the program or to the adapter.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::fmt;
use core::ops::{Bound, Deref, DerefMut, RangeBounds};
use core::ptr::NonNull;

use verbring_abi::verbs::{access, ibv_sge};

use super::{Device, Error};
use crate::platform::{Placement, Shared};
use crate::raw::Mr;

/// Fields drop in order, so the adapter lets go of the bytes before they are freed.
struct Registered {
    region: Mr,
    _owner: Box<dyn Send + Sync>,
}

/// Bytes that operations can use. It derefs to them.
///
/// An operation takes the buffer and gives it back when it resolves. So a buffer can be neither
/// touched nor freed while the adapter has it. Peers cannot reach it.
pub struct Buffer {
    /// Shared with the buffers that were split from the same one.
    memory: Arc<Registered>,
    pub(super) bytes: NonNull<[u8]>,
}

// SAFETY: only this value can reach the bytes, as with a `Box<[u8]>`.
unsafe impl Send for Buffer {}
// SAFETY: a shared reference can only read the bytes.
unsafe impl Sync for Buffer {}

/// Owns a boxed value whose bytes a `Buffer` points to. It is not a `Box`, because moving one
/// asserts exclusive access, which would invalidate that pointer.
struct Keeper<M>(NonNull<M>);

// SAFETY: all that its owner can do is drop `M`, and `M` may be sent to another thread.
unsafe impl<M: Send> Send for Keeper<M> {}
// SAFETY: a shared reference gives no access to `M`.
unsafe impl<M> Sync for Keeper<M> {}

impl<M> Drop for Keeper<M> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a `Box`, and the last `Buffer` that pointed into it is gone.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl Device {
    /// `len` zeroed bytes from the [`Platform`](crate::Platform), aligned to 128. They need not be
    /// physically contiguous.
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        let placement = Placement { scattered: true, ..Placement::default() };
        let memory = Shared::new(&self.0.pd.host().platform, len.max(1), placement)?;
        self.adopt(NonNull::slice_from_raw_parts(memory.start(), len), Box::new(memory))
    }

    /// Makes a buffer of memory that the program has, such as a `Vec<u8>` or a `&'static mut [u8]`.
    pub fn register<M: AsMut<[u8]> + Send + 'static>(&self, memory: M) -> Result<Buffer, Error> {
        let mut keeper = Keeper(NonNull::from(Box::leak(Box::new(memory))));
        // SAFETY: the keeper does not touch the memory until it is dropped, which is after the last
        // use of `bytes`.
        let bytes = NonNull::from(unsafe { keeper.0.as_mut() }.as_mut());
        self.adopt(bytes, Box::new(keeper))
    }

    /// `_owner` must keep the bytes allocated, and nothing but the result may access them.
    fn adopt(&self, bytes: NonNull<[u8]>, _owner: Box<dyn Send + Sync>) -> Result<Buffer, Error> {
        // SAFETY: without remote rights the adapter touches bytes only while an operation holds them.
        let region = unsafe { self.region(bytes, 0) }?;
        Ok(Buffer { memory: Arc::new(Registered { region, _owner }), bytes })
    }

    /// Registers `bytes` under their own address.
    ///
    /// # Safety
    ///
    /// As for [`Pd::reg_mr`](crate::raw::Pd::reg_mr).
    pub(super) unsafe fn region(&self, bytes: NonNull<[u8]>, rights: u32) -> Result<Mr, Error> {
        let start = bytes.cast::<u8>().as_ptr();
        let rights = rights | access::LOCAL_WRITE;
        // SAFETY: the caller promises what `reg_mr` requires.
        Ok(unsafe { self.0.pd.reg_mr(start, bytes.len(), start.addr() as u64, rights) }?)
    }
}

impl Buffer {
    /// Keeps the first `at` bytes, and returns the rest as a buffer of its own. That calls no verb,
    /// so one memory region can serve many operations at once. The region is deregistered when its
    /// last part is dropped.
    pub fn split_off(&mut self, at: usize) -> Result<Self, Error> {
        let start = self.bytes.cast::<u8>();
        let rest = self.len().checked_sub(at).ok_or(Error::OutOfBounds)?;
        self.bytes = NonNull::slice_from_raw_parts(start, at);
        // SAFETY: `at` lies within the bytes, or at their end.
        let bytes = NonNull::slice_from_raw_parts(unsafe { start.add(at) }, rest);
        Ok(Self { memory: self.memory.clone(), bytes })
    }

    /// The reverse of [`Buffer::split_off`]. It gives `rest` back unless that was split from the
    /// same buffer and begins where this one ends.
    pub fn unsplit(&mut self, rest: Self) -> Result<(), Self> {
        if !Arc::ptr_eq(&self.memory, &rest.memory) || self.as_ptr_range().end != rest.as_ptr() {
            return Err(rest);
        }
        self.bytes = NonNull::slice_from_raw_parts(self.bytes.cast(), self.len() + rest.len());
        Ok(())
    }

    pub(super) fn sge(&self, range: impl RangeBounds<usize>) -> Result<ibv_sge, Error> {
        let range: (Bound<usize>, _) = (range.start_bound().cloned(), range.end_bound().cloned());
        let part = self.get(range).ok_or(Error::OutOfBounds)?;
        let length = part.len().try_into().map_err(|_| Error::OutOfBounds)?;
        Ok(ibv_sge { addr: part.as_ptr().addr() as u64, length, lkey: self.memory.region.lkey() })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are this buffer's, and neither an operation nor an `Exposed` holds it.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { self.bytes.as_mut() }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len()).finish()
    }
}
