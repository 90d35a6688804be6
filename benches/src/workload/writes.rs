//! RDMA writes between queue pairs of one adapter.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use verbring_abi::verbs::wr_opcode::RDMA_WRITE;

use super::connection::{capacity, pair};
use super::expect;
use super::histogram::Histogram;
use super::payload::Payload;
use crate::protocol::{Outcome, POLL, TX_DEPTH};
use crate::verbs::{Port, Sends, Verbs};

const LARGEST: u64 = 1 << 20;
/// The most bytes outstanding, which lowers the queue depth for large writes.
const IN_FLIGHT: u64 = 4 << 20;
/// A `wr_id` has the index of its flow from this bit up, and its sequence number in that flow in
/// the bits below.
const FLOW_SHIFT: u32 = 48;
const LONGEST_CHAIN: u64 = 32;

pub struct Writer<V: Verbs> {
    flows: Vec<Flow<V>>,
    idle: Vec<[V::Qp; 2]>,
    cq: V::Cq,
    payload: Payload<V>,
    latencies: Histogram,
    copied: u64,
    verbs: V,
}

/// The writes of one queue pair, counted over all jobs.
struct Flow<V: Verbs> {
    qps: [V::Qp; 2],
    posted: u64,
    completed: u64,
}

/// Where the writes of one job go: each flow has `depth` slots of `size` bytes, one for each write
/// that can be outstanding.
#[derive(Clone, Copy)]
struct Shape {
    size: u64,
    depth: u64,
}

impl Shape {
    fn new(size: u64, flows: u64) -> Result<Self> {
        let fits = size.is_power_of_two() && (8..=LARGEST).contains(&size);
        ensure!(fits && size * flows <= IN_FLIGHT, "there is no room for writes of this size");
        Ok(Self { size, depth: TX_DEPTH.min(IN_FLIGHT / size / flows.next_power_of_two()) })
    }

    #[inline(always)]
    fn slot(self, flow: u64, n: u64) -> u64 {
        flow * self.depth + (n & (self.depth - 1))
    }
}

impl<V: Verbs> Flow<V> {
    #[inline(always)]
    fn address(&mut self, index: u64, shape: Shape, payload: &Payload<V>, sends: &mut Sends) {
        sends.address(|| {
            let n = self.posted;
            self.posted += 1;
            let target = payload.slot(shape.slot(index, n), shape.size);
            (index << FLOW_SHIFT | n, payload.source(n), target)
        });
    }
}

impl<V: Verbs> Writer<V> {
    pub fn new(verbs: V, flows: u64) -> Result<Self> {
        let cq = verbs.create_cq((flows * TX_DEPTH).try_into()?)?;
        let port = Port::find(&verbs)?;
        let flows = (0..flows).map(|_| {
            let qps = pair(&verbs, port, &cq, [capacity(TX_DEPTH, 1), capacity(1, 1)])?;
            Ok(Flow { qps, posted: 0, completed: 0 })
        });
        let flows = flows.collect::<Result<_>>()?;
        let payload = Payload::new(&verbs, LARGEST, IN_FLIGHT)?;
        let latencies = Histogram::default();
        Ok(Self { flows, idle: Vec::new(), cq, payload, latencies, copied: 0, verbs })
    }

    /// Adds idle queue pairs, which share the completion queue of the busy ones.
    pub fn add_idle(&mut self, count: u64, depth: u64) -> Result<()> {
        let port = Port::find(&self.verbs)?;
        for _ in 0..count / 2 {
            self.idle.push(pair(&self.verbs, port, &self.cq, [capacity(depth, depth); 2])?);
        }
        Ok(())
    }

    /// Posts `chain` writes in one call whenever a flow's send queue has room for them. Each flow
    /// advances at its own pace, so the counts show whether the queue pairs are served fairly.
    pub fn stream(
        &mut self,
        size: u64,
        chain: u64,
        duration: Duration,
        after_post: impl Fn(),
    ) -> Result<Outcome> {
        let Self { flows, cq, payload, verbs, .. } = self;
        let shape = Shape::new(size, flows.len() as u64)?;
        ensure!((1..=shape.depth.min(LONGEST_CHAIN)).contains(&chain), "the chain does not fit");
        let mut sends = Sends::new(chain as usize, RDMA_WRITE, size as u32, payload.region);
        let mut completions = [V::Completion::default(); POLL];
        let before = Vec::from_iter(flows.iter().map(|flow| flow.posted));
        let mut posted = 0;
        let mut completed = 0;
        let mut next_look = 0;
        let mut running = true;

        // A macro, since the compiler would not inline a closure that is called from two places.
        macro_rules! fill_queue {
            ($flow:ident, $index:ident) => {
                while $flow.posted - $flow.completed + chain <= shape.depth {
                    $flow.address($index, shape, payload, &mut sends);
                    verbs.post_send(&mut $flow.qps[0], &sends).context("cannot post")?;
                    after_post();
                    posted += chain;
                }
            };
        }

        let start = Instant::now();
        for (index, flow) in (0..).zip(flows.iter_mut()) {
            fill_queue!(flow, index);
        }
        while completed < posted {
            let count = verbs.poll(cq, &mut completions).context("cannot poll")?;
            for wc in completions[..count].iter().map(V::wc) {
                let index = wc.wr_id >> FLOW_SHIFT;
                let flow = flows.get_mut(index as usize).context("a completion is nobody's")?;
                expect(wc, index << FLOW_SHIFT | flow.completed)?;
                payload.spot_check(flow.completed, shape.slot(index, flow.completed), size)?;
                flow.completed += 1;
                if running {
                    fill_queue!(flow, index);
                }
            }
            completed += count as u64;
            if completed >= next_look {
                running = start.elapsed() < duration;
                next_look = completed + 2 * shape.depth;
            }
        }
        let mut outcome = Outcome { fewest: u64::MAX, ..Outcome::new(completed, start.elapsed()) };

        for ((index, flow), first) in (0..).zip(&self.flows).zip(before) {
            self.check_last_writes(index, shape, first, flow.posted)?;
            outcome.fewest = outcome.fewest.min(flow.posted - first);
        }
        Ok(outcome)
    }

    /// Times one write at a time. The writes start `period` apart, and one that is late starts at
    /// once.
    pub fn one_by_one(&mut self, period: Duration, duration: Duration) -> Result<Outcome> {
        let Self { flows, cq, payload, verbs, latencies, .. } = self;
        let flow = &mut flows[0];
        let shape = Shape::new(8, 1)?;
        let mut sends = Sends::new(1, RDMA_WRITE, 8, payload.region);
        let mut completion = [V::Completion::default()];
        let first = flow.posted;
        let start = Instant::now();
        loop {
            flow.address(0, shape, payload, &mut sends);
            let posted = Instant::now();
            verbs.post_send(&mut flow.qps[0], &sends).context("cannot post")?;
            while verbs.poll(cq, &mut completion).context("cannot poll")? == 0 {}
            let now = Instant::now();
            latencies.record(now - posted);
            expect(V::wc(&completion[0]), flow.completed)?;
            payload.spot_check(flow.completed, shape.slot(0, flow.completed), 8)?;
            flow.completed += 1;
            if !period.is_zero() {
                std::thread::sleep(start + period * (flow.posted - first) as u32 - now);
            }
            if now - start >= duration {
                break;
            }
        }
        let end = flow.posted;
        let elapsed = start.elapsed();
        self.check_last_writes(0, shape, first, end)?;
        Ok(Outcome { latency: self.latencies.take(), ..Outcome::new(end - first, elapsed) })
    }

    /// Copies what [`Writer::stream`] would have the adapter copy.
    pub fn copy(&mut self, size: u64, duration: Duration) -> Result<Outcome> {
        let shape = Shape::new(size, 1)?;
        let first = self.copied;
        let start = Instant::now();
        while self.copied == first || start.elapsed() < duration {
            for n in self.copied..self.copied + 2 * shape.depth {
                self.payload.copy(n, shape.slot(0, n), size);
            }
            self.copied += 2 * shape.depth;
        }
        let outcome = Outcome::new(self.copied - first, start.elapsed());
        self.check_last_writes(0, shape, first, self.copied).map(|()| outcome)
    }

    fn check_last_writes(&self, flow: u64, shape: Shape, first: u64, end: u64) -> Result<()> {
        let mut last = first.max(end.saturating_sub(shape.depth))..end;
        last.try_for_each(|n| self.payload.check(n, shape.slot(flow, n), shape.size))
    }
}
