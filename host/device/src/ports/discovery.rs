//! Finding, opening and querying the device.

use std::mem::offset_of;

use verbring_abi::Errno;
use verbring_abi::ports::{
    CloseDevice, FreeDeviceList, GetDeviceGuid, GetDeviceList, GetDeviceName, OpenDevice,
    QueryDevice, QueryDeviceEx, QueryGid, QueryGidEntry, QueryPkey, QueryPort, QueryPortInline,
    QueryRtValuesEx, VerbsGetCtx,
};
use verbring_abi::verbs::{
    ibv_context, ibv_device, ibv_device_attr, ibv_values_ex, node_type, values_mask,
};

use super::Handlers;
use crate::events::Owner;
use crate::limits::Limit;
use crate::memory::LegacyPointer;

/// The size of `verbs_context` in 2017. Its last two fields are its own size and the `ibv_context`.
const EXTENDED_LEN: usize = 496;
const EXTENSION_LEN: usize = EXTENDED_LEN - size_of::<ibv_context>();

/// A device list. It holds the handle of its only device.
struct List(u64);
/// The one device. It outlives its list while a context is open on it.
struct Adapter;
pub(super) struct Context {
    device: u64,
    pub events: Owner,
}

/// The adapter's attributes as a guest sees them: with no vendor, and without the capabilities to
/// resize queue pairs and SRQs.
fn through_device(attr: ibv_device_attr) -> ibv_device_attr {
    const NO_VENDOR: u32 = 0xff_ffff;
    const RESIZING: u32 = 1 | 1 << 13;
    let device_cap_flags = attr.device_cap_flags & !RESIZING;
    // A program that recognises a vendor uses that vendor's own calls, which the device does not
    // support.
    ibv_device_attr { vendor_id: NO_VENDOR, vendor_part_id: 0, device_cap_flags, ..attr }
}

impl Handlers {
    pub(super) fn get_device_list(&self, call: GetDeviceList) -> Result<u64, Errno> {
        if call.num_devices != 0 {
            self.memory.write(LegacyPointer(call.num_devices), &1_i32)?;
        }
        let mut shown = ibv_device { node_type: node_type::CA as i32, ..ibv_device::default() };
        shown.name[..63].iter_mut().zip(self.hca.name().bytes()).for_each(|(to, byte)| *to = byte);
        let for_device = self.budget.charge(Limit::DeviceLists, 1)?;
        let for_list = self.budget.charge(Limit::DeviceLists, 1)?;
        let mut objects = self.objects.write();
        let device = objects.create(&self.memory, for_device, &[], |_| Ok((Adapter, shown)))?;
        let list =
            objects.create(&self.memory, for_list, &[device], |_| Ok((List(device), [device, 0])));
        list.or_else(|errno| objects.destroy::<Adapter>(device).and(Err(errno)))
    }

    pub(super) fn free_device_list(&self, call: FreeDeviceList) {
        let mut objects = self.objects.write();
        if let Ok(&List(device)) = objects.get(call.list) {
            // Destroying the device fails while a context is open on it. It is then destroyed with
            // its last context.
            let _ = objects.destroy::<List>(call.list).and(objects.destroy::<Adapter>(device));
        }
    }

    pub(super) fn get_device_name(&self, call: GetDeviceName) -> Result<u64, Errno> {
        self.objects.read().get::<Adapter>(call.device)?;
        Ok(call.device + offset_of!(ibv_device, name) as u64)
    }

    pub(super) fn get_device_guid(&self, call: GetDeviceGuid) -> u64 {
        let known = self.objects.read().get::<Adapter>(call.device).map(drop);
        known.and_then(|()| self.hca.query_device()).map_or(0, |attr| attr.node_guid)
    }

    pub(super) fn open_device(&self, OpenDevice { device }: OpenDevice) -> Result<u64, Errno> {
        let charge = self.budget.charge(Limit::Contexts, 1)?;
        let mut objects = self.objects.write();
        objects.get::<Adapter>(device)?;
        let events = Owner::of_context(&self.budget);
        self.workers.report_to(&events.0);
        let shown = ibv_context {
            device,
            cmd_fd: -1,
            async_fd: -1,
            num_comp_vectors: 1,
            abi_compat: u64::MAX,
            ..ibv_context::default()
        };
        let make = |_| Ok((Context { device, events }, shown));
        let context =
            objects.create_framed(&self.memory, charge, (EXTENSION_LEN, 0), &[device], make)?;
        self.memory.write(LegacyPointer(context - 8), &EXTENDED_LEN).map(|()| context)
    }

    pub(super) fn verbs_get_ctx(&self, call: VerbsGetCtx) -> Result<u64, Errno> {
        self.check_context(call.context).map(|()| call.context - EXTENSION_LEN as u64)
    }

    pub(super) fn close_device(&self, CloseDevice { context }: CloseDevice) -> Result<(), Errno> {
        let mut objects = self.after_submitting();
        let device = objects.get::<Context>(context)?.device;
        objects.destroy_within(Some(context));
        objects.destroy::<Context>(context)?;
        // Refused while a list or another context still holds it.
        let _ = objects.destroy::<Adapter>(device);
        Ok(())
    }

    pub(super) fn check_context(&self, context: u64) -> Result<(), Errno> {
        self.objects.read().get::<Context>(context).map(drop)
    }

    pub(super) fn query_device(&self, call: QueryDevice) -> Result<(), Errno> {
        self.check_context(call.context)?;
        let attr = through_device(self.within_limits(self.hca.query_device()?));
        self.memory.write(LegacyPointer(call.attr), &attr)
    }

    pub(super) fn query_device_ex(&self, call: QueryDeviceEx) -> Result<(), Errno> {
        self.check_context(call.context)?;
        if call.input != 0 && self.memory.read::<u32>(LegacyPointer(call.input))? != 0 {
            return Err(Errno::EINVAL);
        }
        let mut attr = self.hca.query_device_ex()?;
        attr.orig_attr = through_device(self.within_limits(attr.orig_attr));
        attr.device_cap_flags_ex =
            attr.device_cap_flags_ex >> 32 << 32 | u64::from(attr.orig_attr.device_cap_flags);
        attr.odp_caps = Default::default();
        attr.tso_caps = Default::default();
        self.memory.write(LegacyPointer(call.attr), &attr)
    }

    pub(super) fn query_rt_values_ex(&self, call: QueryRtValuesEx) -> Result<(), Errno> {
        self.check_context(call.context)?;
        match self.memory.read::<ibv_values_ex>(LegacyPointer(call.values))? {
            ibv_values_ex { comp_mask: 0, .. } => Ok(()),
            // Like the providers, put the whole tick count in the nanoseconds field, however large
            // it is.
            values @ ibv_values_ex { comp_mask: values_mask::RAW_CLOCK, .. } => self.memory.write(
                LegacyPointer(call.values),
                &ibv_values_ex { raw_clock: [0, self.hca.read_clock()?], ..values },
            ),
            _ => Err(Errno::EINVAL),
        }
    }

    pub(super) fn query_port_inline(&self, call: QueryPortInline) -> Result<(), Errno> {
        let QueryPortInline { context, port_num, attr } = call;
        self.query_port(QueryPort { context, port_num, attr })
    }

    pub(super) fn query_port(&self, call: QueryPort) -> Result<(), Errno> {
        self.check_context(call.context)?;
        self.memory.write(LegacyPointer(call.attr), &self.hca.query_port(call.port_num)?)
    }

    pub(super) fn query_gid(&self, call: QueryGid) -> Result<(), Errno> {
        self.check_context(call.context)?;
        let index = u32::try_from(call.index).map_err(|_| Errno::EINVAL)?;
        self.memory.write(LegacyPointer(call.gid), &self.hca.query_gid(call.port_num, index)?)
    }

    pub(super) fn query_gid_entry(&self, call: QueryGidEntry) -> Result<(), Errno> {
        self.check_context(call.context)?;
        self.memory
            .write(LegacyPointer(call.entry), &self.hca.query_gid_entry(call.port_num, call.index)?)
    }

    pub(super) fn query_pkey(&self, call: QueryPkey) -> Result<(), Errno> {
        self.check_context(call.context)?;
        let index = u32::try_from(call.index).map_err(|_| Errno::EINVAL)?;
        self.memory
            .write(LegacyPointer(call.pkey), &self.hca.query_pkey(call.port_num, index)?.to_be())
    }
}
