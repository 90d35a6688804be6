//! The C interface of libibverbs, for verbring guests.
//!
//! No Rust code links to this crate. The `verbring` command's build script compiles it, with
//! `standalone/lib.rs`, into `libibverbs.so.1`, and with the feature `unikernel` into
//! `libverbring.a`.
//!
//! Each function's contract is its libibverbs manual page. In a safety comment, "the verb's
//! contract" means that the C caller keeps to that page: its pointers are valid, its objects are
//! live, and it makes calls in the required order.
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
