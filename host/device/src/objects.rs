//! The table behind the handles. A handle is only ever a key: a stale, forged or wrongly typed one
//! finds nothing.

use std::any::Any;
use std::collections::HashMap;

use verbring_abi::Errno;
use zerocopy::{Immutable, IntoBytes};

use crate::memory::{Memory, Window};
use crate::pool::Pool;

/// The most objects that one guest may hold, of all kinds together.
const MAX_OBJECTS: usize = 1 << 20;

struct Entry {
    object: Box<dyn Any + Send + Sync>,
    size: usize,
    serial: u64,
    /// The objects that must outlive this one. The first, if any, is its context.
    parents: Vec<u64>,
    children: usize,
}

#[derive(Default)]
pub(crate) struct Objects {
    pub pool: Pool,
    entries: HashMap<u64, Entry>,
    created: u64,
}

impl Objects {
    /// Adds `object`, shows the guest what `show` makes of a serial number, and returns the handle.
    pub fn insert<S: IntoBytes + Immutable>(
        &mut self,
        memory: &Memory,
        object: impl Any + Send + Sync,
        parents: &[u64],
        show: impl FnOnce(u32) -> S,
    ) -> Result<u64, Errno> {
        if self.entries.len() >= MAX_OBJECTS {
            return Err(Errno::ENOMEM);
        }
        let size = size_of::<S>();
        let handle = self.pool.allocate(size)?;
        memory.write(Window(handle), &show(self.created as u32))?;
        self.adjust_children(parents, 1);
        let (object, serial, parents) = (Box::new(object), self.created, parents.to_vec());
        self.entries.insert(handle, Entry { object, size, serial, parents, children: 0 });
        self.created += 1;
        Ok(handle)
    }

    pub fn get<T: Any>(&self, handle: u64) -> Result<&T, Errno> {
        self.entries.get(&handle).and_then(|entry| entry.object.downcast_ref()).ok_or(Errno::EINVAL)
    }

    pub fn get_mut<T: Any>(&mut self, handle: u64) -> Result<&mut T, Errno> {
        let entry = self.entries.get_mut(&handle);
        entry.and_then(|entry| entry.object.downcast_mut()).ok_or(Errno::EINVAL)
    }

    /// The context in which the object was created.
    pub fn context_of(&self, handle: u64) -> Result<u64, Errno> {
        let entry = self.entries.get(&handle);
        entry.and_then(|entry| entry.parents.first().copied()).ok_or(Errno::EINVAL)
    }

    /// Destroys a `T` that nothing uses.
    pub fn destroy<T: Any>(&mut self, handle: u64) -> Result<(), Errno> {
        self.get::<T>(handle)?;
        if self.entries[&handle].children > 0 {
            return Err(Errno::EBUSY);
        }
        self.remove(handle);
        Ok(())
    }

    /// Destroys what was created in `context`, or everything. Newest first is children first.
    pub fn destroy_within(&mut self, context: Option<u64>) {
        let mut doomed: Vec<(u64, u64)> = (self.entries.iter())
            .filter(|(_, entry)| context.is_none() || entry.parents.first() == context.as_ref())
            .map(|(handle, entry)| (entry.serial, *handle))
            .collect();
        doomed.sort_unstable();
        doomed.into_iter().rev().for_each(|(_, handle)| self.remove(handle));
    }

    fn remove(&mut self, handle: u64) {
        if let Some(entry) = self.entries.remove(&handle) {
            self.adjust_children(&entry.parents, -1);
            self.pool.free(handle, entry.size);
        }
    }

    fn adjust_children(&mut self, parents: &[u64], change: isize) {
        for parent in parents {
            if let Some(entry) = self.entries.get_mut(parent) {
                entry.children = entry.children.saturating_add_signed(change);
            }
        }
    }
}
