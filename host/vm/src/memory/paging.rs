//! The guest's page tables, and the guest-physical memory that they lead to.
//!
//! Each GiB of addresses gets a GiB of guest-physical memory when the program first touches it,
//! because a KVM slot costs time and kernel memory in proportion to its size. The tables then allow
//! everything there, and protections come from the host's mappings. An entry never changes once it
//! is present, because a KVM that shadows page tables would not notice.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::io::{Errno, Result};
use vm_memory::{MmapRegion, VolatileMemory};

use super::Memory;
use super::host::Host;
use super::layout::{GDT, GIB, LARGE_PAGE, MIB, PAGE, SYSTEM_END, SYSTEM_START, USER_START};

const PRESENT: u64 = 1;
pub(super) const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
/// Accessed and dirty, preset so that the processor never writes to a table.
const USED: u64 = 3 << 5;
const LARGE: u64 = 1 << 7;
pub(super) const OPEN: u64 = PRESENT | WRITABLE | USER | USED;

/// This GiB of guest-physical addresses holds only page tables, since KVM takes some of its top for
/// the APIC and for itself.
const TABLE_GIB: u64 = 3;
const TABLES_LEN: u64 = 16 * MIB;
/// The guest-physical address of the root of the ordinary tables.
pub const ROOT_TABLE: u64 = TABLE_GIB * GIB;
/// The guest-physical address of a [`Probe`](super::Probe)'s tables.
pub(super) const PROBE_TABLES: u64 = ROOT_TABLE + TABLES_LEN;

/// The KVM slot of those tables. Every other slot has the number of its guest-physical GiB, plus one.
pub(super) const PROBE_SLOT: u32 = 0;

fn slot_of(physical_gib: u64) -> u32 {
    physical_gib as u32 + 1
}

/// Memory for page tables, which are handed out in order.
pub(super) struct Tables {
    pub region: MmapRegion,
    /// The guest-physical address of the first.
    base: u64,
    used: u64,
}

impl Tables {
    pub fn new(base: u64, len: u64) -> Result<Self> {
        Ok(Self { region: MmapRegion::new(len as usize).map_err(|_| Errno::NOMEM)?, base, used: 0 })
    }

    /// How many more tables there is room for.
    pub fn room(&self) -> u64 {
        (self.region.size() as u64 - self.used) / PAGE
    }

    /// Returns the guest-physical address of an empty table.
    pub fn allocate(&mut self) -> Result<u64> {
        if self.room() == 0 {
            return Err(Errno::NOMEM);
        }
        self.used += PAGE;
        Ok(self.base + self.used - PAGE)
    }

    /// The entry for `address` in a table whose entries each cover `span` bytes.
    fn entry(&self, table: u64, address: u64, span: u64) -> &AtomicU64 {
        let offset = table - self.base + address / span % 512 * 8;
        self.region.get_atomic_ref(offset as usize).expect("one of these tables")
    }

    /// Sets the entry that covers `span` bytes at `address`, and adds the tables on the way to it.
    pub fn set(&mut self, root: u64, address: u64, span: u64, value: u64) -> Result<()> {
        let mut table = root;
        for above in [512 * GIB, GIB, LARGE_PAGE].into_iter().filter(|above| *above > span) {
            let mut next = self.entry(table, address, above).load(Ordering::Relaxed);
            if next == 0 {
                next = self.allocate()? | OPEN;
                self.entry(table, address, above).store(next, Ordering::Relaxed);
            }
            table = next & !(PAGE - 1);
        }
        self.entry(table, address, span).store(value, Ordering::Relaxed);
        Ok(())
    }
}

pub(super) struct Paging {
    tables: Tables,
    /// The entry that leads to the table of the system area.
    pub system_entry: u64,
    /// The guest-physical GiB behind each GiB of addresses that has one.
    physical: HashMap<u64, u64>,
}

impl Paging {
    pub fn new(host: &Host) -> Result<Self> {
        let mut tables = Tables::new(ROOT_TABLE, TABLES_LEN)?;
        host.add_table_slot(slot_of(TABLE_GIB), ROOT_TABLE, &tables.region)?;
        let root = tables.allocate()?;
        let system = tables.allocate()?;
        for page in (SYSTEM_START..SYSTEM_END).step_by(PAGE as usize) {
            let withheld = if page < GDT { WRITABLE } else { USER };
            tables.entry(system, page, PAGE).store(page | OPEN & !withheld, Ordering::Relaxed);
        }
        tables.set(root, 0, LARGE_PAGE, system | OPEN)?;
        let mut paging = Self { tables, system_entry: system | OPEN, physical: HashMap::new() };
        // The first GiB gets the first guest-physical one, as the system area's entries assume.
        paging.translate(host, 0)?;
        Ok(paging)
    }

    /// The guest-physical address for `address`, which gets one now if it has none.
    pub fn translate(&mut self, host: &Host, address: u64) -> Result<u64> {
        let gib = address / GIB;
        if let Some(physical) = self.physical.get(&gib) {
            return Ok(physical * GIB + address % GIB);
        }
        let count = self.physical.len() as u64;
        let physical = if count < TABLE_GIB { count } else { count + 1 };
        if self.tables.room() < 2 || physical * GIB >= physical_limit() {
            return Err(Errno::NOMEM);
        }
        let range = (gib * GIB).max(SYSTEM_START)..(gib + 1) * GIB;
        host.add_slot(slot_of(physical), physical * GIB + range.start % GIB, &range)?;
        self.physical.insert(gib, physical);
        for page in ((gib * GIB).max(USER_START)..range.end).step_by(LARGE_PAGE as usize) {
            let entry = (physical * GIB + page % GIB) | OPEN | LARGE;
            self.tables.set(ROOT_TABLE, page, LARGE_PAGE, entry)?;
        }
        Ok(physical * GIB + address % GIB)
    }
}

/// How many bytes of guest-physical memory the processor can address.
fn physical_limit() -> u64 {
    1 << (std::arch::x86_64::__cpuid(0x8000_0008).eax & 0x3f)
}

impl Memory {
    /// Answers a page fault under the ordinary tables. Returns whether the program may try again,
    /// and fails if it may use the address but guest-physical memory has run out.
    pub fn admit(&self, address: u64) -> Result<bool> {
        if !self.space.read().area(address).is_some_and(|(_, area)| area.allows(false)) {
            return Ok(false);
        }
        self.paging.lock().translate(&self.host, address).map(|_| true)
    }
}
