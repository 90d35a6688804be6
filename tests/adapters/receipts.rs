//! When a post of a receive waits for the adapter to have it. The software adapter stands in, blind
//! to the rings as hardware is, and behind a slow worker.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use verbring_fixture::hca::{Observed, Observer, Queue};
use verbring_fixture::{Guest, PREFIX, Rig, Setup, Wr, wait_for};
use verbring_guest::Transport;
use verbring_guest::verbs::qp_type::{RC, UC, UD};
use verbring_guest::verbs::wc_status::SUCCESS;
use verbring_host::Config;
use verbring_host::hca::{Batch, Refused};
use verbring_inproc::Machine;
use verbring_testing::with_time_limit;

/// From this many outstanding receives on, only strict mode waits.
const ENOUGH: usize = 64;

#[derive(Default)]
struct Slow {
    received: AtomicUsize,
}

impl Observer for Slow {
    fn posting(&self, queue: Queue, batch: &Batch) -> Result<(), Refused> {
        if queue == Queue::Receive {
            thread::sleep(Duration::from_micros(200));
            self.received.fetch_add(batch.len(), SeqCst);
        }
        Ok(())
    }

    fn hides_rings(&self) -> bool {
        true
    }
}

fn start(strict: bool) -> (Rig, Arc<Slow>, Arc<Machine>) {
    let (slow, mut config) = (Arc::new(Slow::default()), Config::default());
    if !strict {
        config.strict_receives = false;
    }
    let (guest, machine) = Guest::configured(Observed::by(slow.clone()), config, Transport::Ring);
    (Rig::within(guest), slow, machine)
}

fn deep(kind: u32, rnr_retry: u8) -> Setup {
    Setup { depth: 2 * ENOUGH as u32, rnr_retry, ..Setup::of(kind) }
}

/// Checks that the first `awaited` posts return only once the adapter has their receives, and that
/// the others make no exit for that.
fn expect_awaited(strict: bool, setup: Setup, awaited: usize) {
    let (rig, slow, machine) = start(strict);
    let (a, _b) = rig.pair_with(setup);
    for posted in 1..=awaited {
        a.receive(0, []);
        assert_eq!(slow.received.load(SeqCst), posted);
    }
    let exits = || machine.stats().verbs.remove("submit");
    let before = exits();
    (awaited..setup.depth as usize).for_each(|_| a.receive(0, []));
    assert_eq!(exits(), before);
}

#[test]
fn the_default_awaits_every_receive() {
    with_time_limit(|| {
        [RC, UD].into_iter().for_each(|kind| expect_awaited(true, deep(kind, 7), 2 * ENOUGH))
    });
}

#[test]
fn lenient_mode_awaits_the_first_few_where_a_message_would_be_lost() {
    with_time_limit(|| {
        for setup in [deep(UD, 7), deep(UC, 7), deep(RC, 0), deep(RC, 6)] {
            expect_awaited(false, setup, ENOUGH - 1);
        }
        expect_awaited(false, deep(RC, 7), 0);
    });
}

#[test]
fn a_shared_queue_follows_its_least_forgiving_user() {
    with_time_limit(|| {
        let (rig, ..) = start(false);
        let (a, b) = rig.unconnected(Setup { shared: true, ..deep(RC, 7) });
        // In another guest, so that no worker puts the receive before the send.
        let ((c, _), d) = (start(false).0.unconnected(Setup::of(UD)), b.cousin(UD));
        c.connect(a.address());
        d.connect(a.address());
        let path = c.path_to(&d);
        for id in 0..3 * ENOUGH as u64 {
            b.receive(id, [b.at(0..PREFIX)]);
            c.post([Wr::send(id, []).along(&path)]);
            c.sends.expect(id, SUCCESS);
            d.receives.expect(id, SUCCESS);
        }
    });
}

/// Holds the worker in each odd receive, after it has taken that from the ring.
#[derive(Default)]
struct Turnstile {
    held: AtomicUsize,
    released: AtomicUsize,
    received: AtomicUsize,
    /// How many receives the adapter had at the last send.
    before_send: AtomicUsize,
}

impl Observer for Turnstile {
    fn posting(&self, queue: Queue, batch: &Batch) -> Result<(), Refused> {
        if queue == Queue::Send {
            self.before_send.store(self.received.load(SeqCst), SeqCst);
        } else if self.received.fetch_add(batch.len(), SeqCst).is_multiple_of(2) {
            let turn = self.held.fetch_add(1, SeqCst) + 1;
            wait_for("the guest", || (self.released.load(SeqCst) == turn).then_some(()));
        }
        Ok(())
    }

    fn hides_rings(&self) -> bool {
        true
    }
}

#[test]
fn a_send_does_not_overtake_a_receive_that_nobody_waits_for() {
    with_time_limit(|| {
        let (turnstile, mut config) = (Arc::new(Turnstile::default()), Config::default());
        config.strict_receives = false;
        let guest = Guest::configured(Observed::by(turnstile.clone()), config, Transport::Ring).0;
        let (a, b) = Rig::within(guest).pair_with(deep(RC, 7));
        for turn in 1..=ENOUGH {
            a.receive(0, []);
            wait_for("the worker", || (turnstile.held.load(SeqCst) == turn).then_some(()));
            a.receive(0, []);
            a.post([Wr::write(1, [], b.slot(0))]);
            turnstile.released.store(turn, SeqCst);
            a.sends.expect(1, SUCCESS);
            assert_eq!(turnstile.before_send.load(SeqCst), 2 * turn);
        }
    });
}
