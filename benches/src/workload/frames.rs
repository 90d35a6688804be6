//! A stream of short Ethernet frames from one subject to another.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use verbring_abi::verbs::qp_attr_mask::{PORT, STATE};
use verbring_abi::verbs::{ibv_qp_attr, ibv_sge, qp_state, wr_opcode};

use super::connection::capacity;
use super::expect;
use super::payload::Words;
use crate::protocol::{FRAME_RING, Outcome, POLL};
use crate::verbs::{Sends, Verbs};

/// A frame's length in 64-bit words, which is one cache line. It begins with the two MAC addresses.
const WORDS: u64 = 8;
/// The index of the word that holds a frame's sequence number.
const NUMBER: usize = 2;
/// Set in the number of a job's last frame.
const LAST: u64 = 1 << 63;

/// One end of the stream. It only sends or only receives, so it needs just one ring of slots.
pub struct Station<V: Verbs> {
    /// Its MAC address, as the low six bytes of a word in memory.
    pub address: u64,
    qp: V::Qp,
    cq: V::Cq,
    slots: Words<V>,
    request: Sends,
    posted: u64,
    completed: u64,
    verbs: V,
}

impl<V: Verbs> Station<V> {
    pub fn new(verbs: V) -> Result<Self> {
        let gid = verbs.query_gid(1, 0)?.gid.raw;
        let mac = [gid[8] ^ 2, gid[9], gid[10], gid[13], gid[14], gid[15]];
        let cq = verbs.create_cq(FRAME_RING as u32)?;
        let mut qp = verbs.create_raw_qp(&cq, capacity(FRAME_RING, FRAME_RING), mac)?;
        for (qp_state, mask) in [(qp_state::INIT, PORT), (qp_state::RTR, 0), (qp_state::RTS, 0)] {
            let attr = ibv_qp_attr { qp_state, port_num: 1, ..ibv_qp_attr::default() };
            verbs.modify_qp(&mut qp, &attr, STATE | mask)?;
        }
        let slots = Words::new(&verbs, FRAME_RING * WORDS)?;
        let request = Sends::new(1, wr_opcode::SEND, 8 * WORDS as u32, slots.region);
        let [a, b, c, d, e, f] = mac;
        let address = u64::from_le_bytes([a, b, c, d, e, f, 0, 0]);
        Ok(Self { address, qp, cq, slots, request, posted: 0, completed: 0, verbs })
    }

    /// Makes this station the receiver, by posting a receive for every slot.
    pub fn listen(&mut self) -> Result<()> {
        (0..FRAME_RING).try_for_each(|_| self.post_receive())
    }

    /// Makes this station the sender, by writing the MAC addresses into every slot.
    pub fn aim_at(&mut self, address: u64) {
        for number in 0..FRAME_RING {
            let frame = self.slots.at(first_word(number), WORDS);
            frame[0].store(address | self.address << 48, Relaxed);
            frame[1].store(self.address >> 16, Relaxed);
        }
    }

    /// Keeps the send queue full for `duration`.
    pub fn stream(&mut self, duration: Duration) -> Result<Outcome> {
        let mut completions = [V::Completion::default(); POLL];
        let first = self.posted;
        let start = Instant::now();
        let mut has_ended = false;
        while !has_ended || self.completed < self.posted {
            while !has_ended && self.posted - self.completed < FRAME_RING {
                has_ended =
                    self.posted % FRAME_RING == FRAME_RING - 1 && start.elapsed() > duration;
                self.send(has_ended)?;
            }
            let count = self.verbs.poll(&mut self.cq, &mut completions).context("cannot poll")?;
            for wc in completions[..count].iter().map(V::wc) {
                expect(wc, self.completed)?;
                self.completed += 1;
            }
        }
        Ok(Outcome::new(self.posted - first, start.elapsed()))
    }

    /// Receives until the end of the other's stream. Every frame must come, and in order.
    pub fn sink(&mut self) -> Result<Outcome> {
        let mut completions = [V::Completion::default(); POLL];
        let first = self.completed;
        let start = Instant::now();
        let mut has_ended = false;
        while !has_ended {
            let count = self.verbs.poll(&mut self.cq, &mut completions).context("cannot poll")?;
            for wc in completions[..count].iter().map(V::wc) {
                let due = self.completed;
                expect(wc, due)?;
                let number = self.slots.at(first_word(due), WORDS)[NUMBER].load(Relaxed);
                ensure!(number & !LAST == due, "frame {due} was lost");
                has_ended = number & LAST != 0;
                self.completed += 1;
                self.post_receive()?;
            }
        }
        Ok(Outcome::new(self.completed - first, start.elapsed()))
    }

    fn send(&mut self, is_last: bool) -> Result<()> {
        let number = self.posted;
        let marked = if is_last { number | LAST } else { number };
        self.slots.at(first_word(number), WORDS)[NUMBER].store(marked, Relaxed);
        self.request.address(|| (number, self.slots.address(first_word(number)), 0));
        self.posted += 1;
        self.verbs.post_send(&mut self.qp, &self.request).context("cannot post a frame")
    }

    fn post_receive(&mut self) -> Result<()> {
        let number = self.posted;
        let addr = self.slots.address(first_word(number));
        let sge = ibv_sge { addr, length: 8 * WORDS as u32, lkey: self.slots.region.lkey };
        self.posted += 1;
        self.verbs.post_recv(&mut self.qp, number, sge).context("cannot post a receive")
    }
}

fn first_word(number: u64) -> u64 {
    number % FRAME_RING * WORDS
}
