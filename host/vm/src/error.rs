//! Why a program could not be started or kept running.

use std::io;
use std::path::PathBuf;

/// A failure of the runner, as opposed to one of the guest. Each displays as one line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No file has the program's name.
    #[error("{0:?}: no such program; check the name and PATH")]
    NotFound(PathBuf),
    /// The program exists but may not be read or executed.
    #[error("{0:?}: {1}; the program must be a file that you may read and execute")]
    NotExecutable(PathBuf, io::Error),
    /// The program is a script for the given interpreter, which does not exist.
    #[error("{0:?} is a script for the missing interpreter {1:?}; install it or fix the #! line")]
    Script(PathBuf, String),
    /// The program is not an ELF file.
    #[error("{0:?} is not an ELF program or a #! script; name an x86-64 Linux executable")]
    NotElf(PathBuf),
    /// The program is for another processor.
    #[error("{0:?} is built for another architecture; rebuild it for x86-64 Linux")]
    WrongArchitecture(PathBuf),
    /// The program's headers are wrong in the given way.
    #[error("{0:?} is a truncated or malformed ELF program ({1}); rebuild or reinstall it")]
    Malformed(PathBuf, &'static str),
    /// The program names a dynamic loader that does not exist.
    #[error("{0:?} needs the missing dynamic loader {1:?}; install it or link statically")]
    NoLoader(PathBuf, PathBuf),
    /// The program's segments find no place in guest memory.
    #[error("{0:?} does not fit in guest memory; give the guest more, or link it as a PIE")]
    DoesNotFit(PathBuf),
    /// The machine has no KVM.
    #[error("/dev/kvm: {0}; enable virtualisation and load the kvm module, or pass the device in")]
    NoKvm(io::Error),
    /// The user may not use KVM.
    #[error("/dev/kvm: {0}; join the group that owns it (usually kvm) and log in again")]
    KvmForbidden(io::Error),
    /// The requested memory size is below the second value, the minimum.
    #[error("{0} bytes of guest memory is too small; ask for at least {min} MiB", min = .1 >> 20)]
    MemoryTooSmall(u64, u64),
    /// The requested memory size is above the second value, the maximum.
    #[error("{0} bytes of guest memory is too large; ask for at most {max} GiB", max = .1 >> 30)]
    MemoryTooLarge(u64, u64),
    /// Guest memory could not be mapped into this process.
    #[error("cannot map guest memory: {0}; ask for less, or raise ulimit -v and -f")]
    MemoryUnavailable(io::Error),
    /// This process already uses the addresses where guest memory belongs.
    #[error("the guest's addresses are taken; run one VM per process, from a PIE executable")]
    AddressesTaken,
    /// This many bytes could not be reserved.
    #[error("no room to reserve {0} bytes; give the guest more memory or reserve less")]
    NoRoom(u64),
    /// The port belongs to the runner or to another device.
    #[error("port {0:#x} is already in use; give the device another")]
    PortTaken(u16),
    /// The host refused the named step.
    #[error("cannot {0}: {1}")]
    Host(&'static str, io::Error),
}

impl Error {
    /// The status that `env` would exit with: 127 not found, 126 cannot run, 125 otherwise.
    pub fn exit_status(&self) -> i32 {
        match self {
            Self::NotFound(_) | Self::NoLoader(..) | Self::Script(..) => 127,
            Self::NotExecutable(..)
            | Self::NotElf(_)
            | Self::WrongArchitecture(_)
            | Self::Malformed(..)
            | Self::DoesNotFit(_) => 126,
            _ => 125,
        }
    }
}

/// Names the step that a host error belongs to.
pub(crate) trait Step<T> {
    fn step(self, step: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: &'static str) -> Result<T, Error> {
        self.map_err(|error| Error::Host(step, error.into()))
    }
}
