//! Two threads that pass verbring's entries through verbring's rings, and do nothing else.
//! No transport between two cores can be expected to beat this.

use std::hint::{black_box, spin_loop};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use verbring_abi::Line;
use verbring_abi::entry::Head;
use verbring_abi::ring::{Consumer, Producer, Ring};

use crate::cores::{Cores, Spinner};
use crate::protocol::{Outcome, POLL, RECEIVES, TX_DEPTH};

/// Slots for each entry that can be outstanding, which keep the two sides' lines apart.
const SPREAD: u64 = 8;
/// How many slots ahead of its writes each side claims cache lines.
const PREFETCH: u32 = 16;
const BATCH: usize = 32;
/// How long the server leaves the client alone after less than a batch.
const GATHER: Duration = Duration::from_nanos(300);
/// Set in the identifier of a receive.
const RECEIVE: u64 = 1 << 63;

#[derive(Clone, Copy, Debug)]
pub enum Traffic {
    /// One request and one completion, with `chain` requests published together.
    Writes { chain: u64 },
    /// A send, a receive and a completion for each.
    Messages,
}

pub fn measure(cores: &Cores, traffic: Traffic, duration: Duration) -> Result<Outcome> {
    let receives = if matches!(traffic, Traffic::Messages) { RECEIVES } else { 0 };
    let memory = [TX_DEPTH, RECEIVES, TX_DEPTH + receives].map(|depth| {
        let lines = Ring::lines((depth * SPREAD).next_power_of_two() as u32);
        Vec::from_iter((0..lines.expect("the depths are small")).map(|_| Line::default()))
    });
    let rings = memory.each_ref().map(|lines| Ring::new(lines));
    cores.run_apart(|| client(rings, traffic, duration), || server(rings, receives > 0))?
}

struct Queue<'a> {
    ring: Producer<&'a Ring>,
    next_id: u64,
}

impl Queue<'_> {
    #[inline(always)]
    fn entry(&mut self) -> [u64; 8] {
        let wr_id = self.next_id;
        self.next_id += 1;
        self.ring.prefetch(PREFETCH);
        let [a, b, c, d] = Head { body_len: 16, wr_id, ..Head::default() }.to_words();
        [a, b, c, d, wr_id, 8, 0, 0]
    }

    #[inline(always)]
    fn post(&mut self, chain: u64) {
        for _ in 0..chain {
            let entry = self.entry();
            self.ring.push(entry, &[]);
        }
    }
}

fn client(rings: [&Ring; 3], traffic: Traffic, duration: Duration) -> Result<Outcome> {
    let [sends, receives, completions] = rings;
    let mut sends = Queue { ring: Producer::new(sends), next_id: 0 };
    let mut receives = Queue { ring: Producer::new(receives), next_id: RECEIVE };
    let mut completions = Consumer::new(completions);
    let chain = match traffic {
        Traffic::Writes { chain } => chain,
        Traffic::Messages => {
            receives.post(RECEIVES);
            1
        }
    };
    let mut completed = 0;
    let mut next_look = 0;
    let mut running = true;
    let mut ordered = true;
    let mut polled = [[0; 8]; POLL];
    let mut spinner = Spinner::default();
    sends.post(TX_DEPTH);
    // The clock starts once the other thread has.
    Spinner::until(|| completions.peek());
    let start = Instant::now();
    while completed < sends.next_id {
        let count = take(&mut completions, &mut polled);
        for &[_, wr_id, ..] in &polled[..count] {
            if wr_id & RECEIVE != 0 {
                receives.post(1);
                continue;
            }
            ordered &= wr_id == completed;
            completed += 1;
            if running && sends.next_id - completed + chain <= TX_DEPTH {
                sends.post(chain);
            }
        }
        spinner.note(count > 0);
        if completed >= next_look {
            running = start.elapsed() < duration;
            next_look = completed + 2 * TX_DEPTH;
        }
    }
    let elapsed = start.elapsed();
    sends.ring.ring().close();
    ensure!(ordered, "the bare ring's completions came out of order");
    Ok(Outcome::new(completed, elapsed))
}

fn server([sends, receives, completions]: [&Ring; 3], messages: bool) {
    let mut sends = Consumer::new(sends);
    let mut receives = Consumer::new(receives);
    // The queue depth leaves room for every completion.
    let mut completions = Producer::new(completions);
    let mut complete = |&[_, wr_id, ..]: &[u64; 8]| {
        completions.push([0, wr_id, 0, 8, 0, 0, 0, 0], &[]);
        completions.prefetch(PREFETCH);
    };
    let mut sent = [[0; 8]; BATCH];
    let mut matched = [[0; 8]; BATCH];
    let mut spinner = Spinner::default();
    loop {
        let count = take(&mut sends, &mut sent);
        if messages {
            // More receives are posted than sends, and each before the send that needs it.
            let count = take(&mut receives, &mut matched[..count]);
            matched[..count].iter().for_each(&mut complete);
        }
        sent[..count].iter().for_each(&mut complete);
        spinner.note(count > 0);
        match count {
            0 if sends.has_ended() => return,
            0 | BATCH => {}
            _ => gather(),
        }
    }
}

/// Copies out what is published, as far as it fits.
#[inline(always)]
fn take(ring: &mut Consumer<&Ring>, out: &mut [[u64; 8]]) -> usize {
    let mut count = 0;
    for place in &mut *out {
        let Some(entry) = ring.peek() else { break };
        ring.advance(&mut []);
        *place = entry;
        count += 1;
    }
    black_box(out);
    count
}

fn gather() {
    let start = Instant::now();
    while start.elapsed() < GATHER {
        spin_loop();
    }
}
