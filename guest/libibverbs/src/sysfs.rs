//! The verbs that read Linux's description of devices.

use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_int};

use verbring_abi::Errno;

use crate::object::minus_one;

#[unsafe(no_mangle)]
extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

/// Reads a file as a string without its final newline, and returns the length.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_read_sysfs_file(
    folder: *const c_char,
    name: *const c_char,
    out: *mut u8,
    room: usize,
) -> c_int {
    // SAFETY: by the verb's contract, both are C strings.
    let bytes = |pointer| unsafe { CStr::from_ptr(pointer) }.to_bytes();
    if bytes(folder).is_empty() {
        return minus_one(Err(Errno::EINVAL));
    }
    let path: Vec<u8> = [bytes(folder), b"/", bytes(name), b"\0"].concat();
    // SAFETY: the path ends in a zero, and `out` has `room` bytes by the verb's contract.
    let text = unsafe {
        let file = libc::open(path.as_ptr().cast(), libc::O_RDONLY | libc::O_CLOEXEC);
        if file < 0 {
            return -1;
        }
        let len = libc::read(file, out.cast(), room);
        libc::close(file);
        let Ok(len) = usize::try_from(len) else { return -1 };
        core::slice::from_raw_parts(out, len)
    };
    let len = text.strip_suffix(b"\n").unwrap_or(text).len();
    if len == room {
        return minus_one(Err(Errno(libc::EOVERFLOW)));
    }
    // SAFETY: `len` is below `room`.
    unsafe { out.add(len).write(0) };
    len as c_int
}
