//! Making the first touch of anonymous memory cheap, without paying for pages that stay untouched.
//!
//! A guest's fault on a page that the host has yet to back costs about ten times as much as one on
//! a page that it has. Large mappings therefore get huge pages. Small ones are backed in advance,
//! but only while the program proves to use what it maps.

use std::ops::Range;

use super::Memory;
use super::host::Host;
use super::layout::{LARGE_PAGE, MIB, PAGE, length, page_down};
use super::space::{Alignment, Space};

/// The most bytes that are backed in advance with no sign that the program uses them.
const MAX_CREDIT: u64 = 4 * MIB;

pub struct Prefault {
    /// How many more bytes may be backed in advance. Mappings that prove to be used earn more.
    credit: u64,
    /// The address of one page in the middle of the latest new mapping, and that mapping's length.
    /// The page was left unbacked. If the program touches it, the mapping counts as used.
    sample: Option<(u64, u64)>,
}

impl Default for Prefault {
    fn default() -> Self {
        Self { credit: MAX_CREDIT, sample: None }
    }
}

impl Prefault {
    fn read_sample(&mut self, host: &Host) {
        if let Some((page, len)) = self.sample.take()
            && host.is_resident(page)
        {
            self.credit = MAX_CREDIT.min(self.credit + 2 * len);
        }
    }

    /// Checks the sample page if it is about to be unmapped.
    pub fn before_unmapping(&mut self, host: &Host, range: &Range<u64>) {
        if self.sample.is_some_and(|(page, _)| range.contains(&page)) {
            self.read_sample(host);
        }
    }
}

/// The advice that backs pages as a read or a write would.
pub fn populating(write: bool) -> i32 {
    if write { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ }
}

/// Where `len` anonymous bytes should start to hold the most huge pages.
pub fn alignment_for(len: u64) -> Alignment {
    if len < LARGE_PAGE {
        Alignment::PAGE
    } else if len.is_multiple_of(LARGE_PAGE) {
        Alignment { unit: LARGE_PAGE, offset: 0 }
    } else {
        // `malloc` writes a header to the first page of a block, used or not. Keep that page small.
        Alignment { unit: LARGE_PAGE, offset: LARGE_PAGE - PAGE }
    }
}

impl Memory {
    /// Prepares writable anonymous pages that the program has just got.
    pub(super) fn prepare(&self, space: &mut Space, fresh: &Range<u64>) {
        let mut small = fresh.clone();
        if length(fresh) >= LARGE_PAGE {
            self.use_huge_pages(fresh);
            small.start = fresh.end / LARGE_PAGE * LARGE_PAGE;
        }
        let len = length(&small);
        if len < 4 * PAGE {
            return;
        }
        let prefault = &mut space.prefault;
        prefault.read_sample(&self.host);
        let sample = page_down(small.start + len / 2);
        prefault.sample = Some((sample, len));
        if let Some(rest) = prefault.credit.checked_sub(len) {
            prefault.credit = rest;
            self.populate(&(small.start..sample), true);
            self.populate(&(sample + PAGE..small.end), true);
        }
    }

    pub(super) fn use_huge_pages(&self, range: &Range<u64>) {
        // This fails on a host without transparent huge pages, which only costs time.
        let _ = self.host.advise(range, libc::MADV_HUGEPAGE);
    }

    /// Backs pages in one step, as far as the program could read or write them.
    pub fn populate(&self, range: &Range<u64>, write: bool) {
        if self.host.is_usable(range) {
            let _ = self.host.advise(range, populating(write));
        }
    }
}
