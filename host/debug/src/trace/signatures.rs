//! How each argument of each system call is to be shown.

use syscalls::Sysno::{self, *};

use self::Argument::*;

#[derive(Clone, Copy)]
pub enum Argument {
    /// A 32-bit number, such as a descriptor.
    Int,
    /// A size or an offset.
    Long,
    /// An address.
    Hex,
    Flags,
    /// A file's permissions.
    Mode,
    /// A descriptor, or `AT_FDCWD`.
    Folder,
    Path,
    /// A buffer that the call reads. The next argument is its length.
    Input,
    /// A buffer that the call fills. The next argument is its size, and the call's result is the
    /// number of bytes filled.
    Output,
}

pub fn returns_address(call: Sysno) -> bool {
    matches!(call, brk | mmap | mremap | shmat)
}

/// A call that is not listed shows all six registers.
#[rustfmt::skip]
pub fn signature(call: Sysno) -> &'static [Argument] {
    match call {
        // Reading and writing
        read => &[Int, Output, Long],
        pread64 => &[Int, Output, Long, Long],
        write => &[Int, Input, Long],
        pwrite64 => &[Int, Input, Long, Long],
        readv | writev | getdents64 | bind | connect => &[Int, Hex, Int],
        preadv | pwritev => &[Int, Hex, Int, Long],
        sendfile => &[Int, Int, Hex, Long],
        copy_file_range | splice => &[Int, Hex, Int, Hex, Long, Flags],
        lseek => &[Int, Long, Int],
        ftruncate => &[Int, Long],
        fallocate => &[Int, Flags, Long, Long],
        fadvise64 => &[Int, Long, Long, Int],

        // Descriptors
        open => &[Path, Flags, Mode],
        openat => &[Folder, Path, Flags, Mode],
        memfd_create | access => &[Path, Flags],
        close | dup | fsync | fdatasync | syncfs | fchdir | epoll_create => &[Int],
        dup2 | flock | listen | shutdown | inotify_rm_watch => &[Int, Int],
        dup3 | close_range => &[Int, Int, Flags],
        pipe2 => &[Hex, Flags],
        eventfd2 | timerfd_create => &[Int, Flags],
        epoll_create1 | inotify_init1 => &[Flags],
        fcntl => &[Int, Int, Hex],
        ioctl => &[Int, Flags, Hex],

        // Files and folders
        chdir | rmdir | unlink => &[Path],
        stat | lstat | statfs | utime | utimes => &[Path, Hex],
        creat | mkdir | chmod => &[Path, Mode],
        mknod => &[Path, Mode, Hex],
        truncate => &[Path, Long],
        chown | lchown => &[Path, Int, Int],
        rename | link | symlink => &[Path, Path],
        readlink => &[Path, Output, Long],
        getxattr | lgetxattr => &[Path, Path, Hex, Long],
        listxattr | llistxattr => &[Path, Hex, Long],
        fstat | fstatfs => &[Int, Hex],
        fchmod => &[Int, Mode],
        newfstatat | utimensat => &[Folder, Path, Hex, Flags],
        statx => &[Folder, Path, Flags, Flags, Hex],
        faccessat | unlinkat => &[Folder, Path, Flags],
        faccessat2 => &[Folder, Path, Flags, Flags],
        mkdirat | fchmodat => &[Folder, Path, Mode],
        mknodat => &[Folder, Path, Mode, Hex],
        fchownat => &[Folder, Path, Int, Int, Flags],
        renameat => &[Folder, Path, Folder, Path],
        renameat2 | linkat => &[Folder, Path, Folder, Path, Flags],
        symlinkat => &[Path, Folder, Path],
        readlinkat => &[Folder, Path, Output, Long],
        inotify_add_watch => &[Int, Path, Flags],
        getcwd => &[Output, Long],
        umask => &[Mode],

        // Waiting on descriptors
        poll => &[Hex, Int, Int],
        ppoll => &[Hex, Int, Hex, Hex, Long],
        select => &[Int, Hex, Hex, Hex, Hex],
        pselect6 => &[Int, Hex, Hex, Hex, Hex, Hex],
        epoll_ctl => &[Int, Int, Int, Hex],
        epoll_wait => &[Int, Hex, Int, Int],
        epoll_pwait => &[Int, Hex, Int, Int, Hex, Long],

        // Sockets
        socket => &[Int, Flags, Int],
        socketpair => &[Int, Flags, Int, Hex],
        accept | getsockname | getpeername => &[Int, Hex, Hex],
        accept4 => &[Int, Hex, Hex, Flags],
        setsockopt => &[Int, Int, Int, Input, Int],
        getsockopt => &[Int, Int, Int, Hex, Hex],
        sendto => &[Int, Input, Long, Flags, Hex, Int],
        recvfrom => &[Int, Output, Long, Flags, Hex, Hex],
        sendmsg | recvmsg => &[Int, Hex, Flags],
        sendmmsg => &[Int, Hex, Int, Flags],

        // Memory
        mmap => &[Hex, Long, Flags, Flags, Int, Hex],
        munmap | mlock | munlock | set_robust_list | rt_sigsuspend | rt_sigpending => &[Hex, Long],
        mprotect | msync | mlock2 | getrandom => &[Hex, Long, Flags],
        madvise => &[Hex, Long, Int],
        mremap => &[Hex, Long, Long, Flags, Hex],
        mincore => &[Hex, Long, Hex],
        shmget => &[Int, Long, Flags],
        shmat => &[Int, Hex, Flags],
        shmctl => &[Int, Int, Hex],
        process_vm_readv | process_vm_writev => &[Int, Hex, Long, Hex, Long, Flags],

        // Programs, threads and scheduling
        execve => &[Path, Hex, Hex],
        execveat => &[Folder, Path, Hex, Hex, Flags],
        clone => &[Hex, Hex, Hex, Hex, Hex],
        clone3 => &[Hex, Long],
        rseq => &[Hex, Int, Flags, Flags],
        exit | exit_group | alarm | timer_delete | getpgid | getsid | sched_getscheduler => &[Int],
        arch_prctl => &[Flags, Hex],
        prctl => &[Int, Hex, Hex, Hex, Hex],
        futex => &[Hex, Flags, Int, Hex, Hex, Flags],
        sched_setaffinity | sched_getaffinity => &[Int, Long, Hex],
        wait4 => &[Int, Hex, Flags, Hex],

        // Signals
        rt_sigaction | rt_sigprocmask => &[Int, Hex, Hex, Long],
        rt_sigtimedwait => &[Hex, Hex, Hex, Long],
        kill | tkill | setpgid | getpriority => &[Int, Int],
        tgkill | setpriority | fchown => &[Int, Int, Int],

        // Time
        clock_gettime | clock_getres | getitimer | timer_gettime | timerfd_gettime => &[Int, Hex],
        clock_nanosleep | timer_settime | timerfd_settime => &[Int, Flags, Hex, Hex],
        setitimer | timer_create => &[Int, Hex, Hex],

        // The process and the machine
        getrlimit | setrlimit | getrusage | getgroups => &[Int, Hex],
        prlimit64 => &[Int, Int, Hex, Hex],
        getpid | getppid | gettid | getpgrp | getuid | geteuid | getgid | getegid | setsid => &[],
        fork | vfork | pause | sched_yield | rt_sigreturn => &[],
        brk | pipe | shmdt | set_tid_address | time | times | uname | sysinfo => &[Hex],
        nanosleep | gettimeofday | sigaltstack | getcpu | capget => &[Hex, Hex],
        _ => &[Hex; 6],
    }
}
