//! The host's half of the vDSO.
//!
//! For each clock the runner publishes a line from TSC values to nanoseconds. A line expires, and
//! the first guest thread to find it so asks for a new one. That follows the host's adjustments
//! at the price of one exit a second, with no thread or timer.

use std::fs;
use std::mem::offset_of;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use zerocopy::{Immutable, IntoBytes};

use crate::cpu::host_tsc;
use crate::memory::Memory;
use crate::memory::layout::{CLOCK_PAGE, GDT, VDSO};

/// The system call by which the vDSO reports that the page with a given sequence has expired.
pub const SYS_REFRESH_CLOCKS: i64 = 0x10000;

const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/vdso.so"));
const _: () = assert!(IMAGE.len() as u64 <= GDT - VDSO);

/// Each line's clock, and the line whose clock runs at the same rate but never jumps.
const CLOCKS: [(ClockId, usize); 4] = [
    (ClockId::Realtime, 1),
    (ClockId::Monotonic, 1),
    (ClockId::MonotonicRaw, 2),
    (ClockId::Boottime, 1),
];
/// Lifetimes in milliseconds. They start short, while the rate is not yet measured.
const FIRST_LIFETIME: u64 = 16;
const LAST_LIFETIME: u64 = 1024;
/// A line that ran ahead by more nanoseconds than this means that the real-time clock was set.
const CLOCK_WAS_SET: u64 = 1_000_000;

/// Mirrors `struct page` in `vdso/vdso.c`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Page {
    /// Odd while the page changes.
    sequence: u64,
    no_tsc: u64,
    /// For how many ticks the lines hold.
    lifetime: u64,
    lines: [Line; 4],
}

#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
struct Line {
    tsc: u64,
    nanoseconds: u64,
    /// Nanoseconds per tick, times 2^32.
    rate: u64,
    /// The last value of the line before, below which the clock must not fall.
    floor: u64,
}

// `vdso/vdso.c` asserts the same.
const _: () = assert!(size_of::<Page>() == 152 && offset_of!(Page, lines) == 24);
const _: () = assert!(offset_of!(Page, lifetime) == 16 && offset_of!(Line, rate) == 16);

pub struct Clocks {
    page: Mutex<Page>,
    /// The TSC's frequency, if every vCPU has the host's counter.
    khz: Option<u64>,
}

impl Clocks {
    pub fn install(memory: &Memory, khz: Option<u64>) -> Self {
        memory.write_system(VDSO, IMAGE);
        Self { page: Mutex::default(), khz }
    }

    pub fn refresh(&self, memory: &Memory, expired: u64) {
        let mut page = self.page.lock();
        if page.sequence != expired {
            return;
        }
        match self.khz.filter(|_| expired > 0 || host_trusts_tsc()) {
            Some(khz) => page.advance(khz, CLOCKS.map(|(clock, _)| sample(clock))),
            None => page.no_tsc = 1,
        }
        // A seqlock. The vDSO reads the sequence before and after the rest, so it never accepts
        // a mixture of two pages.
        let sequence = memory.system_word(CLOCK_PAGE);
        sequence.swap(expired + 1, Ordering::SeqCst);
        memory.write_system(CLOCK_PAGE + 8, &page.as_bytes()[8..]);
        page.sequence += 2;
        sequence.store(page.sequence, Ordering::SeqCst);
    }
}

impl Page {
    fn advance(&mut self, khz: u64, samples: [Line; 4]) {
        let nominal = (1_000_000 << 32) / khz;
        self.lines = std::array::from_fn(|index| {
            let (old, new, (clock, steady)) = (self.lines[index], samples[index], CLOCKS[index]);
            let (from, to) = (self.lines[steady], samples[steady]);
            let elapsed = u128::from(to.nanoseconds.wrapping_sub(from.nanoseconds)) << 32;
            let measured = (elapsed / u128::from(to.tsc.wrapping_sub(from.tsc).max(1))) as u64;
            let plausible = from.rate != 0 && measured.abs_diff(nominal) < nominal / 8;
            let run = (u128::from(self.lifetime) * u128::from(old.rate)) >> 32;
            let last = old.floor.max(old.nanoseconds + run as u64);
            let set_back = clock == ClockId::Realtime && last > new.nanoseconds + CLOCK_WAS_SET;
            Line {
                rate: if plausible { measured } else { nominal },
                floor: if set_back { 0 } else { last },
                ..new
            }
        });
        self.lifetime = (2 * self.lifetime).clamp(FIRST_LIFETIME * khz, LAST_LIFETIME * khz);
    }
}

/// Reads a clock and the TSC together. The tightest of several tries has not been interrupted.
fn sample(clock: ClockId) -> Line {
    let tries = (0..4).map(|_| {
        let (before, time, after) = (host_tsc(), clock_gettime(clock), host_tsc());
        let nanoseconds = time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64;
        let spread = after.wrapping_sub(before);
        (spread, Line { tsc: before.wrapping_add(spread / 2), nanoseconds, ..Line::default() })
    });
    tries.min_by_key(|(spread, _)| *spread).unwrap_or_default().1
}

/// Linux withdraws the TSC as a clock source when it differs between processors or drifts.
fn host_trusts_tsc() -> bool {
    let sources = "/sys/devices/system/clocksource/clocksource0/available_clocksource";
    fs::read_to_string(sources).map_or(true, |names| names.contains("tsc"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_ran_fast_is_slowed_and_never_undercut() {
        let at = |tsc, nanoseconds| [Line { tsc, nanoseconds, ..Line::default() }; 4];
        let mut page = Page::default();
        page.advance(1_000_000, at(0, 0));
        page.advance(1_000_000, at(16_000_000, 15_500_000));
        assert_eq!(page.lines[1].floor, 16_000_000);
        assert_eq!(page.lines[1].rate, (31 << 32) / 32);
    }

    #[test]
    fn only_the_real_time_clock_can_be_set_back() {
        let mut samples = [Line { nanoseconds: 9_000_000_000, ..Line::default() }; 4];
        let mut page = Page::default();
        page.advance(1_000_000, samples);
        samples[0].nanoseconds = 1;
        page.advance(1_000_000, samples);
        assert_eq!((page.lines[0].floor, page.lines[1].floor), (0, 9_016_000_000));
    }
}
