//! Asynchronous events.

use verbring_fixture::{End, Notifier, Receive, Rig, Setup, Wr};
use verbring_guest::verbs::event_type::{COMM_EST, CQ_ERR, QP_ACCESS_ERR, QP_REQ_ERR, SQ_DRAINED};
use verbring_guest::verbs::ibv_qp_attr;
use verbring_guest::verbs::qp_attr_mask::{EN_SQD_ASYNC_NOTIFY, STATE};
use verbring_guest::verbs::qp_state::{RTS, SQD};
use verbring_guest::verbs::wc_status::{REM_ACCESS_ERR, REM_INV_REQ_ERR, SUCCESS};

cases![
    an_overrun_is_reported_once,
    a_responder_reports_what_it_refuses,
    an_error_does_not_overtake_completions,
    the_first_message_in_rtr_establishes_the_connection,
    a_drain_is_reported_on_request_after_its_completions,
    the_notifier_counts_events_until_their_subject_goes,
];

fn stray_write<'a>(a: &'a End, b: &End) -> Wr<'a> {
    Wr::write(99, [a.slot(0)], b.slot(0).with_bad_keys())
}

fn an_overrun_is_reported_once(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup { depth: 512, cq_entries: 4, ..Setup::default() });
    a.post((0..512).map(|id| Wr::write(id, [], b.slot(0))));
    a.expect_event(CQ_ERR, a.sends.cq.id());
    a.expect_no_event();
}

fn a_responder_reports_what_it_refuses(rig: &Rig) {
    for index in 0..3 {
        let (a, b) = rig.pair();
        let (request, status, event) = match index {
            0 => (stray_write(&a, &b), REM_ACCESS_ERR, QP_ACCESS_ERR),
            1 => (stray_write(&a, &b).with_immediate(0), REM_ACCESS_ERR, QP_ACCESS_ERR),
            _ => (Wr::fetch_add(99, a.slot(0), b.at(1..9), 1), REM_INV_REQ_ERR, QP_REQ_ERR),
        };
        b.receive(1, []);
        a.post([request]);
        a.sends.expect(99, status);
        b.expect_event(event, b.qp.id());
        [&a, &b].into_iter().for_each(End::expect_no_event);
    }
}

fn an_error_does_not_overtake_completions(rig: &Rig) {
    let (a, b) = rig.pair();
    b.receive_all((0..50).map(|id| Receive::new(id, [])));
    a.post((0..50).map(|id| Wr::send(id, [])).chain([stray_write(&a, &b)]));
    b.expect_event(QP_ACCESS_ERR, b.qp.id());
    (0..50).for_each(|id| assert_eq!(b.receives.poll().unwrap().map(|wc| wc.wr_id), Some(id)));
}

fn the_first_message_in_rtr_establishes_the_connection(rig: &Rig) {
    let (a, b) = rig.unconnected(Setup::default());
    a.connect(b.address());
    b.initialise();
    b.start_receiving(a.address());
    b.receive_all([1, 2].map(|id| Receive::new(id, [])));
    b.expect_no_event();
    a.post([1, 2].map(|id| Wr::send(id, [])));
    b.receives.expect_all([1, 2], SUCCESS);
    b.expect_event(COMM_EST, b.qp.id());
    b.start_sending();
    a.receive(3, []);
    b.post([Wr::send(4, [])]);
    a.receives.expect(3, SUCCESS);
    [&a, &b].into_iter().for_each(End::expect_no_event);
}

fn a_drain_is_reported_on_request_after_its_completions(rig: &Rig) {
    let (a, b) = rig.pair();
    a.enter(SQD);
    a.expect_no_event();
    a.enter(RTS);
    b.receive_all((0..20).map(|id| Receive::new(id, [])));
    b.qp.query().unwrap();
    a.post((0..20).map(|id| Wr::send(id, [])));
    let attr = ibv_qp_attr { qp_state: SQD, en_sqd_async_notify: 1, ..Default::default() };
    a.qp.modify(&attr, STATE | EN_SQD_ASYNC_NOTIFY).unwrap();
    a.expect_event(SQ_DRAINED, a.qp.id());
    (0..20).for_each(|id| assert_eq!(a.sends.poll().unwrap().map(|wc| wc.wr_id), Some(id)));
    assert_eq!(a.qp.query().unwrap().sq_draining, 0);
    a.expect_no_event();
}

fn the_notifier_counts_events_until_their_subject_goes(rig: &Rig) {
    let ((a, b), notifier) = (rig.pair(), Notifier::default());
    b.context.attach_notifier(notifier.descriptor()).unwrap();
    assert!(!notifier.is_readable());
    a.post([stray_write(&a, &b)]);
    notifier.wait();
    b.qp.destroy().unwrap();
    assert!(!notifier.is_readable());
    b.expect_no_event();
}
