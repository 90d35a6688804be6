//! How a worker learns of requests without scanning idle queues, and when it needs the doorbell.
//!
//! A worker *watches* the rings that were busy lately. A post to any other ring *marks* it on the
//! worker's board, and rings the doorbell only if the worker has announced sleep. Both steps are
//! the same race: each side stores, fences, and then loads what the other stores, so at least one
//! of them sees the other.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::memory::Lines;
use crate::ring::Ring;
use crate::sync::{AtomicU64, compiler_fence, fence};

/// The rings that one board can mark.
pub const BOARD_RINGS: u32 = 64 * GROUP_WORDS as u32 * 64;
/// The size of one worker's board.
pub const BOARD_LINES: usize = MARKS_LINE + BOARD_RINGS as usize / 512;

const STATE_LINE: usize = 0;
const SUMMARY_LINE: usize = 2;
const MARKS_LINE: usize = 4;
/// Words of marks behind each bit of the summary.
const GROUP_WORDS: usize = 16;

/// Who pays for the fence between publishing a request and reading the watch flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fencing {
    /// The guest, on every post.
    Guest,
    /// The host, which interrupts every vCPU with `membarrier` when it stops watching.
    Host,
}

impl Fencing {
    /// Worker, between [`Watch::end`] and its last look at the ring. `fence_all` must make every
    /// vCPU, and the caller, pass a full fence.
    pub fn after_ending(self, fence_all: impl FnOnce()) {
        // Pairs with `Watch::is_kept`: a guest that saw the old flag has its request seen afterwards.
        match self {
            Self::Guest => fence(SeqCst),
            Self::Host => fence_all(),
        }
    }
}

/// A submission ring's watch flag.
#[derive(Clone, Copy)]
pub struct Watch(Ring);

impl Watch {
    /// The flag in the header of `ring`.
    pub fn of(ring: Ring) -> Self {
        Self(ring)
    }

    /// A flag that is never set, for a guest that wants to leave its fast path on every post.
    pub fn never(ring: Ring) -> Self {
        Self(ring.without_consumer_word())
    }

    /// Guest, after publishing: whether the worker will find the request unaided.
    #[inline(always)]
    pub fn is_kept(&self, fencing: Fencing) -> bool {
        // Pairs with `Fencing::after_ending`. Without it the guest could see the old flag
        // while the worker misses the new entry, and the request would wait for ever.
        match fencing {
            Fencing::Guest => fence(SeqCst),
            Fencing::Host => compiler_fence(SeqCst),
        }
        self.0.consumer_word().load(Relaxed) != 0
    }

    /// Worker: promises to keep polling the ring.
    pub fn begin(&self) {
        self.0.consumer_word().store(1, Relaxed);
    }

    /// Worker: withdraws the promise. It must then call [`Fencing::after_ending`], and
    /// look at the ring once more.
    pub fn end(&self) {
        self.0.consumer_word().store(0, Relaxed);
    }
}

/// When a guest that finds a completion queue empty should make a wait exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Patience {
    /// After this many empty polls in a row.
    pub polls: u32,
    /// Cores are short, so also at once if any board has marks.
    pub crowded: bool,
}

/// One worker's shared state, which starts out zeroed.
#[derive(Clone, Copy)]
pub struct Board(Lines);

impl Board {
    /// Lays a board over `lines`, normally [`BOARD_LINES`] of them.
    pub fn new(lines: Lines) -> Self {
        Self(lines)
    }

    fn asleep(&self) -> &AtomicU64 {
        &self.0[STATE_LINE].0[0]
    }

    #[inline]
    fn summary(&self) -> &AtomicU64 {
        &self.0[SUMMARY_LINE].0[0]
    }

    fn marks(&self, word: usize) -> &AtomicU64 {
        &self.0[MARKS_LINE + word / 8].0[word % 8]
    }

    /// Guest, after publishing to unwatched ring number `ring`: marks it, and returns whether to
    /// ring the doorbell. One caller per sleep gets true.
    #[must_use]
    pub fn mark(&self, ring: u32) -> bool {
        self.mark_quietly(ring);
        // Pairs with the fence in `announce_sleep`, or the worker could sleep on this mark.
        fence(SeqCst);
        self.asleep().load(Relaxed) != 0 && self.asleep().swap(0, Relaxed) != 0
    }

    /// Guest: marks a ring and wakes nobody, because an exit follows that will take the mark.
    pub fn mark_quietly(&self, ring: u32) {
        let word = ring as usize / 64;
        // Both pair with the swaps in `take_marks`: whoever takes a bit sees what lies behind it.
        self.marks(word).fetch_or(1 << (ring % 64), Release);
        self.summary().fetch_or(1 << (word / GROUP_WORDS), Release);
    }

    /// Whether any ring is marked.
    #[inline]
    pub fn has_marks(&self) -> bool {
        self.summary().load(Relaxed) != 0
    }

    /// Worker: clears the marks and reports each, as a number below [`BOARD_RINGS`].
    pub fn take_marks(&self, mut marked: impl FnMut(u32)) {
        for group in set_bits(self.summary().swap(0, Acquire)) {
            for word in group * GROUP_WORDS..(group + 1) * GROUP_WORDS {
                if self.marks(word).load(Relaxed) != 0 {
                    let bits = set_bits(self.marks(word).swap(0, Acquire));
                    bits.for_each(|bit| marked((word * 64 + bit) as u32));
                }
            }
        }
    }

    /// Worker, watching no ring: asks for the doorbell, and returns whether it may now sleep.
    #[must_use]
    pub fn announce_sleep(&self) -> bool {
        self.asleep().store(1, Relaxed);
        // Pairs with the fence in `mark`.
        fence(SeqCst);
        !self.has_marks()
    }

    /// Worker: says that it will look at the marks again without a doorbell.
    pub fn announce_waking(&self) {
        self.asleep().store(0, Relaxed);
    }

    /// Guest: the host's current advice, which stands on the first board.
    #[inline]
    pub fn patience(&self) -> Patience {
        let word = self.0[STATE_LINE].0[1].load(Relaxed);
        Patience { polls: word as u32, crowded: word >> 32 & 1 != 0 }
    }

    /// Host: changes the advice.
    pub fn advise(&self, patience: Patience) {
        let word = u64::from(patience.polls) | u64::from(patience.crowded) << 32;
        self.0[STATE_LINE].0[1].store(word, Relaxed);
    }
}

fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(lowest)
    })
}
