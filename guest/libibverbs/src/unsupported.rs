//! Verbs that answer `EOPNOTSUPP`, each in the way in which it reports failure.

use core::ffi::{c_int, c_void};

use verbring_abi::Errno;

use crate::object::set_errno;

/// Defines functions that set `errno` and return a constant. In the C calling convention the caller
/// removes the arguments, so they need not be declared.
macro_rules! refuse {
    ($result:ty = $value:expr, $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $result {
            $crate::object::set_errno(verbring_abi::Errno::EOPNOTSUPP);
            $value
        }
    )*};
}
pub(crate) use refuse;

/// For a slot that the header calls without looking.
pub extern "C" fn operation() -> c_int {
    set_errno(Errno::EOPNOTSUPP)
}

refuse!(*mut c_void = core::ptr::null_mut(),
    ibv_create_ah ibv_create_ah_from_wc ibv_create_comp_channel ibv_create_srq ibv_import_device
    ibv_import_dm ibv_import_mr ibv_import_pd ibv_qp_to_qp_ex ibv_reg_dmabuf_mr
);
refuse!(c_int = libc::EOPNOTSUPP,
    ibv_attach_mcast ibv_destroy_ah ibv_destroy_comp_channel ibv_destroy_srq ibv_detach_mcast
    ibv_modify_srq ibv_query_ece ibv_query_srq ibv_resize_cq ibv_resolve_eth_l2_from_gid ibv_set_ece
);
refuse!(c_int = -1, ibv_get_async_event ibv_get_cq_event ibv_init_ah_from_wc ibv_rereg_mr);
// These take only what one of the above, or the kernel's connection manager, would have returned.
refuse!(() = (),
    ibv_ack_async_event ibv_ack_cq_events ibv_copy_ah_attr_from_kern ibv_copy_path_rec_from_kern
    ibv_copy_path_rec_to_kern ibv_copy_qp_attr_from_kern ibv_unimport_dm ibv_unimport_mr
    ibv_unimport_pd
);
