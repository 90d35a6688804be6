//! What this process holds must not grow with the objects and the peers that have come and gone.

use std::alloc::System;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, io};

use fastrand::Rng;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use verbring_fixture::{ALL_RIGHTS, End, Guest, Notifier, Rig, Setup, Wr, wait_for};
use verbring_guest::Transport;
use verbring_guest::verbs::wc_status::{RETRY_EXC_ERR, SUCCESS};
use verbring_guest::verbs::{ibv_ah_attr, mw_type, qp_state, qp_type};
use verbring_testing::{Running, has_kvm, verbring_run};

pub const VICTIM_ROLE: &str = "--victim";
const LEN: usize = 256 << 10;

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[derive(Debug)]
struct Stock {
    heap_bytes: u64,
    /// In the memory files that are open: guest memory and the adapters' segments.
    shared_bytes: u64,
    descriptors: usize,
    shared_mappings: usize,
}

impl Stock {
    fn take() -> Self {
        let open =
            Vec::from_iter(fs::read_dir("/proc/self/fd").unwrap().flatten().map(|it| it.path()));
        let in_memory = open.iter().filter(|path| {
            fs::read_link(path).is_ok_and(|to| to.to_string_lossy().starts_with("/memfd:"))
        });
        let shared_bytes = in_memory.flat_map(fs::metadata).map(|about| about.blocks() * 512).sum();
        let shared_mappings =
            fs::read_to_string("/proc/self/maps").unwrap().matches("/memfd:").count();
        let heap = HEAP.stats();
        let heap_bytes = (heap.bytes_allocated - heap.bytes_deallocated) as u64;
        Self { heap_bytes, shared_bytes, descriptors: open.len(), shared_mappings }
    }

    /// The slack is for tables that are still filling up.
    fn is_within(&self, earlier: &Self) -> bool {
        self.heap_bytes <= earlier.heap_bytes + (16 << 10)
            && self.shared_bytes <= earlier.shared_bytes + (64 << 10)
            && self.descriptors <= earlier.descriptors
            && self.shared_mappings <= earlier.shared_mappings
    }
}

/// Runs `round` so many times after `warm_up` more. `tidy` gives the adapter a turn.
pub fn expect_flat(warm_up: u64, rounds: u64, mut round: impl FnMut(u64), tidy: impl Fn()) {
    (0..warm_up).for_each(&mut round);
    let settled = Instant::now() + Duration::from_millis(100);
    while Instant::now() < settled {
        tidy();
    }
    let before = Stock::take();
    (warm_up..warm_up + rounds).for_each(round);
    let deadline = Instant::now() + Duration::from_secs(10);
    while !Stock::take().is_within(&before) && Instant::now() < deadline {
        tidy();
    }
    let after = Stock::take();
    assert!(after.is_within(&before), "{before:?} became {after:?}");
}

fn guest() -> Guest {
    Guest::soft(2, Transport::Ring).0
}

/// Each round makes one of every object, and destroys them with work in every stage.
pub fn cycles(count: u64) {
    let setup = Setup { channel: true, shared: true, timeout: 31, ..Setup::default() };
    let rig = Rig::within(guest());
    let (home, _) = rig.unconnected(setup);
    let round = |number| {
        let (context, notifier) = (rig.device().open().unwrap(), Notifier::default());
        let (pd, channel) = (context.alloc_pd().unwrap(), context.create_channel().unwrap());
        channel.attach_notifier(notifier.descriptor()).unwrap();
        let address = ibv_ah_attr { dlid: 1, port_num: 1, ..Default::default() };
        let _others = (
            pd.create_ah(&address).unwrap(),
            pd.alloc_mw(mw_type::TYPE_1).unwrap(),
            pd.create_srq(home.srq().query().unwrap(), None).unwrap(),
            context.open_xrcd(-1, libc::O_CREAT).unwrap(),
        );
        let (a, b, region) =
            (home.cousin(qp_type::RC), home.sibling(), home.register(0..64, ALL_RIGHTS));
        End::join(&a, &b);
        b.receive(number, [b.slot(1)]);
        a.sends.cq.notify(false).unwrap();
        a.post([Wr::send(number, [a.slot(0).under(&region)])]);
        a.sends.expect(number, SUCCESS);
        // This one would be retried in some hours.
        b.enter(qp_state::RESET);
        a.post([Wr::send(number, [])]);
    };
    expect_flat(1000, count, round, || ());
}

/// Sends, writes and reads until a request fails, and returns its status. `before` is told each round.
fn exchange(end: &End, peer: &str, mut before: impl FnMut(u64)) -> u32 {
    let (own, theirs) = (end.at(0..LEN), end.connect_elsewhere(peer));
    (0..4).for_each(|_| end.receive(0, [own]));
    for round in 0.. {
        before(round);
        end.post([Wr::write(0, [own], theirs), Wr::send(1, [own]), Wr::read(2, [own], theirs)]);
        for _ in 0..3 {
            let wc = wait_for("a completion", || {
                if end.receives.poll().unwrap().is_some_and(|wc| wc.status == SUCCESS) {
                    end.receive(0, [own]);
                }
                end.sends.poll().unwrap()
            });
            if wc.status != SUCCESS {
                return wc.status;
            }
        }
    }
    unreachable!("the rounds do not end")
}

fn setup() -> Setup {
    Setup { memory: LEN, timeout: 0, depth: 4, ..Setup::default() }
}

/// The guest that gets killed: under KVM, or in a plain process.
pub fn victim(place: &str) -> ! {
    let guest = if place == "kvm" { Guest::in_runner(Transport::Ring) } else { guest() };
    let end = End::new(&Arc::new(guest), setup());
    println!("at {}", end.describe());
    let status = exchange(&end, &io::stdin().lines().next().unwrap().unwrap(), drop);
    panic!("the victim outlived its peer, with status {status}");
}

pub fn kills(count: u64) {
    let (rig, kvm, program) = (Rig::within(guest()), has_kvm(), env::current_exe().unwrap());
    let ((home, _), (a, b)) = (rig.unconnected(setup()), rig.pair());
    let (mut random, named_before) = (Rng::with_seed(1), named_memory());
    let bystanders_go_on = || {
        a.post([Wr::write(1, [a.slot(0)], b.slot(0))]);
        a.sends.expect(1, SUCCESS);
    };
    let round = |_| {
        let mut command = if kvm { verbring_run!("soft") } else { Command::new("env") };
        command.arg(&program);
        command.args([VICTIM_ROLE, if kvm { "kvm" } else { "process" }]).stdin(Stdio::piped());
        let (end, mut victim) = (home.cousin(qp_type::RC), Running::start(&mut command));
        victim.say(&end.describe());
        let (peer, delay) =
            (victim.wait_for_line("at "), Duration::from_micros(random.u64(..2000)));
        let (mut victim, mut killer) = (Some(victim), None);
        let status = exchange(&end, &peer, |round| {
            // From a thread of its own, so that it strikes at any point of either side's work.
            if let Some(victim) = victim.take_if(|_| round == 1) {
                killer =
                    Some(std::thread::spawn(move || drop((std::thread::sleep(delay), victim))));
            }
        });
        killer.expect("a round to succeed").join().unwrap();
        assert_eq!(status, RETRY_EXC_ERR);
        // Deregistration waits for every copy, and must not for a dead peer's.
        drop(home.register(0..LEN, ALL_RIGHTS));
        bystanders_go_on();
    };
    // Numbers and places in the pool are reused only once some hundreds are free.
    (0..400).for_each(|_| drop((home.cousin(qp_type::RC), home.register(0..LEN, ALL_RIGHTS))));
    expect_flat(5, count, round, bystanders_go_on);
    assert!(named_memory().is_subset(&named_before), "{:?}", named_memory());
}

/// The shared memory that would outlive a process of ours.
fn named_memory() -> BTreeSet<OsString> {
    let names = fs::read_dir("/dev/shm").into_iter().flatten().flatten().map(|it| it.file_name());
    names.filter(|name| name.to_string_lossy().contains("verbring")).collect()
}
