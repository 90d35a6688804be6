//! Every verb refuses a handle that is stale, forged, another's or of the wrong type.

use std::collections::BTreeSet;
use std::fmt::Debug;

use libc::EINVAL;
use verbring_abi::ports::*;
use verbring_abi::verbs::*;
use verbring_testing::with_time_limit;

use crate::guest::{Guest, Map};
use crate::program::Program;

mod world;

use world::World;

/// Whether the handle must belong to the same context as another argument.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Alone,
    Paired,
}

/// `call` gives `refusal` for every handle but the one that `own` picks, and changes nothing.
fn probe<C: Call<Result: PartialEq + Debug>>(
    map: Map,
    scope: Scope,
    own: fn(&World) -> u64,
    call: fn(&World, u64) -> C,
    refusal: C::Result,
) -> Verb {
    if map.port(C::VERB).is_none() {
        return C::VERB;
    }
    let g = Guest::new(map);
    let [stale, foreign, world] = [(); 3].map(|()| World::new(&g));
    g.ok(CloseDevice { context: stale.context });
    g.call(FreeDeviceList { list: stale.list });
    let good = own(&world);
    let forged = g.put(&g.get::<[u8; 160]>(good));
    let kin = world.kinds().into_iter().find(|kind| kind.contains(&good)).unwrap();
    let mistyped = world.kinds().into_iter().flatten().filter(|other| !kin.contains(other));
    let foreign = (scope == Scope::Paired).then(|| own(&foreign));
    for bad in mistyped.chain([own(&stale), forged, good + 8, u64::MAX]).chain(foreign) {
        assert_eq!(g.call(call(&world, bad)), refusal, "{} took {bad:#x}", C::VERB.name());
    }
    let answer = g.call(call(&world, good));
    assert!(answer != refusal || size_of_val(&answer) == 0, "{} always fails", C::VERB.name());
    g.finish();
    C::VERB
}

macro_rules! probes {
    ($map:ident, $w:ident, $h:ident; $($scope:ident $own:ident: $call:expr => $refusal:expr;)*) => {
        [$(probe($map, Scope::$scope, |w| w.$own, |$w, $h| { let _ = $w; $call }, $refusal)),*]
    };
}

fn probe_all(map: Map) {
    let probed = probes! { map, w, h;
        Alone list: FreeDeviceList { list: h } => ();
        Alone device: GetDeviceName { device: h } => 0;
        Alone device: GetDeviceGuid { device: h } => 0;
        Alone device: OpenDevice { device: h } => 0;
        Alone context: CloseDevice { context: h } => -1;
        Alone context: VerbsGetCtx { context: h } => 0;
        Alone context: GetAsyncEvent { context: h, event: w.room } => -1;
        Alone context: QueryDevice { context: h, attr: w.room } => EINVAL;
        Alone context: QueryDeviceEx { context: h, input: 0, attr: w.room } => EINVAL;
        Alone context: QueryRtValuesEx { context: h, values: w.room } => EINVAL;
        Alone context: QueryPort { context: h, port_num: 1, attr: w.room } => EINVAL;
        Alone context: QueryPortInline { context: h, port_num: 1, attr: w.room } => EINVAL;
        Alone context: QueryGid { context: h, port_num: 1, index: 0, gid: w.room } => -1;
        Alone context: QueryPkey { context: h, port_num: 1, index: 0, pkey: w.room } => -1;
        Alone context: AllocPd { context: h } => 0;
        Alone context: CreateCompChannel { context: h } => 0;
        Alone context: OpenXrcd { context: h, init_attr: w.put([3, -1, libc::O_CREAT]) } => 0;
        Alone context: CreateCqEx { context: h, init_attr: w.put([1_u64, 0, 0, 0, 0, 0]) } => 0;
        Alone context: ResolveEthL2FromGid { context: h, attr: w.room, eth_mac: [0; 6], vid: 0 }
            => EINVAL;
        Alone context: InitAhFromWc { context: h, port_num: 1, wc: w.room, grh: 0, attr: w.room }
            => -1;
        Paired context: CreateCq { context: h, ..w.create_cq() } => 0;
        Paired channel: CreateCq { channel: h, ..w.create_cq() } => 0;
        Alone channel: GetCqEvent { channel: h, cq: w.room, cq_context: w.room } => -1;
        Alone channel: DestroyCompChannel { channel: h } => EINVAL;

        Alone pd: DeallocPd { pd: h } => EINVAL;
        Alone pd: RegMr { pd: h, addr: w.room, length: 8, access: 0 } => 0;
        Alone pd: AllocMw { pd: h, mw_type: 1 } => 0;
        Alone pd: CreateSrq { pd: h, init_attr: w.put([0, 0, 1, 1, 0, 0]) } => 0;
        Alone pd: CreateAh { pd: h, attr: w.put(w.p.here) } => 0;
        Alone pd: CreateAhFromWc { pd: h, wc: w.room, grh: 0, port_num: 1 } => 0;
        Alone mr: DeregMr { mr: h } => EINVAL;
        Alone mr: GetMrLkey { mr: h } => 0;
        Paired mr: ReregMr { mr: h, flags: 2, pd: w.pd, addr: 0, length: 0, access: 0 } => -1;
        Paired pd: ReregMr { mr: w.mr, flags: 2, pd: h, addr: 0, length: 0, access: 0 } => -1;
        Alone mw: DeallocMw { mw: h } => EINVAL;
        Alone qp: BindMw { qp: h, mw: w.mw, bind: w.bind(w.mr) } => EINVAL;
        Alone mw: BindMw { qp: w.qp, mw: h, bind: w.bind(w.mr) } => EINVAL;
        Alone mr: BindMw { qp: w.qp, mw: w.mw, bind: w.bind(h) } => EINVAL;
        Alone ah: DestroyAh { ah: h } => EINVAL;
        Alone ah: PostSend { qp: w.datagrams, wr: w.datagram(h), bad_wr: w.room } => EINVAL;

        Alone cq: ResizeCq { cq: h, cqe: 64 } => EINVAL;
        Alone cq: ReqNotifyCq { cq: h, solicited_only: 0 } => EINVAL;
        Alone cq: PollCq { cq: h, num_entries: 1, wc: w.room } => -EINVAL;
        Alone cq: AckCqEvents { cq: h, nevents: 1 } => ();
        Alone cq: DestroyCq { cq: h } => EINVAL;
        Alone packets: CqExToCq { cq: h } => 0;
        Alone packets: StartPoll { cq: h, attr: w.room } => EINVAL;
        Alone packets: NextPoll { cq: h } => EINVAL;
        Alone packets: EndPoll { cq: h } => ();
        Alone packets: WcReadOpcode { cq: h } => 0;
        Alone packets: WcReadVendorErr { cq: h } => 0;
        Alone packets: WcReadByteLen { cq: h } => 0;
        Alone packets: WcReadImmData { cq: h } => 0;
        Alone packets: WcReadInvalidatedRkey { cq: h } => 0;
        Alone packets: WcReadQpNum { cq: h } => 0;
        Alone packets: WcReadSrcQp { cq: h } => 0;
        Alone packets: WcReadWcFlags { cq: h } => 0;
        Alone packets: WcReadSlid { cq: h } => 0;
        Alone packets: WcReadSl { cq: h } => 0;
        Alone packets: WcReadDlidPathBits { cq: h } => 0;
        Alone packets: WcReadCompletionTs { cq: h } => 0;
        Alone packets: WcReadCvlan { cq: h } => 0;
        Alone packets: WcReadFlowTag { cq: h } => 0;

        Paired pd: CreateQp { pd: h, init_attr: w.put(w.qp_init()) } => 0;
        Paired context: CreateQpEx { context: h, init_attr: w.put(w.qp_init()) } => 0;
        Paired cq: w.create_qp(ibv_qp_init_attr_ex { send_cq: h, ..w.qp_init() }) => 0;
        Paired cq: w.create_qp(ibv_qp_init_attr_ex { recv_cq: h, ..w.qp_init() }) => 0;
        Paired srq: w.create_qp(ibv_qp_init_attr_ex { srq: h, ..w.qp_init() }) => 0;
        Paired xrcd: w.create_qp(crate::program::xrc_target(h)) => 0;
        Paired table: w.create_qp(crate::ethernet::describe_rss(&w.p, h)) => 0;
        Paired context: OpenQp { context: h, open_attr: w.reference(w.xrcd) } => 0;
        Paired xrcd: OpenQp { context: w.context, open_attr: w.reference(h) } => 0;
        Alone qp: ModifyQp { qp: h, attr: w.room, attr_mask: qp_attr_mask::STATE } => EINVAL;
        Alone qp: QueryQp { qp: h, attr: w.room, attr_mask: 1, init_attr: w.room } => EINVAL;
        Alone qp: GetQpNum { qp: h } => 0;
        Alone qp: PostSend { qp: h, wr: w.room, bad_wr: 0 } => EINVAL;
        Alone qp: PostRecv { qp: h, wr: w.room, bad_wr: 0 } => EINVAL;
        Alone qp: AckAsyncEvent { event: w.put([h, 5]) } => ();
        Alone qp: DestroyQp { qp: h } => EINVAL;
        Alone datagrams: AttachMcast { qp: h, gid: w.group, lid: w.lid } => EINVAL;
        Alone datagrams: DetachMcast { qp: h, gid: w.group, lid: w.lid } => EINVAL;

        Paired context: CreateSrqEx { context: h, init_attr: w.put(w.srq_init()) } => 0;
        Paired pd: w.create_srq(ibv_srq_init_attr_ex { pd: h, ..w.srq_init() }) => 0;
        Paired cq: w.create_srq(ibv_srq_init_attr_ex { cq: h, ..w.srq_init() }) => 0;
        Paired xrcd: w.create_srq(ibv_srq_init_attr_ex { xrcd: h, ..w.srq_init() }) => 0;
        Alone srq: ModifySrq { srq: h, attr: w.room, attr_mask: 2 } => EINVAL;
        Alone srq: QuerySrq { srq: h, attr: w.room } => EINVAL;
        Alone srq: GetSrqNum { srq: h, srq_num: w.room } => EINVAL;
        Alone srq: PostSrqRecv { srq: h, wr: w.room, bad_wr: 0 } => EINVAL;
        Alone srq: DestroySrq { srq: h } => EINVAL;
        Alone xrcd: CloseXrcd { xrcd: h } => EINVAL;

        Paired context: CreateWq { context: h, init_attr: w.put(w.wq_init()) } => 0;
        Paired pd: w.create_wq(ibv_wq_init_attr { pd: h, ..w.wq_init() }) => 0;
        Paired packets: w.create_wq(ibv_wq_init_attr { cq: h, ..w.wq_init() }) => 0;
        Alone wq: ModifyWq { wq: h, attr: w.room } => EINVAL;
        Alone wq: PostWqRecv { wq: h, wr: w.room, bad_wr: 0 } => EINVAL;
        Alone wq: DestroyWq { wq: h } => EINVAL;
        Paired context: CreateRwqIndTable { context: h, init_attr: w.table_of(w.wq) } => 0;
        Paired wq: CreateRwqIndTable { context: w.context, init_attr: w.table_of(h) } => 0;
        Alone table: DestroyRwqIndTable { table: h } => EINVAL;
        Alone raw: CreateFlow { qp: h, attr: w.room } => 0;
        Alone flow: DestroyFlow { flow: h } => EINVAL;
    };
    let legacy = Verb::ALL.iter().filter(|verb| Map::At510.port(**verb).is_some());
    let others: BTreeSet<&str> =
        legacy.filter(|verb| !probed.contains(verb)).map(|verb| verb.name()).collect();
    let take_no_handle = "event_type_str fork_init get_device_list inc_rkey is_qpt_supported \
        mbps_to_rate mult_to_rate node_type_str port_state_str rate_to_mbps rate_to_mult \
        wc_status_str";
    assert_eq!(others, take_no_handle.split(' ').collect());
}

#[test]
fn at_510() {
    with_time_limit(|| probe_all(Map::At510));
}

#[test]
fn at_610() {
    with_time_limit(|| probe_all(Map::At610));
}

/// As on hardware, it is the adapter that compares the domains of a request's objects.
#[test]
fn a_request_that_names_another_context_s_object_fails() {
    with_time_limit(|| {
        let g = Guest::new(Map::At510);
        let (w, foreign) = (World::new(&g), World::new(&g));
        g.expect(BindMw { qp: w.qp, mw: w.mw, bind: w.bind(foreign.mr) }, libc::EPERM);
        g.ok(BindMw { qp: w.qp, mw: foreign.mw, bind: foreign.bind(foreign.mr) });
        assert_eq!(w.p.next(w.cq).status, wc_status::MW_BIND_ERR);
        g.ok(PostSend { qp: w.datagrams, wr: w.datagram(foreign.ah), bad_wr: 0 });
        assert_eq!(w.p.next(w.cq).status, wc_status::LOC_QP_OP_ERR);
    });
}

#[test]
fn an_unknown_port_changes_nothing() {
    with_time_limit(|| {
        let g = Guest::new(Map::At510);
        let Program { context, .. } = Program::new(&g);
        let block = g.put(&context);
        for port in [0, 0x50f, 0x571, 0x60f, 0x668, 0x66a, 0xffff] {
            g.device.write(port, (block - crate::guest::WINDOW) as u32);
        }
        g.ok(CloseDevice { context });
        g.finish();
    });
}
