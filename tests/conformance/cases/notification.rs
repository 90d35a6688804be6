//! Completion events.

use std::os::fd::AsRawFd;
use std::thread;

use verbring_fixture::{End, Notifier, Receive, Rig, Setup, Wr};
use verbring_guest::Errno;
use verbring_guest::verbs::qp_state::ERR;
use verbring_guest::verbs::qp_type::RC;
use verbring_guest::verbs::send_flags::SOLICITED;
use verbring_guest::verbs::wc_status::{RETRY_EXC_ERR, SUCCESS, WR_FLUSH_ERR};

cases![
    an_arming_yields_one_event_after_its_entry,
    solicited_only_wakes_for_solicited_receives_and_errors,
    solicited_only_wakes_for_a_send_that_fails_later,
    solicited_only_sleeps_through_plain_receives,
    the_wider_of_two_armings_holds,
    an_entry_between_the_poll_and_the_arming_fires,
    entries_that_a_poll_leaves_behind_fire_again,
    an_unpolled_entry_still_fires_after_a_resize_or_a_neighbours_end,
    an_arming_outlasts_a_resize,
    a_sleeper_misses_nothing_from_a_racing_sender,
    the_notifier_is_readable_exactly_while_an_event_waits,
    the_events_of_a_destroyed_queue_are_discarded,
    a_channel_takes_one_notifier_and_only_an_eventfd,
];

/// A sender, and a receiver that has receives with ids from 0 on.
fn pair(rig: &Rig) -> (End, End) {
    let (a, b) = rig.pair_with(Setup { channel: true, ..Setup::default() });
    b.receive_all((0..64).map(|id| Receive::new(id, [])));
    (a, b)
}

/// Returns once the receive has completed at the adapter.
fn send(from: &End, flags: u32) {
    from.post([Wr::send(0, []).flagged(flags)]);
    from.sends.expect(0, SUCCESS);
}

fn notifier_of(end: &End) -> Notifier {
    let notifier = Notifier::default();
    end.channel().attach_notifier(notifier.descriptor()).unwrap();
    notifier
}

fn an_arming_yields_one_event_after_its_entry(rig: &Rig) {
    let (a, b) = pair(rig);
    for id in (0..12).step_by(2) {
        b.receives.cq.notify(false).unwrap();
        b.expect_no_event();
        a.post([Wr::send(1, []).unsignalled()]);
        b.expect_notice(&b.receives);
        assert_eq!(b.receives.poll().unwrap().map(|wc| wc.wr_id), Some(id));
        send(&a, 0);
        b.receives.expect(id + 1, SUCCESS);
        b.expect_no_event();
    }
}

fn solicited_only_wakes_for_solicited_receives_and_errors(rig: &Rig) {
    let (a, b) = pair(rig);
    [&a.sends, &b.receives].into_iter().for_each(|queue| queue.cq.notify(true).unwrap());
    send(&a, SOLICITED);
    b.expect_notice(&b.receives);
    a.expect_no_event();
    b.receives.cq.notify(true).unwrap();
    b.expect_no_event();
    b.enter(ERR);
    b.expect_notice(&b.receives);
    b.receives.expect(0, SUCCESS);
    b.receives.expect(1, WR_FLUSH_ERR);
}

fn solicited_only_wakes_for_a_send_that_fails_later(rig: &Rig) {
    let (a, b) = rig.pair_with(Setup { channel: true, ..Setup::with_silent_peer() });
    b.enter(ERR);
    a.sends.cq.notify(true).unwrap();
    a.post([Wr::send(1, [])]);
    a.expect_notice(&a.sends);
    a.sends.expect(1, RETRY_EXC_ERR);
}

fn solicited_only_sleeps_through_plain_receives(rig: &Rig) {
    let (a, b) = pair(rig);
    b.receives.cq.notify(true).unwrap();
    send(&a, 0);
    b.expect_no_event();
    send(&a, SOLICITED);
    b.expect_notice(&b.receives);
}

fn the_wider_of_two_armings_holds(rig: &Rig) {
    let (a, b) = pair(rig);
    for armings in [[true, false], [false, true]] {
        armings.into_iter().for_each(|solicited| b.receives.cq.notify(solicited).unwrap());
        send(&a, 0);
        b.expect_notice(&b.receives);
        b.expect_no_event();
    }
}

fn an_entry_between_the_poll_and_the_arming_fires(rig: &Rig) {
    let (a, b) = pair(rig);
    for (solicited_only, flags) in [(false, 0), (true, SOLICITED)] {
        send(&a, flags);
        b.expect_no_event();
        b.receives.cq.notify(solicited_only).unwrap();
        b.expect_notice(&b.receives);
    }
    b.receives.cq.notify(false).unwrap();
    b.expect_no_event();
}

/// Open MPI's connection thread takes at most 20 entries for each event, and then arms.
fn entries_that_a_poll_leaves_behind_fire_again(rig: &Rig) {
    let (a, b) = pair(rig);
    (0..3).for_each(|_| send(&a, 0));
    for id in 0..3 {
        b.receives.cq.notify(false).unwrap();
        b.expect_notice(&b.receives);
        b.receives.expect(id, SUCCESS);
    }
    b.receives.cq.notify(false).unwrap();
    b.expect_no_event();
}

fn an_unpolled_entry_still_fires_after_a_resize_or_a_neighbours_end(rig: &Rig) {
    let end_a_neighbour = |end: &End| {
        let neighbour = end.sibling();
        neighbour.initialise();
        neighbour.receive(0, []);
    };
    let upheavals: [fn(&End); 3] = [
        |end| end.receives.cq.resize(5000).unwrap(),
        |end| end.receives.cq.resize(100).unwrap(),
        end_a_neighbour,
    ];
    for upheaval in upheavals {
        let (a, b) = pair(rig);
        send(&a, 0);
        upheaval(&b);
        b.receives.cq.notify(false).unwrap();
        assert_eq!(b.channel().take_event(), Ok(Some(b.receives.cq.id())));
        b.receives.expect(0, SUCCESS);
    }
}

fn an_arming_outlasts_a_resize(rig: &Rig) {
    let (a, b) = pair(rig);
    b.receives.cq.notify(false).unwrap();
    b.receives.cq.resize(5000).unwrap();
    send(&a, 0);
    b.expect_notice(&b.receives);
    b.receives.expect(0, SUCCESS);
}

fn a_sleeper_misses_nothing_from_a_racing_sender(rig: &Rig) {
    let (a, b) = pair(rig);
    // Each end sleeps for the other's message, so a missed event is never made up for.
    let rally = |end: &End, serves: bool| {
        let notifier = notifier_of(end);
        for round in 0..64 {
            if serves || round > 0 {
                end.post([Wr::send(0, []).unsignalled()]);
            }
            end.receives.cq.notify(false).unwrap();
            while end.receives.poll().unwrap().is_none() {
                notifier.take();
                assert_eq!(end.channel().take_event(), Ok(Some(end.receives.cq.id())));
                end.receives.cq.notify(false).unwrap();
            }
        }
    };
    a.receive_all((0..64).map(|id| Receive::new(id, [])));
    thread::scope(|scope| {
        scope.spawn(|| rally(&a, true));
        scope.spawn(|| {
            rally(&b, false);
            b.post([Wr::send(0, [])]);
        });
    });
}

fn the_notifier_is_readable_exactly_while_an_event_waits(rig: &Rig) {
    let (a, b) = pair(rig);
    let raise = || {
        b.receives.cq.notify(false).unwrap();
        send(&a, 0);
        b.receives.take();
        b.qp.query().unwrap();
    };
    raise();
    let notifier = notifier_of(&b);
    raise();
    for _ in 0..2 {
        notifier.take();
        assert_eq!(b.channel().take_event(), Ok(Some(b.receives.cq.id())));
    }
    assert!(!notifier.is_readable());
    b.expect_no_event();
}

fn the_events_of_a_destroyed_queue_are_discarded(rig: &Rig) {
    let (a, b) = pair(rig);
    let (notifier, other) = (notifier_of(&b), b.cousin(RC));
    [&b, &other].into_iter().for_each(|end| end.receives.cq.notify(false).unwrap());
    other.initialise();
    other.receive(0, []);
    other.enter(ERR);
    notifier.wait();
    send(&a, 0);
    drop(other);
    assert_eq!(b.channel().destroy(), Err(Errno::EBUSY));
    notifier.take();
    assert_eq!(b.channel().take_event(), Ok(Some(b.receives.cq.id())));
    assert!(!notifier.is_readable());
    let destroyed = [b.qp.destroy(), b.sends.cq.destroy(), b.receives.cq.destroy()];
    assert_eq!((destroyed, b.channel().destroy()), ([Ok(()); 3], Ok(())));
}

fn a_channel_takes_one_notifier_and_only_an_eventfd(rig: &Rig) {
    let channel = rig.device().open().unwrap().create_channel().unwrap();
    let (file, notifier) = (tempfile::tempfile().unwrap(), Notifier::default());
    let descriptors = [file.as_raw_fd(), notifier.descriptor(), notifier.descriptor()];
    let outcomes = descriptors.map(|descriptor| channel.attach_notifier(descriptor));
    assert_eq!(outcomes, [Err(Errno::EINVAL), Ok(()), Err(Errno::EBUSY)]);
}
