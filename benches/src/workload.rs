//! The one workload that every subject runs, whichever way it reaches the adapter.

mod by_address;
mod connection;
mod frames;
mod histogram;
mod mesh;
mod messages;
#[allow(unsafe_code)]
mod payload;
mod ranks;
mod writes;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::sync::Barrier;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use verbring_abi::verbs::{ibv_wc, wc_status};

use crate::cores;
use crate::protocol::{Job, Outcome, Reply, Task};
use crate::verbs::{Port, Verbs};
use by_address::Party;
use frames::Station;
use messages::Messenger;
use ranks::Rank;
use writes::Writer;

/// Runs the jobs from standard input, and prints a reply to each. It sets nothing up before the
/// first job, so a subject that gets none has only opened the device.
pub fn serve<V: Verbs>(verbs: V, doorbell: Option<fn()>) -> Result<()> {
    let mut workload = Workload {
        writers: BTreeMap::new(),
        threads: Vec::new(),
        local: None,
        remote: Vec::new(),
        rank: None,
        station: None,
        party: None,
        verbs,
        doorbell,
    };
    println!("{}", Reply::default());
    for line in io::stdin().lines() {
        let job: Job = line?.parse()?;
        println!("{}", workload.run(job).with_context(|| format!("the job \"{job}\" failed"))?);
    }
    Ok(())
}

/// Each part is set up by the first job that needs it.
struct Workload<V: Verbs> {
    /// Keyed by their number of busy queue pairs.
    writers: BTreeMap<u64, Writer<V>>,
    threads: Vec<Writer<V>>,
    local: Option<Messenger<V>>,
    /// One for each other subject. Jobs use the last.
    remote: Vec<Messenger<V>>,
    rank: Option<Rank<V>>,
    station: Option<Station<V>>,
    party: Option<Party<V>>,
    verbs: V,
    doorbell: Option<fn()>,
}

impl<V: Verbs> Workload<V> {
    fn run(&mut self, Job { task, duration }: Job) -> Result<Reply> {
        let outcome = match task {
            Task::Write { size, chain, qps } => {
                self.writer(qps)?.stream(size, chain, duration, || ())
            }
            Task::Doorbell => {
                let ring = self.doorbell.context("only a KVM guest has a doorbell")?;
                self.writer(1)?.stream(8, 1, duration, ring)
            }
            Task::Threads { count } => self.in_threads(count as usize, duration),
            Task::Copy { size } => self.writer(1)?.copy(size, duration),
            Task::Latency { period } => {
                self.writer(1)?.one_by_one(Duration::from_micros(period), duration)
            }
            Task::Send => match &mut self.local {
                Some(local) => local.stream(duration),
                none => none.insert(Messenger::to_itself(self.verbs.clone())?).stream(duration),
            },
            Task::Stream => self.remote()?.stream(duration),
            Task::Sink => self.remote()?.sink(),
            Task::Ping => self.remote()?.ping(duration),
            Task::Pong => self.remote()?.pong(false),
            Task::Doze => self.remote()?.pong(true),
            Task::Lone => self.remote()?.send_one_by_one(),
            Task::Absent => self.remote()?.stay_away(),
            Task::Swap { work, leads } => {
                self.remote()?.swap(work, (leads != 0).then_some(duration))
            }
            Task::Wait => self.remote()?.wait(duration),
            Task::Frames => self.station()?.stream(duration),
            Task::FrameSink => self.station()?.sink(),
            Task::Plug => {
                let station = self.station.insert(Station::new(self.verbs.clone())?);
                station.listen()?;
                return Ok(Reply(vec![station.address]));
            }
            Task::Aim { address } => {
                self.station.insert(Station::new(self.verbs.clone())?).aim_at(address);
                return Ok(Reply::default());
            }
            Task::Bursts => self.rank()?.bursts(duration),
            Task::Allreduce => self.rank()?.allreduce(duration),
            Task::AllToAll => self.rank()?.all_to_all(duration),
            Task::Halo => self.rank()?.halo(duration),
            Task::Dial => self.party()?.dial(duration),
            Task::PickUp => self.party()?.pick_up(),
            Task::Listen => return Ok(Reply(vec![self.party()?.listen()?.into()])),
            Task::Meet { port } => {
                let messenger = self.party()?.meet(Some(port.try_into()?).filter(|it| *it != 0))?;
                self.remote.push(messenger);
                return Ok(Reply::default());
            }
            Task::Join { rank, ranks, cores } => {
                let rank = Rank::new(self.verbs.clone(), rank, ranks, ranks > cores)?;
                return Ok(Reply(self.rank.insert(rank).mesh.address()));
            }
            Task::Link { peer, lid, qp } => {
                self.rank()?.mesh.connect(peer, lid.try_into()?, qp.try_into()?)?;
                return Ok(Reply::default());
            }
            Task::Idle { count, depth } => {
                return self.writer(1)?.add_idle(count, depth).map(|()| Reply::default());
            }
            Task::Address => {
                let (messenger, qp) = Messenger::unconnected(self.verbs.clone())?;
                self.remote.push(messenger);
                return Ok(Reply(vec![Port::find(&self.verbs)?.address.dlid.into(), qp.into()]));
            }
            Task::Connect { lid, qp } => {
                self.remote()?.connect(lid.try_into()?, qp.try_into()?)?;
                return Ok(Reply::default());
            }
        };
        outcome.map(Reply::from)
    }

    fn writer(&mut self, qps: u64) -> Result<&mut Writer<V>> {
        Ok(match self.writers.entry(qps) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Writer::new(self.verbs.clone(), qps)?),
        })
    }

    fn remote(&mut self) -> Result<&mut Messenger<V>> {
        self.remote.last_mut().context("no address was asked for")
    }

    fn party(&mut self) -> Result<&mut Party<V>> {
        Ok(match &mut self.party {
            Some(party) => party,
            none => none.insert(Party::new(self.verbs.clone())?),
        })
    }

    fn station(&mut self) -> Result<&mut Station<V>> {
        self.station.as_mut().context("the subject has no raw-packet queue pair")
    }

    fn rank(&mut self) -> Result<&mut Rank<V>> {
        self.rank.as_mut().context("the subject is no rank")
    }

    fn in_threads(&mut self, count: usize, duration: Duration) -> Result<Outcome> {
        while self.threads.len() < count {
            self.threads.push(Writer::new(self.verbs.clone(), 1)?);
        }
        let cpus = cores::allowed()?;
        let start = &Barrier::new(count);
        std::thread::scope(|scope| {
            let places = self.threads[..count].iter_mut().zip(cpus.iter().cycle());
            let threads = Vec::from_iter(places.map(|(writer, &cpu)| {
                scope.spawn(move || {
                    let pinned = cores::confine(&[cpu]);
                    start.wait();
                    pinned?;
                    writer.stream(8, 1, duration, || ())
                })
            }));
            threads.into_iter().try_fold(Outcome::default(), |sum, thread| {
                let one = thread.join().expect("a writing thread panicked")?;
                Ok(Outcome::new(sum.operations + one.operations, sum.elapsed.max(one.elapsed)))
            })
        })
    }
}

/// Checks that a completion is successful and has the expected `wr_id`.
#[inline(always)]
fn expect(wc: &ibv_wc, wr_id: u64) -> Result<()> {
    #[cold]
    fn unexpected(wc: &ibv_wc, wr_id: u64) -> Result<()> {
        bail!("request {wr_id:#x} was due, but {:#x} completed with status {}", wc.wr_id, wc.status)
    }
    let is_expected = wc.status == wc_status::SUCCESS && wc.wr_id == wr_id;
    if is_expected { Ok(()) } else { unexpected(wc, wr_id) }
}
