//! A *subject* is a child process that runs the workload on request, and sleeps otherwise.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use verbring_ibverbs::ENVIRONMENT;
use verbring_soft_hca::SoftHca;

use crate::child::{Child, PATIENCE};
use crate::cores::Cores;
use crate::protocol::{Job, Reply, Task};
use crate::results::Exits;

/// How the workload's verbs reach the adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    Native,
    Ring,
    Exit,
    /// Rings without the direct path, as on a real adapter. It is reported as a reference, and is
    /// not in [`Route::ALL`].
    Worker,
    /// Rings between two guests that librdmacm has connected. It too is only a reference.
    ByAddress,
}

impl Route {
    pub const ALL: [Self; 3] = [Self::Native, Self::Ring, Self::Exit];

    pub fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Ring => "ring",
            Self::Exit => "exit",
            Self::Worker => "ring, --no-direct",
            Self::ByAddress => "ring, by RDMA-CM",
        }
    }
}

/// How a subject is placed and connected. A run has one subject for each route and setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Setting {
    /// The vCPU and the worker have a core each.
    Plain,
    /// Like `Plain`, with this many idle queue pairs.
    AmongIdle(u64),
    OneCore,
    /// On one core, and connected to this many native subjects that have stopped sending.
    AmongPeers(usize),
    /// One of two connected subjects. Its vCPU and its worker share the core with this index.
    Peer(usize),
    /// Like `Peer`, on the software adapter's Ethernet port.
    Station(usize),
    /// One of several subjects that are all connected to each other. Each is pinned to one core,
    /// and the cores are assigned round robin.
    Rank(usize),
    Sweep {
        workers: usize,
        threads: usize,
    },
}

/// How subjects are started.
pub struct Launcher {
    pub cores: Cores,
    pub kvm: bool,
    /// The name of the adapter.
    pub hca: String,
    /// The guest program, if it is not this one.
    pub guest: Option<PathBuf>,
}

impl Launcher {
    /// Starts a subject and waits until it has opened its device.
    pub fn start(&self, route: Route, setting: Setting) -> Result<Subject> {
        let take = |first, count| self.cores.take(first, count);
        let (vcpus, workers) = match setting {
            Setting::Plain | Setting::AmongIdle(_) => (take(0, 1), take(1, 1)),
            Setting::OneCore | Setting::AmongPeers(_) => (take(0, 1), take(0, 1)),
            Setting::Peer(core) | Setting::Station(core) | Setting::Rank(core) => {
                (take(core, 1), take(core, 1))
            }
            Setting::Sweep { workers, threads } => (take(0, threads), take(threads, workers)),
        };
        let hca =
            if let Setting::Station(_) = setting { SoftHca::ETHERNET_NAME } else { &self.hca };
        let worker_cpus = Vec::from_iter(workers.iter().map(usize::to_string)).join(",");
        let program = std::env::current_exe()?;
        let mut command = Command::new(&program);
        let stats = (self.kvm && route != Route::Native).then(Channel::pair).transpose()?;
        if let Some((_, socket)) = &stats {
            command.args(["run", "--worker-cpus", &worker_cpus]);
            match route {
                Route::Worker => command.arg("--no-direct"),
                Route::ByAddress => &mut command,
                _ => command.args(["--transport", route.name()]),
            };
            command.args(["--hca", hca, "--workers", &workers.len().to_string()]);
            command.args(["--stats-socket", &socket.as_raw_fd().to_string(), "--"]);
            match &self.guest {
                Some(guest) => command.arg(guest),
                None => command.arg(&program).args(["bench", "--hca", hca, "--subject", "library"]),
            };
        } else if route == Route::Native {
            command.args(["bench", "--hca", hca, "--subject", "native"]);
        } else {
            command.args(["bench", "--hca", hca, "--subject", "in-process"]);
            command.args(["--worker-cpus", &worker_cpus]).envs(ENVIRONMENT.iter().copied());
        }
        let (jobs, socket) = Channel::pair()?;
        command.stdin(socket.try_clone()?).stdout(socket);
        let child = Child::spawn(&mut command, vcpus, stats.as_ref().map(|(_, fd)| fd.as_fd()))?;
        // Close the command's copies of the child's end of the socket. Otherwise a read would not
        // see the end of the stream when the child dies.
        drop(command);
        let mut subject = Subject { jobs, stats: stats.map(|(channel, _)| channel), child, route };
        subject.reply().map(|_| subject)
    }
}

/// Our end of a socket that carries lines.
struct Channel(BufReader<UnixStream>);

impl Channel {
    fn pair() -> Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(PATIENCE))?;
        Ok((Self(BufReader::new(ours)), theirs.into()))
    }

    fn write(&mut self, text: &str) -> Result<()> {
        self.0.get_ref().write_all(text.as_bytes()).context("it has ended")
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        match self.0.read_line(&mut line) {
            Ok(1..) => Ok(line),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("it has said nothing for {PATIENCE:?}")
            }
            _ => bail!("it has ended"),
        }
    }
}

/// What a subject has used so far.
pub struct Usage {
    pub cpu_seconds: f64,
    /// Only a KVM guest has these.
    pub stats: Option<RunStats>,
}

/// The statistics that `verbring run` reports. Unlike the device's own, their exits include system
/// calls.
#[derive(Deserialize)]
pub struct RunStats {
    pub exits: Exits,
    workers: Vec<verbring_host::stats::Worker>,
}

impl RunStats {
    /// The processor time of all workers.
    pub fn cpu_seconds(&self) -> f64 {
        self.workers.iter().map(|worker| worker.cpu_seconds).sum()
    }
}

/// Fields drop in order. Closing `jobs` tells the child to exit, and dropping `child` then waits
/// for that.
pub struct Subject {
    jobs: Channel,
    stats: Option<Channel>,
    pub child: Child,
    route: Route,
}

impl Subject {
    pub fn begin(&mut self, job: Job) -> Result<()> {
        self.jobs.write(&format!("{job}\n")).with_context(|| self.failure())
    }

    pub fn reply(&mut self) -> Result<Reply> {
        self.jobs.line().and_then(|line| line.parse()).with_context(|| self.failure())
    }

    /// Has the subject do a task that is not timed.
    pub fn prepare(&mut self, task: Task) -> Result<Reply> {
        self.begin(task.lasting(Duration::ZERO))?;
        self.reply()
    }

    pub fn usage(&mut self) -> Result<Usage> {
        let stats = self.stats.as_mut().map(|channel| -> Result<RunStats> {
            channel.write("?")?;
            Ok(serde_json::from_str(&channel.line()?)?)
        });
        let stats = stats.transpose().with_context(|| self.failure())?;
        Ok(Usage { cpu_seconds: self.child.cpu_seconds()?, stats })
    }

    /// Closes the subject's input, waits for it to exit, and checks its exit status.
    pub fn end(mut self) -> Result<()> {
        self.jobs.0.get_ref().shutdown(Shutdown::Write)?;
        let status =
            self.child.wait(PATIENCE).context("it does not end").context(self.failure())?;
        ensure!(status.success(), "{}: {status}", self.failure());
        Ok(())
    }

    fn failure(&self) -> String {
        format!("the {} subject failed", self.route.name())
    }
}
