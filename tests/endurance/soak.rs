//! Writes, reads and sends, each with its own payload, checked as it completes.

use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, thread};

use verbring_fixture::{Completions, End, Guest, Rig, Setup, wait_for};
use verbring_guest::Transport;
use verbring_guest::verbs::send_flags::{INLINE, SIGNALED};
use verbring_guest::verbs::wr_opcode::{RDMA_READ, RDMA_WRITE, SEND};
use verbring_guest::verbs::{ibv_recv_wr, ibv_send_wr, ibv_sge};

const WINDOW: u64 = 1024;
/// Inline, this takes two slots of a ring.
const WORDS: usize = 5;
const LEN: u32 = 8 * WORDS as u32;

fn setup() -> Setup {
    Setup { depth: WINDOW as u32, cq_entries: WINDOW as u32, inline: LEN, ..Setup::default() }
}

/// Gives the opcode of each operation.
type Mix = fn(u64) -> u32;

/// Each of the few others has the host take the queue pair over for a moment.
fn mostly_sends(number: u64) -> u32 {
    if number.is_multiple_of(997) { RDMA_READ } else { SEND }
}

fn mostly_writes(number: u64) -> u32 {
    match number % 23 {
        3 | 4 | 11 => SEND,
        17 => RDMA_READ,
        _ => RDMA_WRITE,
    }
}

/// One end's buffers, one for each place in the window.
#[derive(Clone, Copy)]
struct Buffers(ibv_sge, u32);

impl Buffers {
    fn of(end: &End) -> Self {
        let first = end.at(0..LEN as usize);
        Self(first.sge(), first.rkey)
    }

    fn sge(self, number: u64) -> ibv_sge {
        ibv_sge { addr: self.0.addr + number % WINDOW * 64, ..self.0 }
    }

    fn words(self, number: u64) -> impl Iterator<Item = (&'static AtomicU64, u64)> {
        let start = ptr::with_exposed_provenance(self.sge(number).addr as usize);
        // SAFETY: an end's memory is aligned, large enough and outlives its flow.
        let words: &[AtomicU64; WORDS] = unsafe { &*start };
        words.iter().zip(number << 8 | 1..)
    }

    fn fill(self, number: u64) {
        self.words(number).for_each(|(word, value)| word.store(value, Relaxed));
    }

    fn check(self, number: u64) {
        assert!(self.words(number).all(|(word, value)| word.load(Relaxed) == value), "{number}");
    }
}

struct Flow {
    ends: (End, End),
    buffers: [Buffers; 2],
    opcode: Mix,
    total: u64,
    posted: u64,
    completed: u64,
    /// One past the last send that has been received.
    received: u64,
}

/// Hands `check` the identifier of each completion that is there.
fn take(queue: &Completions, mut check: impl FnMut(u64)) {
    for wc in queue.cq.poll(&mut [MaybeUninit::uninit(); WINDOW as usize]).unwrap() {
        assert_eq!(wc.status, 0, "{}", wc.wr_id);
        check(wc.wr_id);
    }
}

impl Flow {
    fn new(ends: (End, End), opcode: Mix, total: u64) -> Self {
        let buffers = [&ends.0, &ends.1].map(Buffers::of);
        Self { ends, buffers, opcode, total, posted: 0, completed: 0, received: 0 }
    }

    fn post(&mut self) {
        let (wr_id, [own, theirs]) = (self.posted, self.buffers);
        let (opcode, sges) = ((self.opcode)(wr_id), [own.sge(wr_id), theirs.sge(wr_id)]);
        let [sg_list, target] =
            sges.each_ref().map(|sge| ptr::from_ref(sge).expose_provenance() as u64);
        if opcode == RDMA_READ {
            theirs.fill(wr_id)
        } else {
            own.fill(wr_id)
        }
        let receive = ibv_recv_wr { wr_id, sg_list: target, num_sge: 1, ..Default::default() };
        let send_flags = if wr_id % 29 == 0 { SIGNALED | INLINE } else { SIGNALED };
        let wr = [sges[1].addr, theirs.1.into(), 0, 0];
        let send = ibv_send_wr {
            wr_id,
            sg_list,
            num_sge: 1,
            opcode,
            send_flags,
            wr,
            ..Default::default()
        };
        // SAFETY: each request is whole, and its memory is registered for as long as its end lives.
        unsafe {
            assert!(opcode != SEND || self.ends.1.qp.post_recv(&receive).is_ok());
            assert!(self.ends.0.qp.post_send(&send).is_ok());
        }
        self.posted += 1;
    }

    /// How many requests are done with, on both ends.
    fn settled(&self) -> u64 {
        (self.received..self.completed)
            .find(|number| (self.opcode)(*number) == SEND)
            .unwrap_or(self.completed)
    }

    /// Returns whether anything completed.
    fn advance(&mut self) -> bool {
        let (before, [own, theirs], opcode) = (self.settled(), self.buffers, self.opcode);
        while self.posted < self.total.min(before + WINDOW) {
            self.post();
        }
        take(&self.ends.0.sends, |number| {
            assert_eq!(number, self.completed);
            match opcode(number) {
                RDMA_READ => own.check(number),
                RDMA_WRITE => theirs.check(number),
                _ => {}
            }
            self.completed += 1;
        });
        take(&self.ends.1.receives, |number| {
            assert_eq!(Some(number), (self.received..).find(|next| opcode(*next) == SEND));
            theirs.check(number);
            self.received = number + 1;
        });
        self.settled() > before
    }
}

/// Takes each flow through all its operations.
fn drive(mut flows: Vec<Flow>) {
    while flows.iter().any(|flow| flow.settled() < flow.total) {
        let mut round = || flows.iter_mut().fold(false, |any, flow| flow.advance() | any);
        if !round() {
            wait_for("a completion", || round().then_some(()));
        }
    }
    flows.iter().for_each(|flow| flow.ends.0.expect_no_completion());
    flows.iter().for_each(|flow| flow.ends.1.expect_no_completion());
}

/// Three threads with three queue pairs each, on two workers. A third of them lead to another guest,
/// and get few operations: there a write waits for the answer to each send before it.
pub fn many_queues(operations: u64) {
    let guest = || Guest::soft(2, Transport::Ring);
    let ((first, machine), (second, _)) = (guest(), guest());
    let rig = Rig::between(first, second);
    let local = || {
        let (a, b) = (rig.unconnected(setup()).0, rig.unconnected(setup()).0);
        End::join(&a, &b);
        (a, b)
    };
    thread::scope(|threads| {
        for _ in 0..3 {
            let each = operations.div_ceil(6);
            let flows = [(local(), each), (local(), each), (rig.pair_with(setup()), each / 100)];
            threads.spawn(move || {
                drive(flows.map(|(ends, total)| Flow::new(ends, mostly_writes, total)).into())
            });
        }
    });
    let stats = machine.stats();
    assert!(stats.requests >= operations && stats.workers.iter().all(|worker| worker.requests > 0));
}

pub fn one_queue(operations: u64) {
    let (guest, _) = Guest::soft(1, Transport::Ring);
    drive(vec![Flow::new(Rig::within(guest).pair_with(setup()), mostly_writes, operations)]);
}

/// Two queue pairs share the inboxes between two guests, each driven by a thread of its own.
pub fn direct_path(operations: u64) {
    let guest = || Guest::soft(1, Transport::Ring);
    let ((first, machine), (second, _)) = (guest(), guest());
    let rig = Rig::between(first, second);
    thread::scope(|threads| {
        for _ in 0..2 {
            let flow = Flow::new(rig.pair_with(setup()), mostly_sends, operations / 2);
            threads.spawn(move || drive(vec![flow]));
        }
    });
    let stats = machine.stats();
    assert!(stats.direct.sent > 0 && stats.requests > 0);
}
