//! Finding the machine's adapters, and telling which of them can serve a guest.

use std::ffi::CStr;
use std::path::Path;
use std::{env, fs, slice};

use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_device, port_state};

use crate::context::Device;
use crate::library::{Functions, Object, created, functions};

/// The variables that must be set in this process before an adapter is opened.
///
/// Without this one the mlx5 provider copies small messages by hand to the address in a request,
/// which is the guest's and must never be taken for the host's.
pub const ENVIRONMENT: &[(&str, &str)] = &[("MLX5_SCATTER_TO_CQE", "0")];

/// `IBV_TRANSPORT_IB`, which RoCE has too.
const INFINIBAND: i32 = 0;
const MELLANOX: [u32; 2] = [0x02c9, 0x15b3];
const HISILICON: u32 = 0x19e5;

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
        let (verbs, mut count) = (functions().map_err(Error::Library)?, 0);
        // SAFETY: the call needs nothing.
        match created(|| unsafe { (verbs.ibv_get_device_list)(&mut count) }) {
            Ok(first) => Ok(Self { verbs, first: Some(first), count: count as usize }),
            // The kernel has no RDMA at all.
            Err(Errno(libc::ENOSYS)) => Ok(Self { verbs, first: None, count: 0 }),
            Err(errno) => Err(Error::Verb("ibv_get_device_list", errno)),
        }
    }

    fn entries(&self) -> impl Iterator<Item = (Object<ibv_device>, &ibv_device)> {
        // SAFETY: the list has that many devices, which last as long as it does and do not change.
        let devices =
            self.first.map(|first| unsafe { slice::from_raw_parts(first.as_ptr(), self.count) });
        // SAFETY: as above.
        devices.into_iter().flatten().map(|device| (*device, unsafe { &*device.as_ptr() }))
    }

    pub fn names(&self) -> Vec<String> {
        let mut names = Vec::from_iter(self.entries().map(|(_, shown)| text(&shown.name)));
        names.sort_unstable();
        names
    }

    /// Opens a device, and tells its folder in sysfs.
    pub fn open(&self, name: &str) -> Result<(Device, String), Error> {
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
        check_vendor(attr.vendor_id, |name| env::var(name).ok())?;
        Ok((device, text(&shown.dev_path)))
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: a device that was opened outlives its list, and no other is used any more.
        self.first.inspect(|first| unsafe { (self.verbs.ibv_free_device_list)(*first) });
    }
}

fn text(field: &[u8]) -> String {
    CStr::from_bytes_until_nul(field).unwrap_or_default().to_string_lossy().into_owned()
}

/// Refuses a provider that would take a guest's address for a pointer.
fn check_vendor(vendor: u32, variable: impl Fn(&str) -> Option<String>) -> Result<(), Error> {
    let unset = ENVIRONMENT.iter().find(|(name, value)| variable(name).as_deref() != Some(value));
    match unset {
        Some((name, value)) if MELLANOX.contains(&vendor) => Err(Error::Environment(name, value)),
        _ if vendor == HISILICON => Err(Error::Unfit(
            "its provider copies small messages to the address in a request, which is the guest's",
        )),
        _ => Ok(()),
    }
}

/// Whether the kernel shows any verbs device. Asking costs far less than loading the library.
pub fn kernel_has_devices() -> bool {
    let entries = fs::read_dir(Path::new("/sys/class/infiniband_verbs")).into_iter().flatten();
    entries.flatten().any(|entry| entry.file_name().as_encoded_bytes().starts_with(b"uverbs"))
}

pub fn has_active_port(device: &Device) -> bool {
    let ports = device.query().map_or(0, |attr| attr.phys_port_cnt);
    (1..=ports)
        .any(|port| device.query_port(port).is_ok_and(|attr| attr.state == port_state::ACTIVE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_provider_that_would_follow_guest_addresses_is_refused() {
        let verdict = |vendor, value: Option<&str>| {
            check_vendor(vendor, |_| value.map(String::from)).map_err(|error| error.to_string())
        };
        for value in [None, Some("1"), Some("")] {
            assert!(verdict(0x02c9, value).unwrap_err().contains("MLX5_SCATTER_TO_CQE=0"));
        }
        assert!(verdict(HISILICON, Some("0")).is_err());
        assert_eq!([verdict(0x02c9, Some("0")), verdict(0xff_ffff, None)], [Ok(()), Ok(())]);
    }
}
