//! Finding, opening and querying the device.

use std::mem::offset_of;

use verbring_abi::Errno;
use verbring_abi::entry::MAX_SGE;
use verbring_abi::ports::{
    CloseDevice, FreeDeviceList, GetDeviceGuid, GetDeviceList, GetDeviceName, OpenDevice,
    QueryDevice, QueryGid, QueryPkey, QueryPort,
};
use verbring_abi::verbs::{ibv_context, ibv_device};

use super::Handlers;
use crate::memory::Window;

const NODE_CA: i32 = 1;

/// A device list, and the device in it.
struct List(u64);
/// The one device. It outlives its list while a context is open on it.
struct Adapter;
pub(super) struct Context {
    device: u64,
}

impl Handlers {
    pub(super) fn get_device_list(&self, call: GetDeviceList) -> Result<u64, Errno> {
        if call.num_devices != 0 {
            self.memory.write(Window(call.num_devices), &1_i32)?;
        }
        let mut shown = ibv_device { node_type: NODE_CA, ..ibv_device::default() };
        shown.name[..63].iter_mut().zip(self.hca.name().bytes()).for_each(|(to, byte)| *to = byte);
        let mut objects = self.objects.write();
        let device = objects.insert(&self.memory, Adapter, &[], |_| shown)?;
        let list = objects.insert(&self.memory, List(device), &[device], |_| [device, 0]);
        list.or_else(|errno| objects.destroy::<Adapter>(device).and(Err(errno)))
    }

    pub(super) fn free_device_list(&self, call: FreeDeviceList) {
        let mut objects = self.objects.write();
        if let Ok(&List(device)) = objects.get(call.list) {
            // The device refuses while it is open, and goes with its last context.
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
        let mut objects = self.objects.write();
        objects.get::<Adapter>(device)?;
        objects.insert(&self.memory, Context { device }, &[device], |_| ibv_context {
            device,
            cmd_fd: -1,
            async_fd: -1,
            num_comp_vectors: 1,
            ..ibv_context::default()
        })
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

    fn check_context(&self, context: u64) -> Result<(), Errno> {
        self.objects.read().get::<Context>(context).map(drop)
    }

    pub(super) fn query_device(&self, call: QueryDevice) -> Result<(), Errno> {
        self.check_context(call.context)?;
        let mut attr = self.hca.query_device()?;
        // Programs that recognise a vendor turn to its private calls, which do not pass through.
        (attr.vendor_id, attr.vendor_part_id) = (0, 0);
        for sges in [&mut attr.max_sge, &mut attr.max_sge_rd, &mut attr.max_srq_sge] {
            *sges = (*sges).min(MAX_SGE as i32);
        }
        self.memory.write(Window(call.attr), &attr)
    }

    pub(super) fn query_port(&self, call: QueryPort) -> Result<(), Errno> {
        self.check_context(call.context)?;
        self.memory.write(Window(call.attr), &self.hca.query_port(call.port_num)?)
    }

    pub(super) fn query_gid(&self, call: QueryGid) -> Result<(), Errno> {
        self.check_context(call.context)?;
        let index = u32::try_from(call.index).map_err(|_| Errno::EINVAL)?;
        self.memory.write(Window(call.gid), &self.hca.query_gid(call.port_num, index)?)
    }

    pub(super) fn query_pkey(&self, call: QueryPkey) -> Result<(), Errno> {
        self.check_context(call.context)?;
        let index = u32::try_from(call.index).map_err(|_| Errno::EINVAL)?;
        self.memory.write(Window(call.pkey), &self.hca.query_pkey(call.port_num, index)?.to_be())
    }
}
