//! Unsupported verbs. Each fails with `EOPNOTSUPP`, using its own convention for errors.

use core::ffi::{c_int, c_void};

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
#[cfg(not(feature = "unikernel"))]
pub(crate) use refuse;

refuse!(*mut c_void = core::ptr::null_mut(),
    ibv_alloc_dmah ibv_create_comp_cntr ibv_import_device ibv_import_dm ibv_import_mr ibv_import_pd
    ibv_reg_dmabuf_mr
);
refuse!(c_int = libc::EOPNOTSUPP,
    _ibv_query_comp_cntr_caps ibv_dealloc_dmah ibv_destroy_comp_cntr ibv_inc_comp_cntr
    ibv_inc_err_comp_cntr ibv_qp_attach_comp_cntr ibv_query_ece ibv_read_comp_cntr
    ibv_read_err_comp_cntr ibv_set_comp_cntr ibv_set_ece ibv_set_err_comp_cntr
);
refuse!(c_int = -1, ibv_dm_export_dmabuf_fd);
// These undo the import verbs above, which always fail, so there is nothing to do.
refuse!(() = (), ibv_unimport_dm ibv_unimport_mr ibv_unimport_pd);
