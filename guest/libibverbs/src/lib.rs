//! The C interface of libibverbs, for guests of `verbring run`.
//!
//! Nothing links to this crate in Rust. The command line's build script makes `libibverbs.so.1` of
//! it, with `standalone/lib.rs` and `libibverbs.map`. The contract of each function is its manual
//! page, and "the verb's contract" in a safety argument means that the caller keeps to it.
#![no_std]

extern crate alloc;

mod cq;
mod device;
mod lookups;
mod memory;
mod object;
mod providers;
mod qp;
mod queries;
mod runner;
#[doc(hidden)]
pub mod runtime;
mod unsupported;
