//! A workaround for UCX's remote flush, which fails on any device that lacks Mellanox's private
//! calls.
//!
//! For a fence, UCX posts an RDMA read of eight bytes at address zero and discards the data. The
//! read needs an rkey that only those calls can create, and no guest has them. Since release 1.16
//! UCX posts it anyway, with the value that means "no key", and the connection fails with an access
//! error. So this library posts a zero-length read instead, which needs no key and is ordered after
//! earlier writes in the same way.

use verbring_abi::verbs::{ibv_send_wr, ibv_sge, wr_opcode};

/// No adapter gives a region this key, whose index is zero.
const NO_KEY: u32 = 0xff;
const FLUSH_LEN: u32 = 8;

/// A test that is cheap enough for every post.
#[inline(always)]
pub fn may_be_flush(request: &ibv_send_wr) -> bool {
    request.opcode == wr_opcode::RDMA_READ && request.wr[1] as u32 == NO_KEY
}

/// The work request to post instead of one that passed [`may_be_flush`], or `None` if it is not
/// UCX's flush after all.
///
/// # Safety
///
/// The work request's SGEs must be readable.
pub unsafe fn mended(request: &ibv_send_wr) -> Option<ibv_send_wr> {
    if request.next != 0 || request.wr[0] != 0 || request.num_sge != 1 {
        return None;
    }
    // SAFETY: there is one SGE, and the caller promises that it is readable.
    let element =
        unsafe { *core::ptr::with_exposed_provenance::<ibv_sge>(request.sg_list as usize) };
    (element.length == FLUSH_LEN).then_some(ibv_send_wr { num_sge: 0, ..*request })
}
