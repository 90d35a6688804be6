//! The figures that verbring aims for, and whether a run reached them.

use std::fmt;

use serde::Serialize;

use crate::plan::{BARE_RING, CACHE_LINE, MEMCPY, ONE_PEER, ONE_QP, SENDS, UCX_MESSAGE, UCX_PUT};
use crate::results::Metric::*;
use crate::results::{Results, Round};
use crate::statistics::Summary;
use crate::subject::Route;
use Bound::*;

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast(f64),
    Above(f64),
    AtMost(f64),
    Under(f64),
}

impl Bound {
    fn admits(self, value: f64) -> bool {
        match self {
            AtLeast(bound) => value >= bound,
            Above(bound) => value > bound,
            AtMost(bound) => value <= bound,
            Under(bound) => value < bound,
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            AtLeast(bound) => write!(f, ">= {bound}"),
            Above(bound) => write!(f, "> {bound}"),
            AtMost(bound) => write!(f, "<= {bound}"),
            Under(bound) => write!(f, "< {bound}"),
        }
    }
}

type Measure = (&'static str, fn(Round) -> Option<f64>);

const TO_LIMIT: Measure = ("ring / limit", |round| {
    Some(round.get("ring", Rate)? / round.get("native", Rate)?.min(round.get(BARE_RING, Rate)?))
});
const TO_NATIVE: Measure = ("ring / native", |round| round.ratio("ring", "native", Rate));
const TO_EXIT: Measure = ("ring / exit", |round| round.ratio("ring", "exit", Rate));
const TO_ONE_QP: Measure = ("ring / one QP alone", |round| round.ratio("ring", ONE_QP, Rate));
const TO_ONE_PEER: Measure = ("mean, ring / one peer", |round| round.ratio("ring", ONE_PEER, Mean));
const TO_SENDS: Measure = ("frames / sends", |round| round.ratio("ring", SENDS, Rate));
const TO_MEMCPY: Measure = ("native / memcpy", |round| round.ratio("native", MEMCPY, Rate));
const TO_PUT: Measure = ("native / UCX put_bw", |round| round.ratio("native", UCX_PUT, Rate));
const TO_MESSAGE: Measure = ("ring / UCX am_bw", |round| round.ratio("ring", UCX_MESSAGE, Rate));
const P50_TO_EXIT: Measure = ("p50, ring / exit", |round| round.ratio("ring", "exit", P50));
const P50_TO_NATIVE: Measure = ("p50, ring / native", |round| round.ratio("ring", "native", P50));
const TO_WORKER: Measure =
    ("ring / --no-direct", |round| round.ratio("ring", Route::Worker.name(), Rate));
const P50_TO_WORKER: Measure =
    ("p50, ring / --no-direct", |round| round.ratio("ring", Route::Worker.name(), P50));
const MEAN_TO_WORKER: Measure =
    ("mean, ring / --no-direct", |round| round.ratio("ring", Route::Worker.name(), Mean));
const BY_ADDRESS: Measure =
    ("by RDMA-CM / ring", |round| round.ratio(Route::ByAddress.name(), "ring", Rate));
const P50_BY_ADDRESS: Measure =
    ("p50, by RDMA-CM / ring", |round| round.ratio(Route::ByAddress.name(), "ring", P50));
const ADDED_TRIPS: Measure = ("p50, (ring - native) / round trip", |round| {
    Some((round.get("ring", P50)? - round.get("native", P50)?) / round.get(CACHE_LINE, P50)?)
});
const TAIL: Measure =
    ("ring, p99 / p50", |round| Some(round.get("ring", P99)? / round.get("ring", P50)?));
const EXITS: Measure =
    ("exits per 100,000 operations", |round| Some(round.get("ring", ExitsPerOperation)? * 1e5));
const SHARE: Measure = ("least share / equal share", |round| round.get("ring", SmallestShare(64)));
const LOAD: Measure = ("worker CPU, % of a core", |round| round.get("ring", WorkerLoad));
const MILLISECONDS: Measure = ("milliseconds", |round| round.get("ring", Time));

const TARGETS: &[(&str, Measure, Bound)] = &[
    ("write-single", TO_LIMIT, AtLeast(0.7)),
    ("write-single", TO_EXIT, AtLeast(300.0)),
    ("write-single", EXITS, Under(1.0)),
    ("write-single", TO_PUT, AtLeast(0.5)),
    ("write-chained", TO_LIMIT, AtLeast(0.8)),
    ("send-receive", TO_LIMIT, AtLeast(0.6)),
    ("send-receive", TO_MESSAGE, Above(1.0)),
    ("write-latency", ADDED_TRIPS, AtMost(1.5)),
    ("write-latency", TAIL, AtMost(2.0)),
    ("bandwidth-4KiB", TO_NATIVE, AtLeast(0.9)),
    ("bandwidth-64KiB", TO_NATIVE, AtLeast(0.9)),
    ("bandwidth-64KiB", TO_MEMCPY, AtLeast(0.8)),
    ("bandwidth-1MiB", TO_NATIVE, AtLeast(0.9)),
    ("bandwidth-1MiB", TO_MEMCPY, AtLeast(0.8)),
    ("idle-qps", TO_ONE_QP, AtLeast(0.9)),
    ("busy-qps", TO_ONE_QP, AtLeast(0.7)),
    ("busy-qps", SHARE, AtLeast(0.5)),
    ("one-core-rate", TO_EXIT, AtLeast(20.0)),
    ("one-core-latency", P50_TO_EXIT, AtMost(1.0)),
    ("two-vms-rate", TO_NATIVE, AtLeast(0.8)),
    ("two-vms-rate", EXITS, Under(100.0)),
    ("two-vms-rate", BY_ADDRESS, AtLeast(0.9)),
    ("two-vms-latency", P50_BY_ADDRESS, AtMost(1.1)),
    ("two-vms-latency", P50_TO_NATIVE, AtMost(1.5)),
    ("two-vms-latency", EXITS, Under(200.0)),
    ("two-vms-absent", P50_TO_WORKER, AtMost(1.25)),
    ("two-vms-asleep", P50_TO_WORKER, AtMost(1.25)),
    ("two-vms-unbalanced", MEAN_TO_WORKER, AtMost(1.25)),
    ("two-vms-frames", TO_SENDS, AtLeast(0.5)),
    ("idle-peers", TO_ONE_PEER, AtMost(1.25)),
    ("ranks-rate", TO_WORKER, AtLeast(1.0)),
    ("ranks-allreduce", MEAN_TO_WORKER, AtMost(0.5)),
    ("ranks-all-to-all", MEAN_TO_WORKER, AtMost(1.0)),
    ("ranks-halo", MEAN_TO_WORKER, AtMost(1.0)),
    ("paced", LOAD, Under(10.0)),
    ("start", MILLISECONDS, Under(50.0)),
];

#[derive(Serialize)]
pub struct Verdict {
    pub row: &'static str,
    pub measure: String,
    pub target: Bound,
    /// `None` if the measure needs KVM or UCX and the machine lacks it.
    pub measured: Option<Summary>,
    /// `None` if nothing was measured, if the run was quick, or if the machine was busy.
    pub met: Option<bool>,
}

impl Verdict {
    fn new(row: &'static str, measure: String, target: Bound, measured: Option<Summary>) -> Self {
        let met = measured.map(|summary| target.admits(summary.median));
        Self { row, measure, target, measured, met }
    }
}

/// Judges the rows that were run.
pub fn judge(results: &Results) -> Vec<Verdict> {
    let mut verdicts = Vec::new();
    for &(row, (measure, value), target) in TARGETS {
        let Some(measured) = results.row(row) else { continue };
        verdicts.push(Verdict::new(row, measure.into(), target, measured.over_rounds(value)));
        if row == "idle-qps" {
            verdicts.extend(memory_per_idle_qp(results));
        }
    }
    verdicts
}

fn memory_per_idle_qp(results: &Results) -> Option<Verdict> {
    let deepest = results.footprints.iter().rfind(|footprint| footprint.series == "ring")?;
    let measure = format!("KiB per QP of depth {}", deepest.depth);
    let kib = Summary::of([deepest.bytes_per_qp as f64 / 1024.0]);
    Some(Verdict::new("idle-qps", measure, Under(48.0), kib))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::results::Measured;
    use crate::{Options, plan};

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        options: Options,
    }

    #[test]
    fn every_target_has_its_row() {
        let rows = plan::rows(&Command::parse_from(["bench"]).options, true, true);
        for (id, ..) in TARGETS {
            assert!(rows.iter().any(|row| row.id == *id), "{id}");
        }
    }

    #[test]
    fn the_limit_is_the_slower_of_native_and_the_bare_ring_in_each_round() {
        let rates: [(_, &[u64]); 3] =
            [("ring", &[6, 3]), ("native", &[8, 9]), (BARE_RING, &[9, 4])];
        let summary = Measured::with_rates("row", &rates).over_rounds(TO_LIMIT.1).unwrap();
        assert!((summary.median - 0.75).abs() < 1e-9 && summary.spread() < 1e-9);
    }

    #[test]
    fn what_was_not_measured_is_neither_met_nor_missed() {
        let met =
            |target, value| Verdict::new("row", String::new(), target, Summary::of(value)).met;
        assert_eq!(met(AtLeast(1.0), None), None);
        assert_eq!(met(AtLeast(1.0), Some(1.0)), Some(true));
        assert_eq!(met(Under(1.0), Some(1.0)), Some(false));
    }
}
