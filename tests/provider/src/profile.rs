//! What each provider in rdma-core 65, and its driver in Linux, does. This is deliberately apart
//! from the back end's own table, which it is there to check.

use verbring_abi::verbs::wc_fields::{DLID_PATH_BITS, SL, SLID, STANDARD, TIMESTAMP};
use verbring_abi::verbs::wr_opcode::*;

/// What becomes of a receive that is posted in the error state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LateReceive {
    FlushedByHardware,
    /// `bnxt_re_poll_cq` makes the completion, and nothing interrupts.
    FlushedInPoll,
    /// `irdma_upost_recv` asks for a flush if the queue was empty, and the state that libibverbs has
    /// cached is the error state.
    FlushedIfKnown,
    /// hfi1's `post_recv` only writes to a ring that the kernel no longer reads.
    Stranded,
}

#[derive(Clone, Copy)]
pub struct Profile {
    pub device: &'static str,
    /// The low bits in which a region's address and IOVA must agree.
    pub agreeing_bits: u32,
    /// The opcodes that `ibv_post_send` handles, one bit each.
    pub opcodes: u32,
    pub late_receive: LateReceive,
    /// Whether `ibv_create_cq_ex` takes these fields.
    pub takes_fields: fn(u32) -> bool,
    /// How much of a raw packet's first element it reads, whatever the length. It reads the packet
    /// by its address if there is a number here.
    pub packet_header: Option<u32>,
    /// It copies to the address in a request unless this variable is zero.
    pub scatter_switch: Option<&'static str>,
    pub copies_inline_data: bool,
    /// Its port is a working Ethernet port.
    pub is_ethernet: bool,
}

const BASIC: u32 = 1 << SEND
    | 1 << SEND_WITH_IMM
    | 1 << RDMA_WRITE
    | 1 << RDMA_WRITE_WITH_IMM
    | 1 << RDMA_READ
    | 1 << ATOMIC_CMP_AND_SWP
    | 1 << ATOMIC_FETCH_AND_ADD;
const INVALIDATING: u32 = 1 << LOCAL_INV | 1 << SEND_WITH_INV;

const ORDINARY: Profile = Profile {
    device: "other_0",
    agreeing_bits: 12,
    opcodes: BASIC | INVALIDATING | 1 << BIND_MW,
    late_receive: LateReceive::FlushedByHardware,
    takes_fields: |fields| fields == 0,
    packet_header: None,
    scatter_switch: None,
    copies_inline_data: true,
    is_ethernet: false,
};

impl Profile {
    /// The profile of the provider that `VERBRING_STAND_IN` names.
    pub fn chosen() -> Self {
        Self::named(&std::env::var("VERBRING_STAND_IN").expect("the name of a provider"))
    }

    fn named(name: &str) -> Self {
        match name {
            "mlx4-ethernet" => Self { is_ethernet: true, ..Self::named("mlx4") },
            // `mlx4_ib_reg_user_mr` chooses pages of up to 2 GiB by the address.
            "mlx4" => Self {
                device: "mlx4_0",
                agreeing_bits: 31,
                takes_fields: |fields| fields & TIMESTAMP == 0 || fields & (SLID | SL) == 0,
                packet_header: Some(6),
                ..ORDINARY
            },
            // So did mlx5's driver in Linux 5.10.
            "mlx5" => Self {
                device: "mlx5_0",
                agreeing_bits: 31,
                takes_fields: |_| true,
                packet_header: Some(0),
                scatter_switch: Some("MLX5_SCATTER_TO_CQE"),
                ..ORDINARY
            },
            "bnxt_re" => Self {
                device: "bnxt_re0",
                opcodes: BASIC,
                late_receive: LateReceive::FlushedInPoll,
                ..ORDINARY
            },
            "irdma" => Self {
                device: "irdma0",
                late_receive: LateReceive::FlushedIfKnown,
                takes_fields: |fields| fields & !(STANDARD & !DLID_PATH_BITS | TIMESTAMP) == 0,
                ..ORDINARY
            },
            // rdmavt's `rvt_lkey_ok` checks an element against the address.
            "hfi1verbs" => Self {
                device: "hfi1_0",
                agreeing_bits: 64,
                opcodes: BASIC | INVALIDATING,
                late_receive: LateReceive::Stranded,
                copies_inline_data: false,
                ..ORDINARY
            },
            _ => ORDINARY,
        }
    }
}
