//! The ABI between a verbring guest and its host: the layouts of rings, I/O ports and argument
//! blocks, and the checks on a work request. `docs/abi.md` states the same as numbered rules.
#![no_std]
#![deny(unsafe_code)]

extern crate alloc;

pub mod direct;
pub mod entry;
mod errno;
pub mod handshake;
pub mod inbox;
#[allow(unsafe_code)]
mod memory;
pub mod ports;
pub mod ring;
mod sync;
pub mod validate;
pub mod verbs;
pub mod wr_ids;

pub use errno::Errno;
pub use memory::{Held, Line, prefetch_for_write};

/// The newest version of the ring and port ABI. A host serves every version up to its own.
pub const VERSION: u32 = 1;

const _: () = assert!(size_of::<Line>() == 64 && align_of::<Line>() == 64);
