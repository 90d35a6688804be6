//! Finding the machine's adapters, and telling which of them can serve a guest.

use std::ffi::CStr;
use std::path::PathBuf;
use std::{env, fs, slice};

use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_device, port_state};

use crate::context::{Context, Device};
use crate::library::{Functions, Object, created, functions};
use crate::{operations, providers};

/// The environment variables that must be set in this process before an adapter is opened.
///
/// Without `MLX5_SCATTER_TO_CQE=0`, the mlx5 provider itself copies small messages to the address
/// in a work request. That is a guest address, and must never be used as a host pointer.
pub const ENVIRONMENT: &[(&str, &str)] = &[("MLX5_SCATTER_TO_CQE", "0")];

/// `IBV_TRANSPORT_IB`, which RoCE has too.
const INFINIBAND: i32 = 0;

/// Why an adapter cannot be opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// libibverbs is missing or too old.
    #[error("real adapters need libibverbs from rdma-core 32 or later: {0}")]
    Library(&'static str),
    /// No adapter has the name. Holds those that exist.
    #[error("there is no such adapter")]
    NotFound(Vec<String>),
    /// The adapter cannot serve a guest.
    #[error("{0}")]
    Unfit(&'static str),
    /// One of [`ENVIRONMENT`] is not set.
    #[error("this adapter is safe only with {0}={1} in the environment")]
    Environment(&'static str, &'static str),
    /// A verb failed.
    #[error("{0}: {error}", error = std::io::Error::from_raw_os_error(.1.0))]
    Verb(&'static str, Errno),
}

/// The library's list of devices.
pub struct List {
    verbs: &'static Functions,
    first: Option<Object<Object<ibv_device>>>,
    count: usize,
}

impl List {
    pub fn get() -> Result<Self, Error> {
        let verbs = functions().map_err(Error::Library)?;
        let mut count = 0;
        // SAFETY: the call has no preconditions, and its only argument points to `count`.
        match created(|| unsafe { (verbs.ibv_get_device_list)(&mut count) }) {
            Ok(first) => Ok(Self { verbs, first: Some(first), count: count as usize }),
            // The kernel has no RDMA at all.
            Err(Errno::ENOSYS) => Ok(Self { verbs, first: None, count: 0 }),
            Err(errno) => Err(Error::Verb("ibv_get_device_list", errno)),
        }
    }

    fn entries(&self) -> impl Iterator<Item = (Object<ibv_device>, &ibv_device)> {
        // SAFETY: the list has that many devices, which last as long as it does and do not change.
        let devices =
            self.first.map(|first| unsafe { slice::from_raw_parts(first.as_ptr(), self.count) });
        // SAFETY: each pointer in the list is to a device that lasts as long as the list and does
        // not change.
        devices.into_iter().flatten().map(|device| (*device, unsafe { &*device.as_ptr() }))
    }

    pub fn names(&self) -> Vec<String> {
        let mut names = Vec::from_iter(self.entries().map(|(_, shown)| text(&shown.name)));
        names.sort_unstable();
        names
    }

    /// Opens a device, unless it cannot serve a guest.
    pub fn open(&self, name: &str) -> Result<Context, Error> {
        let found = self.entries().find(|(_, shown)| text(&shown.name) == name);
        let (device, shown) = found.ok_or_else(|| Error::NotFound(self.names()))?;
        if shown.transport_type != INFINIBAND {
            return Err(Error::Unfit("it is neither an InfiniBand nor a RoCE adapter"));
        }
        // SAFETY: the list still holds the device.
        let raw = created(|| unsafe { (self.verbs.ibv_open_device)(device) });
        let raw = raw.map_err(|errno| Error::Verb("ibv_open_device", errno))?;
        let device = Device { verbs: self.verbs, raw };
        let attr = device.query().map_err(|errno| Error::Verb("ibv_query_device", errno))?;
        // SAFETY: the context is open.
        let post_send = unsafe { operations::of(raw) }.0.post_send;
        let provider = providers::find(&providers::name_of(post_send as _), attr.vendor_id);
        let provider = provider.map_err(Error::Unfit)?;
        let is_set = |(name, value): &(&str, &str)| env::var(name).is_ok_and(|set| set == *value);
        if let Some((name, value)) = ENVIRONMENT.iter().find(|setting| !is_set(setting))
            && provider.name == providers::MLX5
        {
            return Err(Error::Environment(name, value));
        }
        Context::new(device, provider, &text(&shown.dev_path))
            .map_err(|errno| Error::Verb("ibv_create_comp_channel", errno))
    }
}

impl Drop for List {
    fn drop(&mut self) {
        if let Some(first) = self.first {
            // SAFETY: a device that was opened outlives its list, and no other is used any more.
            unsafe { (self.verbs.ibv_free_device_list)(first) };
        }
    }
}

fn text(field: &[u8]) -> String {
    CStr::from_bytes_until_nul(field).unwrap_or_default().to_string_lossy().into_owned()
}

/// Whether the kernel shows any verbs device. Asking costs far less than loading the library.
pub fn kernel_has_devices() -> bool {
    // libibverbs heeds this variable too.
    let sysfs = PathBuf::from(env::var_os("SYSFS_PATH").unwrap_or("/sys".into()));
    let entries = fs::read_dir(sysfs.join("class/infiniband_verbs")).into_iter().flatten();
    entries.flatten().any(|entry| entry.file_name().as_encoded_bytes().starts_with(b"uverbs"))
}

pub fn has_active_port(device: &Device) -> bool {
    let ports = device.query().map_or(0, |attr| attr.phys_port_cnt);
    (1..=ports)
        .any(|port| device.query_port(port).is_ok_and(|attr| attr.state == port_state::ACTIVE))
}
