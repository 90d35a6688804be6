//! Allocates from the pool: the guest memory in which the host writes a verbs structure for each
//! object. The allocator's own records are in host memory, where the guest cannot corrupt them.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::CStr;
use std::ops::Range;

use verbring_abi::Errno;

const ALIGNMENT: u64 = 16;

/// An allocator whose addresses are in the form of the guest's pointers, with `window_base` added.
#[derive(Default)]
pub(crate) struct Pool {
    fresh: Range<u64>,
    freed: BTreeMap<u64, VecDeque<u64>>,
    /// Every range that was ever the pool, so that a new one cannot repeat a handle.
    ranges: Vec<Range<u64>>,
    constants: BTreeMap<&'static CStr, u64>,
}

impl Pool {
    /// Allocates from `range` from now on.
    pub fn replace(&mut self, range: Range<u64>) -> Result<(), Errno> {
        let overlaps = |old: &Range<u64>| old.start < range.end && range.start < old.end;
        let aligned = range.start != 0 && range.start.is_multiple_of(ALIGNMENT);
        if !aligned || range.is_empty() || self.ranges.iter().any(overlaps) {
            return Err(Errno::EINVAL);
        }
        self.ranges.push(range.clone());
        self.fresh = range;
        self.freed.clear();
        self.constants.clear();
        Ok(())
    }

    /// Reuses a freed block only if the pool has no fresh space or more than 256 of that size are
    /// free, and then takes the oldest. A stale handle thus stays invalid for a long time.
    pub fn allocate(&mut self, size: usize) -> Result<u64, Errno> {
        let size = (size as u64).next_multiple_of(ALIGNMENT);
        let fresh = self.fresh.end - self.fresh.start >= size;
        let freed = self.freed.get_mut(&size).filter(|places| !fresh || places.len() > 256);
        freed.and_then(VecDeque::pop_front).map_or_else(
            || {
                let start = fresh.then_some(self.fresh.start).ok_or(Errno::ENOMEM)?;
                self.fresh.start += size;
                Ok(start)
            },
            Ok,
        )
    }

    /// The address reserved for `text`, which is allocated on first use and never freed.
    pub fn constant(&mut self, text: &'static CStr) -> Result<u64, Errno> {
        if let Some(place) = self.constants.get(text) {
            return Ok(*place);
        }
        self.allocate(text.count_bytes() + 1)
            .inspect(|place| _ = self.constants.insert(text, *place))
    }

    pub fn free(&mut self, address: u64, size: usize) {
        if self.ranges.last().is_some_and(|range| range.contains(&address)) {
            let size = (size as u64).next_multiple_of(ALIGNMENT);
            self.freed.entry(size).or_default().push_back(address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_pool_reuses_the_oldest_freed_place() {
        let mut pool = Pool::default();
        assert_eq!(pool.allocate(1), Err(Errno::ENOMEM));
        pool.replace(64..160).unwrap();
        assert_eq!([(); 2].map(|()| pool.allocate(40)), [Ok(64), Ok(112)]);
        assert_eq!(pool.allocate(40), Err(Errno::ENOMEM));
        pool.free(112, 40);
        pool.free(64, 40);
        assert_eq!([(); 2].map(|()| pool.allocate(40)), [Ok(112), Ok(64)]);
    }

    #[test]
    fn a_new_pool_cannot_overlap_an_old_one() {
        let mut pool = Pool::default();
        pool.replace(64..160).unwrap();
        assert_eq!(pool.replace(144..256), Err(Errno::EINVAL));
        assert_eq!(pool.replace(160..256), Ok(()));
    }
}
