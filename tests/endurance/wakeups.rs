//! Posts that come while a worker or a guest is falling asleep, or just after.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use verbring_fixture::{End, Guest, Notifier, Rig, Setup, Wr};
use verbring_guest::Transport;
use verbring_guest::verbs::wc_status::SUCCESS;

/// They sleep most of the time, so several fit on a core.
const GUESTS: u64 = 4;

fn post_until_woken(seed: u64, times: u64) {
    let (guest, machine) = Guest::soft(1, Transport::Ring);
    let ((a, b), mut random) = (Rig::within(guest).pair(), Rng::with_seed(seed));
    let mut number = 0_u64;
    while machine.stats().exits.doorbell < times {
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

/// Takes the next receive. It polls up to `polls` times, and then sleeps on the channel.
fn receive_or_sleep(end: &End, notifier: &Notifier, polls: u32) -> u64 {
    let poll = || end.receives.poll().unwrap();
    let mut found = (0..polls).find_map(|_| poll());
    while found.is_none() {
        end.receives.cq.notify(false).unwrap();
        found = poll();
        if found.is_none() {
            notifier.take();
            end.expect_notice(&end.receives);
            found = poll();
        }
    }
    found.filter(|wc| wc.status == SUCCESS).unwrap().imm_data.into()
}

/// Two guests pass a count back and forth, and go from the direct path to sleep at random moments.
pub fn conversations(count: u64) {
    let guest = || Guest::soft(1, Transport::Ring).0;
    let (a, b) =
        Rig::between(guest(), guest()).pair_with(Setup { channel: true, ..Setup::default() });
    thread::scope(|threads| {
        for (first, end) in [(0, &a), (1, &b)] {
            let (notifier, mut random) = (Notifier::default(), Rng::with_seed(first));
            end.channel().attach_notifier(notifier.descriptor()).unwrap();
            end.receive(0, []);
            threads.spawn(move || {
                for number in 0..count {
                    if number % 2 == first {
                        end.post([Wr::send(number, []).with_immediate(number as u32)]);
                        end.sends.expect(number, SUCCESS);
                    } else {
                        assert_eq!(receive_or_sleep(end, &notifier, random.u32(..200)), number);
                        end.receive(0, []);
                    }
                }
            });
        }
    });
}
