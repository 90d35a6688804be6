//! Address handles and multicast groups.

use std::collections::hash_map::Entry;

use verbring_abi::Errno;
use verbring_abi::ports::{
    AttachMcast, CreateAh, CreateAhFromWc, DestroyAh, DetachMcast, InitAhFromWc,
    ResolveEthL2FromGid,
};
use verbring_abi::verbs::{
    ibv_ah, ibv_ah_attr, ibv_gid, ibv_global_route, ibv_grh, ibv_wc, qp_type, wc_flags,
};

use super::Handlers;
use super::queue_pairs::QueuePair;
use crate::hca::Ah;
use crate::limits::Limit;
use crate::memory::Window;

pub(super) struct AddressHandle(pub Box<dyn Ah>);

impl Handlers {
    pub(super) fn create_ah(&self, call: CreateAh) -> Result<u64, Errno> {
        self.create_any_ah(call.pd, &self.memory.read(Window(call.attr))?)
    }

    fn create_any_ah(&self, pd: u64, attr: &ibv_ah_attr) -> Result<u64, Errno> {
        // A request that was published with a number that does not exist yet must still fail.
        let mut objects = self.after_submitting();
        let (context, ah) = (objects.context_of(pd)?, self.hca.create_ah(objects.get(pd)?, attr)?);
        let shown = ibv_ah { context, pd, handle: ah.number(), _padding: 0 };
        objects.create(&self.memory, Limit::AddressHandles, &[context, pd], |_| {
            Ok((AddressHandle(ah), shown))
        })
    }

    /// The way back to the sender of the datagram with the completion at `wc`.
    fn return_address(&self, port_num: u8, wc: u64, grh: u64) -> Result<ibv_ah_attr, Errno> {
        let wc: ibv_wc = self.memory.read(Window(wc))?;
        let (dlid, sl, src_path_bits) = (wc.slid, wc.sl, wc.dlid_path_bits);
        let attr = ibv_ah_attr { dlid, sl, src_path_bits, port_num, ..ibv_ah_attr::default() };
        let table = 0..self.hca.query_port(port_num)?.gid_tbl_len.min(256) as u32;
        if wc.wc_flags & wc_flags::GRH == 0 {
            return Ok(attr);
        }
        let header: ibv_grh = self.memory.read(Window(grh))?;
        let own = { table }.find(|index| self.hca.query_gid(port_num, *index) == Ok(header.dgid));
        let first_word = u32::from_be(header.version_tclass_flow);
        let grh = ibv_global_route {
            dgid: header.sgid,
            flow_label: first_word & 0xf_ffff,
            sgid_index: own.ok_or(Errno::ENOENT)? as u8,
            hop_limit: u8::MAX,
            traffic_class: (first_word >> 20) as u8,
            _padding: 0,
        };
        Ok(ibv_ah_attr { grh, is_global: 1, ..attr })
    }

    pub(super) fn init_ah_from_wc(&self, call: InitAhFromWc) -> Result<(), Errno> {
        self.check_context(call.context)?;
        self.memory
            .write(Window(call.attr), &self.return_address(call.port_num, call.wc, call.grh)?)
    }

    pub(super) fn create_ah_from_wc(&self, call: CreateAhFromWc) -> Result<u64, Errno> {
        self.create_any_ah(call.pd, &self.return_address(call.port_num, call.wc, call.grh)?)
    }

    pub(super) fn destroy_ah(&self, call: DestroyAh) -> Result<(), Errno> {
        self.after_submitting().destroy::<AddressHandle>(call.ah)
    }

    /// Returns the MAC address, whose place is in the block.
    pub(super) fn resolve_ethernet(&self, call: ResolveEthL2FromGid) -> Result<[u8; 6], Errno> {
        self.check_context(call.context)?;
        let (mac, vlan) = self.hca.resolve_ethernet(&self.memory.read(Window(call.attr))?)?;
        if call.vid != 0 {
            self.memory.write(Window(call.vid), &vlan)?;
        }
        Ok(mac)
    }

    pub(super) fn attach_mcast(
        &self,
        AttachMcast { qp, gid, lid }: AttachMcast,
    ) -> Result<(), Errno> {
        let gid: ibv_gid = self.memory.read(Window(gid))?;
        let mut objects = self.after_submitting();
        let pair = objects.get_mut::<QueuePair>(qp)?;
        if !matches!(pair.init.qp_type, qp_type::UD | qp_type::RAW_PACKET) {
            return Err(Errno::EINVAL);
        }
        if let Entry::Vacant(place) = pair.groups.entry((gid.raw, lid)) {
            let charge = self.budget.charge(Limit::Attachments, 1)?;
            pair.qp.join(gid, lid)?;
            place.insert(charge);
        }
        Ok(())
    }

    pub(super) fn detach_mcast(
        &self,
        DetachMcast { qp, gid, lid }: DetachMcast,
    ) -> Result<(), Errno> {
        let gid: ibv_gid = self.memory.read(Window(gid))?;
        let mut objects = self.after_submitting();
        let pair = objects.get_mut::<QueuePair>(qp)?;
        let Entry::Occupied(place) = pair.groups.entry((gid.raw, lid)) else {
            return Err(Errno::EINVAL);
        };
        pair.qp.leave(gid, lid).map(|()| drop(place.remove()))
    }
}
