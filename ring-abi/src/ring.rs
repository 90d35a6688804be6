//! The single-producer, single-consumer ring that carries requests and completions.
//!
//! No index is shared: a slot is valid when the low half of its first word equals its position
//! plus one, so passing an entry moves one cache line. Each side keeps its cursor private, and
//! whatever the peer writes can only change the *content* that comes out.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::memory::{Lines, Slots};
use crate::sync::AtomicU64;

/// Lines before the first slot. Only every second is used, since processors fetch lines in pairs.
pub const HEADER_LINES: usize = 4;
/// The most slots that a ring may have.
pub const MAX_SLOTS: u32 = 1 << 22;
/// Words of an entry that each slot after its first carries.
const CONTINUED_WORDS: usize = 7;

/// The slots taken by an entry that has `extra` words beyond the eight of its first slot.
#[inline]
pub const fn slots_for(extra: usize) -> u32 {
    1 + extra.div_ceil(CONTINUED_WORDS) as u32
}

/// A ring in shared memory, which starts out zeroed.
#[derive(Clone, Copy)]
pub struct Ring {
    header: Lines,
    slots: Slots,
}

impl Ring {
    /// The lines that a ring of `slots` slots covers, if that is a power of two within the limit.
    pub fn lines(slots: u32) -> Option<usize> {
        (slots.is_power_of_two() && slots <= MAX_SLOTS).then_some(HEADER_LINES + slots as usize)
    }

    /// Lays a ring over `lines`. Panics unless their number came from [`Ring::lines`].
    pub fn new(lines: Lines) -> Self {
        let (header, slots) = lines.split_at(HEADER_LINES);
        Self { header, slots: Slots::new(slots) }
    }

    /// The number of slots.
    pub fn slot_count(&self) -> u32 {
        self.slots.count()
    }

    /// Whether the slot at `position` is published, for one who will not read it.
    #[inline(always)]
    pub fn is_published(&self, position: u32) -> bool {
        self.slots.at(position).0[0].load(Relaxed) as u32 == position.wrapping_add(1)
    }

    pub(crate) fn header(&self) -> Lines {
        self.header
    }

    /// The word that the consumer writes: a submission ring's watch flag, or how far a
    /// completion ring has been read.
    #[inline(always)]
    pub(crate) fn consumer_word(&self) -> &AtomicU64 {
        &self.header[0].0[0]
    }

    /// The same ring with a consumer's word that nobody writes.
    pub(crate) fn without_consumer_word(self) -> Self {
        Self { header: self.header.split_at(1).1, ..self }
    }

    /// The word that the host sets when it gives the ring up.
    #[inline(always)]
    fn closed_word(&self) -> &AtomicU64 {
        &self.header[2].0[0]
    }

    /// How far the adapter has been given a receive ring's requests.
    fn receipt_word(&self) -> &AtomicU64 {
        &self.header[2].0[1]
    }

    fn close(&self) {
        // Pairs with `Consumer::has_ended`, so that the last entries are not given up for lost.
        self.closed_word().store(1, Release);
    }
}

#[inline(always)]
fn stamped(word: u64, position: u32) -> u64 {
    word & !u64::from(u32::MAX) | u64::from(position.wrapping_add(1))
}

/// The writing end of a ring. It must know that there is room before it writes: for requests from
/// the queue's depth, for completions from [`Producer::room`].
pub struct Producer {
    ring: Ring,
    tail: u32,
    /// The first position that is not known to be free.
    limit: u32,
}

/// An entry that is in the ring but still invisible, as is everything after it.
#[must_use]
pub struct Staged {
    position: u32,
    first_word: u64,
}

impl Producer {
    /// Starts writing an empty ring.
    pub fn new(ring: Ring) -> Self {
        Self { ring, tail: 0, limit: ring.slots.count() }
    }

    /// Writes an entry, except for the word that makes it valid. The low half of `first[0]` is
    /// the ring's own. Words of the slot that `first` does not reach keep their old content.
    #[inline(always)]
    pub fn stage<const WORDS: usize>(&mut self, first: [u64; WORDS], extra: &[u64]) -> Staged {
        let position = self.tail;
        let slot = &self.ring.slots.at(position).0;
        for index in 1..WORDS {
            slot[index].store(first[index], Relaxed);
        }
        self.tail = position.wrapping_add(1);
        if !extra.is_empty() {
            self.stage_extra(extra);
        }
        Staged { position, first_word: stamped(first[0], position) }
    }

    fn stage_extra(&mut self, extra: &[u64]) {
        for words in extra.chunks(CONTINUED_WORDS) {
            let slot = &self.ring.slots.at(self.tail).0;
            // Stamped too: a stamp left from 2^32 positions ago would pass for an entry.
            slot[0].store(stamped(0, self.tail), Relaxed);
            slot[1..].iter().zip(words).for_each(|(to, word)| to.store(*word, Relaxed));
            self.tail = self.tail.wrapping_add(1);
        }
    }

    /// Makes a staged entry valid. Publishing the first of a list last shows the list at once.
    #[inline(always)]
    pub fn publish(&mut self, entry: Staged) {
        // Pairs with the acquire in `Consumer::peek`, which would otherwise let a half-written
        // entry through.
        self.ring.slots.at(entry.position).0[0].store(entry.first_word, Release);
    }

    /// Writes and publishes one entry.
    #[inline(always)]
    pub fn push(&mut self, first: [u64; 8], extra: &[u64]) {
        let entry = self.stage(first, extra);
        self.publish(entry);
    }

    /// Publishes entries of one slot, each at once, prefetching `ahead` as it goes.
    #[inline(always)]
    pub fn push_each(&mut self, entries: &[[u64; 8]], ahead: u32) {
        // A copy, which the compiler can keep in registers across the atomic accesses.
        let mut ring = Self { ..*self };
        for entry in entries {
            ring.push(*entry, &[]);
            ring.prefetch(ahead);
        }
        self.tail = ring.tail;
    }

    /// Takes ownership of the slot `ahead` places on, which the consumer read a lap ago.
    #[inline(always)]
    pub fn prefetch(&self, ahead: u32) {
        self.ring.slots.at(self.tail.wrapping_add(ahead)).prefetch_for_write();
    }

    /// How many of `wanted` slots are free, for a consumer that calls [`Consumer::release`].
    /// Reads the consumer's word only when the room last seen is too little.
    #[inline]
    pub fn room(&mut self, wanted: u32) -> u32 {
        if self.limit.wrapping_sub(self.tail) < wanted {
            // Pairs with `Consumer::release`: no slot is overwritten while it is being read.
            let head = self.ring.consumer_word().load(Acquire) as u32;
            let free = self.ring.slots.count().saturating_sub(self.tail.wrapping_sub(head));
            self.limit = self.tail.wrapping_add(free);
        }
        self.limit.wrapping_sub(self.tail).min(wanted)
    }

    /// Whether the consumer claims to be ahead of the producer, or more than a lap behind it.
    pub fn has_impossible_reader(&self) -> bool {
        self.is_unread(self.ring.slots.count())
    }

    /// Whether the consumer has yet to release the entry that lies `age` slots before the last.
    pub fn is_unread(&self, age: u32) -> bool {
        self.unread() > age
    }

    /// How many slots the consumer has yet to release, by its own account.
    pub fn unread(&self) -> u32 {
        self.tail.wrapping_sub(self.ring.consumer_word().load(Relaxed) as u32)
    }

    /// Whether [`Consumer::give_receipt`] has covered every entry.
    pub fn has_receipt(&self) -> bool {
        self.ring.receipt_word().load(Acquire) == self.tail.into()
    }

    /// Tells the consumer that no more entries will come.
    pub fn close(&self) {
        self.ring.close();
    }

    /// Whether the consumer has stopped reading for good.
    pub fn is_closed(&self) -> bool {
        self.ring.closed_word().load(Relaxed) != 0
    }
}

/// The reading end of a ring.
pub struct Consumer {
    ring: Ring,
    head: u32,
}

impl Consumer {
    /// Starts reading an empty ring.
    pub fn new(ring: Ring) -> Self {
        Self { ring, head: 0 }
    }

    /// Starts reading at `position`.
    #[inline(always)]
    pub fn at(ring: Ring, position: u32) -> Self {
        Self { ring, head: position }
    }

    /// The position of the next entry.
    #[inline(always)]
    pub fn position(&self) -> u32 {
        self.head
    }

    /// The number of slots in the ring.
    pub fn capacity(&self) -> u32 {
        self.ring.slots.count()
    }

    /// A copy of the next entry's first slot, if that is published.
    #[inline(always)]
    pub fn peek(&self) -> Option<[u64; 8]> {
        let slot = &self.ring.slots.at(self.head).0;
        // Pairs with `Producer::publish`.
        let first = slot[0].load(Acquire);
        (first as u32 == self.head.wrapping_add(1))
            .then(|| core::array::from_fn(|i| if i == 0 { first } else { slot[i].load(Relaxed) }))
    }

    /// Steps past the entry that [`Consumer::peek`] returned, copying out its `extra` words.
    #[inline(always)]
    pub fn advance(&mut self, extra: &mut [u64]) {
        self.head = self.head.wrapping_add(1);
        for words in extra.chunks_mut(CONTINUED_WORDS) {
            let slot = &self.ring.slots.at(self.head).0;
            words.iter_mut().zip(&slot[1..]).for_each(|(word, from)| *word = from.load(Relaxed));
            self.head = self.head.wrapping_add(1);
        }
    }

    /// Copies entries of one slot to `out` while `accept` takes their first words. Returns their
    /// number, and whether it stopped at an entry that was not accepted.
    #[inline(always)]
    pub fn take_while(
        &mut self,
        out: &mut [[u64; 8]],
        accept: impl Fn(u64) -> bool,
    ) -> (usize, bool) {
        // A copy, which the compiler can keep in registers across the atomic accesses.
        let mut ring = Self { ..*self };
        let mut refused = false;
        for place in out {
            let Some(entry) = ring.peek() else { break };
            refused = !accept(entry[0]);
            if refused {
                break;
            }
            *place = entry;
            ring.advance(&mut []);
        }
        (ring.head.wrapping_sub(core::mem::replace(&mut self.head, ring.head)) as usize, refused)
    }

    /// Tells the producer that the adapter has the requests read so far.
    pub fn give_receipt(&self) {
        // Pairs with `Producer::has_receipt`, so that whatever the guest does next comes after.
        self.ring.receipt_word().store(self.head.into(), Release);
    }

    /// Tells the producer that no more entries will be read.
    pub fn close(&self) {
        self.ring.close();
    }

    /// Whether the ring is closed and has been read to its end.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.ring.closed_word().load(Acquire) != 0 && self.peek().is_none()
    }

    /// Tells the producer that the slots read so far are free. Not for submission rings, whose
    /// producer learns that from completions.
    #[inline(always)]
    pub fn release(&self) {
        // Pairs with `Producer::room`.
        self.ring.consumer_word().store(self.head.into(), Release);
    }
}

#[cfg(test)]
impl Ring {
    /// Both ends as they are after `position` entries, which must be at least a lap.
    #[allow(dead_code, reason = "only the loom models call it")]
    pub fn after(self, position: u32) -> (Producer, Consumer) {
        let start = position.wrapping_sub(self.slots.count());
        let mut producer = Producer { ring: self, tail: start, limit: position };
        (0..self.slots.count()).for_each(|_| producer.push([0; 8], &[]));
        let consumer = Consumer { ring: self, head: position };
        consumer.release();
        (producer, consumer)
    }
}
