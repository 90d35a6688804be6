//! What a verbs program does first, and the steps that it repeats.

use verbring_abi::ports::*;
use verbring_abi::verbs::qp_attr_mask::*;
use verbring_abi::verbs::*;
use verbring_fixture::wait_for;

use crate::guest::Guest;

pub const DEPTH: u32 = 8;
pub const QKEY: u32 = 0x1111;
pub const RIGHTS: u32 = access::LOCAL_WRITE
    | access::REMOTE_WRITE
    | access::REMOTE_READ
    | access::REMOTE_ATOMIC
    | access::MW_BIND;
pub const CAP: ibv_qp_cap = ibv_qp_cap {
    max_send_wr: DEPTH,
    max_recv_wr: DEPTH,
    max_send_sge: 2,
    max_recv_sge: 2,
    max_inline_data: 64,
};

/// An open device with a domain, a registered buffer and a queue for each direction.
pub struct Program<'a> {
    pub guest: &'a Guest,
    pub list: u64,
    pub device: u64,
    pub context: u64,
    pub pd: u64,
    pub mr: u64,
    pub buffer: u64,
    pub sends: u64,
    pub receives: u64,
    pub here: ibv_ah_attr,
}

impl<'a> Program<'a> {
    pub fn new(guest: &'a Guest) -> Self {
        let list = guest.make(GetDeviceList { num_devices: 0 });
        let (device, buffer) = (guest.get(list), guest.allocate(4096));
        let context = guest.make(OpenDevice { device });
        let pd = guest.make(AllocPd { context });
        let mr = guest.make(RegMr { pd, addr: buffer, length: 4096, access: RIGHTS });
        let queue = CreateCq { context, cqe: 32, cq_context: 0, channel: 0, comp_vector: 0 };
        let [sends, receives] = [queue; 2].map(|call| guest.make(call));
        let port: ibv_port_attr = guest.ask(|attr| QueryPort { context, port_num: 1, attr });
        let here = ibv_ah_attr { dlid: port.lid, port_num: 1, ..Default::default() };
        Self { guest, list, device, context, pd, mr, buffer, sends, receives, here }
    }

    pub fn describe(&self, qp_type: u32) -> ibv_qp_init_attr {
        let (send_cq, recv_cq) = (self.sends, self.receives);
        ibv_qp_init_attr {
            send_cq,
            recv_cq,
            cap: CAP,
            qp_type,
            sq_sig_all: 1,
            ..Default::default()
        }
    }

    pub fn create(&self, init: ibv_qp_init_attr) -> u64 {
        self.guest.make(CreateQp { pd: self.pd, init_attr: self.guest.put(&init) })
    }

    pub fn number(&self, qp: u64) -> u32 {
        self.guest.get::<ibv_qp>(qp).qp_num
    }

    pub fn rkey(&self) -> u32 {
        self.guest.get::<ibv_mr>(self.mr).rkey
    }

    #[track_caller]
    pub fn change(&self, qp: u64, attr: ibv_qp_attr, qp_state: u32, mask: u32) {
        let attr = self.guest.put(&ibv_qp_attr { qp_state, ..attr });
        self.guest.ok(ModifyQp { qp, attr, attr_mask: STATE | mask });
        assert_eq!(self.guest.get::<ibv_qp>(qp).state, qp_state);
    }

    pub fn join(&self, qp: u64, peer: u64) {
        let attr = ibv_qp_attr {
            port_num: 1,
            path_mtu: 3,
            qkey: QKEY,
            qp_access_flags: RIGHTS & !access::MW_BIND,
            dest_qp_num: self.number(peer),
            ah_attr: self.here,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            ..Default::default()
        };
        let path = AV | PATH_MTU | DEST_QPN | RQ_PSN;
        let responder = path | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER;
        let requester = TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC;
        let (init, rtr, rts) = match self.guest.get::<ibv_qp>(qp).qp_type {
            qp_type::UD => (qp_attr_mask::QKEY, 0, 0),
            qp_type::UC => (ACCESS_FLAGS, path, 0),
            qp_type::XRC_SEND => (ACCESS_FLAGS, path, requester),
            qp_type::XRC_RECV => (ACCESS_FLAGS, responder, TIMEOUT),
            _ => (ACCESS_FLAGS, responder, requester),
        };
        self.change(qp, attr, qp_state::INIT, PKEY_INDEX | PORT | init);
        self.change(qp, attr, qp_state::RTR, rtr);
        self.change(qp, attr, qp_state::RTS, SQ_PSN | rts);
    }

    /// Two queue pairs that are each other's peer.
    pub fn pair(&self, init: ibv_qp_init_attr) -> [u64; 2] {
        let [a, b] = [init; 2].map(|init| self.create(init));
        self.join(a, b);
        self.join(b, a);
        [a, b]
    }

    /// A list of one element, at `offset` in the buffer.
    pub fn list(&self, offset: u64, length: u32) -> u64 {
        let lkey = self.guest.get::<ibv_mr>(self.mr).lkey;
        self.guest.put(&ibv_sge { addr: self.buffer + offset, length, lkey })
    }

    /// A request that sends `data` from the start of the buffer.
    pub fn request(&self, opcode: u32, data: &[u8], wr: [u64; 4]) -> ibv_send_wr {
        self.guest.set(self.buffer, data);
        let sg_list = self.list(0, data.len() as u32);
        ibv_send_wr { wr_id: 1, sg_list, num_sge: 1, opcode, wr, ..Default::default() }
    }

    /// A receive into the buffer at `offset`, which is also its id.
    pub fn receive(&self, offset: u64) -> u64 {
        let sg_list = self.list(offset, 256);
        self.guest.put(&ibv_recv_wr { wr_id: offset, sg_list, num_sge: 1, ..Default::default() })
    }

    /// Posts one request, and returns the status of its completion.
    #[track_caller]
    pub fn attempt(&self, qp: u64, request: ibv_send_wr) -> u32 {
        self.guest.ok(PostSend { qp, wr: self.guest.put(&request), bad_wr: 0 });
        let wc = self.next(self.sends);
        assert_eq!((wc.wr_id, wc.qp_num), (request.wr_id, self.number(qp)));
        wc.status
    }

    #[track_caller]
    pub fn run(&self, qp: u64, request: ibv_send_wr) {
        assert_eq!(self.attempt(qp, request), wc_status::SUCCESS);
    }

    #[track_caller]
    pub fn next(&self, cq: u64) -> ibv_wc {
        let [block, wc] = [24, 48].map(|len| self.guest.allocate(len));
        let poll = PollCq { cq, num_entries: 1, wc };
        let count = wait_for("a completion", || {
            Some(self.guest.call_at(block, poll)).filter(|count| *count != 0)
        });
        assert_eq!(count, 1);
        self.guest.get(wc)
    }

    /// Asserts that the next receive holds `data` behind `skip` bytes.
    #[track_caller]
    pub fn received<const N: usize>(&self, skip: u32, data: &[u8; N]) -> ibv_wc {
        let wc = self.next(self.receives);
        assert_eq!((wc.status, wc.byte_len), (wc_status::SUCCESS, skip + N as u32));
        assert_eq!(&self.guest.get::<[u8; N]>(self.buffer + wc.wr_id + u64::from(skip)), data);
        wc
    }

    pub fn open_xrcd(&self) -> u64 {
        let init = ibv_xrcd_init_attr { comp_mask: 3, fd: -1, oflags: libc::O_CREAT };
        self.guest.make(OpenXrcd { context: self.context, init_attr: self.guest.put(&init) })
    }

    pub fn describe_xrc_queue(&self, xrcd: u64) -> ibv_srq_init_attr_ex {
        ibv_srq_init_attr_ex {
            attr: ibv_srq_attr { max_wr: DEPTH, max_sge: 1, srq_limit: 0 },
            comp_mask: 0xf,
            srq_type: srq_type::XRC,
            pd: self.pd,
            xrcd,
            cq: self.receives,
            ..Default::default()
        }
    }

    pub fn create_extended(&self, init: ibv_qp_init_attr_ex) -> u64 {
        self.guest.make(CreateQpEx { context: self.context, init_attr: self.guest.put(&init) })
    }
}

pub fn xrc_target(xrcd: u64) -> ibv_qp_init_attr_ex {
    let (qp_type, comp_mask) = (qp_type::XRC_RECV, qp_init_mask::XRCD);
    ibv_qp_init_attr_ex { qp_type, comp_mask, xrcd, ..Default::default() }
}

pub fn xrc_reference(xrcd: u64, qp_num: u32) -> ibv_qp_open_attr {
    let qp_type = qp_type::XRC_RECV;
    ibv_qp_open_attr { comp_mask: 0xf, qp_num, xrcd, qp_type, ..Default::default() }
}

pub const GROUP: ibv_gid = ibv_gid { raw: (0xff0e_u128 << 112 | 0x1e9ac7).to_be_bytes() };
pub const GROUP_LID: u16 = 0xc001;
