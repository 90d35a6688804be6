//! The operating system services that the library needs. They come from Linux's C library, or from
//! hooks that a unikernel supplies.

#[cfg(feature = "unikernel")]
mod hooks;
#[cfg(not(feature = "unikernel"))]
mod linux;
#[cfg(not(feature = "unikernel"))]
mod runner;

use core::fmt::{self, Write};
use core::panic::PanicInfo;

#[cfg(feature = "unikernel")]
pub use hooks::*;
#[cfg(not(feature = "unikernel"))]
pub use linux::*;

/// Formats a panic as a C string. This does not allocate, since the panic may be for lack of
/// memory.
fn describe(info: &PanicInfo) -> [u8; 256] {
    struct Cursor<'a>(core::slice::IterMut<'a, u8>);

    impl Write for Cursor<'_> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            text.bytes().zip(&mut self.0).for_each(|(byte, to)| *to = byte);
            Ok(())
        }
    }

    let mut text = [0; 256];
    let _ = writeln!(Cursor(text[..255].iter_mut()), "verbring's verbs library {info}");
    text
}
