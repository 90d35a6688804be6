//! Allocates the indices and numbers of the adapter's objects.

use std::collections::VecDeque;

use verbring_abi::Errno;

/// While unused indices remain, a freed one is reused only once more than this many are free. That
/// keeps a stale number invalid for a long time.
const QUARANTINE: usize = 64;

/// Logs, once, that the guest has hit one of the adapter's limits. Returns the error for the guest.
pub fn refuse(name: &str, limit: u32, warned: &mut bool) -> Errno {
    if !std::mem::replace(warned, true) {
        tracing::warn!("the guest asked for more than the software adapter has, {name}={limit}");
    }
    Errno::ENOMEM
}

/// Allocates indices below a limit. Each has a generation number, which counts its earlier uses.
pub struct Numbers {
    /// What the log calls the limit.
    name: &'static str,
    limit: u32,
    warned: bool,
    fresh: u32,
    freed: VecDeque<Number>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Number {
    pub index: u32,
    pub generation: u32,
}

impl Numbers {
    pub fn below(name: &'static str, limit: u32) -> Self {
        Self { name, limit, warned: false, fresh: 0, freed: VecDeque::new() }
    }

    pub fn take(&mut self) -> Result<Number, Errno> {
        if self.freed.len() > QUARANTINE || self.fresh == self.limit {
            let place = self.freed.pop_front();
            return place.ok_or_else(|| refuse(self.name, self.limit, &mut self.warned));
        }
        self.fresh += 1;
        Ok(Number { index: self.fresh - 1, generation: 0 })
    }

    pub fn give_back(&mut self, number: Number) {
        self.freed.push_back(Number { generation: number.generation.wrapping_add(1), ..number });
    }
}

/// A table of objects by number. A number combines an index with its generation. It has 24 bits,
/// and is never 0, 1 or all ones, which are special as queue pair numbers.
pub struct Table<T> {
    places: Numbers,
    entries: Vec<Option<(Number, u32, T)>>,
}

impl<T> Table<T> {
    /// `limit` must be a power of two.
    pub fn below(name: &'static str, limit: u32) -> Self {
        Self { places: Numbers::below(name, limit), entries: Vec::new() }
    }

    fn number(&self, place: Number) -> u32 {
        let limit = self.places.limit;
        (place.generation % ((1 << 24) / limit - 2) + 1) * limit + place.index
    }

    /// Allocates a number, stores the object that `make` builds for it, and returns both.
    pub fn insert(&mut self, make: impl FnOnce(u32) -> T) -> Result<(u32, &T), Errno> {
        let place = self.places.take()?;
        let number = self.number(place);
        let index = place.index as usize;
        self.entries.resize_with(self.entries.len().max(index + 1), || None);
        Ok((number, &self.entries[index].insert((place, number, make(number))).2))
    }

    pub fn remove(&mut self, number: u32) -> Option<T> {
        let (place, _, entry) = self.entries[(number % self.places.limit) as usize].take()?;
        self.places.give_back(place);
        Some(entry)
    }

    #[inline]
    pub fn get(&self, number: u32) -> Option<&T> {
        let (_, current, entry) =
            self.entries.get((number & (self.places.limit - 1)) as usize)?.as_ref()?;
        (*current == number).then_some(entry)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().flatten().map(|(_, _, entry)| entry)
    }
}
