//! The receiving side of this adapter's inboxes: reading a peer's messages, and writing their ACKs
//! and NAKs.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use verbring_abi::Held;
use verbring_abi::direct::LinkRecord;
use verbring_abi::entry::{HEAD_WORDS, Head, MAX_SGE};
use verbring_abi::inbox::{Envelope, Service, opcode, slots_of};
use verbring_abi::ring::Consumer;
use verbring_host::hca::Request;

use super::Node;
use super::link::Peer;
use super::pause::Pause;
use super::segment::{InboxArea, TICKET_SLOTS};
use crate::spans::Span;

/// A buffer for the largest ticket: a head, an XRC SRQ number, the preamble and the SGEs.
pub type TicketWords = [u64; HEAD_WORDS + 1 + 2 * (1 + MAX_SGE as usize)];

#[derive(Clone, Copy)]
pub enum Message<'a> {
    /// A message whose payload is in the inbox. The head is a private copy, but the sender can
    /// still change the body.
    Carried(Head, Span<'a>),
    /// A message whose payload is still in the sender's memory, described by SGEs.
    Ticket(Request<'a>),
}

impl Message<'_> {
    #[inline(always)]
    pub fn head(self) -> Head {
        match self {
            Self::Carried(head, _) => head,
            Self::Ticket(ticket) => ticket.head(),
        }
    }
}

/// The consumer's side of one inbox. Any use that changes the index also needs the guest's lock.
pub struct Incoming {
    pub index: usize,
    pub lid: u16,
    /// `None` if the sender died before we could open its segment. Its messages are still
    /// delivered.
    pub peer: Option<Arc<Peer>>,
    /// Whether this peer has been offered to the guest for the direct path.
    pub offered: bool,
    /// Where the oldest message was at the last tick, if there was one.
    pub waiting_at_tick: Option<u64>,
    pub pause: Pause,
    pub area: Held<InboxArea>,
    /// The consumer index. It lies in guest memory while the peer is linked, and otherwise in `area`.
    cursors: Held<LinkRecord>,
    is_linked: bool,
    tickets: Consumer,
    tickets_answered: u32,
}

impl Incoming {
    pub fn new(own: &Node, index: usize, lid: u16, peer: Option<Arc<Peer>>) -> Self {
        let area = own.segment.inbox_area(index);
        Self {
            index,
            lid,
            peer,
            offered: false,
            waiting_at_tick: None,
            pause: Pause::default(),
            cursors: area.map(InboxArea::owners_cursors),
            is_linked: false,
            tickets: Consumer::new(area.map(InboxArea::tickets)),
            area,
            tickets_answered: 0,
        }
    }

    #[inline]
    pub fn is_linked(&self) -> bool {
        self.is_linked
    }

    /// Moves the consumer index into guest memory, or with `None` back into the segment.
    pub fn move_cursors(&mut self, guest: Option<Held<LinkRecord>>) {
        self.is_linked = guest.is_some();
        let new = guest.unwrap_or_else(|| self.area.map(InboxArea::owners_cursors));
        new.read().set(self.position());
        self.cursors = new;
    }

    #[inline]
    pub fn position(&self) -> u64 {
        self.cursors.read().get()
    }

    #[inline]
    pub fn has_mail(&self) -> bool {
        self.area.inbox().has_message(self.position())
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.pause.remaining().is_some()
    }

    /// Prefetches the slots of a later message, assuming that it is as long as this one.
    #[inline]
    pub fn read_ahead(&self, head: Head) {
        const DISTANCE: u64 = 8;
        for slot in 0..slots_of(head.body_len).min(DISTANCE) {
            self.area.inbox().read_ahead(self.position().wrapping_add(DISTANCE + slot));
        }
    }

    /// Returns the next message without consuming it. [`Incoming::answer`] consumes it.
    /// The message borrows `own`, and not `self`, so that it can be passed to `answer`.
    #[inline]
    #[allow(unsafe_code)]
    pub fn take<'a>(&mut self, own: &'a Node, words: &'a mut TicketWords) -> Option<Message<'a>> {
        let inbox = own.segment.inboxes[self.index].inbox();
        let position = Some(self.position()).filter(|at| inbox.has_message(*at))?;
        let head = inbox.head(position);
        let ticket = if head.opcode == opcode::TICKET { self.take_ticket(words) } else { None };
        // SAFETY: the node keeps its segment mapped, and `Inbox::head` clamps the length so that
        // the body lies within the inbox.
        let body = unsafe { Span::from_raw(inbox.body(position), head.body_len.into()) };
        Some(ticket.map_or(Message::Carried(head, body), Message::Ticket))
    }

    fn take_ticket<'a>(&mut self, words: &'a mut TicketWords) -> Option<Request<'a>> {
        let first @ [a, b, c, d, ..] = self.tickets.peek()?;
        let mut head = Head::from_words([a, b, c, d]);
        head.body_len = head.body_len.min(size_of_val(&words[HEAD_WORDS..]) as u16);
        words[..8].copy_from_slice(&first);
        words[0] = head.to_words()[0];
        self.tickets.advance(&mut words[8..][..head.extra_words()]);
        Request::first_in(words)
    }

    #[inline]
    pub fn answer(&mut self, message: Message, verdict: u8) {
        let position = self.position();
        let head = message.head();
        let slots = match message {
            Message::Ticket(_) => {
                let verdicts = &self.area.verdicts;
                verdicts[self.tickets_answered as usize % TICKET_SLOTS].store(verdict, Relaxed);
                self.tickets_answered = self.tickets_answered.wrapping_add(1);
                slots_of(0)
            }
            Message::Carried(..) => {
                let awaited = head.opcode != opcode::FAULT_NOTICE
                    && Envelope::of(head).service != Service::Datagram;
                if verdict != 0 && awaited {
                    self.area.inbox().refuse(position, head, verdict);
                }
                slots_of(head.body_len)
            }
        };
        self.cursors.read().set(position.wrapping_add(slots));
    }

    /// Publishes the ACKs and NAKs so far. The caller must then notify the sender.
    #[inline]
    pub fn publish(&self) {
        let answered = &self.area.tickets_answered.0;
        if answered.load(Relaxed) != self.tickets_answered {
            // Pairs with the acquire in `Outbox::settle_ticket`, so the sender reads the verdicts,
            // and reuses its buffers, only after our copies have ended.
            answered.store(self.tickets_answered, Release);
        }
        self.area.inbox().acknowledge(self.position());
    }
}
