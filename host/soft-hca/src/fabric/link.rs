//! Messages between adapters: one single-producer inbox for each ordered pair.
//!
//! The receiver answers in place, with a count of handled messages and a verdict for those that
//! failed. So an answer never needs room, and two full inboxes cannot block each other.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use verbring_abi::entry::{HEAD_WORDS, Head};
use verbring_abi::ring::{Consumer, Producer, slots_for};
use verbring_abi::verbs::ibv_grh;
use verbring_host::hca::Request;
use zerocopy::IntoBytes;

use super::segment::{INBOX_SLOTS, Inbox, MAX_PEERS};
use super::{Claim, Node};
use crate::Lock;
use crate::attributes::MAX_DATAGRAM;

const PREFETCH: u32 = 8;
/// How long datagrams wait for a peer to make room. After that they are dropped, as on a wire.
const DATAGRAM_PATIENCE: Duration = Duration::from_millis(250);

/// The longest body of a message, which is a datagram's.
const MAX_BODY: usize = size_of::<ibv_grh>() + MAX_DATAGRAM as usize;

/// Room for the words of one message.
pub type Words = [u64; HEAD_WORDS + MAX_BODY / 8];

/// Another adapter, and the way to it.
pub struct Peer {
    pub node: Node,
    pub outbox: Lock<Outbox>,
    inbox: usize,
}

/// Who awaits the verdict on a message. By default nobody does.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Sender {
    pub qp: u32,
    pub attempt: u32,
}

pub struct Outbox {
    ring: Producer,
    free_slots: u32,
    answered: u32,
    unanswered: VecDeque<(Sender, u32)>,
    /// Queue pairs that found the inbox full.
    blocked: Vec<u32>,
    /// When a datagram first found it full, unless half of it has been free since.
    full_since: Option<Instant>,
    words: Box<Words>,
}

impl Peer {
    /// Claims one of the inboxes of `node`.
    pub fn new(own: &Node, node: Node) -> io::Result<Self> {
        let mut owners = node.segment.inbox_owners.iter();
        let inbox =
            owners.position(|o| o.compare_exchange(0, own.identity, Acquire, Relaxed).is_ok());
        node.segment.header.changes.fetch_add(1, Release);
        node.wake();
        let inbox = inbox.ok_or_else(|| {
            io::Error::other(format!("it has reached its limit, peers={MAX_PEERS}"))
        })?;
        let outbox = Lock::new(Outbox {
            ring: Producer::new(node.segment.inboxes[inbox].ring()),
            free_slots: INBOX_SLOTS as u32,
            answered: 0,
            unanswered: VecDeque::new(),
            blocked: Vec::new(),
            full_since: None,
            words: Box::new([0; _]),
        });
        Ok(Self { node, outbox, inbox })
    }

    fn inbox(&self) -> &Inbox {
        &self.node.segment.inboxes[self.inbox]
    }

    /// Announces copies to or from the peer's memory.
    #[inline]
    pub fn claim(&self) -> Option<Claim<'_>> {
        Claim::take(&self.node.segment.claims[self.inbox])
    }

    /// Whether any message is unanswered, and whether an answer is waiting.
    pub fn expectations(&self) -> (bool, bool) {
        let outbox = self.outbox.lock();
        (!outbox.unanswered.is_empty(), self.inbox().handled.load(Relaxed) != outbox.answered)
    }

    /// Moves the new verdicts to `verdicts`, and if there are any the blocked queue pairs to
    /// `unblocked`. A dead peer answers all that is left with `last_word`.
    pub fn collect(
        &self,
        last_word: u8,
        verdicts: &mut Vec<(Sender, u8)>,
        unblocked: &mut Vec<u32>,
    ) {
        let mut outbox = self.outbox.lock();
        if outbox.unanswered.is_empty() {
            return;
        }
        // In this order, so that what the peer answered before it died still counts.
        let dead = self.node.dead.load(Relaxed);
        // Pairs with the release in `Incoming::publish`: verdicts are written, and slots read.
        let mut fresh = self.inbox().handled.load(Acquire).wrapping_sub(outbox.answered);
        while fresh > 0 || dead {
            let Some((sender, slots)) = outbox.unanswered.pop_front() else { break };
            let place = &self.inbox().verdicts[outbox.answered as usize % INBOX_SLOTS];
            let verdict = if fresh == 0 { last_word } else { place.load(Relaxed) };
            if verdict != 0 {
                place.store(0, Relaxed);
            }
            verdicts.push((sender, verdict));
            outbox.answered = outbox.answered.wrapping_add(u32::from(fresh > 0));
            outbox.free_slots += slots;
            fresh = fresh.saturating_sub(1);
        }
        if !verdicts.is_empty() {
            unblocked.append(&mut outbox.blocked);
        }
        if outbox.free_slots >= INBOX_SLOTS as u32 / 2 {
            outbox.full_since = None;
        }
    }
}

impl Outbox {
    /// Sends a message whose body `write` fills in, if there is room and that succeeds. The peer
    /// must be woken afterwards.
    #[inline(always)]
    #[must_use]
    pub fn push(
        &mut self,
        sender: Sender,
        head: Head,
        write: impl FnOnce(&mut [u8]) -> bool,
    ) -> bool {
        let slots = slots_for(head.extra_words());
        let Some(left) = self.free_slots.checked_sub(slots) else { return false };
        let words = &mut *self.words;
        words[..HEAD_WORDS].copy_from_slice(&head.to_words());
        if !write(&mut words[HEAD_WORDS..].as_mut_bytes()[..head.body_len.into()]) {
            return false;
        }
        let (first, extra) = words.split_first_chunk().expect("a message has a first slot");
        self.ring.push(*first, &extra[..head.extra_words()]);
        self.ring.prefetch(PREFETCH);
        self.free_slots = left;
        self.unanswered.push_back((sender, slots));
        true
    }

    /// Has a queue pair resumed when there is room again.
    pub fn wait_for_room(&mut self, qp: u32) {
        if !self.blocked.contains(&qp) {
            self.blocked.push(qp);
        }
    }

    /// For a datagram that found no room: whether it is to be dropped.
    pub fn drops_datagrams(&mut self) -> bool {
        self.full_since.get_or_insert_with(Instant::now).elapsed() > DATAGRAM_PATIENCE
    }

    /// Moves the blocked queue pairs to `unblocked` if datagrams have waited long enough.
    pub fn give_up_waiting(&mut self, unblocked: &mut Vec<u32>) {
        if self.full_since.is_some() && self.drops_datagrams() {
            unblocked.append(&mut self.blocked);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.unanswered.is_empty()
    }
}

/// One of this adapter's own inboxes.
pub struct Incoming {
    pub index: usize,
    pub lid: u16,
    /// Absent if the sender died before it could be reached. Its messages still count.
    pub peer: Option<Arc<Peer>>,
    ring: Consumer,
    handled: u32,
}

impl Incoming {
    pub fn new(own: &Node, index: usize, lid: u16, peer: Option<Arc<Peer>>) -> Self {
        Self {
            index,
            lid,
            peer,
            ring: Consumer::new(own.segment.inboxes[index].ring()),
            handled: 0,
        }
    }

    #[inline]
    pub fn has_mail(&self) -> bool {
        self.ring.peek().is_some()
    }

    /// Copies the next message into `words`. It must be given to [`Incoming::answer`].
    #[inline]
    pub fn take<'a>(&mut self, words: &'a mut Words) -> Option<Request<'a>> {
        let first @ [a, b, c, d, ..] = self.ring.peek()?;
        let mut head = Head::from_words([a, b, c, d]);
        head.body_len = head.body_len.min(MAX_BODY as u16);
        words[..8].copy_from_slice(&first);
        words[0] = head.to_words()[0];
        self.ring.advance(&mut words[8..][..head.extra_words()]);
        Request::first_in(words)
    }

    #[inline]
    pub fn answer(&mut self, own: &Node, verdict: u8) {
        if verdict != 0 {
            let verdicts = &own.segment.inboxes[self.index].verdicts;
            verdicts[self.handled as usize % INBOX_SLOTS].store(verdict, Relaxed);
        }
        self.handled = self.handled.wrapping_add(1);
    }

    /// Lets the sender see the answers. It must be woken afterwards.
    pub fn publish(&self, own: &Node) {
        // Pairs with the acquire in `Peer::collect`.
        own.segment.inboxes[self.index].handled.store(self.handled, Release);
    }
}
