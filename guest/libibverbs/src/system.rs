//! What the library needs from around it: from Linux's C library, or from a unikernel's hooks.

#[cfg(feature = "unikernel")]
mod hooks;
#[cfg(not(feature = "unikernel"))]
mod linux;
#[cfg(not(feature = "unikernel"))]
mod runner;

#[cfg(feature = "unikernel")]
pub use hooks::*;
#[cfg(not(feature = "unikernel"))]
pub use linux::*;
