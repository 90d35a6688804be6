//! Finding a program the way `env` does, and opening it the way `execve` does.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{env, fs, io, iter};

use rustix::fs::Access;
use rustix::io::Errno;

use crate::elf::Elf;
use crate::{Error, script};

/// How many scripts Linux follows, each the interpreter of the one before.
const MAX_SCRIPTS: usize = 5;

/// A checked executable with its arguments and environment.
#[derive(Debug)]
pub struct Program {
    /// The path by which it was started. For a script, that is not the executable's.
    pub(crate) name: OsString,
    pub(crate) executable: Elf,
    pub(crate) loader: Option<Elf>,
    pub(crate) arguments: Vec<OsString>,
    pub(crate) environment: Vec<OsString>,
}

impl Program {
    /// Looks `name` up on `PATH`, unless it has a slash, and checks that the file can run. A script
    /// runs in the interpreter that its `#!` line names.
    ///
    /// `name` becomes `argv[0]`, and the program inherits this process's environment.
    pub fn find(name: &OsStr, args: &[OsString]) -> Result<Self, Error> {
        let path = search(name)?;
        let arguments = iter::once(name.to_owned()).chain(args.iter().cloned()).collect();
        let environment = env::vars_os().map(|pair| [pair.0, pair.1].join("=".as_ref())).collect();
        Self::open(&path, path.clone().into(), arguments, environment)
    }

    /// Opens the file at `path`, which the guest knows as `name`. There must be an `argv[0]`.
    pub(crate) fn open(
        path: &Path,
        name: OsString,
        mut arguments: Vec<OsString>,
        environment: Vec<OsString>,
    ) -> Result<Self, Error> {
        let executable = Elf::open(&follow_scripts(path, &name, &mut arguments)?)?;
        let loader = match &executable.loader {
            Some(path) if !path.exists() => {
                return Err(Error::NoLoader(executable.path, path.clone()));
            }
            Some(path) => Some(check_executable(path).and_then(|()| Elf::open(path))?),
            None => None,
        };
        Ok(Self { name, executable, loader, arguments, environment })
    }
}

/// Follows `#!` lines from the file `first` until it reaches a file that is not a script, and returns
/// that. For each script, it puts the interpreter and the script's name in front of `arguments`.
fn follow_scripts(
    first: &Path,
    name: &OsStr,
    arguments: &mut Vec<OsString>,
) -> Result<PathBuf, Error> {
    let mut path = first.to_owned();
    let mut name = name.to_owned();
    for _ in 0..=MAX_SCRIPTS {
        check_executable(&path)?;
        let mut head = Vec::new();
        let read = File::open(&path)
            .and_then(|file| file.take(script::HEAD_LEN as u64).read_to_end(&mut head));
        read.map_err(|error| Error::NotExecutable(path.clone(), error))?;
        let Some(interpreter) = script::interpreter(&head) else { return Ok(path) };
        if !Path::new(&interpreter.path).exists() {
            return Err(Error::Script(path, interpreter.path.to_string_lossy().into()));
        }
        let words = [Some(interpreter.path.clone()), interpreter.argument, Some(name)];
        arguments.splice(..1, words.into_iter().flatten());
        path = interpreter.path.clone().into();
        name = interpreter.path;
    }
    Err(Error::NotExecutable(first.into(), Errno::LOOP.into()))
}

fn search(name: &OsStr) -> Result<PathBuf, Error> {
    if name.is_empty() || name.as_encoded_bytes().contains(&b'/') {
        return Ok(name.into());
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
