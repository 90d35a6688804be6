//! The host's half of the vDSO.
//!
//! For each clock the runner publishes a calibration: a TSC value, the time at that moment, and the
//! rate from then on. The vDSO extrapolates from it. A calibration expires, and the first guest
//! thread to notice asks for a new one with a system call. So the guest follows adjustments of the
//! host's clocks for one exit a second, and the runner needs no thread or timer.

use std::fs;
use std::mem::offset_of;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use zerocopy::{Immutable, IntoBytes};

use crate::cpu::host_tsc;
use crate::memory::Memory;
use crate::memory::layout::{CLOCK_PAGE, GDT, VDSO};

/// The system call by which the vDSO asks for new calibrations. Its argument is the sequence number
/// of the page that has expired.
pub const SYS_REFRESH_CLOCKS: i64 = 0x10000;

const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/vdso.so"));
const _: () = assert!(IMAGE.len() as u64 <= GDT - VDSO);

/// The clocks, each with the index of the clock on which its rate is measured. That one runs at the
/// same rate, but never jumps.
const CLOCKS: [(ClockId, usize); 4] = [
    (ClockId::Realtime, 1),
    (ClockId::Monotonic, 1),
    (ClockId::MonotonicRaw, 2),
    (ClockId::Boottime, 1),
];
/// How many milliseconds a calibration lasts. The first is short, because its rate is only the
/// nominal one, and each later one lasts twice as long, up to the limit.
const FIRST_LIFETIME: u64 = 16;
const LAST_LIFETIME: u64 = 1024;
/// If the guest's real-time clock is ahead of the host's by more nanoseconds than this, somebody
/// has set the host's back.
const CLOCK_WAS_SET: u64 = 1_000_000;

/// Mirrors `struct page` in `vdso/vdso.c`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Page {
    /// Odd while the page changes.
    sequence: u64,
    /// Not zero if the vDSO must make a system call for every reading.
    no_tsc: u64,
    /// For how many TSC ticks the calibrations are valid.
    lifetime: u64,
    calibrations: [Calibration; 4],
}

#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
struct Calibration {
    tsc: u64,
    nanoseconds: u64,
    /// Nanoseconds per tick, times 2^32.
    rate: u64,
    /// The latest time that earlier calibrations could give. The clock must not fall below it.
    floor: u64,
}

// `vdso/vdso.c` asserts the same.
const _: () = assert!(size_of::<Page>() == 152 && offset_of!(Page, calibrations) == 24);
const _: () = assert!(offset_of!(Page, lifetime) == 16 && offset_of!(Calibration, rate) == 16);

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
    fn advance(&mut self, khz: u64, samples: [Calibration; 4]) {
        let nominal = (1_000_000 << 32) / khz;
        self.calibrations = std::array::from_fn(|index| {
            let (clock, steady) = CLOCKS[index];
            let old = self.calibrations[index];
            let new = samples[index];
            let from = self.calibrations[steady];
            let to = samples[steady];
            let elapsed = u128::from(to.nanoseconds.wrapping_sub(from.nanoseconds)) << 32;
            let measured = (elapsed / u128::from(to.tsc.wrapping_sub(from.tsc).max(1))) as u64;
            let plausible = from.rate != 0 && measured.abs_diff(nominal) < nominal / 8;
            let run = (u128::from(self.lifetime) * u128::from(old.rate)) >> 32;
            let last = old.floor.max(old.nanoseconds + run as u64);
            let set_back = clock == ClockId::Realtime && last > new.nanoseconds + CLOCK_WAS_SET;
            Calibration {
                rate: if plausible { measured } else { nominal },
                floor: if set_back { 0 } else { last },
                ..new
            }
        });
        self.lifetime = (2 * self.lifetime).clamp(FIRST_LIFETIME * khz, LAST_LIFETIME * khz);
    }
}

/// Reads a clock and the TSC together. Of several tries it takes the quickest, which is the least
/// likely to have been interrupted.
fn sample(clock: ClockId) -> Calibration {
    let tries = (0..4).map(|_| {
        let before = host_tsc();
        let time = clock_gettime(clock);
        let after = host_tsc();
        let nanoseconds = time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64;
        let spread = after.wrapping_sub(before);
        (
            spread,
            Calibration {
                tsc: before.wrapping_add(spread / 2),
                nanoseconds,
                ..Calibration::default()
            },
        )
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
    fn a_clock_that_ran_fast_is_slowed_and_never_goes_back() {
        let at = |tsc, nanoseconds| [Calibration { tsc, nanoseconds, ..Calibration::default() }; 4];
        let mut page = Page::default();
        page.advance(1_000_000, at(0, 0));
        page.advance(1_000_000, at(16_000_000, 15_500_000));
        assert_eq!(page.calibrations[1].floor, 16_000_000);
        assert_eq!(page.calibrations[1].rate, (31 << 32) / 32);
    }

    #[test]
    fn only_the_real_time_clock_can_be_set_back() {
        let mut samples = [Calibration { nanoseconds: 9_000_000_000, ..Calibration::default() }; 4];
        let mut page = Page::default();
        page.advance(1_000_000, samples);
        samples[0].nanoseconds = 1;
        page.advance(1_000_000, samples);
        assert_eq!((page.calibrations[0].floor, page.calibrations[1].floor), (0, 9_016_000_000));
    }
}
