//! Paths that differ for the guest: the stand-ins, and what `/proc` says of it and of other guests.

use std::ffi::{CString, OsString};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use rustix::io::{Errno, Result};

use super::forward::Arg::{At, Int, Path};
use super::forward::Call;
use super::{Request, device_files};
use crate::descriptors::Descriptor;
use crate::published;
use crate::stand_ins::sealed_file;
use crate::thread::Thread;

/// If `path` leads into this process's folder in `/proc`, the rest of it, such as `fd/1` for `/dev/stdout`.
fn in_own_folder(path: &[u8]) -> Option<&str> {
    let path = str::from_utf8(path).ok()?;
    if let Some(device) = path.strip_prefix("/dev/") {
        return match device {
            "stdin" => Some("fd/0"),
            "stdout" => Some("fd/1"),
            "stderr" => Some("fd/2"),
            _ => device.starts_with("fd").then_some(device),
        };
    }
    let (folder, rest) = path.strip_prefix("/proc/")?.split_once('/')?;
    let own = matches!(folder, "self" | "thread-self") || folder.parse() == Ok(std::process::id());
    own.then_some(rest)
}

pub fn is_descriptor_folder(path: &[u8]) -> bool {
    matches!(in_own_folder(path), Some("fd" | "fd/" | "fdinfo" | "fdinfo/"))
}

fn c_string(path: String) -> CString {
    CString::new(path).expect("a path has no null byte")
}

fn path_of(file: &File) -> CString {
    c_string(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

/// If `entry` starts with a descriptor number of the guest, replaces that with the host's number.
fn renumber(
    thread: &Thread,
    entry: &str,
    held: &mut Vec<Arc<Descriptor>>,
) -> Result<Option<String>> {
    let (number, rest) = entry.split_at(entry.find('/').unwrap_or(entry.len()));
    let Ok(number) = number.parse() else { return Ok(None) };
    let descriptor = thread.descriptors().get(number).map_err(|_| Errno::NOENT)?;
    let entry = format!("{}{rest}", descriptor.raw());
    held.push(descriptor);
    Ok(Some(entry))
}

/// In a path through another guest's `/proc/PID/fd`, replaces the descriptor number with its host's.
fn renumber_for_peer(path: &str) -> Result<Option<String>> {
    let words: Vec<&str> = path.splitn(6, '/').collect();
    let ["", "proc", process, table @ ("fd" | "fdinfo"), number, ref rest @ ..] = words[..] else {
        return Ok(None);
    };
    let (Ok(process), Ok(number)) = (process.parse(), number.parse()) else { return Ok(None) };
    let descriptor =
        format!("/proc/{process}/{table}/{}", published::host_number(process, number)?);
    Ok(Some([&[descriptor.as_str()], rest].concat().join("/")))
}

/// The content of the files in `/proc` that describe the program and not the runner.
fn describe(thread: &Thread, path: &[u8]) -> Option<Vec<u8>> {
    let joined = |strings: &[OsString]| {
        Vec::from_iter(
            strings.iter().flat_map(|string| string.as_bytes().iter().chain(&[0])).copied(),
        )
    };
    match in_own_folder(path)? {
        "maps" => Some(thread.memory().listing()),
        "cmdline" => Some(joined(&thread.process.program.lock().arguments)),
        "environ" => Some(joined(&thread.process.program.lock().environment)),
        _ => None,
    }
}

/// The host's name for `path`, which starts from the guest's descriptor `folder` if it is relative.
/// A descriptor that it goes through is added to `held`.
pub fn translate(
    thread: &Thread,
    folder: i32,
    path: CString,
    held: &mut Vec<Arc<Descriptor>>,
) -> Result<CString> {
    if let Some(placeholder) = thread.process.stand_ins.placeholder(path.as_bytes()) {
        let path = path_of(&placeholder);
        held.push(Arc::new(Descriptor::new(placeholder.into(), false)));
        return Ok(path);
    }
    let translated = match in_own_folder(path.as_bytes()) {
        Some("exe") => return Ok(path_of(&thread.process.program.lock().executable.file)),
        Some(own) => match own.split_once('/') {
            Some((table @ ("fd" | "fdinfo"), entry)) => {
                renumber(thread, entry, held)?.map(|entry| format!("/proc/self/{table}/{entry}"))
            }
            _ => None,
        },
        None if thread.descriptors().get(folder).is_ok_and(|folder| folder.lists_table) => {
            renumber(thread, path.to_str().unwrap_or_default(), held)?
        }
        None => renumber_for_peer(path.to_str().unwrap_or_default())?,
    };
    Ok(translated.map_or(path, c_string))
}

pub fn open(
    thread: &mut Thread,
    Request { args: [path, flags, mode, ..], .. }: Request,
) -> Result<u64> {
    let args = [libc::AT_FDCWD as u64, path, flags, mode, 0, 0];
    openat(thread, Request { number: libc::SYS_openat, args })
}

pub fn openat(thread: &mut Thread, request: Request) -> Result<u64> {
    let path = thread.memory().read_path(request.args[1])?;
    let flags = request.args[2] as i32;
    if let Some(open) = thread.process.stand_ins.device(path.as_bytes()) {
        return device_files::open(thread, open, flags);
    }
    let call = Call::new(thread, request, &[At, Path, Int, Int])?;
    if flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) != libc::O_RDONLY {
        return call.open();
    }
    let file = match describe(thread, call.path()) {
        Some(content) => Some(Arc::new(sealed_file("verbring-proc".as_ref(), &content)?)),
        None => thread.process.stand_ins.file(call.path())?,
    };
    match file {
        // Opening it anew gives each reader a position of its own.
        Some(file) => {
            call.with_path(1, path_of(&file)).with(2, (flags & !libc::O_NOFOLLOW) as u64).open()
        }
        None => call.open(),
    }
}
