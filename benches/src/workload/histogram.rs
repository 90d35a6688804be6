//! A histogram of latencies. It is exact up to a microsecond, and within 0.2% for longer times.

use std::time::Duration;

/// Buckets for each power of two.
const STEPS: usize = 512;

pub struct Histogram(Vec<u32>);

impl Default for Histogram {
    fn default() -> Self {
        Self(vec![0; bucket(u32::MAX) + 1])
    }
}

#[inline]
fn bucket(nanos: u32) -> usize {
    let shift = (nanos as usize | STEPS).ilog2() - STEPS.ilog2();
    shift as usize * STEPS + (nanos >> shift) as usize
}

fn lower_bound(bucket: usize) -> u64 {
    let shift = (bucket / STEPS).saturating_sub(1);
    ((bucket - shift * STEPS) as u64) << shift
}

impl Histogram {
    #[inline]
    pub fn record(&mut self, latency: Duration) {
        self.0[bucket(latency.as_nanos().try_into().unwrap_or(u32::MAX))] += 1;
    }

    /// The median and the 99th percentile, in nanoseconds. Leaves the histogram empty.
    pub fn take(&mut self) -> [u64; 2] {
        let total: u64 = self.0.iter().copied().map(u64::from).sum();
        let percentiles = [50, 99].map(|percent| {
            let mut seen = 0;
            let reached = self.0.iter().position(|count| {
                seen += u64::from(*count);
                seen * 100 >= total * percent
            });
            reached.map_or(0, lower_bound)
        });
        self.0.fill(0);
        percentiles
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_close_below_its_values() {
        for nanos in [0, 1, 511, 512, 1023, 1024, 1025, 45_678, 8_000_001, u32::MAX] {
            let exact = u64::from(nanos);
            let bound = lower_bound(bucket(nanos));
            assert!(bound <= exact && exact - bound <= exact / 512, "{nanos} became {bound}");
        }
    }

    #[test]
    fn percentiles_are_nearest_ranks_of_what_came_since_the_last_take() {
        let mut histogram = Histogram::default();
        (1..=200).for_each(|nanos| histogram.record(Duration::from_nanos(nanos)));
        assert_eq!(histogram.take(), [100, 198]);
        histogram.record(Duration::from_nanos(700));
        assert_eq!(histogram.take(), [700, 700]);
    }
}
