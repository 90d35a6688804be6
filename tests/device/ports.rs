//! Whatever a guest writes to the ports, it gets an error and the device goes on.

use verbring_abi::Errno;
use verbring_abi::ports::*;
use verbring_abi::verbs::{
    ibv_qp, ibv_recv_wr, ibv_send_wr, ibv_wc, qp_state, send_flags, wr_opcode,
};
use verbring_fixture::adversary::{BareGuest, DEPTH, NOWHERE};
use verbring_fixture::pattern;
use verbring_guest::Platform;

tests![
    a_block_outside_memory_is_ignored,
    a_write_to_another_port_is_declined,
    threads_call_by_page_at_once,
    a_verb_whose_result_has_nowhere_to_go_takes_no_effect,
    a_bad_pointer_in_a_block_is_a_fault,
    forged_stale_and_mistyped_handles_are_invalid,
    what_the_pool_shows_is_never_read_back,
    a_circular_list_ends,
    a_device_outlives_its_list_while_it_is_open,
    random_blocks_do_no_harm,
];

const EINVAL: i32 = Errno::EINVAL.0;
const EFAULT: i32 = Errno::EFAULT.0;

fn empty_write() -> ibv_send_wr {
    let (opcode, send_flags) = (wr_opcode::RDMA_WRITE, send_flags::SIGNALED);
    ibv_send_wr { wr_id: 7, opcode, send_flags, ..Default::default() }
}

#[track_caller]
fn still_carries_traffic(guest: &BareGuest, qp: u64) {
    let (wr, wc) = (guest.put(empty_write()), guest.allocate(64));
    assert_eq!(guest.call(PostSend { qp, wr, bad_wr: 0 }), 0);
    assert_eq!(guest.call(PollCq { cq: guest.cq, num_entries: 1, wc }), 1);
    let wc: ibv_wc = guest.get(wc);
    assert_eq!((wc.wr_id, wc.status), (7, 0));
}

fn a_block_outside_memory_is_ignored() {
    let guest = BareGuest::new(0);
    let qp = guest.looped_qp();
    for port in PortMap::default().ports() {
        for block in [0, 1, NOWHERE as u32, u32::MAX] {
            assert!(guest.write_port(port, block));
        }
    }
    still_carries_traffic(&guest, qp);
}

fn a_write_to_another_port_is_declined() {
    let guest = BareGuest::new(0);
    let before = guest.machine.stats().exits.verbs;
    for port in [0, 0x50f, 0x571, 0x69f, 0x6c0, 0xffff] {
        assert!(!guest.write_port(port, guest.allocate(128) as u32), "{port:#x}");
    }
    assert_eq!(guest.machine.stats().exits.verbs, before);
}

fn threads_call_by_page_at_once() {
    let guest = BareGuest::new(0);
    let call = |page: u64, rkey: u32| {
        guest.set(page, u64::from(Verb::IncRkey.ports()[0]));
        guest.set(page + 8, [rkey, 0]);
        guest.write_port(ANY_VERB_BY_PAGE, (page / PAGE) as u32);
        assert_eq!(guest.get::<u32>(page + 12), rkey + 1);
    };
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let page = guest.allocate(16);
            scope.spawn(move || (0..10_000).for_each(|n| call(page, thread << 24 | n << 8)));
        }
    });
}

fn a_verb_whose_result_has_nowhere_to_go_takes_no_effect() {
    let guest = BareGuest::new(0);
    let qp = guest.looped_qp();
    let page = guest.machine.buffer(1).unwrap().addr().get();
    let rest = guest.machine.translate(page, usize::MAX).unwrap();
    let block = rest.address + rest.len - size_of::<DestroyQp>() as u64;
    guest.set(block, DestroyQp { qp });
    guest.write_port(Verb::DestroyQp.ports()[0], block as u32);
    still_carries_traffic(&guest, qp);
}

fn a_bad_pointer_in_a_block_is_a_fault() {
    let guest = BareGuest::new(0);
    let (qp, BareGuest { context, pd, cq, .. }) = (guest.looped_qp(), &guest);
    let (context, pd, cq) = (*context, *pd, *cq);
    for bad in [NOWHERE, u64::MAX - 7] {
        let with_list = guest.put(ibv_send_wr { sg_list: bad, num_sge: 1, ..empty_write() });
        let codes = [
            guest.call(QueryDevice { context, attr: bad }),
            guest.call(QueryPort { context, port_num: 1, attr: bad }),
            guest.call(ModifyQp { qp, attr: bad, attr_mask: 1 }),
            guest.call(QueryQp { qp, attr: bad, attr_mask: 1, init_attr: bad }),
            guest.call(PostSend { qp, wr: bad, bad_wr: bad }),
            guest.call(PostSend { qp, wr: with_list, bad_wr: bad }),
            guest.call(PostRecv { qp, wr: bad, bad_wr: bad }),
            -guest.call(PollCq { cq, num_entries: 1, wc: bad }),
        ];
        assert_eq!(codes, [EFAULT; 8]);
        let extents = guest.put(Extent { address: bad, len: 4096 });
        let handles = [
            guest.call(GetDeviceList { num_devices: bad }),
            guest.call(CreateQp { pd, init_attr: bad }),
            guest.call(RegMr { pd, addr: bad, length: 4096, access: 0 }),
            guest.call(RegMr { pd, addr: extents, length: -1, access: 0 }),
            guest.call(RegMrExtents { pd, iova: 0, extents, count: 1, access: 0 }),
            guest.call(RegMrExtents { pd, iova: 0, extents: bad, count: 1, access: 0 }),
            guest.call(RegMrExtents { pd, iova: 0, extents, count: u32::MAX, access: 0 }),
        ];
        assert_eq!(handles, [0; 7]);
    }
    still_carries_traffic(&guest, qp);
}

fn forged_stale_and_mistyped_handles_are_invalid() {
    let guest = BareGuest::new(0);
    let (qp, stale) = (guest.looped_qp(), guest.looped_qp());
    assert_eq!(guest.call(DestroyQp { qp: stale }), 0);
    let _successor = guest.looped_qp();
    let forged = guest.put(guest.get::<ibv_qp>(qp));
    let (room, wr) = (guest.allocate(4096), guest.put(empty_write()));

    for bad in [0, u64::MAX, qp + 16, forged, stale, guest.list, guest.pd, guest.cq, qp] {
        let expect = |own: u64, call: &dyn Fn() -> bool| {
            assert!(bad == own || call(), "{bad:#x} passed for {own:#x}");
        };
        let (context, attr) = (guest.context, room);
        expect(qp, &|| guest.call(PostSend { qp: bad, wr, bad_wr: room }) == EINVAL);
        expect(qp, &|| guest.call(PostRecv { qp: bad, wr: room, bad_wr: room }) == EINVAL);
        expect(qp, &|| guest.call(ModifyQp { qp: bad, attr, attr_mask: 0 }) == EINVAL);
        expect(qp, &|| guest.call(DestroyQp { qp: bad }) == EINVAL);
        expect(guest.cq, &|| guest.call(PollCq { cq: bad, num_entries: 1, wc: room }) == -EINVAL);
        expect(guest.cq, &|| guest.call(DestroyCq { cq: bad }) == EINVAL);
        expect(guest.cq, &|| guest.create_qp(guest.pd, bad) == 0);
        expect(guest.pd, &|| guest.create_qp(bad, guest.cq) == 0);
        expect(guest.pd, &|| guest.call(RegMr { pd: bad, addr: room, length: 8, access: 0 }) == 0);
        expect(guest.pd, &|| guest.call(DeallocPd { pd: bad }) == EINVAL);
        expect(context, &|| guest.call(DeregMr { mr: bad }) == EINVAL);
        expect(context, &|| guest.call(AllocPd { context: bad }) == 0);
        expect(context, &|| guest.call(QueryDevice { context: bad, attr }) == EINVAL);
        expect(context, &|| guest.call(CloseDevice { context: bad }) == -1);
        expect(guest.device, &|| guest.call(OpenDevice { device: bad }) == 0);
        expect(guest.device, &|| guest.call(GetDeviceName { device: bad }) == 0);
    }
    still_carries_traffic(&guest, qp);
}

fn what_the_pool_shows_is_never_read_back() {
    let guest = BareGuest::new(0);
    let qp = guest.looped_qp();
    (guest.device..qp + size_of::<ibv_qp>() as u64).for_each(|byte| guest.set(byte, 0xa5_u8));
    still_carries_traffic(&guest, qp);
    assert_eq!(guest.call(DeallocPd { pd: guest.pd }), Errno::EBUSY.0);
    assert_eq!(guest.call(CloseDevice { context: guest.context }), 0);
}

fn a_circular_list_ends() {
    let guest = BareGuest::new(0);
    let (qp, bad_wr) = (guest.looped_qp(), guest.allocate(8));
    let (send, receive) = (guest.allocate(128), guest.allocate(32));
    guest.set(send, ibv_send_wr { next: send, ..empty_write() });
    guest.set(receive, ibv_recv_wr { next: receive, ..Default::default() });
    assert_eq!(guest.call(PostSend { qp, wr: send, bad_wr }), Errno::ENOMEM.0);
    assert_eq!(guest.get::<u64>(bad_wr), send);
    assert_eq!(guest.call(PostRecv { qp, wr: receive, bad_wr }), Errno::ENOMEM.0);
    assert_eq!(guest.get::<u64>(bad_wr), receive);
    let (wc, granted) = (guest.allocate(1 << 16), 2 * DEPTH as i32);
    assert_eq!(guest.call(PollCq { cq: guest.cq, num_entries: i32::MAX, wc }), granted);
    still_carries_traffic(&guest, qp);
}

fn a_device_outlives_its_list_while_it_is_open() {
    let guest = BareGuest::new(0);
    let name = GetDeviceName { device: guest.device };
    guest.call(FreeDeviceList { list: guest.list });
    assert_eq!(&guest.get::<[u8; 6]>(guest.call(name)), b"soft0\0");
    assert_eq!(guest.call(CloseDevice { context: guest.context }), 0);
    assert_eq!(guest.call(name), 0);
}

fn random_blocks_do_no_harm() {
    let guest = BareGuest::new(feature::RINGS | feature::GUEST_WAITS);
    let (block, scratch) = (guest.allocate(128), guest.allocate(1 << 20));
    let bystander = guest.looped_qp();
    // Real handles and addresses among the noise get past the first check of a handler.
    let context = guest.call(OpenDevice { device: guest.device });
    let (pd, cq) = (guest.call(AllocPd { context }), guest.create_cq());
    let words =
        [0, 1, u64::MAX, scratch, scratch + 1, context, pd, cq, guest.create_qp(guest.pd, cq)];
    let spared = [Verb::CloseDevice, Verb::DeallocPd, Verb::DestroyCq, Verb::DestroyQp];
    let verbs = Verb::ALL.iter().filter(|verb| !spared.contains(verb));
    for (seed, verb) in (0..10_000).zip(verbs.cycle()) {
        let noise = pattern(seed, 64);
        for (place, bytes) in (block..).step_by(8).zip(noise.chunks(8)) {
            let random = u64::from_ne_bytes(bytes.try_into().unwrap());
            guest.set(place, *words.get(usize::from(bytes[0] % 12)).unwrap_or(&random));
        }
        guest.write_port(verb.ports()[0], block as u32);
    }
    assert_eq!(guest.state(bystander), qp_state::RTS);
    still_carries_traffic(&guest, bystander);
}
