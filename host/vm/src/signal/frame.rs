//! The stack frame of a signal handler, as Linux lays it out on x86-64.

use kvm_bindings::kvm_regs;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::host::Info;
use crate::cpu::Fpu;

/// The bytes under the stack pointer that a function may use without moving it.
pub const RED_ZONE: u64 = 128;
/// The most stack that delivering a signal takes, alignment included.
pub const FRAME_SPACE: u64 = (size_of::<Frame>() + size_of::<Fpu>()) as u64 + RED_ZONE + 64 + 24;

/// The kernel's `stack_t`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AltStack {
    pub base: u64,
    pub flags: i32,
    pub padding: i32,
    pub size: u64,
}

impl AltStack {
    pub fn holds(&self, rsp: u64) -> bool {
        rsp > self.base && rsp - self.base <= self.size
    }

    /// What `sigaltstack` reports to a thread whose stack pointer is `rsp`.
    pub fn seen_from(&self, rsp: u64) -> Self {
        let flags = match self.size {
            0 => libc::SS_DISABLE,
            _ if self.holds(rsp) => libc::SS_ONSTACK,
            _ => 0,
        };
        Self { flags, ..*self }
    }
}

/// The kernel's `struct ucontext`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Context {
    pub flags: u64,
    pub link: u64,
    pub stack: AltStack,
    pub registers: [u64; 18],
    /// cs, gs, fs and ss.
    pub segments: [u16; 4],
    pub error_code: u64,
    pub vector: u64,
    pub old_mask: u64,
    pub fault_address: u64,
    pub fpu: u64,
    pub reserved: [u64; 8],
    pub mask: u64,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Frame {
    pub return_address: u64,
    pub context: Context,
    pub info: Info,
}

const _: () = assert!(size_of::<Context>() == 304 && size_of::<Frame>() == 440);

/// The registers in the order of [`Context::registers`].
pub fn in_context_order(regs: &mut kvm_regs) -> [&mut u64; 18] {
    let kvm_regs {
        rax,
        rbx,
        rcx,
        rdx,
        rsi,
        rdi,
        rsp,
        rbp,
        r8,
        r9,
        r10,
        r11,
        r12,
        r13,
        r14,
        r15,
        rip,
        rflags,
    } = regs;
    [r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, rflags]
}
