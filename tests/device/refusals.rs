//! The adapter refuses a request that the guest was told is posted. No request may be lost.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use verbring_fixture::hca::{Observed, Observer, Queue};
use verbring_fixture::{Guest, Receive, Rig, Wr};
use verbring_guest::verbs::qp_state::ERR;
use verbring_guest::verbs::wc_status::{LOC_QP_OP_ERR, SUCCESS, WR_FLUSH_ERR};
use verbring_guest::{Errno, Transport};
use verbring_host::hca::{Batch, Refused};

use crate::observed_rig;

tests![
    a_refused_send_fails_and_flushes_what_follows,
    sends_that_wait_ahead_of_a_refused_one_are_flushed_first,
    a_refused_receive_fails_and_flushes_the_others,
    a_refusal_comes_back_from_the_call_on_the_exit_transport,
];

/// Refuses the third request of the first call to one kind of queue.
struct Refuser(Queue, AtomicBool);

fn refusing(queue: Queue) -> Arc<Refuser> {
    Arc::new(Refuser(queue, AtomicBool::new(true)))
}

impl Observer for Refuser {
    fn posting(&self, queue: Queue, _: &Batch) -> Result<(), Refused> {
        let refuse = queue == self.0 && self.1.swap(false, Relaxed);
        if refuse { Err(Refused { index: 2, errno: Errno::EIO }) } else { Ok(()) }
    }
}

fn a_refused_send_fails_and_flushes_what_follows() {
    let (a, b) = observed_rig(refusing(Queue::Send), 1).0.pair();
    let sent = a.slot(0).fill(1);
    let write = |id| Wr::write(id, [a.slot(0)], b.slot(id));
    a.post((0..40).map(|id| if id < 2 { write(id) } else { write(id).unsignalled() }));
    a.sends.expect_all(0..2, SUCCESS);
    a.sends.expect(2, LOC_QP_OP_ERR);
    a.post([write(40)]);
    a.sends.expect_all(3..=40, WR_FLUSH_ERR);
    assert_eq!(a.state(), ERR);
    b.slot(1).expect(&sent);
    b.at(16..400).expect_untouched();
}

fn sends_that_wait_ahead_of_a_refused_one_are_flushed_first() {
    let (a, _b) = observed_rig(refusing(Queue::Send), 1).0.pair();
    a.post((0..4).map(|id| Wr::send(id, [])));
    a.sends.expect_all(0..2, WR_FLUSH_ERR);
    a.sends.expect(2, LOC_QP_OP_ERR);
    a.sends.expect(3, WR_FLUSH_ERR);
    a.expect_no_completion();
}

fn a_refused_receive_fails_and_flushes_the_others() {
    let (a, _b) = observed_rig(refusing(Queue::Receive), 1).0.pair();
    a.receive_all((0..4).map(|id| Receive::new(id, [a.slot(id)])));
    a.receives.expect_all(0..2, WR_FLUSH_ERR);
    a.receives.expect(2, LOC_QP_OP_ERR);
    a.receives.expect(3, WR_FLUSH_ERR);
    assert_eq!(a.state(), ERR);
}

fn a_refusal_comes_back_from_the_call_on_the_exit_transport() {
    let (guest, _) = Guest::in_process(Observed::by(refusing(Queue::Send)), 1, Transport::Exit);
    let (a, b) = Rig::within(guest).pair();
    let write = |id| Wr::write(id, [a.slot(0)], b.slot(id));
    assert_eq!(a.try_post((0..4).map(write)), Err((2, Errno::EIO)));
    a.post([write(9)]);
    a.sends.expect_all([0, 1, 9], SUCCESS);
}
