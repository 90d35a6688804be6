//! The rows of the benchmark.

use std::time::Duration;

use crate::Options;
use crate::protocol::Task;
use crate::reference::bare_ring::Traffic;
use crate::reference::ucx;
use crate::results::Metric::{self, *};
use crate::subject::Route::{self, ByAddress, Exit, Native, Ring, Worker};
use crate::subject::Setting::{self, AmongIdle, AmongPeers, OneCore, Plain};
use crate::verbs::rdmacm;

/// The names of the reference series. All other series are named after their [`Route`].
pub const BARE_RING: &str = "bare ring";
pub const CACHE_LINE: &str = "cache-line round trip";
pub const MEMCPY: &str = "memcpy";
pub const SENDS: &str = "ring, 8 B sends";
pub const ONE_PEER: &str = "ring, one peer";
pub const ONE_QP: &str = "ring, one QP alone";
pub const UCX_PUT: &str = "UCX put_bw";
pub const UCX_MESSAGE: &str = "UCX am_bw";

/// The number of subjects in the rows that imitate MPI's traffic patterns.
pub const RANKS: usize = 4;

pub const SIZES: [(u64, &str); 6] = [
    (8, "8 B"),
    (64, "64 B"),
    (512, "512 B"),
    (4 << 10, "4 KiB"),
    (64 << 10, "64 KiB"),
    (1 << 20, "1 MiB"),
];

/// How to get one sample.
#[derive(Clone, Copy, Debug)]
pub enum Probe {
    Job(Route, Setting, Task),
    /// Two connected subjects, of which the first is timed.
    Pair(Route, [Task; 2]),
    /// [`RANKS`] connected subjects, of which the first is timed.
    Ranks(Route, Task),
    /// A stream of frames between two guests.
    Frames,
    Start(Route),
    BareRing(Traffic),
    CacheLine,
    Ucx(ucx::Test),
}

/// One row of the report: several series that are measured in turn, so that they can be compared.
pub struct Row {
    pub id: String,
    pub title: String,
    pub metrics: Vec<Metric>,
    /// The length of each sample.
    pub duration: Duration,
    pub series: Vec<(&'static str, Probe)>,
}

impl Row {
    fn routes(mut self, routes: &[Route], probe: impl Fn(Route) -> Probe) -> Self {
        self.series.extend(routes.iter().map(|route| (route.name(), probe(*route))));
        self
    }

    fn all(self, setting: Setting, task: Task) -> Self {
        self.routes(&Route::ALL, |route| Probe::Job(route, setting, task))
    }

    fn among_ranks(self, task: Task) -> Self {
        self.routes(&[Native, Ring, Exit, Worker], |route| Probe::Ranks(route, task))
    }

    fn in_pairs(self, routes: &[Route], tasks: [Task; 2]) -> Self {
        self.routes(routes, |route| Probe::Pair(route, tasks))
    }

    fn beside(mut self, name: &'static str, probe: Probe) -> Self {
        self.series.push((name, probe));
        self
    }

    fn longer(self, times: u32) -> Self {
        Self { duration: self.duration * times, ..self }
    }
}

pub fn bandwidth_id(size: &str) -> String {
    format!("bandwidth-{}", size.replace(' ', ""))
}

pub fn rounds(options: &Options) -> usize {
    options.rounds.map_or(if options.quick { 3 } else { 11 }, usize::from)
}

/// The rows that `options` ask for, without the series that this machine cannot run.
pub fn rows(options: &Options, kvm: bool, ucx: bool) -> Vec<Row> {
    let built_in = options.guest.is_none();
    let soft = options.adapter() == crate::SOFTWARE_ADAPTER;
    let mut rows = all_rows(options);
    for row in &mut rows {
        row.series.retain(|(_, probe)| match *probe {
            Probe::Ranks(route, _) => built_in && (kvm || matches!(route, Native | Ring)),
            Probe::Pair(ByAddress, _) => built_in && soft && kvm && rdmacm::is_installed(),
            Probe::Pair(_, [_, Task::Absent | Task::Doze | Task::Swap { .. }]) => built_in && kvm,
            Probe::Frames => built_in && soft && kvm,
            Probe::Job(_, _, Task::Wait) => built_in && soft,
            Probe::Job(Exit, ..)
            | Probe::Pair(Exit | Worker, _)
            | Probe::Job(_, _, Task::Doorbell) => kvm,
            Probe::Start(route) => kvm || route == Native,
            Probe::Ucx(_) => ucx,
            _ => true,
        });
    }
    let wanted = |row: &Row| {
        options.only.is_empty() || options.only.iter().any(|part| row.id.contains(part))
    };
    // Drop a row that has no series left, or only the `SENDS` reference with nothing to compare.
    let has_subject = |row: &Row| row.series.iter().any(|(name, _)| *name != SENDS);
    rows.retain(|row| wanted(row) && has_subject(row));
    rows
}

fn all_rows(options: &Options) -> Vec<Row> {
    let idle = if options.quick { 1_000 } else { 10_000 };
    let peers = if options.quick { 15 } else { 255 };
    let millis = options.millis.unwrap_or(if options.quick { 4 } else { 30 });
    let row = |id: &str, title: &str, metrics: &[Metric]| Row {
        id: id.into(),
        title: title.into(),
        metrics: metrics.into(),
        duration: Duration::from_millis(millis.into()),
        series: Vec::new(),
    };
    let writes = Task::SMALL_WRITES;
    let latency = Task::Latency { period: 0 };
    let alone = Probe::Job(Ring, Plain, writes);

    let mut rows = vec![
        // This row is longer, so that the few exits that start and end a job are negligible in its
        // exits per operation.
        row("write-single", "8 B writes, 1 per call", &[Rate])
            .longer(3)
            .all(Plain, writes)
            .beside(BARE_RING, Probe::BareRing(Traffic::Writes { chain: 1 }))
            .beside(UCX_PUT, Probe::Ucx(ucx::Test::Put)),
        row("write-chained", "8 B writes, 16 per call", &[Rate])
            .all(Plain, Task::Write { size: 8, chain: 16, qps: 1 })
            .beside(BARE_RING, Probe::BareRing(Traffic::Writes { chain: 16 })),
        row("doorbell", "8 B writes, a doorbell for each", &[Rate])
            .routes(&[Ring], |route| Probe::Job(route, Plain, Task::Doorbell))
            .routes(&[Exit], |route| Probe::Job(route, Plain, writes)),
        row("send-receive", "8 B send and receive", &[Rate])
            .all(Plain, Task::Send)
            .beside(BARE_RING, Probe::BareRing(Traffic::Messages))
            .beside(UCX_MESSAGE, Probe::Ucx(ucx::Test::Message)),
        row("write-latency", "Post to completion", &[P50, P99])
            .all(Plain, latency)
            .beside(CACHE_LINE, Probe::CacheLine),
    ];
    rows.extend(SIZES.map(|(size, name)| {
        row(&bandwidth_id(name), &format!("Bandwidth, {name}"), &[Bandwidth(size)])
            .all(Plain, Task::Write { size, chain: 1, qps: 1 })
            .beside(MEMCPY, Probe::Job(Native, Plain, Task::Copy { size }))
    }));
    let many = Task::Write { size: 8, chain: 1, qps: 64 };
    let unbalanced = [Task::Swap { work: 50, leads: 1 }, Task::Swap { work: 200, leads: 0 }];
    rows.extend([
        row("idle-qps", &format!("1 QP among {idle} idle"), &[Rate])
            .routes(&[Native, Ring], |route| Probe::Job(route, AmongIdle(idle), writes))
            .beside(ONE_QP, alone),
        row("busy-qps", "64 busy QPs", &[Rate, SmallestShare(64)])
            .routes(&[Native, Ring], |route| Probe::Job(route, Plain, many))
            .beside(ONE_QP, alone),
        row("one-core-rate", "One core, 8 B writes", &[Rate]).all(OneCore, writes),
        row("one-core-latency", "One core, post to completion", &[P50, P99]).all(OneCore, latency),
        row("two-vms-rate", "Two VMs, 8 B sends", &[Rate])
            .in_pairs(&[Native, Ring, Exit, Worker, ByAddress], [Task::Stream, Task::Sink]),
        row("two-vms-latency", "Two VMs, round trip", &[P50, P99])
            .in_pairs(&[Native, Ring, Exit, Worker, ByAddress], [Task::Ping, Task::Pong]),
        row("two-vms-absent", "Two VMs, receiver never polls", &[P50, P99])
            .in_pairs(&[Ring, Worker], [Task::Lone, Task::Absent]),
        row("two-vms-asleep", "Two VMs, receiver sleeps", &[P50, P99])
            .in_pairs(&[Ring, Worker], [Task::Ping, Task::Doze]),
        row("two-vms-unbalanced", "Two VMs, unbalanced steps", &[Mean])
            .in_pairs(&[Ring, Worker], unbalanced),
        row("connections", "Two VMs, RDMA-CM connections", &[PerSecond])
            .beside(Ring.name(), Probe::Pair(ByAddress, [Task::Dial, Task::PickUp])),
        row("two-vms-frames", "Two VMs, 64 B Ethernet frames", &[Rate])
            .beside(Ring.name(), Probe::Frames)
            .beside(SENDS, Probe::Pair(Ring, [Task::Stream, Task::Sink])),
        row("idle-peers", &format!("Empty poll, {peers} idle peers"), &[Mean])
            .routes(&[Ring], |route| Probe::Job(route, AmongPeers(peers), Task::Wait))
            .beside(ONE_PEER, Probe::Job(Ring, AmongPeers(1), Task::Wait)),
        row("ranks-rate", "4 ranks, bursts of 8 B sends", &[Rate]).among_ranks(Task::Bursts),
        row("ranks-allreduce", "4 ranks, allreduce of 8 B", &[Mean]).among_ranks(Task::Allreduce),
        row("ranks-all-to-all", "4 ranks, all-to-all of 1 KiB", &[Mean])
            .among_ranks(Task::AllToAll),
        row("ranks-halo", "4 ranks, halos of 2 KiB", &[Mean]).among_ranks(Task::Halo),
        row("paced", "1 write per millisecond", &[P50, WorkerLoad])
            .longer(4)
            .all(Plain, Task::Latency { period: 1000 }),
        row("start", "Start, open the device, exit", &[Time]).routes(&[Native, Ring], Probe::Start),
    ]);

    if !(options.workers.is_empty() && options.threads.is_empty()) {
        let or_one = |list: &[u8]| if list.is_empty() { vec![1] } else { list.to_vec() };
        for workers in or_one(&options.workers) {
            for threads in or_one(&options.threads) {
                let id = format!("sweep-{workers}w-{threads}t");
                let title = format!("8 B writes, workers {workers}, vCPUs {threads}");
                let setting = Setting::Sweep { workers: workers.into(), threads: threads.into() };
                let task = Task::Threads { count: threads.into() };
                rows.push(row(&id, &title, &[Rate]).all(setting, task));
            }
        }
    }
    rows
}
