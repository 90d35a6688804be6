//! What is counted: batches of 8-byte operations, posted one per call and polled together.

use std::sync::Arc;

use anyhow::{Result, ensure};
use verbring_abi::verbs::{ibv_sge, wc_status, wr_opcode};
use verbring_soft_hca::SoftHca;

use crate::callgrind;
use crate::gate::Gate;
use crate::source::workload::connection::{capacity, pair};
use crate::verbs::{InProcess, Native, Port, Region, Sends, Verbs};

const BATCH: usize = 32;
const DEPTH: u64 = 128;
const WARM_UP: usize = 8;
const BATCHES: usize = 256;
pub const OPERATIONS: usize = BATCHES * BATCH;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Operation {
    Write,
    /// A send and its receive.
    Message,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    GuestPost,
    GuestPoll,
    /// All that the worker does, the adapter included.
    Worker,
    NativePost,
    NativePoll,
}

pub fn run(operation: Operation, part: Part) -> Result<()> {
    // A control verb behind the closed gate would wait for ever. SIGALRM then ends the process.
    nix::unistd::alarm::set(120);
    if matches!(part, Part::NativePost | Part::NativePoll) {
        return Traffic::new(Native::open()?, operation)?.run(part, |_| ());
    }
    callgrind::do_without_io_uring()?;
    let gate = Arc::new(Gate::new(SoftHca::new()?));
    let mut traffic = Traffic::new(InProcess::open(gate.clone(), Vec::new())?, operation)?;
    let mut posted = Ok(());
    gate.close(|| posted = traffic.post());
    let outcome = posted.and_then(|()| {
        (0..2).for_each(|_| gate.step(false));
        traffic.poll()?;
        traffic.run(part, |counted| gate.step(counted))
    });
    gate.open();
    outcome
}

struct Traffic<V: Verbs> {
    operation: Operation,
    qps: [V::Qp; 2],
    cq: V::Cq,
    sends: Sends,
    region: Region,
    completions: [V::Completion; 2 * BATCH],
    _memory: V::Memory,
    verbs: V,
}

fn counting<T>(counted: bool, work: impl FnOnce() -> T) -> T {
    callgrind::toggle_if(counted);
    let result = work();
    callgrind::toggle_if(counted);
    result
}

impl<V: Verbs> Traffic<V> {
    fn new(verbs: V, operation: Operation) -> Result<Self> {
        let cq = verbs.create_cq(2 * DEPTH as u32)?;
        let qps = pair(&verbs, Port::find(&verbs)?, &cq, [capacity(DEPTH, DEPTH); 2])?;
        let (_memory, region) = verbs.register(4096)?;
        let opcode =
            if operation == Operation::Write { wr_opcode::RDMA_WRITE } else { wr_opcode::SEND };
        let mut sends = Sends::new(1, opcode, 8, region);
        sends.address(|| (0, region.address, region.address + 64));
        let completions = [Default::default(); _];
        Ok(Self { operation, qps, cq, sends, region, completions, _memory, verbs })
    }

    fn run(&mut self, part: Part, serve: impl Fn(bool)) -> Result<()> {
        for batch in 0..WARM_UP + BATCHES {
            let among = |parts: &[Part]| batch >= WARM_UP && parts.contains(&part);
            counting(among(&[Part::GuestPost, Part::NativePost]), || self.post())?;
            serve(among(&[Part::Worker]));
            let count = counting(among(&[Part::GuestPoll, Part::NativePoll]), || self.poll())?;
            let expected = if self.operation == Operation::Write { BATCH } else { 2 * BATCH };
            let good = |completion: &_| V::wc(completion).status == wc_status::SUCCESS;
            ensure!(count == expected, "{count} of {expected} completions came");
            ensure!(self.completions[..count].iter().all(good), "a request failed");
        }
        Ok(())
    }

    fn post(&mut self) -> Result<()> {
        let target = ibv_sge { addr: self.region.address + 64, length: 8, lkey: self.region.lkey };
        for _ in 0..BATCH {
            if self.operation == Operation::Message {
                self.verbs.post_recv(&mut self.qps[1], 0, target)?;
            }
            self.verbs.post_send(&mut self.qps[0], &self.sends)?;
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<usize> {
        Ok(self.verbs.poll(&mut self.cq, &mut self.completions)?)
    }
}
