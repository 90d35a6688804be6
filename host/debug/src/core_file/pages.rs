//! Which pages belong in a core file: those whose content gdb cannot find elsewhere.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::elf::ELFMAG;
use rangemap::RangeSet;
use rustix::fs::{SeekFrom, seek};
use verbring_vm::debug::{Inspector, Region};
use zerocopy::IntoBytes;

use crate::libraries::{auxiliary_value, is_nameless, read};

pub const PAGE: u64 = 4096;

// The bits of an entry in `/proc/self/pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_PAGE: u64 = 1 << 61;
const ENTRIES_PER_READ: u64 = 1 << 16;

/// The pages of `region` that the core file must hold. The others are zero, or unchanged from the
/// file that is mapped there.
///
/// Untouched pages are never read, since that would take long and could allocate them.
pub fn pages_in_use(guest: &Inspector, region: &Region) -> io::Result<RangeSet<u64>> {
    let addresses = &region.addresses;
    let mut pages = RangeSet::new();
    if auxiliary_value(guest, libc::AT_SYSINFO_EHDR) == Some(addresses.start) {
        pages.insert(addresses.clone());
        return Ok(pages);
    }
    if !region.is_shared {
        add_private_pages(&mut pages, addresses)?;
        let (file, runs) = guest.moved_pages(addresses);
        for (run, offset) in runs {
            if region.file.is_some() {
                // Keep the whole run, even where `file` has holes. A hole reads as zeros, and gdb
                // would otherwise show the mapped file's content in their place.
                pages.insert(run);
            } else {
                add_file_data(&mut pages, &run, file, offset);
            }
        }
    }
    if let Some(view) = &region.file {
        if is_nameless(view) {
            add_file_data(&mut pages, addresses, &*view.open()?, view.offset);
        } else if view.offset == 0
            && view.path().is_some()
            && read(guest, addresses.start) == Some(ELFMAG)
        {
            // Keep an ELF file's first page. It has the build id, with which tools check that they
            // have found the right file.
            pages.insert(addresses.start..addresses.start + PAGE);
        }
    }
    Ok(without_blanks(guest, region, &pages))
}

/// Adds the anonymous pages in `addresses` that are resident or swapped out. In a private file
/// mapping, those are the pages that were copied on a write.
fn add_private_pages(pages: &mut RangeSet<u64>, addresses: &Range<u64>) -> io::Result<()> {
    let pagemap = File::open("/proc/self/pagemap")?;
    let end = addresses.end / PAGE;
    for first in (addresses.start / PAGE..end).step_by(ENTRIES_PER_READ as usize) {
        let mut entries = vec![0u64; ENTRIES_PER_READ.min(end - first) as usize];
        pagemap.read_exact_at(entries.as_mut_bytes(), 8 * first)?;
        for (page, entry) in (first..).zip(entries) {
            if entry & (PRESENT | SWAPPED) != 0 && entry & FILE_PAGE == 0 {
                pages.insert(page * PAGE..(page + 1) * PAGE);
            }
        }
    }
    Ok(())
}

/// Adds the pages in `addresses` for which `file` has data and not a hole. The file is mapped at
/// `addresses`, starting from `offset`.
fn add_file_data(pages: &mut RangeSet<u64>, addresses: &Range<u64>, file: &File, offset: u64) {
    let end = offset.saturating_add(addresses.end - addresses.start);
    let mut position = offset;
    while let Ok(data) = seek(file, SeekFrom::Data(position))
        && let Ok(hole) = seek(file, SeekFrom::Hole(data))
        && data < hole.min(end)
    {
        position = hole.min(end).next_multiple_of(PAGE);
        let start = addresses.start + (data - offset) / PAGE * PAGE;
        pages.insert(start..addresses.start + (position - offset));
    }
}

/// Returns `pages` without those that cannot be read or are all zeros. Huge pages and prefaulting
/// give a guest many pages that it never writes. A zero page is kept if the region maps a file that
/// gdb can open, because gdb would otherwise show that file's content there.
fn without_blanks(guest: &Inspector, region: &Region, pages: &RangeSet<u64>) -> RangeSet<u64> {
    let hides_file = region.file.as_ref().is_some_and(|view| !is_nameless(view));
    let mut kept = RangeSet::new();
    let mut content = [0; PAGE as usize];
    for page in pages.iter().flat_map(|run| run.clone().step_by(PAGE as usize)) {
        if guest.read(page, &mut content).is_ok() && (hides_file || content != [0; PAGE as usize]) {
            kept.insert(page..page + PAGE);
        }
    }
    kept
}
