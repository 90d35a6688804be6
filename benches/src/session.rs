//! Taking the samples: every series of every row in turn, round after round.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::plan::{Probe, RANKS, Row};
use crate::protocol::{Outcome, Task};
use crate::reference::{bare_ring, cache_line, ucx};
use crate::results::{Footprint, Measured, Sample, Series};
use crate::subject::{Launcher, Route, Setting, Subject, Usage};

/// The queue depths of the idle queue pairs, each with the tenths of them that have that depth.
const IDLE_DEPTHS: [(u64, u64); 2] = [(16, 9), (256, 1)];
const WARM_UP: Duration = Duration::from_millis(2);

/// One subject of a route, and its task in a sample.
type Part = (Setting, Task);

struct Session<'a> {
    launcher: &'a Launcher,
    subjects: HashMap<(Route, Setting), Subject>,
    /// Subjects that are never measured. They only give a measured subject idle connections.
    idle_peers: Vec<Subject>,
    footprints: Vec<Footprint>,
}

pub fn measure(
    launcher: &Launcher,
    rows: &[Row],
    rounds: usize,
) -> Result<(Vec<Measured>, Vec<Footprint>)> {
    let mut session = Session {
        launcher,
        subjects: HashMap::new(),
        idle_peers: Vec::new(),
        footprints: Vec::new(),
    };
    let mut measured = Vec::from_iter(rows.iter().map(|row| Measured {
        id: row.id.clone(),
        title: row.title.clone(),
        metrics: row.metrics.clone(),
        series: row.series.iter().map(|&(name, _)| Series { name, samples: Vec::new() }).collect(),
    }));
    let progress = Progress { terminal: io::stderr().is_terminal() };
    // Round zero sets everything up and warms it, and does not count.
    for round in 0..=rounds {
        let stage =
            if round == 0 { "setting up".into() } else { format!("round {round} of {rounds}") };
        progress.stage(&stage);
        for (row, measured) in rows.iter().zip(&mut measured) {
            progress.row(&stage, &row.title);
            // Rotate the order in each round, so that no series is always the one that runs
            // straight after a different row.
            for index in (0..row.series.len()).map(|turn| (turn + round) % row.series.len()) {
                let (name, probe) = row.series[index];
                let sample = session.sample(probe, if round == 0 { WARM_UP } else { row.duration });
                let sample =
                    sample.with_context(|| format!("cannot measure {}, {name}", row.id))?;
                if round > 0 {
                    measured.series[index].samples.push(sample);
                }
            }
        }
    }
    session.subjects.into_values().chain(session.idle_peers).try_for_each(Subject::end)?;
    Ok((measured, session.footprints))
}

impl Session<'_> {
    fn sample(&mut self, probe: Probe, duration: Duration) -> Result<Sample> {
        let cores = &self.launcher.cores;
        let outcome = match probe {
            Probe::Job(route, setting, task) => {
                self.ensure_started(route, setting)?;
                return self.run(route, &[(setting, task)], duration);
            }
            Probe::Pair(route, [timed, other]) => {
                self.ensure_connected(route)?;
                let parts = [(Setting::Peer(1), other), (Setting::Peer(0), timed)];
                return self.run(route, &parts, duration);
            }
            Probe::Ranks(route, task) => {
                self.ensure_joined(route)?;
                let parts = (0..RANKS).rev().map(|rank| (Setting::Rank(rank), task));
                return self.run(route, &Vec::from_iter(parts), duration);
            }
            Probe::Frames => {
                self.ensure_switched()?;
                let parts =
                    [(Setting::Station(1), Task::FrameSink), (Setting::Station(0), Task::Frames)];
                return self.run(Route::Ring, &parts, duration);
            }
            Probe::Start(route) => {
                let start = Instant::now();
                self.launcher.start(route, Setting::Plain)?.end()?;
                Outcome::new(1, start.elapsed())
            }
            Probe::BareRing(traffic) => bare_ring::measure(cores, traffic, duration)?,
            Probe::CacheLine => cache_line::measure(cores, duration / 3)?,
            Probe::Ucx(test) => ucx::measure(cores, test, duration)?,
        };
        Ok(Sample::from(outcome))
    }

    /// Runs all `parts` at the same time. The sample's count and times come from the last part.
    /// Its processor time and exits are summed over all of them.
    fn run(&mut self, route: Route, parts: &[Part], duration: Duration) -> Result<Sample> {
        let usage = |session: &mut Self| -> Result<Vec<Usage>> {
            parts.iter().map(|(setting, _)| session.subject(route, *setting).usage()).collect()
        };
        let before = usage(self)?;
        for &(setting, task) in parts {
            self.subject(route, setting).begin(task.lasting(duration))?;
        }
        let mut outcomes = Vec::new();
        for &(setting, _) in parts.iter().rev() {
            outcomes.push(Outcome::try_from(self.subject(route, setting).reply()?)?);
        }
        let timed = outcomes[0].operations;
        if let Some(other) = outcomes.iter().find(|other| other.operations != timed) {
            bail!("one subject counted {timed} operations, and another {}", other.operations);
        }
        let mut sample = Sample::from(outcomes[0]);
        for (before, after) in before.into_iter().zip(usage(self)?) {
            *sample.cpu_seconds.get_or_insert(0.0) += after.cpu_seconds - before.cpu_seconds;
            if let Some((before, after)) = before.stats.zip(after.stats) {
                *sample.worker_cpu_seconds.get_or_insert(0.0) +=
                    after.cpu_seconds() - before.cpu_seconds();
                sample.exits.get_or_insert_default().add_between(before.exits, after.exits);
            }
        }
        Ok(sample)
    }

    fn subject(&mut self, route: Route, setting: Setting) -> &mut Subject {
        self.subjects.get_mut(&(route, setting)).expect("it was started before")
    }

    fn ensure_started(&mut self, route: Route, setting: Setting) -> Result<()> {
        if self.subjects.contains_key(&(route, setting)) {
            return Ok(());
        }
        let mut subject = self.launcher.start(route, setting)?;
        if let Setting::AmongIdle(idle) = setting {
            // Adding no idle queue pairs still sets up the busy one and its buffers. Do that first,
            // so that their memory is not counted below.
            subject.prepare(Task::Idle { count: 0, depth: 0 })?;
            for (depth, tenths) in IDLE_DEPTHS {
                let count = idle * tenths / 10;
                let before = subject.child.memory()?;
                subject.prepare(Task::Idle { count, depth })?;
                let bytes_per_qp = subject.child.memory()?.saturating_sub(before) / count;
                self.footprints.push(Footprint { series: route.name(), depth, bytes_per_qp });
            }
        }
        if let Setting::AmongPeers(count) = setting {
            for _ in 0..count {
                let mut peer = self.launcher.start(Route::Native, Setting::Peer(1))?;
                connect(&mut subject, &mut peer)?;
                peer.begin(Task::Pong.lasting(Duration::ZERO))?;
                subject.prepare(Task::Ping)?;
                peer.reply()?;
                self.idle_peers.push(peer);
            }
        }
        self.subjects.insert((route, setting), subject);
        Ok(())
    }

    fn ensure_connected(&mut self, route: Route) -> Result<()> {
        if self.subjects.contains_key(&(route, Setting::Peer(0))) {
            return Ok(());
        }
        let mut first = self.launcher.start(route, Setting::Peer(0))?;
        let mut second = self.launcher.start(route, Setting::Peer(1))?;
        let join = if route == Route::ByAddress { connect_by_address } else { connect };
        join(&mut first, &mut second)?;
        self.subjects.insert((route, Setting::Peer(0)), first);
        self.subjects.insert((route, Setting::Peer(1)), second);
        Ok(())
    }

    fn ensure_switched(&mut self) -> Result<()> {
        if self.subjects.contains_key(&(Route::Ring, Setting::Station(0))) {
            return Ok(());
        }
        self.ensure_started(Route::Ring, Setting::Station(1))?;
        let reply = self.subject(Route::Ring, Setting::Station(1)).prepare(Task::Plug)?;
        let [address] = reply.0[..] else { bail!("\"{reply}\" is no address") };
        self.ensure_started(Route::Ring, Setting::Station(0))?;
        self.subject(Route::Ring, Setting::Station(0)).prepare(Task::Aim { address }).map(drop)
    }

    fn ensure_joined(&mut self, route: Route) -> Result<()> {
        if self.subjects.contains_key(&(route, Setting::Rank(0))) {
            return Ok(());
        }
        let ranks = RANKS as u64;
        let cores = self.launcher.cores.count() as u64;
        let mut links = Vec::new();
        for rank in 0..ranks {
            let setting = Setting::Rank(rank as usize);
            self.ensure_started(route, setting)?;
            let reply = self.subject(route, setting).prepare(Task::Join { rank, ranks, cores })?;
            let [lid, ref qps @ ..] = reply.0[..] else { bail!("\"{reply}\" is no address") };
            let others = (0..RANKS).zip(qps).filter(|(other, _)| *other as u64 != rank);
            links.extend(others.map(|(other, &qp)| (other, Task::Link { peer: rank, lid, qp })));
        }
        for (rank, task) in links {
            self.subject(route, Setting::Rank(rank)).prepare(task)?;
        }
        Ok(())
    }
}

/// Gives each subject a new queue pair, which is connected to the other's.
fn connect(first: &mut Subject, second: &mut Subject) -> Result<()> {
    let connection_to = |subject: &mut Subject| {
        let reply = subject.prepare(Task::Address)?;
        let [lid, qp] = reply.0[..] else { bail!("\"{reply}\" is no address") };
        Ok(Task::Connect { lid, qp })
    };
    let to_first = connection_to(first)?;
    first.prepare(connection_to(second)?)?;
    second.prepare(to_first).map(drop)
}

/// Like [`connect`], but through librdmacm. The second subject listens.
fn connect_by_address(first: &mut Subject, second: &mut Subject) -> Result<()> {
    let reply = second.prepare(Task::Listen)?;
    let [port] = reply.0[..] else { bail!("\"{reply}\" is no port") };
    second.begin(Task::Meet { port: 0 }.lasting(Duration::ZERO))?;
    first.prepare(Task::Meet { port })?;
    second.reply().map(drop)
}

/// Shows progress on standard error. A terminal gets one line that is overwritten for each row.
/// Anything else gets a new line for each round.
struct Progress {
    terminal: bool,
}

impl Progress {
    const ERASE: &str = "\r\x1b[K";

    fn stage(&self, stage: &str) {
        if !self.terminal {
            eprintln!("{stage}");
        }
    }

    fn row(&self, stage: &str, title: &str) {
        if self.terminal {
            eprint!("{}{stage}: {title} ", Self::ERASE);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.terminal {
            eprint!("{}", Self::ERASE);
        }
    }
}
