//! The statistics of `verbring run`: the device's, and the runner's count of system calls.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::{io, thread};

use nix::sys::signal::SigSet;
use serde_json::{Value, json};
use verbring_vm::Guest;

use crate::device::Attached;

#[derive(Clone)]
pub struct Source {
    device: Arc<Attached>,
    guest: Guest,
}

impl Source {
    pub fn new(device: Arc<Attached>, guest: Guest) -> Self {
        Self { device, guest }
    }

    pub fn read(&self) -> Value {
        let mut stats = json!(self.device.stats());
        stats["exits"]["syscall"] = self.guest.syscall_exits().into();
        stats
    }

    /// Answers each byte on `socket` with one line, until the result is dropped.
    pub fn serve(&self, socket: UnixStream) -> io::Result<Server> {
        let source = self.clone();
        let mut peer = socket.try_clone()?;
        let thread = thread::Builder::new().name("verbring-stats".into()).spawn(move || {
            // Signals are for the guest.
            SigSet::all().thread_block().expect("a valid set");
            while peer.read_exact(&mut [0]).is_ok() {
                if peer.write_all(format!("{}\n", source.read()).as_bytes()).is_err() {
                    break;
                }
            }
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
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// Takes over an inherited socket, so that the guest does not inherit it too.
pub fn adopt_socket(descriptor: RawFd) -> anyhow::Result<UnixStream> {
    // SAFETY: the call takes no pointer.
    let open =
        descriptor > 2 && unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) } == 0;
    anyhow::ensure!(open, "--stats-socket {descriptor} names no inherited socket");
    // SAFETY: the descriptor is open. This process has opened none of its own yet, so it is an
    // inherited one that nothing else owns.
    Ok(unsafe { UnixStream::from_raw_fd(descriptor) })
}
