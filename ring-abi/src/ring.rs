//! The single-producer, single-consumer ring that carries WQEs to the host and CQEs to the guest.
//!
//! The producer does not publish an index. Instead the low half of each slot's first word is a
//! *stamp*, and the slot is valid when its stamp equals its position plus one. Passing an entry
//! therefore moves only one cache line between cores. Each side keeps its own index in private
//! memory, so a misbehaving peer can change the content of an entry but cannot cause an access
//! outside the ring.

use core::ops::Deref;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::memory::{Held, Line};
use crate::sync::AtomicU64;

/// Cache lines of header before the first slot. Processors fetch lines in pairs, so the words that
/// this module uses are on lines 0 and 2. The direct path keeps its state on lines 1 and 3.
pub const HEADER_LINES: usize = 4;
/// The most slots that a ring may have.
pub const MAX_SLOTS: u32 = 1 << 22;
/// Words of an entry in each continuation slot. The slot's first word holds its stamp.
const CONTINUED_WORDS: usize = 7;

/// The slots taken by an entry that has `extra` words beyond the eight of its first slot.
#[inline]
pub const fn slots_for(extra: usize) -> u32 {
    1 + extra.div_ceil(CONTINUED_WORDS) as u32
}

/// A ring in shared memory, which starts out zeroed.
#[repr(C)]
pub struct Ring {
    pub(crate) header: [Line; HEADER_LINES],
    /// Their number is a power of two.
    slots: [Line],
}

impl Ring {
    /// The lines that a ring of `slots` slots covers, if that is a power of two within the limit.
    pub fn lines(slots: u32) -> Option<usize> {
        (slots.is_power_of_two() && slots <= MAX_SLOTS).then_some(HEADER_LINES + slots as usize)
    }

    /// Lays a ring over `lines`. Panics unless their number came from [`Ring::lines`].
    #[allow(unsafe_code)]
    pub fn new(lines: &[Line]) -> &Self {
        let slots = lines[HEADER_LINES..].len();
        assert!(slots.is_power_of_two());
        // SAFETY: a `Ring` with this many slots has the layout of `lines`, which it borrows.
        unsafe { &*(core::ptr::slice_from_raw_parts(lines.as_ptr(), slots) as *const Self) }
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    fn slot(&self, position: u32) -> &Line {
        // SAFETY: there is at least one slot, so the masked index is below their number.
        unsafe { self.slots.get_unchecked(position as usize & (self.slots.len() - 1)) }
    }

    /// The number of slots.
    #[inline(always)]
    pub fn slot_count(&self) -> u32 {
        self.slots.len() as u32
    }

    /// Whether the slot at `position` is published. The load is relaxed, so the caller must not go
    /// on to read the entry.
    #[inline(always)]
    pub fn is_published(&self, position: u32) -> bool {
        self.slot(position).0[0].load(Relaxed) as u32 == position.wrapping_add(1)
    }

    /// The word that the consumer writes: a request ring's watch flag, or a completion ring's
    /// consumer index.
    #[inline(always)]
    pub(crate) fn consumer_word(&self) -> &AtomicU64 {
        &self.header[0].0[0]
    }

    /// The word that the host sets when it stops serving the ring for good.
    #[inline(always)]
    fn closed_word(&self) -> &AtomicU64 {
        &self.header[2].0[0]
    }

    /// In a receive ring, the position up to which the host has posted WQEs to the adapter.
    fn receipt_word(&self) -> &AtomicU64 {
        &self.header[2].0[1]
    }

    /// Tells the other end that no more entries will be written, or that no more will be read.
    pub fn close(&self) {
        // Pairs with the acquire in `Consumer::has_ended`: a consumer that sees the ring closed
        // also sees every entry that was published before that.
        self.closed_word().store(1, Release);
    }
}

#[inline(always)]
fn stamped(word: u64, position: u32) -> u64 {
    word & !u64::from(u32::MAX) | u64::from(position.wrapping_add(1))
}

/// The writing end of a ring. Writes do not check for room, so the caller must. For WQEs it keeps
/// within the queue's depth, and for CQEs it asks [`Producer::room`].
pub struct Producer<R = Held<Ring>> {
    ring: R,
    tail: u32,
    /// The first position that is not known to be free.
    limit: u32,
}

/// An entry that is written but not yet stamped. The consumer reads in order, so it sees neither
/// this entry nor any later one until this one is published.
#[must_use]
pub struct Staged {
    position: u32,
    first_word: u64,
}

impl<R: Deref<Target = Ring>> Producer<R> {
    /// Starts writing an empty ring.
    pub fn new(ring: R) -> Self {
        Self { tail: 0, limit: ring.slot_count(), ring }
    }

    /// The ring that it writes.
    #[inline(always)]
    pub fn ring(&self) -> &R {
        &self.ring
    }

    /// Writes an entry, except for the word that makes it valid. The low half of `first[0]` is
    /// replaced by the stamp. If `first` has fewer than eight words, the rest of the slot keeps its
    /// old content.
    #[inline(always)]
    pub fn stage<const WORDS: usize>(&mut self, first: [u64; WORDS], extra: &[u64]) -> Staged {
        let position = self.tail;
        let slot = &self.ring.slot(position).0;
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
            let slot = &self.ring.slot(self.tail).0;
            // Continuation slots are stamped too. Otherwise a stamp left from 2^32 positions ago
            // could be mistaken for a new entry.
            slot[0].store(stamped(0, self.tail), Relaxed);
            slot[1..].iter().zip(words).for_each(|(to, word)| to.store(*word, Relaxed));
            self.tail = self.tail.wrapping_add(1);
        }
    }

    /// Makes a staged entry valid. If the first entry of a list is published last, the consumer
    /// sees the whole list at once.
    #[inline(always)]
    pub fn publish(&mut self, entry: Staged) {
        // Pairs with the acquire in `Consumer::peek`, which would otherwise let a half-written
        // entry through.
        self.ring.slot(entry.position).0[0].store(entry.first_word, Release);
    }

    /// Writes and publishes one entry.
    #[inline(always)]
    pub fn push(&mut self, first: [u64; 8], extra: &[u64]) {
        let entry = self.stage(first, extra);
        self.publish(entry);
    }

    /// Writes single-slot entries and publishes each as soon as it is written. After each one it
    /// prefetches the slot `ahead` positions on.
    #[inline(always)]
    pub fn push_each(&mut self, entries: &[[u64; 8]], ahead: u32) {
        // A copy, which the compiler can keep in registers across the atomic accesses.
        let mut ring = Producer { ring: &*self.ring, tail: self.tail, limit: self.limit };
        for entry in entries {
            ring.push(*entry, &[]);
            ring.prefetch(ahead);
        }
        self.tail = ring.tail;
    }

    /// Prefetches for writing the slot `ahead` positions past the producer index. The consumer read
    /// that cache line a lap ago, so a store to it would otherwise stall.
    #[inline(always)]
    pub fn prefetch(&self, ahead: u32) {
        self.ring.slot(self.tail.wrapping_add(ahead)).prefetch_for_write();
    }

    /// How many of `wanted` slots are free. The consumer must be one that calls
    /// [`Consumer::release`]. The consumer index is cached, and reloaded only when the cached value
    /// leaves too little room.
    #[inline]
    pub fn room(&mut self, wanted: u32) -> u32 {
        if self.limit.wrapping_sub(self.tail) < wanted {
            // Pairs with `Consumer::release`: no slot is overwritten while it is being read.
            let head = self.ring.consumer_word().load(Acquire) as u32;
            let free = self.ring.slot_count().saturating_sub(self.tail.wrapping_sub(head));
            self.limit = self.tail.wrapping_add(free);
        }
        self.limit.wrapping_sub(self.tail).min(wanted)
    }

    /// Whether the consumer claims to be ahead of the producer, or more than a lap behind it.
    pub fn has_impossible_reader(&self) -> bool {
        self.is_unread(self.ring.slot_count())
    }

    /// Whether more than `age` slots are unreleased, so that the consumer has yet to release the
    /// entry `age` slots before the newest one.
    pub fn is_unread(&self, age: u32) -> bool {
        self.unread() > age
    }

    /// How many slots the consumer has yet to release. This comes from the index that the consumer
    /// wrote, and is not checked.
    pub fn unread(&self) -> u32 {
        self.tail.wrapping_sub(self.ring.consumer_word().load(Relaxed) as u32)
    }

    /// Whether the host has confirmed, with [`Consumer::give_receipt`], that it has posted every
    /// WQE in this receive ring to the adapter.
    pub fn has_receipt(&self) -> bool {
        self.ring.receipt_word().load(Acquire) == self.tail.into()
    }

    /// Whether the consumer has stopped reading for good.
    pub fn is_closed(&self) -> bool {
        self.ring.closed_word().load(Relaxed) != 0
    }
}

/// The reading end of a ring.
pub struct Consumer<R = Held<Ring>> {
    ring: R,
    head: u32,
}

impl<R: Deref<Target = Ring>> Consumer<R> {
    /// Starts reading an empty ring.
    pub fn new(ring: R) -> Self {
        Self { ring, head: 0 }
    }

    /// Starts reading at `position`.
    #[inline(always)]
    pub fn at(ring: R, position: u32) -> Self {
        Self { ring, head: position }
    }

    /// The position of the next entry.
    #[inline(always)]
    pub fn position(&self) -> u32 {
        self.head
    }

    /// The ring that it reads.
    #[inline(always)]
    pub fn ring(&self) -> &R {
        &self.ring
    }

    /// A copy of the next entry's first slot, if that is published.
    #[inline(always)]
    pub fn peek(&self) -> Option<[u64; 8]> {
        let slot = &self.ring.slot(self.head).0;
        // Pairs with the release in `Producer::publish`: if the stamp is visible, so is the rest of
        // the entry.
        let first = slot[0].load(Acquire);
        (first as u32 == self.head.wrapping_add(1))
            .then(|| core::array::from_fn(|i| if i == 0 { first } else { slot[i].load(Relaxed) }))
    }

    /// Steps past the entry that [`Consumer::peek`] returned, copying out its `extra` words.
    #[inline(always)]
    pub fn advance(&mut self, extra: &mut [u64]) {
        self.head = self.head.wrapping_add(1);
        for words in extra.chunks_mut(CONTINUED_WORDS) {
            let slot = &self.ring.slot(self.head).0;
            words.iter_mut().zip(&slot[1..]).for_each(|(word, from)| *word = from.load(Relaxed));
            self.head = self.head.wrapping_add(1);
        }
    }

    /// Copies single-slot entries to `out` for as long as `accept` returns true for their first
    /// word. Returns how many it copied, and whether it stopped at an entry that `accept` rejected.
    #[inline(always)]
    pub fn take_while(
        &mut self,
        out: &mut [[u64; 8]],
        accept: impl Fn(u64) -> bool,
    ) -> (usize, bool) {
        // A copy, which the compiler can keep in registers across the atomic accesses.
        let mut ring = Consumer::at(&*self.ring, self.head);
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
        let count = ring.head.wrapping_sub(self.head);
        self.head = ring.head;
        (count as usize, refused)
    }

    /// Tells the producer that the WQEs read so far have been posted to the adapter.
    pub fn give_receipt(&self) {
        // Pairs with the acquire in `Producer::has_receipt`, so that whatever the guest does next
        // happens after the receives were posted.
        self.ring.receipt_word().store(self.head.into(), Release);
    }

    /// Whether the ring is closed and has been read to its end.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.ring.closed_word().load(Acquire) != 0 && self.peek().is_none()
    }

    /// Publishes the consumer index, which frees the slots read so far. Only for completion rings:
    /// the producer of a request ring learns from CQEs which slots are free.
    #[inline(always)]
    pub fn release(&self) {
        // Pairs with the acquire in `Producer::room`: our reads of the slots finish before the
        // producer overwrites them.
        self.ring.consumer_word().store(self.head.into(), Release);
    }
}

#[cfg(test)]
impl Ring {
    /// Both ends as they are after `position` entries, which must be at least a lap.
    #[allow(dead_code, reason = "only the loom models call it")]
    pub fn after(&self, position: u32) -> (Producer<&Self>, Consumer<&Self>) {
        let start = position.wrapping_sub(self.slot_count());
        let mut producer = Producer { ring: self, tail: start, limit: position };
        (0..self.slot_count()).for_each(|_| producer.push([0; 8], &[]));
        let consumer = Consumer::at(self, position);
        consumer.release();
        (producer, consumer)
    }
}
