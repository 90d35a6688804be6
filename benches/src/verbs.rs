//! The few verbs that the workload needs, and the ways of reaching them.

#[allow(unsafe_code)]
mod in_process;
#[allow(unsafe_code)]
mod library;
mod native;
mod port;
#[allow(unsafe_code)]
pub mod rdmacm;

use anyhow::{Result, bail};
use verbring_abi::Errno;
use verbring_abi::verbs::{
    access, ibv_gid_entry, ibv_port_attr, ibv_qp_attr, ibv_qp_cap, ibv_recv_wr, ibv_send_wr,
    ibv_sge, ibv_wc, send_flags,
};

pub use in_process::InProcess;
pub use library::{Library, ring_doorbell};
pub use native::Native;
pub use port::Port;

pub const ACCESS: u32 = access::LOCAL_WRITE | access::REMOTE_WRITE;

/// An open device with one protection domain. Each thread uses a clone of its own.
pub trait Verbs: Clone + Send {
    /// Keeps registered memory mapped and registered.
    type Memory: Send;
    type Cq: Send;
    type Qp: Send;
    type Completion: Copy + Default;

    fn query_port(&self, port: u8) -> Result<ibv_port_attr, Errno>;
    fn query_gid(&self, port: u8, index: u32) -> Result<ibv_gid_entry, Errno>;
    /// Allocates `len` bytes on a page boundary, and registers them under their own address.
    fn register(&self, len: usize) -> Result<(Self::Memory, Region)>;
    fn create_cq(&self, entries: u32) -> Result<Self::Cq>;
    /// Creates a CQ with a completion channel. A back end without channels creates a plain CQ.
    fn create_cq_with_channel(&self, entries: u32) -> Result<Self::Cq> {
        self.create_cq(entries)
    }
    /// Arms a CQ that has a completion channel, and waits for its event.
    fn sleep(&mut self, _: &mut Self::Cq) -> Result<()> {
        bail!("only a subject with libibverbs can sleep")
    }
    /// Returns a reliably connected queue pair and its number.
    fn create_qp(&self, cq: &Self::Cq, cap: ibv_qp_cap) -> Result<(Self::Qp, u32)>;
    /// Returns a raw-packet queue pair that receives the frames for `mac`.
    fn create_raw_qp(&self, _: &Self::Cq, _: ibv_qp_cap, _mac: [u8; 6]) -> Result<Self::Qp> {
        bail!("only a subject with libibverbs has raw packets")
    }
    fn modify_qp(&self, qp: &mut Self::Qp, attr: &ibv_qp_attr, mask: u32) -> Result<(), Errno>;

    fn post_send(&mut self, qp: &mut Self::Qp, sends: &Sends) -> Result<(), Errno>;
    fn post_recv(&mut self, qp: &mut Self::Qp, wr_id: u64, sge: ibv_sge) -> Result<(), Errno>;
    fn poll(&mut self, cq: &mut Self::Cq, out: &mut [Self::Completion]) -> Result<usize, Errno>;
    fn wc(completion: &Self::Completion) -> &ibv_wc;
}

#[derive(Clone, Copy)]
pub struct Region {
    pub address: u64,
    pub lkey: u32,
    pub rkey: u32,
}

/// A linked list of signalled send requests with one SGE each.
pub struct Sends(Box<[(ibv_send_wr, ibv_sge)]>);

impl Sends {
    pub fn new(count: usize, opcode: u32, length: u32, region: Region) -> Self {
        assert!(count > 0);
        let wr = ibv_send_wr {
            num_sge: 1,
            opcode,
            send_flags: send_flags::SIGNALED,
            wr: [0, region.rkey.into(), 0, 0],
            ..ibv_send_wr::default()
        };
        let mut list: Box<[_]> =
            vec![(wr, ibv_sge { addr: 0, length, lkey: region.lkey }); count].into();
        let mut next = 0;
        for (wr, sge) in list.iter_mut().rev() {
            wr.next = next;
            wr.sg_list = address_of(sge);
            next = address_of(wr);
        }
        Self(list)
    }

    pub fn resize(&mut self, length: u32) {
        self.0.iter_mut().for_each(|(_, sge)| sge.length = length);
    }

    /// Calls `next` once for each request. It returns the request's `wr_id`, local address and
    /// remote address.
    #[inline(always)]
    pub fn address(&mut self, mut next: impl FnMut() -> (u64, u64, u64)) {
        for (wr, sge) in &mut self.0 {
            (wr.wr_id, sge.addr, wr.wr[0]) = next();
        }
    }

    #[inline(always)]
    fn first(&self) -> &ibv_send_wr {
        &self.0[0].0
    }
}

#[inline(always)]
fn receive_request(wr_id: u64, sge: &ibv_sge) -> ibv_recv_wr {
    ibv_recv_wr { wr_id, sg_list: address_of(sge), num_sge: 1, ..ibv_recv_wr::default() }
}

#[inline(always)]
fn address_of<T>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}
