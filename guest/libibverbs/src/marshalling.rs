//! Conversions between the kernel's RDMA-CM structures and those that programs use. librdmacm calls
//! these.
//!
//! The connection manager's structures are aligned to four bytes only.

use verbring_abi::verbs::cm::{ib_user_path_rec, ib_uverbs_qp_attr, ibv_sa_path_rec};
use verbring_abi::verbs::{ibv_ah_attr, ibv_qp_attr};

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_copy_ah_attr_from_kern(to: &mut ibv_ah_attr, from: *const ibv_ah_attr) {
    // SAFETY: by the verb's contract, `from` is a readable `ib_uverbs_ah_attr`, which has the same
    // fields at the same offsets.
    *to = unsafe { from.read_unaligned() };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_copy_qp_attr_from_kern(
    to: &mut ibv_qp_attr,
    from: *const ib_uverbs_qp_attr,
) {
    // SAFETY: by the verb's contract, `from` is readable.
    unsafe { from.read_unaligned() }.copy_to(to);
}

/// Copies the fields that have the same type in both forms of a path record.
macro_rules! copy_path {
    ($to:ident, $from:ident) => {
        copy_path!($to, $from,
            dlid slid raw_traffic flow_label hop_limit traffic_class reversible numb_path pkey sl
            mtu_selector rate_selector rate packet_life_time_selector packet_life_time preference
        )
    };
    ($to:ident, $from:ident, $($field:ident)*) => { $($to.$field = $from.$field;)* };
}

#[unsafe(no_mangle)]
extern "C" fn ibv_copy_path_rec_from_kern(to: &mut ibv_sa_path_rec, from: &ib_user_path_rec) {
    to.dgid.raw = from.dgid;
    to.sgid.raw = from.sgid;
    to.mtu = from.mtu as u8;
    copy_path!(to, from);
}

#[unsafe(no_mangle)]
extern "C" fn ibv_copy_path_rec_to_kern(to: &mut ib_user_path_rec, from: &ibv_sa_path_rec) {
    to.dgid = from.dgid.raw;
    to.sgid = from.sgid.raw;
    to.mtu = from.mtu.into();
    copy_path!(to, from);
}
