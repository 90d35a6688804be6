//! Waiting for events inside the exit.

use std::thread;
use std::time::Duration;

use verbring_abi::ports::*;
use verbring_abi::verbs::*;

use crate::guest::Guest;
use crate::program::Program;

/// Runs `wait` on a second vCPU, which must not return before `cause` has begun.
fn woken<T: Send>(wait: impl FnOnce() -> T + Send, cause: impl FnOnce()) -> T {
    thread::scope(|scope| {
        let waiter = scope.spawn(wait);
        thread::sleep(Duration::from_millis(20));
        assert!(!waiter.is_finished());
        cause();
        waiter.join().unwrap()
    })
}

pub fn completion_events(g: &Guest) {
    let mut p @ Program { context, .. } = Program::new(g);
    let channel = g.make(CreateCompChannel { context });
    // Not an address: the host must hand it back as it is.
    let opaque = 0x1234;
    let cq = g.make(CreateCq { context, cqe: 8, cq_context: opaque, channel, comp_vector: 0 });
    p.receives = cq;
    let [a, b] = p.pair(p.describe(qp_type::RC));
    let wait = || {
        let cq_context = g.allocate(8);
        [g.ask(|cq| GetCqEvent { channel, cq, cq_context }), g.get::<u64>(cq_context)]
    };
    let send = |send_flags| {
        g.ok(PostRecv { qp: b, wr: p.receive(1024), bad_wr: 0 });
        p.run(a, ibv_send_wr { send_flags, ..p.request(wr_opcode::SEND, b"wake", [0; 4]) });
        p.received(0, b"wake");
    };
    g.ok(ReqNotifyCq { cq, solicited_only: 0 });
    assert_eq!(woken(wait, || send(0)), [cq, opaque]);
    g.ok(ReqNotifyCq { cq, solicited_only: 1 });
    // A real adapter's guest is woken by every receive.
    if std::env::var_os(crate::back_end::NESTED).is_none() {
        send(0);
    }
    assert_eq!(woken(wait, || send(send_flags::SOLICITED)), [cq, opaque]);

    [a, b].into_iter().for_each(|qp| g.ok(DestroyQp { qp }));
    g.expect(DestroyCompChannel { channel }, libc::EBUSY);
    for outcome in [libc::EBUSY, 0] {
        g.observe(AckCqEvents { cq, nevents: 1 }, |()| g.call(DestroyCq { cq }), outcome);
    }
    g.ok(DestroyCompChannel { channel });
}

/// Raises `IBV_EVENT_SQ_DRAINED`.
pub fn drain(p: &Program, qp: u64) {
    let attr = ibv_qp_attr { en_sqd_async_notify: 1, ..Default::default() };
    p.change(qp, attr, qp_state::SQD, qp_attr_mask::EN_SQD_ASYNC_NOTIFY);
    p.change(qp, attr, qp_state::RTS, 0);
}

pub fn asynchronous_events(g: &Guest) {
    let p @ Program { context, .. } = Program::new(g);
    let [gone, qp] = p.pair(p.describe(qp_type::RC));
    drain(&p, gone);
    g.ok(DestroyQp { qp: gone });

    let wait = || g.ask(|event| GetAsyncEvent { context, event });
    let event: ibv_async_event = woken(wait, || drain(&p, qp));
    assert_eq!((event.element, event.event_type), (qp, event_type::SQ_DRAINED));
    g.expect(DestroyQp { qp }, libc::EBUSY);
    g.observe(AckAsyncEvent { event: g.put(&event) }, |()| g.call(DestroyQp { qp }), 0);
}

pub fn closing_ends_a_wait(g: &Guest) {
    let Program { context, .. } = Program::new(g);
    let (channel, room) = (g.make(CreateCompChannel { context }), g.allocate(0));
    let on_channel = || g.call(GetCqEvent { channel, cq: room, cq_context: room });
    assert_eq!(woken(on_channel, || g.ok(DestroyCompChannel { channel })), -1);
    let on_context = || g.call(GetAsyncEvent { context, event: room });
    assert_eq!(woken(on_context, || g.ok(CloseDevice { context })), -1);
}
