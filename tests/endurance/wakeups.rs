//! Posts that come while a worker is falling asleep, or just after.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use verbring_fixture::{Guest, Rig, Wr};
use verbring_guest::Transport;
use verbring_guest::verbs::wc_status::SUCCESS;

/// They sleep most of the time, so several fit on a core.
const GUESTS: u64 = 4;

fn post_until_woken(seed: u64, times: u64) {
    let (guest, machine) = Guest::soft(1, Transport::Ring);
    let ((a, b), mut random) = (Rig::within(guest).pair(), Rng::with_seed(seed));
    let mut number = 0_u64;
    while machine.device().stats().exits.doorbell < times {
        for _ in 0..100 {
            thread::sleep(Duration::from_micros(random.u64(..900)));
            number += 1;
            // The last byte is the one that is watched, so the one that changes goes there.
            a.slot(0).set(&number.to_be_bytes());
            a.post([Wr::write(number, [a.slot(0)], b.slot(0))]);
            // A poll could make a wait exit, which would hide a lost wake-up.
            b.slot(0).watch_for(&number.to_be_bytes());
            a.sends.expect(number, SUCCESS);
        }
    }
}

/// Goes on until the doorbell has ended `count` sleeps.
pub fn sleeps(count: u64) {
    thread::scope(|threads| {
        for seed in 0..GUESTS {
            threads.spawn(move || post_until_woken(seed, count / GUESTS));
        }
    });
}
