//! Lets a process that Landlock confines open its peers' descriptors.
//!
//! Landlock shields processes in different domains from each other, `/proc/PID/fd` included,
//! whatever paths it allows. So a process that will confine itself first starts a *broker*: a child
//! that stays outside, and opens a peer's memory files and pipes for it. It opens nothing else.

use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use zerocopy::IntoBytes;

/// Landlock confines a process for good, so the broker lasts as long as the process does.
static BROKER: Mutex<Option<OwnedFd>> = Mutex::new(None);

/// How to open a descriptor.
#[derive(Clone, Copy)]
pub enum Access {
    /// With `O_PATH`, only to learn which file it is.
    Name,
    Read,
    Write,
}

impl Access {
    const ALL: [Self; 3] = [Self::Name, Self::Read, Self::Write];

    fn open(self, path: &Path) -> Result<OwnedFd, Errno> {
        let flags = match self {
            Self::Name => OFlags::PATH,
            Self::Read => OFlags::RDONLY | OFlags::NONBLOCK,
            Self::Write => OFlags::RDWR | OFlags::NONBLOCK,
        };
        rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty())
    }
}

/// Lets this process's software adapters reach their peers after it has confined itself with
/// Landlock. Call it before that.
///
/// This forks a small process, which ends when the caller's does. It opens only the memfds and
/// pipes of processes that have a software adapter, and never a file in a file system.
pub fn start_broker() -> io::Result<()> {
    let mut broker = BROKER.lock();
    if broker.is_none() {
        *broker = Some(fork_broker()?);
    }
    Ok(())
}

fn fork_broker() -> io::Result<OwnedFd> {
    let (ours, theirs) =
        net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    // SAFETY: other threads may hold locks at the fork, but the child takes only the allocator's,
    // which the C library resets. The child closes descriptors that Rust values own, but calls
    // `_exit` before any of those is dropped.
    unsafe {
        match libc::fork() {
            ..0 => Err(io::Error::last_os_error()),
            1.. => Ok(ours),
            0 => {
                // Close every inherited descriptor but the socket. Otherwise the child would keep a
                // LID, a file lock or a pipe alive after its owner had closed it.
                let socket = theirs.as_raw_fd();
                drop(ours);
                if socket > 0 {
                    libc::syscall(libc::SYS_close_range, 0, socket - 1, 0);
                }
                libc::syscall(libc::SYS_close_range, socket + 1, u32::MAX, 0);
                while answer(&theirs).is_ok() {}
                libc::_exit(0)
            }
        }
    }
}

/// Opens `/proc/PID/fd/N`, through the broker if there is one.
pub fn open(path: &Path, access: Access) -> io::Result<File> {
    let opened = match &*BROKER.lock() {
        Some(socket) => ask(socket, path, access),
        None => access.open(path),
    };
    Ok(opened?.into())
}

/// What `/proc/PID/fd/N` leads to.
pub fn read_link(path: &Path) -> io::Result<PathBuf> {
    if BROKER.lock().is_none() {
        return fs::read_link(path);
    }
    fs::read_link(own_path(&open(path, Access::Name)?))
}

fn own_path(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Asks the broker to open `path`. The request holds the PID, the descriptor's number and the
/// access mode. The reply is an errno, or zero with the opened descriptor attached.
fn ask(socket: &OwnedFd, path: &Path, access: Access) -> Result<OwnedFd, Errno> {
    let number = |index| path.iter().nth(index)?.to_str()?.parse::<u32>().ok();
    let (process, descriptor) = number(2).zip(number(4)).ok_or(Errno::NOENT)?;
    let request = [process, descriptor, access as u32];
    retry_on_intr(|| net::send(socket, request.as_bytes(), SendFlags::NOSIGNAL))?;

    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let mut errno = libc::EPIPE;
    let mut parts = [IoSliceMut::new(errno.as_mut_bytes())];
    retry_on_intr(|| net::recvmsg(socket, &mut parts, &mut control, RecvFlags::CMSG_CLOEXEC))?;
    match control.drain().next() {
        _ if errno != 0 => Err(Errno::from_raw_os_error(errno)),
        Some(RecvAncillaryMessage::ScmRights(mut files)) => files.next().ok_or(Errno::MFILE),
        // The kernel drops a descriptor that this process has no room for.
        _ => Err(Errno::MFILE),
    }
}

/// Serves one request. It fails once the parent has ended.
fn answer(socket: &OwnedFd) -> Result<(), Errno> {
    let mut request = [0_u32; 3];
    if retry_on_intr(|| net::recv(socket, request.as_mut_bytes(), RecvFlags::empty()))?.0 == 0 {
        return Err(Errno::PIPE);
    }
    let opened = open_if_allowed(request);
    let errno = opened.as_ref().map_or_else(|errno| errno.raw_os_error(), |_| 0);
    let files = Vec::from_iter(opened.iter().map(AsFd::as_fd));
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let parts = [IoSlice::new(errno.as_bytes())];
    retry_on_intr(|| net::sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL)).map(drop)
}

/// The parent may have been taken over by its guest, so this trusts no request.
fn open_if_allowed([process, descriptor, access]: [u32; 3]) -> Result<OwnedFd, Errno> {
    let access = Access::ALL.get(access as usize).ok_or(Errno::INVAL)?;
    let folder = PathBuf::from(format!("/proc/{process}/fd"));
    // Open with `O_PATH` first and reopen through that, so that the file cannot be swapped between
    // the check and the open.
    let held = Access::Name.open(&folder.join(descriptor.to_string()))?;
    let is_named = |path: &Path, start: &str| {
        fs::read_link(path).is_ok_and(|to| to.to_string_lossy().starts_with(start))
    };
    let has_adapter = || {
        let mut entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        entries.any(|entry| is_named(&entry.path(), "/memfd:verbring-soft-"))
    };
    let path = own_path(&held);
    if (is_named(&path, "/memfd:") || is_named(&path, "pipe:[")) && has_adapter() {
        access.open(&path)
    } else {
        Err(Errno::ACCESS)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use verbring_testing::Running;

    use super::*;

    #[test]
    fn it_opens_only_the_memory_files_and_pipes_of_adapters() {
        verbring_testing::with_time_limit(|| {
            let broker = fork_broker().unwrap();
            let _adapter = crate::SoftHca::new().unwrap();
            let ask = |process: u32, descriptor: i32, access| {
                ask(&broker, format!("/proc/{process}/fd/{descriptor}").as_ref(), access)
            };
            let own = std::process::id();
            let ram = verbring_host::shared_ram(4096).unwrap();
            let ram = ram.file_offset().unwrap().file().as_raw_fd();
            let mut readable = File::from(ask(own, ram, Access::Read).unwrap());
            assert_eq!(readable.read_to_end(&mut Vec::new()).unwrap(), 4096);
            assert!(readable.set_len(8192).is_err());
            File::from(ask(own, ram, Access::Write).unwrap()).set_len(8192).unwrap();
            assert!(ask(own, io::pipe().unwrap().0.as_raw_fd(), Access::Write).is_ok());

            let program = File::open(std::env::current_exe().unwrap()).unwrap();
            for access in Access::ALL {
                assert_eq!(ask(own, program.as_raw_fd(), access).err(), Some(Errno::ACCESS));
                assert_eq!(ask(own, i32::MAX, access).err(), Some(Errno::NOENT));
            }
            // The echo shows that it has started, and so no longer has our descriptors.
            let mut stranger = Running::start(Command::new("cat").stdin(Stdio::piped()));
            stranger.say("ready");
            stranger.wait_for_line("ready");
            assert_eq!(ask(stranger.child().id(), 0, Access::Write).err(), Some(Errno::ACCESS));
        });
    }
}
