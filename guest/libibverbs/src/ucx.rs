//! UCX's remote flush, which is wrong on every device that lacks Mellanox's private calls.
//!
//! For a fence, UCX reads eight bytes at address zero through a key that only those calls can make,
//! and throws them away. Since release 1.16 it does so even without the key, with the value that
//! stands for none, and the connection dies of an access error. No guest has the private calls. A
//! read of no bytes needs no key and follows earlier writes in the same way, so it takes the place.

use verbring_abi::verbs::{ibv_send_wr, ibv_sge, wr_opcode};

/// No adapter gives a region this key, whose index is zero.
const NO_KEY: u32 = 0xff;
const FLUSH_LEN: u32 = 8;

/// A test that is cheap enough for every post.
#[inline(always)]
pub fn may_be_flush(request: &ibv_send_wr) -> bool {
    request.opcode == wr_opcode::RDMA_READ && request.wr[1] as u32 == NO_KEY
}

/// The request to post in place of one that [`may_be_flush`].
///
/// # Safety
///
/// The request's elements must be readable.
pub unsafe fn mended(request: &ibv_send_wr) -> Option<ibv_send_wr> {
    if request.next != 0 || request.wr[0] != 0 || request.num_sge != 1 {
        return None;
    }
    // SAFETY: the caller's promise.
    let element =
        unsafe { *core::ptr::with_exposed_provenance::<ibv_sge>(request.sg_list as usize) };
    (element.length == FLUSH_LEN).then_some(ibv_send_wr { num_sge: 0, ..*request })
}
