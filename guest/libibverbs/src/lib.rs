//! The C interface of libibverbs, for guests of `verbring run`.
//!
//! Nothing links to this crate in Rust. The command line's build script makes `libibverbs.so.1` of
//! it, with `standalone/lib.rs` and `libibverbs.map`. The contract of each function is its manual
//! page, and "the verb's contract" in a safety argument means that the caller keeps to it.
#![no_std]

extern crate alloc;

mod addresses;
mod context;
mod cq;
mod device;
mod ethernet;
mod events;
mod lookups;
mod memory;
mod mutex;
mod object;
mod providers;
mod qp;
mod qp_init;
mod queries;
mod runner;
#[doc(hidden)]
pub mod runtime;
mod srq;
mod unsupported;
mod windows;
mod work;
