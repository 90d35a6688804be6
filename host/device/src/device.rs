//! The interface through which a VMM creates the device and passes port writes to it.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use verbring_abi::ports::{
    ANY_VERB, ANY_VERB_BY_PAGE, DOORBELL, PAGE, PortMap, Verb, WAIT, feature,
};
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::eventfd::EventFd;

use crate::direct::Mapper;
use crate::hca::Hca;
use crate::limits::{Budget, Limits};
use crate::memory::{AddressSpace, Memory, Pinner};
use crate::ports::Handlers;
use crate::stats::{self, Exits, Stats};
use crate::workers::{Workers, drop_within};

/// The most workers that a device may have.
pub const MAX_WORKERS: usize = 256;

/// How long dropping a device may take.
const SHUTDOWN: Duration = Duration::from_secs(5);

/// What a VMM may do for the device. Every service is optional.
pub trait Vmm: Send + Sync {
    /// A new host descriptor for what the guest calls `number`. For a notifier it must be an
    /// eventfd, such as the guest's own or one that raises an interrupt; for an XRC domain, a file.
    fn open_descriptor(&self, number: i32) -> io::Result<OwnedFd> {
        let _ = number;
        Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP))
    }

    /// Whether the vCPU of the calling thread has been told to stop or to take a signal.
    fn is_interrupted(&self) -> bool {
        false
    }
}

struct NoServices;

impl Vmm for NoServices {}

/// How to set a device up. Start from [`Config::default`].
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// Whether to offer rings. Without them every post and poll is an exit. Default: true.
    pub rings: bool,
    /// Whether posting a receive to a ring always waits until a real adapter has it. If not, a
    /// message can arrive before its receive is posted. `false` has an effect only with a single
    /// worker. Default: true.
    pub strict_receives: bool,
    /// The number of worker threads, from 1 to [`MAX_WORKERS`]. Default: 1.
    pub workers: usize,
    /// The processors to pin the workers to, in turn. Default: none.
    pub worker_cpus: Vec<usize>,
    /// Where the ports are. Default: all in their usual places.
    pub ports: PortMap,
    /// The offset that the guest adds to a guest-physical address to form a pointer in a legacy
    /// argument block. Default: 0.
    pub window_base: u64,
    /// Guest-physical memory for the objects of a guest that brings no pool. Default: none.
    pub pool: Option<Range<u64>>,
    /// Finds and pins the host memory behind a region that the guest registers. Default: the guest
    /// memory as it is mapped.
    pub pinner: Option<Arc<dyn Pinner>>,
    /// Gives access to argument blocks, pools and rings. Default: the guest memory as it is mapped.
    pub address_space: Option<Arc<dyn AddressSpace>>,
    /// Whether guests may carry messages between them without their hosts, if the adapter and the
    /// VMM allow. Default: true.
    pub direct: bool,
    /// Maps inboxes into the guest, for that direct path. Default: none.
    pub mapper: Option<Arc<dyn Mapper>>,
    /// Limits on the guest's resources. The defaults are above what MPI jobs need.
    pub limits: Limits,
    /// Default: no services.
    pub vmm: Arc<dyn Vmm>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            rings: true,
            strict_receives: true,
            direct: true,
            mapper: None,
            workers: 1,
            worker_cpus: Vec::new(),
            ports: PortMap::default(),
            window_base: 0,
            pool: None,
            pinner: None,
            address_space: None,
            limits: Limits::default(),
            vmm: Arc::new(NoServices),
        }
    }
}

/// One guest's verbs device. Dropping it is [`Device::shut_down`], with a failure only logged.
pub struct Device {
    /// Absent only during the drop.
    handlers: Option<Handlers>,
    calls: [AtomicU64; Verb::ALL.len()],
    waits: AtomicU64,
}

impl Device {
    /// Starts the workers. The guest's vCPUs must be threads of this process.
    pub fn new(memory: GuestMemoryMmap, hca: Arc<dyn Hca>, config: Config) -> io::Result<Self> {
        let invalid = |text: String| io::Error::new(io::ErrorKind::InvalidInput, text);
        if !(1..=MAX_WORKERS).contains(&config.workers) {
            return Err(invalid(format!("the number of workers must be 1 to {MAX_WORKERS}")));
        }
        if !config.ports.is_sound() {
            return Err(invalid(format!("the ports overlap or do not fit: {:x?}", config.ports)));
        }
        let workers = Workers::start(hca.clone(), config.workers, &config.worker_cpus)?;
        let memory = Memory::new(memory, &config);
        // Only one worker can keep every send behind the receives that were posted before it.
        let strict = config.strict_receives || config.workers > 1;
        let receipts = match (hca.asks_for_receives(), strict) {
            (true, _) => 0,
            (false, false) => feature::RECEIPTS,
            (false, true) => feature::RECEIPTS | feature::STRICT_RECEIVES,
        };
        let fencing = if workers.can_fence_for_guest() { feature::HOST_FENCING } else { 0 };
        let mapper = config.mapper.filter(|_| config.direct && hca.direct_path().is_some());
        let direct = if mapper.is_some() { feature::DIRECT } else { 0 };
        let rings = if config.rings { feature::RINGS | fencing | receipts | direct } else { 0 };
        let budget = Budget::new(config.limits);
        let mut handlers =
            Handlers::new(memory, budget, hca, workers, rings, config.ports, config.vmm);
        handlers.mapper = mapper;
        if let Some(pool) = config.pool {
            let taken = handlers.use_pool(pool.start, pool.end.saturating_sub(pool.start));
            taken.map_err(|errno| invalid(format!("the pool at {pool:#x?}: {errno}")))?;
        }
        let calls = [const { AtomicU64::new(0) }; _];
        Ok(Self { handlers: Some(handlers), calls, waits: AtomicU64::new(0) })
    }

    pub(crate) fn handlers(&self) -> &Handlers {
        self.handlers.as_ref().expect("the device has not been dropped")
    }

    /// The ports whose 32-bit writes the VMM must pass to [`Device::write`]. Some have no verb, and
    /// writes to those are ignored.
    pub fn ports(&self) -> Vec<u16> {
        self.handlers().ports.ports().collect()
    }

    /// The doorbell's port and eventfd. Register them as an ioeventfd, so that KVM handles a
    /// doorbell without returning to the VMM.
    pub fn doorbell(&self) -> (u16, &EventFd) {
        let port = self.handlers().ports.actual(DOORBELL).expect("the extensions are always on");
        (port, self.handlers().workers.doorbell())
    }

    /// Handles a port write, on the thread of the vCPU that made it. Returns false, having done
    /// nothing, if the port is not one of [`Device::ports`].
    ///
    /// It blocks only for a legacy guest that waits for an event, until a signal or
    /// [`Vmm::is_interrupted`] ends that wait. A panic, as in the adapter, does not reach the
    /// caller. It fails the device.
    pub fn write(&self, port: u16, value: u32) -> bool {
        let Some(usual) = self.handlers().ports.usual(port) else { return false };
        self.guarded(|| self.serve(usual, value.into()));
        true
    }

    fn guarded(&self, job: impl FnOnce()) {
        if catch_unwind(AssertUnwindSafe(job)).is_err() {
            self.handlers().survive_panic();
        }
    }

    fn serve(&self, port: u16, value: u64) {
        let named_at = |word| (self.handlers().port_named_at(word).unwrap_or(0), word + 8);
        let (usual, block) = match port {
            ANY_VERB => named_at(value),
            ANY_VERB_BY_PAGE => named_at(value * PAGE),
            _ => (port, value),
        };
        match (usual, Verb::at_port(usual)) {
            (_, Some(verb)) => {
                self.calls[verb as usize].fetch_add(1, Relaxed);
                self.handlers().call(verb, block);
            }
            (DOORBELL, _) => self.handlers().workers.ring_doorbell(),
            (WAIT, _) => {
                self.waits.fetch_add(1, Relaxed);
                self.handlers().workers.lend_thread(false);
            }
            _ => tracing::debug!(port, "a write to a port that has no verb"),
        }
    }

    /// Does the work of a wait exit on a vCPU thread that has left the guest for another reason,
    /// such as a yield. Returns false, having done nothing, unless the guest uses rings.
    pub fn use_idle_thread(&self) -> bool {
        let workers = &self.handlers().workers;
        workers.has_boards().then(|| self.guarded(|| workers.lend_thread(true))).is_some()
    }

    /// A VMM with a [`Mapper`] must call this before it unmaps, replaces, discards, moves or
    /// protects pinned memory in the guest-physical `range`. The guest then stops copying
    /// direct-path messages to and from that memory itself, and leaves them to the host.
    pub fn memory_changes(&self, range: Range<u64>) {
        if let Some(direct) = self.handlers().workers.direct() {
            direct.revoke_within(range);
        }
    }

    /// The paths that a VMM must still allow if it confines itself, as with Landlock. Each comes
    /// with whether it must be writable. A directory stands for everything below it.
    pub fn host_paths(&self) -> Vec<(PathBuf, bool)> {
        self.handlers().hca.host_paths()
    }

    /// Stops the workers, submits what the guest published and destroys the guest's objects, after
    /// which its memory is no longer touched.
    ///
    /// If the adapter holds that up for five seconds, as a stopped peer can, this fails with
    /// `TimedOut`. A thread that keeps the memory mapped then finishes it.
    pub fn shut_down(mut self) -> io::Result<()> {
        self.end()
    }

    fn end(&mut self) -> io::Result<()> {
        let text = "the adapter has not let go of the guest; is a peer's process stopped?";
        let ended = self.handlers.take().is_none_or(|handlers| drop_within(SHUTDOWN, handlers));
        if ended { Ok(()) } else { Err(io::Error::new(io::ErrorKind::TimedOut, text)) }
    }

    /// What the device has done so far.
    pub fn stats(&self) -> Stats {
        let calls = Verb::ALL.iter().zip(&self.calls).map(|(verb, n)| (verb, n.load(Relaxed)));
        let verbs = calls.filter(|(_, n)| *n > 0).map(|(verb, n)| (verb.name().into(), n));
        let verbs: std::collections::BTreeMap<String, u64> = verbs.collect();
        let mut tally = self.handlers().exit_tally();
        let workers = self.handlers().workers.report(&mut tally);
        let direct = self.handlers().workers.direct().map(|direct| stats::Direct {
            sent: direct.control.sent().get(),
            received: direct.control.received().get(),
        });
        Stats {
            direct: direct.unwrap_or_default(),
            frames: self.handlers().hca.frame_counts(),
            exits: Exits {
                verbs: verbs.values().sum(),
                doorbell: self.handlers().workers.doorbells(),
                wait: self.waits.load(Relaxed),
            },
            verbs,
            requests: tally.requests(),
            completions: tally.poll.items(),
            batches: tally.batches(),
            workers,
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            tracing::error!("{error}");
        }
    }
}
