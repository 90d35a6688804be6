//! The ring that carries messages from one software adapter to another.
//!
//! On the direct path both guests map the inbox, so each side checks everything that it reads from
//! it. A message is a [`Head`] followed by its body, in contiguous memory. The responder ACKs by
//! storing its position in the header, and NAKs by rewriting the message's head. Neither takes a
//! slot, so two full inboxes cannot deadlock.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use ref_cast::RefCast;

use crate::entry::{HEAD_WORDS, Head, TO_SHARED_QUEUE};
use crate::memory::Line;
use crate::sync::{AtomicU64, fence};
use crate::verbs::{qp_type, send_flags};

/// How many slots a requester may fill before it has processed their ACKs.
pub const INBOX_SLOTS: u64 = 1024;
/// The longest payload of a message.
pub const MAX_PAYLOAD: usize = 16 << 10;
/// The size of an inbox, which is a whole number of pages.
pub const INBOX_LINES: usize = HEADER_LINES + INBOX_SLOTS as usize + OVERFLOW_LINES;

/// Opcodes that occur only in inboxes, never in a WQE.
pub mod opcode {
    /// A placeholder for a message whose SGE list only the two hosts can see.
    pub const TICKET: u8 = 0xfd;
    /// The responder's host writes this over the opcode of a message that failed. The flags field
    /// then holds the reason.
    pub const NAK: u8 = 0xfe;
    /// Tells the responder that a one-sided operation on its memory failed a check. `rkey` holds
    /// the reason.
    pub const FAULT_NOTICE: u8 = 0xff;
}

const HEADER_LINES: usize = 64;
/// Extra lines after the last slot. A message that begins near the end continues into these, so it
/// never wraps around.
const OVERFLOW_LINES: usize = 256;
const HEAD_LEN: usize = 8 * HEAD_WORDS;
/// The longest body: an XRC SRQ number followed by the longest payload.
const MAX_BODY: u16 = MAX_PAYLOAD as u16 + 8;
const _: () = assert!(slots_of(MAX_BODY) <= 1 + OVERFLOW_LINES as u64);
/// How many slots ahead of its writes a requester claims cache lines.
const PREFETCH: u64 = 8;

/// The slots that a message with a body of this length takes.
#[inline(always)]
pub const fn slots_of(body_len: u16) -> u64 {
    (HEAD_LEN + body_len as usize).div_ceil(size_of::<Line>()) as u64
}

/// The transport service. Only queue pairs of the same service can reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// RC.
    Reliable,
    /// UC.
    Unreliable,
    /// UD.
    Datagram,
    /// XRC.
    Extended,
}

impl Service {
    /// The service of an `IBV_QPT_*` type.
    pub fn of_type(kind: u32) -> Option<Self> {
        match kind {
            qp_type::RC => Some(Self::Reliable),
            qp_type::UC => Some(Self::Unreliable),
            qp_type::UD => Some(Self::Datagram),
            qp_type::XRC_SEND | qp_type::XRC_RECV => Some(Self::Extended),
            _ => None,
        }
    }

    /// Whether the requester gets ACKs and NAKs from the responder.
    #[inline(always)]
    pub fn is_acknowledged(self) -> bool {
        matches!(self, Self::Reliable | Self::Extended)
    }

    /// The bit that stands for the queue pair `number` in a [hint](Inbox::hint).
    #[inline(always)]
    pub fn class(self, number: u32) -> u64 {
        1 << if self == Self::Datagram { 32 } else { number % 32 }
    }
}

/// A message's source, destination and sequence number. They are packed into the head's `wr_id`.
#[derive(Clone, Copy)]
pub struct Envelope {
    /// The responder's queue pair.
    pub to: u32,
    /// The requester's queue pair.
    pub from: u32,
    /// The low bits of the PSN. For a datagram, the service level.
    pub sequence: u16,
    /// Packed into the two lowest send flags, which a responder has no use for.
    pub service: Service,
}

impl Envelope {
    /// The envelope of the message with this head.
    #[inline(always)]
    pub fn of(Head { wr_id: word, flags, .. }: Head) -> Self {
        use Service::{Datagram, Extended, Reliable, Unreliable};
        Self {
            to: (word >> 40) as u32,
            from: (word >> 16) as u32 & 0xff_ffff,
            sequence: word as u16,
            service: [Reliable, Unreliable, Datagram, Extended][usize::from(flags & 3)],
        }
    }

    /// The head of the message for the request `head`.
    #[inline(always)]
    pub fn around(self, head: Head) -> Head {
        let kept = send_flags::SOLICITED as u8 | TO_SHARED_QUEUE;
        let wr_id =
            u64::from(self.to) << 40 | u64::from(self.from) << 16 | u64::from(self.sequence);
        Head { wr_id, flags: head.flags & kept | self.service as u8, ..head }
    }
}

/// An inbox, which starts out zeroed. Positions count slots, and never wrap.
#[derive(RefCast)]
#[repr(transparent)]
pub struct Inbox([Line; INBOX_LINES]);

impl Inbox {
    /// Lays an inbox over [`INBOX_LINES`] lines. Panics if their number differs.
    #[inline(always)]
    pub fn new(lines: &[Line]) -> &Self {
        Self::ref_cast(lines.try_into().expect("an inbox has a fixed size"))
    }

    #[inline(always)]
    fn slot(&self, position: u64) -> &Line {
        &self.0[HEADER_LINES + (position % INBOX_SLOTS) as usize]
    }

    #[inline(always)]
    fn acknowledgement_word(&self) -> &AtomicU64 {
        &self.0[0].0[0]
    }

    #[inline(always)]
    fn hint_word(&self) -> &AtomicU64 {
        &self.0[2].0[0]
    }

    /// Where the body of the message at `position` lies. There is room for the `body_len` of any
    /// head that [`Inbox::head`] returns.
    #[inline(always)]
    pub fn body(&self, position: u64) -> *mut u8 {
        let slot = self.0.as_ptr().wrapping_add(HEADER_LINES + (position % INBOX_SLOTS) as usize);
        slot.cast::<u8>().cast_mut().wrapping_add(HEAD_LEN)
    }

    /// Requester: publishes a message whose body is already written, and returns the position of
    /// the next message.
    #[inline(always)]
    pub fn publish(&self, position: u64, head: Head) -> u64 {
        let words = head.to_words();
        let next = position.wrapping_add(slots_of(head.body_len));
        let slot = &self.slot(position).0;
        (1..HEAD_WORDS).for_each(|index| slot[index].store(words[index], Relaxed));
        // Only heads are stamped, so payload left from an earlier lap could look like the next
        // message's stamp. If it does, spoil it before publishing this message.
        let following = &self.slot(next).0[0];
        if following.load(Relaxed) as u32 == stamp(next) {
            following.store((!stamp(next)).into(), Relaxed);
        }
        // Pairs with `has_message`, which would otherwise let a half-written message through.
        slot[0].store(words[0] | u64::from(stamp(position)), Release);
        next
    }

    /// Requester: prefetches for writing a slot that it will soon fill, unless that slot is beyond
    /// the `room` free ones.
    #[inline(always)]
    pub fn prefetch(&self, position: u64, room: u64) {
        if room > PREFETCH {
            self.slot(position.wrapping_add(PREFETCH)).prefetch_for_write();
        }
    }

    /// Responder: starts fetching the slot at `position`, which it will soon look at.
    #[inline(always)]
    pub fn read_ahead(&self, position: u64) {
        self.slot(position).prefetch_for_read();
    }

    /// Responder: whether the message at `position` is published.
    #[inline(always)]
    pub fn has_message(&self, position: u64) -> bool {
        self.slot(position).0[0].load(Acquire) as u32 == stamp(position)
    }

    /// A copy of the head at `position`. Its length is clamped, so the body lies within the inbox
    /// whatever the peer wrote.
    #[inline(always)]
    pub fn head(&self, position: u64) -> Head {
        let slot = &self.slot(position).0;
        let head = Head::from_words(core::array::from_fn(|index| slot[index].load(Relaxed)));
        Head { body_len: head.body_len.min(MAX_BODY), ..head }
    }

    /// Responder's host: turns the message at `position` into a NAK with the reason `verdict`. Call
    /// this before acknowledging the message.
    pub fn refuse(&self, position: u64, head: Head, verdict: u8) {
        let word = Head { opcode: opcode::NAK, flags: verdict, ..head }.to_words()[0];
        self.slot(position).0[0].store(word | u64::from(stamp(position)), Relaxed);
    }

    /// Responder: says that it is done with every message before `position`.
    #[inline(always)]
    pub fn acknowledge(&self, position: u64) {
        // Pairs with the acquire in `acknowledged`. A requester that sees this position also sees
        // the NAKs before it, and may reuse the slots, since their bodies have been read.
        self.acknowledgement_word().store(position, Release);
    }

    /// Requester: how far the responder says that it has got.
    #[inline(always)]
    pub fn acknowledged(&self) -> u64 {
        self.acknowledgement_word().load(Acquire)
    }

    /// The [classes](Service::class) of queue pairs that the responder's guest serves by polling.
    /// After a message or ACK for any other class, the sender must wake the responder's host.
    #[inline(always)]
    pub fn hint(&self) -> u64 {
        self.hint_word().load(Relaxed)
    }

    /// Reads the hint after a full fence. Use this right after publishing a message in this inbox,
    /// or an ACK in the opposite one.
    #[inline(always)]
    pub fn hint_after_news(&self) -> u64 {
        // Pairs with the fence in `set_hint`: either the host sees our message or ACK, or we see
        // its new hint and wake it.
        fence(SeqCst);
        self.hint()
    }

    /// Responder's host: changes the hint. It must then check for messages and ACKs that were
    /// published under the old one.
    pub fn set_hint(&self, classes: u64) {
        self.hint_word().store(classes, Relaxed);
        // Pairs with the fence in `hint_after_news`, so no message is missed by both sides.
        fence(SeqCst);
    }
}

#[inline(always)]
fn stamp(position: u64) -> u32 {
    (position as u32).wrapping_add(1)
}
