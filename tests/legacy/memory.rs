//! Regions, windows and the pool.

use std::collections::BTreeSet;

use verbring_abi::ports::*;
use verbring_abi::verbs::*;
use verbring_testing::with_time_limit;

use crate::guest::{Guest, Map, WINDOW};
use crate::program::{Program, RIGHTS};

fn write(p: &Program, qp: u64, to: u64, rkey: u32) -> u32 {
    p.attempt(qp, p.request(wr_opcode::RDMA_WRITE, b"data", [to, rkey.into(), 0, 0]))
}

pub fn reregistration(g: &Guest) {
    let p = Program::new(g);
    let ([qp, _], other) =
        (p.pair(p.describe(qp_type::RC)), g.make(AllocPd { context: p.context }));
    let mr = g.make(RegMr { pd: other, addr: g.allocate(8), length: 8, access: 0 });
    let addr = g.allocate(4);
    let change = ReregMr { mr, flags: 7, pd: p.pd, addr, length: 4, access: RIGHTS };
    g.ok(change);
    g.expect(ReregMr { length: -4, ..change }, -1);
    let shown: ibv_mr = g.get(mr);
    assert_eq!((shown.pd, shown.addr, shown.length), (p.pd, addr, 4));
    g.ok(DeallocPd { pd: other });
    assert_eq!((write(&p, qp, addr, shown.rkey), &g.get::<[u8; 4]>(addr)), (0, b"data"));
    assert_eq!(write(&p, qp, addr + 1, shown.rkey), wc_status::REM_ACCESS_ERR);
}

pub fn windows(g: &Guest) {
    let p @ Program { pd, mr, .. } = Program::new(g);
    let ([qp, peer], addr) = (p.pair(p.describe(qp_type::RC)), p.buffer + 64);
    let [mw, second] = [1, 2].map(|mw_type| g.make(AllocMw { pd, mw_type }));
    let (rkey, mw_access_flags) = (|mw| g.get::<ibv_mw>(mw).rkey, access::REMOTE_WRITE);
    let bind_info = ibv_mw_bind_info { mr, addr, length: 4, mw_access_flags, _padding: 0 };
    let (bind, old) = (ibv_mw_bind { wr_id: 9, bind_info, ..Default::default() }, rkey(mw));

    g.ok(BindMw { qp, mw, bind: g.put(&bind) });
    assert_eq!((p.next(p.sends).opcode, rkey(mw)), (wc_opcode::BIND_MW, next_rkey(old)));
    let mw_rkey = next_rkey(rkey(second));
    p.run(peer, bind.to_request(second, mw_rkey));
    assert_eq!([rkey(mw), mw_rkey].map(|key| write(&p, qp, addr, key)), [0; 2]);
    assert_eq!(write(&p, qp, addr, old), wc_status::REM_ACCESS_ERR);

    g.expect(DeregMr { mr }, libc::EBUSY);
    [mw, second].into_iter().for_each(|mw| g.ok(DeallocMw { mw }));
    g.ok(DeregMr { mr });
}

pub fn pool_is_reused(g: &Guest) {
    let block = g.allocate(16);
    // Each list holds a device of 664 bytes, so these add up to more than three pools.
    let lists = (0..20_000).map(|_| {
        let list = g.call_at(block, GetDeviceList { num_devices: 0 });
        g.call_at(block, FreeDeviceList { list });
        list
    });
    let places: BTreeSet<u64> = lists.collect();
    assert!(places.len() < 1000 && places.iter().all(|list| Guest::POOL.contains(list)));

    let list = || g.call_at(block, GetDeviceList { num_devices: 0 });
    let all: Vec<u64> = std::iter::repeat_with(list).take_while(|list| *list != 0).collect();
    assert!(all.len() as u64 > LEGACY_POOL_LEN / 1000);
    g.call(FreeDeviceList { list: all[0] });
    assert!(Guest::POOL.contains(&list()));

    if g.map == Map::At610 {
        for unusable in [0, Guest::POOL.start - WINDOW, Guest::POOL.end] {
            g.observe(SetPoolAddress { pool: unusable }, |()| list(), 0);
        }
        // Nothing else uses the first page.
        g.observe(SetPoolAddress { pool: WINDOW }, |()| list() < Guest::POOL.start, true);
    }
}

#[test]
fn a_pool_that_is_announced_twice_stays_in_use() {
    with_time_limit(|| {
        let g = Guest::new(Map::At610);
        let first = Program::new(&g);
        g.call(SetPoolAddress { pool: Guest::POOL.start });
        assert_ne!(Program::new(&g).context, first.context);
        g.ok(CloseDevice { context: first.context });
    });
}
