//! The C interface of libibverbs, for verbring guests.
//!
//! Nothing links to this crate in Rust. With `standalone/lib.rs`, the command line's build script
//! makes `libibverbs.so.1` of it, and with the feature `unikernel` also `libverbring.a`. The contract
//! of each function is its manual page, and "the verb's contract" in a safety argument means that the
//! caller keeps to it.
#![no_std]

extern crate alloc;

mod addresses;
mod buffers;
mod context;
mod cq;
mod device;
mod ethernet;
mod events;
mod lookups;
mod marshalling;
mod memory;
mod mutex;
mod object;
mod qp;
mod qp_init;
mod queries;
#[cfg(not(feature = "unikernel"))]
mod spare;
mod srq;
#[cfg(not(feature = "unikernel"))]
mod sysfs;
#[doc(hidden)]
pub mod system;
mod ucx;
mod unsupported;
mod windows;
mod work;
