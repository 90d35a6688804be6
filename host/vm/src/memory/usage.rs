//! How much the program has mapped, and how much it may.

use std::fs;
use std::ops::Range;
use std::sync::LazyLock;

use rustix::io::{Errno, Result};

use super::layout::length;
use super::space::Area;

/// How many of the mappings that the host allows a process are kept for the runner's threads, heap
/// and devices. The runner would abort if it ran out.
const SPARE_MAPPINGS: usize = 4096;

#[derive(Clone, Copy)]
pub struct Usage {
    mapped: u64,
    data: u64,
    /// The VM's size.
    most_mapped: u64,
    /// The program's `RLIMIT_AS` and `RLIMIT_DATA`.
    pub address_limit: u64,
    pub data_limit: u64,
}

impl Usage {
    pub fn new(size: u64) -> Self {
        Self {
            mapped: 0,
            data: 0,
            most_mapped: size,
            address_limit: u64::MAX,
            data_limit: u64::MAX,
        }
    }

    pub fn add(&mut self, range: &Range<u64>, area: &Area) {
        self.mapped += length(range);
        self.data += if area.is_data() { length(range) } else { 0 };
    }

    pub fn subtract(&mut self, range: &Range<u64>, area: &Area) {
        self.mapped -= length(range);
        self.data -= if area.is_data() { length(range) } else { 0 };
    }

    /// Fails if a count has grown since `before` and is above its limit. The `stack` bytes of the
    /// first stack do not count against the program's limits. Linux counts only the part in use against
    /// `RLIMIT_AS`, and none of it against `RLIMIT_DATA`.
    pub fn check_growth(&self, before: &Self, stack: u64) -> Result<()> {
        let most_mapped = self.most_mapped.min(self.address_limit.saturating_add(stack));
        let most_data = self.data_limit.saturating_add(stack);
        let fits = self.mapped <= most_mapped.max(before.mapped)
            && self.data <= most_data.max(before.data);
        if fits { Ok(()) } else { Err(Errno::NOMEM) }
    }
}

pub fn check_mapping_count(count: usize) -> Result<()> {
    static HOST_LIMIT: LazyLock<Option<usize>> = LazyLock::new(|| {
        fs::read_to_string("/proc/sys/vm/max_map_count").ok()?.trim().parse().ok()
    });
    let is_many =
        count > SPARE_MAPPINGS && HOST_LIMIT.is_some_and(|limit| count + SPARE_MAPPINGS > limit);
    if is_many { Err(Errno::NOMEM) } else { Ok(()) }
}
