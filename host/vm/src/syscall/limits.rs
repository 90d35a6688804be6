//! Calls about resource limits.

use rustix::io::Result;
use rustix::process::Resource;

use super::Request;
use super::forward::Arg::{Int, Ptr};
use super::forward::forward;
use crate::limits::{Limit, host_limit};
use crate::thread::Thread;

pub fn getrlimit(thread: &mut Thread, request: Request) -> Result<u64> {
    let [resource, old, ..] = request.args;
    prlimit(thread, Request { number: libc::SYS_prlimit64, args: [0, resource, 0, old, 0, 0] })
}

pub fn setrlimit(thread: &mut Thread, request: Request) -> Result<u64> {
    let [resource, new, ..] = request.args;
    prlimit(thread, Request { number: libc::SYS_prlimit64, args: [0, resource, new, 0, 0, 0] })
}

pub fn prlimit(thread: &mut Thread, request: Request) -> Result<u64> {
    let [process, resource, new, old, ..] = request.args;
    if process as u32 != 0 && process as u32 != std::process::id() {
        return forward(thread, request, &[Int, Int, Ptr, Ptr]);
    }
    let memory = thread.memory();
    let limits = &thread.process.limits;
    let wanted: Option<Limit> = (new != 0).then(|| memory.read(new)).transpose()?;
    let Some(previous) = limits.swap(resource as u32, wanted)? else {
        forward(thread, request, &[Int, Int, Ptr, Ptr])?;
        if wanted.is_some() && resource as u32 == libc::RLIMIT_STACK {
            memory.grow_stack(host_limit(Resource::Stack)[0]);
        }
        return Ok(0);
    };
    limits.apply(&thread.process.guest);
    if old != 0 {
        memory.write(old, &previous)?;
    }
    Ok(0)
}
