//! A small VMM that runs one x86-64 Linux program in ring 3 under KVM.
//!
//! The program's system calls are served by exits, its threads are vCPUs, and it reaches devices
//! by writing to I/O ports. It keeps the user's files and network: this is a launcher, not a
//! sandbox.
//!
//! ```no_run
//! use verbring_vm::{DEFAULT_MEMORY, Program, Vm};
//!
//! let program = Program::find("ls".as_ref(), &["-l".into()])?;
//! Vm::new(DEFAULT_MEMORY)?.run(program)?.end_process();
//! # Ok::<(), verbring_vm::Error>(())
//! ```
#![deny(unsafe_code)]

mod clock;
mod cpu;
pub mod debug;
mod descriptors;
mod elf;
mod error;
mod exit;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod guest;
mod kvm;
mod limits;
mod loader;
mod memory;
mod ports;
mod process;
mod program;
mod published;
mod script;
mod signal;
mod stand_ins;
mod syscall;
mod thread;
mod vm;

pub use error::Error;
pub use exit::{Exit, Fault};
pub use guest::Guest;
pub use kvm::backend;
pub use memory::Pinned;
pub use ports::PortDevice;
pub use program::Program;
pub use stand_ins::{DeviceFile, Placeholder};
pub use vm::{DEFAULT_MEMORY, Vm};
