//! Ordered messages between one rank and all others: a queue pair for each, and one completion queue.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use verbring_abi::verbs::{ibv_sge, wr_opcode};

use super::connection::{capacity, connect};
use super::expect;
use super::payload::Words;
use crate::protocol::{POLL, TX_DEPTH};
use crate::verbs::{Port, Sends, Verbs};

/// A `wr_id` has the index of its queue from this bit up, and its sequence number in that queue in
/// the bits below.
const QUEUE_SHIFT: u32 = 48;

/// The sends to a peer, or the receives from it. Each has [`TX_DEPTH`] slots.
#[derive(Clone, Default)]
struct Queue {
    posted: u64,
    completed: u64,
}

pub struct Mesh<V: Verbs> {
    pub rank: u64,
    /// Sent as the first word of every message. Receiving a message with a lower header lowers this
    /// one, so the minimum spreads to all ranks. They use it to agree on the last step.
    pub header: u64,
    /// A queue pair and its number for each rank. The one at this rank's own index stays
    /// unconnected.
    qps: Vec<(V::Qp, u32)>,
    /// The sends to rank `n` are at index `2 * n`, and the receives from it at `2 * n + 1`.
    queues: Vec<Queue>,
    /// The bytes that arrived in each slot.
    lengths: Vec<u32>,
    cq: V::Cq,
    memory: Words<V>,
    slot_words: u64,
    request: Sends,
    /// Whether to yield after an empty poll, as MPI does when ranks outnumber cores.
    yields: bool,
    port: Port,
    verbs: V,
}

impl<V: Verbs> Mesh<V> {
    /// Makes room for messages of up to `longest` words.
    pub fn new(verbs: V, rank: u64, ranks: u64, longest: u64, yields: bool) -> Result<Self> {
        let slots = 2 * ranks * TX_DEPTH;
        let slot_words = (1 + longest).next_multiple_of(8);
        let cq = verbs.create_cq(slots as u32)?;
        let memory = Words::new(&verbs, slots * slot_words)?;
        let qps = (0..ranks).map(|_| verbs.create_qp(&cq, capacity(TX_DEPTH, TX_DEPTH)));
        Ok(Self {
            rank,
            header: u64::MAX,
            qps: qps.collect::<Result<_>>()?,
            queues: vec![Queue::default(); 2 * ranks as usize],
            lengths: vec![0; slots as usize],
            request: Sends::new(1, wr_opcode::SEND, 0, memory.region),
            port: Port::find(&verbs)?,
            cq,
            memory,
            slot_words,
            yields,
            verbs,
        })
    }

    pub fn ranks(&self) -> u64 {
        self.qps.len() as u64
    }

    /// The LID, followed by the number of the queue pair for each rank.
    pub fn address(&self) -> Vec<u64> {
        let numbers = self.qps.iter().map(|(_, number)| u64::from(*number));
        [self.port.address.dlid.into()].into_iter().chain(numbers).collect()
    }

    pub fn connect(&mut self, peer: u64, lid: u16, number: u32) -> Result<()> {
        let (qp, _) = self.qps.get_mut(peer as usize).context("there is no such rank")?;
        connect(&self.verbs, qp, self.port.at(lid), number)?;
        (0..TX_DEPTH).try_for_each(|_| self.post_receive(peer))
    }

    /// Posts a message of `len` words, each of which `word` computes from its index.
    pub fn send(&mut self, to: u64, len: u64, word: impl Fn(u64) -> u64) -> Result<()> {
        let queue = 2 * to as usize;
        self.poll_until(|queues| queues[queue].posted - queues[queue].completed < TX_DEPTH)?;
        let (wr_id, first) = self.take_slot(queue);
        let words = std::iter::once(self.header).chain((0..len).map(word));
        for (place, word) in self.memory.at(first, 1 + len).iter().zip(words) {
            place.store(word, Relaxed);
        }
        self.request.resize(8 * (1 + len) as u32);
        self.request.address(|| (wr_id, self.memory.address(first), 0));
        let (qp, _) = &mut self.qps[to as usize];
        self.verbs.post_send(qp, &self.request).context("cannot post a send")
    }

    /// Waits for the next message from rank `from`, which must have `len` words. Calls `read` with
    /// the index and the value of each word.
    pub fn receive(&mut self, from: u64, len: u64, mut read: impl FnMut(u64, u64)) -> Result<()> {
        let queue = 2 * from as usize + 1;
        // A new receive is posted whenever a message is read, so the oldest unread one is always
        // `TX_DEPTH` before the next to be posted.
        let oldest = self.queues[queue].posted.checked_sub(TX_DEPTH).context("no connection")?;
        self.poll_until(|queues| queues[queue].completed > oldest)?;
        let slot = slot_of(queue, oldest);
        let bytes = self.lengths[slot as usize];
        ensure!(u64::from(bytes) == 8 * (1 + len), "a message from rank {from} has {bytes} bytes");
        let words = self.memory.at(slot * self.slot_words, 1 + len);
        self.header = self.header.min(words[0].load(Relaxed));
        (0..).zip(&words[1..]).for_each(|(index, word)| read(index, word.load(Relaxed)));
        self.post_receive(from)
    }

    /// Waits until every send has completed.
    pub fn flush(&mut self) -> Result<()> {
        self.poll_until(|queues| queues.iter().step_by(2).all(|q| q.posted == q.completed))
    }

    fn post_receive(&mut self, peer: u64) -> Result<()> {
        let (wr_id, first) = self.take_slot(2 * peer as usize + 1);
        let addr = self.memory.address(first);
        let sge =
            ibv_sge { addr, length: 8 * self.slot_words as u32, lkey: self.memory.region.lkey };
        let (qp, _) = &mut self.qps[peer as usize];
        self.verbs.post_recv(qp, wr_id, sge).context("cannot post a receive")
    }

    /// Takes a queue's next slot. Returns the request's `wr_id`, and the index of the slot's first
    /// word in `memory`.
    fn take_slot(&mut self, queue: usize) -> (u64, u64) {
        let number = self.queues[queue].posted;
        self.queues[queue].posted += 1;
        (identifier(queue, number), slot_of(queue, number) * self.slot_words)
    }

    fn poll_until(&mut self, done: impl Fn(&[Queue]) -> bool) -> Result<()> {
        while !done(&self.queues) {
            let mut completions = [V::Completion::default(); POLL];
            let count = self.verbs.poll(&mut self.cq, &mut completions).context("cannot poll")?;
            for wc in completions[..count].iter().map(V::wc) {
                let queue = (wc.wr_id >> QUEUE_SHIFT) as usize % self.queues.len();
                let number = self.queues[queue].completed;
                expect(wc, identifier(queue, number))?;
                self.lengths[slot_of(queue, number) as usize] = wc.byte_len;
                self.queues[queue].completed += 1;
            }
            if count == 0 && self.yields {
                std::thread::yield_now();
            }
        }
        Ok(())
    }
}

fn identifier(queue: usize, number: u64) -> u64 {
    (queue as u64) << QUEUE_SHIFT | number
}

fn slot_of(queue: usize, number: u64) -> u64 {
    queue as u64 * TX_DEPTH + number % TX_DEPTH
}
