//! The shipped rings, handshake and direct path, compiled over loom's atomics. Tests carry the
//! numbers of the rules in `docs/abi.md`.
#![allow(dead_code, reason = "each source file is included whole")]

extern crate alloc;

#[path = "../../src/direct.rs"]
mod direct;
#[path = "../../src/handshake.rs"]
mod handshake;
#[path = "../../src/inbox.rs"]
mod inbox;
#[path = "../../src/memory.rs"]
mod memory;
#[path = "../../src/ring.rs"]
mod ring;

mod direct_path;
mod sync;
mod weakening;

use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use handshake::{Board, Fencing, Watch};
use loom::cell::Cell;
use loom::thread;
use memory::Line;
use ring::{Consumer, Producer, Ring};
use verbring_abi::{entry, verbs};

/// Explores every interleaving of `test` on a fresh ring and a board with one group of marks.
fn model(slots: u32, test: fn(&'static Ring, &'static Board)) {
    let ring_lines = Ring::lines(slots).unwrap();
    model_lines(ring_lines + 6, move |lines| {
        let (ring, board) = lines.split_at(ring_lines);
        test(Ring::new(ring), Board::new(board));
    });
}

/// Explores every interleaving of `test` on `count` zeroed lines.
fn model_lines(count: usize, test: impl Fn(&'static [Line]) + Send + Sync + 'static) {
    loom::model(move || {
        let memory: Vec<Line> = (0..count).map(|_| Line::default()).collect();
        // SAFETY: every test joins its threads, so `memory` outlives their references.
        test(unsafe { &*std::ptr::from_ref(&memory[..]) });
    });
}

fn entry(value: u64) -> [u64; 8] {
    [0, value, 0, 0, 0, 0, 0, value]
}

fn take(consumer: &mut Consumer<&Ring>) -> Option<u64> {
    let words = consumer.peek()?;
    consumer.advance(&mut []);
    assert_eq!(words[1], words[7], "a torn entry");
    Some(words[1])
}

/// Posts as the guest library does, and returns whether it would ring the doorbell.
fn post(ring: &Ring, board: &Board, number: u32, fencing: Fencing) -> bool {
    Producer::new(ring).push(entry(7), &[]);
    !Watch::of(ring).fence_and_check(fencing) && board.mark(number)
}

#[test]
fn rule_1_positions_wrap() {
    model(2, |ring, _| {
        let (mut producer, mut consumer) = ring.after(u32::MAX - 2);
        for value in 0..6 {
            assert_eq!((producer.room(3), consumer.peek()), (2, None));
            producer.push(entry(value), &[]);
            assert_eq!((producer.room(3), producer.has_impossible_reader()), (1, false));
            assert_eq!(take(&mut consumer), Some(value));
            consumer.release();
        }
    });
}

#[test]
fn rule_2_an_entry_appears_whole_with_its_extra_slots() {
    model(2, |ring, _| {
        let guest = thread::spawn(move || Producer::new(ring).push(entry(1), &[2, 3]));
        let mut consumer = Consumer::new(ring);
        if let Some(words) = consumer.peek() {
            let mut extra = [0; 2];
            consumer.advance(&mut extra);
            assert_eq!((words[1], words[7], extra), (1, 1, [2, 3]));
            assert_eq!(consumer.peek(), None);
        }
        guest.join().unwrap();
    });
}

#[test]
fn rule_2_a_run_of_entries_appears_whole_and_in_order() {
    model(2, |ring, _| {
        let host = thread::spawn(move || Producer::new(ring).push_each(&[entry(1), entry(2)], 1));
        let (mut consumer, mut run) = (Consumer::new(ring), [[0; 8]; 2]);
        let (count, _) = consumer.take_while(&mut run, |_| true);
        host.join().unwrap();
        assert_eq!(consumer.take_while(&mut run[count..], |_| true), (2 - count, false));
        assert_eq!(run.map(|words| (words[1], words[7])), [(1, 1), (2, 2)]);
    });
}

#[test]
fn rule_3_a_list_appears_at_once() {
    model(2, |ring, _| {
        let guest = thread::spawn(move || {
            let mut producer = Producer::new(ring);
            let first = producer.stage(entry(1), &[]);
            producer.push(entry(2), &[]);
            producer.publish(first);
        });
        let mut consumer = Consumer::new(ring);
        if let Some(first) = take(&mut consumer) {
            assert_eq!((first, take(&mut consumer)), (1, Some(2)));
        }
        guest.join().unwrap();
    });
}

#[test]
fn rule_5_an_unread_completion_is_never_overwritten() {
    model(1, |ring, _| {
        let mut producer = Producer::new(ring);
        producer.push(entry(1), &[]);
        // Loom never lets a load see a later store, so a cell stands for the slot: loom does fail
        // when nothing orders two accesses to that.
        let slot = Rc::new(Cell::new(1));
        let read = slot.clone();
        let guest = thread::spawn(move || {
            let mut consumer = Consumer::new(ring);
            assert_eq!(take(&mut consumer), Some(read.get()));
            consumer.release();
            assert!(matches!(take(&mut consumer), None | Some(2)));
        });
        if producer.room(1) == 1 {
            slot.set(2);
            producer.push(entry(2), &[]);
        }
        guest.join().unwrap();
        assert!(producer.room(1) == 1 || take(&mut Consumer::new(ring)).is_none());
    });
}

#[test]
fn rule_6_a_closed_ring_still_yields_its_last_entry() {
    model(1, |ring, _| {
        let host = thread::spawn(move || {
            let mut producer = Producer::new(ring);
            producer.push(entry(1), &[]);
            ring.close();
        });
        let mut consumer = Consumer::new(ring);
        assert!(!consumer.has_ended());
        host.join().unwrap();
        assert_eq!((take(&mut consumer), consumer.has_ended()), (Some(1), true));
    });
}

#[test]
fn rules_7_to_9_a_worker_going_to_sleep_misses_no_post() {
    fn race(ring: &'static Ring, board: &'static Board, fencing: Fencing) {
        Watch::of(ring).begin();
        let guest = thread::spawn(move || post(ring, board, 3, fencing));
        Watch::of(ring).end();
        fencing.after_ending(|| loom::sync::atomic::fence(SeqCst));
        let sleeps = Consumer::new(ring).peek().is_none() && board.announce_sleep();
        let rang = guest.join().unwrap();
        assert!(!sleeps || rang, "asleep on a published request");
    }
    model(1, |ring, board| race(ring, board, Fencing::Guest));
    model(1, |ring, board| race(ring, board, Fencing::Host));
}

#[test]
fn rule_8_a_mark_is_taken_with_its_request_or_stays() {
    model(1, |ring, board| {
        // An earlier mark in the same group lets the worker in between the guest's two steps.
        assert!(!board.mark(0));
        // Without the look at the watch flag, whose fence may be only the compiler's.
        let guest = thread::spawn(move || {
            Producer::new(ring).push(entry(7), &[]);
            board.mark(67)
        });
        let mut found = 0;
        let mut look = || {
            board.take_marks(|number| {
                if number == 67 {
                    assert_eq!(take(&mut Consumer::new(ring)), Some(7));
                    found += 1;
                }
            })
        };
        look();
        guest.join().unwrap();
        look();
        assert_eq!(found, 1);
    });
}

#[test]
fn rule_9_one_sleep_gets_one_doorbell() {
    model(1, |_, board| {
        assert!(board.announce_sleep());
        let other = thread::spawn(move || board.mark(1));
        assert_ne!(board.mark(2), other.join().unwrap());
    });
}

#[test]
fn rule_15_what_follows_a_receipt_follows_the_post_call() {
    model(1, |ring, _| {
        let (mut producer, adapter) = (Producer::new(ring), Rc::new(Cell::new(None)));
        producer.push(entry(1), &[]);
        let posted = adapter.clone();
        let worker = thread::spawn(move || {
            let mut consumer = Consumer::new(ring);
            posted.set(take(&mut consumer));
            consumer.give_receipt();
        });
        if producer.has_receipt() {
            assert_eq!(adapter.get(), Some(1));
        }
        worker.join().unwrap();
        assert!(producer.has_receipt());
    });
}
