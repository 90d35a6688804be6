//! One object of every kind, and the arguments that make use of them.

use verbring_abi::ports::*;
use verbring_abi::verbs::*;
use zerocopy::{Immutable, IntoBytes};

use crate::ethernet::{describe_table, describe_wq, on_ethernet};
use crate::events::drain;
use crate::guest::Guest;
use crate::program::{GROUP, GROUP_LID, Program, xrc_reference, xrc_target};

/// Its channel and its context have an event each, and `packets` stands at a completion.
pub struct World<'a> {
    pub p: Program<'a>,
    /// Zeroed memory.
    pub room: u64,
    pub group: u64,
    pub lid: u16,
    pub list: u64,
    pub device: u64,
    pub context: u64,
    pub pd: u64,
    pub mr: u64,
    pub mw: u64,
    pub ah: u64,
    pub channel: u64,
    pub cq: u64,
    pub packets: u64,
    pub qp: u64,
    pub datagrams: u64,
    pub raw: u64,
    target: u64,
    pub srq: u64,
    pub xrcd: u64,
    pub wq: u64,
    pub table: u64,
    pub flow: u64,
}

impl<'a> World<'a> {
    pub fn new(g: &'a Guest) -> Self {
        let mut p @ Program { list, device, context, pd, mr, .. } = on_ethernet(Program::new(g));
        let (packets, room) = (p.receives, g.put(&[0_u8; 512]));
        let raw = p.create(p.describe(qp_type::RAW_PACKET));
        let wq = g.make(CreateWq { context, init_attr: g.put(&describe_wq(&p)) });
        g.ok(PostWqRecv { wq, wr: room, bad_wr: 0 });
        g.ok(StartPoll { cq: packets, attr: room });

        let channel = g.make(CreateCompChannel { context });
        let cq = g.make(CreateCq { context, cqe: 32, cq_context: 0, channel, comp_vector: 0 });
        (p.sends, p.receives) = (cq, cq);
        let [[qp, _], [datagrams, _]] = [qp_type::RC, qp_type::UD].map(|t| p.pair(p.describe(t)));
        g.ok(ReqNotifyCq { cq, solicited_only: 0 });
        p.run(qp, ibv_send_wr::default());
        drain(&p, qp);
        let (group, lid, xrcd) = (g.put(&GROUP), GROUP_LID + 1, p.open_xrcd());
        g.ok(AttachMcast { qp: datagrams, gid: group, lid });
        Self {
            mw: g.make(AllocMw { pd, mw_type: mw_type::TYPE_1 }),
            ah: g.make(CreateAh { pd, attr: g.put(&p.here) }),
            target: p.create_extended(xrc_target(xrcd)),
            srq: g.make(CreateSrq { pd, init_attr: g.put(&[0, 0, 1, 1, 0, 0]) }),
            table: g.make(CreateRwqIndTable { context, init_attr: describe_table(g, &[wq]) }),
            flow: g.make(CreateFlow { qp: raw, attr: room }),
            p,
            room,
            group,
            lid,
            list,
            device,
            context,
            pd,
            mr,
            channel,
            cq,
            packets,
            qp,
            datagrams,
            raw,
            xrcd,
            wq,
        }
    }

    /// The handles, by type.
    pub fn kinds(&self) -> Vec<Vec<u64>> {
        let Self { list, device, context, pd, mr, mw, ah, channel, srq, xrcd, .. } = *self;
        let single = [list, device, context, pd, mr, mw, ah, channel, srq, xrcd];
        let several = [vec![self.cq, self.packets], vec![self.qp, self.datagrams, self.raw]];
        let single = single.into_iter().chain([self.wq, self.table, self.flow]);
        single.map(|handle| vec![handle]).chain(several).collect()
    }

    pub fn put(&self, value: impl IntoBytes + Immutable) -> u64 {
        self.p.guest.put(&value)
    }

    pub fn create_cq(&self) -> CreateCq {
        let Self { context, channel, .. } = *self;
        CreateCq { context, cqe: 1, cq_context: 0, channel, comp_vector: 0 }
    }

    pub fn qp_init(&self) -> ibv_qp_init_attr_ex {
        ibv_qp_init_attr_ex::basic(self.pd, self.p.describe(qp_type::RC))
    }

    pub fn create_qp(&self, init: ibv_qp_init_attr_ex) -> CreateQpEx {
        CreateQpEx { context: self.context, init_attr: self.put(init) }
    }

    pub fn srq_init(&self) -> ibv_srq_init_attr_ex {
        self.p.describe_xrc_queue(self.xrcd)
    }

    pub fn create_srq(&self, init: ibv_srq_init_attr_ex) -> CreateSrqEx {
        CreateSrqEx { context: self.context, init_attr: self.put(init) }
    }

    pub fn wq_init(&self) -> ibv_wq_init_attr {
        ibv_wq_init_attr { cq: self.packets, ..describe_wq(&self.p) }
    }

    pub fn create_wq(&self, init: ibv_wq_init_attr) -> CreateWq {
        CreateWq { context: self.context, init_attr: self.put(init) }
    }

    pub fn table_of(&self, wq: u64) -> u64 {
        describe_table(self.p.guest, &[wq])
    }

    pub fn reference(&self, xrcd: u64) -> u64 {
        self.put(xrc_reference(xrcd, self.p.number(self.target)))
    }

    pub fn bind(&self, mr: u64) -> u64 {
        let addr = self.p.buffer;
        let bind_info = ibv_mw_bind_info { mr, addr, length: 8, ..Default::default() };
        self.put(ibv_mw_bind { bind_info, ..Default::default() })
    }

    pub fn datagram(&self, ah: u64) -> u64 {
        self.put(self.p.request(wr_opcode::SEND, b"x", [ah, 0, 0, 0]))
    }
}
