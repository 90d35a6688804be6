//! Calls whose arguments depend on a command. Only commands with known arguments pass.

use std::os::fd::AsFd;

use libc::*;
use rustix::io::{Errno, Result};

use super::forward::Arg::{self, Fd, In, Int, Ptr};
use super::forward::{Call, forward, futex_scope};
use super::{Request, files};
use crate::thread::Thread;

fn unsupported(request: Request, command: u64, error: Errno) -> Result<u64> {
    tracing::debug!("unsupported command {command:#x} of {}", request.name());
    Err(error)
}

pub fn fcntl(thread: &mut Thread, request: Request) -> Result<u64> {
    let [number, command, value, ..] = request.args;
    let last = match command as i32 {
        F_DUPFD => return files::duplicate(thread, number, value as u32, false),
        F_DUPFD_CLOEXEC => return files::duplicate(thread, number, value as u32, true),
        F_GETFD | F_SETFD | F_GETFL | F_SETFL | F_GETOWN | F_SETOWN => Int,
        F_GETPIPE_SZ | F_SETPIPE_SZ | F_GET_SEALS | F_ADD_SEALS => Int,
        F_SETLK | F_SETLKW => {
            let descriptor = thread.descriptors().get(number as i32)?;
            let entry = thread.memory().file_entry(descriptor.as_fd())?;
            descriptor.locked_file.get_or_init(|| entry);
            In
        }
        F_GETLK | F_OFD_GETLK | F_OFD_SETLK | F_OFD_SETLKW => Ptr,
        _ => return unsupported(request, command, Errno::INVAL),
    };
    forward(thread, request, &[Fd, Int, last])
}

pub fn ioctl(thread: &mut Thread, request: Request) -> Result<u64> {
    const TCGETS2: u64 = 0x802c_542a;
    const TCSETS2: u64 = 0x402c_542b;
    const TCSETSF2: u64 = 0x402c_542d;
    let command = u64::from(request.args[1] as u32);
    let last = match command {
        FIOCLEX | FIONCLEX | TCSBRK | TCXONC | TCFLSH => Int,
        FIONREAD | FIONBIO | FIOASYNC | TIOCOUTQ | TIOCGPTN | TIOCSPTLCK => Ptr,
        TCGETS..=TCSETSF | TCGETS2 | TCSETS2..=TCSETSF2 => Ptr,
        TIOCGPGRP | TIOCSPGRP | TIOCGSID | TIOCGWINSZ | TIOCSWINSZ => Ptr,
        SIOCGIFNAME | SIOCGIFFLAGS | SIOCGIFADDR | SIOCGIFDSTADDR | SIOCGIFBRDADDR => Ptr,
        SIOCGIFNETMASK | SIOCGIFMETRIC | SIOCGIFMTU | SIOCGIFHWADDR | SIOCGIFINDEX => Ptr,
        SIOCGIFCONF => return list_interfaces(thread, request),
        _ => {
            thread.descriptors().get(request.args[0] as i32)?;
            return unsupported(request, command, Errno::NOTTY);
        }
    };
    forward(thread, request, &[Fd, Int, last])
}

fn list_interfaces(thread: &Thread, request: Request) -> Result<u64> {
    let memory = thread.memory();
    let address = request.args[2];
    let [len, buffer]: [u64; 2] = memory.read(address)?;
    let mut call = Call::new(thread, request, &[Fd, Int])?;
    let mut list = [len, call.output(buffer, u64::from(len as u32))?];
    call.lend(2, &mut list).run()?;
    memory.write(address, &(list[0] as u32)).map(|()| 0)
}

pub fn prctl(thread: &mut Thread, request: Request) -> Result<u64> {
    let second = match request.args[0] as i32 {
        PR_SET_NAME | PR_GET_NAME | PR_GET_PDEATHSIG => Ptr,
        PR_SET_PDEATHSIG | PR_GET_DUMPABLE | PR_SET_PTRACER | PR_CAPBSET_READ => Int,
        PR_GET_TIMERSLACK | PR_SET_TIMERSLACK | PR_GET_NO_NEW_PRIVS | PR_SET_NO_NEW_PRIVS => Int,
        _ => return unsupported(request, request.args[0], Errno::INVAL),
    };
    forward(thread, request, &[Int, second])
}

pub fn futex(thread: &mut Thread, mut request: Request) -> Result<u64> {
    let [word, command, _, _, second_word, _] = request.args;
    let (kinds, other): (&[Arg], u64) = match command as i32 & FUTEX_CMD_MASK {
        FUTEX_WAIT | FUTEX_WAIT_BITSET => (&[In, Int, Int, In, Int, Int], word),
        FUTEX_WAKE | FUTEX_WAKE_BITSET => (&[In, Int, Int, Int, Int, Int], word),
        FUTEX_LOCK_PI | FUTEX_LOCK_PI2 => (&[Ptr, Int, Int, In, Int, Int], word),
        FUTEX_UNLOCK_PI | FUTEX_TRYLOCK_PI => (&[Ptr, Int, Int, Int, Int, Int], word),
        FUTEX_REQUEUE | FUTEX_CMP_REQUEUE | FUTEX_WAKE_OP => {
            (&[In, Int, Int, Int, Ptr, Int], second_word)
        }
        _ => return unsupported(request, command, Errno::NOSYS),
    };
    if command as i32 & FUTEX_PRIVATE_FLAG == 0 {
        let memory = thread.memory();
        request.args[1] |= (futex_scope(memory, word) & futex_scope(memory, other)) as u64;
    }
    forward(thread, request, kinds)
}
