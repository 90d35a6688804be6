//! Page tables that show which address a refused instruction wanted.
//!
//! KVM reports an access that the host's mappings forbid without its address. So the instruction
//! is repeated under tables that start empty, where each page that it uses gives an ordinary page
//! fault. A page that the program may use is then added with its exact rights, until a fault
//! remains that shows the refused address.

use parking_lot::{MutexGuard, RwLockReadGuard};
use rustix::io::Result;

use super::Memory;
use super::layout::{LARGE_PAGE, MIB, PAGE, page_down};
use super::paging::{OPEN, PROBE_SLOT, PROBE_TABLES, Tables, WRITABLE};
use super::space::Space;

const TABLES_LEN: u64 = 4 * MIB;
/// Enough for a gather whose every element straddles two pages, far from all others.
const TABLES_PER_PROBE: u64 = 128;

/// One search for a fault. It holds the lock on the mappings, so every page that it checks has
/// the rights of the same moment.
pub struct Probe<'a> {
    memory: &'a Memory,
    tables: MutexGuard<'a, Option<Tables>>,
    space: Option<RwLockReadGuard<'a, Space>>,
    /// The guest-physical address of the tables' root.
    pub root: u64,
}

impl Memory {
    pub fn probe(&self) -> Result<Probe<'_>> {
        let mut guard = self.probe_tables.lock();
        // KVM may have shadows of used tables, and forgets them only when their slot goes.
        if guard.as_ref().is_some_and(|tables| tables.room() < TABLES_PER_PROBE) {
            self.host.remove_slot(PROBE_SLOT)?;
            *guard = None;
        }
        let tables = match &mut *guard {
            Some(tables) => tables,
            none => {
                let tables = Tables::new(PROBE_TABLES, TABLES_LEN)?;
                self.host.add_table_slot(PROBE_SLOT, PROBE_TABLES, &tables.region)?;
                none.insert(tables)
            }
        };
        let root = tables.allocate()?;
        tables.set(root, 0, LARGE_PAGE, self.paging.lock().system_entry)?;
        Ok(Probe { memory: self, tables: guard, space: Some(self.space.read()), root })
    }

    /// Returns once no change to the mappings is in progress.
    pub fn wait_for_changes(&self) {
        drop(self.space.read());
    }
}

impl Probe<'_> {
    /// Adds the page at `address` to the tables if the program may use it, and returns whether it did.
    pub fn admit(&mut self, address: u64) -> Result<bool> {
        let area = self.space.as_ref().and_then(|space| space.area(address));
        let Some((_, area)) = area.filter(|(_, area)| area.allows(false)) else { return Ok(false) };
        let flags = if area.is_writable() { OPEN } else { OPEN & !WRITABLE };
        let page = self.memory.paging.lock().translate(&self.memory.host, page_down(address))?;
        let tables = self.tables.as_mut().expect("a probe has tables");
        tables.set(self.root, address, PAGE, page | flags).map(|()| true)
    }

    /// Lets mappings change again, as a device may need. The probe can find nothing after this.
    pub fn abandon(&mut self) {
        self.space = None;
    }

    pub fn is_abandoned(&self) -> bool {
        self.space.is_none()
    }
}
