//! The notes of a core file, as Linux writes them on x86-64: the threads, the process and its files.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use object::elf::{NT_AUXV, NT_FILE, NT_FPREGSET, NT_PRPSINFO, NT_PRSTATUS, NT_X86_XSTATE};
use rustix::process::{getgid, getuid};
use verbring_vm::debug::{Crash, Inspector, Region, ThreadState};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::pages::PAGE;
use crate::libraries::program_path;
use crate::xsave;

/// The segment selectors of every 64-bit Linux program.
pub const CODE_SEGMENT: u64 = 0x33;
pub const STACK_SEGMENT: u64 = 0x2b;
/// The `orig_rax` of a thread that is in no system call. A guest thread never stops inside one.
pub const NO_SYSTEM_CALL: u64 = u64::MAX;

/// The kernel's `struct elf_prstatus`.
#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct ThreadStatus {
    signal_info: [i32; 3],
    signal: i32,
    masks: [u64; 2],
    thread: i32,
    relatives: [i32; 3],
    times: [u64; 8],
    registers: [u64; 27],
    has_fpu: u64,
}

/// The kernel's `struct elf_prpsinfo`.
#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct ProcessInfo {
    state_and_flags: [u64; 2],
    user: u32,
    group: u32,
    process: u32,
    relatives: [i32; 3],
    name: [u8; 16],
    command: [u8; 80],
}

const _: () = assert!(size_of::<ThreadStatus>() == 336 && size_of::<ProcessInfo>() == 136);

/// Builds all notes. `files` lists the regions whose content gdb may read from a mapped file, each
/// with that file's path.
pub fn notes(guest: &Inspector, crash: &Crash, files: &[(&Region, PathBuf)]) -> Vec<u8> {
    let mut notes = Vec::new();
    add(&mut notes, "CORE", NT_PRPSINFO, process_info(guest).as_bytes());
    add(&mut notes, "CORE", NT_AUXV, guest.auxiliary_vector().as_bytes());
    add(&mut notes, "CORE", NT_FILE, &file_list(files));
    for thread in &crash.threads {
        let vectors = xsave::to_intel_layout(&thread.xsave);
        add(&mut notes, "CORE", NT_PRSTATUS, thread_status(thread, crash.signal).as_bytes());
        add(&mut notes, "CORE", NT_FPREGSET, &vectors[..xsave::LEGACY_LEN]);
        add(&mut notes, "LINUX", NT_X86_XSTATE, &vectors);
    }
    notes
}

fn add(notes: &mut Vec<u8>, owner: &str, kind: u32, content: &[u8]) {
    notes.extend([owner.len() as u32 + 1, content.len() as u32, kind].as_bytes());
    notes.extend(owner.as_bytes());
    notes.resize((notes.len() + 1).next_multiple_of(4), 0);
    notes.extend(content);
    notes.resize(notes.len().next_multiple_of(4), 0);
}

fn thread_status(thread: &ThreadState, signal: i32) -> ThreadStatus {
    let r = &thread.regs;
    #[rustfmt::skip]
    let registers = [
        r.r15, r.r14, r.r13, r.r12, r.rbp, r.rbx, r.r11, r.r10, r.r9, r.r8,
        r.rax, r.rcx, r.rdx, r.rsi, r.rdi, NO_SYSTEM_CALL,
        r.rip, CODE_SEGMENT, r.rflags, r.rsp, STACK_SEGMENT,
        thread.fs_base, thread.gs_base, 0, 0, 0, 0,
    ];
    ThreadStatus {
        signal_info: [signal, 0, 0],
        signal,
        thread: thread.id,
        registers,
        has_fpu: 1,
        ..ThreadStatus::new_zeroed()
    }
}

fn process_info(guest: &Inspector) -> ProcessInfo {
    let program = program_path(guest).unwrap_or_default();
    ProcessInfo {
        user: getuid().as_raw(),
        group: getgid().as_raw(),
        process: std::process::id(),
        name: c_string(program.file_name().unwrap_or_default().as_bytes()),
        command: c_string(program.as_os_str().as_bytes()),
        ..ProcessInfo::new_zeroed()
    }
}

/// `text` as a null-terminated string of `N` bytes, truncated if necessary.
fn c_string<const N: usize>(text: &[u8]) -> [u8; N] {
    let mut field = [0; N];
    let len = text.len().min(N - 1);
    field[..len].copy_from_slice(&text[..len]);
    field
}

fn file_list(files: &[(&Region, PathBuf)]) -> Vec<u8> {
    let mut list = [files.len() as u64, PAGE].as_bytes().to_vec();
    for (region, _) in files {
        let offset = region.file.as_ref().map_or(0, |view| view.offset);
        list.extend([region.addresses.start, region.addresses.end, offset / PAGE].as_bytes());
    }
    for (_, path) in files {
        list.extend(path.as_os_str().as_bytes());
        list.push(0);
    }
    list
}
