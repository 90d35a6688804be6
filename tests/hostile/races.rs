//! A second vCPU that changes or destroys what the device is working on.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use verbring_abi::entry::Head;
use verbring_abi::ports::*;
use verbring_abi::ring::{Producer, Ring};
use verbring_abi::verbs::*;
use verbring_abi::{Errno, Line};
use verbring_fixture::adversary::{BareGuest, entry};
use verbring_fixture::wait_for;
use verbring_testing::with_time_limit;

use crate::log::{record_warnings, warnings};

const SLOTS: u32 = 64;
const LINES: usize = 4 + SLOTS as usize;

/// Runs `job` while another thread calls `rival` over and over.
fn against(rival: impl Fn() + Sync, job: impl FnOnce()) {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let done = AtomicBool::new(false);
    thread::scope(|threads| {
        threads.spawn(|| std::iter::repeat_with(&rival).find(|()| done.load(Relaxed)));
        let _done = Done(&done);
        job();
    });
}

fn attach(guest: &BareGuest, queue: u64, address: u64, kind: u32) -> Attached {
    guest.call(AttachRing { queue, address, slots: SLOTS, kind })
}

fn ring_memory(guest: &BareGuest) -> u64 {
    guest.allocate(2 * LINES * size_of::<Line>())
}

/// A guest whose completion queue has a ring, and that ring's address.
fn guest() -> (BareGuest, u64) {
    let guest = BareGuest::new(feature::RINGS | feature::GUEST_WAITS);
    let address = ring_memory(&guest);
    assert_eq!(attach(&guest, guest.cq, address, ring_kind::COMPLETION).errno, 0);
    (guest, address)
}

/// Publishes empty writes to a new queue pair whose ring is at `address`, and returns that.
fn write(guest: &BareGuest, address: u64, count: u32, flags: u32) -> u64 {
    let qp = guest.looped_qp();
    let number = attach(guest, qp, address, ring_kind::SEND).ring;
    let mut ring = Producer::new(guest.lines(address, LINES).map(Ring::new));
    let head = Head { flags: flags as u8, ..Head::default() };
    (0..count).for_each(|_| ring.push(entry(head), &[]));
    guest.call_worker(0, number);
    qp
}

fn next_event(guest: &BareGuest) -> Option<(u32, u64)> {
    let (context, event) = (guest.context, guest.allocate(16));
    let found = (guest.call(GetAsyncEvent { context, event }) == 0).then(|| guest.get(event));
    found.map(|found: ibv_async_event| (found.event_type, found.element))
}

#[test]
fn rule_1_rings_and_boards_cannot_overlap() {
    with_time_limit(|| {
        let ((guest, completions), last) = (guest(), (LINES as u64 - 1) * 64);
        let (qp, other, free) = (guest.looped_qp(), guest.looped_qp(), ring_memory(&guest));
        let refusal = |qp, address| Errno(attach(&guest, qp, address, ring_kind::SEND).errno);
        for taken in [completions, completions + last, guest.boards + 128] {
            assert_eq!(refusal(qp, taken), Errno::EBUSY);
        }
        assert_eq!([refusal(qp, free), refusal(other, free)], [Errno(0), Errno::EBUSY]);
        assert_eq!(guest.call(DestroyQp { qp }), 0);
        assert_eq!(refusal(other, free), Errno(0));
    });
}

#[test]
fn rule_5_an_impossible_read_position_fails_the_completion_queue() {
    with_time_limit(|| {
        record_warnings();
        let (guest, completions) = guest();
        guest.set(completions, 1_u64 << 20);
        for _ in 0..2 {
            write(&guest, ring_memory(&guest), 40, send_flags::SIGNALED);
        }
        assert_eq!(wait_for("an event", || next_event(&guest)), (event_type::CQ_ERR, guest.cq));
        assert_eq!(guest.get::<u64>(completions + 128), 1);
        assert!(warnings("read position is impossible") > 0);
    });
}

#[test]
fn rule_12_an_entry_that_changes_while_it_is_read_is_either_sound_or_fatal() {
    with_time_limit(|| {
        record_warnings();
        let (guest, _) = guest();
        let address = ring_memory(&guest);
        let shapes = (0..SLOTS).map(|slot| address + 64 * u64::from(4 + slot) + 4);
        let flip =
            || shapes.clone().for_each(|at| [!0, 0_u32].iter().for_each(|to| guest.set(at, *to)));
        against(flip, || {
            for _ in 0..200 {
                (0..LINES as u64).for_each(|line| guest.set(address + 64 * line, 0_u32));
                let before = guest.machine.stats().requests;
                let qp = write(&guest, address, 32, 0);
                let outcome = (guest.state(qp), next_event(&guest));
                let all = guest.machine.stats().requests - before == 32;
                let fatal = (qp_state::ERR, Some((event_type::QP_FATAL, qp)));
                assert_eq!(outcome, if all { (qp_state::RTS, None) } else { fatal });
                assert_eq!(guest.call(DestroyQp { qp }), 0);
            }
        });
        assert!(warnings("giving up a ring") <= 5);
    });
}

#[test]
fn objects_can_be_destroyed_under_another_vcpus_calls() {
    with_time_limit(|| {
        let guest = BareGuest::new(0);
        let (names, buffer) = (guest.allocate(64), guest.allocate(1 << 16));
        let (sge, wr) = (guest.allocate(16), guest.allocate(128));
        let use_them = || {
            let [qp, key]: [u64; 2] = guest.get(names);
            guest.set(sge, ibv_sge { addr: buffer, length: 1 << 15, lkey: key as u32 });
            let (target, flags) = ([buffer + (1 << 15), key, 0, 0], send_flags::SIGNALED);
            guest.set(
                wr,
                ibv_send_wr {
                    sg_list: sge,
                    num_sge: 1,
                    send_flags: flags,
                    wr: target,
                    ..Default::default()
                },
            );
            let posted =
                Errno(guest.call_at(names + 1024, PostSend { qp, wr, bad_wr: names + 32 }));
            assert!([Errno(0), Errno::EINVAL].contains(&posted), "{posted}");
            let poll = PollCq { cq: guest.cq, num_entries: 8, wc: names + 2048 };
            for index in 0..u64::try_from(guest.call_at(names + 1024, poll)).unwrap() {
                use wc_status::{LOC_PROT_ERR, SUCCESS, WR_FLUSH_ERR};
                let status = guest.get::<ibv_wc>(poll.wc + 48 * index).status;
                assert!(
                    [SUCCESS, LOC_PROT_ERR, wc_status::REM_ACCESS_ERR, WR_FLUSH_ERR]
                        .contains(&status)
                );
            }
        };
        against(use_them, || {
            for _ in 0..500 {
                let (pd, access) = (guest.pd, access::LOCAL_WRITE | access::REMOTE_WRITE);
                let mr = guest.call(RegMr { pd, addr: buffer, length: 1 << 16, access });
                let qp = guest.looped_qp();
                guest.set(names, [qp, guest.get::<ibv_mr>(mr).lkey.into()]);
                thread::yield_now();
                assert_eq!([guest.call(DeregMr { mr }), guest.call(DestroyQp { qp })], [0; 2]);
            }
        });
    });
}

#[test]
fn a_flood_of_doorbells_and_waits_delays_nothing_for_ever() {
    with_time_limit(|| {
        let (guest, completions) = guest();
        let flood = || assert!(guest.write_port(DOORBELL, 0) && guest.write_port(WAIT, 0));
        against(flood, || {
            for position in 0..SLOTS {
                write(&guest, ring_memory(&guest), 1, send_flags::SIGNALED);
                let stamp = || guest.get::<u32>(completions + 64 * u64::from(4 + position));
                wait_for("the completion", || (stamp() == position + 1).then_some(()));
            }
        });
        assert_eq!(next_event(&guest), None);
    });
}

#[test]
fn a_completion_ring_that_is_closed_wakes_whoever_waits_for_it() {
    with_time_limit(|| {
        let mut guest = BareGuest::new(feature::RINGS | feature::GUEST_WAITS);
        let (context, ring, room) = (guest.context, ring_memory(&guest), guest.allocate(16));
        let channel = guest.call(CreateCompChannel { context });
        guest.cq = guest.call(CreateCq { context, cqe: 1, cq_context: 0, channel, comp_vector: 0 });
        assert_eq!(attach(&guest, guest.cq, ring, ring_kind::COMPLETION).errno, 0);
        // The completions are not solicited, so only the overrun can fire this.
        assert_eq!(guest.call(ReqNotifyCq { cq: guest.cq, solicited_only: 1 }), 0);
        write(&guest, ring_memory(&guest), 8, send_flags::SIGNALED);
        let fetch = GetCqEvent { channel, cq: room, cq_context: room + 8 };
        wait_for("the event", || (guest.call_at(room + 1024, fetch) == 0).then_some(()));
        assert_eq!(guest.get::<u64>(ring + 128), 1);
    });
}
