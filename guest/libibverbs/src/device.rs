//! Finding the device.

use alloc::boxed::Box;
use core::ffi::{c_char, c_int};

use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_device, node_type};
use verbring_guest::raw;

use crate::mutex::Mutex;
use crate::object::pointer;
use crate::system;

/// The file in `/dev/infiniband` that `verbring run` presents for the device.
const DEVICE_FILE: &[u8] = b"verbring0";

/// The device, which is never freed: programs go on using it after freeing its list.
#[repr(C)]
pub struct Device {
    shown: ibv_device,
    /// Providers look here for their own table, to tell whether the device is theirs.
    provider: [u64; 16],
    pub raw: raw::Device,
}

fn device() -> Result<&'static Device, Errno> {
    static DEVICE: Mutex<Option<&'static Device>> = Mutex::new(None);
    let mut device = DEVICE.lock();
    if let Some(device) = *device {
        return Ok(device);
    }
    let raw = system::connect()?;
    let mut shown = ibv_device { node_type: node_type::CA as i32, ..ibv_device::default() };
    shown.name[..raw.name().len()].copy_from_slice(raw.name().as_bytes());
    shown.dev_name[..DEVICE_FILE.len()].copy_from_slice(DEVICE_FILE);
    Ok(device.insert(Box::leak(Box::new(Device { shown, provider: [0; _], raw }))))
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
    device.raw.guid().unwrap_or(0)
}

/// The kernel has no index for this device.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_device: &Device) -> c_int {
    -1
}
