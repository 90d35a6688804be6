//! This adapter's own inboxes.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use verbring_abi::entry::{HEAD_WORDS, Head, MAX_SGE};
use verbring_abi::inbox::{Envelope, Inbox, Service, opcode, slots_of};
use verbring_abi::ring::Consumer;
use verbring_host::hca::Request;

use super::Node;
use super::link::{Cursors, Peer};
use super::pause::Pause;
use super::segment::TICKET_SLOTS;
use crate::spans::Span;

/// Room for a ticket: a head, an XRC queue's number, a preamble and an element list.
pub type TicketWords = [u64; HEAD_WORDS + 1 + 2 * (1 + MAX_SGE as usize)];

#[derive(Clone, Copy)]
pub enum Message<'a> {
    /// A copy of its head, and its body where it lies. The sender can still change that.
    Carried(Head, Span),
    /// Its payload is in the sender's memory.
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

/// Unless the caller only peeks, it must have the guest's lock too.
pub struct Incoming {
    pub index: usize,
    pub lid: u16,
    /// Absent if the sender died before it could be reached. Its messages still count.
    pub peer: Option<Arc<Peer>>,
    /// The guest has been offered the peer.
    pub offered: bool,
    /// Where the oldest message was at the last tick, if there was one.
    pub waiting_at_tick: Option<u64>,
    pub pause: Pause,
    inbox: Inbox,
    cursors: Cursors,
    tickets: Consumer,
    tickets_answered: u32,
}

impl Incoming {
    pub fn new(own: &Node, index: usize, lid: u16, peer: Option<Arc<Peer>>) -> Self {
        let area = &own.segment.inboxes[index];
        Self {
            index,
            lid,
            peer,
            offered: false,
            waiting_at_tick: None,
            pause: Pause::default(),
            inbox: area.inbox(),
            cursors: Cursors { record: area.owners_cursors(), _guest: None },
            tickets: Consumer::new(area.tickets()),
            tickets_answered: 0,
        }
    }

    #[inline]
    pub fn is_linked(&self) -> bool {
        self.cursors._guest.is_some()
    }

    /// Moves the cursor to the guest, or back.
    pub fn move_cursors(&mut self, own: &Node, guest: Option<Cursors>) {
        let record = own.segment.inboxes[self.index].owners_cursors();
        let new = guest.unwrap_or(Cursors { record, _guest: None });
        new.record.read().set(self.position());
        self.cursors = new;
    }

    #[inline]
    pub fn position(&self) -> u64 {
        self.cursors.record.read().get()
    }

    #[inline]
    pub fn has_mail(&self) -> bool {
        self.inbox.has_message(self.position())
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.pause.remaining().is_some()
    }

    /// Starts fetching the messages that lie a little way on, if they are as long as `head`'s.
    #[inline]
    pub fn read_ahead(&self, head: Head) {
        const DISTANCE: u64 = 8;
        for slot in 0..slots_of(head.body_len).min(DISTANCE) {
            self.inbox.read_ahead(self.position().wrapping_add(DISTANCE + slot));
        }
    }

    /// The next message, which must be given to [`Incoming::answer`] unless it is a datagram.
    #[inline]
    pub fn take<'a>(&mut self, words: &'a mut TicketWords) -> Option<Message<'a>> {
        let position = Some(self.position()).filter(|at| self.inbox.has_message(*at))?;
        let head = self.inbox.head(position);
        let ticket = if head.opcode == opcode::TICKET { self.take_ticket(words) } else { None };
        let body = Span { start: self.inbox.body(position), len: head.body_len.into() };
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
    pub fn answer(&mut self, own: &Node, message: Message, verdict: u8) {
        let (position, head) = (self.position(), message.head());
        let slots = match message {
            Message::Ticket(_) => {
                let verdicts = &own.segment.inboxes[self.index].verdicts;
                verdicts[self.tickets_answered as usize % TICKET_SLOTS].store(verdict, Relaxed);
                self.tickets_answered = self.tickets_answered.wrapping_add(1);
                slots_of(0)
            }
            Message::Carried(..) => {
                let awaited = head.opcode != opcode::FAULT_NOTICE
                    && Envelope::of(head).service != Service::Datagram;
                if verdict != 0 && awaited {
                    self.inbox.refuse(position, head, verdict);
                }
                slots_of(head.body_len)
            }
        };
        self.cursors.record.read().set(position.wrapping_add(slots));
    }

    /// Lets the sender see the answers. It must be notified afterwards.
    #[inline]
    pub fn publish(&self, own: &Node) {
        let answered = &own.segment.inboxes[self.index].tickets_answered;
        if answered.load(Relaxed) != self.tickets_answered {
            // Pairs with the acquire in `Outbox::settle_ticket`.
            answered.store(self.tickets_answered, Release);
        }
        self.inbox.acknowledge(self.position());
    }
}
