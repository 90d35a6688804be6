//! The connection to the host's device: what was negotiated, and how a verb is called.

#[allow(unsafe_code)]
mod mailbox;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use verbring_abi::handshake::{BOARD_LINES, Board, Fencing};
use verbring_abi::ports::{Call, DOORBELL, Enable, Hello, PortMap, WAIT, feature};
use verbring_abi::{Errno, Held, Line, VERSION};
use zerocopy::FromBytes;

use crate::direct::Direct;
use crate::lock::{self, Guard, Lock};
use crate::platform::{Placement, Platform, Shared};
pub(crate) use mailbox::Mailbox;

/// How many times to spin on a lock before assuming that its holder has been preempted.
const LOCK_SPINS: usize = 1 << 10;

/// How requests and completions travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Through shared rings.
    Ring,
    /// By one VM exit per call.
    Exit,
}

/// How to connect. Start from [`Options::default`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The transport to use if the device offers it. Default: rings.
    pub transport: Transport,
    /// The size of the pool, the guest memory where the host keeps a copy of each object's C
    /// structure. A memory region takes 48 bytes, a CQ 128 and a queue pair 160. Default: 1 MiB.
    pub pool_len: usize,
    /// Whether to carry messages to and from other guests without the host, if the device offers
    /// that. The library then copies through the addresses that memory was registered with, and
    /// allocates 97 KiB, and 172 KiB for each peer. Default: true.
    pub direct: bool,
    /// Where the VMM has put the extension ports. Default: 0x6a0.
    pub first_port: u16,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            transport: Transport::Ring,
            pool_len: 1 << 20,
            direct: true,
            first_port: PortMap::default().extensions,
        }
    }
}

/// The guest's connection to its host. Every object holds a reference to it.
pub(crate) struct Host {
    pub platform: Arc<dyn Platform>,
    alone: &'static AtomicBool,
    ports: PortMap,
    pub window_base: u64,
    pub fencing: Fencing,
    /// The features that were agreed on.
    pub features: u64,
    /// The opcodes that the adapter lacks, one bit each.
    pub missing_opcodes: u32,
    /// One per worker, and none without rings.
    pub boards: Vec<Held<Board>>,
    /// Present if the guest may carry messages itself.
    pub direct: Option<Direct>,
    /// Set when a poll of any CQ finds a completion. A poll that reaches its limit of empty polls
    /// clears it, and skips the wait exit if it was set.
    pub progressed: AtomicBool,
    /// A send was posted to a ring that no worker watches, since the last wait exit.
    pub sends_waiting: AtomicBool,
    /// A send has been posted to a ring.
    pub has_sent: AtomicBool,
    /// Never freed, like the boards, because the host may write to both for as long as the VM runs.
    pool: Shared,
    spare_mailboxes: Lock<Vec<Shared>>,
}

impl Host {
    pub fn connect(platform: Arc<dyn Platform>, options: Options) -> Result<Self, Errno> {
        let sparse = Placement { sparse: true, ..Placement::default() };
        let mut ports = PortMap::default();
        ports.early = None;
        ports.late = None;
        ports.extensions = options.first_port;
        if !ports.is_sound() {
            return Err(Errno::EINVAL);
        }
        let mut host = Self {
            ports,
            pool: Shared::new(&platform, options.pool_len, sparse)?,
            alone: platform.alone(),
            platform,
            window_base: 0,
            fencing: Fencing::Guest,
            features: 0,
            missing_opcodes: 0,
            boards: Vec::new(),
            direct: None,
            progressed: AtomicBool::new(false),
            sends_waiting: AtomicBool::new(false),
            has_sent: AtomicBool::new(false),
            spare_mailboxes: Lock::default(),
        };
        host.negotiate(options)?;
        host.pool.keep_for_good();
        if host.features & feature::DIRECT != 0 {
            // If this fails, for lack of memory say, the host carries every message.
            host.direct = Direct::enable(&host).ok();
        }
        Ok(host)
    }

    fn negotiate(&mut self, options: Options) -> Result<(), Errno> {
        let offer = self.call(Hello { version: VERSION })?;
        if !(1..=VERSION).contains(&offer.version) {
            return Err(Errno::ENODEV);
        }
        let rings = options.transport == Transport::Ring && offer.features & feature::RINGS != 0;
        let receipts = feature::RECEIPTS | feature::STRICT_RECEIVES;
        let direct = if options.direct { feature::DIRECT } else { 0 };
        let wanted =
            if rings { feature::RINGS | feature::HOST_FENCING | receipts | direct } else { 0 };
        let features = offer.features & (wanted | feature::GUEST_WAITS);
        let len = offer.workers as usize * BOARD_LINES * size_of::<Line>();
        let boards = rings.then(|| self.allocate(len)).transpose()?;
        Errno::check(self.call(Enable {
            features,
            boards: boards.as_ref().map_or(0, |boards| boards.physical),
            pool: self.pool.physical,
            pool_len: self.pool.len as u64,
        })?)?;

        self.ports.early = Some(offer.early_ports).filter(|first| *first != 0);
        self.missing_opcodes = offer.missing_opcodes.into();
        self.window_base = offer.window_base;
        self.features = features;
        if features & feature::HOST_FENCING != 0 {
            self.fencing = Fencing::Host;
        }
        if let Some(boards) = boards {
            boards.keep_for_good();
            self.boards = Board::split(&Arc::new(boards).lines()).collect();
        }
        Ok(())
    }

    pub fn has_rings(&self) -> bool {
        !self.boards.is_empty()
    }

    pub fn allocate(&self, len: usize) -> Result<Shared, Errno> {
        Shared::new(&self.platform, len, Placement::default())
    }

    /// Calls a verb whose arguments point to no other data in the mailbox.
    pub fn call<C: Call>(&self, call: C) -> Result<C::Result, Errno> {
        Ok(Mailbox::take(self)?.call(call))
    }

    /// Reads the C structure that the host has written to the pool for the object `handle`.
    pub fn shown<T: FromBytes>(&self, handle: u64) -> T {
        self.pool.read((handle - self.window_base - self.pool.physical) as usize)
    }

    /// Wakes the host's sleeping workers.
    pub fn ring_doorbell(&self) {
        self.signal(DOORBELL);
    }

    /// Makes a wait exit, in which this vCPU's thread does the workers' job for a bounded time.
    pub fn lend_thread(&self) {
        self.sends_waiting.store(false, Relaxed);
        self.signal(WAIT);
    }

    #[allow(unsafe_code)]
    fn signal(&self, usual: u16) {
        let port = self.ports.actual(usual).expect("the extensions are always on");
        // SAFETY: the host ignores the value written to the doorbell or the wait port, so it writes
        // to no block.
        unsafe { self.platform.write_port(port, 0) }
    }

    #[inline(always)]
    pub fn lock<'a, T>(&self, mutex: &'a Lock<T>) -> Guard<'a, T> {
        self.try_lock(mutex).unwrap_or_else(|| self.wait_for(mutex))
    }

    #[inline(always)]
    pub fn try_lock<'a, T>(&self, mutex: &'a Lock<T>) -> Option<Guard<'a, T>> {
        lock::try_lock(mutex, self.alone)
    }

    #[cold]
    fn wait_for<'a, T>(&self, mutex: &'a Lock<T>) -> Guard<'a, T> {
        loop {
            for _ in 0..LOCK_SPINS {
                if !mutex.is_locked()
                    && let Some(guard) = self.try_lock(mutex)
                {
                    return guard;
                }
                core::hint::spin_loop();
            }
            self.platform.relax();
            self.lend_thread();
        }
    }
}
