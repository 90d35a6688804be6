//! The sound calls that an attack starts from.

use verbring_abi::Line;
use verbring_abi::handshake::BOARD_LINES;
use verbring_abi::ports::*;
use verbring_abi::verbs::qp_attr_mask::*;
use verbring_abi::verbs::*;
use verbring_fixture::{ALL_RIGHTS, Address, QKEY as DATAGRAM_KEY};

use crate::attack::{Attack, BUFFER_LEN};

const POOL_LEN: usize = 64 << 10;
const KINDS: [u32; 5] =
    [qp_type::RC, qp_type::UC, qp_type::UD, qp_type::XRC_SEND, qp_type::XRC_RECV];
const GROUP: ibv_gid = ibv_gid { raw: [0xff; 16] };

impl Attack<'_> {
    /// Makes one of everything, with a queue pair to the bystander and one of each type to itself.
    pub fn set_up(&mut self) {
        self.enable();
        self.open();
        let context = self.made_by::<OpenDevice>();
        self.make::<AllocPd>(AllocPd { context });
        self.make::<CreateCompChannel>(CreateCompChannel { context });
        self.create_cq();
        self.open_xrcd();
        self.create_srq();
        self.create_ah();
        self.alloc_mw(mw_type::TYPE_2);
        for kind in KINDS {
            self.create_qp(kind).inspect(|qp| self.connect(*qp, kind, None));
        }
        let (qp, exposed) = (self.create_qp(qp_type::RC).unwrap(), &self.bystander.exposed);
        self.connect(qp, qp_type::RC, Some(exposed.address()));
        exposed.start_receiving(Address { lid: self.lid, qp: self.number(), psn: 0 });
        self.register();
    }

    fn enable(&mut self) {
        let features = self.among(&[feature::RINGS, 0, feature::RINGS | feature::GUEST_WAITS]);
        let boards = self.guest.allocate(self.workers * BOARD_LINES * size_of::<Line>());
        let (pool, pool_len) = (self.guest.allocate(POOL_LEN), POOL_LEN as u64);
        if self.call(Enable { features, boards, pool, pool_len }) == 0 {
            self.guest.boards = boards;
        }
        [boards, pool].into_iter().for_each(|address| self.remember_address(address));
    }

    /// What the pool shows of a new object, wherever the pool has been put.
    fn shown<T: zerocopy::FromBytes>(&self, handle: Option<u64>) -> Option<T> {
        handle
            .filter(|handle| self.guest.has(*handle, size_of::<T>()))
            .map(|handle| self.guest.get(handle))
    }

    fn open(&mut self) {
        let list = self.make::<GetDeviceList>(GetDeviceList { num_devices: 0 });
        let device = self.shown(list).unwrap_or(0);
        let context = self.make::<OpenDevice>(OpenDevice { device }).unwrap_or(0);
        let attr = self.put([0_u64; 6]);
        if self.call(QueryPort { context, port_num: 1, attr }) == 0 && self.lid == 0 {
            self.lid = self.guest.get::<ibv_port_attr>(attr).lid;
        }
    }

    fn register(&mut self) {
        let (pd, addr, access) =
            (self.made_by::<AllocPd>(), self.buffer, ALL_RIGHTS | access::MW_BIND);
        let mr = match self.choose(4) {
            0 => self.make::<RegMr>(RegMr { pd, addr, length: BUFFER_LEN as i32, access }),
            way => {
                let extents =
                    self.put([8192, 0].map(|at| Extent { address: addr + at, len: 8192 }));
                let (mr, flags, iova, count) =
                    (self.made_by::<RegMr>(), self.choose(8) as u32, addr, 2);
                match way {
                    1 => self.reregister(ReregMr { mr, flags, pd, addr, length: 64, access }),
                    2 => self.reregister(ReregMrExtents {
                        mr,
                        flags,
                        pd,
                        iova,
                        extents,
                        count,
                        access,
                    }),
                    _ => self.make::<RegMr>(RegMrExtents { pd, iova, extents, count, access }),
                }
            }
        };
        self.lkey = self.shown::<ibv_mr>(mr).map_or(self.lkey, |mr| mr.lkey);
        self.numbers.push(self.lkey);
    }

    /// Makes no region.
    fn reregister(&mut self, call: impl Call) -> Option<u64> {
        self.call(call);
        None
    }

    fn alloc_mw(&mut self, mw_type: u32) {
        let pd = self.made_by::<AllocPd>();
        let mw = self.make::<AllocMw>(AllocMw { pd, mw_type });
        self.numbers.extend(self.shown::<ibv_mw>(mw).map(|mw| mw.rkey));
    }

    fn create_cq(&mut self) {
        let (context, channel) =
            (self.made_by::<OpenDevice>(), self.made_by::<CreateCompChannel>());
        let cqe = self.among(&[64, 1, 4]);
        if self.choose(2) == 0 {
            self.make::<CreateCq>(CreateCq {
                context,
                cqe,
                cq_context: 0,
                channel,
                comp_vector: 0,
            });
        } else {
            let (cqe, flags) = (cqe as u32, self.choose(4) as u32);
            let init =
                ibv_cq_init_attr_ex { cqe, channel, comp_mask: 1, flags, ..Default::default() };
            let init_attr = self.put(init);
            self.make::<CreateCq>(CreateCqEx { context, init_attr });
        }
    }

    fn open_xrcd(&mut self) {
        let (context, fd) = (self.made_by::<OpenDevice>(), self.among(&[-1, 3]));
        let init_attr = self.put(ibv_xrcd_init_attr { comp_mask: 3, fd, oflags: libc::O_CREAT });
        self.make::<OpenXrcd>(OpenXrcd { context, init_attr });
    }

    fn create_srq(&mut self) {
        let init = ibv_srq_init_attr_ex {
            attr: ibv_srq_attr { max_wr: 8, max_sge: 2, srq_limit: 0 },
            comp_mask: 15,
            srq_type: self.among(&[srq_type::XRC, srq_type::BASIC]),
            pd: self.made_by::<AllocPd>(),
            xrcd: self.made_by::<OpenXrcd>(),
            cq: self.made_by::<CreateCq>(),
            ..Default::default()
        };
        let (context, init_attr) = (self.made_by::<OpenDevice>(), self.put(init));
        let srq = self.make::<CreateSrq>(CreateSrqEx { context, init_attr }).unwrap_or(0);
        let srq_num = self.put(0_u32);
        self.call(GetSrqNum { srq, srq_num });
        self.numbers.push(self.guest.get(srq_num));
    }

    fn create_ah(&mut self) {
        let dlid = self.among(&[self.lid, self.bystander.exposed.address().lid, 0xc000]);
        let (mut attr, is_global) = (ibv_ah_attr::default(), self.choose(2) as u8);
        attr.grh.dgid = GROUP;
        let attr = self.put(ibv_ah_attr { dlid, is_global, port_num: 1, ..attr });
        let pd = self.made_by::<AllocPd>();
        let ah = self.make::<CreateAh>(CreateAh { pd, attr });
        self.numbers.extend(self.shown::<ibv_ah>(ah).map(|ah| ah.handle));
    }

    fn create_qp(&mut self, qp_type: u32) -> Option<u64> {
        let init = ibv_qp_init_attr_ex {
            send_cq: self.made_by::<CreateCq>(),
            recv_cq: self.made_by::<CreateCq>(),
            srq: if self.choose(2) == 0 { 0 } else { self.made_by::<CreateSrq>() },
            cap: zerocopy::transmute!([16_u32, 16, 4, 4, 128]),
            comp_mask: qp_init_mask::PD | qp_init_mask::XRCD,
            pd: self.made_by::<AllocPd>(),
            xrcd: self.made_by::<OpenXrcd>(),
            qp_type,
            ..Default::default()
        };
        let (context, init_attr) = (self.made_by::<OpenDevice>(), self.put(init));
        let qp = self.make::<CreateQp>(CreateQpEx { context, init_attr });
        self.numbers.extend(self.shown::<ibv_qp>(qp).map(|qp| qp.qp_num));
        qp
    }

    /// Takes a queue pair from any state to RTS, towards `peer` or some number of this adapter.
    fn connect(&mut self, qp: u64, kind: u32, peer: Option<Address>) {
        let (dlid, dest_qp_num) =
            peer.map_or((self.lid, self.number()), |peer| (peer.lid, peer.qp));
        let attr = ibv_qp_attr {
            port_num: 1,
            path_mtu: 1,
            qkey: DATAGRAM_KEY,
            qp_access_flags: ALL_RIGHTS,
            dest_qp_num,
            ah_attr: ibv_ah_attr { dlid, port_num: 1, ..Default::default() },
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 1,
            timeout: 1,
            rnr_retry: self.among(&[7, 0, 1]),
            ..Default::default()
        };
        let (responding, requesting) =
            (MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER, MAX_QP_RD_ATOMIC | RETRY_CNT | RNR_RETRY);
        let unknown = match kind {
            qp_type::UD => !(PKEY_INDEX | PORT | QKEY | SQ_PSN),
            qp_type::UC => QKEY | responding | requesting | TIMEOUT,
            qp_type::XRC_SEND => QKEY | responding,
            qp_type::XRC_RECV => QKEY | requesting,
            _ => QKEY,
        };
        for (qp_state, mask) in [
            (qp_state::RESET, 0),
            (qp_state::INIT, PKEY_INDEX | PORT | ACCESS_FLAGS | QKEY),
            (qp_state::RTR, AV | PATH_MTU | DEST_QPN | RQ_PSN | responding),
            (qp_state::RTS, TIMEOUT | SQ_PSN | requesting),
        ] {
            let attr = self.put(ibv_qp_attr { qp_state, ..attr });
            self.call(ModifyQp { qp, attr, attr_mask: STATE | mask & !unknown });
        }
    }

    fn post(&mut self, qp: u64) {
        let (sges, num_sge) = ([self.sge(), self.sge()], self.among(&[1, 2, 0]));
        let (sg_list, bad_wr) = (self.put(sges), self.put(0_u64));
        let receive = ibv_recv_wr { sg_list, num_sge, ..Default::default() };
        let (opcode, send_flags) = (self.choose(16) as u32, self.choose(32) as u32);
        let (target, key, mr) = (self.target(), self.number(), self.made_by::<RegMr>());
        let first = if self.choose(4) == 0 { self.made_by::<CreateAh>() } else { target };
        let send = ibv_send_wr {
            sg_list,
            num_sge,
            opcode,
            send_flags,
            imm_data: key,
            wr: [first, u64::from(DATAGRAM_KEY) << 32 | u64::from(key), 0, key.into()],
            remote_srqn: self.number(),
            mw: self.made_by::<AllocMw>(),
            mw_rkey: key,
            bind_info: ibv_mw_bind_info {
                mr,
                addr: target,
                length: 64,
                mw_access_flags: 14,
                _padding: 0,
            },
            ..Default::default()
        };
        let way = self.choose(6);
        let wr = if way < 3 { self.put(send) } else { self.put(receive) };
        if self.choose(8) == 7 {
            self.guest.set(wr + 8, wr);
        }
        let (srq, mw) = (self.made_by::<CreateSrq>(), send.mw);
        let bind = self.put(ibv_mw_bind { bind_info: send.bind_info, ..Default::default() });
        match way {
            0 => self.call(PostSend { qp, wr, bad_wr }),
            1 => self.call(PostSendAll { qp, wr, bad_wr, count: 1 }),
            2 => self.call(BindMw { qp, mw, bind }),
            3 => self.call(PostSrqRecv { srq, wr, bad_wr }),
            _ => self.call(PostRecv { qp, wr, bad_wr }),
        };
    }

    /// Any verb on any handle. The other arguments are noise, or point to some.
    fn call_blindly(&mut self) {
        let makers = [
            Self::made_by::<CreateQp>,
            Self::made_by::<CreateCq>,
            Self::made_by::<CreateSrq>,
            Self::made_by::<RegMr>,
            Self::made_by::<AllocMw>,
            Self::made_by::<CreateAh>,
            Self::made_by::<AllocPd>,
            Self::made_by::<OpenXrcd>,
            Self::made_by::<CreateCompChannel>,
            Self::made_by::<OpenDevice>,
            Self::made_by::<GetDeviceList>,
        ];
        let (verb, mut block) = (self.among(Verb::ALL), [self.among(&makers)(self); 4]);
        for word in &mut block[1..] {
            *word = if self.choose(2) == 0 { self.put([0_u64; 16]) } else { self.word() };
        }
        let block = self.put(block);
        self.write_port(verb, block);
    }

    pub fn call_a_verb(&mut self) {
        let (qp, cq, kind) =
            (self.made_by::<CreateQp>(), self.made_by::<CreateCq>(), self.among(&KINDS));
        let context = self.made_by::<OpenDevice>();
        match self.choose(32) {
            0 => self.enable(),
            1 => self.open(),
            2 => _ = self.make::<AllocPd>(AllocPd { context }),
            3 => _ = self.make::<CreateCompChannel>(CreateCompChannel { context }),
            4 => self.create_cq(),
            5 => self.open_xrcd(),
            6 => self.create_srq(),
            7 => self.create_ah(),
            8 => self.register(),
            way @ (9 | 10) => self.alloc_mw(way as u32 - 8),
            11 => _ = self.create_qp(kind).inspect(|qp| self.connect(*qp, kind, None)),
            12 => self.connect(qp, kind, None),
            13 => {
                let qp_state = self.choose(7) as u32;
                let attr = self.put(ibv_qp_attr { qp_state, ..Default::default() });
                self.call(ModifyQp { qp, attr, attr_mask: STATE });
            }
            14 => {
                let gid = self.put(GROUP);
                self.call(AttachMcast { qp, gid, lid: 0xc000 });
            }
            15 => _ = self.call(DestroyQp { qp }),
            16 => _ = self.call(ReqNotifyCq { cq, solicited_only: 0 }),
            17 => _ = self.call(PollCq { cq, num_entries: 8, wc: self.buffer }),
            18 => self.attach_any_ring(),
            19..26 => self.post(qp),
            _ => self.call_blindly(),
        }
    }
}
