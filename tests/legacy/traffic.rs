//! Messages on every kind of queue pair.

use verbring_abi::ports::*;
use verbring_abi::verbs::wr_opcode::*;
use verbring_abi::verbs::*;

use crate::guest::Guest;
use crate::program::{CAP, DEPTH, GROUP, GROUP_LID, Program, QKEY, xrc_reference, xrc_target};

const HEADER: u32 = size_of::<ibv_grh>() as u32;

fn sends_and_writes(p: &Program, [a, b]: [u64; 2]) {
    let (g, there) = (p.guest, p.buffer + 2048);
    for (from, to) in [(a, b), (b, a)] {
        g.ok(PostRecv { qp: to, wr: p.receive(1024), bad_wr: 0 });
        p.run(from, ibv_send_wr { imm_data: 77, ..p.request(SEND_WITH_IMM, b"message", [0; 4]) });
        let wc = p.received(0, b"message");
        assert_eq!((wc.qp_num, wc.imm_data), (p.number(to), 77));
    }
    let write = p.request(RDMA_WRITE, b"written", [there, p.rkey().into(), 0, 0]);
    p.run(a, write);
    assert_eq!(&g.get::<[u8; 7]>(there), b"written");

    let sg_list = g.put(&ibv_sge { addr: g.put(b"unlisted"), length: 8, lkey: 0 });
    p.run(a, ibv_send_wr { sg_list, send_flags: send_flags::INLINE, ..write });
    assert_eq!(&g.get::<[u8; 8]>(there), b"unlisted");
    g.expect(PollCq { cq: p.receives, num_entries: 1, wc: g.allocate(48) }, 0);
}

pub fn reliable(g: &Guest) {
    let p = Program::new(g);
    let init = ibv_qp_init_attr { qp_context: 0xc0ffee, ..p.describe(qp_type::RC) };
    let ([a, b], word, rkey) = (p.pair(init), p.buffer + 3072, p.rkey().into());
    sends_and_writes(&p, [a, b]);
    g.set(word, &40_u64);
    for (opcode, wr, found) in [
        (ATOMIC_FETCH_AND_ADD, [word, 2, 0, rkey], 40),
        (ATOMIC_CMP_AND_SWP, [word, 42, 7, rkey], 42),
        (RDMA_READ, [word, rkey, 0, 0], 7),
    ] {
        p.run(a, p.request(opcode, &[0; 8], wr));
        assert_eq!(g.get::<u64>(p.buffer), found);
    }

    let init_attr = g.allocate(64);
    let attr: ibv_qp_attr = g.ask(|attr| QueryQp { qp: a, attr, attr_mask: !0, init_attr });
    assert_eq!((attr.qp_state, attr.dest_qp_num), (qp_state::RTS, p.number(b)));
    assert_eq!(g.get::<ibv_qp_init_attr>(init_attr), ibv_qp_init_attr { cap: attr.cap, ..init });
    assert!(attr.cap.max_inline_data >= CAP.max_inline_data);
    g.ok(ResizeCq { cq: p.sends, cqe: 500 });
    assert!(g.get::<ibv_cq>(p.sends).cqe >= 500);

    g.expect(DestroyCq { cq: p.sends }, libc::EBUSY);
    [a, b].into_iter().for_each(|qp| g.ok(DestroyQp { qp }));
    g.ok(DestroyCq { cq: p.sends });
    g.expect(DeallocPd { pd: p.pd }, libc::EBUSY);
    g.ok(DeregMr { mr: p.mr });
    g.ok(DeallocPd { pd: p.pd });
}

pub fn unreliable(g: &Guest) {
    let p = Program::new(g);
    sends_and_writes(&p, p.pair(p.describe(qp_type::UC)));
}

fn datagram(p: &Program, ah: u64, to: u32, data: &[u8]) -> ibv_send_wr {
    p.request(SEND, data, [ah, u64::from(QKEY) << 32 | u64::from(to), 0, 0])
}

fn by_gid(dgid: ibv_gid, attr: ibv_ah_attr) -> ibv_ah_attr {
    ibv_ah_attr { is_global: 1, grh: ibv_global_route { dgid, ..attr.grh }, ..attr }
}

pub fn datagrams(g: &Guest) {
    let p @ Program { context, pd, .. } = Program::new(g);
    let [a, b] = p.pair(p.describe(qp_type::UD));
    let gid = g.ask(|gid| QueryGid { context, port_num: 1, index: 0, gid });
    let ah = g.make(CreateAh { pd, attr: g.put(&by_gid(gid, p.here)) });
    g.ok(PostRecv { qp: b, wr: p.receive(1024), bad_wr: 0 });
    p.run(a, datagram(&p, ah, p.number(b), b"question"));
    let question = p.received(HEADER, b"question");

    let (wc, grh) = (g.put(&question), p.buffer + 1024);
    let back: ibv_ah_attr = g.ask(|attr| InitAhFromWc { context, port_num: 1, wc, grh, attr });
    assert_eq!((back.dlid, back.is_global, back.grh.dgid), (p.here.dlid, 1, gid));
    let reply = g.make(CreateAhFromWc { pd, wc, grh, port_num: 1 });
    g.ok(PostRecv { qp: a, wr: p.receive(2048), bad_wr: 0 });
    p.run(b, datagram(&p, reply, question.src_qp, b"answer"));
    assert_eq!(p.received(HEADER, b"answer").src_qp, p.number(b));
    [ah, reply].into_iter().for_each(|ah| g.ok(DestroyAh { ah }));
}

pub fn multicast(g: &Guest) {
    let p = Program::new(g);
    let ([sender, qp], gid, lid) = (p.pair(p.describe(qp_type::UD)), g.put(&GROUP), GROUP_LID);
    let attr = g.put(&by_gid(GROUP, ibv_ah_attr { dlid: lid, ..p.here }));
    g.ok(AttachMcast { qp, gid, lid });
    g.ok(PostRecv { qp, wr: p.receive(1024), bad_wr: 0 });
    p.run(sender, datagram(&p, g.make(CreateAh { pd: p.pd, attr }), 0xff_ffff, b"to all"));
    p.received(HEADER, b"to all");
    g.expect(DestroyQp { qp }, libc::EBUSY);
    g.ok(DetachMcast { qp, gid, lid });
    g.expect(DetachMcast { qp, gid, lid }, libc::EINVAL);
    g.ok(DestroyQp { qp });
}

pub fn shared_receives(g: &Guest) {
    let p = Program::new(g);
    let attr = ibv_srq_attr { max_wr: DEPTH, max_sge: 1, srq_limit: 0 };
    let init_attr = g.put(&ibv_srq_init_attr { attr, ..Default::default() });
    let srq = g.make(CreateSrq { pd: p.pd, init_attr });
    let [a, b] = p.pair(ibv_qp_init_attr { srq, ..p.describe(qp_type::RC) });
    [1024, 2048].into_iter().for_each(|at| g.ok(PostSrqRecv { srq, wr: p.receive(at), bad_wr: 0 }));
    let armed = ibv_srq_attr { srq_limit: 2, ..g.get::<ibv_srq_init_attr>(init_attr).attr };
    g.ok(ModifySrq { srq, attr: g.put(&armed), attr_mask: srq_attr_mask::LIMIT });
    assert_eq!(armed, g.ask(|attr| QuerySrq { srq, attr }));
    for (qp, at) in [(a, 1024), (b, 2048)] {
        p.run(qp, p.request(SEND, b"shared", [0; 4]));
        assert_eq!(p.received(0, b"shared").wr_id, at);
        g.expect(PostRecv { qp, wr: p.receive(at), bad_wr: 0 }, libc::EINVAL);
    }
    let event: ibv_async_event = g.ask(|event| GetAsyncEvent { context: p.context, event });
    assert_eq!((event.element, event.event_type), (srq, event_type::SRQ_LIMIT_REACHED));
    [a, b].into_iter().for_each(|qp| g.ok(DestroyQp { qp }));
    g.expect(DestroySrq { srq }, libc::EBUSY);
    g.observe(AckAsyncEvent { event: g.put(&event) }, |()| g.call(DestroySrq { srq }), 0);
}

pub fn xrc(g: &Guest) {
    let p @ Program { context, .. } = Program::new(g);
    let xrcd = p.open_xrcd();
    let srq = g.make(CreateSrqEx { context, init_attr: g.put(&p.describe_xrc_queue(xrcd)) });
    let (sender, target) =
        (p.create(p.describe(qp_type::XRC_SEND)), p.create_extended(xrc_target(xrcd)));
    p.join(sender, target);
    p.join(target, sender);
    let open_attr = g.put(&xrc_reference(xrcd, p.number(target)));
    let opened = g.make(OpenQp { context, open_attr });
    g.ok(DestroyQp { qp: target });

    g.ok(PostSrqRecv { srq, wr: p.receive(1024), bad_wr: 0 });
    let remote_srqn = g.ask(|srq_num| GetSrqNum { srq, srq_num });
    p.run(sender, ibv_send_wr { remote_srqn, ..p.request(SEND, b"extended", [0; 4]) });
    assert_eq!(p.received(0, b"extended").qp_num, p.number(opened));
    g.expect(CloseXrcd { xrcd }, libc::EBUSY);
    g.ok(DestroyQp { qp: opened });
    g.ok(DestroySrq { srq });
    g.ok(CloseXrcd { xrcd });
}

pub fn refused_requests(g: &Guest) {
    let p = Program::new(g);
    let ([qp, _], bad_wr) = (p.pair(p.describe(qp_type::RC)), g.allocate(8));
    let write = p.request(RDMA_WRITE, b"x", [p.buffer + 1, p.rkey().into(), 0, 0]);
    let second = g.put(&ibv_send_wr { next: g.put(&write), opcode: 99, ..write });
    let wr = g.put(&ibv_send_wr { wr_id: 5, next: second, ..write });
    g.expect(PostSend { qp, wr, bad_wr }, libc::EINVAL);
    assert_eq!((g.get::<u64>(bad_wr), p.next(p.sends).wr_id), (second, 5));

    // A physical address is not a legacy pointer.
    g.expect(PostSend { qp, wr: wr - crate::guest::WINDOW, bad_wr }, libc::EFAULT);
    p.run(qp, ibv_send_wr { wr_id: 6, ..write });
}
