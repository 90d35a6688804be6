//! Which ports a frame goes to.

use std::thread;
use std::time::Duration;

use verbring_fixture::{Receive, Wr};
use verbring_guest::verbs::flow_type::{ALL_DEFAULT, SNIFFER};
use verbring_guest::verbs::wc_status::SUCCESS;
use verbring_guest::verbs::{ibv_qp_cap, qp_type};

use crate::alone;
use crate::frame::*;
use crate::port::{Port, Queue, RECEIVES, SLOT};

fn promiscuous(port: &Port) -> Queue {
    port.queue(&[Rule::of_type(ALL_DEFAULT)])
}

/// Frames from one port keep their order. So if a later broadcast comes first, `frame` never will.
#[track_caller]
fn expect_path(from: &Queue, frame: Frame, reached: &[&Queue], passed: &[&Queue]) {
    let broadcast = Frame { to: BROADCAST, ..frame }.bytes();
    from.send(&frame.bytes());
    from.send(&broadcast);
    for queue in reached {
        queue.expect(&frame.bytes());
    }
    for queue in reached.iter().chain(passed) {
        queue.expect(&broadcast);
    }
}

#[test]
fn a_frame_is_flooded_until_its_destination_is_known() {
    alone(|| {
        let ports = [(); 3].map(|()| Port::new());
        let [a, b, c] = ports.each_ref().map(promiscuous);
        expect_path(&a, Frame { to: ports[1].mac(), ..IPV4 }, &[&b], &[&c]);
        expect_path(&a, IPV4, &[&b, &c], &[]);
        expect_path(&b, Frame { to: ALICE, from: BOB, ..IPV4 }, &[&a], &[&c]);
        expect_path(&a, IPV4, &[&b], &[&c]);

        // Nobody can draw another port's frames to itself by using its address.
        expect_path(&c, Frame { to: [4; 6], from: ports[1].mac(), ..IPV4 }, &[&a, &b], &[]);
        expect_path(&a, Frame { to: ports[1].mac(), ..IPV4 }, &[&b], &[&c]);
    });
}

#[test]
fn a_new_port_takes_over_the_address_of_one_that_has_ended() {
    alone(|| {
        let first = Port::new();
        let a = promiscuous(&first);
        for _ in 0..3 {
            let port = Port::new();
            let b = promiscuous(&port);
            expect_path(&a, IPV4, &[&b], &[]);
            expect_path(&b, Frame { to: ALICE, from: BOB, ..IPV4 }, &[&a], &[]);
        }
        a.send(&IPV4.bytes());
    });
}

#[test]
fn a_flood_does_not_come_back_to_its_protection_domain() {
    alone(|| {
        let (port, other) = (Port::new(), Port::new());
        let (sender, neighbour) = (promiscuous(&port), promiscuous(&port));
        let (sniffer, remote) = (port.queue(&[Rule::of_type(SNIFFER)]), promiscuous(&other));
        let frames = [BROADCAST, port.mac(), other.mac()].map(|to| Frame { to, ..IPV4 }.bytes());
        frames.iter().for_each(|frame| sender.send(frame));
        assert_eq!(sender.frames(), frames[1..2]);
        assert_eq!(neighbour.frames(), frames[..2]);
        assert_eq!(sniffer.frames(), frames);
        remote.expect(&frames[0]);
        remote.expect(&frames[2]);
    });
}

#[test]
fn a_burst_that_overfills_the_inbox_loses_nothing() {
    const BURST: u64 = 64;
    const LEN: usize = 2000;
    alone(|| {
        let (sender, receiver) = (Port::new(), Port::new());
        let (from, to) = (sender.queue(&[]).end, receiver.empty_queue(&[Rule::normal()]));
        let slot = |id: u64| id as usize * LEN..(id as usize + 1) * LEN;
        to.end.receive_all((0..BURST).map(|id| Receive::new(id, [to.end.at(slot(id))])));
        for id in 0..BURST {
            from.at(slot(id)).fill(id);
            from.at(slot(id)).at(0..6).set(&BROADCAST);
        }
        from.post((0..BURST).map(|id| Wr::send(id, [from.at(slot(id))])));
        from.sends.expect_all(0..BURST, SUCCESS);
        to.end.receives.expect_all(0..BURST, SUCCESS);
        to.end.at(0..BURST as usize * LEN).expect(&from.at(0..BURST as usize * LEN).get());
    });
}

#[test]
fn an_infiniband_port_has_no_raw_packets() {
    use verbring_fixture::Guest;
    use verbring_guest::raw::QpInit;
    use verbring_guest::{Errno, Transport};
    let (guest, machine) = Guest::soft(1, Transport::Ring);
    let context = guest.device.open().unwrap();
    let (pd, cq) = (context.alloc_pd().unwrap(), context.create_cq(1).unwrap());
    let init = QpInit::new(&cq, &cq, qp_type::RAW_PACKET, ibv_qp_cap::default());
    assert_eq!(pd.create_qp(&init).err(), Some(Errno::EOPNOTSUPP));
    assert_eq!(pd.create_wq(&cq, (1, 1), 0).err(), Some(Errno::EOPNOTSUPP));
    assert_eq!(machine.stats().frames, None);
}

#[test]
fn a_queue_that_runs_out_of_receives_pauses_its_sender_but_not_for_ever() {
    alone(|| {
        let (sender, receiver) = (Port::new(), Port::new());
        let (from, queue) = (sender.queue(&[]), promiscuous(&receiver));
        let frames = Vec::from_iter(
            (0..4 * RECEIVES as u16).map(|source_port| Frame { source_port, ..IPV4 }.bytes()),
        );
        frames.iter().for_each(|frame| from.send(frame));
        frames.iter().for_each(|frame| _ = queue.expect(frame));

        frames.iter().for_each(|frame| from.send(frame));
        receiver.expect_count(|counts| counts.no_receive, 3 * RECEIVES);
        assert_eq!(queue.frames(), frames[..RECEIVES as usize]);
    });
}

#[test]
fn every_burst_may_pause_whenever_it_comes_and_from_either_port() {
    const BURST: u64 = 3 * RECEIVES;
    alone(|| {
        let (other, receiver) = (Port::new(), Port::new());
        let queue = promiscuous(&receiver);
        let frame = Frame { to: receiver.mac(), ..IPV4 }.bytes();
        for sender in [&other, &other, &other, &receiver] {
            let from = sender.queue(&[]);
            let source =
                from.end.at(RECEIVES as usize * SLOT..RECEIVES as usize * SLOT + frame.len());
            source.set(&frame);
            from.end.post((0..BURST).map(|id| Wr::send(id, [source])));
            (0..BURST).for_each(|_| _ = queue.expect(&frame));
            // Longer than a pause may last.
            thread::sleep(Duration::from_millis(250));
        }
    });
}

#[test]
fn an_address_that_moves_to_the_senders_port_is_followed() {
    alone(|| {
        let (here, there) = (Port::new(), Port::new());
        let (sender, neighbour) = (here.queue(&[]), promiscuous(&here));
        let from_bob = Frame { to: BROADCAST, from: BOB, ..IPV4 }.bytes();
        there.queue(&[]).send(&from_bob);
        neighbour.expect(&from_bob);
        neighbour.send(&from_bob);
        sender.send(&IPV4.bytes());
        neighbour.expect(&IPV4.bytes());
    });
}
