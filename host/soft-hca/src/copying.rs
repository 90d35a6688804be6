//! Copies that can fail: those that a peer may abort by breaking our claim on its memory, and those
//! in files that may shrink.
//!
//! A copy under a [`Claim`] runs in restartable sequences (`rseq`). If the thread is preempted or
//! stopped inside one, the kernel resumes it at the sequence's start, which checks whether the
//! claim is broken. So if a claim is broken while its thread is stopped, the thread stores nothing
//! more.

use std::arch::asm;
use std::cell::Cell;
use std::ffi::c_void;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;

use crate::fabric::claim::{BROKEN, Claim};
use crate::spans::{Span, Target};

/// Why a copy ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The source's file has shrunk.
    Source,
    /// The target's file has shrunk.
    Target,
    /// The claim was broken. The request must be looked up again.
    Broken,
}

/// What a claim must know about its thread: the thread ID, and whether `rseq` is registered.
#[derive(Clone, Copy)]
pub struct Thread {
    pub id: u32,
    pub restarts: bool,
    /// The `rseq_cs` field of the thread's `struct rseq`, which points to the current sequence.
    /// Without `rseq` it is a dummy word.
    sequence: *mut u64,
}

/// The offset of a thread's `struct rseq` from the thread pointer. glibc exports it since 2.35.
static RSEQ_OFFSET: LazyLock<Option<isize>> = LazyLock::new(|| {
    // SAFETY: the name is NUL-terminated. If the symbol exists, it is a constant `ptrdiff_t`.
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
        // SAFETY: on x86-64, `fs:0` holds the thread pointer, and the C library keeps this thread's
        // `struct rseq` at `RSEQ_OFFSET` from it. The second 32-bit field, `cpu_id`, is negative
        // unless the structure is registered with the kernel.
        let area = unsafe {
            let base: *mut u64;
            asm!("mov {}, fs:0", out(reg) base, options(nostack, readonly, preserves_flags));
            let area = RSEQ_OFFSET.map(|offset| base.byte_offset(offset));
            area.filter(|area| area.cast::<i32>().add(1).read_volatile() >= 0)
        };
        // SAFETY: `gettid` has no preconditions.
        let id = unsafe { libc::gettid() };
        let sequence = area.map_or_else(|| UNREAD.with(Cell::as_ptr), |area| area.wrapping_add(1));
        let thread = Self { id: id as u32, restarts: area.is_some(), sequence };
        CURRENT.set(Some(thread));
        thread
    }
}

/// Runs instructions as a restartable sequence, unless the claim word has `BROKEN` set. It must
/// be harmless to restart them from the top at any point before the last has completed.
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
            // The kernel requires the signature that the C library registered just before the
            // restart address.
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
    /// Present if the source or the target is a peer's memory.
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
    pub fn copy(self, target: Target, source: Span) -> Result<(), Fault> {
        let len = target.len().min(source.len());
        match self.claim {
            _ if len == 0 => Ok(()),
            _ if self.may_shrink => self.copy_in_kernel(target.as_ptr(), source.as_ptr(), len),
            // SAFETY: both spans are valid for `len` bytes until the claim is broken, and their
            // `Spans` keeps a peer's file mapped even then. The first arm has ruled out a `len` of
            // zero.
            Some(claim) => unsafe { copy_under(claim.word, target.as_ptr(), source.as_ptr(), len) },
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
            // Copy an 8-byte value in one call. Otherwise the last byte gets a call of its own, so
            // that it is stored last.
            let part = if len == 8 || left == 1 { left } else { MOST.min(left - 1) };
            if !self.transfer(to.wrapping_add(done), from.wrapping_add(done), part)? {
                let has_source = self.exists(from.wrapping_add(len - 1))?;
                return Err(if has_source { Fault::Target } else { Fault::Source });
            }
            done += part;
        }
        Ok(())
    }

    fn exists(self, byte: *mut u8) -> Result<bool, Fault> {
        let mut copy = 0;
        self.transfer(&raw mut copy, byte, 1)
    }

    /// Copies within this process by `process_vm_writev`, which fails on a missing page instead of
    /// raising `SIGBUS`. Returns whether all the bytes were copied.
    fn transfer(self, to: *mut u8, from: *mut u8, len: usize) -> Result<bool, Fault> {
        let claim = self.word();
        let thread = Thread::current();
        let [to, from] =
            [to, from].map(|start| libc::iovec { iov_base: start.cast::<c_void>(), iov_len: len });
        let mut result = libc::SYS_process_vm_writev;
        // SAFETY: the spans are valid until the claim is broken, which the sequence checks just
        // before the call, and the kernel checks their pages. A signal stops the thread only after
        // the call has returned, so the claim is not broken in the middle of the copy.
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

    /// Atomically applies `change` to `word`, and returns the old value.
    ///
    /// # Safety
    ///
    /// `word` must be 8 bytes long, and aligned.
    pub unsafe fn update(
        self,
        word: Target,
        change: impl Fn(u64) -> Option<u64>,
    ) -> Result<u64, Fault> {
        // No system call updates a word atomically, so we can only probe the page first. A file
        // that shrinks between the probe and the update still raises `SIGBUS`.
        if self.may_shrink && !self.exists(word.as_ptr())? {
            return Err(Fault::Target);
        }
        let claim = self.word();
        let mut found = 0;
        loop {
            let expected = found;
            let new = change(found).unwrap_or(found);
            // SAFETY: the caller passes an aligned 8-byte target, which is valid until the claim
            // is broken. The sequence checks the claim before the store.
            unsafe {
                unless_broken!(
                    claim,
                    ["lock cmpxchg [{to}], {new}"],
                    to = in(reg) word.as_ptr(),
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
/// Both ranges must be valid for `len` bytes until the claim is broken, and must stay mapped even
/// then. `len` must not be zero.
#[inline]
unsafe fn copy_under(
    claim: &AtomicU64,
    to: *mut u8,
    from: *mut u8,
    len: usize,
) -> Result<(), Fault> {
    /// Below this length, `rep movsb` takes longer to start than it saves.
    const LONG: usize = 2048;
    // SAFETY: the caller guarantees the ranges, and every store is in a sequence that checks the
    // claim first. A restart may store bytes twice, which is harmless before the last byte is
    // stored.
    unsafe {
        if len == 8 && to.addr().is_multiple_of(8) {
            let value = from.cast::<u64>().read_unaligned();
            return unless_broken!(claim, ["mov [{to}], {value}"], to = in(reg) to, value = in(reg) value,);
        }
        let before = len - 1;
        // On AMD, `rep movsb` is very slow if the target's page offset is just above the source's.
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
