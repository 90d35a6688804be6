//! What the library needs from the kernel that it runs in.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ptr::NonNull;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use verbring_abi::ports::{Extent, PAGE};
use verbring_abi::{Errno, Held, Line};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The services of a guest kernel.
///
/// # Safety
///
/// The host reads and writes guest memory at the addresses that these methods return, so each must
/// do exactly what its documentation says.
pub unsafe trait Platform: Send + Sync {
    /// Executes a 32-bit `out`. The host may read and write any guest memory meanwhile.
    ///
    /// # Safety
    ///
    /// The value may be the address of an argument block. The host then writes to the block and to
    /// whatever it points to, so the caller must be allowed to write to all of that memory.
    unsafe fn write_port(&self, port: u16, value: u32);

    /// Returns `len` zeroed bytes that are aligned to 128 and, unless `placement` says otherwise,
    /// physically contiguous.
    fn allocate(&self, len: usize, placement: Placement) -> Option<NonNull<u8>>;

    /// Gives memory back.
    ///
    /// # Safety
    ///
    /// `start` and `len` must be those of one [`Platform::allocate`], and no longer be used.
    unsafe fn free(&self, start: NonNull<u8>, len: usize);

    /// The guest-physical address of `address`, and how many of the `len` bytes from there are
    /// known to be physically contiguous, such as the rest of a page. The memory must not move
    /// while it is allocated or registered.
    fn translate(&self, address: usize, len: usize) -> Option<Extent>;

    /// Called while this thread waits for another, which may hold a lock that this one needs. A
    /// kernel that preempts by priority must let that thread run, whatever its priority.
    fn relax(&self) {}

    /// The time since any fixed moment, if the kernel has a clock. Only time-outs need one.
    fn now(&self) -> Option<Duration> {
        None
    }

    /// A flag that is set only while no two threads can run at once or preempt each other. The only
    /// thread must clear it before it starts a second. Locks are cheaper while it is set.
    fn alone(&self) -> &'static AtomicBool {
        static NEVER: AtomicBool = AtomicBool::new(false);
        &NEVER
    }
}

/// What else an allocation needs.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Placement {
    /// It must end below the guest-physical address 16 TiB. Prefer memory below 4 GiB if the kernel
    /// has any, since a host of release 0.1.0 can reach an argument block only there.
    pub low: bool,
    /// A hint: most of it may never be touched.
    pub sparse: bool,
    /// It need not be physically contiguous.
    pub scattered: bool,
}

/// Where a buffer lies in physical memory, in as few pieces as possible.
pub(crate) fn extents(
    platform: &dyn Platform,
    mut address: usize,
    len: usize,
) -> Result<Vec<Extent>, Errno> {
    let end = address.checked_add(len).ok_or(Errno::EINVAL)?;
    let mut extents: Vec<Extent> = Vec::new();
    while address < end {
        let found = platform.translate(address, end - address).filter(|extent| extent.len > 0);
        let mut extent = found.ok_or(Errno::EFAULT)?;
        extent.len = extent.len.min((end - address) as u64);
        address += extent.len as usize;
        match extents.last_mut() {
            Some(last) if last.address + last.len == extent.address => last.len += extent.len,
            _ => extents.push(extent),
        }
    }
    Ok(extents)
}

/// An allocation that is shared with the host.
pub(crate) struct Shared {
    start: NonNull<u8>,
    pub len: usize,
    /// The guest-physical address, or zero for memory that may be scattered.
    pub physical: u64,
    platform: Arc<dyn Platform>,
    is_leaked: AtomicBool,
}

// SAFETY: the memory belongs to no thread, and writing to it takes `&mut self` or atomics.
unsafe impl Send for Shared {}
// SAFETY: through `&self` the memory is only read, or accessed atomically.
unsafe impl Sync for Shared {}

impl Shared {
    pub fn new(
        platform: &Arc<dyn Platform>,
        len: usize,
        placement: Placement,
    ) -> Result<Self, Errno> {
        let start = platform.allocate(len, placement).ok_or(Errno::ENOMEM)?;
        let is_leaked = AtomicBool::new(false);
        let mut shared = Self { start, len, physical: 0, platform: platform.clone(), is_leaked };
        if placement.scattered {
            return Ok(shared);
        }
        let limit = if placement.low { PAGE << 32 } else { u64::MAX };
        shared.physical = match extents(&**platform, start.as_ptr().expose_provenance(), len)?[..] {
            [only] if only.address <= limit - len as u64 => only.address,
            _ => return Err(Errno::EFAULT),
        };
        Ok(shared)
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// Keeps the memory from ever being freed, because the host may go on using it.
    pub fn keep_for_good(&self) {
        self.is_leaked.store(true, Relaxed);
    }

    /// The memory as cache lines.
    pub fn lines(self: Arc<Self>) -> Held<[Line]> {
        // SAFETY: the platform has aligned the memory, which is freed only when `shared` is dropped.
        // A `Line` consists of atomics, so any content is valid and the host may change it.
        Held::new(self, |shared| unsafe {
            core::slice::from_raw_parts(
                shared.start.as_ptr().cast(),
                shared.len / size_of::<Line>(),
            )
        })
    }

    /// Reads what the host left at `offset`. Panics if that is out of bounds.
    pub fn read<T: FromBytes>(&self, offset: usize) -> T {
        assert!(offset <= self.len && size_of::<T>() <= self.len - offset);
        // SAFETY: the bytes are in bounds, and `FromBytes` makes any bit pattern a valid `T`.
        unsafe { self.start.add(offset).cast::<T>().read_unaligned() }
    }

    /// Panics if `value` does not fit at `offset`.
    pub fn write<T: IntoBytes + Immutable + ?Sized>(&mut self, offset: usize, value: &T) {
        let bytes = value.as_bytes();
        assert!(offset <= self.len && bytes.len() <= self.len - offset);
        // SAFETY: the target is in bounds, and `&mut self` keeps `value` from lying in it.
        unsafe {
            self.start.add(offset).as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.is_leaked.load(Relaxed) {
            // SAFETY: `start` and `len` are those that `new` allocated, and no view outlives `self`.
            unsafe { self.platform.free(self.start, self.len) }
        }
    }
}
