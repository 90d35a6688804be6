//! How a guest ended.

use std::fmt;

use crate::signal;

/// How the guest program ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// It exited with this code.
    Code(i32),
    /// This signal ended it.
    Signal(i32),
    /// It faulted and had no handler.
    Fault(Fault),
}

impl Exit {
    /// Ends this process the same way: with the code, or by the signal. The runner itself
    /// dumps no core.
    pub fn end_process(&self) -> ! {
        match self {
            Self::Code(code) => std::process::exit(*code),
            Self::Signal(signal) | Self::Fault(Fault { signal, .. }) => signal::die_by(*signal),
        }
    }

    /// The signal that ended the program, if it did not exit.
    pub fn signal(&self) -> Option<i32> {
        match self {
            Self::Code(_) => None,
            Self::Signal(signal) | Self::Fault(Fault { signal, .. }) => Some(*signal),
        }
    }

    /// The same, if Linux dumps core for that signal.
    pub(crate) fn core_signal(&self) -> Option<i32> {
        self.signal().filter(|signal| signal::dumps_core(*signal))
    }
}

/// An instruction that the processor refused. Displays its cause, rip and address on one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub(crate) cause: &'static str,
    pub(crate) signal: i32,
    /// The signal's `si_code`.
    pub(crate) code: i32,
    pub(crate) rip: u64,
    pub(crate) address: Option<u64>,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at rip {:#x}", self.cause, self.rip)?;
        self.address.map_or(Ok(()), |address| write!(f, ", address {address:#x}"))
    }
}
