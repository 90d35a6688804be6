//! Registered memory: a fixed pattern to send from, and slots for it to arrive in.
//!
//! Operation `n` carries the pattern from an offset that depends on `n`, so a slot shows which
//! operation wrote it last. The source never changes, and slots are read rarely while the clock
//! runs: otherwise the rate would be that of moving their cache lines between cores.

use std::hint::black_box;
use std::sync::atomic::AtomicU64;
use std::{ptr, slice};

use anyhow::{Result, ensure};

use crate::verbs::{Region, Verbs};

/// The number of different source offsets. It is prime, so that successive writes to a slot carry
/// different data whatever the queue depth.
const VARIANTS: u64 = 61;
/// One operation in this many is checked as it completes.
const SPOT_CHECK: u64 = 1021;

pub struct Payload<V: Verbs> {
    pub region: Region,
    source_len: u64,
    len: u64,
    _memory: V::Memory,
}

impl<V: Verbs> Payload<V> {
    /// Makes room for operations of up to `largest` bytes, and for `slots_len` bytes of slots.
    pub fn new(verbs: &V, largest: u64, slots_len: u64) -> Result<Self> {
        let source_len = (largest + VARIANTS * 64).next_multiple_of(4096);
        let len = source_len + slots_len;
        let (_memory, region) = verbs.register(len as usize)?;
        // SAFETY: `register` has just returned `len` page-aligned bytes at this address, and no
        // request refers to them yet.
        let words =
            unsafe { slice::from_raw_parts_mut(region.address as *mut u64, len as usize / 8) };
        let (source, slots) = words.split_at_mut(source_len as usize / 8);
        for (word, n) in source.iter_mut().zip(1u64..) {
            *word = n.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        }
        slots.fill(0);
        Ok(Self { region, source_len, len, _memory })
    }

    /// The address of the data of operation `n`.
    #[inline(always)]
    pub fn source(&self, n: u64) -> u64 {
        self.region.address + n % VARIANTS * 64
    }

    /// The address of a slot, when each has `size` bytes.
    #[inline(always)]
    pub fn slot(&self, slot: u64, size: u64) -> u64 {
        self.region.address + self.source_len + slot * size
    }

    #[inline(always)]
    fn assert_within(&self, slot: u64, size: u64) {
        assert!(size + VARIANTS * 64 <= self.source_len);
        assert!(self.source_len + (slot + 1) * size <= self.len);
    }

    /// Does operation `n` without the adapter. No request may be outstanding.
    #[inline(always)]
    pub fn copy(&mut self, n: u64, slot: u64, size: u64) {
        self.assert_within(slot, size);
        let from = self.source(n) as *const u8;
        let to = self.slot(slot, size) as *mut u8;
        // SAFETY: `assert_within` has shown that one range lies in the source and the other in the
        // slots, so both are in the memory and they do not overlap.
        unsafe { ptr::copy_nonoverlapping(from, black_box(to), size as usize) };
    }

    /// Checks that a slot holds all of operation `n`, which must be the last one posted to it.
    pub fn check(&self, n: u64, slot: u64, size: u64) -> Result<()> {
        self.compare(n, slot, size, 0)
    }

    /// Like [`Self::check`], but only for one operation in `SPOT_CHECK`, and only its last word.
    #[inline(always)]
    pub fn spot_check(&self, n: u64, slot: u64, size: u64) -> Result<()> {
        if n.is_multiple_of(SPOT_CHECK) { self.compare(n, slot, size, size - 8) } else { Ok(()) }
    }

    #[cold]
    fn compare(&self, n: u64, slot: u64, size: u64, skip: u64) -> Result<()> {
        self.assert_within(slot, size);
        // SAFETY: `assert_within` has shown that both ranges are in the memory. Nothing writes the
        // source, and the last request that writes the slot has completed.
        let bytes = |address: u64| unsafe {
            &slice::from_raw_parts(address as *const u8, size as usize)[skip as usize..]
        };
        let is_intact = bytes(self.source(n)) == bytes(self.slot(slot, size));
        ensure!(is_intact, "the {size} bytes of operation {n} did not arrive as sent");
        Ok(())
    }
}

/// Registered memory for a workload that writes and reads every word itself.
pub struct Words<V: Verbs> {
    pub region: Region,
    count: u64,
    _memory: V::Memory,
}

impl<V: Verbs> Words<V> {
    pub fn new(verbs: &V, count: u64) -> Result<Self> {
        let (_memory, region) = verbs.register((8 * count).next_multiple_of(4096) as usize)?;
        Ok(Self { region, count, _memory })
    }

    pub fn address(&self, index: u64) -> u64 {
        self.region.address + 8 * index
    }

    pub fn at(&self, first: u64, count: u64) -> &[AtomicU64] {
        assert!(first + count <= self.count);
        // SAFETY: the memory is page-aligned, and the assertion keeps the words within it. They are
        // atomics, so the adapter may write to them while they are borrowed.
        unsafe { slice::from_raw_parts(self.address(first) as *const AtomicU64, count as usize) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verbs::Native;

    #[test]
    fn missing_stale_and_partial_data_all_fail_the_check() {
        let mut payload = Payload::new(&Native::open().unwrap(), 64, 4096).unwrap();
        assert!(payload.check(0, 0, 64).is_err());
        payload.copy(0, 0, 32);
        assert!(payload.check(0, 0, 64).is_err() && payload.spot_check(0, 0, 64).is_err());
        payload.copy(0, 0, 64);
        assert!(payload.check(0, 0, 64).is_ok() && payload.spot_check(0, 0, 64).is_ok());
        assert!((0..10).all(|power| payload.check(1 << power, 0, 64).is_err()));
    }
}
