//! Running this program under callgrind, and telling it what to count.

use std::arch::asm;
use std::process::Command;
use std::{fs, io};

use anyhow::{Context, Result, ensure};

pub fn is_installed() -> bool {
    Command::new("valgrind").arg("--version").output().is_ok_and(|output| output.status.success())
}

/// Runs this program under callgrind with `arguments`, and returns the number of instructions that
/// it executes while [`toggle_if`] has counting turned on.
pub fn count(arguments: &[&str]) -> Result<u64> {
    let profile = tempfile::NamedTempFile::new()?;
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--quiet", "--collect-atstart=no", "--fair-sched=try"])
        .arg(format!("--callgrind-out-file={}", profile.path().display()))
        .arg(std::env::current_exe()?)
        .args(arguments)
        .output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "callgrind failed:\n{errors}");
    let text = fs::read_to_string(profile.path())?;
    let total = text.lines().find_map(|line| line.strip_prefix("totals:")?.trim().parse().ok());
    total.filter(|total| *total > 0).context("callgrind counted nothing")
}

/// Makes this process's workers sleep in `poll`. Valgrind 3.19 runs no other thread while one
/// waits in io_uring, so a worker that slept there would never be woken.
pub fn do_without_io_uring() -> Result<()> {
    use libc::*;
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, SYS_io_uring_setup as u32),
        step(BPF_RET, 0, SECCOMP_RET_ERRNO | ENOSYS as u32),
        step(BPF_RET, 0, SECCOMP_RET_ALLOW),
    ];
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the kernel only reads the program, which outlives the call.
    let code = unsafe { prctl(PR_SET_SECCOMP, c_ulong::from(SECCOMP_MODE_FILTER), &program) };
    ensure!(code == 0, "cannot filter system calls: {}", io::Error::last_os_error());
    Ok(())
}

/// Starts or stops counting on this thread, like `CALLGRIND_TOGGLE_COLLECT` in
/// `<valgrind/callgrind.h>`. Does nothing unless `wanted` is true.
#[inline(always)]
pub fn toggle_if(wanted: bool) {
    if !wanted {
        return;
    }
    const TOGGLE_COLLECT: u64 = u32::from_be_bytes([b'C', b'T', 0, 2]) as u64;
    let request = [TOGGLE_COLLECT, 0, 0, 0, 0, 0];
    // SAFETY: this is valgrind's marker for a client request. The rotations add up to 128 bits, so
    // they leave rdi unchanged. Valgrind only reads `request` and writes rdx.
    unsafe {
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &request, inout("rdx") 0u64 => _, options(nostack),
        );
    }
}
