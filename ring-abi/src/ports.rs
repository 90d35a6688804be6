//! The I/O ports and their argument blocks.
//!
//! A guest fills a packed block, writes its 32-bit physical address to the port, and finds the
//! result right behind the arguments. Pointers in a legacy block are *window addresses*: physical
//! addresses plus a constant. An object's handle is the window address of its copy in the pool.
//! Extension blocks hold plain physical addresses.
#![allow(missing_docs, reason = "fields are named after the arguments of the C verbs")]

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Wakes sleeping workers. The value means nothing.
pub const DOORBELL: u16 = 0x6a0;
/// Lends the vCPU's thread to the host for a bounded time. The value means nothing.
pub const WAIT: u16 = 0x6a1;

/// Put in the result of a verb that returns a pointer, this asks for a negated error number on
/// failure. Without it the result is null, as legacy guests expect.
pub const WANT_ERRNO: u64 = u64::from_le_bytes(*b"errno?\0\xa5");

/// Bits of [`Offer::features`] and [`Enable::features`].
pub mod feature {
    /// The data path may use rings.
    pub const RINGS: u64 = 1 << 0;
    /// [`Fencing::Host`](crate::handshake::Fencing::Host).
    pub const HOST_FENCING: u64 = 1 << 1;
}

/// Values of [`AttachRing::kind`].
pub mod ring_kind {
    pub const SEND: u32 = 0;
    pub const RECEIVE: u32 = 1;
    pub const COMPLETION: u32 = 2;
}

/// The answer to [`Hello`]. It stays zeroed where there is no verbring device.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Offer {
    /// The lower of the two sides' versions.
    pub version: u32,
    /// The number of boards that [`Enable`] must bring.
    pub workers: u32,
    pub features: u64,
    /// What turns a physical address into a window address.
    pub window_base: u64,
}

/// The answer to [`AttachRing`]: where to mark a submission ring.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Attached {
    pub errno: i32,
    pub worker: u32,
    pub ring: u32,
}

/// A physically contiguous part of a buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Extent {
    pub address: u64,
    pub len: u64,
}

/// The arguments of one verb.
pub trait Call: FromBytes + IntoBytes + Immutable + Copy {
    const VERB: Verb;
    /// What the host stores behind the arguments.
    type Result: FromBytes + IntoBytes + Immutable + Copy;
}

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
    GetDeviceList "get_device_list" [0x529, 0x628] { num_devices: u64 } -> u64;
    FreeDeviceList "free_device_list" [0x52a, 0x629] { list: u64 } -> ();
    GetDeviceName "get_device_name" [0x52b, 0x62a] { device: u64 } -> u64;
    GetDeviceGuid "get_device_guid" [0x52c, 0x62b] { device: u64 } -> u64;
    OpenDevice "open_device" [0x52d, 0x62c] { device: u64 } -> u64;
    CloseDevice "close_device" [0x52e, 0x62d] { context: u64 } -> i32;
    QueryDevice "query_device" [0x531, 0x630] { context: u64, attr: u64 } -> i32;
    QueryPort "query_port" [0x532, 0x631] { context: u64, port_num: u8, attr: u64 } -> i32;
    QueryGid "query_gid" [0x534, 0x632] { context: u64, port_num: u8, index: i32, gid: u64 } -> i32;
    QueryPkey "query_pkey" [0x535, 0x633]
        { context: u64, port_num: u8, index: i32, pkey: u64 } -> i32;
    AllocPd "alloc_pd" [0x536, 0x634] { context: u64 } -> u64;
    DeallocPd "dealloc_pd" [0x537, 0x635] { pd: u64 } -> i32;
    RegMr "reg_mr" [0x53c, 0x63a] { pd: u64, addr: u64, length: i32, access: u32 } -> u64;
    DeregMr "dereg_mr" [0x53e, 0x63c] { mr: u64 } -> i32;
    CreateCq "create_cq" [0x545, 0x643]
        { context: u64, cqe: i32, cq_context: u64, channel: u64, comp_vector: i32 } -> u64;
    DestroyCq "destroy_cq" [0x548, 0x646] { cq: u64 } -> i32;
    PollCq "poll_cq" [0x54b, 0x649] { cq: u64, num_entries: i32, wc: u64 } -> i32;
    CreateQp "create_qp" [0x554, 0x652] { pd: u64, init_attr: u64 } -> u64;
    ModifyQp "modify_qp" [0x559, 0x657] { qp: u64, attr: u64, attr_mask: u32 } -> i32;
    QueryQp "query_qp" [0x55a, 0x658] { qp: u64, attr: u64, attr_mask: u32, init_attr: u64 } -> i32;
    DestroyQp "destroy_qp" [0x55b, 0x659] { qp: u64 } -> i32;
    PostSend "post_send" [0x561, 0x65f] { qp: u64, wr: u64, bad_wr: u64 } -> i32;
    PostRecv "post_recv" [0x562, 0x660] { qp: u64, wr: u64, bad_wr: u64 } -> i32;

    /// Asks what the device offers to a guest of this ABI version.
    Hello "hello" [0x6a2] { version: u32 } -> Offer;
    /// Accepts some of the features, once. `boards` holds one zeroed board per worker if rings are
    /// accepted. The pool is where the host shows the objects that it creates from now on.
    Enable "enable" [0x6a3] { features: u64, boards: u64, pool: u64, pool_len: u64 } -> i32;
    /// Registers the concatenation of `count` [`Extent`]s under the address `iova`.
    RegMrExtents "reg_mr_extents" [0x6a4]
        { pd: u64, iova: u64, extents: u64, count: u32, access: u32 } -> u64;
    /// Gives a queue its zeroed ring, which is the host's until the queue is destroyed.
    AttachRing "attach_ring" [0x6a5] { queue: u64, address: u64, slots: u32, kind: u32 } -> Attached;
}
