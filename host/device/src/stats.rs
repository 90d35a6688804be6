//! What the device has done. `verbring run --stats` writes this as JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::hca::Batch;

/// Counts since the device was created.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// Port writes, by kind.
    pub exits: Exits,
    /// Breaks [`Exits::verbs`] down by verb name.
    pub verbs: BTreeMap<String, u64>,
    /// Send and receive requests given to the adapter.
    pub requests: u64,
    /// Completions given to the guest.
    pub completions: u64,
    /// How many requests or completions each call to the adapter carried.
    pub batches: Batches,
    /// One entry per worker.
    pub workers: Vec<Worker>,
    /// Messages on the direct path, as counted by the guest. The counts above leave them out.
    #[serde(default)]
    pub direct: Direct,
    /// Present on the software adapter's Ethernet port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frames: Option<Frames>,
}

/// What has become of the frames of raw-packet queue pairs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Frames {
    /// Frames that the guest has sent.
    pub sent: u64,
    /// Copies of sent frames that were dropped because the receiving port was not taking frames.
    pub congested: u64,
    /// Receives that a frame has completed. A frame that goes to two queues counts twice.
    pub received: u64,
    /// Frames that arrived and matched no flow rule.
    pub no_rule: u64,
    /// Frames that a rule dropped.
    pub dropped_by_rule: u64,
    /// Frames whose queue had no receive, or was in no state to receive.
    pub no_receive: u64,
    /// Frames that had an impossible length, or whose receive was too short or had a bad key.
    pub refused: u64,
}

/// Messages on the direct path.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Direct {
    /// Sends that the guest put into a peer's inbox.
    pub sent: u64,
    /// Messages that it took out of its own.
    pub received: u64,
}

/// Port writes, by kind.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Exits {
    /// Verbs called through a port.
    pub verbs: u64,
    /// Doorbells.
    pub doorbell: u64,
    /// Wait exits.
    pub wait: u64,
}

/// Batch sizes, by kind of call.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Batches {
    /// Requests per `post_send`.
    pub send: BatchSizes,
    /// Requests per `post_recv`.
    pub recv: BatchSizes,
    /// Completions per `poll_cq` that found any.
    pub poll: BatchSizes,
}

/// The batches of one kind of call.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BatchSizes {
    /// The number of calls.
    pub calls: u64,
    /// The mean size, or zero.
    pub mean: f64,
    /// The number of calls of each size that occurred.
    pub sizes: BTreeMap<u32, u64>,
}

/// One worker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Worker {
    /// Requests taken from its rings, including those that a vCPU's thread took on its behalf.
    pub requests: u64,
    /// How often it went to sleep.
    pub sleeps: u64,
    /// The processor time of its thread.
    pub cpu_seconds: f64,
}

/// Calls, by the size of their batch.
#[derive(Clone, Copy)]
pub(crate) struct Histogram([u64; Batch::CAPACITY + 1]);

impl Default for Histogram {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Histogram {
    #[inline]
    pub fn record(&mut self, size: usize) {
        self.0[size] += 1;
    }

    pub fn items(&self) -> u64 {
        self.0.iter().zip(0..).map(|(calls, size)| calls * size).sum()
    }

    fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, calls)| *sum += calls);
    }

    fn summary(&self) -> BatchSizes {
        let sizes: BTreeMap<u32, u64> =
            (0..).zip(self.0).filter(|(size, calls)| *size > 0 && *calls > 0).collect();
        let calls = sizes.values().sum();
        BatchSizes { calls, mean: self.items() as f64 / u64::max(calls, 1) as f64, sizes }
    }
}

/// The calls that one path made to the adapter.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub send: Histogram,
    pub recv: Histogram,
    pub poll: Histogram,
}

impl Tally {
    pub fn requests(&self) -> u64 {
        self.send.items() + self.recv.items()
    }

    pub fn add(&mut self, other: &Self) {
        self.send.add(&other.send);
        self.recv.add(&other.recv);
        self.poll.add(&other.poll);
    }

    pub fn batches(&self) -> Batches {
        Batches { send: self.send.summary(), recv: self.recv.summary(), poll: self.poll.summary() }
    }
}
