//! The commands of `<rdma/rdma_user_cm.h>`, by which librdmacm drives a connection manager.
//!
//! A command is an [`rdma_ucm_cmd_hdr`] and one of these structures. Those that end in options for
//! enhanced connection establishment are declared without them, as older kernels have them.

use core::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use super::{ibv_ah_attr, ibv_gid, ibv_qp_attr, ibv_qp_cap, structures};
use crate::Errno;

/// `RDMA_USER_CM_CMD_*`.
pub mod command {
    pub const CREATE_ID: u32 = 0;
    pub const DESTROY_ID: u32 = 1;
    pub const BIND_IP: u32 = 2;
    pub const RESOLVE_IP: u32 = 3;
    pub const RESOLVE_ROUTE: u32 = 4;
    pub const QUERY_ROUTE: u32 = 5;
    pub const CONNECT: u32 = 6;
    pub const LISTEN: u32 = 7;
    pub const ACCEPT: u32 = 8;
    pub const REJECT: u32 = 9;
    pub const DISCONNECT: u32 = 10;
    pub const INIT_QP_ATTR: u32 = 11;
    pub const GET_EVENT: u32 = 12;
    pub const SET_OPTION: u32 = 14;
    pub const NOTIFY: u32 = 15;
    pub const JOIN_IP_MCAST: u32 = 16;
    pub const LEAVE_MCAST: u32 = 17;
    pub const MIGRATE_ID: u32 = 18;
    pub const WRITE_CM_EVENT: u32 = 24;
}

/// `RDMA_CM_EVENT_*`.
pub mod event {
    pub const ADDR_RESOLVED: u32 = 0;
    pub const ADDR_ERROR: u32 = 1;
    pub const ROUTE_RESOLVED: u32 = 2;
    pub const ROUTE_ERROR: u32 = 3;
    pub const CONNECT_REQUEST: u32 = 4;
    pub const CONNECT_RESPONSE: u32 = 5;
    pub const UNREACHABLE: u32 = 7;
    pub const REJECTED: u32 = 8;
    pub const ESTABLISHED: u32 = 9;
    pub const DISCONNECTED: u32 = 10;
    pub const DEVICE_REMOVAL: u32 = 11;
    pub const MULTICAST_JOIN: u32 = 12;
    pub const MULTICAST_ERROR: u32 = 13;
    pub const ADDR_CHANGE: u32 = 14;
    pub const TIMEWAIT_EXIT: u32 = 15;
    pub const USER: u32 = 18;
    pub const INTERNAL: u32 = 19;
}

/// `RDMA_PS_*`.
pub mod port_space {
    pub const IPOIB: u16 = 0x002;
    pub const TCP: u16 = 0x106;
    pub const UDP: u16 = 0x111;
    pub const IB: u16 = 0x13f;
}

/// The status of [`event::REJECTED`], from the InfiniBand specification.
pub mod reject_reason {
    pub const INVALID_SERVICE_ID: u8 = 8;
    pub const CONSUMER_DEFINED: u8 = 28;
    pub const VENDOR_OPTION_NOT_SUPPORTED: u8 = 35;
}

/// `RDMA_OPTION_*`, each as its level and its name.
pub mod option {
    pub const TOS: (u32, u32) = (0, 0);
    pub const REUSEADDR: (u32, u32) = (0, 1);
    pub const AFONLY: (u32, u32) = (0, 2);
    pub const ACK_TIMEOUT: (u32, u32) = (0, 3);
    pub const IB_PATH: (u32, u32) = (1, 1);
}

structures! {
    /// Also holds a `sockaddr_in`, whose address stands in the place of `flowinfo`.
    #[repr(align(4))]
    sockaddr_in6 (28) { family: u16, port: [u8; 2], flowinfo: [u8; 4], addr: [u8; 16], scope_id: u32 }

    rdma_ucm_cmd_hdr (8) { cmd: u32, in_len: u16, out_len: u16 }
    rdma_ucm_create_id (24) { uid: u64, response: u64, ps: u16, qp_type: u8, reserved: [u8; 5] }
    rdma_ucm_bind_ip (40) { response: u64, addr: sockaddr_in6, id: u32 }
    rdma_ucm_resolve_ip (64) { src_addr: sockaddr_in6, dst_addr: sockaddr_in6, id: u32, timeout_ms: u32 }
    rdma_ucm_resolve_route (8) { id: u32, timeout_ms: u32 }
    rdma_ucm_listen (8) { id: u32, backlog: u32 }
    rdma_ucm_connect (280) { conn_param: rdma_ucm_conn_param, id: u32, reserved: u32 }
    rdma_ucm_accept (288) { uid: u64, conn_param: rdma_ucm_conn_param, id: u32, reserved: u32 }
    rdma_ucm_notify (8) { id: u32, event: u32 }
    rdma_ucm_join_ip_mcast (48) { response: u64, uid: u64, addr: sockaddr_in6, id: u32 }
    rdma_ucm_set_option (24) { optval: u64, id: u32, level: u32, optname: u32, optlen: u32 }
    rdma_ucm_write_cm_event (24) { id: u32, reserved: u32, event: u32, status: i32, arg: u64 }

    /// Also the form of `DESTROY_ID`, `INIT_QP_ATTR`, `LEAVE_MCAST` and `MIGRATE_ID`. The option of
    /// `INIT_QP_ATTR` is the state.
    rdma_ucm_query (16) { response: u64, id: u32, option: u32 }

    rdma_ucm_reject (264) {
        id: u32,
        private_data_len: u8,
        reason: u8,
        reserved: [u8; 2],
        private_data: [u8; 256],
    }

    rdma_ucm_conn_param (272) {
        qp_num: u32,
        qkey: u32,
        private_data: [u8; 256],
        private_data_len: u8,
        srq: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        valid: u8,
    }

    rdma_ucm_ud_param (304) {
        qp_num: u32,
        qkey: u32,
        ah_attr: ibv_ah_attr,
        private_data: [u8; 256],
        private_data_len: u8,
        reserved: [u8; 7],
    }

    rdma_ucm_event_resp (336, param = 20, reserved = 324) {
        uid: u64,
        id: u32,
        event: u32,
        status: i32,
        /// An [`rdma_ucm_ud_param`] for datagrams, and otherwise an [`rdma_ucm_conn_param`].
        param: [u8; 304],
        reserved: u32,
        ece: [u32; 2],
    }

    rdma_ucm_query_route_resp (208, src_addr = 136, ibdev_index = 200) {
        node_guid: u64,
        ib_route: [ib_user_path_rec; 2],
        src_addr: sockaddr_in6,
        dst_addr: sockaddr_in6,
        num_paths: u32,
        port_num: u8,
        reserved: [u8; 3],
        ibdev_index: u32,
        reserved1: u32,
    }

    /// The LIDs, the flow label and the P_Key are in network byte order.
    ib_user_path_rec (64, mtu = 48, pkey = 52) {
        dgid: [u8; 16],
        sgid: [u8; 16],
        dlid: u16,
        slid: u16,
        raw_traffic: u32,
        flow_label: u32,
        reversible: u32,
        mtu: u32,
        pkey: u16,
        hop_limit: u8,
        traffic_class: u8,
        numb_path: u8,
        sl: u8,
        mtu_selector: u8,
        rate_selector: u8,
        rate: u8,
        packet_life_time_selector: u8,
        packet_life_time: u8,
        preference: u8,
    }

    /// The path record in the form that programs use, from `<infiniband/sa.h>`.
    ibv_sa_path_rec (64, reversible = 48, pkey = 54) {
        dgid: ibv_gid,
        sgid: ibv_gid,
        dlid: u16,
        slid: u16,
        raw_traffic: u32,
        flow_label: u32,
        hop_limit: u8,
        traffic_class: u8,
        _padding: u16,
        reversible: u32,
        numb_path: u8,
        _more_padding: u8,
        pkey: u16,
        sl: u8,
        mtu_selector: u8,
        mtu: u8,
        rate_selector: u8,
        rate: u8,
        packet_life_time_selector: u8,
        packet_life_time: u8,
        preference: u8,
    }

    ib_uverbs_qp_attr (144, ah_attr = 40, cap = 104, pkey_index = 124) {
        qp_attr_mask: u32,
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        cap: ibv_qp_cap,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        reserved: [u8; 5],
    }
}

const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

impl From<SocketAddr> for sockaddr_in6 {
    fn from(address: SocketAddr) -> Self {
        let port = address.port().to_be_bytes();
        match address {
            SocketAddr::V4(v4) => {
                Self { family: AF_INET, port, flowinfo: v4.ip().octets(), ..Self::default() }
            }
            SocketAddr::V6(v6) => Self {
                family: AF_INET6,
                port,
                flowinfo: v6.flowinfo().to_ne_bytes(),
                addr: v6.ip().octets(),
                scope_id: v6.scope_id(),
            },
        }
    }
}

impl TryFrom<sockaddr_in6> for SocketAddr {
    type Error = Errno;

    fn try_from(address: sockaddr_in6) -> Result<Self, Errno> {
        let port = u16::from_be_bytes(address.port);
        match address.family {
            AF_INET => Ok((Ipv4Addr::from(address.flowinfo), port).into()),
            AF_INET6 => {
                let ip = Ipv6Addr::from(address.addr);
                let flow = u32::from_ne_bytes(address.flowinfo);
                Ok(SocketAddrV6::new(ip, port, flow, address.scope_id).into())
            }
            _ => Err(Errno::EINVAL),
        }
    }
}

impl ib_uverbs_qp_attr {
    /// `ibv_copy_qp_attr_from_kern`, which leaves the state and the rate limit as they are.
    pub fn copy_to(&self, attr: &mut ibv_qp_attr) {
        macro_rules! copy {
            ($($field:ident)*) => { $(attr.$field = self.$field;)* };
        }
        copy!(
            cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num qp_access_flags cap
            ah_attr alt_ah_attr pkey_index alt_pkey_index en_sqd_async_notify sq_draining
            max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry
            alt_port_num alt_timeout
        );
    }
}
