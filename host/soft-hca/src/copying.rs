//! The copies that can fail: those that a peer may cut short, and those on files that may shrink.
//!
//! A copy under a [`Claim`] runs in restartable sequences (`rseq`). Whenever the thread loses its
//! core in one, the kernel sends it back to the sequence's start, where it looks whether the claim
//! is broken. So a thread that was stopped in a copy stores nothing more if it was broken meanwhile.

use std::arch::asm;
use std::cell::Cell;
use std::ffi::c_void;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;

use crate::fabric::claim::{BROKEN, Claim};
use crate::spans::Span;

/// Why a copy ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The source's file has shrunk.
    Source,
    /// The target's has.
    Target,
    /// The claim was broken. The request must be looked up again.
    Broken,
}

/// What a claim needs of the thread that makes it.
#[derive(Clone, Copy)]
pub struct Thread {
    pub id: u32,
    pub restarts: bool,
    /// Where the thread names the sequence that it is in: `rseq_cs` in its `struct rseq`.
    sequence: *mut u64,
}

/// Where the C library keeps a thread's `struct rseq`, from the thread pointer. It does since 2.35.
static RSEQ_OFFSET: LazyLock<Option<isize>> = LazyLock::new(|| {
    // SAFETY: the name is a C string, and the variable is a constant `ptrdiff_t`.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__rseq_offset".as_ptr()).cast::<isize>().as_ref() }
        .copied()
});

thread_local! {
    static CURRENT: Cell<Option<Thread>> = const { Cell::new(None) };
    static UNREAD: Cell<u64> = const { Cell::new(0) };
}

impl Thread {
    #[inline]
    pub fn current() -> Self {
        CURRENT.get().unwrap_or_else(Self::describe)
    }

    #[cold]
    fn describe() -> Self {
        // SAFETY: the thread pointer points to itself, and the C library's area lies at the offset.
        // Its second field, the processor's number, is negative unless the kernel knows the area.
        let (id, area) = unsafe {
            let base: *mut u64;
            asm!("mov {}, fs:0", out(reg) base, options(nostack, readonly, preserves_flags));
            let area = RSEQ_OFFSET.map(|offset| base.byte_offset(offset));
            (libc::gettid(), area.filter(|area| area.cast::<i32>().add(1).read_volatile() >= 0))
        };
        let sequence = area.map_or_else(|| UNREAD.with(Cell::as_ptr), |area| area.wrapping_add(1));
        let thread = Self { id: id as u32, restarts: area.is_some(), sequence };
        CURRENT.set(Some(thread));
        thread
    }
}

/// Runs instructions unless the claim in a word is broken. They must bear being started over at any point
/// before the last has completed.
macro_rules! unless_broken {
    ($claim:expr, [$($instruction:literal),*], $($operands:tt)*) => {{
        let broken: u64;
        asm!(
            // A `struct rseq_cs`: version, flags, start, length and where to go when interrupted.
            ".pushsection .data.rel.ro.verbring_sequences, \"aw\"",
            ".balign 32",
            "2: .long 0, 0",
            ".quad 4f, 5f - 4f, 3f",
            ".popsection",
            "jmp 3f",
            // The signature that the C library registered must precede that place.
            ".long 0x53053053",
            "3: lea {broken}, [rip + 2b]",
            "mov [{sequence}], {broken}",
            "4: mov {broken}, {bit}",
            "and {broken}, [{word}]",
            "jnz 5f",
            $($instruction,)*
            "5:",
            bit = const BROKEN,
            sequence = in(reg) Thread::current().sequence,
            word = in(reg) $claim.as_ptr(),
            broken = out(reg) broken,
            $($operands)*
            options(nostack),
        );
        if broken == 0 { Ok(()) } else { Err(Fault::Broken) }
    }};
}

/// How the spans of one request are to be copied.
#[derive(Clone, Copy)]
pub struct Copier<'a> {
    /// Present if either side is a peer's.
    pub claim: Option<&'a Claim<'a>>,
    /// Either side lies in a file that may shrink, where a plain access could raise `SIGBUS`.
    pub may_shrink: bool,
}

impl<'a> Copier<'a> {
    /// The claim's word, or one that is never broken.
    fn word(self) -> &'a AtomicU64 {
        static WHOLE: AtomicU64 = AtomicU64::new(0);
        self.claim.map_or(&WHOLE, |claim| claim.word)
    }

    /// Copies as much of `source` as fits. The last byte is stored last.
    #[inline]
    pub fn copy(self, target: Span, source: Span) -> Result<(), Fault> {
        let len = target.len.min(source.len);
        match self.claim {
            _ if len == 0 => Ok(()),
            _ if self.may_shrink => self.copy_in_kernel(target.start, source.start, len),
            // SAFETY: the spans are valid while the claim is whole.
            Some(claim) => unsafe { copy_under(claim.word, target.start, source.start, len) },
            None => {
                target.fill_from(source);
                Ok(())
            }
        }
    }

    #[inline(never)]
    fn copy_in_kernel(self, to: *mut u8, from: *mut u8, len: usize) -> Result<(), Fault> {
        /// One system call moves less than 2 GiB.
        const MOST: usize = 1 << 30;
        let mut done = 0;
        while done < len {
            let left = len - done;
            // A word goes in one piece, and otherwise the last byte by itself.
            let part = if len == 8 || left == 1 { left } else { MOST.min(left - 1) };
            if !self.transfer(to.wrapping_add(done), from.wrapping_add(done), part)? {
                return Err(if self.exists(from.wrapping_add(len - 1))? {
                    Fault::Target
                } else {
                    Fault::Source
                });
            }
            done += part;
        }
        Ok(())
    }

    fn exists(self, byte: *mut u8) -> Result<bool, Fault> {
        let mut copy = 0;
        self.transfer(&raw mut copy, byte, 1)
    }

    /// `process_vm_writev` within this process. Returns whether all the pages were there.
    fn transfer(self, to: *mut u8, from: *mut u8, len: usize) -> Result<bool, Fault> {
        let (claim, thread) = (self.word(), Thread::current());
        let [to, from] =
            [to, from].map(|start| libc::iovec { iov_base: start.cast::<c_void>(), iov_len: len });
        let mut result = libc::SYS_process_vm_writev;
        // SAFETY: the spans are mapped while the claim is whole, and the kernel checks their pages.
        // A signal stops the thread only once the call is over.
        unsafe {
            unless_broken!(
                claim,
                ["syscall"],
                inout("rax") result,
                in("rdi") u64::from(thread.id),
                in("rsi") &raw const from,
                in("rdx") 1_u64,
                in("r10") &raw const to,
                in("r8") 1_u64,
                in("r9") 0_u64,
                out("rcx") _,
                out("r11") _,
            )
        }?;
        Ok(result == len as i64)
    }

    /// Replaces an aligned word with what `change` makes of it, atomically, and returns what it was.
    pub fn update(self, word: Span, change: impl Fn(u64) -> Option<u64>) -> Result<u64, Fault> {
        // No system call changes a word atomically, so a file that shrinks right now still faults.
        if self.may_shrink && !self.exists(word.start)? {
            return Err(Fault::Target);
        }
        let (claim, mut found) = (self.word(), 0);
        loop {
            let (expected, new) = (found, change(found).unwrap_or(found));
            // SAFETY: the span is a writable word while the claim is whole.
            unsafe {
                unless_broken!(
                    claim,
                    ["lock cmpxchg [{to}], {new}"],
                    to = in(reg) word.start,
                    new = in(reg) new,
                    inout("rax") found,
                )
            }?;
            if found == expected {
                return Ok(found);
            }
        }
    }
}

/// # Safety
///
/// Both ranges must be valid while the claim is whole, and mapped even if not. `len` is not zero.
#[inline]
unsafe fn copy_under(
    claim: &AtomicU64,
    to: *mut u8,
    from: *mut u8,
    len: usize,
) -> Result<(), Fault> {
    /// Below this a string instruction's start costs more than it saves.
    const LONG: usize = 2048;
    // SAFETY: the caller's promise. Storing bytes twice is harmless before the last one is there.
    unsafe {
        if len == 8 && to.addr().is_multiple_of(8) {
            let value = from.cast::<u64>().read_unaligned();
            return unless_broken!(claim, ["mov [{to}], {value}"], to = in(reg) to, value = in(reg) value,);
        }
        let before = len - 1;
        // AMD's string instruction crawls when the target is just ahead of the source in its page.
        let crawls = (1..64).contains(&(to.addr().wrapping_sub(from.addr()) % 4096));
        let looped = if before < LONG || crawls { before & !63 } else { 0 };
        if looped > 0 {
            unless_broken!(
                claim,
                [
                    "jmp 7f",
                    "6: movups xmm0, [{from} + {at}]",
                    "movups xmm1, [{from} + {at} + 16]",
                    "movups xmm2, [{from} + {at} + 32]",
                    "movups xmm3, [{from} + {at} + 48]",
                    "movups [{to} + {at}], xmm0",
                    "movups [{to} + {at} + 16], xmm1",
                    "movups [{to} + {at} + 32], xmm2",
                    "movups [{to} + {at} + 48], xmm3",
                    "add {at}, 64",
                    "7: cmp {at}, {end}",
                    "jb 6b"
                ],
                to = in(reg) to,
                from = in(reg) from,
                at = inout(reg) 0_usize => _,
                end = in(reg) looped,
                out("xmm0") _, out("xmm1") _, out("xmm2") _, out("xmm3") _,
            )?;
        }
        unless_broken!(
            claim,
            ["rep movsb"],
            inout("rdi") to.add(looped) => _,
            inout("rsi") from.add(looped) => _,
            inout("rcx") before - looped => _,
        )?;
        let last = from.add(before).read_volatile();
        unless_broken!(claim, ["mov [{to}], {last}"], to = in(reg) to.add(before), last = in(reg_byte) last,)
    }
}
