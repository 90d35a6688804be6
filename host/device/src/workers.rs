//! The pool of worker threads, which move work requests from the guest's rings to the adapter, and
//! completions back. Each ring belongs to one worker, and a worker's rings are called its *shard*.
//!
//! Any thread that holds a shard's lock may do that worker's job. A vCPU thread does so for a
//! control verb or a wait exit, which is quicker than waking the worker and waiting for it.

mod alarm;
mod attachment;
mod completion;
mod contention;
mod ending;
mod notification;
#[allow(unsafe_code)]
mod scheduler;
mod shard;
#[allow(unsafe_code)]
mod sleep;
mod submission;
mod target;
mod worker;

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use verbring_abi::Errno;
use verbring_abi::direct::AWAITING_POLLS;
use verbring_abi::handshake::{Board, Fencing};
use verbring_abi::ring::Ring;
use verbring_abi::{Held, Line};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::direct::Direct;
use crate::events::{DeviceEvents, EventQueue, Events};
use crate::hca::{Cq, Hca};
use crate::stats::{self, Tally};
use completion::{Forwarder, Refusals};
use contention::{CROWDED_POLLS, Contention, MOST_POLLS};
use scheduler::CpuClock;
use shard::{Queues, Shard};
use submission::Submitter;

pub(crate) use attachment::Attachment;
pub(crate) use ending::drop_within;
pub(crate) use scheduler::with_signals_blocked;
pub use sleep::check_io_uring;
pub(crate) use target::{Direction, Sink, Target};

/// How long a wait exit may go on looking for work when cores are short.
const LINGER: Duration = Duration::from_micros(60);
/// How long a wait exit may block on a shard's lock, so that a preempted worker can run and free it.
const STAND_ASIDE: Duration = Duration::from_micros(200);

struct Shared {
    hca: Arc<dyn Hca>,
    shards: Vec<Arc<Shard>>,
    doorbell: EventFd,
    contention: Contention,
    /// Set whenever a vCPU does the workers' job, and cleared by the first worker.
    helped: CachePadded<AtomicBool>,
    /// The first worker's last rest was a nap (a timed sleep) for which it did not arm the
    /// adapter's wake descriptor, so incoming traffic does not wake it.
    deaf: AtomicBool,
    stopping: AtomicBool,
    failed: AtomicBool,
    direct: OnceLock<Arc<Direct>>,
    events: DeviceEvents,
}

impl Shared {
    /// Lets the adapter handle incoming traffic and timers, and returns whether there was any. The
    /// adapter may call back for the receives in every shard, so a caller that has the first shard
    /// locked must pass it as `held`.
    #[inline]
    fn progress(&self, mut held: Option<&mut Queues>) -> bool {
        self.hca.progress(&mut || {
            for (index, shard) in self.shards.iter().enumerate() {
                match &mut held {
                    Some(queues) if index == 0 => queues.submit_receives(),
                    _ => shard.queues.lock().submit_receives(),
                }
            }
        })
    }
}

pub(crate) struct Workers {
    shared: Arc<Shared>,
    threads: Vec<(JoinHandle<()>, CpuClock)>,
    doorbells: AtomicU64,
    membarrier: bool,
}

impl Workers {
    pub fn start(hca: Arc<dyn Hca>, count: usize, cpus: &[usize]) -> io::Result<Self> {
        // Register before starting the workers: it is slow once the process has several threads.
        let membarrier = scheduler::register_membarrier();
        let shared = Arc::new(Shared {
            hca,
            shards: (0..count).map(|_| Shard::new().map(Arc::new)).collect::<io::Result<_>>()?,
            doorbell: EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?,
            contention: Contention::new(scheduler::has_one_core(cpus)?),
            helped: CachePadded::default(),
            deaf: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            failed: AtomicBool::new(false),
            direct: OnceLock::new(),
            events: DeviceEvents::default(),
        });
        shared.hca.report_to(shared.events.clone());
        let mut pool = Self { shared, threads: Vec::new(), doorbells: 0.into(), membarrier };
        for index in 0..count {
            let shared = pool.shared.clone();
            let cpu = cpus.get(index % cpus.len().max(1)).copied();
            let name = format!("verbring-w{index}");
            pool.threads.push(scheduler::spawn(name, cpu, move || worker::run(&shared, index))?);
        }
        Ok(pool)
    }

    pub fn count(&self) -> usize {
        self.shared.shards.len()
    }

    pub fn can_fence_for_guest(&self) -> bool {
        self.membarrier
    }

    pub fn doorbell(&self) -> &EventFd {
        &self.shared.doorbell
    }

    pub fn ring_doorbell(&self) {
        // The write fails only if the counter would overflow, and then the eventfd is readable
        // already.
        let _ = self.shared.doorbell.write(1);
    }

    /// How often the doorbell has been rung. Workers wait on the eventfd edge-triggered and never
    /// read it, so its counter holds the number of rings since the last call.
    pub fn doorbells(&self) -> u64 {
        let new = self.shared.doorbell.read().unwrap_or(0);
        if new > 0 {
            // The read has reset the eventfd, perhaps before a worker saw the doorbell. Wake them
            // all, so that none is lost.
            self.shared.shards.iter().for_each(|shard| shard.alarm.sound());
        }
        self.doorbells.fetch_add(new, Relaxed) + new
    }

    /// Tells `context` of the adapter's own events, and of a worker's failure.
    pub fn report_to(&self, context: &Arc<EventQueue>) {
        self.shared.events.add(context);
    }

    /// Starts using the guest's boards, one per worker. A board is the shared memory in which the
    /// guest marks rings that have new requests, and the worker says that it is asleep.
    pub fn use_boards(&self, boards: &Held<[Line]>, fencing: Fencing, receipts: bool) {
        self.shared.contention.advise_through(boards.map(Board::new));
        for (shard, board) in self.shared.shards.iter().zip(Board::split(boards)) {
            shard.board.get_or_init(|| board.clone());
            shard.queues.lock().use_board(board, fencing, receipts);
            // A worker that is already asleep has not set the board's asleep word, so the guest
            // would not ring the doorbell for it. Wake it, so that it announces its next sleep.
            shard.alarm.sound();
        }
    }

    pub fn has_boards(&self) -> bool {
        self.shared.shards[0].board.get().is_some()
    }

    pub fn use_direct(&self, direct: Direct) {
        direct.control.patience().set(AWAITING_POLLS);
        self.shared.direct.get_or_init(|| Arc::new(direct));
    }

    #[inline]
    pub fn direct(&self) -> Option<&Arc<Direct>> {
        self.shared.direct.get()
    }

    /// Notes that the guest may go to sleep. Its exits then no longer drive the adapter, so the
    /// first worker is woken if it is napping without listening to the adapter.
    pub fn expect_no_help(&self) {
        self.shared.helped.store(false, Relaxed);
        // If the worker is just starting such a nap, this misses it. Incoming traffic then waits
        // until that nap ends, and no longer.
        if self.shared.deaf.swap(false, Relaxed) {
            self.shared.shards[0].alarm.sound();
        }
    }

    /// Has the host process the messages and ACKs that wait in the direct path's inboxes, which the
    /// guest would normally find by polling. Call it before a verb that must not overtake them, and
    /// after one that lets the guest sleep.
    pub fn take_over(&self) {
        if let Some(direct) = self.direct().filter(|direct| !direct.mappings.lock().is_empty()) {
            direct.control.call().set(true);
            let mut queues = self.shared.shards[0].queues.lock();
            self.shared.progress(Some(&mut queues));
            queues.forward();
            if direct.control.call().is_set() {
                // Another thread was driving the adapter and may have missed the `call` flag, so
                // leave it to the first worker.
                self.shared.shards[0].alarm.sound();
            }
        }
    }

    /// The shard with the least `load`. Among equals, `preferred` or else the first.
    fn lightest(&self, load: fn(&Queues) -> usize, preferred: Option<usize>) -> usize {
        let shards = &self.shared.shards;
        let key = |index: &usize| (load(&shards[*index].queues.lock()), Some(*index) != preferred);
        if shards.len() == 1 { 0 } else { (0..shards.len()).min_by_key(key).unwrap_or(0) }
    }

    /// Starts forwarding the completions of `cq` to `ring`. Events go to `channel`.
    pub fn attach_completions(
        &self,
        cq: Arc<dyn Cq>,
        ring: Held<Ring>,
        events: Events,
        channel: Option<Events>,
    ) -> Attachment {
        let worker = self.lightest(Queues::completion_rings, None);
        let shard = self.shared.shards[worker].clone();
        let refusals = Arc::<Refusals>::default();
        let make = |waker| Forwarder::new(cq, ring, waker, refusals.clone(), events, channel);
        let index = shard.queues.lock().add_forwarder(make);
        Attachment { shard, worker, index, refusals: Some(refusals) }
    }

    /// Starts taking a queue's work requests from `ring`. If `sibling`, the other ring
    /// of its queue pair, is attached, the two share a worker. Otherwise the ring goes to the
    /// worker with the fewest request rings, and among equals to the one that serves `completions`.
    pub fn attach_requests(
        &self,
        target: Target,
        ring: Held<Ring>,
        completions: Option<&Attachment>,
        sibling: Option<&Attachment>,
    ) -> Result<Attachment, Errno> {
        let lightest = || self.lightest(Queues::request_rings, completions.map(|ring| ring.worker));
        let worker = sibling.map_or_else(lightest, |sibling| sibling.worker);
        let shard = self.shared.shards[worker].clone();
        let refusals = completions.and_then(|ring| ring.refusals.clone());
        let forwarder = completions.filter(|ring| ring.worker == worker).map(|ring| ring.index);
        let submitter = Submitter::new(target, ring, refusals, forwarder);
        let index = shard.queues.lock().add_submitter(submitter)?;
        Ok(Attachment { shard, worker, index, refusals: None })
    }

    /// Gives the adapter every request that the guest has published. It waits for no completion.
    pub fn submit_published(&self) {
        if self.has_boards() {
            self.shared.shards.iter().for_each(|shard| shard.queues.lock().submit_all());
        }
    }

    /// Submits every published request, and lets the adapter finish the work that it has deferred.
    /// The number of rounds is bounded, because incoming traffic may never stop.
    pub fn catch_up(&self) {
        const ROUNDS: usize = 1 << 10;
        self.submit_published();
        // Taking the lock also waits for the first worker, which may be halfway through that work.
        let mut queues = self.shared.shards[0].queues.lock();
        for _ in 0..ROUNDS {
            if !self.shared.progress(Some(&mut queues)) {
                break;
            }
        }
    }

    /// Lets a vCPU that polls by exit handle the adapter's traffic.
    pub fn drive_adapter(&self) {
        self.shared.helped.store(true, Relaxed);
        self.shared.progress(None);
    }

    /// Handles a wait exit, which a guest makes after polling an empty completion ring for too
    /// long. The vCPU's thread serves each shard whose worker is not running, and offers its core to
    /// other threads if it finds no work. `asked_to_yield` says that the guest program itself
    /// yielded.
    pub fn lend_thread(&self, asked_to_yield: bool) {
        let shared = &*self.shared;
        let start = Instant::now();
        let yield_core = || {
            if asked_to_yield || shared.shards.iter().any(|shard| shard.polling.load(Relaxed)) {
                scheduler::yield_core()
            } else {
                shared.contention.yield_core()
            }
        };
        let direct = self.direct().filter(|direct| direct.is_quiet());
        let marked = shared.shards.iter().any(|shard| shard.has_marks());
        // Setting `helped` keeps the worker napping instead of sleeping. A guest on the direct path
        // that has marked no ring is only waiting, and must not have that effect.
        let mut idle = direct.is_some_and(|direct| !marked && !direct.control.call().is_set());
        if marked || direct.is_none() {
            shared.helped.store(true, Relaxed);
        }
        let mut submits = marked;
        // This thread may start watching a ring whose worker is asleep. That leaves no request
        // waiting, because the guest's mark for the ring has also woken the worker, or found it in
        // a nap, and a worker stops watching every ring before it sleeps again. Only a receive ring
        // can be marked without a doorbell, and the completion of a receive wakes the worker too.
        let mut watching = !shared.contention.review(start);
        loop {
            let mut delivered = false;
            let mut attended = false;
            let incoming = shared.progress(None);
            for (shard, (_, clock)) in shared.shards.iter().zip(&self.threads) {
                let mut queues = shard.queues.try_lock();
                if queues.is_none() && shard.polling.load(Relaxed) {
                    if clock.is_running() {
                        attended = true;
                        continue;
                    }
                    shared.contention.report(Instant::now());
                    watching = false;
                    queues = shard.queues.try_lock_for(STAND_ASIDE);
                }
                delivered |= queues.is_some_and(|mut queues| queues.serve(watching));
            }
            if delivered {
                return;
            }
            if let Some(direct) = direct {
                // The ACKs that the requests just submitted wait for may have arrived already, so
                // go round once more.
                if std::mem::take(&mut submits) {
                    continue;
                }
                let timed_out = std::mem::take(&mut idle) && !asked_to_yield;
                if !incoming && !self.stand_by(direct, timed_out, yield_core) {
                    return;
                }
            } else if !incoming && yield_core() {
                shared.contention.report(Instant::now());
            } else if watching && !incoming {
                // No other thread wanted this core, so the exit was wasted. Let the guest poll for
                // longer before the next.
                return shared.contention.extend_patience();
            }
            if attended || start.elapsed() > LINGER {
                return;
            }
        }
    }

    /// One round of a wait exit for a guest on the direct path, when the host has no work to do for
    /// it. Returns whether to stay in the exit. `timed_out` says that the guest exited because it
    /// reached its limit of empty polls, the `patience` word.
    fn stand_by(&self, direct: &Direct, timed_out: bool, yield_core: impl Fn() -> bool) -> bool {
        let patience = direct.control.patience();
        let has_news = direct.path.attend(timed_out && patience.position() >= AWAITING_POLLS);
        if !has_news && yield_core() {
            self.shared.contention.report(Instant::now());
            patience.set(CROWDED_POLLS);
            return true;
        }
        if timed_out {
            // The exit was wasted, so let the guest poll for longer before the next.
            patience.set(patience.position().saturating_mul(2).clamp(CROWDED_POLLS, MOST_POLLS));
        }
        false
    }

    /// Returns each worker's statistics, and adds its calls to the adapter to `total`.
    pub fn report(&self, total: &mut Tally) -> Vec<stats::Worker> {
        let describe = |(shard, (_, clock)): (&Arc<Shard>, &(JoinHandle<()>, CpuClock))| {
            let tally = shard.queues.lock().tally();
            total.add(&tally);
            let sleeps = shard.sleeps.load(Relaxed);
            let cpu_seconds = clock.read().as_secs_f64();
            stats::Worker { requests: tally.requests(), sleeps, cpu_seconds }
        };
        self.shared.shards.iter().zip(&self.threads).map(describe).collect()
    }
}
