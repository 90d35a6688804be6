//! Finding a program the way `env` does.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::{env, fs, io, iter};

use rustix::fs::Access;

use crate::Error;
use crate::elf::Elf;

/// A checked executable with its arguments and environment.
#[derive(Debug)]
pub struct Program {
    pub(crate) executable: Elf,
    pub(crate) loader: Option<Elf>,
    pub(crate) arguments: Vec<OsString>,
    pub(crate) environment: Vec<OsString>,
}

impl Program {
    /// Looks `name` up on `PATH`, unless it has a slash, and checks that the file can run.
    ///
    /// `name` becomes `argv[0]`, and the program inherits this process's environment.
    pub fn find(name: &OsStr, args: &[OsString]) -> Result<Self, Error> {
        let executable = Elf::open(&search(name)?)?;
        let loader = match &executable.loader {
            Some(path) if !path.exists() => {
                return Err(Error::NoLoader(executable.path, path.clone()));
            }
            Some(path) => Some(check_executable(path).and_then(|()| Elf::open(path))?),
            None => None,
        };
        let arguments = iter::once(name.to_owned()).chain(args.iter().cloned()).collect();
        let environment = env::vars_os().map(|pair| [pair.0, pair.1].join("=".as_ref())).collect();
        Ok(Self { executable, loader, arguments, environment })
    }
}

fn search(name: &OsStr) -> Result<PathBuf, Error> {
    if name.is_empty() || name.as_encoded_bytes().contains(&b'/') {
        return check_executable(name.as_ref()).map(|()| name.into());
    }
    let folders = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    let mut failure = Error::NotFound(name.into());
    for path in env::split_paths(&folders).map(|folder| folder.join(name)) {
        match check_executable(&path) {
            Ok(()) => return Ok(path),
            Err(error) if path.exists() => failure = error,
            Err(_) => {}
        }
    }
    Err(failure)
}

fn check_executable(path: &Path) -> Result<(), Error> {
    let check = || {
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        Ok(rustix::fs::access(path, Access::EXEC_OK)?)
    };
    check().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Error::NotFound(path.into()),
        _ => Error::NotExecutable(path.into(), error),
    })
}
