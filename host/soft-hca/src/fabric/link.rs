//! The sending side of the link to another adapter: this adapter's inbox in the peer's segment, and
//! the messages that await their ACKs.
//!
//! On the direct path both guests can write the whole inbox, so nothing in it may grant access to
//! memory. A message whose payload stays in the sender's memory therefore goes as a *ticket*: its
//! SGEs lie in a separate ring that only the hosts map, and so does its ACK or NAK.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use verbring_abi::Held;
use verbring_abi::direct::LinkRecord;
use verbring_abi::entry::Head;
use verbring_abi::inbox::{Envelope, INBOX_SLOTS, Inbox, MAX_PAYLOAD, Service, opcode, slots_of};
use verbring_abi::ring::Producer;
use verbring_host::hca::Request;

use super::segment::{InboxArea, MAX_PEERS, TICKET_SLOTS};
use super::{Claim, Node};
use crate::Lock;
use crate::copying::Fault;
use crate::spans::{Payload, Span, Target};

/// How long datagrams wait for a peer to make room. After that they are dropped, as on a wire.
const DATAGRAM_PATIENCE: Duration = Duration::from_millis(250);
/// How long a polling guest is given to take a message, before its host is woken.
const GUEST_PATIENCE: Duration = Duration::from_micros(200);

/// The most inbox slots to prefetch after writing a message, for the messages that follow.
const PREFETCHED_SLOTS: u64 = 4;

/// Another adapter, and our outbox to it.
pub struct Peer {
    pub node: Node,
    /// Identifies the peer within this process. It is never zero and never reused.
    pub number: u32,
    pub outbox: Lock<Outbox>,
    /// Which of its inboxes is ours.
    pub index: usize,
    /// Whether our guest has mapped the inboxes of both directions, for the direct path.
    linked: AtomicBool,
    /// The queue pairs on which our guest may send to this peer directly.
    pub sharers: Mutex<BTreeSet<u32>>,
}

/// The acknowledgement of one message.
#[derive(Clone, Copy)]
pub struct Ack {
    pub qp: u32,
    pub position: u64,
    pub verdict: u8,
    pub for_ticket: bool,
}

/// The producer's side of our inbox in a peer. A message is *settled* once its ACK or NAK has been
/// processed, which frees its slots. Any use that changes the indices also needs the guest's lock.
pub struct Outbox {
    inbox: Held<Inbox>,
    /// The indices. They lie in guest memory while the peer is linked, and otherwise in its segment.
    cursors: Held<LinkRecord>,
    tickets: Producer,
    free_ticket_slots: u32,
    tickets_settled: u32,
    /// The unsettled tickets, oldest first, each with the number of ticket slots that it takes.
    open_tickets: VecDeque<(Ack, u32)>,
    /// The inbox's acknowledged position when the host last processed it.
    seen: u64,
    /// The peer has died or broken the protocol, so nothing more is sent or settled.
    pub lost: bool,
    /// Queue pairs that wait for acknowledgements, or for the room that they bring.
    blocked: Vec<u32>,
    /// When a datagram first found the inbox full. Cleared whenever half of the inbox is free.
    full_since: Option<Instant>,
    /// For `is_stale`: the acknowledged position, and when it was first seen.
    stale: Option<(u64, Instant)>,
    /// The settled position at the last tick, if ACKs were unprocessed then.
    behind_at_tick: Option<u64>,
}

impl Peer {
    /// Claims one of the inboxes of `node`.
    pub fn new(own: &Node, node: Node) -> io::Result<Self> {
        static NUMBERS: AtomicU32 = AtomicU32::new(1);
        let mut owners = node.segment.inbox_owners.iter();
        let index =
            owners.position(|o| o.compare_exchange(0, own.identity, Acquire, Relaxed).is_ok());
        node.segment.header.changes.fetch_add(1, Release);
        node.wake();
        let full = || io::Error::other(format!("it has reached its limit, peers={MAX_PEERS}"));
        let index = index.ok_or_else(full)?;
        let area = node.segment.inbox_area(index);
        let outbox = Lock::new(Outbox {
            inbox: area.map(InboxArea::inbox),
            cursors: area.map(InboxArea::senders_cursors),
            tickets: Producer::new(area.map(InboxArea::tickets)),
            free_ticket_slots: TICKET_SLOTS as u32,
            tickets_settled: 0,
            open_tickets: VecDeque::new(),
            seen: 0,
            lost: false,
            blocked: Vec::new(),
            full_since: None,
            stale: None,
            behind_at_tick: None,
        });
        let number = NUMBERS.fetch_add(1, Relaxed);
        let linked = AtomicBool::new(false);
        Ok(Self { node, number, outbox, index, linked, sharers: Mutex::default() })
    }

    fn area(&self) -> &InboxArea {
        &self.node.segment.inboxes[self.index]
    }

    #[inline]
    pub fn is_linked(&self) -> bool {
        self.linked.load(Relaxed)
    }

    /// Takes a claim, which is needed to copy to or from the peer's memory.
    #[inline]
    pub fn claim(&self) -> Option<Claim<'_>> {
        Claim::take(&self.node.segment.claims[self.index])
    }

    /// Whether its guest polls for the queue pairs of `classes`.
    #[inline]
    pub fn polls(&self, classes: u64) -> bool {
        self.area().inbox().hint() & classes == classes
    }

    /// Call this after writing messages or ACKs for queue pairs of `classes`. It wakes the peer's
    /// host, unless the peer's guest polls for all those classes and `urgent` is false.
    #[inline]
    pub fn notify(&self, classes: u64, urgent: bool) {
        match self.area().inbox().hint_after_news() {
            0 => self.node.wake_after_fence(),
            hint if urgent || hint & classes != classes => self.node.urge(),
            _ => {}
        }
    }

    /// Moves the producer's indices into guest memory, or with `None` back into the segment.
    pub fn move_cursors(&self, guest: Option<Held<LinkRecord>>) {
        let mut outbox = self.outbox.lock();
        self.linked.store(guest.is_some(), Relaxed);
        let area = self.node.segment.inbox_area(self.index);
        let new = guest.unwrap_or_else(|| area.map(InboxArea::senders_cursors));
        for field in
            [LinkRecord::written, LinkRecord::settled, LinkRecord::awaited, LinkRecord::blocked]
        {
            field(&new).set(field(&outbox.cursors).get());
        }
        outbox.cursors = new;
    }

    /// Whether the host should call [`Peer::collect`]. With `all`, this includes the ACKs that are
    /// normally left to the guest.
    #[inline]
    pub fn has_acks(&self, all: bool) -> bool {
        let outbox = self.outbox.lock();
        if outbox.lost || self.node.dead.load(Relaxed) {
            !outbox.lost
        } else if !outbox.blocked.is_empty() && outbox.inbox.acknowledged() != outbox.seen {
            true
        } else {
            (all || !self.is_linked()) && outbox.has_fresh_acks()
        }
    }

    /// Appends the new ACKs and NAKs to `acks`, and the queue pairs that were waiting for them to
    /// `unblocked`. Returns true only from the call that finds the peer lost.
    pub fn collect(&self, acks: &mut Vec<Ack>, unblocked: &mut Vec<u32>) -> bool {
        let mut outbox = self.outbox.lock();
        // Read `dead` before the ACKs, so that those which the peer wrote before it died count.
        let dead = self.node.dead.load(Relaxed);
        if outbox.lost || (outbox.is_idle() && outbox.blocked.is_empty() && !dead) {
            return false;
        }
        let sound = outbox.settle(self.area(), acks).is_some();
        if !sound {
            tracing::warn!(self.node.lid, "giving up a peer whose acknowledgements are impossible");
        }
        outbox.lost = dead || !sound;
        unblocked.append(&mut outbox.blocked);
        if outbox.cursors.blocked().take() {
            unblocked.extend(&*self.sharers.lock());
        }
        if outbox.room() >= INBOX_SLOTS / 2 {
            outbox.full_since = None;
        }
        outbox.lost
    }
}

impl Outbox {
    fn unsettled(&self) -> u64 {
        let record = &self.cursors;
        record.written().get().wrapping_sub(record.settled().get())
    }

    #[inline(always)]
    fn room(&self) -> u64 {
        INBOX_SLOTS.saturating_sub(self.unsettled())
    }

    pub fn is_idle(&self) -> bool {
        self.lost || self.unsettled() == 0
    }

    pub fn has_fresh_acks(&self) -> bool {
        !self.is_idle() && self.inbox.acknowledged() != self.settled()
    }

    /// Whether the last call found unprocessed ACKs and the guest has processed none since. Call it
    /// once a tick.
    pub fn has_old_acks(&mut self) -> bool {
        let behind = self.has_fresh_acks().then(|| self.settled());
        behind == std::mem::replace(&mut self.behind_at_tick, behind) && behind.is_some()
    }

    fn settled(&self) -> u64 {
        self.cursors.settled().get()
    }

    /// Whether some request or program waits for an acknowledgement.
    pub fn is_awaiting(&self) -> bool {
        let record = &self.cursors;
        !self.is_idle() && (record.awaited().get() > self.settled() || record.blocked().is_set())
    }

    /// Whether any queue pairs are blocked until the host resumes them.
    pub fn has_blocked(&self) -> bool {
        !self.blocked.is_empty()
    }

    /// Whether calls to this have seen the same acknowledged position for `GUEST_PATIENCE`.
    pub fn is_stale(&mut self, now: Instant) -> bool {
        let acknowledged = self.inbox.acknowledged();
        let known = self.stale.filter(|(seen, _)| *seen == acknowledged);
        now > self.stale.insert(known.unwrap_or((acknowledged, now))).1 + GUEST_PATIENCE
    }

    /// Makes an `Ack` for each newly acknowledged message, by reading its head back from the
    /// inbox. Returns `None` if the indices or the heads are inconsistent.
    fn settle(&mut self, area: &InboxArea, acks: &mut Vec<Ack>) -> Option<()> {
        self.seen = self.inbox.acknowledged();
        let mut fresh = self.seen.wrapping_sub(self.settled());
        if fresh > self.unsettled() || self.unsettled() > INBOX_SLOTS {
            return None;
        }
        while fresh > 0 {
            let position = self.seen.wrapping_sub(fresh);
            let head = self.inbox.head(position);
            fresh = fresh.checked_sub(slots_of(head.body_len))?;
            let Envelope { from: qp, service, .. } = Envelope::of(head);
            let ack = Ack { qp, position, verdict: 0, for_ticket: false };
            match head.opcode {
                opcode::TICKET => acks.push(self.settle_ticket(area)?),
                opcode::NAK => acks.push(Ack { verdict: head.flags, ..ack }),
                opcode::FAULT_NOTICE => {}
                _ if service == Service::Datagram => {}
                _ => acks.push(ack),
            }
        }
        self.cursors.settled().set(self.seen);
        Some(())
    }

    fn settle_ticket(&mut self, area: &InboxArea) -> Option<Ack> {
        // Pairs with the release in `Incoming::publish`. A guest can forge the inbox's ACK, so only
        // this counter proves that the peer has finished copying from our memory.
        if area.tickets_answered.0.load(Acquire) == self.tickets_settled {
            return None;
        }
        let (ack, slots) = self.open_tickets.pop_front()?;
        let verdict = area.verdicts[self.tickets_settled as usize % TICKET_SLOTS].load(Relaxed);
        self.tickets_settled = self.tickets_settled.wrapping_add(1);
        self.free_ticket_slots += slots;
        Some(Ack { verdict, ..ack })
    }

    /// Sends a message whose body is `prefix` and then `payload`. Returns its position, or `None`
    /// if there is no room. [`Peer::notify`] must follow.
    ///
    /// The body must be no longer than an XRC SRQ number and `MAX_PAYLOAD` together.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn push(
        &mut self,
        head: Head,
        prefix: &[u8],
        payload: Payload,
    ) -> Result<Option<u64>, Fault> {
        let head = Head { body_len: (prefix.len() + payload.len() as usize) as u16, ..head };
        let record = &self.cursors;
        let room = self.room();
        // The guest may have freed this room by settling ACKs itself, unseen by `collect`.
        if room >= INBOX_SLOTS / 2 {
            self.full_since = None;
        }
        let Some(room) = room.checked_sub(slots_of(head.body_len)) else { return Ok(None) };
        let position = record.written().get();
        let body = self.inbox.body(position);
        debug_assert!(usize::from(head.body_len) <= size_of::<u64>() + MAX_PAYLOAD);
        // SAFETY: `self.inbox` keeps the segment mapped, and the targets do
        // not outlive this call. Every position has room for the longest body that is allowed.
        // Callers stay within that by `MAX_INLINE`, `MAX_PAYLOAD`, `MAX_DATAGRAM` or `MAX_FRAME`.
        unsafe {
            Target::from_raw(body, prefix.len()).fill_from(Span::of(prefix));
            payload.copy_into(Target::from_raw(body.add(prefix.len()), payload.len() as usize))?;
        }
        let next = self.inbox.publish(position, head);
        // The next messages are likely to be as long as this one.
        for ahead in 0..slots_of(head.body_len).min(PREFETCHED_SLOTS) {
            self.inbox.prefetch(next.wrapping_add(ahead), room.saturating_sub(ahead));
        }
        record.written().set(next);
        if Envelope::of(head).service != Service::Datagram {
            record.awaited().set(next);
        }
        Ok(Some(position))
    }

    /// Like `Outbox::push`, for a ticket. A placeholder in the inbox keeps it in order with the
    /// other messages.
    pub fn push_ticket(&mut self, message: Request) -> Option<u64> {
        let head = message.head();
        let left = self.free_ticket_slots.checked_sub(head.slots()).filter(|_| self.room() > 0)?;
        let (first, extra) = message.words().split_first_chunk()?;
        self.tickets.push(*first, extra);
        self.free_ticket_slots = left;
        let Head { wr_id, flags, .. } = head;
        let stand_in = Head { opcode: opcode::TICKET, wr_id, flags, ..Head::default() };
        // Room was checked above, so this fails only if the guest has corrupted the indices. The
        // peer is then given up anyway.
        let position = self.push(stand_in, &[], Payload::EMPTY).ok()??;
        let ack = Ack { qp: Envelope::of(head).from, position, verdict: 0, for_ticket: true };
        self.open_tickets.push_back((ack, head.slots()));
        Some(position)
    }

    /// Arranges for the queue pair to be resumed when new ACKs arrive.
    pub fn wait_for_acks(&mut self, qp: u32) {
        self.seen = self.settled();
        self.cursors.blocked().set(true);
        if !self.blocked.contains(&qp) {
            self.blocked.push(qp);
        }
    }

    /// Whether a datagram that found the inbox full has waited long enough to be dropped. The first
    /// call starts the clock.
    pub fn drops_datagrams(&mut self) -> bool {
        self.full_since.get_or_insert_with(Instant::now).elapsed() > DATAGRAM_PATIENCE
    }

    /// Moves the blocked queue pairs to `unblocked` if datagrams have waited long enough.
    pub fn give_up_waiting(&mut self, unblocked: &mut Vec<u32>) {
        if self.full_since.is_some() && self.drops_datagrams() {
            unblocked.append(&mut self.blocked);
        }
    }
}

#[test]
fn room_that_the_guest_has_made_renews_the_patience_of_datagrams() {
    let (fabric, own) = super::Fabric::join().unwrap();
    let (_other_fabric, other) = super::Fabric::join().unwrap();
    let peer = fabric.peer(&own, other.lid).unwrap();
    let mut outbox = peer.outbox.lock();
    let fill = |outbox: &mut Outbox| {
        while outbox.push(Head::default(), &[], Payload::EMPTY).unwrap().is_some() {}
    };
    fill(&mut outbox);
    outbox.full_since = Some(Instant::now() - 2 * DATAGRAM_PATIENCE);
    assert!(outbox.drops_datagrams());

    // The guest settles acknowledgements without the host.
    outbox.cursors.settled().set(INBOX_SLOTS);
    fill(&mut outbox);
    assert_eq!(outbox.full_since, None);
}
