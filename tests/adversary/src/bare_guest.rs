//! A guest without the library, which writes blocks and ports as it pleases.

use std::sync::Arc;

use verbring_abi::handshake::BOARD_LINES;
use verbring_abi::ports::{
    AllocPd, Call, CreateCq, CreateQp, Enable, GetDeviceList, ModifyQp, OpenDevice, QueryPort,
    QueryQp,
};
use verbring_abi::verbs::qp_attr_mask::*;
use verbring_abi::verbs::{
    access, ibv_ah_attr, ibv_port_attr, ibv_qp, ibv_qp_attr, ibv_qp_cap, ibv_qp_init_attr,
    qp_state, qp_type,
};
use verbring_abi::{Line, Lines};
use verbring_guest::Platform;
use verbring_host::Config;
use verbring_host::hca::Hca;
use verbring_inproc::Machine;
use verbring_soft_hca::SoftHca;
use zerocopy::{FromBytes, FromZeros, IntoBytes, Unalign};

/// An address at which the guest has no memory.
pub const NOWHERE: u64 = 0xffff_f000;
pub const DEPTH: u32 = 64;
const POOL_LEN: usize = 1 << 20;

/// All addresses and handles are physical.
pub struct BareGuest {
    pub machine: Arc<Machine>,
    /// What turns a physical address into one of this process.
    offset: u64,
    pub boards: u64,
    pub list: u64,
    pub device: u64,
    pub context: u64,
    pub pd: u64,
    pub cq: u64,
}

impl BareGuest {
    /// A guest that has made no call yet.
    pub fn on(hca: Arc<dyn Hca>, config: Config) -> Self {
        let machine = Machine::new(hca, config).unwrap();
        let probe = machine.buffer(1).unwrap().as_ptr().expose_provenance();
        let offset = probe as u64 - machine.translate(probe, 1).unwrap().address;
        let [boards, list, device, context, pd, cq] = [0; _];
        Self { machine, offset, boards, list, device, context, pd, cq }
    }

    /// A guest that has accepted `features` and made a context, a domain and a completion queue.
    pub fn new(features: u64) -> Self {
        Self::with(Config::default(), features)
    }

    pub fn with(config: Config, features: u64) -> Self {
        Self::on(Arc::new(SoftHca::new().unwrap()), config).opened(features)
    }

    pub fn opened(self, features: u64) -> Self {
        let mut guest = self;
        guest.boards = guest.allocate(BOARD_LINES * size_of::<Line>());
        let (boards, pool, pool_len) = (guest.boards, guest.allocate(POOL_LEN), POOL_LEN as u64);
        assert_eq!(guest.call(Enable { features, boards, pool, pool_len }), 0);
        guest.list = guest.call(GetDeviceList { num_devices: 0 });
        guest.device = guest.get(guest.list);
        guest.context = guest.call(OpenDevice { device: guest.device });
        guest.pd = guest.call(AllocPd { context: guest.context });
        guest.cq = guest.create_cq();
        assert!(guest.pd != 0 && guest.cq != 0);
        guest
    }

    pub fn allocate(&self, len: usize) -> u64 {
        self.machine.buffer(len).unwrap().addr().get() as u64 - self.offset
    }

    pub fn has(&self, address: u64, len: usize) -> bool {
        let found = self.machine.translate((address + self.offset) as usize, len);
        found.is_some_and(|found| found.len == len as u64)
    }

    fn pointer<T>(&self, address: u64, count: usize) -> *mut T {
        assert!(self.has(address, count * size_of::<T>()));
        std::ptr::with_exposed_provenance_mut((address + self.offset) as usize)
    }

    pub fn get<T: FromBytes>(&self, address: u64) -> T {
        // SAFETY: the bytes are guest memory, and any content is a `T`.
        unsafe { self.pointer::<Unalign<T>>(address, 1).read_volatile().into_inner() }
    }

    pub fn set<T: IntoBytes>(&self, address: u64, value: T) {
        // SAFETY: the bytes are guest memory, which the device trusts in no way.
        unsafe { self.pointer::<Unalign<T>>(address, 1).write_volatile(Unalign::new(value)) }
    }

    pub fn put<T: IntoBytes>(&self, value: T) -> u64 {
        let address = self.allocate(size_of::<T>());
        self.set(address, value);
        address
    }

    /// A view of memory from [`BareGuest::allocate`], which must not outlive the guest.
    pub fn lines(&self, address: u64, count: usize) -> Lines {
        let first = std::ptr::NonNull::new(self.pointer(address, count)).unwrap();
        // SAFETY: allocations are page-aligned, and last as long as the machine.
        unsafe { Lines::new(first, count) }
    }

    pub fn call<C: Call>(&self, call: C) -> C::Result {
        self.call_at(self.allocate(128), call)
    }

    pub fn call_at<C: Call>(&self, block: u64, call: C) -> C::Result {
        self.set(block, call);
        self.set(block + size_of::<C>() as u64, C::Result::new_zeroed());
        self.machine.write_port(C::VERB.ports()[0], block as u32);
        self.get(block + size_of::<C>() as u64)
    }

    pub fn create_cq(&self) -> u64 {
        let context = self.context;
        self.call(CreateCq { context, cqe: 256, cq_context: 0, channel: 0, comp_vector: 0 })
    }

    /// Returns zero on failure.
    pub fn create_qp(&self, pd: u64, cq: u64) -> u64 {
        let cap = ibv_qp_cap {
            max_send_wr: DEPTH,
            max_recv_wr: DEPTH,
            max_send_sge: 2,
            max_recv_sge: 2,
            max_inline_data: 64,
        };
        let (send_cq, recv_cq, qp_type) = (cq, cq, qp_type::RC);
        let init = ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, ..Default::default() };
        self.call(CreateQp { pd, init_attr: self.put(init) })
    }

    /// A queue pair in RTS that is its own peer.
    pub fn looped_qp(&self) -> u64 {
        let (qp, port) = (self.create_qp(self.pd, self.cq), self.allocate(64));
        assert_eq!(self.call(QueryPort { context: self.context, port_num: 1, attr: port }), 0);
        let dlid = self.get::<ibv_port_attr>(port).lid;
        let attr = ibv_qp_attr {
            port_num: 1,
            path_mtu: 1,
            qp_access_flags: access::REMOTE_WRITE,
            dest_qp_num: self.get::<ibv_qp>(qp).qp_num,
            ah_attr: ibv_ah_attr { dlid, port_num: 1, ..Default::default() },
            ..Default::default()
        };
        for (qp_state, mask) in [
            (qp_state::INIT, PKEY_INDEX | PORT | ACCESS_FLAGS),
            (qp_state::RTR, AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER),
            (qp_state::RTS, TIMEOUT | RETRY_CNT | RNR_RETRY | SQ_PSN | MAX_QP_RD_ATOMIC),
        ] {
            let attr = self.put(ibv_qp_attr { qp_state, ..attr });
            assert_eq!(self.call(ModifyQp { qp, attr, attr_mask: STATE | mask }), 0);
        }
        qp
    }

    pub fn state(&self, qp: u64) -> u32 {
        let [attr, init_attr] = [(); 2].map(|()| self.allocate(256));
        assert_eq!(self.call(QueryQp { qp, attr, attr_mask: !0, init_attr }), 0);
        self.get::<ibv_qp_attr>(attr).qp_state
    }
}
