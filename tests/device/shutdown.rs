//! The end of a device, orderly or not.

use std::sync::{Arc, Barrier};

use verbring_abi::entry::Head;
use verbring_abi::ports::{DOORBELL, feature, ring_kind};
use verbring_abi::ring::Producer;
use verbring_fixture::adversary::{BareGuest, entry};
use verbring_fixture::hca::{Nobody, Observed, Observer, Queue};
use verbring_fixture::{End, Guest, Notifier, Receive, Rig, Setup, Wr, wait_for};
use verbring_guest::raw::QpInit;
use verbring_guest::verbs::event_type::DEVICE_FATAL;
use verbring_guest::verbs::wc_status::{SUCCESS, WR_FLUSH_ERR};
use verbring_guest::{Errno, Transport};
use verbring_host::Config;
use verbring_host::hca::{Batch, Refused};

use crate::observed_rig;

tests![
    a_machine_goes_with_its_last_user,
    a_dead_worker_makes_polls_fail,
    a_dead_worker_is_reported_and_makes_posts_fail,
    a_dead_worker_flushes_and_so_wakes_those_who_wait,
    no_queue_is_created_for_a_dead_worker,
    a_panic_in_an_exit_fails_the_verb_and_the_device,
    the_last_requests_are_submitted_before_the_objects_go,
    an_adapter_that_hangs_does_not_hold_the_end_up,
];

fn a_machine_goes_with_its_last_user() {
    let observer = Arc::new(Nobody);
    let (rig, machine) = observed_rig(observer.clone(), 2);
    let (a, b) = rig.pair();
    drop((rig, machine));
    a.post([Wr::write(1, [a.slot(0)], b.slot(0))]);
    a.sends.expect(1, SUCCESS);
    drop((a, b));
    assert_eq!(Arc::strong_count(&observer), 1, "the adapter outlived its guest");
}

struct Saboteur;

impl Observer for Saboteur {
    fn posting(&self, queue: Queue, _: &Batch) -> Result<(), Refused> {
        if queue == Queue::Receive {
            return Ok(());
        }
        // Unlike `panic!`, this prints nothing.
        std::panic::resume_unwind(Box::new(()))
    }
}

fn a_dead_worker_makes_polls_fail() {
    let (rig, machine) = observed_rig(Arc::new(Saboteur), 1);
    let (a, b) = rig.pair();
    // The post fails if the worker dies before it returns.
    let _ = a.try_post([Wr::write(1, [a.slot(0)], b.slot(0))]);
    // A poll before that could take the request to the adapter on this thread.
    wait_for("the worker's call", || (machine.stats().requests == 1).then_some(()));
    let outcome = wait_for("the poll to fail", || a.sends.poll().transpose());
    assert!(outcome.is_err(), "{outcome:?}");
}

/// A pair whose post has killed one of two workers.
fn orphaned_pair() -> (End, End) {
    let (rig, _) = observed_rig(Arc::new(Saboteur), 2);
    let ((a, b), notifier) = (rig.pair(), Notifier::default());
    b.context.attach_notifier(notifier.descriptor()).unwrap();
    // Any other verb could take the request to the adapter on this thread. The post fails if the
    // worker dies before it returns.
    let _ = a.try_post([Wr::write(1, [a.slot(0)], b.slot(0))]);
    notifier.take();
    (a, b)
}

fn a_dead_worker_is_reported_and_makes_posts_fail() {
    let (a, b) = orphaned_pair();
    for end in [&a, &b] {
        end.expect_event(DEVICE_FATAL, None);
        assert_eq!(end.try_post([Wr::send(2, [])]), Err((0, Errno::EIO)));
        assert_eq!(end.try_receive([Receive::new(3, [])]), Err((0, Errno::EIO)));
        assert_eq!([end.qp.destroy(), end.sends.cq.destroy()], [Ok(()); 2]);
    }
}

fn a_dead_worker_flushes_and_so_wakes_those_who_wait() {
    let (rig, _) = observed_rig(Arc::new(Saboteur), 2);
    let (a, b) = rig.pair_with(Setup { channel: true, ..Setup::default() });
    let (fatal, completed) = (Notifier::default(), Notifier::default());
    b.context.attach_notifier(fatal.descriptor()).unwrap();
    b.channel().attach_notifier(completed.descriptor()).unwrap();
    b.receives.cq.notify(true).unwrap();
    b.receive_all((0..64).map(|id| Receive::new(id, [])));
    let _ = a.try_post([Wr::send(1, [])]);
    fatal.take();
    assert!(completed.is_readable());
    b.receives.expect_all(0..64, WR_FLUSH_ERR);
    assert_eq!(b.receives.poll(), Err(Errno::EIO));
}

fn no_queue_is_created_for_a_dead_worker() {
    let (a, _b) = orphaned_pair();
    let init = QpInit::new(&a.sends.cq, &a.sends.cq, a.setup.kind, a.qp.cap());
    assert_eq!(a.pd.create_qp(&init).err(), Some(Errno::EIO));
}

fn a_panic_in_an_exit_fails_the_verb_and_the_device() {
    let (guest, _) = Guest::in_process(Observed::by(Arc::new(Saboteur)), 1, Transport::Exit);
    let (a, b) = Rig::within(guest).pair();
    assert_eq!(a.try_post([Wr::send(1, [])]), Err((0, Errno::EIO)));
    b.expect_event(DEVICE_FATAL, None);
}

/// Meets the test before each post call, and again before it lets the call go on.
struct Gate(Barrier);

impl Observer for Gate {
    fn posting(&self, _: Queue, _: &Batch) -> Result<(), Refused> {
        self.0.wait();
        self.0.wait();
        Ok(())
    }
}

/// A guest that has published a request, and whether it must still ring the doorbell.
fn publishing_guest(gate: &Arc<Gate>) -> (BareGuest, bool) {
    let adapter = Arc::new(Observed::by(gate.clone()));
    let guest = BareGuest::on(adapter, Config::default()).opened(feature::RINGS);
    let qp = guest.looped_qp();
    guest.attach_ring(guest.cq, ring_kind::COMPLETION, 1);
    let (ring, number) = guest.attach_ring(qp, ring_kind::SEND, 1);
    Producer::new(ring).push(entry(Head::default()), &[]);
    let asleep = guest.mark(0, number);
    (guest, asleep)
}

fn the_last_requests_are_submitted_before_the_objects_go() {
    let gate = Arc::new(Gate(Barrier::new(2)));
    let (guest, _) = publishing_guest(&gate);
    let ending = std::thread::spawn(|| drop(guest));
    gate.0.wait();
    gate.0.wait();
    ending.join().unwrap();
    wait_for("the adapter to go", || (Arc::strong_count(&gate) == 1).then_some(()));
}

fn an_adapter_that_hangs_does_not_hold_the_end_up() {
    let gate = Arc::new(Gate(Barrier::new(2)));
    let (guest, asleep) = publishing_guest(&gate);
    if asleep {
        guest.write_port(DOORBELL, 0);
    }
    gate.0.wait();
    drop(guest);
    assert!(Arc::strong_count(&gate) > 1);
    gate.0.wait();
    wait_for("the adapter to go", || (Arc::strong_count(&gate) == 1).then_some(()));
}
