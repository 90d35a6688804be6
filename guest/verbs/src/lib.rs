//! RDMA verbs for a unikernel. Posting and polling go through shared rings, and everything else
//! through I/O ports. A kernel supplies a [`Platform`] and then calls [`raw::Device::connect`].
#![no_std]
#![deny(unsafe_code)]

extern crate alloc;

mod exits;
mod handle;
mod link;
#[allow(unsafe_code)]
mod lock;
#[allow(unsafe_code)]
mod platform;
mod queue;
pub mod raw;
#[allow(unsafe_code)]
mod request;
mod rings;

pub use link::{Options, Transport};
pub use platform::{Placement, Platform};
pub use verbring_abi::entry::Completion;
pub use verbring_abi::ports::Extent;
pub use verbring_abi::{Errno, verbs};
