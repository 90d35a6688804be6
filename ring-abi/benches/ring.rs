//! The ring and the handshake, apart from any verbs work.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput};
use verbring_abi::Line;
use verbring_abi::handshake::{BOARD_LINES, Board, Fencing, Watch};
use verbring_abi::ring::{Consumer, Producer, Ring};

const SLOTS: u32 = 1024;
const PREFETCH: u32 = 8;

fn lines(count: usize) -> &'static [Line] {
    Vec::from_iter((0..count).map(|_| Line::default())).leak()
}

fn ring() -> &'static Ring {
    Ring::new(lines(Ring::lines(SLOTS).unwrap()))
}

/// One thread's ends of two rings, on cache lines that the other thread does not touch.
#[repr(align(128))]
struct Side {
    outgoing: Producer<&'static Ring>,
    incoming: Consumer<&'static Ring>,
    streaming: bool,
}

impl Side {
    fn new(outgoing: &'static Ring, incoming: &'static Ring, streaming: bool) -> Self {
        Self { outgoing: Producer::new(outgoing), incoming: Consumer::new(incoming), streaming }
    }

    #[inline(always)]
    fn send(&mut self, entry: [u64; 8]) {
        self.outgoing.push(entry, &[]);
        if self.streaming {
            self.outgoing.prefetch(PREFETCH);
        }
    }

    #[inline(always)]
    fn receive(&mut self) -> [u64; 8] {
        loop {
            if let Some(entry) = (0..1 << 12).find_map(|_| self.incoming.peek()) {
                self.incoming.advance(&mut []);
                return entry;
            }
            // The other thread may be waiting for this core.
            thread::yield_now();
        }
    }
}

/// The instructions alone: no cache line changes cores.
fn one_thread(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("push and take on one thread");
    for body_len in [32usize, 256, 1024] {
        let ring = ring();
        let (mut producer, mut consumer) = (Producer::new(ring), Consumer::new(ring));
        let mut extra = vec![0; body_len / 8 - 4];
        group.bench_function(BenchmarkId::new("bytes of body", body_len), |bencher| {
            bencher.iter(|| {
                producer.push(black_box([7; 8]), &extra);
                let entry = consumer.peek();
                consumer.advance(&mut extra);
                entry
            });
        });
    }
}

/// Sends `count` entries to a thread that sends each back, with `window` of them under way.
fn echo(client: &mut Side, server: &mut Side, count: u64, window: u64) -> Duration {
    thread::scope(|scope| {
        scope.spawn(move || {
            for _ in 0..=count {
                let entry = server.receive();
                server.send(entry);
            }
        });
        // The clock starts once the other thread has.
        client.send([0; 8]);
        client.receive();
        let start = Instant::now();
        (0..window.min(count)).for_each(|n| client.send([n; 8]));
        for n in window..count + window {
            black_box(client.receive());
            if n < count {
                client.send([n; 8]);
            }
        }
        start.elapsed()
    })
}

fn two_threads(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("there and back between two threads");
    group.throughput(Throughput::Elements(1));
    for window in [1, 16, 128] {
        let (there, back, streaming) = (ring(), ring(), window > 1);
        let (mut client, mut server) =
            (Side::new(there, back, streaming), Side::new(back, there, streaming));
        group.bench_function(BenchmarkId::new("outstanding", window), |bencher| {
            bencher.iter_custom(|count| echo(&mut client, &mut server, count, window));
        });
    }
}

/// What a post pays, beyond the entry, for the worker to notice it.
fn handshake(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("handshake");
    for (name, fencing) in [("guest fences", Fencing::Guest), ("host fences", Fencing::Host)] {
        let watch = Watch::of(ring());
        watch.begin();
        group.bench_function(BenchmarkId::new("watched", name), |bencher| {
            bencher.iter(|| watch.fence_and_check(black_box(fencing)));
        });
    }
    let board = Board::new(lines(BOARD_LINES));
    group.bench_function("mark and take the mark", |bencher| {
        bencher.iter(|| {
            black_box(board.mark(black_box(9_999)));
            board.take_marks(|ring| _ = black_box(ring));
        });
    });
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    one_thread(&mut criterion);
    two_threads(&mut criterion);
    handshake(&mut criterion);
    criterion.final_summary();
}
