//! Puts a worker to sleep until one of a few descriptors, such as the doorbell, is written to.
//!
//! The wait is edge-triggered, so every worker sees every doorbell and none has to read the
//! eventfd.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use io_uring::{IoUring, cqueue, opcode, types};
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};

fn uring() -> io::Result<IoUring> {
    // With deferred task work the kernel processes completions only when this thread waits for
    // them, so a doorbell never interrupts a worker that is awake.
    IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(8)
}

/// Whether workers can sleep in io_uring. If not, they use `poll`.
pub fn check_io_uring() -> io::Result<()> {
    uring().map(drop)
}

pub(super) enum Sleeper {
    Uring {
        ring: Box<IoUring>,
        unarmed: Vec<RawFd>,
    },
    /// For kernels before 6.1, and where io_uring is forbidden, as in Docker.
    Poll(OwnedFd),
}

impl Sleeper {
    /// Must be called on the thread that will sleep. `sources` must outlive the sleeper.
    pub fn new(sources: Vec<RawFd>) -> io::Result<Self> {
        Self::with_uring(sources.clone()).or_else(|error| {
            tracing::debug!(%error, "no io_uring; sleeping in poll");
            Self::with_poll(&sources)
        })
    }

    pub fn with_uring(unarmed: Vec<RawFd>) -> io::Result<Self> {
        Ok(Self::Uring { ring: Box::new(uring()?), unarmed })
    }

    pub fn with_poll(sources: &[RawFd]) -> io::Result<Self> {
        let edges = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for &source in sources {
            // SAFETY: `Sleeper::new` requires the sources to outlive the sleeper, so this one is
            // open.
            let source = unsafe { BorrowedFd::borrow_raw(source) };
            let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
            epoll::add(&edges, source, epoll::EventData::new_u64(0), flags)?;
        }
        Ok(Self::Poll(edges))
    }

    /// Returns once a source was written to since the last return, after `limit`, or spuriously.
    pub fn sleep(&mut self, limit: Option<Duration>) -> io::Result<()> {
        let slept = match self {
            Self::Uring { ring, unarmed } => sleep_in_uring(ring, unarmed, limit),
            Self::Poll(edges) => sleep_in_poll(edges, limit),
        };
        slept.or_else(|error| match error.raw_os_error() {
            Some(libc::ETIME | libc::EINTR | libc::EBUSY | libc::EAGAIN) => Ok(()),
            _ => Err(error),
        })
    }
}

fn sleep_in_uring(
    ring: &mut IoUring,
    unarmed: &mut Vec<RawFd>,
    limit: Option<Duration>,
) -> io::Result<()> {
    for source in unarmed.drain(..) {
        let watch = opcode::PollAdd::new(types::Fd(source), libc::POLLIN as u32).multi(true);
        // SAFETY: a poll request holds only a descriptor, so there is no buffer to keep valid.
        unsafe { ring.submission().push(&watch.build().user_data(source as u64)) }
            .map_err(io::Error::other)?;
    }
    let limit = limit.map(types::Timespec::from);
    let arguments = limit.iter().fold(types::SubmitArgs::new(), types::SubmitArgs::timespec);
    let waited = ring.submitter().submit_with_args(1, &arguments);
    for event in ring.completion().filter(|event| !cqueue::more(event.flags())) {
        if event.result() < 0 && event.result() != -libc::ECANCELED {
            return Err(io::Error::from_raw_os_error(-event.result()));
        }
        unarmed.push(event.user_data() as RawFd);
    }
    waited.map(drop)
}

fn sleep_in_poll(edges: &OwnedFd, limit: Option<Duration>) -> io::Result<()> {
    // Wait with `poll` on the epoll descriptor, because the timeout of `epoll_wait` is in whole
    // milliseconds. `epoll_wait` then only consumes the events.
    let limit = limit.map(Timespec::try_from).transpose().map_err(io::Error::other)?;
    if poll(&mut [PollFd::new(edges, PollFlags::IN)], limit.as_ref())? > 0 {
        let mut events = [const { std::mem::MaybeUninit::uninit() }; 4];
        epoll::wait(edges, &mut events, Some(&Timespec::default()))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::time::Instant;

    use vmm_sys_util::eventfd::EventFd;

    use super::*;

    #[test]
    fn every_write_wakes_each_sleeper_once() {
        const SHORT: Duration = Duration::from_millis(5);
        const LONG: Duration = Duration::from_secs(60);
        let event = EventFd::new(0).unwrap();
        let sources = vec![event.as_raw_fd()];
        let mut sleepers =
            [Sleeper::with_poll(&sources).unwrap(), Sleeper::new(sources.clone()).unwrap()];
        let mut times_out = |limit| {
            sleepers.each_mut().map(|sleeper| {
                let start = Instant::now();
                sleeper.sleep(Some(limit)).unwrap();
                start.elapsed() >= limit
            })
        };
        for _ in 0..3 {
            event.write(1).unwrap();
            assert_eq!(times_out(LONG), [false; 2]);
            assert_eq!(times_out(SHORT), [true; 2]);
        }
    }
}
