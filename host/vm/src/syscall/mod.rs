//! Serving the guest's system calls.

mod control;
mod device_files;
mod exec;
mod files;
mod forward;
mod limits;
mod memory;
mod paths;
mod poll;
mod segments;
mod signals;
mod sockets;
mod table;
mod threads;

use std::sync::atomic::Ordering;

use rustix::io::{Errno, Result};

use self::forward::{Arg, Call};
pub use self::segments::Segments;
pub use self::threads::{abandon_robust_mutexes, announce_exit};
use crate::debug::{CallResult, SystemCall};
use crate::signal::host::{self, RESTART};
use crate::thread::Thread;

const SYSCALL_INSTRUCTION_LEN: u64 = 2;

/// A system call as the guest made it.
#[derive(Clone, Copy)]
struct Request {
    number: i64,
    args: [u64; 6],
}

impl Request {
    /// The call's name, or its number if Linux has no such call.
    fn name(&self) -> String {
        let known = syscalls::Sysno::new(self.number as usize);
        known.map_or_else(|| self.number.to_string(), |call| call.name().into())
    }
}

enum Service {
    /// The host kernel serves the call, whose arguments are of these kinds.
    Forward(&'static [Arg]),
    /// The same, and the result is a new descriptor.
    Open(&'static [Arg]),
    /// The runner serves it.
    Own(fn(&mut Thread, Request) -> Result<u64>),
}

/// Serves the call in the thread's registers, and leaves the result there. Returns false if a
/// signal came first, and the program is to make the call again.
pub fn serve(thread: &mut Thread) -> bool {
    thread.process.guest.syscalls.fetch_add(1, Ordering::Relaxed);
    let regs = &thread.vcpu.regs;
    let args = [regs.rdi, regs.rsi, regs.rdx, regs.r10, regs.r8, regs.r9];
    let request = Request { number: regs.rax as i64, args };
    let service = table::service(request.number);
    let is_supported = service.is_some();
    let result = match service {
        _ if host::is_parked() => Err(RESTART),
        Some(Service::Forward(kinds)) => forward::forward(thread, request, kinds),
        Some(Service::Open(kinds)) => Call::new(thread, request, kinds).and_then(Call::open),
        Some(Service::Own(serve)) => serve(thread, request),
        None => {
            tracing::debug!("unsupported system call {}", request.name());
            Err(Errno::NOSYS)
        }
    };
    if let Some(tracer) = &thread.process.hooks.tracer {
        let result = match result {
            Ok(value) => CallResult::Value(value),
            Err(RESTART) => CallResult::Restart,
            Err(error) if is_supported => CallResult::Error(error.raw_os_error()),
            Err(_) => CallResult::Unsupported,
        };
        tracer(&SystemCall { thread: thread.id, number: request.number, args, result });
    }
    let regs = &mut thread.vcpu.regs;
    match result {
        Ok(value) => regs.rax = value,
        Err(RESTART) => regs.rip = regs.rip.wrapping_sub(SYSCALL_INSTRUCTION_LEN),
        Err(error) => regs.rax = -i64::from(error.raw_os_error()) as u64,
    }
    result != Err(RESTART)
}
