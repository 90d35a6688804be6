//! Calls `libibverbs.so.1` as a C program would. No verbs object is ever destroyed, so a pointer to
//! one stays valid until the process ends.

use std::arch::asm;
use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::ptr::{NonNull, null_mut};
use std::{io, slice};

use anyhow::{Context, Result, ensure};
use verbring_abi::Errno;
use verbring_abi::ports::DOORBELL;
use verbring_abi::verbs::{
    flow_spec_type, ibv_comp_channel, ibv_context, ibv_cq, ibv_device, ibv_flow_attr,
    ibv_flow_spec, ibv_gid_entry, ibv_mr, ibv_pd, ibv_port_attr, ibv_qp, ibv_qp_attr, ibv_qp_cap,
    ibv_qp_init_attr, ibv_recv_wr, ibv_send_wr, ibv_sge, ibv_wc, qp_type,
};
use vm_memory::MmapRegion;
use zerocopy::{FromBytes, IntoBytes};

use super::{ACCESS, Region, Sends, Verbs, receive_request};

/// The indices of the provider's functions in [`ibv_context::ops`].
const POLL_CQ: usize = 11;
const REQ_NOTIFY_CQ: usize = 12;
const POST_SEND: usize = 25;
const POST_RECV: usize = 26;

/// How many bytes before the `ibv_context` the `ibv_create_flow` field of `struct verbs_context`
/// lies.
const CREATE_FLOW: usize = 80;

type Channel = Object<ibv_comp_channel>;
type Cq = Object<ibv_cq>;
type Qp = Object<ibv_qp>;

type CreateFlow = unsafe extern "C" fn(Qp, *const u32) -> *mut c_void;
type Poll = unsafe extern "C" fn(Cq, c_int, *mut ibv_wc) -> c_int;
type Notify = unsafe extern "C" fn(Cq, c_int) -> c_int;
type Post<W> = unsafe extern "C" fn(Qp, &W, &mut *mut W) -> c_int;

/// Something that the library returned, and that is never destroyed.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Object<T>(NonNull<T>);

// SAFETY: verbs objects may be used from any thread.
unsafe impl<T> Send for Object<T> {}

fn created<T>(verb: &str, pointer: *mut T) -> Result<Object<T>> {
    NonNull::new(pointer).map(Object).ok_or_else(io::Error::last_os_error).context(verb.to_owned())
}

macro_rules! functions {
    ($file:literal: $($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[derive(Clone, Copy)]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Functions {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: loading the library has no preconditions. It is leaked, so the function
                // pointers stay valid, and their types are those in its header.
                unsafe {
                    let library = Box::leak(Box::new(libloading::Library::new($file)?));
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* })
                }
            }
        }
    };
}
pub(super) use functions;

functions! {
    "libibverbs.so.1":
    ibv_get_device_list(&mut c_int) -> *mut Object<ibv_device>;
    ibv_open_device(Object<ibv_device>) -> *mut ibv_context;
    ibv_query_port(Object<ibv_context>, u8, &mut ibv_port_attr) -> c_int;
    _ibv_query_gid_ex(Object<ibv_context>, u32, u32, &mut ibv_gid_entry, u32, usize) -> c_int;
    ibv_alloc_pd(Object<ibv_context>) -> *mut ibv_pd;
    ibv_reg_mr(Object<ibv_pd>, *mut u8, usize, u32) -> *mut ibv_mr;
    ibv_create_cq(Object<ibv_context>, u32, *mut c_void, Option<Channel>, c_int) -> *mut ibv_cq;
    ibv_create_comp_channel(Object<ibv_context>) -> *mut ibv_comp_channel;
    ibv_get_cq_event(u64, &mut *mut ibv_cq, &mut *mut c_void) -> c_int;
    ibv_ack_cq_events(Cq, u32) -> ();
    ibv_create_qp(Object<ibv_pd>, &mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(Qp, &mut ibv_qp_attr, u32) -> c_int;
}

#[derive(Clone)]
pub struct Library {
    functions: Functions,
    context: Object<ibv_context>,
    pd: Object<ibv_pd>,
}

impl Library {
    /// Opens the device of this name.
    pub fn open(name: &str) -> Result<Self> {
        let functions = Functions::load()?;
        let mut count = 0;
        // SAFETY: `created` checks each pointer for null before the next call gets it. The list has
        // `count` entries, and is never freed.
        unsafe {
            let list = created("ibv_get_device_list", (functions.ibv_get_device_list)(&mut count))?;
            let is_wanted = |device: &&Object<ibv_device>| {
                device.0.as_ref().name.split(|byte| *byte == 0).next() == Some(name.as_bytes())
            };
            let devices = slice::from_raw_parts(list.0.as_ptr(), count as usize);
            let device = devices.iter().find(is_wanted);
            let device = *device.with_context(|| format!("there is no verbs device {name}"))?;
            let context = created("ibv_open_device", (functions.ibv_open_device)(device))?;
            let pd = created("ibv_alloc_pd", (functions.ibv_alloc_pd)(context))?;
            Ok(Self { functions, context, pd })
        }
    }

    fn create_any_cq(&self, entries: u32, channel: Option<Channel>) -> Result<Cq> {
        let create = self.functions.ibv_create_cq;
        // SAFETY: the context is open, the CQ's own context may be null, and so may the channel.
        created("ibv_create_cq", unsafe { create(self.context, entries, null_mut(), channel, 0) })
    }

    fn create_any_qp(&self, qp_type: u32, cq: &Cq, cap: ibv_qp_cap) -> Result<(Qp, u32)> {
        let cq = cq.0.as_ptr() as u64;
        let mut attr =
            ibv_qp_init_attr { send_cq: cq, recv_cq: cq, cap, qp_type, ..Default::default() };
        // SAFETY: the PD and the CQ are never destroyed, and a result that is not null points to a
        // valid queue pair.
        unsafe {
            let qp = created("ibv_create_qp", (self.functions.ibv_create_qp)(self.pd, &mut attr))?;
            Ok((qp, (*qp.0.as_ptr()).qp_num))
        }
    }

    /// The address of a provider function. It is read from the context on every call, as the inline
    /// functions in `verbs.h` do, so that the cost is the same as in a C program.
    #[inline(always)]
    fn operation(&self, index: usize) -> u64 {
        // SAFETY: the context stays open, and nothing writes its table.
        unsafe { (*self.context.0.as_ptr()).ops[index] }
    }
}

impl Verbs for Library {
    type Memory = ();
    type Cq = Cq;
    type Qp = Qp;
    type Completion = ibv_wc;

    fn query_port(&self, port: u8) -> Result<ibv_port_attr, Errno> {
        let mut attr = ibv_port_attr::default();
        // SAFETY: the context is open, and `attr` has the size that the exported function writes.
        Errno::check(unsafe { (self.functions.ibv_query_port)(self.context, port, &mut attr) })?;
        Ok(attr)
    }

    fn query_gid(&self, port: u8, index: u32) -> Result<ibv_gid_entry, Errno> {
        let query = self.functions._ibv_query_gid_ex;
        let mut entry = ibv_gid_entry::default();
        let size = size_of_val(&entry);
        // SAFETY: the context is open, and the call is told the entry's size.
        Errno::check(unsafe { query(self.context, port.into(), index, &mut entry, 0, size) })?;
        Ok(entry)
    }

    fn register(&self, len: usize) -> Result<((), Region)> {
        let start = Box::leak(Box::new(MmapRegion::<()>::new(len)?)).as_ptr();
        // SAFETY: the PD is never destroyed, and the memory is leaked, so it is never unmapped.
        let mr = unsafe { (self.functions.ibv_reg_mr)(self.pd, start, len, ACCESS) };
        // SAFETY: a result that is not null points to a valid region.
        let mr = unsafe { created("ibv_reg_mr", mr)?.0.read() };
        Ok(((), Region { address: start as u64, lkey: mr.lkey, rkey: mr.rkey }))
    }

    fn create_cq(&self, entries: u32) -> Result<Self::Cq> {
        self.create_any_cq(entries, None)
    }

    fn create_cq_with_channel(&self, entries: u32) -> Result<Self::Cq> {
        // SAFETY: the context is open.
        let channel = unsafe { (self.functions.ibv_create_comp_channel)(self.context) };
        self.create_any_cq(entries, Some(created("ibv_create_comp_channel", channel)?))
    }

    fn sleep(&mut self, cq: &mut Self::Cq) -> Result<()> {
        let Functions { ibv_get_cq_event, ibv_ack_cq_events, .. } = self.functions;
        // SAFETY: the provider's `req_notify_cq` has this type. The CQ is the only one on its
        // channel, so the event that is acknowledged is its own.
        unsafe {
            let notify = transmute::<u64, Notify>(self.operation(REQ_NOTIFY_CQ));
            Errno::check(notify(*cq, 0)).context("ibv_req_notify_cq")?;
            let code = ibv_get_cq_event((*cq.0.as_ptr()).channel, &mut null_mut(), &mut null_mut());
            ensure!(code == 0, "ibv_get_cq_event");
            ibv_ack_cq_events(*cq, 1);
        }
        Ok(())
    }

    fn create_qp(&self, cq: &Self::Cq, cap: ibv_qp_cap) -> Result<(Self::Qp, u32)> {
        self.create_any_qp(qp_type::RC, cq, cap)
    }

    fn create_raw_qp(&self, cq: &Self::Cq, cap: ibv_qp_cap, mac: [u8; 6]) -> Result<Self::Qp> {
        let (qp, _) = self.create_any_qp(qp_type::RAW_PACKET, cq, cap)?;
        let attr = ibv_flow_attr { num_of_specs: 1, port: 1, ..ibv_flow_attr::default() };
        let spec = ibv_flow_spec { spec_type: flow_spec_type::ETH, size: 40 };
        // The Ethernet specification has a value and a mask of 16 bytes each. Both begin with the
        // destination MAC address, which is all that this rule matches.
        let bytes =
            [attr.as_bytes(), spec.as_bytes(), &mac, &[0; 10], &[0xff; 6], &[0; 12]].concat();
        let rule = <[u32; 15]>::read_from_bytes(&bytes).expect("one specification");
        // SAFETY: the context is an extended one, which has a function of this type at
        // `CREATE_FLOW`. `rule` holds the attributes and the one specification that they announce.
        created("ibv_create_flow", unsafe {
            let create = self.context.0.byte_sub(CREATE_FLOW).cast::<CreateFlow>().read();
            create(qp, rule.as_ptr())
        })?;
        Ok(qp)
    }

    fn modify_qp(&self, qp: &mut Self::Qp, attr: &ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        // SAFETY: the queue pair is never destroyed.
        Errno::check(unsafe { (self.functions.ibv_modify_qp)(*qp, &mut { *attr }, mask) })
    }

    #[inline(always)]
    fn post_send(&mut self, qp: &mut Self::Qp, sends: &Sends) -> Result<(), Errno> {
        // SAFETY: the provider's `post_send` has this type. The links and SGE pointers in a `Sends`
        // point into its own allocation.
        Errno::check(unsafe {
            let post = transmute::<u64, Post<ibv_send_wr>>(self.operation(POST_SEND));
            post(*qp, sends.first(), &mut null_mut())
        })
    }

    #[inline(always)]
    fn post_recv(&mut self, qp: &mut Self::Qp, wr_id: u64, sge: ibv_sge) -> Result<(), Errno> {
        // SAFETY: the provider's `post_recv` has this type, and `sge` outlives the call.
        Errno::check(unsafe {
            let post = transmute::<u64, Post<ibv_recv_wr>>(self.operation(POST_RECV));
            post(*qp, &receive_request(wr_id, &sge), &mut null_mut())
        })
    }

    #[inline(always)]
    fn poll(&mut self, cq: &mut Self::Cq, out: &mut [ibv_wc]) -> Result<usize, Errno> {
        // SAFETY: the provider's `poll_cq` has this type, and it is told the length of `out`.
        let count = unsafe {
            let poll = transmute::<u64, Poll>(self.operation(POLL_CQ));
            poll(*cq, out.len() as c_int, out.as_mut_ptr())
        };
        count.try_into().map_err(|_| Errno::EIO)
    }

    #[inline(always)]
    fn wc(completion: &ibv_wc) -> &ibv_wc {
        completion
    }
}

/// Rings the doorbell whether or not a worker sleeps. Outside a guest this kills the process.
pub fn ring_doorbell() {
    // SAFETY: the port takes no argument block, so the host touches no memory for it.
    unsafe {
        asm!("out dx, eax", in("dx") DOORBELL, in("eax") 0, options(nostack, preserves_flags))
    };
}
