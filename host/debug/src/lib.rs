//! Ways to see inside a guest of `verbring-vm`. `docs/debugging.md` shows them in use.
//!
//! The guest can forge everything that this crate reads: its memory, its stack, its ELF files and
//! the names in them. So every walk over such data is bounded, and every name is escaped before it
//! is shown.
#![forbid(unsafe_code)]

mod backtrace;
mod core_file;
mod gdb;
mod libraries;
mod modules;
mod profile;
mod symbols;
mod text;
mod trace;
mod unwind;
mod xsave;

use std::io;
use std::thread::{self, JoinHandle};

use nix::sys::signal::SigSet;

pub use backtrace::backtrace;
pub use core_file::{CoreError, write_core_file};
pub use gdb::{GdbAddress, GdbListener, GdbSession};
pub use profile::Profiler;
pub use trace::{SYSTEM_CALL_TARGET, trace_system_calls};

/// Starts a thread with all signals blocked, so that the process's signals go to the guest's
/// threads.
fn spawn<T: Send + 'static>(
    name: &str,
    job: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    thread::Builder::new().name(name.into()).spawn(|| {
        SigSet::all().thread_block().expect("a valid set");
        job()
    })
}
