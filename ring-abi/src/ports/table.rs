//! One declaration per verb, which gives its ports, block and name to guest, host and statistics.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Attached, Call, Mapped, Offer};

macro_rules! verbs {
    ($(
        $(#[$doc:meta])*
        $verb:ident $name:literal [$port:literal $(, $alias:literal)?]
        { $($field:ident: $type:ty),* } -> $result:ty;
    )*) => {
        /// Everything that has a port and a block.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Verb { $($verb),* }

        impl Verb {
            pub const ALL: &[Self] = &[$(Self::$verb),*];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$verb => $name),* }
            }

            /// The verb's port, followed by its port in the later legacy map if it has one.
            pub const fn ports(self) -> &'static [u16] {
                match self { $(Self::$verb => &[$port $(, $alias)?]),* }
            }

            /// The name and the size of each field of the verb's block, in their order.
            pub const fn arguments(self) -> &'static [(&'static str, usize)] {
                match self { $(Self::$verb => &[$((stringify!($field), size_of::<$type>())),*]),* }
            }

            pub const fn at_port(port: u16) -> Option<Self> {
                match port {
                    $($port $(| $alias)? => Some(Self::$verb),)*
                    _ => None,
                }
            }
        }

        $(
            $(#[$doc])*
            #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
            #[repr(C, packed)]
            pub struct $verb { $(pub $field: $type),* }

            impl Call for $verb {
                const VERB: Verb = Verb::$verb;
                type Result = $result;
            }
        )*
    };
}

verbs! {
    WcStatusStr "wc_status_str" [0x510] { status: i32 } -> u64;
    RateToMult "rate_to_mult" [0x511, 0x611] { rate: i32 } -> i32;
    MultToRate "mult_to_rate" [0x512, 0x612] { mult: i32 } -> i32;
    RateToMbps "rate_to_mbps" [0x513, 0x613] { rate: i32 } -> i32;
    MbpsToRate "mbps_to_rate" [0x514, 0x614] { mbps: i32 } -> i32;
    CqExToCq "cq_ex_to_cq" [0x515, 0x615] { cq: u64 } -> u64;
    StartPoll "start_poll" [0x516, 0x616] { cq: u64, attr: u64 } -> i32;
    NextPoll "next_poll" [0x517, 0x617] { cq: u64 } -> i32;
    EndPoll "end_poll" [0x518, 0x618] { cq: u64 } -> ();
    WcReadOpcode "wc_read_opcode" [0x519, 0x619] { cq: u64 } -> u32;
    WcReadVendorErr "wc_read_vendor_err" [0x51a, 0x61a] { cq: u64 } -> u32;
    WcReadByteLen "wc_read_byte_len" [0x51b, 0x61b] { cq: u64 } -> u32;
    WcReadImmData "wc_read_imm_data" [0x51c, 0x61c] { cq: u64 } -> u32;
    WcReadInvalidatedRkey "wc_read_invalidated_rkey" [0x51d, 0x61d] { cq: u64 } -> u32;
    WcReadQpNum "wc_read_qp_num" [0x51e, 0x61e] { cq: u64 } -> u32;
    WcReadSrcQp "wc_read_src_qp" [0x51f, 0x61f] { cq: u64 } -> u32;
    WcReadWcFlags "wc_read_wc_flags" [0x520, 0x620] { cq: u64 } -> u32;
    WcReadSlid "wc_read_slid" [0x521, 0x621] { cq: u64 } -> u32;
    WcReadSl "wc_read_sl" [0x522, 0x622] { cq: u64 } -> u8;
    WcReadDlidPathBits "wc_read_dlid_path_bits" [0x523, 0x623] { cq: u64 } -> u8;
    WcReadCompletionTs "wc_read_completion_ts" [0x524, 0x624] { cq: u64 } -> u64;
    WcReadCvlan "wc_read_cvlan" [0x525, 0x625] { cq: u64 } -> u16;
    WcReadFlowTag "wc_read_flow_tag" [0x526, 0x626] { cq: u64 } -> u32;
    PostWqRecv "post_wq_recv" [0x527, 0x627] { wq: u64, wr: u64, bad_wr: u64 } -> i32;
    VerbsGetCtx "verbs_get_ctx" [0x528] { context: u64 } -> u64;
    GetDeviceList "get_device_list" [0x529, 0x628] { num_devices: u64 } -> u64;
    FreeDeviceList "free_device_list" [0x52a, 0x629] { list: u64 } -> ();
    GetDeviceName "get_device_name" [0x52b, 0x62a] { device: u64 } -> u64;
    GetDeviceGuid "get_device_guid" [0x52c, 0x62b] { device: u64 } -> u64;
    OpenDevice "open_device" [0x52d, 0x62c] { device: u64 } -> u64;
    CloseDevice "close_device" [0x52e, 0x62d] { context: u64 } -> i32;
    GetAsyncEvent "get_async_event" [0x52f, 0x62e] { context: u64, event: u64 } -> i32;
    AckAsyncEvent "ack_async_event" [0x530, 0x62f] { event: u64 } -> ();
    QueryDevice "query_device" [0x531, 0x630] { context: u64, attr: u64 } -> i32;
    QueryPort "query_port" [0x532, 0x631] { context: u64, port_num: u8, attr: u64 } -> i32;
    QueryPortInline "query_port_inline" [0x533] { context: u64, port_num: u8, attr: u64 } -> i32;
    QueryGid "query_gid" [0x534, 0x632] { context: u64, port_num: u8, index: i32, gid: u64 } -> i32;
    QueryPkey "query_pkey" [0x535, 0x633]
        { context: u64, port_num: u8, index: i32, pkey: u64 } -> i32;
    AllocPd "alloc_pd" [0x536, 0x634] { context: u64 } -> u64;
    DeallocPd "dealloc_pd" [0x537, 0x635] { pd: u64 } -> i32;
    CreateFlow "create_flow" [0x538, 0x636] { qp: u64, attr: u64 } -> u64;
    DestroyFlow "destroy_flow" [0x539, 0x637] { flow: u64 } -> i32;
    OpenXrcd "open_xrcd" [0x53a, 0x638] { context: u64, init_attr: u64 } -> u64;
    CloseXrcd "close_xrcd" [0x53b, 0x639] { xrcd: u64 } -> i32;
    RegMr "reg_mr" [0x53c, 0x63a] { pd: u64, addr: u64, length: i32, access: u32 } -> u64;
    ReregMr "rereg_mr" [0x53d, 0x63b]
        { mr: u64, flags: u32, pd: u64, addr: u64, length: i32, access: u32 } -> i32;
    DeregMr "dereg_mr" [0x53e, 0x63c] { mr: u64 } -> i32;
    AllocMw "alloc_mw" [0x53f, 0x63d] { pd: u64, mw_type: u32 } -> u64;
    DeallocMw "dealloc_mw" [0x540, 0x63e] { mw: u64 } -> i32;
    IncRkey "inc_rkey" [0x541, 0x63f] { rkey: u32 } -> u32;
    BindMw "bind_mw" [0x542, 0x640] { qp: u64, mw: u64, bind: u64 } -> i32;
    CreateCompChannel "create_comp_channel" [0x543, 0x641] { context: u64 } -> u64;
    DestroyCompChannel "destroy_comp_channel" [0x544, 0x642] { channel: u64 } -> i32;
    CreateCq "create_cq" [0x545, 0x643]
        { context: u64, cqe: i32, cq_context: u64, channel: u64, comp_vector: i32 } -> u64;
    CreateCqEx "create_cq_ex" [0x546, 0x644] { context: u64, init_attr: u64 } -> u64;
    ResizeCq "resize_cq" [0x547, 0x645] { cq: u64, cqe: i32 } -> i32;
    DestroyCq "destroy_cq" [0x548, 0x646] { cq: u64 } -> i32;
    GetCqEvent "get_cq_event" [0x549, 0x647] { channel: u64, cq: u64, cq_context: u64 } -> i32;
    AckCqEvents "ack_cq_events" [0x54a, 0x648] { cq: u64, nevents: u32 } -> ();
    PollCq "poll_cq" [0x54b, 0x649] { cq: u64, num_entries: i32, wc: u64 } -> i32;
    ReqNotifyCq "req_notify_cq" [0x54c, 0x64a] { cq: u64, solicited_only: i32 } -> i32;
    CreateSrq "create_srq" [0x54d, 0x64b] { pd: u64, init_attr: u64 } -> u64;
    CreateSrqEx "create_srq_ex" [0x54e, 0x64c] { context: u64, init_attr: u64 } -> u64;
    ModifySrq "modify_srq" [0x54f, 0x64d] { srq: u64, attr: u64, attr_mask: u32 } -> i32;
    QuerySrq "query_srq" [0x550, 0x64e] { srq: u64, attr: u64 } -> i32;
    GetSrqNum "get_srq_num" [0x551, 0x64f] { srq: u64, srq_num: u64 } -> i32;
    DestroySrq "destroy_srq" [0x552, 0x650] { srq: u64 } -> i32;
    PostSrqRecv "post_srq_recv" [0x553, 0x651] { srq: u64, wr: u64, bad_wr: u64 } -> i32;
    CreateQp "create_qp" [0x554, 0x652] { pd: u64, init_attr: u64 } -> u64;
    CreateQpEx "create_qp_ex" [0x555, 0x653] { context: u64, init_attr: u64 } -> u64;
    QueryRtValuesEx "query_rt_values_ex" [0x556, 0x654] { context: u64, values: u64 } -> i32;
    QueryDeviceEx "query_device_ex" [0x557, 0x655] { context: u64, input: u64, attr: u64 } -> i32;
    OpenQp "open_qp" [0x558, 0x656] { context: u64, open_attr: u64 } -> u64;
    ModifyQp "modify_qp" [0x559, 0x657] { qp: u64, attr: u64, attr_mask: u32 } -> i32;
    QueryQp "query_qp" [0x55a, 0x658] { qp: u64, attr: u64, attr_mask: u32, init_attr: u64 } -> i32;
    DestroyQp "destroy_qp" [0x55b, 0x659] { qp: u64 } -> i32;
    CreateWq "create_wq" [0x55c, 0x65a] { context: u64, init_attr: u64 } -> u64;
    ModifyWq "modify_wq" [0x55d, 0x65b] { wq: u64, attr: u64 } -> i32;
    DestroyWq "destroy_wq" [0x55e, 0x65c] { wq: u64 } -> i32;
    CreateRwqIndTable "create_rwq_ind_table" [0x55f, 0x65d] { context: u64, init_attr: u64 } -> u64;
    DestroyRwqIndTable "destroy_rwq_ind_table" [0x560, 0x65e] { table: u64 } -> i32;
    PostSend "post_send" [0x561, 0x65f] { qp: u64, wr: u64, bad_wr: u64 } -> i32;
    PostRecv "post_recv" [0x562, 0x660] { qp: u64, wr: u64, bad_wr: u64 } -> i32;
    CreateAh "create_ah" [0x563, 0x661] { pd: u64, attr: u64 } -> u64;
    InitAhFromWc "init_ah_from_wc" [0x564, 0x662]
        { context: u64, port_num: u8, wc: u64, grh: u64, attr: u64 } -> i32;
    CreateAhFromWc "create_ah_from_wc" [0x565, 0x663]
        { pd: u64, wc: u64, grh: u64, port_num: u8 } -> u64;
    DestroyAh "destroy_ah" [0x566, 0x664] { ah: u64 } -> i32;
    AttachMcast "attach_mcast" [0x567, 0x665] { qp: u64, gid: u64, lid: u16 } -> i32;
    DetachMcast "detach_mcast" [0x568, 0x666] { qp: u64, gid: u64, lid: u16 } -> i32;
    ForkInit "fork_init" [0x569, 0x667] {} -> i32;
    NodeTypeStr "node_type_str" [0x56a] { node_type: i32 } -> u64;
    PortStateStr "port_state_str" [0x56b] { port_state: i32 } -> u64;
    EventTypeStr "event_type_str" [0x56c] { event_type: i32 } -> u64;
    ResolveEthL2FromGid "resolve_eth_l2_from_gid" [0x56d]
        { context: u64, attr: u64, eth_mac: [u8; 6], vid: u64 } -> i32;
    IsQptSupported "is_qpt_supported" [0x56e, 0x669] { caps: u32, qp_type: u32 } -> i32;
    GetMrLkey "get_mr_lkey" [0x56f] { mr: u64 } -> u32;
    GetQpNum "get_qp_num" [0x570] { qp: u64 } -> u32;
    SetPoolAddress "set_pool_address" [0x610] { pool: u64 } -> ();

    /// Asks what the device offers to a guest of this ABI version.
    Hello "hello" [0x6a2] { version: u32 } -> Offer;
    /// Accepts some of the offered features, and can be called only once. If rings are accepted,
    /// `boards` holds one zeroed board per worker. From now on the host writes the C structure of
    /// each object that it creates into the pool.
    Enable "enable" [0x6a3] { features: u64, boards: u64, pool: u64, pool_len: u64 } -> i32;
    /// Registers the concatenation of `count` [`Extent`](super::Extent)s under the address `iova`.
    RegMrExtents "reg_mr_extents" [0x6a4]
        { pd: u64, iova: u64, extents: u64, count: u32, access: u32 } -> u64;
    /// Gives a queue its zeroed ring, which is the host's until the queue is destroyed. A completion
    /// queue may be given another, and the host then lets go of the old one.
    AttachRing "attach_ring" [0x6a5] { queue: u64, address: u64, slots: u32, kind: u32 } -> Attached;
    /// Has the host count a channel's or a context's pending events in the notifier that
    /// `descriptor` names to the VMM.
    AttachNotifier "attach_notifier" [0x6a6] { object: u64, descriptor: i32 } -> i32;
    /// [`ReregMr`], with the memory given as in [`RegMrExtents`]. The result is an error number.
    ReregMrExtents "rereg_mr_extents" [0x6a7]
        { mr: u64, flags: u32, pd: u64, iova: u64, extents: u64, count: u32, access: u32 } -> i32;
    /// [`PollCq`] for whole [`Completion`](crate::entry::Completion)s, at a legacy pointer.
    PollCqExtended "poll_cq_extended" [0x6a8] { cq: u64, num_entries: i32, completions: u64 } -> i32;
    /// Like [`PostSend`], legacy pointers included, but posts nothing unless `count` slots are
    /// free.
    PostSendAll "post_send_all" [0x6a9] { qp: u64, wr: u64, bad_wr: u64, count: u32 } -> i32;
    /// `ibv_query_gid_ex`, with the entry at a legacy pointer.
    QueryGidEntry "query_gid_entry" [0x6aa] { context: u64, port_num: u8, index: u32, entry: u64 } -> i32;
    /// Gives the adapter every request that has been published.
    Submit "submit" [0x6ab] {} -> ();
    /// Gives the host the zeroed control block of the direct path.
    EnableDirect "enable_direct" [0x6ac] { control: u64 } -> i32;
    /// Lets both sides take requests from a connected queue pair's rings. The result is its permit.
    ShareQp "share_qp" [0x6ad] { qp: u64 } -> u64;
    /// Maps the next new peer's two inboxes at `address`: first the one from it, then the one to
    /// it.
    MapPeer "map_peer" [0x6ae] { address: u64 } -> Mapped;
    /// Unmaps a peer's inboxes, and puts the guest's own memory back in their place.
    UnmapPeer "unmap_peer" [0x6af] { peer: u32 } -> i32;
    /// Wakes a peer's host.
    WakePeer "wake_peer" [0x6b0] { peer: u32 } -> ();
    /// Opens an event channel of the connection manager.
    OpenCmChannel "open_cm_channel" [0x6b1] { context: u64 } -> u64;
    /// Closes such a channel, and destroys its identifiers.
    CloseCmChannel "close_cm_channel" [0x6b2] { channel: u64 } -> i32;
    /// Carries out one of the [commands](crate::verbs::cm). It holds legacy pointers.
    CmCommand "cm_command" [0x6b3] { channel: u64, command: u64, len: u32 } -> i32;
}
