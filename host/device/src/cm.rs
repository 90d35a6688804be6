//! RDMA-CM as a guest sees it: event channels, and the commands that Linux accepts on them.
//!
//! The adapter's [`ConnectionManager`] makes the connections. Its events must reach a guest even
//! while that sleeps, so opening the first channel starts a thread that waits for them.

mod command;
mod queue_pairs;
mod session;

use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use verbring_abi::Errno;

use crate::Device;
use crate::events::Notifier;
use crate::hca::{ConnectionManager, Hca};
use crate::limits::Budget;
use crate::memory::{LegacyPointer, Memory};
use crate::workers::with_signals_blocked;
pub(crate) use queue_pairs::{OwnQueuePairs, Ownership};
use session::{Readiness, Session};

/// Absent once the device has ended or the manager has panicked.
type Shared = Arc<Mutex<Option<Session>>>;

/// An RDMA-CM event channel: what a Linux program gets by opening `/dev/infiniband/rdma_cm`.
/// Dropping it destroys its identifiers.
pub struct CmChannel {
    session: Shared,
    number: usize,
}

impl Device {
    /// Opens an event channel for a VMM that shows it as a file. The eventfd `notifier` is readable
    /// while an event waits. Whoever reads it must then ask for an event, which signals it again if
    /// there are more.
    pub fn open_cm_channel(&self, notifier: OwnedFd) -> Result<CmChannel, Errno> {
        let channel = self.handlers().new_cm_channel()?;
        let notifier = Readiness::File(Notifier::checked(notifier)?);
        channel.with(|session| session.attach_notifier(channel.number, notifier)).map(|()| channel)
    }

    /// Runs the guest's command of `len` bytes. `address` is its guest-physical address plus
    /// `Config::window_base`. It never blocks: asking for an event when none waits gives `EAGAIN`.
    pub fn write_cm_command(
        &self,
        channel: &CmChannel,
        address: u64,
        len: u64,
    ) -> Result<(), Errno> {
        let write = AssertUnwindSafe(|| self.handlers().run_cm_command(channel, address, len));
        catch_unwind(write).unwrap_or_else(|_| Err(self.handlers().survive_panic()))
    }
}

impl CmChannel {
    fn with<T>(&self, action: impl FnOnce(&mut Session) -> Result<T, Errno>) -> Result<T, Errno> {
        action(self.session.lock().as_mut().ok_or(Errno::ENODEV)?)
    }

    pub(crate) fn attach_notifier(&self, descriptor: OwnedFd) -> Result<(), Errno> {
        let notifier = Readiness::Interrupt(Notifier::checked(descriptor)?);
        self.with(|session| session.attach_notifier(self.number, notifier))
    }

    pub(crate) fn write(
        &self,
        memory: &Memory,
        address: LegacyPointer,
        len: u64,
    ) -> Result<(), Errno> {
        let request = command::read(memory, address, len)?;
        self.with(|session| session.serve(self.number, request, memory))
    }
}

impl Drop for CmChannel {
    fn drop(&mut self) {
        if let Some(session) = &mut *self.session.lock() {
            session.close_channel(self.number);
        }
    }
}

/// A device's side of RDMA-CM. It costs nothing until the guest opens a channel.
#[derive(Default)]
pub(crate) struct Connections {
    pub queue_pairs: OwnQueuePairs,
    running: Mutex<Option<Running>>,
}

impl Connections {
    pub fn open_channel(&self, hca: &dyn Hca, budget: &Budget) -> Result<CmChannel, Errno> {
        let mut running = self.running.lock();
        let session = match &mut *running {
            Some(running) => running.session.clone(),
            none => {
                let started = Running::start(hca.connection_manager()?, budget, &self.queue_pairs);
                none.insert(started?).session.clone()
            }
        };
        let number = session.lock().as_mut().ok_or(Errno::ENODEV)?.open_channel()?;
        Ok(CmChannel { session, number })
    }

    /// Ends every connection. A channel that outlives this refuses all commands.
    pub fn stop(&mut self) {
        *self.running.get_mut() = None;
    }
}

struct Running {
    session: Shared,
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Running {
    fn start(
        manager: Box<dyn ConnectionManager>,
        budget: &Budget,
        queue_pairs: &OwnQueuePairs,
    ) -> Result<Self, Errno> {
        let errno = |error: std::io::Error| error.raw_os_error().map_or(Errno::EIO, Errno);
        let wake = manager.wake_fd().try_clone_to_owned().map_err(errno)?;
        let stop =
            Arc::new(eventfd(0, EventfdFlags::CLOEXEC).map_err(|error| errno(error.into()))?);
        let session = Session::new(manager, budget.clone(), queue_pairs.clone());
        let session = Arc::new(Mutex::new(Some(session)));
        let its_session = session.clone();
        let its_stop = stop.clone();
        let builder = thread::Builder::new().name("verbring-cm".into());
        let spawn = || builder.spawn(move || attend(&its_session, &wake, &its_stop));
        Ok(Self { session, stop, thread: Some(with_signals_blocked(spawn).map_err(errno)?) })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.stop, &1_u64.to_ne_bytes());
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
        *self.session.lock() = None;
    }
}

/// Takes the manager's events to their channels until `stop` is signalled.
fn attend(session: &Shared, wake: &OwnedFd, stop: &OwnedFd) {
    loop {
        let mut watched = [stop, wake].map(|descriptor| PollFd::new(descriptor, PollFlags::IN));
        if poll(&mut watched, None).is_ok() && !watched[0].revents().is_empty() {
            return;
        }
        let mut session = session.lock();
        let collect = AssertUnwindSafe(|| session.as_mut().map(Session::collect_events));
        if catch_unwind(collect).is_err() {
            tracing::error!("the connection manager panicked, which ends the guest's connections");
            *session = None;
            return;
        }
    }
}
