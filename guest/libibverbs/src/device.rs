//! Finding and opening the device.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::ffi::{c_char, c_int};
use core::mem::offset_of;
use core::ptr;

use spin::mutex::SpinMutex;
use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_context, ibv_device};
use verbring_guest::{Options, raw};

use crate::object::{Object, last_errno, pointer};
use crate::runner::Runner;
use crate::{cq, qp, unsupported};

const NODE_CA: i32 = 1;
/// Room for a hundred thousand queue pairs. Pages that are not used cost nothing.
const POOL_LEN: usize = 32 << 20;

/// The device, which is never freed: programs go on using it after freeing its list.
#[repr(C)]
pub struct Device {
    shown: ibv_device,
    /// Providers look here for their own table, to tell whether the device is theirs.
    provider: [u64; 16],
    inner: raw::Device,
}

pub type Context = Object<ibv_context, raw::Context>;

fn device() -> Result<&'static Device, Errno> {
    static DEVICE: SpinMutex<Option<&'static Device>> = SpinMutex::new(None);
    let mut device = DEVICE.lock();
    if let Some(device) = *device {
        return Ok(device);
    }
    let mut options = Options::default();
    options.pool_len = POOL_LEN;
    let inner = raw::Device::connect(Arc::new(Runner), options)?;
    let mut shown = ibv_device { node_type: NODE_CA, ..ibv_device::default() };
    shown.name[..inner.name().len()].copy_from_slice(inner.name().as_bytes());
    Ok(device.insert(Box::leak(Box::new(Device { shown, provider: [0; _], inner }))))
}

type List = [Option<&'static Device>; 2];

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut List {
    let found = device();
    if let Some(count) = count {
        *count = found.is_ok().into();
    }
    pointer(|| Ok(Box::into_raw(Box::new([Some(found?), None]))))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(_list: Option<Box<List>>) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: &Device) -> *const c_char {
    device.shown.name.as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(device: &Device) -> u64 {
    device.inner.guid().unwrap_or(0)
}

/// The kernel has no index for this device.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_device: &Device) -> c_int {
    -1
}

/// What the header's inline functions call, by offset in `ibv_context`.
fn operations() -> [u64; 32] {
    let mut table = [0; 32];
    for (offset, function) in [
        (96, cq::poll as *const ()),
        (104, unsupported::operation as _),
        (168, unsupported::operation as _),
        (208, qp::post_send as _),
        (216, qp::post_recv as _),
    ] {
        table[(offset - offset_of!(ibv_context, ops)) / 8] = function.expose_provenance() as u64;
    }
    table
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: Option<&Device>) -> *mut Context {
    pointer(|| {
        let device = device.ok_or(Errno::EINVAL)?;
        let context = device.inner.open()?;
        // SAFETY: the call takes no pointer.
        let async_fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) };
        if async_fd < 0 {
            return Err(last_errno());
        }
        let shown = ibv_context {
            device: ptr::from_ref(device).expose_provenance() as u64,
            ops: operations(),
            cmd_fd: -1,
            async_fd,
            num_comp_vectors: 1,
            ..ibv_context::default()
        };
        Ok(Object::new(shown, context))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut Context) -> c_int {
    // SAFETY: the verb's contract, by which the descriptor is the library's to close.
    unsafe {
        let close = |inner: &raw::Context| {
            inner.destroy().map(|()| _ = libc::close((*(*context).shown.get()).async_fd))
        };
        -c_int::from(Object::destroy(context, close) != 0)
    }
}
