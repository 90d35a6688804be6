//! What the device says about itself.

use verbring_fixture::{Rig, Setup};
use verbring_guest::Errno;
use verbring_guest::raw::QpInit;
use verbring_guest::verbs::{gid_type, ibv_qp_cap, link_layer, port_state, qp_type};

cases![the_device_describes_itself, what_does_not_exist_cannot_be_queried, the_limits_are_true];

const ETHERNET: u8 = link_layer::ETHERNET as u8;

fn the_device_describes_itself(rig: &Rig) {
    let context = rig.device().open().unwrap();
    let (guid, port) = (rig.device().guid().unwrap(), context.query_port(1).unwrap());
    assert_eq!(rig.device().name(), crate::adapters::name());
    assert_eq!(context.query_device().unwrap().node_guid, guid);
    assert_eq!(context.query_gid(1, 0).unwrap().raw[8..], guid.to_ne_bytes());
    assert_eq!(context.query_gid_entry(1, 0).map(|entry| entry.gid), context.query_gid(1, 0));
    let last = port.gid_tbl_len as u32 - 1;
    assert_eq!(context.query_gid_entry(1, last), Err(Errno::ENODATA));
    assert_eq!(context.query_pkey(1, 0), Ok(0xffff));
    assert!(
        port.state == port_state::ACTIVE && (port.lid == 0) == (port.link_layer == ETHERNET),
        "{port:?}"
    );
    let on_ethernet = context.query_gid_entry(1, 0).unwrap().gid_type != gid_type::IB;
    assert_eq!(on_ethernet, port.link_layer == ETHERNET);
}

fn what_does_not_exist_cannot_be_queried(rig: &Rig) {
    let context = rig.device().open().unwrap();
    let (device, port) = (context.query_device().unwrap(), context.query_port(1).unwrap());
    let errors = [
        context.query_port(0).err(),
        context.query_port(device.phys_port_cnt + 1).err(),
        context.query_gid(1, -1).err(),
        context.query_gid(1, port.gid_tbl_len).err(),
        context.query_pkey(1, port.pkey_tbl_len.into()).err(),
    ];
    assert_eq!(errors, [Some(Errno::EINVAL); 5]);
}

fn the_limits_are_true(rig: &Rig) {
    let (a, _) = rig.unconnected(Setup::default());
    let limits = a.context.query_device().unwrap();
    let create = |depth: i32, sges: i32| {
        let (max_send_wr, max_recv_sge) = (depth as u32, sges as u32);
        let cap = ibv_qp_cap { max_send_wr, max_recv_sge, ..Default::default() };
        a.pd.create_qp(&QpInit::new(&a.sends.cq, &a.sends.cq, qp_type::RC, cap)).err()
    };
    assert_eq!(create(limits.max_qp_wr, limits.max_sge), None);
    assert_eq!(create(limits.max_qp_wr + 1, 1), Some(Errno::EINVAL));
    assert_eq!(create(1, limits.max_sge + 1), Some(Errno::EINVAL));
    for entries in [0, limits.max_cqe as u32 + 1] {
        assert_eq!(a.context.create_cq(entries).err(), Some(Errno::EINVAL));
    }
}
