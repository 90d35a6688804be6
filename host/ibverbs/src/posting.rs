//! Links work requests into lists, and posts them to the provider.

use arrayvec::ArrayVec;
use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_qp, ibv_recv_wr, ibv_send_wr};
use verbring_host::hca::{Batch, Refused};

use crate::context::Owned;
use crate::library::{Object, address_of, done};
use crate::operations::Post;

/// Links the requests in `list`, and posts them in one call. `next` selects a request's link field.
///
/// # Safety
///
/// `queue` must exist, and every pointer in the requests, apart from the links, must be valid.
#[inline]
unsafe fn post_list<Q, W>(
    post: Post<Q, W>,
    queue: Object<Q>,
    list: &mut [W],
    next: impl Fn(&mut W) -> &mut u64,
) -> Result<(), Refused> {
    if list.is_empty() {
        return Ok(());
    }
    let first = list.as_mut_ptr();
    let count = list.len();
    let mut bad = std::ptr::null_mut();
    // SAFETY: every index is below `count`, so the links stay within `list`. The caller guarantees
    // that `queue` and the requests' other pointers are valid.
    let outcome = done(|| unsafe {
        for index in 1..count {
            *next(&mut *first.add(index - 1)) = first.add(index).expose_provenance() as u64;
        }
        post(queue, first, &mut bad)
    });
    // A provider that cannot reach its device does not set `bad_wr`. The whole list then counts as
    // refused.
    let place = bad.addr().wrapping_sub(first.addr()) / size_of::<W>();
    outcome.map_err(|errno| Refused { index: if place < count { place } else { 0 }, errno })
}

/// Posts `list` to the send queue of `qp` in one call.
///
/// # Safety
///
/// `qp` must not have been destroyed, and every pointer in the requests, apart from the links, must
/// be valid.
#[inline]
pub unsafe fn post_sends(qp: &Owned<ibv_qp>, list: &mut [ibv_send_wr]) -> Result<(), Refused> {
    // SAFETY: the caller guarantees the queue pair and the pointers.
    unsafe { post_list(qp.context.basic.post_send, qp.raw, list, |wr| &mut wr.next) }
}

/// Posts a batch of receives. `enter` turns each `wr_id` into the cookie that the adapter gets.
/// `withdraw` is called with the cookie of each request that the adapter refused, last first.
///
/// # Safety
///
/// `queue` must exist.
#[inline]
pub unsafe fn post_receives<Q>(
    (post, queue): (Post<Q, ibv_recv_wr>, Object<Q>),
    batch: &Batch,
    enter: impl Fn(u64) -> Result<u64, Errno>,
    withdraw: impl Fn(u64),
) -> Result<(), Refused> {
    let mut list = ArrayVec::<ibv_recv_wr, { Batch::CAPACITY }>::new();
    let entered = batch.iter().enumerate().try_for_each(|(index, request)| {
        let wr_id = enter(request.head().wr_id).map_err(|errno| Refused { index, errno })?;
        let sg_list = address_of(request.sges());
        let num_sge = request.sges().len() as i32;
        list.push(ibv_recv_wr { wr_id, sg_list, num_sge, ..ibv_recv_wr::default() });
        Ok(())
    });
    // SAFETY: the caller guarantees that `queue` exists, and the SGE lists lie in `batch`. The
    // provider does not dereference the addresses in the SGEs. Only the adapter uses them, and it
    // checks them against their keys.
    unsafe { post_list(post, queue, &mut list, |wr| &mut wr.next) }
        .inspect_err(|refused| list[refused.index..].iter().rev().for_each(|wr| withdraw(wr.wr_id)))
        .and(entered)
}
