//! Buffers that the library allocates, and `ibv_reg_mr_ex`, which can register them.

use alloc::alloc::{Layout, alloc_zeroed, dealloc};
use alloc::boxed::Box;
use core::ffi::{c_int, c_uint, c_void};
use core::mem::MaybeUninit;

use verbring_abi::Errno;

use crate::memory::{Mr, Pd, ibv_reg_mr_iova2};
use crate::object::{minus_one, pointer};

const PAGE: usize = 4096;

/// `struct ibv_buf`, which programs cannot look into.
struct Buffer {
    pd: u64,
    start: *mut u8,
    layout: Layout,
}

impl Buffer {
    fn check_range(&self, pd: &Pd, start: *mut c_void, len: usize) -> Result<(), Errno> {
        let end = start.addr().checked_sub(self.start.addr()).and_then(|at| at.checked_add(len));
        let inside = end.is_some_and(|end| end <= self.layout.size());
        if inside && pd.address() == self.pd { Ok(()) } else { Err(Errno::EINVAL) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `ibv_alloc_buf` got the memory with this layout.
        unsafe { dealloc(self.start, self.layout) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_buf(pd: &Pd, len: usize, handle: &mut MaybeUninit<Box<Buffer>>) -> *mut u8 {
    pointer(|| {
        if len == 0 {
            return Err(Errno::EINVAL);
        }
        let layout = Layout::from_size_align(len, PAGE).map_err(|_| Errno::ENOMEM)?;
        // SAFETY: the size is not zero.
        let start = unsafe { alloc_zeroed(layout) };
        if start.is_null() {
            return Err(Errno::ENOMEM);
        }
        handle.write(Box::new(Buffer { pd: pd.address(), start, layout }));
        Ok(start)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_buf(_buffer: Option<Box<Buffer>>) {}

/// No buffer is backed by a dma-buf.
#[unsafe(no_mangle)]
extern "C" fn ibv_export_buf_dmabuf_fd(_buffer: &Buffer) -> c_int {
    minus_one(Err(Errno::ENODATA))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_buf_mr(
    pd: &Pd,
    buffer: &Buffer,
    start: *mut c_void,
    len: usize,
    access: c_uint,
) -> *mut Mr {
    pointer(|| {
        buffer.check_range(pd, start, len)?;
        // SAFETY: the range lies in the buffer, which by the verb's contract outlives the region.
        Ok(unsafe { ibv_reg_mr_iova2(pd, start, len, start as u64, access) })
    })
}

/// `struct ibv_mr_init_attr`. In older headers it ends before `buf`.
#[repr(C)]
struct RegionAttributes {
    length: usize,
    access: c_uint,
    comp_mask: u64,
    iova: u64,
    addr: *mut c_void,
    fd: c_int,
    fd_offset: u64,
    dmah: *mut c_void,
    buf: *const Buffer,
}

mod mask {
    pub const IOVA: u64 = 1 << 0;
    pub const ADDR: u64 = 1 << 1;
    pub const FD: u64 = 1 << 2;
    pub const FD_OFFSET: u64 = 1 << 3;
    pub const BUF: u64 = 1 << 5;
}

fn check_mask(given: u64) -> Result<(), Errno> {
    // The memory is either at an address or at an offset in a dma-buf, never both.
    let source = given & (mask::ADDR | mask::FD | mask::FD_OFFSET);
    let is_dma_buf = source == mask::FD | mask::FD_OFFSET && given & mask::BUF == 0;
    if source != mask::ADDR && !is_dma_buf {
        return Err(Errno::EINVAL);
    }
    if given & !(mask::IOVA | mask::ADDR | mask::BUF) != 0 {
        return Err(Errno::EOPNOTSUPP);
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_ex(pd: &Pd, attr: *const RegionAttributes) -> *mut Mr {
    // SAFETY: the verb's contract. An optional field is read only if the mask names it.
    pointer(|| unsafe {
        let given = (*attr).comp_mask;
        check_mask(given)?;
        let start = (*attr).addr;
        let len = (*attr).length;
        if given & mask::BUF != 0 {
            (*attr).buf.as_ref().ok_or(Errno::EINVAL)?.check_range(pd, start, len)?;
        }
        let iova = if given & mask::IOVA != 0 { (*attr).iova } else { start as u64 };
        Ok(ibv_reg_mr_iova2(pd, start, len, iova, (*attr).access))
    })
}
