//! Opening KVM, telling which kind it is, and reading its errors.

use std::io;
use std::path::Path;

use kvm_ioctls::Kvm;
use rustix::io::Errno;

use crate::Error;

pub fn open() -> Result<Kvm, Error> {
    Kvm::new().map_err(|error| explain(error.into()))
}

fn explain(error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) => Error::KvmForbidden(error),
        Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => Error::NoKvm(error),
        _ => Error::Host("open /dev/kvm", error),
    }
}

pub fn from_kvm(error: kvm_ioctls::Error) -> Errno {
    Errno::from_raw_os_error(error.errno())
}

/// Opens `/dev/kvm` and names what is behind it: `PVM`, `Intel VT-x`, `AMD-V` or `unknown`.
pub fn backend() -> Result<String, Error> {
    open()?;
    let modules = [("kvm_pvm", "PVM"), ("kvm_intel", "Intel VT-x"), ("kvm_amd", "AMD-V")];
    let loaded = modules.iter().find(|(module, _)| Path::new("/sys/module").join(module).exists());
    Ok(loaded.map_or("unknown", |(_, name)| name).to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_and_a_forbidden_device_have_their_own_remedies() {
        for (code, remedy) in [(libc::ENOENT, "load the kvm module"), (libc::EACCES, "group")] {
            let error = explain(io::Error::from_raw_os_error(code));
            assert!(error.to_string().contains(remedy), "{error}");
            assert_eq!(error.exit_status(), 125);
        }
    }
}
