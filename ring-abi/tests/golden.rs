//! The bytes of ABI version 1, as `docs/abi.md` gives them. Guests in the field rely on every one, so
//! a later version may add to this file and never change it.

use std::fmt::Write;

use verbring_abi::Line;
use verbring_abi::entry::{Completion, Head, MAX_REQUEST_WORDS};
use verbring_abi::handshake::{BOARD_LINES, Board, Patience, Watch};
use verbring_abi::ports::*;
use verbring_abi::ring::{Consumer, Producer, Ring};
use verbring_abi::validate::{Rules, encode};
use verbring_abi::verbs::*;
use zerocopy::{FromZeros, IntoBytes};

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |text, byte| format!("{text}{byte:02x}"))
}

/// The words that are not zero once `write` has had `count` zeroed lines, each after its offset.
fn written(count: usize, write: impl FnOnce(&[Line])) -> String {
    let memory = Vec::from_iter((0..count).map(|_| Line::default()));
    write(&memory);
    // SAFETY: a line is 64 bytes without padding, and nothing writes to them any more.
    let words = unsafe { std::slice::from_raw_parts(memory.as_ptr().cast::<[u8; 8]>(), 8 * count) };
    let used = (0..).step_by(8).zip(words).filter(|(_, word)| **word != [0; 8]);
    Vec::from_iter(used.map(|(offset, word)| format!("{offset}:{}", hex(word)))).join(" ")
}

/// A ring that holds one send request of a queue pair of this type.
fn ring_with(kind: u32, wr: ibv_send_wr, length: u32) -> String {
    let cap = ibv_qp_cap { max_send_sge: 1, max_inline_data: 64, ..Default::default() };
    let sges = [ibv_sge { addr: 0x3031, length, lkey: 0x40 }];
    let sges = &sges[..usize::from(length > 0)];
    let wr = ibv_send_wr { wr_id: 0x1011, num_sge: sges.len() as i32, ..wr };
    let (head, mut words) =
        (Rules::for_sends(kind, &cap).send_head(&wr, sges).unwrap(), [0; MAX_REQUEST_WORDS]);
    let read = |_, data: &mut [u8]| {
        data.iter_mut().zip(1..).for_each(|(to, byte)| *to = byte);
        Ok(())
    };
    encode(head, wr.operands(), sges, &mut words, read).unwrap();
    let (first, extra) = words.split_first_chunk().unwrap();
    written(6, |lines| Producer::new(Ring::new(lines)).push(*first, &extra[..head.extra_words()]))
}

#[test]
fn requests() {
    use wr_opcode::*;
    let wr = |opcode, send_flags, wr| ibv_send_wr { opcode, send_flags, wr, ..Default::default() };
    let write = ibv_send_wr { imm_data: 0x50, ..wr(RDMA_WRITE_WITH_IMM, 7, [0x2021, 0x22, 0, 0]) };
    let atomic =
        ibv_send_wr { remote_srqn: 0x60, ..wr(ATOMIC_CMP_AND_SWP, 2, [0x2020, 0x70, 0x71, 0x22]) };
    let bind_info =
        ibv_mw_bind_info { mr: 0x40, addr: 0x2021, length: 0x70, mw_access_flags: 6, _padding: 0 };
    let bind = ibv_send_wr { mw: 0x8100, mw_rkey: 0x8101, bind_info, ..wr(BIND_MW, 0, [0; 4]) };
    assert_eq!(
        ring_with(qp_type::RC, write, 9),
        "256:0100000001071000 264:1110000000000000 272:2120000000000000 280:2200000050000000 \
         288:3130000000000000 296:0900000040000000"
    );
    assert_eq!(
        ring_with(qp_type::UD, wr(SEND, 8, [0x90, 0x92 << 32 | 0x91, 0, 0]), 34),
        "256:0100000002082200 264:1110000000000000 272:9000000092000000 280:9100000000000000 \
         288:0102030405060708 296:090a0b0c0d0e0f10 304:1112131415161718 312:191a1b1c1d1e1f20 \
         320:0200000000000000 328:2122000000000000"
    );
    assert_eq!(
        ring_with(qp_type::XRC_SEND, atomic, 8),
        "256:0100000005422800 264:1110000000000000 272:2020000000000000 280:2200000000000000 \
         288:6000000000000000 296:7000000000000000 304:7100000000000000 312:3130000000000000 \
         320:0200000000000000 328:0800000040000000"
    );
    assert_eq!(
        ring_with(qp_type::RC, bind, 0),
        "256:0100000008001000 264:1110000000000000 272:2120000000000000 280:0181000040000000 \
         288:7000000000000000 296:0600000000810000"
    );
    let receive = Rules::for_receives(2).receive_head(0x1011, &[ibv_sge::default(); 2]).unwrap();
    assert_eq!(receive, Head { body_len: 32, wr_id: 0x1011, ..Head::default() });
}

#[test]
fn completions_and_ring_headers() {
    let wc = ibv_wc {
        wr_id: 0x11,
        status: 5,
        opcode: 128,
        qp_num: 0x22,
        slid: 0x33,
        ..Default::default()
    };
    let completion = Completion { flow_tag: 0x44, timestamp: 0x55, ..wc.into() };
    let traffic = |lines: &[Line]| {
        let (mut producer, mut consumer) =
            (Producer::new(Ring::new(lines)), Consumer::new(Ring::new(lines)));
        for _ in 0..2 {
            producer.push(zerocopy::transmute!(completion), &[]);
            consumer.advance(&mut []);
        }
        consumer.release();
        consumer.give_receipt();
        producer.ring().close();
    };
    assert_eq!(
        written(5, traffic),
        "0:0200000000000000 128:0100000000000000 136:0200000000000000 256:0200000044000000 \
         264:1100000000000000 272:0500000080000000 288:0000000022000000 304:0000330000000000 \
         312:5500000000000000"
    );
    assert_eq!(written(5, |lines| Watch::of(Ring::new(lines)).begin()), "0:0100000000000000");
}

#[test]
fn boards() {
    let used = |lines: &[Line]| {
        let board = Board::new(lines);
        board.advise(Patience { polls: 0x20, crowded: true });
        assert!(
            ![0, 1033, 65535].map(|ring| board.mark(ring)).contains(&true)
                && !board.announce_sleep()
        );
    };
    assert_eq!(
        written(BOARD_LINES, used),
        "0:0100000000000000 8:2000000001000000 128:0300000000000080 256:0100000000000000 \
         384:0002000000000000 8440:0000000000000080"
    );
}

/// A verb's port, each argument's offset, and the result's offset and size.
macro_rules! blocks {
    ($($verb:ident { $($field:ident)* })*) => {{
        let mut text = String::new();
        $(
            write!(text, "{:#x}", <$verb as Call>::VERB.ports()[0]).unwrap();
            $(write!(text, " {}", std::mem::offset_of!($verb, $field)).unwrap();)*
            write!(text, " -> {}+{}; ", size_of::<$verb>(), size_of::<<$verb as Call>::Result>()).unwrap();
        )*
        text
    }};
}

#[test]
fn extension_ports() {
    assert_eq!((verbring_abi::VERSION, DOORBELL, WAIT, ANY_VERB), (1, 0x6a0, 0x6a1, 0x6bf));
    assert_eq!((ANY_VERB_BY_PAGE, PAGE), (0x6be, 4096));
    assert_eq!(hex(WANT_ERRNO.as_bytes()), "6572726e6f3f00a5");
    assert_eq!(
        blocks! {
            Hello { version }
            Enable { features boards pool pool_len }
            RegMrExtents { pd iova extents count access }
            AttachRing { queue address slots kind }
            AttachNotifier { object descriptor }
            ReregMrExtents { mr flags pd iova extents count access }
            PollCqExtended { cq num_entries completions }
            PostSendAll { qp wr bad_wr count }
            QueryGidEntry { context port_num index entry }
            Submit {}
            EnableDirect { control }
            ShareQp { qp }
            MapPeer { address }
            UnmapPeer { peer }
            WakePeer { peer }
            OpenCmChannel { context }
            CloseCmChannel { channel }
            CmCommand { channel command len }
        },
        "0x6a2 0 -> 4+32; 0x6a3 0 8 16 24 -> 32+4; 0x6a4 0 8 16 24 28 -> 32+8; \
         0x6a5 0 8 16 20 -> 24+12; 0x6a6 0 8 -> 12+4; 0x6a7 0 8 12 20 28 36 40 -> 44+4; \
         0x6a8 0 8 12 -> 20+4; 0x6a9 0 8 16 24 -> 28+4; 0x6aa 0 8 9 13 -> 21+4; 0x6ab -> 0+0; \
         0x6ac 0 -> 8+4; 0x6ad 0 -> 8+8; 0x6ae 0 -> 8+16; 0x6af 0 -> 4+4; 0x6b0 0 -> 4+0; \
         0x6b1 0 -> 8+8; 0x6b2 0 -> 8+4; 0x6b3 0 8 16 -> 20+4; "
    );
    let offer = Offer {
        version: 1,
        workers: 2,
        features: 3,
        window_base: 4,
        early_ports: 5,
        ..Offer::new_zeroed()
    };
    assert_eq!(
        hex(offer.as_bytes()),
        "0100000002000000030000000000000004000000000000000500000000000000"
    );
    assert_eq!(
        hex(Attached { errno: 1, worker: 2, ring: 3 }.as_bytes()),
        "010000000200000003000000"
    );
    assert_eq!(Extent { address: 1, len: 2 }.as_bytes(), [1_u64, 2].as_bytes());
    use feature::*;
    assert_eq!([RINGS, HOST_FENCING, GUEST_WAITS, RECEIPTS, STRICT_RECEIVES], [1, 2, 4, 8, 16]);
    assert_eq!(DIRECT, 32);
    let mapped = Mapped { errno: 1, peer: 2, link: 3, lid: 4 };
    assert_eq!(mapped.as_bytes(), [1_u32, 2, 3, 4].as_bytes());
    assert_eq!([ring_kind::SEND, ring_kind::RECEIVE, ring_kind::COMPLETION], [0, 1, 2]);
}

#[test]
fn moved_ports_keep_their_order_and_stay_apart() {
    let mut map = PortMap::default();
    assert!(
        Verb::ALL.iter().flat_map(|verb| verb.ports()).all(|port| map.usual(*port) == Some(*port))
    );
    (map.early, map.late, map.extensions) = (Some(0x1000), None, 0xffe0);
    assert!(map.is_sound() && map.ports().count() == 97 + 32);
    assert!(
        map.ports().all(|port| map.usual(port).and_then(|usual| map.actual(usual)) == Some(port))
    );
    assert_eq!(
        [0x510, 0x570, 0x610, 0x6bf].map(|it| map.actual(it)),
        [Some(0x1000), Some(0x1060), None, Some(0xffff)]
    );
    assert_eq!([0x510, 0xfff, 0x1061].map(|port| map.usual(port)), [None; 3]);
    for clash in [0, 0xfe1, 0x1000, 0x1060, 0xffe1] {
        map.extensions = clash;
        assert!(!map.is_sound(), "{clash:#x}");
    }
}
