//! RDMA verbs for an application on the Hermit unikernel, or under `verbring run`.
//!
//! This crate re-exports all of `verbring-guest`, and adds a [`Platform`] for each of those two
//! environments. So the same program builds for both, and needs no unsafe code.
//!
//! ```no_run
//! let device = verbring_app::connect()?;
//! let (a, b) = (device.queue_pair(16)?, device.queue_pair(16)?);
//! a.connect(b.endpoint())?;
//! b.connect(a.endpoint())?;
//!
//! let incoming = b.receive(device.buffer(4096)?, ..);
//! device.block_on(a.send(device.register(*b"hello")?, ..)).0?;
//! let (len, buffer) = device.block_on(incoming);
//! assert_eq!(&buffer[..len?], b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![deny(unsafe_code)]

#[cfg(any(target_os = "hermit", clippy))]
#[cfg_attr(clippy, allow(dead_code, reason = "it is linted on Linux"))]
#[allow(unsafe_code)]
mod hermit;
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod runner;

use std::io;
use std::sync::Arc;

pub use verbring_guest::*;

/// Connects to the host and opens the adapter's first port. A program can connect only once, so
/// clone the result to share it.
pub fn connect() -> io::Result<Device> {
    Device::connect(platform()?, Options::default()).map_err(|error| match error {
        Error::Refused(Errno::ENODEV) => {
            io::Error::other("this VM has no verbs device; start uhyve with --verbs")
        }
        Error::Refused(Errno::EBUSY) => {
            io::Error::other("this program has connected to the verbs device already")
        }
        other => io::Error::other(other),
    })
}

/// The [`Platform`] for Hermit. Use it to call [`Device::connect`] with other options, or for the
/// [`raw`] interface.
#[cfg(target_os = "hermit")]
pub fn platform() -> io::Result<Arc<dyn Platform>> {
    Ok(Arc::new(hermit::Hermit(std::time::Instant::now())))
}

/// The [`Platform`] for `verbring run`. Use it to call [`Device::connect`] with other options, or
/// for the [`raw`] interface. It fails outside a guest, where writing to a port would kill the
/// process.
#[cfg(target_os = "linux")]
pub fn platform() -> io::Result<Arc<dyn Platform>> {
    // This file exists only for a guest of `verbring run`.
    match std::fs::File::open("/dev/infiniband/verbring0") {
        Ok(_) => Ok(Arc::new(runner::Runner)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Err(io::Error::other("this program is not in a guest; start it with `verbring run`"))
        }
        Err(error) => Err(error),
    }
}

#[test]
fn outside_a_guest_it_says_how_to_start() {
    let error = connect().err().expect("no device");
    assert!(error.to_string().contains("start it with `verbring run`"), "{error}");
}
