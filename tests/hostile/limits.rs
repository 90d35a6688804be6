//! Each limit holds exactly, and what is given back can be had again.

use std::any::Any;
use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::ports::*;
use verbring_abi::verbs::*;
use verbring_fixture::adversary::{BareGuest, NOWHERE};
use verbring_fixture::{End, Guest, Rig, Setup, Wr};
use verbring_guest::raw::{Context, Cq, Device, Pd, QpInit};
use verbring_guest::{Options, Transport};
use verbring_host::hca::Hca;
use verbring_host::{Config, Limit, Limits};
use verbring_inproc::Machine;
use verbring_soft_hca::SoftHca;
use verbring_testing::with_time_limit;

use crate::log::{record_warnings, warnings};

fn config(limit: Limit, most: u64) -> Config {
    let mut config = Config::default();
    config.limits[limit] = most;
    config
}

/// A guest that has one context, one domain and a completion queue of 16 entries.
struct Base {
    cq: Cq,
    pd: Pd,
    context: Context,
    device: Device,
    memory: *mut u8,
}

impl Base {
    fn new(limit: Limit, most: u64) -> Self {
        let machine = Machine::new(Arc::new(SoftHca::new().unwrap()), config(limit, most)).unwrap();
        let device = machine.connect(Options::default()).unwrap();
        let (context, memory) = (device.open().unwrap(), machine.buffer(4096).unwrap().as_ptr());
        let (pd, cq) = (context.alloc_pd().unwrap(), context.create_cq(16).unwrap());
        Self { cq, pd, context, device, memory }
    }

    fn region(&self) -> Made {
        // SAFETY: the memory lasts as long as the machine, and nothing else uses it.
        any(unsafe { self.pd.reg_mr(self.memory, 1000, 0, 0) })
    }

    fn pair(&self, depth: u32, sges: u32) -> Made {
        let cap = zerocopy::transmute!([depth, depth, sges, sges, 0]);
        any(self.pd.create_qp(&QpInit::new(&self.cq, &self.cq, qp_type::RC, cap)))
    }

    fn shared(&self, max_wr: u32, max_sge: u32) -> Made {
        any(self.pd.create_srq(ibv_srq_attr { max_wr, max_sge, srq_limit: 0 }, None))
    }
}

type Made = Result<Box<dyn Any>, Errno>;
type Maker<'a> = &'a dyn Fn(&Base) -> Made;

fn any<T: Any>(made: Result<T, Errno>) -> Made {
    made.map(|object| Box::new(object) as _)
}

#[test]
fn exactly_so_much_can_be_had() {
    const BOARD: u64 = 8448;
    const RING_OF_128: u64 = 132 * 64;
    let address = ibv_ah_attr { dlid: 1, port_num: 1, ..Default::default() };
    with_time_limit(move || {
        // Each limit has room for three more.
        let cases: [(Limit, u64, Maker); _] = [
            (Limit::Contexts, 4, &|base| any(base.device.open())),
            (Limit::Channels, 3, &|base| any(base.context.create_channel())),
            (Limit::XrcDomains, 3, &|base| any(base.context.open_xrcd(-1, libc::O_CREAT))),
            (Limit::ProtectionDomains, 4, &|base| any(base.context.alloc_pd())),
            (Limit::Regions, 3, &Base::region),
            (Limit::Extents, 3, &Base::region),
            (Limit::RegisteredBytes, 3999, &Base::region),
            (Limit::Windows, 3, &|base| any(base.pd.alloc_mw(mw_type::TYPE_1))),
            (Limit::AddressHandles, 3, &|base| any(base.pd.create_ah(&address))),
            (Limit::CompletionQueues, 4, &|base| any(base.context.create_cq(16))),
            (Limit::RingBytes, BOARD + 4 * RING_OF_128, &|base| any(base.context.create_cq(16))),
            (Limit::QueuePairs, 3, &|base| base.pair(1, 1)),
            (Limit::SharedQueues, 3, &|base| base.shared(1, 1)),
            (Limit::QueueBytes, 64 * (16 + 3 * 10), &|base| any(base.context.create_cq(10))),
            (Limit::QueueBytes, 64 * (16 + 3 * 10), &|base| base.pair(5, 2)),
            (Limit::QueueBytes, 64 * (16 + 3 * 10), &|base| base.shared(5, 3)),
        ];
        for (limit, most, make) in cases {
            let base = Base::new(limit, most);
            for _ in 0..2 {
                let made: Vec<Made> = (0..4).map(|_| make(&base)).collect();
                let refusals = Vec::from_iter(made.iter().map(|made| made.as_ref().err()));
                assert_eq!(refusals, [None, None, None, Some(&Errno::ENOMEM)], "{limit:?}");
            }
        }
    });
}

#[test]
fn a_limit_is_met_before_the_adapter_is_asked() {
    with_time_limit(|| {
        // The adapter would say `EINVAL` to this address.
        let refused = Base::new(Limit::AddressHandles, 0).pd.create_ah(&ibv_ah_attr::default());
        assert_eq!(refused.err(), Some(Errno::ENOMEM));
    });
}

#[test]
fn a_guest_is_told_its_limits() {
    with_time_limit(|| {
        assert_eq!(Base::new(Limit::QueuePairs, 7).context.query_device().unwrap().max_qp, 7);
        let base = Base::new(Limit::Sges, 3);
        let attr = base.context.query_device_ex().unwrap().orig_attr;
        assert_eq!([attr.max_sge, attr.max_srq_sge], [3; 2]);
        assert_eq!([base.pair(1, 3).err(), base.shared(1, 3).err()], [None; 2]);
        assert_eq!([base.pair(1, 4).err(), base.shared(1, 4).err()], [Some(Errno::EINVAL); 2]);
        assert_eq!(Base::new(Limit::Sges, 99).context.query_device().unwrap().max_sge, 32);
    });
}

#[test]
fn a_resize_is_paid_for() {
    with_time_limit(|| {
        let base = Base::new(Limit::QueueBytes, 64 * 32);
        assert_eq!([33, 32].map(|entries| base.cq.resize(entries)), [Err(Errno::ENOMEM), Ok(())]);
        assert_eq!(base.context.create_cq(1).err(), Some(Errno::ENOMEM));
        base.cq.resize(31).unwrap();
        assert_eq!(base.context.create_cq(1).err(), None);
    });
}

#[test]
fn attachments_are_counted_until_they_end() {
    with_time_limit(|| {
        let (base, group) = (Base::new(Limit::Attachments, 1), ibv_gid { raw: [0xff; 16] });
        let init = QpInit::new(&base.cq, &base.cq, qp_type::UD, ibv_qp_cap::default());
        let qp = base.pd.create_qp(&init).unwrap();
        let joined = [0xc001, 0xc001, 0xc002].map(|lid| qp.attach_mcast(group, lid));
        assert_eq!(joined, [Ok(()), Ok(()), Err(Errno::ENOMEM)]);
        qp.detach_mcast(group, 0xc001).unwrap();
        assert_eq!([qp.attach_mcast(group, 0xc002), qp.detach_mcast(group, 0xc002)], [Ok(()); 2]);
    });
}

#[test]
fn a_huge_count_is_refused_before_its_list_is_looked_at() {
    with_time_limit(|| {
        let guest = BareGuest::new(0);
        let block = guest.allocate(64);
        let call = RegMrExtents { pd: guest.pd, iova: 0, extents: NOWHERE, count: !0, access: 0 };
        let result = block + size_of_val(&call) as u64;
        guest.set(block, call);
        guest.set(result, WANT_ERRNO);
        guest.write_port(Verb::RegMrExtents.ports()[0], block as u32);
        assert_eq!(guest.get::<i64>(result), -i64::from(Errno::ENOMEM.0));
    });
}

#[test]
fn a_list_ends_at_its_limit_and_the_log_stays_short() {
    with_time_limit(|| {
        record_warnings();
        let guest = BareGuest::with(config(Limit::ListLength, 5), 0);
        let (wr, bad_wr) = (guest.allocate(32), guest.allocate(8));
        guest.set(wr, ibv_recv_wr { next: wr, ..Default::default() });
        for round in 1..=120 {
            let qp = guest.looped_qp();
            assert_eq!(guest.call(PostRecv { qp, wr, bad_wr }), Errno::ENOMEM.0);
            assert_eq!(guest.machine.stats().requests, 5 * round);
        }
        assert_eq!(warnings("list-length=5"), 3);
    });
}

#[test]
fn past_the_limit_on_events_arming_fails_and_no_completion_event_is_lost() {
    with_time_limit(|| {
        let mut guest = BareGuest::with(config(Limit::Events, 2), feature::GUEST_WAITS);
        let (context, room) = (guest.context, guest.allocate(256));
        let channel = guest.call(CreateCompChannel { context });
        let queues = [(); 3].map(|()| {
            guest.cq =
                guest.call(CreateCq { context, cqe: 4, cq_context: 0, channel, comp_vector: 0 });
            assert_eq!(guest.call(ReqNotifyCq { cq: guest.cq, solicited_only: 0 }), 0);
            (guest.cq, guest.looped_qp())
        });
        let wr = guest.put(ibv_send_wr { send_flags: send_flags::SIGNALED, ..Default::default() });
        for (_, qp) in queues {
            assert_eq!(guest.call(PostSend { qp, wr, bad_wr: room }), 0);
        }
        let arm = || guest.call(ReqNotifyCq { cq: guest.cq, solicited_only: 0 });
        assert_eq!(arm(), Errno::ENOMEM.0);
        for (cq, _) in queues {
            assert_eq!(guest.call(GetCqEvent { channel, cq: room, cq_context: room + 8 }), 0);
            assert_eq!(guest.get::<u64>(room), cq);
        }
        assert_eq!(arm(), 0);
    });
}

#[test]
fn asynchronous_events_past_the_limit_are_dropped() {
    with_time_limit(|| {
        let guest = BareGuest::with(config(Limit::Events, 2), feature::GUEST_WAITS);
        let (qp_state, mask) =
            (qp_state::SQD, qp_attr_mask::STATE | qp_attr_mask::EN_SQD_ASYNC_NOTIFY);
        let attr =
            guest.put(ibv_qp_attr { qp_state, en_sqd_async_notify: 1, ..Default::default() });
        for _ in 0..3 {
            assert_eq!(guest.call(ModifyQp { qp: guest.looped_qp(), attr, attr_mask: mask }), 0);
        }
        let fetch = GetAsyncEvent { context: guest.context, event: guest.allocate(16) };
        assert_eq!([(); 3].map(|()| guest.call(fetch)), [0, 0, -1]);
    });
}

#[test]
fn receives_of_reset_queue_pairs_do_not_pile_up_in_a_queue_that_is_never_polled() {
    with_time_limit(|| {
        let (guest, machine) = Guest::soft(1, Transport::Exit);
        let setup = Setup { shared: true, cq_entries: 4, ..Setup::default() };
        let (a, b) = Rig::within(guest).pair_with(setup);
        for id in 0..50 {
            b.receive(id, []);
            a.post([Wr::send(id, []).unsignalled()]);
            [&a, &b].iter().for_each(|end| end.enter(qp_state::RESET));
            End::join(&a, &b);
        }
        assert_eq!((b.receives.poll(), machine.stats().completions), (Ok(None), 8));
    });
}

#[test]
fn the_manual_lists_every_limit_with_its_default() {
    let manual = include_str!("../../docs/security.md");
    for limit in Limit::ALL {
        let default = Limits::default()[*limit];
        let steps = default.ilog2() / 10;
        let unit = ["", "K", "M", "G", "T"][steps as usize];
        let row = format!("| `{}` | {}{unit} |", limit.name(), default >> (10 * steps));
        assert!(manual.contains(&row), "{row}");
    }
}

#[test]
fn the_adapters_own_limit_is_named_once() {
    with_time_limit(|| {
        record_warnings();
        let adapter = SoftHca::new().unwrap();
        let domains: Vec<_> = std::iter::from_fn(|| adapter.alloc_pd().ok()).collect();
        assert_eq!((domains.len(), adapter.alloc_pd().err()), (1 << 16, Some(Errno::ENOMEM)));
        assert_eq!(warnings("more than the software adapter has, pds=65536"), 1);
    });
}
