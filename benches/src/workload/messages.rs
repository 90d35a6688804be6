//! Sends and receives of 8 bytes, within one adapter or between two subjects.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use verbring_abi::verbs::{ibv_sge, ibv_wc, wc_flags, wr_opcode};

use super::connection::{capacity, connect, pair};
use super::expect;
use super::histogram::Histogram;
use super::payload::Payload;
use crate::protocol::{LONE_SENDS, Outcome, POLL, RECEIVES, TX_DEPTH};
use crate::verbs::{Port, Sends, Verbs};

const SIZE: u64 = 8;
/// Set in the `wr_id` of a receive.
const RECEIVE: u64 = 1 << 63;

pub struct Messenger<V: Verbs> {
    sender: V::Qp,
    /// If this is `None`, `sender` also takes the receives.
    receiver: Option<V::Qp>,
    cq: V::Cq,
    payload: Payload<V>,
    /// An ordinary message, and the one with immediate data that ends a job.
    sends: [Sends; 2],
    sent: u64,
    acknowledged: u64,
    received: u64,
    /// The message that ends the job has arrived.
    ended: bool,
    latencies: Histogram,
    verbs: V,
}

type Completions<V> = [<V as Verbs>::Completion; POLL];

/// Does a fixed amount of work. Unlike a wait for a fixed time, it takes longer if another thread
/// uses the core meanwhile, so that shows in the result.
fn compute(thousands: u64) {
    let step = |state: u64, _| std::hint::black_box(state).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    std::hint::black_box((0..1000 * thousands).fold(1, step));
}

impl<V: Verbs> Messenger<V> {
    pub fn to_itself(verbs: V) -> Result<Self> {
        let cq = verbs.create_cq((TX_DEPTH + RECEIVES) as u32)?;
        let caps = [capacity(TX_DEPTH, 1), capacity(1, RECEIVES)];
        let [sender, receiver] = pair(&verbs, Port::find(&verbs)?, &cq, caps)?;
        let mut messenger = Self::new(verbs, cq, sender, Some(receiver))?;
        (0..RECEIVES).try_for_each(|n| messenger.post_receive(n)).map(|()| messenger)
    }

    /// Also returns the number of the queue pair, for the other side to connect to.
    pub fn unconnected(verbs: V) -> Result<(Self, u32)> {
        let cq = verbs.create_cq_with_channel((TX_DEPTH + RECEIVES) as u32)?;
        let (qp, number) = verbs.create_qp(&cq, capacity(TX_DEPTH, RECEIVES))?;
        Ok((Self::new(verbs, cq, qp, None)?, number))
    }

    fn new(verbs: V, cq: V::Cq, sender: V::Qp, receiver: Option<V::Qp>) -> Result<Self> {
        let payload = Payload::new(&verbs, SIZE, RECEIVES * SIZE)?;
        let sends = [wr_opcode::SEND, wr_opcode::SEND_WITH_IMM]
            .map(|opcode| Sends::new(1, opcode, SIZE as u32, payload.region));
        Ok(Self {
            sender,
            receiver,
            cq,
            payload,
            sends,
            sent: 0,
            acknowledged: 0,
            received: 0,
            ended: false,
            latencies: Histogram::default(),
            verbs,
        })
    }

    pub fn connect(&mut self, lid: u16, qp: u32) -> Result<()> {
        self.connect_by(|verbs, own| connect(verbs, own, Port::find(verbs)?.at(lid), qp))
    }

    /// Connects the queue pair by calling `steps`, and then posts the receives.
    pub fn connect_by(&mut self, steps: impl FnOnce(&V, &mut V::Qp) -> Result<()>) -> Result<()> {
        steps(&self.verbs, &mut self.sender)?;
        (0..RECEIVES).try_for_each(|n| self.post_receive(n))
    }

    /// Keeps `TX_DEPTH` sends outstanding for `duration`. A messenger that is connected to itself
    /// also receives them.
    pub fn stream(&mut self, duration: Duration) -> Result<Outcome> {
        let mut completions = [Default::default(); POLL];
        let first = self.sent;
        let start = Instant::now();
        (0..TX_DEPTH).try_for_each(|_| self.send(false))?;
        while start.elapsed() < duration {
            let next_look = self.acknowledged + 2 * TX_DEPTH;
            while self.acknowledged < next_look {
                self.poll(&mut completions, true)?;
            }
        }
        while self.sent - self.acknowledged == TX_DEPTH {
            self.poll(&mut completions, false)?;
        }
        self.send(true)?;
        self.finish(self.sent - first, start, self.receiver.is_some())
    }

    /// Times polls that find nothing.
    pub fn wait(&mut self, duration: Duration) -> Result<Outcome> {
        const POLLS_PER_CLOCK_READING: u64 = 1 << 10;
        let mut completions: Completions<V> = [Default::default(); POLL];
        let mut polls = 0;
        let start = Instant::now();
        while polls == 0 || start.elapsed() < duration {
            for _ in 0..POLLS_PER_CLOCK_READING {
                let found = self.verbs.poll(&mut self.cq, &mut completions)?;
                ensure!(found == 0, "an idle queue has a completion");
            }
            polls += POLLS_PER_CLOCK_READING;
        }
        Ok(Outcome::new(polls, start.elapsed()))
    }

    pub fn sink(&mut self) -> Result<Outcome> {
        let mut completions = [Default::default(); POLL];
        let first = self.received;
        let start = Instant::now();
        while !self.ended {
            self.poll(&mut completions, false)?;
        }
        self.finish(self.received - first, start, true)
    }

    pub fn ping(&mut self, duration: Duration) -> Result<Outcome> {
        let mut completions = [Default::default(); POLL];
        let first = self.sent;
        let start = Instant::now();
        while !self.ended {
            let received = self.received;
            let posted = Instant::now();
            // Make at least three round trips. The first includes the wait for the other side to
            // start, and must not decide the median.
            self.send(posted - start >= duration && self.sent > first + 1)?;
            while self.received == received {
                self.poll(&mut completions, false)?;
            }
            self.latencies.record(posted.elapsed());
        }
        let outcome = self.finish(self.sent - first, start, true)?;
        Ok(Outcome { latency: self.latencies.take(), ..outcome })
    }

    pub fn pong(&mut self, sleeps: bool) -> Result<Outcome> {
        let mut completions = [Default::default(); POLL];
        let first = self.sent;
        let start = Instant::now();
        while !self.ended {
            let received = self.received;
            while self.received == received {
                self.poll(&mut completions, false)?;
                if sleeps && self.received == received {
                    // No wake-up is lost: arming raises the event at once if a completion has
                    // arrived since the poll.
                    self.verbs.sleep(&mut self.cq)?;
                }
            }
            self.send(self.ended)?;
        }
        self.finish(self.sent - first, start, true)
    }

    pub fn send_one_by_one(&mut self) -> Result<Outcome> {
        let mut completions = [Default::default(); POLL];
        let start = Instant::now();
        for left in (0..LONE_SENDS).rev() {
            let posted = Instant::now();
            self.send(left == 0)?;
            while self.acknowledged < self.sent {
                self.poll(&mut completions, false)?;
            }
            self.latencies.record(posted.elapsed());
        }
        let outcome = self.finish(LONE_SENDS, start, false)?;
        Ok(Outcome { latency: self.latencies.take(), ..outcome })
    }

    /// Computes without polling, like a busy MPI rank, until the data of the other side's last send
    /// appears in memory.
    pub fn stay_away(&mut self) -> Result<Outcome> {
        let last = self.received + LONE_SENDS - 1;
        let start = Instant::now();
        while self.payload.check(last, last % RECEIVES, SIZE).is_err() {
            compute(1);
        }
        self.finish(LONE_SENDS, start, true)
    }

    pub fn swap(&mut self, work: u64, duration: Option<Duration>) -> Result<Outcome> {
        let mut completions = [Default::default(); POLL];
        let first = self.sent;
        let received = self.received;
        let start = Instant::now();
        loop {
            compute(work);
            let is_last = duration.is_some_and(|duration| start.elapsed() >= duration);
            self.send(is_last)?;
            let steps = self.sent - first;
            while self.acknowledged < self.sent || self.received - received < steps {
                self.poll(&mut completions, false)?;
            }
            // The leader's last message may come while the other is a step behind.
            if is_last || (self.ended && self.received - received == steps) {
                return self.finish(steps, start, false);
            }
        }
    }

    /// Waits for all that is outstanding, and checks the messages that are still in their slots.
    fn finish(&mut self, operations: u64, start: Instant, receives: bool) -> Result<Outcome> {
        let mut completions = [Default::default(); POLL];
        while self.acknowledged < self.sent || (receives && !self.ended) {
            self.poll(&mut completions, false)?;
        }
        let outcome = Outcome::new(operations, start.elapsed());
        self.ended = false;
        let mut last = self.received.saturating_sub(RECEIVES)..self.received;
        last.try_for_each(|n| self.payload.check(n, n % RECEIVES, SIZE)).map(|()| outcome)
    }

    /// Polls once, and posts a new receive for each one that has completed. If `resend` is set, it
    /// does the same for sends.
    #[inline(always)]
    fn poll(&mut self, completions: &mut Completions<V>, resend: bool) -> Result<()> {
        let count = self.verbs.poll(&mut self.cq, completions).context("cannot poll")?;
        for wc in completions[..count].iter().map(V::wc) {
            if wc.wr_id & RECEIVE != 0 {
                self.receive(wc)?;
            } else {
                expect(wc, self.acknowledged)?;
                self.acknowledged += 1;
                if resend {
                    self.send(false)?;
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn receive(&mut self, wc: &ibv_wc) -> Result<()> {
        let n = self.received;
        expect(wc, RECEIVE | n)?;
        ensure!(u64::from(wc.byte_len) == SIZE, "message {n} has {} bytes", wc.byte_len);
        self.payload.spot_check(n, n % RECEIVES, SIZE)?;
        self.received = n + 1;
        self.ended = wc.wc_flags & wc_flags::WITH_IMM != 0;
        self.post_receive(n + RECEIVES)
    }

    #[inline(always)]
    fn post_receive(&mut self, n: u64) -> Result<()> {
        let addr = self.payload.slot(n % RECEIVES, SIZE);
        let qp = self.receiver.as_mut().unwrap_or(&mut self.sender);
        let sge = ibv_sge { addr, length: SIZE as u32, lkey: self.payload.region.lkey };
        self.verbs.post_recv(qp, RECEIVE | n, sge).context("cannot post a receive")
    }

    #[inline(always)]
    fn send(&mut self, last: bool) -> Result<()> {
        let sends = &mut self.sends[usize::from(last)];
        let n = self.sent;
        sends.address(|| (n, self.payload.source(n), 0));
        self.sent += 1;
        self.verbs.post_send(&mut self.sender, sends).context("cannot post a send")
    }
}
