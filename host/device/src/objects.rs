//! The table of the guest's verbs objects, by handle.
//!
//! A handle is the address of the verbs structure that the host wrote for the object in the pool, a
//! part of guest memory. The host uses it only as a key, so a stale, forged or wrongly typed handle
//! finds nothing.

use std::any::Any;
use std::collections::BTreeMap;

use verbring_abi::Errno;
use zerocopy::{Immutable, IntoBytes};

use crate::limits::Charge;
use crate::memory::{LegacyPointer, Memory};
use crate::pool::Pool;

struct Entry {
    object: Box<dyn Any + Send + Sync>,
    /// The address and size of its structure in the pool.
    place: (u64, usize),
    serial: u64,
    /// The objects that must outlive this one. The first, if any, is its context.
    parents: Vec<u64>,
    children: usize,
    _charge: Charge,
}

#[derive(Default)]
pub(crate) struct Objects {
    pub pool: Pool,
    entries: BTreeMap<u64, Entry>,
    created: u64,
}

impl Objects {
    /// Creates an object and returns its handle. `make` gets the handle, and returns the host's
    /// object and the verbs structure to write to the pool for the guest. Zeros in `parents` are
    /// ignored.
    pub fn create<T: Any + Send + Sync, S: IntoBytes + Immutable>(
        &mut self,
        memory: &Memory,
        charge: Charge,
        parents: &[u64],
        make: impl FnOnce(u64) -> Result<(T, S), Errno>,
    ) -> Result<u64, Errno> {
        self.create_framed(memory, charge, (0, 0), parents, make)
    }

    /// Like `create`, with `before` and `after` zero bytes around the structure.
    pub fn create_framed<T: Any + Send + Sync, S: IntoBytes + Immutable>(
        &mut self,
        memory: &Memory,
        charge: Charge,
        (before, after): (usize, usize),
        parents: &[u64],
        make: impl FnOnce(u64) -> Result<(T, S), Errno>,
    ) -> Result<u64, Errno> {
        let size = before + size_of::<S>() + after;
        let start = self.pool.allocate(size)?;
        let handle = start + before as u64;
        let made = make(handle).and_then(|(object, shown)| {
            let bytes = [&vec![0; before], shown.as_bytes(), &vec![0; after]].concat();
            memory.write(LegacyPointer(start), &bytes[..]).map(|()| Box::new(object))
        });
        let object = made.inspect_err(|_| self.pool.free(start, size))?;
        let parents: Vec<u64> = parents.iter().copied().filter(|parent| *parent != 0).collect();
        self.adjust_children(&parents, 1);
        let place = (start, size);
        let serial = self.created;
        self.entries
            .insert(handle, Entry { object, place, serial, parents, children: 0, _charge: charge });
        self.created += 1;
        Ok(handle)
    }

    pub fn get<T: Any>(&self, handle: u64) -> Result<&T, Errno> {
        self.entries.get(&handle).and_then(|entry| entry.object.downcast_ref()).ok_or(Errno::EINVAL)
    }

    /// A `T` that was created in `context`.
    pub fn get_in<T: Any>(&self, context: u64, handle: u64) -> Result<&T, Errno> {
        if self.context_of(handle)? == context { self.get(handle) } else { Err(Errno::EINVAL) }
    }

    /// The same, or nothing for a null handle.
    pub fn get_optional<T: Any>(&self, context: u64, handle: u64) -> Result<Option<&T>, Errno> {
        (handle != 0).then(|| self.get_in(context, handle)).transpose()
    }

    /// Makes `new` a parent of the object in place of `old`.
    pub fn reparent(&mut self, handle: u64, old: u64, new: u64) {
        let parents =
            self.entries.get_mut(&handle).into_iter().flat_map(|entry| &mut entry.parents);
        parents.filter(|parent| **parent == old).for_each(|parent| *parent = new);
        self.adjust_children(&[old], -1);
        self.adjust_children(&[new], 1);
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

    /// Destroys the objects that were created in `context`, or all objects for `None`. It goes from
    /// newest to oldest, so that children are destroyed before their parents.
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
            self.pool.free(entry.place.0, entry.place.1);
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
