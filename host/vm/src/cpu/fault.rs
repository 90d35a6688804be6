//! What a processor exception means to a Linux program.

use libc::{SI_KERNEL, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP};

use super::tables::BREAKPOINT;
use crate::Fault;
use crate::memory::Memory;
use crate::memory::layout::SYSTEM_START;

pub const DEBUG: u64 = 1;
pub const GENERAL_PROTECTION: u64 = 13;
pub const PAGE_FAULT: u64 = 14;
/// Not a vector: memory that the program may access but that the host cannot back.
pub const UNBACKED: u64 = 256;
/// Not a vector: a port access that no device serves.
pub const UNSERVED_PORT: u64 = 257;

/// Not a vector: memory that the program may access but that has no guest-physical address left.
pub const UNADDRESSED: u64 = 258;
/// In a page fault's error code: the page was there, but without the right.
const PRESENT: u64 = 1;

/// A bad access this close to the stack pointer counts as a stack overflow.
const STACK_REACH: u64 = 64 << 10;
const SEGV_MAPERR: i32 = 1;
const SEGV_ACCERR: i32 = 2;

#[derive(Clone, Copy, Default)]
pub struct Exception {
    pub vector: u64,
    pub error_code: u64,
    pub address: Option<u64>,
}

impl Exception {
    /// An exception that has neither an error code nor an address.
    pub(super) fn bare(vector: u64) -> Self {
        Self { vector, ..Self::default() }
    }

    /// The address, if this is a page fault on a page that the page tables lack.
    pub(super) fn missing_page(&self) -> Option<u64> {
        self.address.filter(|_| self.vector == PAGE_FAULT && self.error_code & PRESENT == 0)
    }

    pub fn explain(&self, memory: &Memory, rip: u64, rsp: u64) -> Fault {
        let (cause, signal, code) = match (self.vector, self.address) {
            (0, _) => ("integer division by zero or overflow (#DE)", SIGFPE, 1),
            (DEBUG, _) => ("debug trap (#DB)", SIGTRAP, libc::TRAP_TRACE),
            (BREAKPOINT, _) => ("breakpoint (#BP)", SIGTRAP, SI_KERNEL),
            (6, _) => ("invalid instruction (#UD)", SIGILL, 2),
            (12, _) => ("stack segment fault (#SS)", SIGBUS, SI_KERNEL),
            (GENERAL_PROTECTION, _) => ("general protection fault (#GP)", SIGSEGV, SI_KERNEL),
            (PAGE_FAULT, Some(address)) => {
                let rights = memory.rights(address);
                let cause = match rights {
                    _ if address < SYSTEM_START => "null pointer dereference",
                    Some(rights) if !rights.is_empty() => "write to read-only memory",
                    _ if address.abs_diff(rsp) < STACK_REACH => "stack overflow",
                    Some(_) => "access to protected memory",
                    None => "access to unmapped memory",
                };
                (cause, SIGSEGV, rights.map_or(SEGV_MAPERR, |_| SEGV_ACCERR))
            }
            (PAGE_FAULT, None) => ("access to inaccessible memory", SIGSEGV, SEGV_ACCERR),
            (16 | 19, _) => ("floating-point exception", SIGFPE, SI_KERNEL),
            (17, _) => ("misaligned access (#AC)", SIGBUS, libc::BUS_ADRALN),
            (UNBACKED, _) => ("access past the end of a mapped file", SIGBUS, libc::BUS_ADRERR),
            (UNADDRESSED, _) => ("access to too many different GiB", SIGBUS, libc::BUS_ADRERR),
            (UNSERVED_PORT, _) => ("port access that no device serves", SIGSEGV, SI_KERNEL),
            _ => ("processor exception", SIGSEGV, SI_KERNEL),
        };
        Fault { cause, signal, code, rip, address: self.address }
    }
}
