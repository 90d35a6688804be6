//! The *segment*: a sparse memfd in which an adapter publishes its keys, queue pairs and inboxes to
//! its peers. Other processes write to it, so every field is atomic.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32, AtomicU64};

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};
use verbring_abi::direct::{LinkRecord, MAX_KEYS, MAX_LINKS};
use verbring_abi::inbox::{INBOX_LINES, Inbox};
use verbring_abi::ring::{HEADER_LINES, Ring};
use verbring_abi::{Held, Line};
use vm_memory::{FileOffset, MmapRegion};

use crate::attributes::{MAX_MR, MAX_QP, MAX_SRQ};

/// The version of the layout and of its meaning. Adapters with different versions refuse each
/// other.
const FORMAT: u64 = u64::from_le_bytes(*b"vbrsoft3");

pub const MAX_EXTENTS: u32 = 1 << 20;
pub const MAX_PEERS: usize = MAX_LINKS;
pub const TICKET_SLOTS: usize = 256;

const _: () = assert!(MAX_MR as usize <= MAX_KEYS);

#[repr(C)]
pub struct Layout {
    pub header: Header,
    /// The identity of the adapter that writes each inbox, or zero.
    pub inbox_owners: [AtomicU64; MAX_PEERS],
    /// The claims of the adapter that writes each inbox.
    pub claims: [Claims; MAX_PEERS],
    pub qps: [QpRecord; MAX_QP as usize],
    pub srqs: [SrqRecord; MAX_SRQ as usize],
    pub regions: [RegionRecord; MAX_MR as usize],
    pub extents: [ExtentRecord; MAX_EXTENTS as usize],
    pub inboxes: [InboxArea; MAX_PEERS],
}

#[repr(C, align(128))]
pub struct Header {
    format: AtomicU64,
    /// Random, with the LID in the low 16 bits.
    pub identity: AtomicU64,
    /// The owner's PID, in its own PID namespace.
    pub process: AtomicI32,
    /// The descriptor of the owner's wake pipe.
    pub wake_fd: AtomicI32,
    /// Set while the owner sleeps. A waker that clears it must write to the wake pipe.
    pub asleep: AtomicU32,
    /// Set by a peer to make the owner check even the inboxes that it leaves to its guest.
    pub urged: AtomicU32,
    /// Counts changes to the owner's set of peers and inboxes.
    pub changes: AtomicU32,
}

/// Puts a value on cache lines of its own.
#[repr(C, align(128))]
pub struct Apart<T>(pub T);

/// The words behind one peer's [`Claim`](super::Claim)s, one for each of its threads that copies.
#[repr(C, align(64))]
pub struct Claims(pub [AtomicU64; 8]);

#[repr(C)]
pub struct QpRecord {
    /// While the queue pair accepts requests, its own number packed with the remote queue pair's
    /// number and LID. Otherwise zero.
    pub connection: AtomicU64,
    /// The tag of the protection domain, or of the XRC domain for a receiving XRC queue pair.
    pub pd: AtomicU32,
    /// The access flags in the low byte, and the transport service in the high byte.
    pub rights: AtomicU32,
    /// Incremented when the queue pair abandons its unacknowledged sends. A ticket carries the
    /// epoch in which it was sent, and is valid only while that is current.
    pub epoch: AtomicU32,
    /// For the send queue and the receive queue, how many WQEs have been freed by polling their
    /// completions. Only the owner uses it.
    pub polled: Apart<[AtomicU32; 2]>,
}

/// An XRC SRQ. The keys of a request that names it are checked against its protection domain.
#[repr(C)]
pub struct SrqRecord {
    /// Zero while the record is free.
    pub number: AtomicU32,
    pub xrcd: AtomicU32,
    pub pd: AtomicU32,
}

/// A memory region or a memory window. A window refers to part of a region, and has no extents of
/// its own.
#[repr(C, align(64))]
pub struct RegionRecord {
    /// Zero while the record is free.
    pub key: AtomicU32,
    pub pd: AtomicU32,
    pub rights: AtomicU32,
    pub first_extent: AtomicU32,
    pub extent_count: AtomicU32,
    pub iova: AtomicU64,
    pub len: AtomicU64,
    /// The region's address in the owner's process, if it is one extent that cannot shrink.
    /// Otherwise zero.
    pub host: AtomicU64,
    /// For a window, the key of the region that it is bound to. Zero for a region.
    pub parent: AtomicU32,
    /// The only queue pair that may use a window, or zero.
    pub qp: AtomicU32,
    /// For a window, the IOVA in its region at which it starts.
    pub start: AtomicU64,
}

#[repr(C)]
pub struct ExtentRecord {
    /// The offset in the region at which the extent ends.
    pub end: AtomicU64,
    /// The extent's address in the owner's process.
    pub host: AtomicU64,
    pub file_offset: AtomicU64,
    pub device: AtomicU64,
    pub inode: AtomicU64,
    /// The owner's descriptor of the file, or -1 for private memory.
    pub fd: AtomicI32,
    /// Not zero if it lies in a file that may shrink.
    pub may_shrink: AtomicU32,
}

/// An inbox, followed by state that only the two hosts map.
#[repr(C, align(4096))]
pub struct InboxArea {
    inbox: [Line; INBOX_LINES],
    /// How many tickets the owner has answered.
    pub tickets_answered: Apart<AtomicU32>,
    senders_cursors: Apart<Line>,
    owners_cursors: Apart<Line>,
    /// Each ticket's ACK or NAK, indexed by the ticket's number modulo `TICKET_SLOTS`.
    pub verdicts: [AtomicU8; TICKET_SLOTS],
    tickets: [Line; HEADER_LINES + TICKET_SLOTS],
}

impl InboxArea {
    #[inline(always)]
    pub fn inbox(&self) -> &Inbox {
        Inbox::new(&self.inbox)
    }

    pub fn tickets(&self) -> &Ring {
        Ring::new(&self.tickets)
    }

    pub fn senders_cursors(&self) -> &LinkRecord {
        LinkRecord::new(&self.senders_cursors.0)
    }

    pub fn owners_cursors(&self) -> &LinkRecord {
        LinkRecord::new(&self.owners_cursors.0)
    }
}

pub struct Segment {
    layout: Held<Layout>,
    pub file: Arc<File>,
}

impl Segment {
    pub fn create(name: &str) -> io::Result<Self> {
        // Growing a file past the limit would raise SIGXFSZ instead of failing.
        let limit = getrlimit(Resource::Fsize).current;
        if limit.is_some_and(|limit| limit < size_of::<Layout>() as u64) {
            let needed = size_of::<Layout>().div_ceil(1024);
            let advice = format!("it needs a file size limit of {needed} KiB; raise ulimit -f");
            return Err(io::Error::other(advice));
        }
        let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, size_of::<Layout>() as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        let segment = Self::map(file.into())?;
        segment.header.format.store(FORMAT, Relaxed);
        Ok(segment)
    }

    pub fn open(file: File) -> io::Result<Self> {
        if file.metadata()?.len() == size_of::<Layout>() as u64 {
            let segment = Self::map(file)?;
            if segment.header.format.load(Relaxed) == FORMAT {
                return Ok(segment);
            }
        }
        Err(io::Error::other("it belongs to an incompatible version of verbring; use one version"))
    }

    fn map(file: File) -> io::Result<Self> {
        let file = Arc::new(file);
        let whole = FileOffset::from_arc(file.clone(), 0);
        let mapping: MmapRegion =
            MmapRegion::from_file(whole, size_of::<Layout>()).map_err(io::Error::other)?;
        // SAFETY: the mapping is page-aligned and as large as the layout, and atomics are valid
        // whatever another process writes to them.
        let layout = Held::new(Arc::new(mapping), |mapping| unsafe { &*mapping.as_ptr().cast() });
        Ok(Self { layout, file })
    }

    pub fn inbox_area(&self, index: usize) -> Held<InboxArea> {
        self.layout.map(|layout| &layout.inboxes[index])
    }

    /// The file and offset of the part of an inbox that guests may map.
    pub fn inbox_place(&self, index: usize) -> (Arc<File>, u64) {
        let offset = std::mem::offset_of!(Layout, inboxes) + index * size_of::<InboxArea>();
        (self.file.clone(), offset as u64)
    }

    /// Zeroes an inbox that nobody writes any more, and frees its memory.
    pub fn wipe_inbox(&self, index: usize) -> io::Result<()> {
        let (file, start) = self.inbox_place(index);
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::fs::fallocate(file, flags, start, size_of::<InboxArea>() as u64)?)
    }
}

impl Deref for Segment {
    type Target = Layout;

    #[inline(always)]
    fn deref(&self) -> &Layout {
        &self.layout
    }
}
