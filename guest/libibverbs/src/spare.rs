//! Stubs and spare space that `verbring run` uses to add the symbols which the installed libibverbs
//! has and this library lacks.
//!
//! Most of those symbols are the private interface for providers. Programs link to libmlx5 and
//! libefa, which need the symbols in order to load, and which then find no device to drive.

use core::ffi::{c_char, c_int, c_void};

use crate::unsupported::refuse;

refuse!(c_int = libc::EOPNOTSUPP, verbring_refuse_with_code);
refuse!(c_int = -1, verbring_refuse_with_minus_one);
refuse!(*mut c_void = core::ptr::null_mut(), verbring_refuse_with_null);
refuse!(*const c_char = c"unknown".as_ptr(), verbring_refuse_with_text);

/// Room in the file for longer symbol tables. Those for rdma-core 65 take a fifth of it.
#[unsafe(no_mangle)]
#[unsafe(link_section = ".rodata.spare")]
static verbring_spare_tables: [u64; 8192] = [0; _];

/// Room for variables, which all begin as zero.
#[unsafe(no_mangle)]
static mut verbring_spare_variables: [u128; 256] = [0; _];
