//! Calls that start another program. A guest can replace its program, but has no second process.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::Once;

use rustix::io::{Errno, Result};
use rustix::process::Resource;

use super::{Request, paths};
use crate::limits::host_limit;
use crate::memory::Memory;
use crate::memory::layout::{MIB, PAGE};
use crate::process::{Caller, Outcome};
use crate::thread::Thread;
use crate::{Error, Program};

/// The most that Linux allows one argument or variable.
const MAX_STRING: usize = 32 * PAGE as usize;

pub fn refuse_fork() -> Result<u64> {
    static WARNING: Once = Once::new();
    WARNING.call_once(|| {
        tracing::warn!(
            "the program tried to start a process, and a guest cannot fork: give each process its \
             own `verbring run`, or end a wrapper script with `exec`"
        );
    });
    Err(Errno::NOSYS)
}

pub fn execve(thread: &mut Thread, request: Request) -> Result<u64> {
    let [path, arguments, environment, ..] = request.args;
    let args = [libc::AT_FDCWD as u64, path, arguments, environment, 0, 0];
    execveat(thread, Request { number: libc::SYS_execveat, args })
}

pub fn execveat(thread: &mut Thread, request: Request) -> Result<u64> {
    let [folder, path, arguments, environment, flags, _] = request.args;
    let memory = thread.memory();
    let name = full_name(thread, folder as i32, memory.read_path(path)?, flags as i32)?;
    let mut held = Vec::new();
    let path = paths::translate(thread, libc::AT_FDCWD, name.clone(), &mut held)?;
    let path = Path::new(OsStr::from_bytes(path.as_bytes()));
    if flags as i32 & libc::AT_SYMLINK_NOFOLLOW != 0 && held.is_empty() && path.is_symlink() {
        return Err(Errno::LOOP);
    }
    // As on Linux, the strings and their pointers may fill a quarter of the stack.
    let mut room = (host_limit(Resource::Stack)[0] / 4).clamp(MAX_STRING as u64, 6 * MIB);
    let mut arguments = read_strings(memory, arguments, &mut room)?;
    let environment = read_strings(memory, environment, &mut room)?;
    if arguments.is_empty() {
        arguments.push(OsString::new());
    }
    let name = OsString::from_vec(name.into_bytes());
    let program = Program::open(path, name, arguments, environment).map_err(errno_for)?;
    thread.process.end(Outcome::Exec(Box::new(program), Caller::take(thread)?));
    Ok(0)
}

/// The name under which the guest itself could open what `execveat` is to run.
fn full_name(thread: &Thread, folder: i32, path: CString, flags: i32) -> Result<CString> {
    if flags & !(libc::AT_EMPTY_PATH | libc::AT_SYMLINK_NOFOLLOW) != 0 {
        return Err(Errno::INVAL);
    }
    if path.is_empty() && flags & libc::AT_EMPTY_PATH == 0 {
        return Err(Errno::NOENT);
    }
    if folder == libc::AT_FDCWD || path.as_bytes().starts_with(b"/") {
        return Ok(path);
    }
    thread.descriptors().get(folder)?;
    let separator = if path.is_empty() { "" } else { "/" };
    let name = [format!("/dev/fd/{folder}{separator}").as_bytes(), path.as_bytes()].concat();
    Ok(CString::new(name).expect("a path has no null byte"))
}

/// Reads a list of strings that ends with a null pointer, and takes their size from `room`.
fn read_strings(memory: &Memory, list: u64, room: &mut u64) -> Result<Vec<OsString>> {
    let mut strings = Vec::new();
    if list == 0 {
        return Ok(strings);
    }
    loop {
        let address: u64 = memory.read(list.wrapping_add(8 * strings.len() as u64))?;
        if address == 0 {
            return Ok(strings);
        }
        let string = match memory.read_string(address, MAX_STRING) {
            Err(Errno::NAMETOOLONG) => return Err(Errno::TOOBIG),
            string => string?.into_bytes(),
        };
        *room = room.checked_sub(string.len() as u64 + 1 + 8).ok_or(Errno::TOOBIG)?;
        strings.push(OsString::from_vec(string));
    }
}

fn errno_for(error: Error) -> Errno {
    match error {
        Error::NotFound(_) | Error::NoLoader(..) | Error::Script(..) => Errno::NOENT,
        Error::NotExecutable(_, cause) => Errno::from_io_error(&cause).unwrap_or(Errno::ACCESS),
        _ => Errno::NOEXEC,
    }
}
