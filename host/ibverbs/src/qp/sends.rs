//! Converts a guest's send requests to `ibv_send_wr` lists and posts them to the provider.
//!
//! A provider dereferences three kinds of pointer in a request: those to verbs objects, the address
//! of inline data, and on some adapters the address of a raw packet. The host supplies all three,
//! and never passes on the guest's values for them.

use std::sync::Arc;

use arrayvec::ArrayVec;
use verbring_abi::Errno;
use verbring_abi::entry::{Head, MAX_SGE};
use verbring_abi::verbs::send_flags::{FENCE, INLINE, IP_CSUM, SIGNALED, SOLICITED};
use verbring_abi::verbs::wr_opcode::BIND_MW;
use verbring_abi::verbs::{ibv_mw_bind_info, ibv_send_wr, ibv_sge, qp_state, qp_type};
use verbring_host::hca::{Batch, Refused, Request};

use super::{InlineCopies, QueuePair};
use crate::addresses::Address;
use crate::library::address_of;
use crate::posting::post_sends;
use crate::wr_ids::{Kept, WrIdTable};

/// The send flags that are passed to the provider.
const FLAGS: u32 = FENCE | SIGNALED | SOLICITED | INLINE | IP_CSUM;

/// The requests that go to the provider in one call.
#[derive(Default)]
struct List {
    requests: ArrayVec<ibv_send_wr, { Batch::CAPACITY }>,
    /// The SGEs that point to inline data.
    inline: ArrayVec<ibv_sge, { Batch::CAPACITY }>,
}

/// Converts the fields that need no host pointer. The caller adds the SGE list and any objects.
#[inline]
fn outline(request: &Request, wr_id: u64) -> ibv_send_wr {
    let head @ Head { remote_addr, rkey, imm_data, .. } = request.head();
    let operands = request.operands();
    let rkey = u64::from(rkey);
    let [first, second] = operands.values;
    ibv_send_wr {
        wr_id,
        opcode: head.opcode.into(),
        send_flags: u32::from(head.flags) & FLAGS,
        imm_data,
        wr: match head.has_values() {
            true => [remote_addr, first, second, rkey],
            false => [remote_addr, rkey, 0, 0],
        },
        remote_srqn: operands.shared_queue,
        ..ibv_send_wr::default()
    }
}

impl QueuePair {
    /// Posts a batch in order, with a cookie from `wr_ids` as each `wr_id`. Requests go to the
    /// provider in lists, except that binds and raw packets that are not inline go one at a time.
    pub(super) fn send(&self, wr_ids: &WrIdTable, batch: &Batch) -> Result<(), Refused> {
        let mut list = List::default();
        let mut start = 0;
        for (index, request) in batch.iter().enumerate() {
            let head = request.head();
            let alone = u32::from(head.opcode) == BIND_MW
                || self.kind == qp_type::RAW_PACKET && !head.is_inline();
            if alone {
                self.post(wr_ids, &mut list, start)?;
                start = index + 1;
            }
            let outcome =
                self.check(&request).and_then(|()| wr_ids.enter(head.wr_id)).and_then(|cookie| {
                    let wr = outline(&request, cookie);
                    match alone {
                        true => self.post_alone(wr_ids, &request, wr),
                        false => self.append(wr_ids, &request, wr, &mut list),
                    }
                    .inspect_err(|_| wr_ids.withdraw_from(cookie))
                });
            if let Err(errno) = outcome {
                return self.post(wr_ids, &mut list, start).and(Err(Refused { index, errno }));
            }
        }
        self.post(wr_ids, &mut list, start)
    }

    /// Refuses an opcode that the provider lacks or mishandles, and a raw packet whose first SGE is
    /// shorter than the header that the provider reads from it.
    #[inline]
    fn check(&self, request: &Request) -> Result<(), Errno> {
        let context = &self.qp.context;
        if context.missing_opcodes >> request.head().opcode & 1 != 0 {
            return Err(Errno::EINVAL);
        }
        if self.kind == qp_type::RAW_PACKET {
            let is_inline = request.head().is_inline();
            let first = match is_inline {
                true => request.inline_data().len() as u32,
                false => {
                    request.sges().iter().find(|sge| sge.length != 0).map_or(0, |sge| sge.length)
                }
            };
            let is_only_flushed = first == 0 && !is_inline && self.status.state() == qp_state::ERR;
            if first < context.provider.packet_header.max(1) && !is_only_flushed {
                return Err(Errno::EINVAL);
            }
        }
        Ok(())
    }

    #[inline]
    fn append(
        &self,
        wr_ids: &WrIdTable,
        request: &Request,
        mut wr: ibv_send_wr,
        list: &mut List,
    ) -> Result<(), Errno> {
        let head = request.head();
        let sges = match request.inline_data() {
            _ if !head.is_inline() => request.sges(),
            [] => &[],
            data => {
                list.inline.push(match &self.inline_copies {
                    Some(copies) => copies.keep(wr.wr_id as u32, data)?,
                    None => ibv_sge { addr: address_of(data), length: data.len() as u32, lkey: 0 },
                });
                &list.inline[list.inline.len() - 1..]
            }
        };
        if !self.qp.context.provider.copies_inline_data {
            wr.send_flags &= !INLINE;
        }
        wr.sg_list = address_of(sges);
        wr.num_sge = sges.len() as i32;
        if self.kind == qp_type::UD {
            let address = self.address(head.remote_addr as u32)?;
            let qkey_and_number = head.remote_addr >> 32 << 32 | u64::from(head.rkey);
            wr.wr = [address.handle.raw.address(), qkey_and_number, 0, 0];
            wr_ids.keep(Kept::Address(address));
        }
        list.requests.push(wr);
        Ok(())
    }

    /// Posts and empties `list`, which begins with the batch's request number `start`.
    #[inline]
    fn post(&self, wr_ids: &WrIdTable, list: &mut List, start: usize) -> Result<(), Refused> {
        // SAFETY: `self.qp` owns the queue pair, and `wr_ids` keeps the address handles alive.
        // The SGEs and the inline data lie in the batch or in `list`, which has not moved since the
        // pointers to it were taken.
        let outcome = unsafe { post_sends(&self.qp, &mut list.requests) };
        let outcome = outcome.map_err(|Refused { index, errno }| {
            wr_ids.withdraw_from(list.requests[index].wr_id);
            Refused { index: start + index, errno }
        });
        list.requests.clear();
        outcome
    }

    fn address(&self, number: u32) -> Result<Arc<Address>, Errno> {
        match (self.qp.context.addresses.get(number), &self.parts.pd) {
            (Some(address), _) => Ok(address),
            (None, Some(pd)) if self.status.state() == qp_state::ERR => {
                let create = || Address::of_port(pd, self.status.query()?.port_num);
                self.nowhere.get_or_init(create).clone()
            }
            _ => Err(Errno::EINVAL),
        }
    }

    /// What the provider may read in place of an empty raw packet that is only to be flushed.
    fn blank_packet(&self) -> Result<ibv_sge, Errno> {
        const BLANK: [u8; 64] = [0; 64];
        let pd = self.parts.pd.clone().ok_or(Errno::EINVAL)?;
        let place = self.blank.get_or_init(|| InlineCopies::new(pd, 1, BLANK.len() as u32));
        place.as_ref().map_err(|errno| *errno)?.keep(0, &BLANK)
    }

    /// Posts a bind or a raw packet. Both need a window or regions looked up by key, so the key
    /// tables stay locked until the post returns, and none of those can be destroyed meanwhile.
    #[cold]
    fn post_alone(
        &self,
        wr_ids: &WrIdTable,
        request: &Request,
        wr: ibv_send_wr,
    ) -> Result<(), Errno> {
        let head = request.head();
        let tables = self.qp.context.keys.read();
        match wr.opcode {
            BIND_MW => {
                let [length, key_and_rights] = request.operands().values;
                let window = tables.windows.get(&((key_and_rights >> 40) as u32));
                let bind_info = ibv_mw_bind_info {
                    addr: head.remote_addr,
                    length,
                    mw_access_flags: key_and_rights as u32,
                    ..Default::default()
                };
                // Only the low byte of a key is the guest's to choose.
                let mw_rkey = (key_and_rights >> 32) as u32 & !0xff | head.rkey & 0xff;
                let wr = ibv_send_wr { mw_rkey, bind_info, imm_data: 0, wr: [0; 4], ..wr };
                let region = tables.regions.get(&head.imm_data);
                // SAFETY: `self.qp` owns the queue pair, so it exists throughout the call, and
                // `outline` has left the SGE list and the link null.
                unsafe { window.ok_or(Errno::EINVAL)?.bind(&self.qp, wr_ids, wr, region) }
            }
            _ => {
                let translate = |sge: &ibv_sge| {
                    let region = tables.regions.get(&sge.lkey).ok_or(Errno::EINVAL)?;
                    region.by_host_address(self.parts.pd.as_ref().ok_or(Errno::EINVAL)?, sge)
                };
                let used = request.sges().iter().filter(|sge| sge.length != 0);
                let mut sges: ArrayVec<ibv_sge, { MAX_SGE as usize }> =
                    used.map(translate).collect::<Result<_, _>>()?;
                if sges.is_empty() {
                    sges.push(self.blank_packet()?);
                }
                let sg_list = address_of(&sges[..]);
                let wr = ibv_send_wr { sg_list, num_sge: sges.len() as i32, ..wr };
                // SAFETY: `self.qp` owns the queue pair. Each SGE lies in the blank packet, or was
                // checked to lie in a region that the lock on `tables` keeps registered.
                unsafe { post_sends(&self.qp, &mut [wr]) }.map_err(|refused| refused.errno)
            }
        }
    }
}
