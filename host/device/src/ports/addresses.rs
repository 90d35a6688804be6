//! Address handles and multicast groups.

use std::collections::hash_map::Entry;

use verbring_abi::Errno;
use verbring_abi::ports::{
    AttachMcast, CreateAh, CreateAhFromWc, DestroyAh, DetachMcast, InitAhFromWc,
    ResolveEthL2FromGid,
};
use verbring_abi::verbs::{ibv_ah, ibv_ah_attr, ibv_gid, ibv_grh, ibv_wc, qp_type, wc_flags};

use super::Handlers;
use super::queue_pairs::QueuePair;
use crate::hca::Ah;
use crate::limits::Limit;
use crate::memory::LegacyPointer;

pub(super) struct AddressHandle(pub Box<dyn Ah>);

impl Handlers {
    pub(super) fn create_ah(&self, call: CreateAh) -> Result<u64, Errno> {
        self.create_any_ah(call.pd, &self.memory.read(LegacyPointer(call.attr))?)
    }

    fn create_any_ah(&self, pd: u64, attr: &ibv_ah_attr) -> Result<u64, Errno> {
        let charge = self.budget.charge(Limit::AddressHandles, 1)?;
        // Submit earlier requests first. One that names this handle's number before it exists must
        // still fail.
        let mut objects = self.after_submitting();
        let context = objects.context_of(pd)?;
        let ah = self.hca.create_ah(objects.get(pd)?, attr)?;
        let shown = ibv_ah { context, pd, handle: ah.number(), _padding: 0 };
        objects.create(&self.memory, charge, &[context, pd], |_| Ok((AddressHandle(ah), shown)))
    }

    /// The address attributes for replying to the datagram whose completion is at `wc`.
    fn return_address(&self, port_num: u8, wc: u64, grh: u64) -> Result<ibv_ah_attr, Errno> {
        let wc: ibv_wc = self.memory.read(LegacyPointer(wc))?;
        let routed = wc.wc_flags & wc_flags::GRH != 0;
        let header =
            if routed { self.memory.read(LegacyPointer(grh))? } else { ibv_grh::default() };
        self.hca.return_address(port_num, &wc, &header)
    }

    pub(super) fn init_ah_from_wc(&self, call: InitAhFromWc) -> Result<(), Errno> {
        self.check_context(call.context)?;
        let attr = self.return_address(call.port_num, call.wc, call.grh)?;
        self.memory.write(LegacyPointer(call.attr), &attr)
    }

    pub(super) fn create_ah_from_wc(&self, call: CreateAhFromWc) -> Result<u64, Errno> {
        self.create_any_ah(call.pd, &self.return_address(call.port_num, call.wc, call.grh)?)
    }

    pub(super) fn destroy_ah(&self, call: DestroyAh) -> Result<(), Errno> {
        self.after_submitting().destroy::<AddressHandle>(call.ah)
    }

    /// Returns the MAC address, which the caller stores in the argument block.
    pub(super) fn resolve_ethernet(&self, call: ResolveEthL2FromGid) -> Result<[u8; 6], Errno> {
        self.check_context(call.context)?;
        let (mac, vlan) =
            self.hca.resolve_ethernet(&self.memory.read(LegacyPointer(call.attr))?)?;
        if call.vid != 0 {
            self.memory.write(LegacyPointer(call.vid), &vlan)?;
        }
        Ok(mac)
    }

    pub(super) fn attach_mcast(&self, call: AttachMcast) -> Result<(), Errno> {
        let gid: ibv_gid = self.memory.read(LegacyPointer(call.gid))?;
        let mut objects = self.after_submitting();
        let pair = objects.get_mut::<QueuePair>(call.qp)?;
        if !matches!(pair.init.qp_type, qp_type::UD | qp_type::RAW_PACKET) {
            return Err(Errno::EINVAL);
        }
        if let Entry::Vacant(place) = pair.groups.entry((gid.raw, call.lid)) {
            let charge = self.budget.charge(Limit::Attachments, 1)?;
            pair.qp.join(gid, call.lid)?;
            place.insert(charge);
        }
        Ok(())
    }

    pub(super) fn detach_mcast(&self, call: DetachMcast) -> Result<(), Errno> {
        let gid: ibv_gid = self.memory.read(LegacyPointer(call.gid))?;
        let mut objects = self.after_submitting();
        let pair = objects.get_mut::<QueuePair>(call.qp)?;
        let Entry::Occupied(place) = pair.groups.entry((gid.raw, call.lid)) else {
            return Err(Errno::EINVAL);
        };
        pair.qp.leave(gid, call.lid).map(|()| drop(place.remove()))
    }
}
