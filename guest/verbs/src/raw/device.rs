//! The device, and contexts on it.

use alloc::string::String;
use alloc::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::ports::{
    AttachNotifier, CloseDevice, GetAsyncEvent, GetDeviceGuid, GetDeviceList, OpenDevice,
    QueryDevice, QueryDeviceEx, QueryGid, QueryGidEntry, QueryPkey, QueryPort, QueryRtValuesEx,
};
use verbring_abi::verbs::{
    ibv_async_event, ibv_device, ibv_device_attr, ibv_device_attr_ex, ibv_gid, ibv_gid_entry,
    ibv_port_attr, ibv_values_ex,
};

use crate::handle::Handle;
use crate::host::{Host, Mailbox};
use crate::{Options, Platform, Transport};

/// The guest's one verbs device.
pub struct Device {
    host: Arc<Host>,
    handle: u64,
    name: String,
}

impl Device {
    /// Connects to the host. That can be done once; another try gives `EBUSY`.
    pub fn connect(platform: Arc<dyn Platform>, options: Options) -> Result<Self, Errno> {
        let host = Arc::new(Host::connect(platform, options)?);
        let list = Mailbox::take(&host)?.create(GetDeviceList { num_devices: 0 })?;
        let handle = Some(host.shown(list)).filter(|first| *first != 0).ok_or(Errno::ENODEV)?;
        let name = host.shown::<ibv_device>(handle).name;
        let name = name.into_iter().take_while(|byte| *byte != 0).map(char::from).collect();
        Ok(Self { host, handle, name })
    }

    /// The adapter's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The transport that was agreed on.
    pub fn transport(&self) -> Transport {
        if self.host.has_rings() { Transport::Ring } else { Transport::Exit }
    }

    /// `ibv_get_device_guid`, in network byte order.
    pub fn guid(&self) -> Result<u64, Errno> {
        self.host.call(GetDeviceGuid { device: self.handle })
    }

    /// `ibv_open_device`.
    pub fn open(&self) -> Result<Context, Errno> {
        let context = Mailbox::take(&self.host)?.create(OpenDevice { device: self.handle })?;
        let close = |mailbox: &mut Mailbox, context| mailbox.call(CloseDevice { context });
        Ok(Context(Handle::root(self.host.clone(), context, close)))
    }
}

/// Identifies an object in events. Once the object is destroyed no event refers to it, and its ID
/// may be reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub(super) u64);

/// An asynchronous event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AsyncEvent {
    /// An `IBV_EVENT_*` type.
    pub kind: u32,
    /// The queue that it is about, if any.
    pub subject: Option<Id>,
    /// The port that it is about, if any.
    pub port: Option<u8>,
}

/// An open device.
pub struct Context(pub(super) Arc<Handle>);

impl Context {
    /// `ibv_query_device`.
    pub fn query_device(&self) -> Result<ibv_device_attr, Errno> {
        self.0.mailbox()?.query(|attr| QueryDevice { context: self.0.get(), attr })
    }

    /// `ibv_query_device_ex`.
    pub fn query_device_ex(&self) -> Result<ibv_device_attr_ex, Errno> {
        self.0.mailbox()?.query(|attr| QueryDeviceEx { context: self.0.get(), input: 0, attr })
    }

    /// `ibv_query_rt_values_ex`.
    pub fn query_values(&self, asked: ibv_values_ex) -> Result<ibv_values_ex, Errno> {
        let mut mailbox = self.0.mailbox()?;
        let values = mailbox.put(&asked);
        Errno::check(mailbox.call(QueryRtValuesEx { context: self.0.get(), values }))
            .map(|()| mailbox.get(values))
    }

    /// As [`Channel::attach_notifier`](super::Channel::attach_notifier), for asynchronous events.
    pub fn attach_notifier(&self, descriptor: i32) -> Result<(), Errno> {
        Errno::check(self.0.host.call(AttachNotifier { object: self.0.get(), descriptor })?)
    }

    /// `ibv_get_async_event`, but it never waits.
    pub fn take_event(&self) -> Result<Option<AsyncEvent>, Errno> {
        let event = self.0.mailbox()?.query(|event| GetAsyncEvent { context: self.0.get(), event });
        Ok(event.ok().map(|event: ibv_async_event| AsyncEvent {
            kind: event.event_type,
            subject: (event.element != 0 && event.port().is_none()).then_some(Id(event.element)),
            port: event.port(),
        }))
    }

    /// `ibv_query_port`.
    pub fn query_port(&self, port_num: u8) -> Result<ibv_port_attr, Errno> {
        self.0.mailbox()?.query(|attr| QueryPort { context: self.0.get(), port_num, attr })
    }

    /// `ibv_query_gid`.
    pub fn query_gid(&self, port_num: u8, index: i32) -> Result<ibv_gid, Errno> {
        self.0.mailbox()?.query(|gid| QueryGid { context: self.0.get(), port_num, index, gid })
    }

    /// `ibv_query_gid_ex`.
    pub fn query_gid_entry(&self, port_num: u8, index: u32) -> Result<ibv_gid_entry, Errno> {
        let context = self.0.get();
        self.0.mailbox()?.query(|entry| QueryGidEntry { context, port_num, index, entry })
    }

    /// `ibv_query_pkey`, in network byte order.
    pub fn query_pkey(&self, port_num: u8, index: i32) -> Result<u16, Errno> {
        self.0.mailbox()?.query(|pkey| QueryPkey { context: self.0.get(), port_num, index, pkey })
    }

    /// `ibv_close_device`. Whatever was created in the context is destroyed with it.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.0.destroy()
    }
}
