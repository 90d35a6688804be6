//! The guest's page tables.
//!
//! They map every address to itself with all rights, and an entry never changes once present,
//! because a KVM that shadows page tables would not notice. Protections come from the guest view.

use std::ops::Range;
use std::sync::atomic::Ordering;

use rustix::io::Result;
use rustix::mm::ProtFlags;
use zerocopy::IntoBytes;

use super::Memory;
use super::layout::*;
use super::space::Space;

const PRESENT: u64 = 1;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
/// Accessed and dirty, preset so that the processor never writes to a table.
const USED: u64 = 3 << 5;
const LARGE: u64 = 1 << 7;
const OPEN: u64 = PRESENT | WRITABLE | USER | USED;

const PROBE_SLOT: u32 = 0;

type Table = [u64; 512];

fn table(base: u64, step: u64, mut entry: impl FnMut(Range<u64>) -> u64) -> Table {
    std::array::from_fn(|index| base + index as u64 * step).map(|start| entry(start..start + step))
}

impl Memory {
    pub(super) fn start_paging(&self) {
        let system = table(0, PAGE, |page| match page.start {
            ..SYSTEM_START => 0,
            SYSTEM_START..GDT => page.start | OPEN & !WRITABLE,
            _ => page.start | OPEN & !USER,
        });
        self.write_system(SYSTEM_TABLE, system.as_bytes());
        self.write_system(ROOT_TABLE, (GIB_TABLE | OPEN).as_bytes());
    }

    /// Gives KVM each GiB that `range` touches. A slot costs time and kernel memory in proportion
    /// to its size, so a GiB gets one only when the program first uses it.
    pub(super) fn activate(&self, range: &Range<u64>) -> Result<()> {
        for gib in range.start / GIB..range.end.div_ceil(GIB) {
            let entry = self.system_word(GIB_TABLE + 8 * gib);
            if entry.load(Ordering::Relaxed) != 0 {
                continue;
            }
            let end = if gib == HOLE.start / GIB { HOLE.start } else { (gib + 1) * GIB };
            let slot = intersection(&(gib * GIB..end), &(SYSTEM_START..self.size()));
            self.ram.add_slot(PROBE_SLOT + 1 + gib as u32, &slot)?;
            let directory = table(gib * GIB, LARGE_PAGE, |page| match page.start {
                0 => SYSTEM_TABLE | OPEN,
                start if start < slot.end => start | OPEN | LARGE,
                _ => 0,
            });
            let address = DIRECTORIES + gib * PAGE;
            self.write_system(address, directory.as_bytes());
            // Release: a vCPU that walks through this entry must find the directory complete.
            entry.store(address | OPEN, Ordering::Release);
        }
        Ok(())
    }

    /// Lends `probe` the root of page tables that carry the program's exact rights.
    ///
    /// KVM reports an access that the guest view forbids without its address. Repeated under these
    /// tables, it is an ordinary page fault.
    pub fn with_exact_tables<T>(&self, probe: impl FnOnce(u64) -> T) -> Result<T> {
        let _only_probe = self.probing.lock();
        let mut tables = Vec::new();
        let root = describe(&self.space.read(), &(0..GIB << 18), &mut tables) & !(PAGE - 1);
        self.ram.add_probe_slot(PROBE_SLOT, tables.as_bytes())?;
        let result = probe(root);
        // Removing the slot also makes KVM forget its shadows of these tables.
        self.ram.remove_slot(PROBE_SLOT)?;
        Ok(result)
    }
}

/// Returns the entry for `range`, and appends the tables that it leads to.
fn describe(space: &Space, range: &Range<u64>, tables: &mut Vec<Table>) -> u64 {
    let len = range.end - range.start;
    if *range == (0..USER_START) {
        return SYSTEM_TABLE | OPEN;
    }
    if range.start != 0 && !space.areas.overlaps(range) {
        return 0;
    }
    if let Some((whole, area)) = space.areas.get_key_value(&range.start)
        && whole.end >= range.end
    {
        let writable = if area.rights.contains(ProtFlags::WRITE) { OPEN } else { OPEN & !WRITABLE };
        match len {
            _ if area.rights.is_empty() => return 0,
            PAGE => return range.start | writable,
            LARGE_PAGE => return range.start | writable | LARGE,
            _ => {}
        }
    }
    let next = table(range.start, len / 512, |part| describe(space, &part, tables));
    tables.push(next);
    (PROBE_TABLES.start + (tables.len() as u64 - 1) * PAGE) | OPEN
}
