//! The statistics of `verbring run`: the device's, and the runner's count of system calls.

use std::fs::File;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::{io, thread};

use anyhow::Context;
use nix::sys::signal::SigSet;
use serde_json::{Value, json};
use verbring_host::Device;
use verbring_vm::Guest;

#[derive(Clone)]
pub struct Source {
    device: Arc<Device>,
    guest: Guest,
}

impl Source {
    pub fn new(device: Arc<Device>, guest: Guest) -> Self {
        Self { device, guest }
    }

    fn read(&self) -> Value {
        let mut stats = json!(self.device.stats());
        stats["exits"]["syscall"] = self.guest.syscall_exits().into();
        stats
    }

    /// Answers each byte on `socket` with one line, until the result is dropped.
    pub fn serve(&self, socket: UnixStream) -> io::Result<Server> {
        let (source, mut peer) = (self.clone(), socket.try_clone()?);
        let thread = thread::Builder::new().name("verbring-stats".into()).spawn(move || {
            // Signals are for the guest.
            SigSet::all().thread_block().expect("a valid set");
            while peer.read_exact(&mut [0]).is_ok()
                && peer.write_all(format!("{}\n", source.read()).as_bytes()).is_ok()
            {}
        })?;
        Ok(Server { socket, thread: Some(thread) })
    }
}

pub struct Server {
    socket: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}

/// Takes over an inherited socket, so that the guest does not inherit it too.
pub fn adopt_socket(descriptor: RawFd) -> anyhow::Result<UnixStream> {
    // SAFETY: the call takes no pointer.
    let open =
        descriptor > 2 && unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) } == 0;
    anyhow::ensure!(open, "--stats-socket {descriptor} names no inherited socket");
    // SAFETY: the descriptor is open, and this process has opened none yet.
    Ok(unsafe { UnixStream::from_raw_fd(descriptor) })
}

/// The `--stats` file. It is opened first, since the guest may change the folder, and keeps its
/// old content until there is new.
pub struct Output {
    file: File,
    path: PathBuf,
}

impl Output {
    pub fn open(path: PathBuf) -> anyhow::Result<Self> {
        let file = File::options().create(true).append(true).open(&path);
        Ok(Self {
            file: file.with_context(|| format!("cannot write statistics to {path:?}"))?,
            path,
        })
    }

    pub fn write(mut self, source: &Source) -> anyhow::Result<()> {
        let mut replace = || {
            // Not `/dev/stdout`, where the guest's output may have gone.
            let stream = ["/dev/stdout", "/dev/stderr", "/dev/fd"]
                .iter()
                .any(|name| self.path.starts_with(name));
            if !stream && self.file.metadata()?.is_file() {
                self.file.set_len(0)?;
            }
            self.file.write_all(format!("{:#}\n", source.read()).as_bytes())
        };
        replace().with_context(|| format!("cannot write statistics to {:?}", self.path))
    }
}
