//! Character devices that the guest opens by a path and gives commands to with `write`.
//!
//! The host descriptor of one is an eventfd. So polling it, `O_NONBLOCK` and the restart of a wait after
//! a signal all follow the kernel's own rules.

use std::mem::offset_of;

use libc::{SYS_fstat, SYS_read, stat};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, Result};

use super::Request;
use super::forward::Arg::{At, Fd, InBuf, Int, Path, Ptr};
use super::forward::{Call, forward};
use crate::descriptors::Descriptor;
use crate::stand_ins::OpenDevice;
use crate::thread::Thread;

fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// Whether this call would read or write the eventfd behind a device's file.
pub fn moves_bytes(call: i64) -> bool {
    use libc::*;
    let reads = [SYS_read, SYS_readv, SYS_pread64, SYS_preadv, SYS_preadv2];
    let writes = [SYS_writev, SYS_pwrite64, SYS_pwritev, SYS_pwritev2];
    let copies = [SYS_sendfile, SYS_splice, SYS_copy_file_range];
    reads.contains(&call) || writes.contains(&call) || copies.contains(&call)
}

pub fn open(thread: &Thread, open: &OpenDevice, flags: i32) -> Result<u64> {
    thread.descriptors().check_room(1, 0)?;
    let flags = (flags & (libc::O_CLOEXEC | libc::O_NONBLOCK)) as u32;
    let host = eventfd(0, EventfdFlags::from_bits_retain(flags))?;
    let device = open(host.try_clone().map_err(errno)?).map_err(errno)?;
    let mut descriptor = Descriptor::new(host, false);
    descriptor.device = Some(device.into());
    Ok(thread.descriptors().insert(descriptor, 0) as u64)
}

pub fn write(thread: &mut Thread, request: Request) -> Result<u64> {
    let [number, address, len, ..] = request.args;
    let descriptor = thread.descriptors().get(number as i32)?;
    let Some(device) = &descriptor.device else {
        return forward(thread, request, &[Fd, InBuf, Int]);
    };
    loop {
        match device.write(address, len).map_err(errno) {
            Err(Errno::AGAIN) => {}
            outcome => return outcome.map(|()| len),
        }
        let read = Request { number: SYS_read, args: [descriptor.raw(), 0, 8, 0, 0, 0] };
        Call::new(thread, read, &[Int, Int, Int])?.lend(1, &mut 0_u64).run()?;
    }
}

/// Serves `fstat` and `newfstatat`.
pub fn status(thread: &mut Thread, request: Request) -> Result<u64> {
    let (kinds, place): (&[_], _) = match request.number {
        number if number == SYS_fstat => (&[Fd, Ptr], request.args[1]),
        _ => (&[At, Path, Ptr, Int], request.args[2]),
    };
    let call = Call::new(thread, request, kinds)?;
    let descriptor = thread.descriptors().get(request.args[0] as i32).ok();
    let device = descriptor.filter(|_| call.path().is_empty()).and_then(|it| it.device.clone());
    call.run()?;
    if let Some(device) = device {
        let memory = thread.memory();
        memory.write(place + offset_of!(stat, st_mode) as u64, &(libc::S_IFCHR | 0o666))?;
        memory.write(place + offset_of!(stat, st_rdev) as u64, &device.number())?;
    }
    Ok(0)
}
