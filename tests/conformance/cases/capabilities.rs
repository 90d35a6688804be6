//! The capability report against what the adapter does.

use verbring_fixture::{Rig, Setup};
use verbring_guest::Errno;
use verbring_guest::raw::QpInit;
use verbring_guest::verbs::{access, ibv_qp_cap, ibv_srq_attr, qp_type};

use super::multicast::group_of;

cases![
    the_flags_name_what_the_other_topics_use,
    what_is_not_reported_is_not_supported,
    the_limits_of_shared_queues_are_true,
    the_limit_on_groups_is_true,
];

fn the_flags_name_what_the_other_topics_use(rig: &Rig) {
    const CURR_QP_STATE_MOD: u32 = 1 << 7;
    const SYS_IMAGE_GUID: u32 = 1 << 11;
    const RC_RNR_NAK_GEN: u32 = 1 << 12;
    const MEM_WINDOW: u32 = 1 << 17;
    const XRC: u32 = 1 << 20;
    const MEM_WINDOW_TYPE_2B: u32 = 1 << 24;
    let context = rig.device().open().unwrap();
    let (basic, extended) = (context.query_device().unwrap(), context.query_device_ex().unwrap());
    assert_eq!(extended.orig_attr, basic);
    assert_eq!(
        basic.device_cap_flags,
        CURR_QP_STATE_MOD | SYS_IMAGE_GUID | RC_RNR_NAK_GEN | MEM_WINDOW | XRC | MEM_WINDOW_TYPE_2B
    );
    assert!(basic.atomic_cap != 0 && basic.max_mw > 0 && basic.max_ah > 0 && basic.max_srq > 0);
    assert_eq!((extended.completion_timestamp_mask, extended.hca_core_clock), (!0, 1_000_000));
}

fn what_is_not_reported_is_not_supported(rig: &Rig) {
    let (a, _) = rig.unconnected(Setup::default());
    let report = a.context.query_device_ex().unwrap();
    assert_eq!((report.odp_caps, report.raw_packet_caps, report.max_wq_type_rq), ([0; 3], 0, 0));
    let raw = QpInit::new(&a.sends.cq, &a.sends.cq, qp_type::RAW_PACKET, ibv_qp_cap::default());
    let errors =
        [a.try_register(&a.pd, 0..8, 0, access::ON_DEMAND).err(), a.pd.create_qp(&raw).err()];
    assert_eq!(errors, [Some(Errno::EOPNOTSUPP); 2]);
    let refusal = (!a.is_on_ethernet()).then_some(Errno::EOPNOTSUPP);
    assert_eq!(a.context.resolve_ethernet(&a.port_address()).err(), refusal);
}

fn the_limits_of_shared_queues_are_true(rig: &Rig) {
    let context = rig.device().open().unwrap();
    let (pd, report) = (context.alloc_pd().unwrap(), context.query_device().unwrap());
    let create =
        |max_wr, max_sge| pd.create_srq(ibv_srq_attr { max_wr, max_sge, srq_limit: 0 }, None).err();
    let (depth, sges) = (report.max_srq_wr as u32, report.max_srq_sge as u32);
    assert_eq!([create(depth, 1), create(1, sges)], [None; 2]);
    assert_eq!([create(depth + 1, 1), create(1, sges + 1), create(0, 1)], [Some(Errno::EINVAL); 3]);
}

fn the_limit_on_groups_is_true(rig: &Rig) {
    let (a, _) = rig.unconnected(Setup::of(qp_type::UD));
    let most = a.context.query_device().unwrap().max_mcast_grp as u16;
    let attach = |index| a.qp.attach_mcast(group_of(&a, index), 0xc001);
    // Thousands would take a minute in the lab.
    let tried = most.min(256);
    assert_eq!((0..tried).try_for_each(attach), Ok(()));
    assert_eq!(attach(tried), if tried == most { Err(Errno::ENOMEM) } else { Ok(()) });
}
