//! XRC: one connection to every shared queue of a domain.

use std::os::fd::AsRawFd;

use libc::{O_CREAT, O_EXCL};
use verbring_fixture::{ALL_RIGHTS, End, Receive, Rig, Setup, Wr};
use verbring_guest::Errno;
use verbring_guest::raw::{Pd, Srq, Xrcd};
use verbring_guest::verbs::event_type::QP_REQ_ERR;
use verbring_guest::verbs::qp_state::{ERR, RTS};
use verbring_guest::verbs::qp_type::XRC_SEND;
use verbring_guest::verbs::wc_status::{REM_ACCESS_ERR, REM_INV_REQ_ERR, SUCCESS};
use verbring_guest::verbs::{ibv_srq_attr, wc_opcode};

cases![
    sends_of_every_shape_arrive,
    writes_reads_and_atomics_work,
    an_atomic_write_works,
    each_queue_has_its_own_receives_completions_and_keys,
    a_number_that_names_no_queue_of_the_domain_fails_both_ends,
    each_end_has_only_its_own_half,
    an_opened_queue_pair_outlives_its_creator,
    the_same_file_gives_the_same_domain,
    a_destroyed_queue_leaves_no_completion,
];

const ATTR: ibv_srq_attr = ibv_srq_attr { max_wr: 4, max_sge: 1, srq_limit: 0 };

/// A sender, a receiver, and the number of the receiver's queue.
fn pair(rig: &Rig) -> (End, End, u32) {
    let (a, b) = rig.pair_with(Setup { inline: 1024, ..Setup::of(XRC_SEND) });
    let number = b.srq().number().unwrap();
    (a, b, number)
}

fn domain(end: &End) -> &Xrcd {
    end.xrcd.as_ref().unwrap()
}

/// A queue that completes to `end.sends`, which a receiver has no other use for.
fn queue(end: &End, pd: &Pd, xrcd: &Xrcd) -> Srq {
    pd.create_srq(ATTR, Some((xrcd, &end.sends.cq))).unwrap()
}

fn sends_of_every_shape_arrive(rig: &Rig) {
    let (a, b, number) = pair(rig);
    let inline = [0, 24, 25, 1024].map(|len| (len, true));
    for (len, inline) in [0, 8, 256, 257, 30_000].map(|len| (len, false)).into_iter().chain(inline)
    {
        let sent = a.at(0..len).fill(len as u64);
        let send = Wr::send(1, [a.at(0..len / 3), a.at(len / 3..len)]).with_immediate(5);
        b.receive(2, [b.at(0..30_000)]);
        a.post([if inline { send.inline() } else { send }.for_queue(number)]);
        let wc = b.receives.expect(2, SUCCESS);
        assert_eq!((wc.byte_len as usize, wc.imm_data, wc.qp_num), (len, 5, b.qp.number()));
        b.at(0..len).expect(&sent);
        a.sends.expect(1, SUCCESS);
    }
}

fn writes_reads_and_atomics_work(rig: &Rig) {
    let (a, b, number) = pair(rig);
    let (from, sent) = (a.at(1000..2000), a.at(1000..2000).fill(1));
    b.receive(9, []);
    let requests = [
        Wr::write(0, [from], b.at(1000..2000)),
        Wr::write(1, [from], b.at(2000..3000)).inline(),
        Wr::write(2, [from], b.at(3000..4000)).with_immediate(1),
        Wr::read(3, [a.at(2000..5000)], b.at(1000..4000)),
        Wr::fetch_add(4, a.slot(0), b.slot(0), 7),
        Wr::compare_swap(5, a.slot(1), b.slot(0), 7, 9),
    ];
    a.post(requests.map(|request| request.for_queue(number)));
    a.sends.expect_all(0..6, SUCCESS);
    assert_eq!(b.receives.expect(9, SUCCESS).opcode, wc_opcode::RECV_RDMA_WITH_IMM);
    a.at(2000..5000).expect(&sent.repeat(3));
    assert_eq!([a.slot(1), b.slot(0)].map(|slot| slot.word()), [7, 9]);
}

fn an_atomic_write_works(rig: &Rig) {
    let (a, b, number) = pair(rig);
    let sent = a.slot(0).fill(1);
    a.post([Wr::atomic_write(1, a.slot(0), b.slot(1)).for_queue(number)]);
    a.sends.expect(1, SUCCESS);
    b.slot(1).expect(&sent);
}

fn each_queue_has_its_own_receives_completions_and_keys(rig: &Rig) {
    let (a, b, first) = pair(rig);
    let pd = b.context.alloc_pd().unwrap();
    let region = b.try_register(&pd, 0..16, b.slot(0).address, ALL_RIGHTS).unwrap();
    let (other, sent) = (queue(&b, &pd, domain(&b)), a.slot(0).fill(1));
    let second = other.number().unwrap();
    b.receive_all([1, 2].map(|id| Receive::new(id, [b.slot(2)])));
    b.try_receive_on(Some(&other), [Receive::new(3, [b.slot(0).under(&region)])]).unwrap();
    a.post([first, second, first].map(|number| Wr::send(4, [a.slot(0)]).for_queue(number)));
    b.receives.expect_all([1, 2], SUCCESS);
    b.sends.expect(3, SUCCESS);

    let write = |id| Wr::write(id, [a.slot(0)], b.slot(1).under(&region));
    a.post([write(5).for_queue(second), write(6).for_queue(first)]);
    a.sends.expect_all([4, 4, 4, 5], SUCCESS);
    a.sends.expect(6, REM_ACCESS_ERR);
    b.at(0..24).expect(&sent.repeat(3));
}

fn a_number_that_names_no_queue_of_the_domain_fails_both_ends(rig: &Rig) {
    for (exists, writes) in [(false, false), (false, true), (true, false), (true, true)] {
        let (a, b, _) = pair(rig);
        let foreign = queue(&b, &b.pd, &b.context.open_xrcd(-1, O_CREAT).unwrap());
        b.try_receive_on(Some(&foreign), [Receive::new(1, [])]).unwrap();
        let request = if writes { Wr::write(2, [a.slot(0)], b.slot(0)) } else { Wr::send(2, []) };
        a.post([request.for_queue(if exists { foreign.number().unwrap() } else { 0 })]);
        a.sends.expect(2, REM_INV_REQ_ERR);
        b.expect_event(QP_REQ_ERR, b.qp.id());
        a.expect_failed(ERR);
        b.expect_failed(ERR);
    }
}

fn each_end_has_only_its_own_half(rig: &Rig) {
    let (a, b, number) = pair(rig);
    let refusals = [
        a.try_receive([Receive::new(1, [])]),
        b.try_receive_on(None, [Receive::new(1, [])]),
        b.try_post([Wr::send(1, []).for_queue(number)]),
    ];
    assert_eq!(refusals, [Err((0, Errno::EINVAL)); 3]);
    assert!(a.pd.create_srq(ATTR, None).unwrap().number().is_err());
}

fn an_opened_queue_pair_outlives_its_creator(rig: &Rig) {
    let (a, b, number) = pair(rig);
    let opened = domain(&b).open_qp(b.qp.number()).unwrap();
    b.qp.destroy().unwrap();
    assert_eq!((opened.number(), opened.query().unwrap().qp_state), (b.qp.number(), RTS));
    b.receive(1, []);
    a.post([Wr::send(2, []).for_queue(number)]);
    b.receives.expect(1, SUCCESS);
    opened.destroy().unwrap();
    assert_eq!(domain(&b).open_qp(b.qp.number()).err(), Some(Errno::EINVAL));
}

fn the_same_file_gives_the_same_domain(rig: &Rig) {
    let [here, there] = [(); 2].map(|()| rig.device().open().unwrap());
    let files = [(); 2].map(|()| tempfile::tempfile().unwrap());
    let [file, other] = files.each_ref().map(AsRawFd::as_raw_fd);
    assert!(here.open_xrcd(file, 0).is_err());
    let created = here.open_xrcd(file, O_CREAT | O_EXCL).unwrap();
    assert!(there.open_xrcd(file, O_CREAT | O_EXCL).is_err());
    let qp = created.create_qp().unwrap();
    let open = |file| there.open_xrcd(file, O_CREAT).unwrap().open_qp(qp.number()).err();
    assert_eq!([file, other, -1].map(open), [None, Some(Errno::EINVAL), Some(Errno::EINVAL)]);
    assert_eq!(created.destroy(), Err(Errno::EBUSY));
    assert_eq!([qp.destroy(), created.destroy()], [Ok(()); 2]);
    assert!(here.open_xrcd(file, 0).is_err(), "the domain outlived its last user");
}

fn a_destroyed_queue_leaves_no_completion(rig: &Rig) {
    let (a, b, number) = pair(rig);
    b.receive_all([1, 2].map(|id| Receive::new(id, [])));
    a.post([Wr::send(3, []).for_queue(number)]);
    a.sends.expect(3, SUCCESS);
    assert_eq!([b.receives.cq.destroy(), b.srq().destroy()], [Err(Errno::EBUSY), Ok(())]);
    b.expect_no_completion();
    a.post([Wr::send(4, []).for_queue(number)]);
    a.sends.expect(4, REM_INV_REQ_ERR);
}
