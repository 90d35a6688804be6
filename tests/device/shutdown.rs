//! The end of a device, orderly or not.

use std::sync::Arc;

use verbring_fixture::hca::{Observer, Queue};
use verbring_fixture::{Wr, wait_for};
use verbring_guest::verbs::wc_status::SUCCESS;
use verbring_host::hca::{Batch, Refused};

use crate::observed_rig;

tests![a_machine_goes_with_its_last_user, a_dead_worker_makes_polls_fail];

struct Bystander;

impl Observer for Bystander {}

fn a_machine_goes_with_its_last_user() {
    let observer = Arc::new(Bystander);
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
    fn posting(&self, _: Queue, _: &Batch) -> Result<(), Refused> {
        // Unlike `panic!`, this prints nothing.
        std::panic::resume_unwind(Box::new(()))
    }
}

fn a_dead_worker_makes_polls_fail() {
    let observer = Arc::new(Saboteur);
    let (rig, machine) = observed_rig(observer, 1);
    let (a, b) = rig.pair();
    a.post([Wr::write(1, [a.slot(0)], b.slot(0))]);
    // A poll before that could take the request to the adapter on this thread.
    wait_for("the worker's call", || (machine.device().stats().requests == 1).then_some(()));
    let outcome = wait_for("the poll to fail", || a.sends.poll().transpose());
    assert!(outcome.is_err(), "{outcome:?}");
}
