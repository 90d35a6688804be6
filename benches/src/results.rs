//! Everything that a run measured. `--json` writes this.

use serde::{Deserialize, Serialize};

use crate::machine::Machine;
use crate::protocol::Outcome;
use crate::statistics::Summary;

#[derive(Serialize)]
pub struct Results {
    pub machine: Machine,
    /// The guest program, if it was not the built-in workload.
    pub guest: Option<String>,
    pub quick: bool,
    pub rounds: usize,
    pub rows: Vec<Measured>,
    pub footprints: Vec<Footprint>,
}

#[derive(Serialize)]
pub struct Measured {
    pub id: String,
    pub title: String,
    #[serde(skip)]
    pub metrics: Vec<Metric>,
    pub series: Vec<Series>,
}

#[derive(Serialize)]
pub struct Series {
    pub name: &'static str,
    /// One for each round.
    pub samples: Vec<Sample>,
}

/// The memory that an idle queue pair takes, in guest and host together.
#[derive(Serialize)]
pub struct Footprint {
    pub series: &'static str,
    pub depth: u64,
    pub bytes_per_qp: u64,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Sample {
    pub operations: u64,
    pub seconds: f64,
    pub p50_ns: Option<u64>,
    pub p99_ns: Option<u64>,
    /// The number of operations on the queue pair that completed the fewest.
    pub fewest: Option<u64>,
    pub cpu_seconds: Option<f64>,
    pub worker_cpu_seconds: Option<f64>,
    pub exits: Option<Exits>,
}

impl From<Outcome> for Sample {
    fn from(Outcome { operations, elapsed, latency, fewest }: Outcome) -> Self {
        let known = |n: u64| (n > 0).then_some(n);
        let [p50_ns, p99_ns] = latency.map(known);
        let seconds = elapsed.as_secs_f64();
        Self { operations, seconds, p50_ns, p99_ns, fewest: known(fewest), ..Self::default() }
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Exits {
    verbs: u64,
    doorbell: u64,
    wait: u64,
    syscall: u64,
}

impl Exits {
    pub fn add_between(&mut self, before: Self, after: Self) {
        self.verbs += after.verbs - before.verbs;
        self.doorbell += after.doorbell - before.doorbell;
        self.wait += after.wait - before.wait;
        self.syscall += after.syscall - before.syscall;
    }

    fn total(self) -> u64 {
        self.verbs + self.doorbell + self.wait + self.syscall
    }
}

/// A figure that can be computed from a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    Rate,
    /// Operations a second, for slow operations. `Rate` is in millions a second.
    PerSecond,
    /// GB/s, given the size of one operation in bytes.
    Bandwidth(u64),
    P50,
    P99,
    /// The time per operation, where operations come in bursts and a median would mislead.
    Mean,
    /// A measure of fairness among this many queue pairs: the operations of the one that completed
    /// the fewest, divided by the mean.
    SmallestShare(u64),
    WorkerLoad,
    Time,
    ExitsPerOperation,
    CpuPerOperation,
}

impl Metric {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Rate => "M/s",
            Self::PerSecond => "a second",
            Self::Bandwidth(_) => "GB/s",
            Self::P50 => "p50 ns",
            Self::P99 => "p99 ns",
            Self::Mean => "mean ns",
            Self::SmallestShare(_) => "least share",
            Self::WorkerLoad => "worker CPU %",
            Self::Time => "ms",
            Self::ExitsPerOperation => "exits",
            Self::CpuPerOperation => "CPU ns",
        }
    }

    fn of(self, sample: &Sample) -> Option<f64> {
        let operations = sample.operations as f64;
        let seconds = sample.seconds;
        Some(match self {
            Self::Rate => operations / seconds / 1e6,
            Self::PerSecond => operations / seconds,
            Self::Bandwidth(size) => operations * size as f64 / seconds / 1e9,
            Self::P50 => sample.p50_ns? as f64,
            Self::P99 => sample.p99_ns? as f64,
            Self::Mean => seconds / operations * 1e9,
            Self::SmallestShare(qps) => (sample.fewest? * qps) as f64 / operations,
            Self::WorkerLoad => sample.worker_cpu_seconds? / seconds * 100.0,
            Self::Time => seconds * 1e3,
            Self::ExitsPerOperation => sample.exits?.total() as f64 / operations,
            Self::CpuPerOperation => sample.cpu_seconds? / operations * 1e9,
        })
    }
}

/// One sample from each series of a row, all taken within moments of each other.
#[derive(Clone, Copy)]
pub struct Round<'a> {
    row: &'a Measured,
    index: usize,
}

impl Round<'_> {
    pub fn get(self, series: &str, metric: Metric) -> Option<f64> {
        let series = self.row.series.iter().find(|other| other.name == series)?;
        metric.of(series.samples.get(self.index)?)
    }

    pub fn ratio(self, series: &str, base: &str, metric: Metric) -> Option<f64> {
        Some(self.get(series, metric)? / self.get(base, metric)?)
    }
}

impl Measured {
    /// Computes `value` for each round, and summarises the results. The machine's speed drifts
    /// between rounds, so a ratio must compare samples from the same round.
    pub fn over_rounds(&self, value: impl Fn(Round) -> Option<f64>) -> Option<Summary> {
        let rounds = 0..self.series.first()?.samples.len();
        Summary::of(rounds.filter_map(|index| value(Round { row: self, index })))
    }

    pub fn summary(&self, series: &str, metric: Metric) -> Option<Summary> {
        self.over_rounds(|round| round.get(series, metric))
    }
}

impl Results {
    pub fn row(&self, id: &str) -> Option<&Measured> {
        self.rows.iter().find(|row| row.id == id)
    }
}

#[cfg(test)]
impl Measured {
    /// A row whose series ran at these rates, in millions per second, round by round.
    pub fn with_rates(id: &str, rates: &[(&'static str, &[u64])]) -> Self {
        let sample = |&operations| Sample { operations, seconds: 1e-6, ..Sample::default() };
        let mut series = Vec::new();
        for &(name, rates) in rates {
            series.push(Series { name, samples: rates.iter().map(sample).collect() });
        }
        Self { id: id.into(), title: id.into(), metrics: vec![Metric::Rate], series }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_the_median_of_the_rounds_and_not_a_ratio_of_medians() {
        let row = Measured::with_rates("row", &[("ring", &[1, 8, 5]), ("native", &[2, 16, 1])]);
        let ratio = |base| row.over_rounds(|round| round.ratio("ring", base, Metric::Rate));
        assert_eq!(ratio("native").unwrap().median, 0.5);
        assert_eq!(ratio("exit"), None);
    }
}
