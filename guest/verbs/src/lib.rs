//! RDMA verbs for a unikernel. Posting and polling go through shared rings, and everything else
//! through I/O ports.
//!
//! A kernel supplies a [`Platform`]. [`Device`] then gives reliable connections in safe Rust, whose
//! operations are futures for any executor. [`raw`] has every verb, as in C.
//!
//! ```
//! use verbring_guest::{Device, Options};
//! # let adapter = std::sync::Arc::new(verbring_soft_hca::SoftHca::new()?);
//! # let platform = verbring_inproc::Machine::new(adapter, Default::default())?;
//! # verbring_testing::with_time_limit(|| futures_lite::future::block_on(async {
//!
//! let device = Device::connect(platform, Options::default())?;
//! let (a, b) = (device.queue_pair(16)?, device.queue_pair(16)?);
//! a.connect(b.endpoint())?;
//! b.connect(a.endpoint())?;
//!
//! let incoming = b.receive(device.buffer(4096)?, ..);
//! let mut message = device.buffer(5)?;
//! message.copy_from_slice(b"hello");
//! let (sent, _message) = a.send(message, ..).await;
//! let (received, buffer) = incoming.await;
//! assert_eq!((sent?, &buffer[..received?]), (5, &b"hello"[..]));
//! # Ok::<(), verbring_guest::Error>(()) }).unwrap());
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! An operation owns its buffer until it completes, so this does not compile:
//!
//! ```compile_fail,E0382
//! # fn f(qp: verbring_guest::QueuePair, mut buffer: verbring_guest::Buffer) {
//! let sending = qp.send(buffer, ..);
//! buffer[0] = 1;
//! # }
//! ```
#![no_std]
#![deny(unsafe_code)]

extern crate alloc;

mod direct;
mod exits;
mod handle;
mod host;
#[allow(unsafe_code)]
mod lock;
#[allow(unsafe_code)]
mod platform;
mod queue;
pub mod raw;
#[allow(unsafe_code)]
mod request;
mod rings;
mod safe;

pub use host::{Options, Transport};
pub use platform::{Placement, Platform};
pub use safe::{
    Buffer, Connection, Device, Endpoint, Error, Exposed, Listener, Message, Operation, QueuePair,
    Remote, Request,
};
pub use verbring_abi::entry::Completion;
pub use verbring_abi::ports::Extent;
pub use verbring_abi::{Errno, verbs};
