//! How many requests go into one call to the adapter, and who makes it.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use verbring_fixture::hca::{Observer, Queue};
use verbring_fixture::{Receive, Wr, wait_for};
use verbring_guest::verbs::wc_status::SUCCESS;
use verbring_host::hca::{Batch, Refused};

use crate::observed_rig;

tests![
    a_list_of_32_becomes_one_post_call,
    thirty_two_separate_posts_become_one_post_call,
    two_workers_both_serve_queues,
];

#[derive(Default)]
struct Counter {
    calls: Mutex<Vec<(Queue, usize, ThreadId)>>,
    /// While the test holds this, a post call is counted but does not return.
    gate: Mutex<()>,
}

impl Observer for Counter {
    fn posting(&self, queue: Queue, batch: &Batch) -> Result<(), Refused> {
        self.calls.lock().unwrap().push((queue, batch.len(), thread::current().id()));
        drop(self.gate.lock());
        Ok(())
    }
}

impl Counter {
    fn sizes(&self, queue: Queue) -> Vec<usize> {
        let calls = self.calls.lock().unwrap();
        calls.iter().filter(|call| call.0 == queue).map(|call| call.1).collect()
    }
}

fn a_list_of_32_becomes_one_post_call() {
    let counter = Arc::new(Counter::default());
    let (rig, machine) = observed_rig(counter.clone(), 1);
    let (a, b) = rig.pair();
    b.receive_all((0..32).map(|id| Receive::new(id, [b.slot(id)])));
    a.post((0..32).map(|id| Wr::send(id, [a.slot(id)])));
    b.receives.expect_all(0..32, SUCCESS);
    a.sends.expect_all(0..32, SUCCESS);
    assert_eq!([Queue::Send, Queue::Receive].map(|queue| counter.sizes(queue)), [[32], [32]]);

    let stats = machine.stats();
    assert_eq!((stats.requests, stats.completions), (64, 64));
    for batches in [stats.batches.send, stats.batches.recv] {
        assert_eq!((batches.calls, batches.mean, batches.sizes), (1, 32.0, [(32, 1)].into()));
    }
}

fn thirty_two_separate_posts_become_one_post_call() {
    let counter = Arc::new(Counter::default());
    let (rig, _) = observed_rig(counter.clone(), 1);
    let (a, b) = rig.pair();
    let gate = counter.gate.lock().unwrap();
    a.post([Wr::write(99, [a.slot(0)], b.slot(0)).unsignalled()]);
    wait_for("the worker to be held up", || counter.sizes(Queue::Send).pop());
    for id in 0..32 {
        b.receive(id, [b.slot(id)]);
        a.post([Wr::send(id, [a.slot(id)])]);
    }
    drop(gate);
    a.sends.expect_all(0..32, SUCCESS);
    assert_eq!(
        (counter.sizes(Queue::Send), counter.sizes(Queue::Receive)),
        (vec![1, 32], vec![32])
    );
}

fn two_workers_both_serve_queues() {
    let counter = Arc::new(Counter::default());
    let (rig, machine) = observed_rig(counter.clone(), 2);
    let (a, b) = rig.pair();
    // Without a poll or a control verb, this thread never does a worker's job.
    for (from, to) in [(&a, &b), (&b, &a)] {
        let sent = from.slot(0).fill(1);
        from.post([Wr::write(1, [from.slot(0)], to.slot(1))]);
        to.slot(1).watch_for(&sent);
    }
    let posters: HashSet<_> = counter.calls.lock().unwrap().iter().map(|call| call.2).collect();
    assert_eq!(posters.len(), 2);
    assert!(!posters.contains(&thread::current().id()));
    let workers = machine.stats().workers;
    assert_eq!(Vec::from_iter(workers.iter().map(|worker| worker.requests)), [1, 1]);
}
