//! The doorbell handshake: how a worker finds new WQEs without scanning idle queues, and when the
//! guest must ring the doorbell to wake it.
//!
//! A worker *watches* the rings that were busy lately: it polls them, and sets a flag in each one's
//! header to say so. After a post the guest reads that flag. If it is clear, the guest *marks* the
//! ring by setting its bit on the worker's *board*, a bitmap in shared memory. It then reads the
//! board's asleep flag, and rings the doorbell only if that is set.
//!
//! Each of the two steps races with the worker. The guest may publish a WQE just as the worker
//! stops watching, and it may mark a ring just as the worker goes to sleep. Both races are settled
//! in the same way: each side stores, fences, and then loads what the other stores, so at least one
//! of them sees the other.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use ref_cast::RefCast;

use crate::memory::{Held, Line};
use crate::ring::Ring;
use crate::sync::{AtomicU64, compiler_fence, fence};

/// How many rings one board has bits for.
pub const BOARD_RINGS: u32 = 64 * GROUP_WORDS as u32 * 64;
/// The size of one worker's board, in cache lines.
pub const BOARD_LINES: usize = MARKS_LINE + BOARD_RINGS as usize / 512;

const STATE_LINE: usize = 0;
const SUMMARY_LINE: usize = 2;
const MARKS_LINE: usize = 4;
/// How many words of marks each bit of the summary word stands for.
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
    /// Worker: call this after [`Watch::end`] and before polling the ring one last time.
    /// `fence_all` must make every vCPU, and the caller, execute a full fence.
    pub fn after_ending(self, fence_all: impl FnOnce()) {
        // Pairs with the fence in `Watch::fence_and_check`. If the guest still saw the flag set, and so did
        // not mark the ring, the worker's last poll is sure to see its WQE.
        match self {
            Self::Guest => fence(SeqCst),
            Self::Host => fence_all(),
        }
    }
}

/// A request ring's watch flag, which is set while a worker polls the ring.
#[derive(RefCast)]
#[repr(transparent)]
pub struct Watch(AtomicU64);

impl Watch {
    /// The flag in the header of `ring`.
    #[inline(always)]
    pub fn of(ring: &Ring) -> &Self {
        Self::ref_cast(ring.consumer_word())
    }

    /// For a receive ring: a flag that is never set, so that every post takes the guest's slow
    /// path.
    pub fn never(ring: &Ring) -> &Self {
        // Nobody writes line 1 of a receive ring's header.
        Self::ref_cast(&ring.header[1].0[0])
    }

    /// Guest, after publishing a WQE: whether a worker is watching the ring. If not, the guest must
    /// mark it.
    #[inline(always)]
    pub fn fence_and_check(&self, fencing: Fencing) -> bool {
        // Pairs with `Fencing::after_ending`. Without it the guest could see the flag still set
        // while the worker misses the new WQE, which would then wait for ever. With host fencing
        // the host's `membarrier` supplies the processor's fence, so only the compiler must be kept
        // from reordering.
        match fencing {
            Fencing::Guest => fence(SeqCst),
            Fencing::Host => compiler_fence(SeqCst),
        }
        self.0.load(Relaxed) != 0
    }

    /// Worker: promises to keep polling the ring.
    pub fn begin(&self) {
        self.0.store(1, Relaxed);
    }

    /// Worker: withdraws the promise. It must then call [`Fencing::after_ending`], and
    /// look at the ring once more.
    pub fn end(&self) {
        self.0.store(0, Relaxed);
    }
}

/// When a guest that finds a completion queue empty should make a wait exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Patience {
    /// After this many empty polls in a row.
    pub polls: u32,
    /// The host is short of cores, so the guest should also exit at once if it has marked a send
    /// ring and any board still has marks.
    pub crowded: bool,
}

/// One worker's shared state: its asleep flag, one mark bit for each ring, and a summary word that
/// says which groups of marks to scan. It starts out zeroed.
#[derive(RefCast)]
#[repr(transparent)]
pub struct Board([Line]);

impl Board {
    /// Lays a board over `lines`, normally [`BOARD_LINES`] of them.
    pub fn new(lines: &[Line]) -> &Self {
        Self::ref_cast(lines)
    }

    /// The boards of all workers, which lie one after another in `lines`.
    pub fn split(lines: &Held<[Line]>) -> impl Iterator<Item = Held<Self>> {
        let starts = (0..lines.len()).step_by(BOARD_LINES);
        starts.map(|start| lines.map(|lines| Self::new(&lines[start..][..BOARD_LINES])))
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

    /// Guest, after publishing to an unwatched ring: marks ring number `ring`, and returns whether
    /// to ring the doorbell. This clears the asleep flag, so only one caller gets true each time
    /// the worker sleeps.
    #[must_use]
    pub fn mark(&self, ring: u32) -> bool {
        self.mark_quietly(ring);
        // Pairs with the fence in `announce_sleep`: either we see the asleep flag, or the worker
        // sees the mark. Otherwise it could go to sleep with this mark unserved.
        fence(SeqCst);
        self.asleep().load(Relaxed) != 0 && self.asleep().swap(0, Relaxed) != 0
    }

    /// Guest: marks a ring without waking the worker. The caller is about to make a VM exit in
    /// which the host serves the mark.
    pub fn mark_quietly(&self, ring: u32) {
        let word = ring as usize / 64;
        // Both pair with the swaps in `take_marks`. A worker that takes the summary bit sees the
        // mark, and one that takes the mark sees the WQE.
        self.marks(word).fetch_or(1 << (ring % 64), Release);
        self.summary().fetch_or(1 << (word / GROUP_WORDS), Release);
    }

    /// Whether any ring is marked.
    #[inline]
    pub fn has_marks(&self) -> bool {
        self.summary().load(Relaxed) != 0
    }

    /// Worker: clears the marks, and calls `marked` with the number of each ring that had one. The
    /// numbers are below [`BOARD_RINGS`].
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

    /// Worker, once it watches no ring: sets the asleep flag, so that the next guest to mark a ring
    /// rings the doorbell. Returns true if there are no marks, and the worker may sleep.
    #[must_use]
    pub fn announce_sleep(&self) -> bool {
        self.asleep().store(1, Relaxed);
        // Pairs with the fence in `mark`: either we see the mark, or the guest sees the asleep flag
        // and rings the doorbell.
        fence(SeqCst);
        !self.has_marks()
    }

    /// Worker: clears the asleep flag. It is checking the marks again and needs no doorbell.
    pub fn announce_waking(&self) {
        self.asleep().store(0, Relaxed);
    }

    /// Guest: the host's current advice on when to make a wait exit. Only the first board has it.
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
