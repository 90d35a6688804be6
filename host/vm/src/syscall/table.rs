//! Every system call that a guest has.
#![allow(non_upper_case_globals)]

use libc::*;

use super::Service::{self, Forward, Open, Own};
use super::forward::Arg::{self, At, Buf, Fd, In, InBuf, InIov, Int, Iov, Late, Path, Ptr};
use super::{
    control, device_files, exec, files, limits, memory, paths, poll, segments, signals, sockets,
    threads,
};
use crate::clock::SYS_REFRESH_CLOCKS;

/// What a sleep has left when a signal ends it.
const TIME_LEFT: Arg = Late(size_of::<timespec>());

#[rustfmt::skip]
pub(super) fn service(number: i64) -> Option<Service> {
    Some(match number {
        // Reading and writing
        SYS_read | SYS_pread64 => Forward(&[Fd, Buf, Int, Int]),
        SYS_write => Own(device_files::write),
        SYS_pwrite64 => Forward(&[Fd, InBuf, Int, Int]),
        SYS_readv | SYS_preadv | SYS_preadv2 => Forward(&[Fd, Iov, Int, Int, Int, Int]),
        SYS_writev | SYS_pwritev | SYS_pwritev2 => Forward(&[Fd, InIov, Int, Int, Int, Int]),
        SYS_sendfile => Forward(&[Fd, Fd, Ptr, Int]),
        SYS_copy_file_range | SYS_splice => Forward(&[Fd, Ptr, Fd, Ptr, Int, Int]),
        SYS_lseek | SYS_ftruncate | SYS_fallocate | SYS_fadvise64 | SYS_flock => Forward(&[Fd, Int, Int, Int]),
        SYS_fsync | SYS_fdatasync | SYS_syncfs => Forward(&[Fd]),

        // Descriptors
        SYS_open => Own(paths::open),
        SYS_openat => Own(paths::openat),
        SYS_creat => Open(&[Path, Int]),
        SYS_memfd_create => Open(&[Ptr, Int]),
        SYS_eventfd | SYS_eventfd2 | SYS_timerfd_create | SYS_inotify_init1 => Open(&[Int, Int]),
        SYS_pipe | SYS_pipe2 => Own(|thread, request| files::open_pair(thread, request, &[Int, Int], 0)),
        SYS_close => Own(|thread, request| thread.descriptors().close(request.args[0] as i32).map(|()| 0)),
        SYS_close_range => Own(files::close_range),
        SYS_dup => Own(|thread, request| files::duplicate(thread, request.args[0], 0, false)),
        SYS_dup2 => Own(files::dup2),
        SYS_dup3 => Own(files::dup3),
        SYS_fcntl => Own(control::fcntl),
        SYS_ioctl => Own(control::ioctl),

        // Files and folders
        SYS_stat | SYS_lstat | SYS_statfs | SYS_utime | SYS_utimes => Forward(&[Path, Ptr]),
        SYS_fstat | SYS_newfstatat => Own(device_files::status),
        SYS_fstatfs => Forward(&[Fd, Ptr]),
        SYS_utimensat => Forward(&[At, Path, Ptr, Int]),
        SYS_statx => Forward(&[At, Path, Int, Int, Ptr]),
        SYS_access | SYS_chdir | SYS_mkdir | SYS_rmdir | SYS_unlink | SYS_mknod => Forward(&[Path, Int, Int]),
        SYS_truncate | SYS_chmod | SYS_chown | SYS_lchown => Forward(&[Path, Int, Int]),
        SYS_fchdir | SYS_fchmod | SYS_fchown | SYS_inotify_rm_watch => Forward(&[Fd, Int, Int]),
        SYS_faccessat | SYS_faccessat2 | SYS_mkdirat | SYS_unlinkat => Forward(&[At, Path, Int, Int]),
        SYS_mknodat | SYS_fchmodat | SYS_fchownat => Forward(&[At, Path, Int, Int, Int]),
        SYS_rename | SYS_link => Forward(&[Path, Path]),
        SYS_renameat | SYS_renameat2 | SYS_linkat => Forward(&[At, Path, At, Path, Int]),
        SYS_symlink => Forward(&[Ptr, Path]),
        SYS_symlinkat => Forward(&[Ptr, At, Path]),
        SYS_readlink => Forward(&[Path, Buf, Int]),
        SYS_readlinkat => Forward(&[At, Path, Buf, Int]),
        SYS_getdents64 => Own(files::getdents64),
        SYS_getcwd => Forward(&[Buf, Int]),
        SYS_getxattr | SYS_lgetxattr => Forward(&[Path, Ptr, Buf, Int]),
        SYS_fgetxattr => Forward(&[Fd, Ptr, Buf, Int]),
        SYS_listxattr | SYS_llistxattr => Forward(&[Path, Buf, Int]),
        SYS_flistxattr => Forward(&[Fd, Buf, Int]),
        SYS_inotify_add_watch => Forward(&[Fd, Path, Int]),

        // Waiting on descriptors
        SYS_poll => Own(poll::poll),
        SYS_ppoll => Own(poll::ppoll),
        SYS_select => Own(poll::select),
        SYS_pselect6 => Own(poll::pselect6),
        SYS_epoll_create | SYS_epoll_create1 => Open(&[Int]),
        SYS_epoll_ctl => Forward(&[Fd, Int, Fd, Ptr]),
        SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2 => Own(poll::epoll_wait),

        // Sockets
        SYS_socket => Open(&[Int, Int, Int]),
        SYS_socketpair => Own(|thread, request| files::open_pair(thread, request, &[Int, Int, Int], 3)),
        SYS_bind | SYS_connect => Forward(&[Fd, In, Int]),
        SYS_listen | SYS_shutdown => Forward(&[Fd, Int]),
        SYS_accept | SYS_accept4 => Open(&[Fd, Ptr, Ptr, Int]),
        SYS_getsockname | SYS_getpeername => Forward(&[Fd, Ptr, Ptr]),
        SYS_setsockopt | SYS_getsockopt => Own(sockets::option),
        SYS_sendto => Forward(&[Fd, InBuf, Int, Int, InBuf, Int]),
        SYS_recvfrom => Own(sockets::recvfrom),
        SYS_sendmsg => Own(sockets::sendmsg),
        SYS_sendmmsg => Own(sockets::sendmmsg),
        SYS_recvmsg => Own(sockets::recvmsg),

        // Memory
        SYS_brk => Own(|thread, request| Ok(thread.memory().set_break(request.args[0]))),
        SYS_mmap => Own(memory::mmap),
        SYS_munmap => Own(|thread, request| thread.memory().unmap(request.args[0], request.args[1]).map(|()| 0)),
        SYS_mprotect => Own(memory::mprotect),
        SYS_madvise => Own(memory::madvise),
        SYS_mremap => Own(memory::mremap),
        SYS_shmget => Own(segments::shmget),
        SYS_shmat => Own(segments::shmat),
        SYS_shmdt => Own(segments::shmdt),
        SYS_shmctl => Own(segments::shmctl),
        SYS_msync | SYS_mlock | SYS_mlock2 | SYS_munlock => Own(memory::act_on_pages),
        SYS_mincore => Own(memory::mincore),
        SYS_mbind => Own(memory::mbind),
        SYS_set_mempolicy => Forward(&[Int, In, Int]),
        SYS_get_mempolicy => Forward(&[Ptr, Ptr, Int, In, Int]),
        SYS_process_vm_readv => Own(memory::read_process),
        SYS_process_vm_writev => Own(memory::write_process),

        // Programs, threads and scheduling
        SYS_execve => Own(exec::execve),
        SYS_execveat => Own(exec::execveat),
        SYS_fork | SYS_vfork => Own(|_, _| exec::refuse_fork()),
        SYS_clone => Own(threads::clone),
        SYS_clone3 => Own(threads::clone3),
        SYS_exit => Own(threads::exit),
        SYS_exit_group => Own(threads::exit_group),
        SYS_set_tid_address => Own(threads::set_tid_address),
        SYS_set_robust_list => Own(threads::set_robust_list),
        SYS_arch_prctl => Own(threads::arch_prctl),
        SYS_futex => Own(control::futex),
        SYS_prctl => Own(control::prctl),
        SYS_sched_yield => Own(threads::sched_yield),
        SYS_sched_getscheduler | SYS_sched_get_priority_min | SYS_sched_get_priority_max => Forward(&[Int]),
        SYS_sched_setaffinity | SYS_sched_getaffinity | SYS_sched_setscheduler => Forward(&[Int, Int, Ptr]),
        SYS_sched_getparam | SYS_sched_setparam => Forward(&[Int, Ptr]),
        SYS_getpriority | SYS_setpriority => Forward(&[Int, Int, Int]),
        SYS_getcpu => Forward(&[Ptr, Ptr]),

        // Signals
        SYS_rt_sigaction => Own(signals::sigaction),
        SYS_rt_sigprocmask => Own(signals::sigprocmask),
        SYS_rt_sigreturn => Own(|thread, _| thread.leave_handler()),
        SYS_rt_sigsuspend => Own(signals::sigsuspend),
        SYS_rt_sigtimedwait => Own(signals::sigtimedwait),
        SYS_rt_sigpending => Forward(&[Buf, Int]),
        SYS_rt_sigqueueinfo => Own(|thread, request| signals::queue(thread, request, 1)),
        SYS_rt_tgsigqueueinfo => Own(|thread, request| signals::queue(thread, request, 2)),
        SYS_sigaltstack => Own(signals::sigaltstack),
        SYS_signalfd4 => Own(signals::signalfd4),
        SYS_kill | SYS_tkill | SYS_tgkill | SYS_pause => Forward(&[Int, Int, Int]),

        // Time
        SYS_clock_gettime | SYS_clock_getres | SYS_getitimer | SYS_timer_gettime => Forward(&[Int, Ptr]),
        SYS_gettimeofday => Forward(&[Ptr, Ptr]),
        SYS_nanosleep => Forward(&[In, TIME_LEFT]),
        SYS_clock_nanosleep => Forward(&[Int, Int, In, TIME_LEFT]),
        SYS_time | SYS_times => Forward(&[Ptr]),
        SYS_timer_settime => Forward(&[Int, Int, Ptr, Ptr]),
        SYS_alarm | SYS_timer_getoverrun => Forward(&[Int]),
        SYS_setitimer => Forward(&[Int, Ptr, Ptr]),
        SYS_timer_create => Own(signals::timer_create),
        SYS_timer_delete => Own(signals::timer_delete),
        SYS_timerfd_settime => Forward(&[Fd, Int, Ptr, Ptr]),
        SYS_timerfd_gettime => Forward(&[Fd, Ptr]),
        SYS_REFRESH_CLOCKS => Own(|thread, request| {
            thread.process.clocks.refresh(thread.memory(), request.args[0]);
            Ok(0)
        }),

        // The process and the machine
        SYS_getpid | SYS_getppid | SYS_gettid | SYS_getpgrp | SYS_setsid => Forward(&[]),
        SYS_getuid | SYS_geteuid | SYS_getgid | SYS_getegid => Forward(&[]),
        SYS_getpgid | SYS_setpgid | SYS_getsid | SYS_umask => Forward(&[Int, Int]),
        SYS_getresuid | SYS_getresgid => Forward(&[Ptr, Ptr, Ptr]),
        SYS_getgroups | SYS_getrusage => Forward(&[Int, Ptr]),
        SYS_getrlimit => Own(limits::getrlimit),
        SYS_setrlimit => Own(limits::setrlimit),
        SYS_prlimit64 => Own(limits::prlimit),
        SYS_capget => Forward(&[Ptr, Ptr]),
        SYS_wait4 => Forward(&[Int, Ptr, Int, Ptr]),
        SYS_uname | SYS_sysinfo => Forward(&[Ptr]),
        SYS_getrandom => Forward(&[Buf, Int, Int]),
        _ => return None,
    })
}
