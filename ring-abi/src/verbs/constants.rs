//! The C enumerations, as plain numbers because a guest may write any value.

macro_rules! enumerations {
    ($($group:ident { $($name:ident = $value:expr),* $(,)? })*) => {
        $(pub mod $group { $(pub const $name: u32 = $value;)* })*
    };
}

/// The value of `rnr_retry` that never runs out.
pub const RETRY_FOR_EVER: u8 = 7;

enumerations! {
    access {
        LOCAL_WRITE = 1 << 0, REMOTE_WRITE = 1 << 1, REMOTE_READ = 1 << 2, REMOTE_ATOMIC = 1 << 3,
        MW_BIND = 1 << 4, ZERO_BASED = 1 << 5, ON_DEMAND = 1 << 6, HUGETLB = 1 << 7,
        OPTIONAL_RANGE = 0x3ff << 20,
    }
    cq_flags { SINGLE_THREADED = 1 << 0, IGNORE_OVERRUN = 1 << 1 }
    cq_init_mask { FLAGS = 1 << 0, PD = 1 << 1 }
    event_type {
        CQ_ERR = 0, QP_FATAL = 1, QP_REQ_ERR = 2, QP_ACCESS_ERR = 3, COMM_EST = 4, SQ_DRAINED = 5,
        PATH_MIG = 6, PATH_MIG_ERR = 7, DEVICE_FATAL = 8, PORT_ACTIVE = 9, PORT_ERR = 10,
        LID_CHANGE = 11, PKEY_CHANGE = 12, SM_CHANGE = 13, SRQ_ERR = 14, SRQ_LIMIT_REACHED = 15,
        QP_LAST_WQE_REACHED = 16, CLIENT_REREGISTER = 17, GID_CHANGE = 18, WQ_FATAL = 19,
    }
    flow_flags { DONT_TRAP = 1 << 1, EGRESS = 1 << 2 }
    flow_spec_type {
        ETH = 0x20, IPV4 = 0x30, IPV6 = 0x31, IPV4_EXT = 0x32, ESP = 0x34, TCP = 0x40, UDP = 0x41,
        VXLAN_TUNNEL = 0x50, GRE = 0x51, MPLS = 0x60, INNER = 0x100, ACTION_TAG = 0x1000,
        ACTION_DROP = 0x1001, ACTION_HANDLE = 0x1002, ACTION_COUNT = 0x1003,
    }
    flow_type { NORMAL = 0, ALL_DEFAULT = 1, MC_DEFAULT = 2, SNIFFER = 3 }
    gid_type { IB = 0, ROCE_V1 = 1, ROCE_V2 = 2 }
    link_layer { INFINIBAND = 1, ETHERNET = 2 }
    mw_type { TYPE_1 = 1, TYPE_2 = 2 }
    node_type { CA = 1 }
    port_state { ACTIVE = 4 }
    qp_attr_mask {
        STATE = 1 << 0, CUR_STATE = 1 << 1, EN_SQD_ASYNC_NOTIFY = 1 << 2, ACCESS_FLAGS = 1 << 3,
        PKEY_INDEX = 1 << 4, PORT = 1 << 5, QKEY = 1 << 6, AV = 1 << 7, PATH_MTU = 1 << 8,
        TIMEOUT = 1 << 9, RETRY_CNT = 1 << 10, RNR_RETRY = 1 << 11, RQ_PSN = 1 << 12,
        MAX_QP_RD_ATOMIC = 1 << 13, ALT_PATH = 1 << 14, MIN_RNR_TIMER = 1 << 15, SQ_PSN = 1 << 16,
        MAX_DEST_RD_ATOMIC = 1 << 17, PATH_MIG_STATE = 1 << 18, CAP = 1 << 19, DEST_QPN = 1 << 20,
    }
    qp_create_flags { CVLAN_STRIPPING = 1 << 9 }
    qp_init_mask {
        PD = 1 << 0, XRCD = 1 << 1, CREATE_FLAGS = 1 << 2, MAX_TSO_HEADER = 1 << 3,
        IND_TABLE = 1 << 4, RX_HASH = 1 << 5, SEND_OPS_FLAGS = 1 << 6,
    }
    qp_open_mask { NUM = 1 << 0, XRCD = 1 << 1, CONTEXT = 1 << 2, TYPE = 1 << 3 }
    qp_state { RESET = 0, INIT = 1, RTR = 2, RTS = 3, SQD = 4, SQE = 5, ERR = 6 }
    qp_type { RC = 2, UC = 3, UD = 4, RAW_PACKET = 8, XRC_SEND = 9, XRC_RECV = 10 }
    rereg_flags { TRANSLATION = 1 << 0, PD = 1 << 1, ACCESS = 1 << 2 }
    rx_hash_fields {
        SRC_IPV4 = 1 << 0, DST_IPV4 = 1 << 1, SRC_IPV6 = 1 << 2, DST_IPV6 = 1 << 3,
        SRC_PORT_TCP = 1 << 4, DST_PORT_TCP = 1 << 5, SRC_PORT_UDP = 1 << 6, DST_PORT_UDP = 1 << 7,
    }
    rx_hash_function { TOEPLITZ = 1 }
    send_flags {
        FENCE = 1 << 0, SIGNALED = 1 << 1, SOLICITED = 1 << 2, INLINE = 1 << 3, IP_CSUM = 1 << 4,
    }
    srq_attr_mask { MAX_WR = 1 << 0, LIMIT = 1 << 1 }
    srq_init_mask { TYPE = 1 << 0, PD = 1 << 1, XRCD = 1 << 2, CQ = 1 << 3 }
    srq_type { BASIC = 0, XRC = 1 }
    values_mask { RAW_CLOCK = 1 << 0 }
    wc_fields {
        STANDARD = 0x7f, SLID = 1 << 4, SL = 1 << 5, DLID_PATH_BITS = 1 << 6, TIMESTAMP = 1 << 7,
        CVLAN = 1 << 8, FLOW_TAG = 1 << 9,
    }
    wc_flags { GRH = 1 << 0, WITH_IMM = 1 << 1, WITH_INV = 1 << 3 }
    wc_opcode {
        SEND = 0, RDMA_WRITE = 1, RDMA_READ = 2, COMP_SWAP = 3, FETCH_ADD = 4, BIND_MW = 5,
        LOCAL_INV = 6, ATOMIC_WRITE = 9, RECV = 128, RECV_RDMA_WITH_IMM = 129,
    }
    wc_status {
        SUCCESS = 0, LOC_LEN_ERR = 1, LOC_QP_OP_ERR = 2, LOC_PROT_ERR = 4, WR_FLUSH_ERR = 5,
        MW_BIND_ERR = 6, REM_INV_REQ_ERR = 9, REM_ACCESS_ERR = 10, REM_OP_ERR = 11,
        RETRY_EXC_ERR = 12, RNR_RETRY_EXC_ERR = 13,
    }
    wq_attr_mask { STATE = 1 << 0, CURR_STATE = 1 << 1, FLAGS = 1 << 2 }
    wq_flags { CVLAN_STRIPPING = 1 << 0 }
    wq_state { RESET = 0, RDY = 1, ERR = 2 }
    wr_opcode {
        RDMA_WRITE = 0, RDMA_WRITE_WITH_IMM = 1, SEND = 2, SEND_WITH_IMM = 3, RDMA_READ = 4,
        ATOMIC_CMP_AND_SWP = 5, ATOMIC_FETCH_AND_ADD = 6, LOCAL_INV = 7, BIND_MW = 8,
        SEND_WITH_INV = 9, ATOMIC_WRITE = 15,
    }
    xrcd_init_mask { FD = 1 << 0, OFLAGS = 1 << 1 }
}
