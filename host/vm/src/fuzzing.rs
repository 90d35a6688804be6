//! The bodies of the runner's fuzzers. They need KVM, but run no guest code.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;

use arbitrary::Unstructured;
use libc::*;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;

use crate::descriptors::Descriptors;
use crate::elf::Elf;
use crate::memory::layout::{MIN_MEMORY, PAGE, USER_END};
use crate::memory::{Mapping, Place, READ_WRITE};
use crate::process::Process;
use crate::signal::host::{self, Saved};
use crate::thread::Thread;
use crate::{Program, Vm, loader, syscall};

/// These would run guest code, take over the fuzzer's signals or limits, or reach other processes' memory.
const LEFT_OUT: [i64; 11] = [
    SYS_setrlimit,
    SYS_prlimit64,
    SYS_clone,
    SYS_clone3,
    SYS_exit,
    SYS_rt_sigaction,
    SYS_rt_sigprocmask,
    SYS_rt_sigreturn,
    SYS_shmget,
    SYS_shmat,
    SYS_shmctl,
];
/// The calls that are chosen most often: those with much code in the runner, and those that create
/// what later calls can use.
const FAVOURITES: [i64; 14] = [
    SYS_mmap,
    SYS_munmap,
    SYS_mremap,
    SYS_mprotect,
    SYS_madvise,
    SYS_brk,
    SYS_memfd_create,
    SYS_ftruncate,
    SYS_socketpair,
    SYS_sendmsg,
    SYS_recvmsg,
    SYS_pselect6,
    SYS_dup3,
    SYS_fcntl,
];

/// Stands between the runner and the kernel. It passes on only calls that neither block nor reach
/// beyond this process.
///
/// # Safety
///
/// As for [`host::interruptible`].
pub(crate) unsafe fn interruptible(number: i64, args: &[u64; 6]) -> Result<u64, Errno> {
    let mut args = *args;
    #[allow(non_upper_case_globals)]
    match number {
        SYS_pipe2 | SYS_eventfd2 => args[1] = O_NONBLOCK as u64,
        SYS_socketpair => {
            args[..3].copy_from_slice(&[AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0].map(|n| n as u64));
        }
        SYS_poll => args[2] = 0,
        SYS_memfd_create => args[1] = 0,
        SYS_read | SYS_write | SYS_readv | SYS_writev | SYS_pread64 | SYS_pwrite64 | SYS_lseek
        | SYS_ftruncate | SYS_fstat | SYS_sendmsg | SYS_recvmsg | SYS_getsockname
        | SYS_getsockopt | SYS_uname | SYS_sysinfo | SYS_getcwd | SYS_times | SYS_mincore
        | SYS_getrusage | SYS_getgroups | SYS_getresuid | SYS_getcpu => {}
        _ => return Err(Errno::ACCESS),
    }
    // SAFETY: no pointer has changed.
    unsafe { host::interruptible(number, &args) }
}

fn memory_file(content: &[u8]) -> (File, PathBuf) {
    let mut file = File::from(memfd_create("fuzzing", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(content).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    (file, path.into())
}

/// Loads `input` as a program and as its own loader. Any error must be one printable line.
pub fn elf(input: &[u8]) {
    let (_file, path) = memory_file(input);
    let loaded = Elf::open(&path).and_then(|executable| {
        let loader = executable.loader.as_ref().map(|_| Elf::open(&path)).transpose()?;
        let arguments = vec!["fuzzing".into()];
        let environment = Vec::new();
        let program =
            Program { name: "fuzzing".into(), executable, loader, arguments, environment };
        loader::load(&Vm::new(MIN_MEMORY).unwrap().guest.memory, &program)
    });
    if let Err(error) = loaded {
        assert!(!error.to_string().contains(char::is_control), "{:?}", error.to_string());
    }
}

fn word(input: &mut Unstructured, known: &[u64]) -> arbitrary::Result<u64> {
    Ok(match input.choose_index(8)? {
        0 => input.arbitrary()?,
        1 => input.arbitrary::<u8>()?.into(),
        2 => input.choose(known)?.wrapping_add_signed(input.arbitrary::<i8>()?.into()),
        3 => PAGE << input.choose_index(16)?,
        4 | 5 => input.choose_index(8)? as u64,
        _ => *input.choose(known)?,
    })
}

fn call(
    input: &mut Unstructured,
    thread: &mut Thread,
    known: &mut Vec<u64>,
) -> arbitrary::Result<()> {
    for _ in 0..input.choose_index(4)? {
        let address = known[0] + 8 * input.choose_index(32)? as u64;
        let value = word(input, known)?;
        let _ = thread.memory().write(address, &value);
    }
    let number = if input.arbitrary()? {
        *input.choose(&FAVOURITES)?
    } else {
        input.int_in_range(0..=460)?
    };
    let regs = &mut thread.vcpu.regs;
    for register in
        [&mut regs.rdi, &mut regs.rsi, &mut regs.rdx, &mut regs.r10, &mut regs.r8, &mut regs.r9]
    {
        *register = word(input, known)?;
    }
    if !LEFT_OUT.contains(&number) {
        regs.rax = number as u64;
        syscall::serve(thread);
        known.extend(Some(thread.vcpu.regs.rax).filter(|result| (PAGE..USER_END).contains(result)));
    }
    Ok(())
}

/// Makes system calls whose arguments may also name the runner's memory and descriptors. Panics if
/// the runner does, or if any call reaches those.
pub fn system_calls(input: &[u8]) {
    // SAFETY: ignoring a signal runs no code.
    unsafe { signal(SIGPIPE, SIG_IGN) };
    let mut vm = Vm::new(MIN_MEMORY).unwrap();
    let secret = vec![0xa5_u8; 512];
    let (file, _) = memory_file(&[]);
    vm.guest.descriptors = Arc::new(Descriptors::empty().unwrap());
    let room = vm.guest.memory.map(Mapping::anonymous(Place::Anywhere, PAGE, READ_WRITE)).unwrap();
    vm.guest.memory.start_heap(MIN_MEMORY / 4);
    let vcpu = vm.processors.take().unwrap();
    let process =
        Process::new(vm, Program::find("/bin/sh".as_ref(), &[]).unwrap(), &vcpu, &Saved::take());
    let mut thread = Thread::new(process, vcpu, 0);

    let mut known = vec![room, room + 64, room + 128, room + PAGE - 8, MIN_MEMORY / 4, MIN_MEMORY];
    known.extend([u64::MAX, u32::MAX.into(), 1 << 31, 1 << 63, 0x22, 0x32, 0x21, 0x11]);
    known.extend([secret.as_ptr() as u64, file.as_raw_fd() as u64]);
    let mut input = Unstructured::new(input);
    while !input.is_empty() && call(&mut input, &mut thread, &mut known).is_ok() {}
    assert_eq!(*std::hint::black_box(secret), [0xa5; 512], "the runner's memory has changed");
    assert_eq!(io::read_to_string(&file).unwrap(), "", "the runner's file has changed");
    assert_eq!(file.metadata().unwrap().len(), 0, "the runner's file has changed");
}

/// One test, because a process can have one VM at a time.
#[test]
fn random_programs_and_calls_do_no_harm() {
    use verbring_testing::{has_kvm, seeded_inputs, with_time_limit};
    let program = std::fs::read("/usr/bin/env").unwrap();
    let damaged = move |changes: &[u8]| {
        let mut program = program.clone();
        for &[high, low, byte] in changes.as_chunks().0 {
            program[usize::from(u16::from_be_bytes([high, low])) % 800] = byte;
        }
        elf(&program);
    };
    with_time_limit(|| {
        if has_kvm() {
            seeded_inputs(100, 24, damaged);
            seeded_inputs(50, 4000, system_calls);
        }
    });
}
