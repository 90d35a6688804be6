//! An idle guest costs next to nothing, and is served as soon as it posts again.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{env, thread};

use verbring_fixture::{End, Guest, Rig, Wr};
use verbring_guest::Transport;
use verbring_guest::verbs::wc_status::SUCCESS;
use verbring_host::stats::Stats;
use verbring_testing::{Running, has_kvm, verbring_run};

tests![
    workers_rest_and_wake_in_process,
    workers_rest_and_wake_with_a_peer,
    workers_rest_and_wake_under_kvm,
];

pub const GUEST_ROLE: &str = "--idle-guest";
/// Lets the workers finish spinning before the measurement starts.
const SETTLING: Duration = Duration::from_millis(200);
const IDLING: Duration = Duration::from_secs(1);

/// Gets the workers busy, and leaves a receive posted as a waiting server would.
fn work(a: &End, b: &End) {
    for id in 0..200 {
        b.receive(id, [b.slot(0)]);
        a.post([Wr::send(id, [a.slot(0)])]);
        a.sends.expect(id, SUCCESS);
        b.receives.expect(id, SUCCESS);
    }
    b.receive(200, [b.at(0..1)]);
}

fn post_and_only_watch(a: &End, b: &End) {
    let sent = a.at(0..1).fill(1);
    a.post([Wr::send(200, [a.at(0..1)])]);
    b.at(0..1).watch_for(&sent);
}

/// Measures a guest that idles until `wake` makes it post one send.
fn rests_and_wakes(mut stats: impl FnMut() -> Stats, wake: impl FnOnce()) {
    let cpu = |stats: &Stats| stats.workers.iter().map(|worker| worker.cpu_seconds).sum::<f64>();
    // Collecting new doorbells wakes the workers, so that must not fall within the measurement.
    stats();
    thread::sleep(SETTLING);
    let (start, before) = (Instant::now(), stats());
    thread::sleep(IDLING);
    let after = stats();
    let share = (cpu(&after) - cpu(&before)) / start.elapsed().as_secs_f64();
    assert!(cpu(&before) > 0.0 && share < 0.01, "the workers used {share} of a core");

    wake();
    let woken = stats();
    assert_eq!((woken.exits.verbs, woken.exits.wait), (after.exits.verbs, after.exits.wait));
    assert_eq!(woken.exits.doorbell, after.exits.doorbell + 1);
    assert_eq!(woken.requests, after.requests + 1);
}

fn workers_rest_and_wake_in_process() {
    let (guest, machine) = Guest::soft(2, Transport::Ring);
    let (a, b) = Rig::within(guest).pair();
    work(&a, &b);
    rests_and_wakes(|| machine.stats(), || post_and_only_watch(&a, &b));
    a.sends.expect(200, SUCCESS);
}

fn workers_rest_and_wake_with_a_peer() {
    let start = || Guest::soft(1, Transport::Ring);
    let ((guest, machine), (peer, _)) = (start(), start());
    let (a, b) = Rig::between(guest, peer).pair();
    work(&a, &b);
    rests_and_wakes(|| machine.stats(), || post_and_only_watch(&a, &b));
    a.sends.expect(200, SUCCESS);
}

fn workers_rest_and_wake_under_kvm() {
    if !has_kvm() {
        return;
    }
    let (socket, inherited) = UnixStream::pair().unwrap();
    let number = inherited.as_raw_fd();
    let mut command = verbring_run!("soft");
    command.args(["--workers", "2", "--stats-socket", &number.to_string()]);
    command.arg(env::current_exe().unwrap()).arg(GUEST_ROLE).stdin(Stdio::piped());
    // SAFETY: `fcntl` may be called between `fork` and `exec`, and takes no pointer here.
    unsafe {
        command.pre_exec(move || match libc::fcntl(number, libc::F_SETFD, 0) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        })
    };
    let mut guest = Running::start(&mut command);
    drop(inherited);
    guest.wait_for_line("idle");

    let mut answers = BufReader::new(&socket).lines();
    let stats = || {
        (&socket).write_all(b"?").unwrap();
        serde_json::from_str(&answers.next().unwrap().unwrap()).unwrap()
    };
    rests_and_wakes(stats, || {
        guest.say("post");
        guest.wait_for_line("arrived");
    });
    guest.say("end");
    guest.finish().success();
}

pub fn guest() {
    let (a, b) = Rig::within(Guest::in_runner(Transport::Ring)).pair();
    let report_and_wait = |line| {
        println!("{line}");
        io::stdin().read_line(&mut String::new()).unwrap();
    };
    work(&a, &b);
    report_and_wait("idle");
    post_and_only_watch(&a, &b);
    report_and_wait("arrived");
    a.sends.expect(200, SUCCESS);
}
