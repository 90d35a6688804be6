//! Guests that carry their messages themselves, and the cases in which a host must step in.

use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fs, io, ptr};

use verbring_abi::inbox::INBOX_LINES;
use verbring_fixture::adversary::Spy;
use verbring_fixture::{End, Guest, Notifier, Receive, Setup, Wr, pattern, wait_for};
use verbring_guest::verbs::qp_state::ERR;
use verbring_guest::verbs::qp_type::RC;
use verbring_guest::verbs::wc_status::{SUCCESS, WR_FLUSH_ERR};
use verbring_guest::{Errno, Transport};
use verbring_inproc::Machine;
use verbring_testing::{Running, has_kvm, verbring_run};

tests![
    polling_guests_carry_every_size_themselves,
    a_receiver_that_stops_polling_still_gets_its_message,
    sends_that_wait_for_room_go_on_without_a_poll,
    a_send_that_waits_for_room_survives_a_neighbours_failure,
    an_overrun_queue_stays_in_error,
    a_receiver_that_goes_to_sleep_is_woken,
    arming_fires_for_an_entry_that_a_poll_left_behind,
    a_sender_that_sleeps_is_woken_by_its_receiver,
    a_peer_that_has_ended_is_unmapped,
    a_guest_that_keeps_its_lock_harms_only_its_own_connections,
    a_receiver_sees_no_key_or_address_of_the_sender,
    protected_memory_is_left_to_the_host_under_kvm,
];

pub const GUEST_ROLE: &str = "--direct-guest";
const LONGEST: usize = 16 << 10;
/// Enough for the guest under KVM to be on the direct path.
const ROUNDS: u64 = 100;

struct Side {
    end: End,
    machine: Arc<Machine>,
}

impl Side {
    fn new(setup: Setup) -> Self {
        let (guest, machine) = Guest::soft(1, Transport::Ring);
        Self { end: End::new(&Arc::new(guest), setup), machine }
    }

    /// The messages that its guest has sent and received itself.
    fn carried(&self) -> [u64; 2] {
        let direct = self.machine.stats().direct;
        [direct.sent, direct.received]
    }

    fn calls_of(&self, verb: &str) -> u64 {
        self.machine.stats().verbs.get(verb).copied().unwrap_or(0)
    }
}

fn pass(from: &End, to: &End, len: usize) {
    let sent = from.at(0..len).fill(len as u64);
    assert_eq!([from.sends.poll(), to.receives.poll()], [Ok(None); 2]);
    to.receive(1, [to.at(0..len)]);
    from.post([Wr::send(2, [from.at(0..len)])]);
    assert_eq!(to.receives.expect(1, SUCCESS).byte_len as usize, len);
    from.sends.expect(2, SUCCESS);
    to.at(0..len).expect(&sent);
}

/// Passes messages until one has gone without a host, which a busy machine may put off.
fn pass_directly(from: &Side, to: &Side, len: usize) {
    wait_for("a message on the direct path", || {
        let before = [from.carried()[0], to.carried()[1]];
        pass(&from.end, &to.end, len);
        ([from.carried()[0], to.carried()[1]] == before.map(|count| count + 1)).then_some(())
    });
}

fn polling_pair(setup: Setup) -> (Side, Side) {
    let (a, b) = (Side::new(setup), Side::new(setup));
    End::join(&a.end, &b.end);
    pass_directly(&a, &b, 8);
    (a, b)
}

fn polling_guests_carry_every_size_themselves() {
    for shared in [false, true] {
        let (a, b) = polling_pair(Setup { shared, ..Setup::default() });
        // Often enough for the long ones to meet the end of the inbox.
        for len in [0, 1, 32, 33, 4096, LONGEST - 1, LONGEST].repeat(8) {
            pass_directly(&a, &b, len);
            pass_directly(&b, &a, len);
        }
    }
}

fn a_receiver_that_stops_polling_still_gets_its_message() {
    let (Side { end: a, .. }, Side { end: b, .. }) = &polling_pair(Setup::default());
    let sent = a.at(0..100).fill(7);
    b.receive(1, [b.at(100..200)]);
    a.post([Wr::send(2, [a.at(0..100)]).unsignalled()]);
    b.at(100..200).watch_for(&sent);
}

fn sends_that_wait_for_room_go_on_without_a_poll() {
    const COUNT: usize = 20;
    let setup = Setup { memory: (COUNT + 1) * LONGEST, ..Setup::default() };
    let (Side { end: a, .. }, Side { end: b, .. }) = &polling_pair(setup);
    let (sent, place) = (a.at(0..LONGEST).fill(7), |id| b.at(id * LONGEST..(id + 1) * LONGEST));
    b.receive_all((1..=COUNT).map(|id| Receive::new(id as u64, [place(id)])));
    (1..=COUNT).for_each(|id| a.post([Wr::send(id as u64, [a.at(0..LONGEST)])]));
    (1..=COUNT).for_each(|id| place(id).watch_for(&sent));
    a.sends.expect_all(1..=COUNT as u64, SUCCESS);
}

fn a_send_that_waits_for_room_survives_a_neighbours_failure() {
    for _ in 0..100 {
        let (a, b) = polling_pair(Setup::default());
        let (failing, its_peer) = (a.end.cousin(RC), b.end.cousin(RC));
        End::join(&failing, &its_peer);
        pass(&failing, &its_peer, 8);
        pass_directly(&a, &b, 8);
        its_peer.receive(9, [its_peer.slot(0)]);
        b.end.receive_all((0..4).map(|id| Receive::new(id, [b.end.at(0..LONGEST)])));
        failing.post([Wr::send(9, [failing.slot(0)])]);
        a.end.post((0..4).map(|id| Wr::send(id, [a.end.at(0..LONGEST)])));
        its_peer.receives.expect(9, SUCCESS);
        b.end.receives.expect_all(0..3, SUCCESS);
        failing.post([Wr::write(10, [failing.slot(0).with_bad_keys()], its_peer.slot(0))]);
        failing.post([Wr::send(11, [failing.slot(0)])]);
        a.end.sends.expect_all(0..4, SUCCESS);
    }
}

fn an_overrun_queue_stays_in_error() {
    let (a, b) = polling_pair(Setup { depth: 1024, cq_entries: 16, ..Setup::default() });
    let (sender, receiver) = (&a.end, &b.end);
    receiver.receive_all((0..600).map(|id| Receive::new(id, [])));
    let send = |count| {
        for _ in 0..count {
            sender.post([Wr::send(1, [])]);
            wait_for("a completion", || {
                assert_eq!(receiver.sends.poll(), Ok(None));
                sender.sends.poll().unwrap()
            });
        }
    };
    send(500);
    wait_for("the overrun", || receiver.receives.poll().err());
    send(50);
    assert_eq!(receiver.receives.poll(), Err(Errno::EIO));
}

fn with_notifier(end: &End) -> Notifier {
    let notifier = Notifier::default();
    end.channel().attach_notifier(notifier.descriptor()).unwrap();
    notifier
}

fn a_receiver_that_goes_to_sleep_is_woken() {
    let (a, b) = polling_pair(Setup { channel: true, ..Setup::default() });
    let (sender, receiver, notifier) = (&a.end, &b.end, with_notifier(&b.end));
    for arms_first in [true, false] {
        pass_directly(&a, &b, 8);
        receiver.receive(1, []);
        let steps: [&dyn Fn(); 2] = [&|| sender.post([Wr::send(2, []).unsignalled()]), &|| {
            receiver.receives.cq.notify(false).unwrap()
        }];
        steps[usize::from(arms_first)]();
        steps[usize::from(!arms_first)]();
        notifier.take();
        receiver.expect_notice(&receiver.receives);
        receiver.receives.expect(1, SUCCESS);
    }
}

fn arming_fires_for_an_entry_that_a_poll_left_behind() {
    let (a, b) = polling_pair(Setup { channel: true, ..Setup::default() });
    let (sender, receiver, notifier) = (&a.end, &b.end, with_notifier(&b.end));
    receiver.receive_all([1, 2].map(|id| Receive::new(id, [])));
    sender.post([3, 4].map(|id| Wr::send(id, [])));
    receiver.receives.expect(1, SUCCESS);
    sender.sends.expect_all([3, 4], SUCCESS);
    receiver.receives.cq.notify(true).unwrap();
    assert!(!notifier.is_readable());
    receiver.receives.cq.notify(false).unwrap();
    assert!(notifier.is_readable());
}

fn a_sender_that_sleeps_is_woken_by_its_receiver() {
    let (a, b) = polling_pair(Setup { channel: true, ..Setup::default() });
    let (sender, receiver, notifier) = (&a.end, &b.end, with_notifier(&a.end));
    // The receiver's host may be quicker than its guest, and then wakes the sender itself.
    wait_for("a wake-up by the guest", || {
        pass_directly(&a, &b, 8);
        receiver.receive(1, []);
        sender.post([Wr::send(2, [])]);
        sender.sends.cq.notify(false).unwrap();
        receiver.receives.expect(1, SUCCESS);
        notifier.take();
        sender.expect_notice(&sender.sends);
        sender.sends.expect(2, SUCCESS);
        (b.calls_of("wake_peer") > 0).then_some(())
    });
}

fn a_peer_that_has_ended_is_unmapped() {
    let (a, b) = polling_pair(Setup::default());
    drop(b);
    wait_for("the inboxes to go", || {
        assert_eq!(a.end.sends.poll(), Ok(None));
        (a.calls_of("unmap_peer") == 1).then_some(())
    });
}

fn a_guest_that_keeps_its_lock_harms_only_its_own_connections() {
    let (a, b) = polling_pair(Setup::default());
    let (guest, spy) = Spy::start();
    let (own, hostile) = (a.end.cousin(a.end.setup.kind), End::new(&guest, Setup::default()));
    End::join(&own, &hostile);
    pass(&own, &hostile, 8);
    hostile.receive(1, [hostile.slot(0)]);
    wait_for("the lock", || spy.control()[0].compare_exchange(0, 1, Relaxed, Relaxed).ok());
    own.post([Wr::send(2, [own.slot(0)])]);
    pass_directly(&a, &b, 8);
    own.expect_no_completion();
    own.enter(ERR);
    own.sends.expect(2, WR_FLUSH_ERR);
    pass_directly(&b, &a, 8);
}

fn a_receiver_sees_no_key_or_address_of_the_sender() {
    let ((guest, spy), sender) = (Spy::start(), Side::new(Setup::default()).end);
    let receiver = End::new(&guest, Setup::default());
    End::join(&sender, &receiver);
    [8, 300, LONGEST + 1, 8].into_iter().for_each(|len| pass(&sender, &receiver, len));
    let (inbox, own) = (spy.inboxes()[0], sender.slot(0));
    let words = Vec::from_iter(inbox.iter().map(|word| word.load(Relaxed)));
    let first_word = u64::from_ne_bytes(pattern(8, 8).try_into().unwrap());
    assert!(words.contains(&first_word), "the inbox is not the one that was used");
    let is_element = |word: &u64| {
        *word == own.address || *word == u64::from(own.lkey) << 32 | (LONGEST as u64 + 1)
    };
    assert!(!words.iter().any(is_element));
}

/// Answers every message, and one of them with its buffer out of its own reach.
pub fn guest() {
    let end = End::new(&Arc::new(Guest::in_runner(Transport::Ring)), Setup::default());
    println!("at {}", end.describe());
    end.connect_elsewhere(io::stdin().lines().next().unwrap().unwrap().trim());
    let protect = |rights| {
        let start = ptr::with_exposed_provenance_mut(end.slot(0).address as usize);
        // SAFETY: the page is the end's, and nothing refers to it meanwhile.
        assert_eq!(unsafe { libc::mprotect(start, 4096, rights) }, 0);
    };
    for round in 0..=ROUNDS {
        end.receive(1, [end.slot(0)]);
        if round == ROUNDS {
            protect(libc::PROT_NONE);
        }
        end.post([Wr::send(2, [])]);
        end.receives.expect(1, SUCCESS);
        end.sends.expect(2, SUCCESS);
    }
    protect(libc::PROT_READ);
    end.slot(0).expect(&pattern(ROUNDS, 8));
    expect_inboxes_to_keep_their_size();
}

/// Their file goes on with other guests' messages.
fn expect_inboxes_to_keep_their_size() {
    let mut inboxes = 0;
    for line in fs::read_to_string("/proc/self/maps").unwrap().lines() {
        let bounds: Vec<&str> = line.split(['-', ' ']).collect();
        let [start, end] = [0, 1].map(|index| usize::from_str_radix(bounds[index], 16).unwrap());
        if !line.contains("rw-s") || end - start != INBOX_LINES * 64 {
            continue;
        }
        for old_len in [0, end - start] {
            // SAFETY: the call replaces nothing, and the test ends if it moves the inbox.
            let wider = unsafe { libc::mremap(start as _, old_len, 1 << 20, libc::MREMAP_MAYMOVE) };
            assert_eq!(wider, libc::MAP_FAILED);
        }
        inboxes += 1;
    }
    assert_eq!(inboxes, 2);
}

fn protected_memory_is_left_to_the_host_under_kvm() {
    if !has_kvm() {
        return;
    }
    let (Side { end, .. }, mut command) = (&Side::new(Setup::default()), verbring_run!("soft"));
    let mut guest = Running::start(
        command.arg(env::current_exe().unwrap()).arg(GUEST_ROLE).stdin(Stdio::piped()),
    );
    end.connect_elsewhere(&guest.wait_for_line("at "));
    guest.say(&end.describe());
    for round in 0..=ROUNDS {
        end.receive(1, []);
        end.receives.expect(1, SUCCESS);
        end.slot(0).fill(round);
        end.post([Wr::send(2, [end.slot(0)])]);
        end.sends.expect(2, SUCCESS);
    }
    guest.finish().success();
}
