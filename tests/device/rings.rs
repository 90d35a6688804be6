//! Whatever a guest writes to its rings, it can break only its own queues.

use verbring_abi::Errno;
use verbring_abi::entry::Head;
use verbring_abi::handshake::BOARD_RINGS;
use verbring_abi::ports::{AttachRing, DestroyQp, Enable, feature, ring_kind};
use verbring_abi::ring::{Consumer, Producer};
use verbring_abi::verbs::{qp_state, send_flags, wc_status, wr_opcode};
use verbring_fixture::adversary::{BareGuest, DEPTH, NOWHERE, entry};
use verbring_fixture::{pattern, wait_for};

tests![
    an_invalid_entry_fails_its_queue_pair,
    random_entries_fail_their_queue_pair,
    more_entries_than_the_depth_fail_the_queue_pair,
    marks_for_rings_that_do_not_exist_are_ignored,
    a_ring_must_be_sound_to_be_attached,
];

const SLOTS: u32 = 1024;

/// A guest whose completion queue has a ring.
struct RingGuest {
    bare: BareGuest,
    completions: Consumer,
}

fn empty_write(wr_id: u64) -> Head {
    let (opcode, flags) = (wr_opcode::RDMA_WRITE as u8, send_flags::SIGNALED as u8);
    Head { opcode, flags, wr_id, ..Head::default() }
}

impl RingGuest {
    fn new() -> Self {
        let bare = BareGuest::new(feature::RINGS);
        let completions = Consumer::new(bare.attach_ring(bare.cq, ring_kind::COMPLETION, SLOTS).0);
        Self { bare, completions }
    }

    /// Publishes `entries` on a ring of a new queue pair, and returns that.
    fn publish(&self, kind: u32, entries: impl IntoIterator<Item = [u64; 8]>) -> u64 {
        let qp = self.bare.looped_qp();
        let (ring, number) = self.bare.attach_ring(qp, kind, SLOTS);
        let mut ring = Producer::new(ring);
        entries.into_iter().for_each(|entry| ring.push(entry, &[]));
        self.bare.call_worker(0, number);
        qp
    }

    /// Skips the completions of other requests, and gives the worker no help.
    fn still_carries_traffic(&mut self) {
        const ID: u64 = 0x600d;
        self.publish(ring_kind::SEND, [entry(empty_write(ID))]);
        let status = wait_for("the completion", || {
            let [_, id, status, ..] = self.completions.peek()?;
            self.completions.advance(&mut []);
            self.completions.release();
            (id == ID).then_some(status as u32)
        });
        assert_eq!(status, wc_status::SUCCESS);
    }
}

fn an_invalid_entry_fails_its_queue_pair() {
    let (mut guest, good) = (RingGuest::new(), empty_write(1));
    let inline = good.flags | send_flags::INLINE as u8;
    for (kind, bad) in [
        (ring_kind::SEND, Head { opcode: 0xff, ..good }),
        (ring_kind::SEND, Head { flags: 0x70, ..good }),
        (ring_kind::SEND, Head { body_len: 15, ..good }),
        (ring_kind::SEND, Head { body_len: 48, ..good }),
        (ring_kind::SEND, Head { body_len: u16::MAX, flags: inline, ..good }),
        (ring_kind::SEND, Head { opcode: wr_opcode::RDMA_READ as u8, flags: inline, ..good }),
        (ring_kind::SEND, Head { opcode: wr_opcode::ATOMIC_FETCH_AND_ADD as u8, ..good }),
        (ring_kind::RECEIVE, Head { opcode: wr_opcode::SEND as u8, ..Head::default() }),
        (ring_kind::RECEIVE, Head { body_len: 0xfff0, ..Head::default() }),
    ] {
        let qp = guest.publish(kind, [entry(bad)]);
        assert_eq!(guest.bare.state(qp), qp_state::ERR, "{bad:?}");
        assert_eq!(guest.bare.call(DestroyQp { qp }), 0);
        guest.still_carries_traffic();
    }
}

fn random_entries_fail_their_queue_pair() {
    let mut guest = RingGuest::new();
    for seed in 0..50 {
        let noise = pattern(seed, 64);
        let mut words: [u64; 8] =
            std::array::from_fn(|word| u64::from_ne_bytes(noise.as_chunks().0[word]));
        if seed % 2 == 0 {
            // A sound head lets the random keys and addresses reach the adapter.
            let head = Head { opcode: (seed % 7) as u8, body_len: 32, ..Head::default() };
            words[0] = head.to_words()[0];
        }
        let qp = guest.publish(ring_kind::SEND, [words]);
        assert_eq!(guest.bare.state(qp), qp_state::ERR, "seed {seed}");
        guest.still_carries_traffic();
    }
}

fn more_entries_than_the_depth_fail_the_queue_pair() {
    let mut guest = RingGuest::new();
    let qp = guest.publish(ring_kind::RECEIVE, vec![entry(Head::default()); 3 * DEPTH as usize]);
    assert_eq!(guest.bare.state(qp), qp_state::ERR);
    guest.still_carries_traffic();
}

fn marks_for_rings_that_do_not_exist_are_ignored() {
    let mut guest = RingGuest::new();
    (0..BOARD_RINGS).step_by(61).for_each(|ring| guest.bare.call_worker(0, ring));
    guest.still_carries_traffic();
}

fn a_ring_must_be_sound_to_be_attached() {
    let mut guest = RingGuest::new();
    let bare = &guest.bare;
    let (queue, address) = (bare.looped_qp(), bare.allocate(1 << 16));
    let good = AttachRing { queue, address, slots: 64, kind: ring_kind::SEND };
    for (call, errno) in [
        (AttachRing { address: NOWHERE, ..good }, Errno::EFAULT),
        (AttachRing { address: u64::MAX - 63, ..good }, Errno::EFAULT),
        (AttachRing { address: address + 8, ..good }, Errno::EINVAL),
        (AttachRing { slots: 0, ..good }, Errno::EINVAL),
        (AttachRing { slots: 63, ..good }, Errno::EINVAL),
        (AttachRing { slots: 1 << 31, ..good }, Errno::EINVAL),
        (AttachRing { kind: 99, ..good }, Errno::EINVAL),
        (AttachRing { kind: ring_kind::COMPLETION, ..good }, Errno::EINVAL),
        (AttachRing { queue: bare.cq, ..good }, Errno::EINVAL),
        (good, Errno(0)),
        (good, Errno::EBUSY),
    ] {
        assert_eq!(Errno(bare.call(call).errno), errno);
    }
    let again = Enable { features: feature::RINGS, boards: address, pool: address, pool_len: 64 };
    assert_eq!(bare.call(again), Errno::EBUSY.0);
    guest.still_carries_traffic();
}
