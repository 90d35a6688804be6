//! An adapter as seen through its segment: this process's own, or a peer's.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use vm_memory::{FileOffset, MmapRegion};

use super::segment::{ExtentRecord, QpRecord, Segment};
use crate::attributes::MAX_QP;

pub struct Node {
    pub segment: Segment,
    pub lid: u16,
    pub identity: u64,
    pub dead: AtomicBool,
    waker: File,
    /// A peer's folder of descriptors.
    descriptors: Option<PathBuf>,
    files: Mutex<Vec<Weak<PeerFile>>>,
    /// The tick of the coarse clock in which the peer was last seen alive.
    seen_alive: AtomicU64,
}

/// A file that holds registered memory of a peer, mapped whole.
pub struct PeerFile {
    /// Device and inode.
    id: (u64, u64),
    mapping: MmapRegion,
}

impl Node {
    pub fn create(name: &str, identity: u64, waker: File) -> io::Result<Self> {
        let segment = Segment::create(name)?;
        // The kernel drops the lock when this process ends, however it ends.
        segment.file().lock()?;
        segment.header.identity.store(identity, Relaxed);
        segment.header.wake_fd.store(waker.as_raw_fd(), Relaxed);
        Ok(Self::new(segment, waker, None))
    }

    pub fn open(path: &Path, descriptors: PathBuf) -> io::Result<Self> {
        let segment = Segment::open(open(path, true)?)?;
        // Also open for reading, so that a write after the peer's death raises no SIGPIPE.
        let pipe = descriptors.join(segment.header.wake_fd.load(Relaxed).to_string());
        let waker = open(&pipe, true)?;
        if !waker.metadata()?.file_type().is_fifo() {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(Self::new(segment, waker, Some(descriptors)))
    }

    fn new(segment: Segment, waker: File, descriptors: Option<PathBuf>) -> Self {
        let identity = segment.header.identity.load(Relaxed);
        let (dead, files, seen_alive) = Default::default();
        let lid = identity as u16;
        Self { segment, lid, identity, dead, waker, descriptors, files, seen_alive }
    }

    #[inline(always)]
    pub fn is_local(&self) -> bool {
        self.descriptors.is_none()
    }

    #[inline(always)]
    pub fn qp(&self, number: u32) -> &QpRecord {
        &self.segment.qps[(number % MAX_QP) as usize]
    }

    /// Whether a peer still exists.
    pub fn is_alive(&self) -> bool {
        if !self.dead.load(Relaxed) && self.segment.file().try_lock_shared().is_ok() {
            self.dead.store(true, Relaxed);
        }
        !self.dead.load(Relaxed)
    }

    /// The same without a system call, at the price of being a few milliseconds out of date.
    #[inline]
    pub fn was_alive_lately(&self) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let tick = (now.tv_sec as u64) << 32 | now.tv_nsec as u64;
        if self.seen_alive.load(Relaxed) != tick && self.is_alive() {
            self.seen_alive.store(tick, Relaxed);
        }
        !self.dead.load(Relaxed)
    }

    /// Wakes the node if it sleeps. Call it after storing the news.
    #[inline]
    pub fn wake(&self) {
        // Pairs with the fence in `announce_sleep`, or the node could sleep on the news.
        fence(SeqCst);
        let asleep = &self.segment.header.asleep;
        if asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0 {
            // A full pipe is readable already.
            let _ = (&self.waker).write(&[0]);
        }
    }

    /// Asks to be woken. Look for news once more afterwards.
    pub fn announce_sleep(&self) {
        self.segment.header.asleep.store(1, Relaxed);
        // Pairs with the fence in `wake`.
        fence(SeqCst);
    }

    pub fn announce_waking(&self) {
        self.segment.header.asleep.store(0, Relaxed);
    }

    /// Our address of `len` bytes at `offset` in a peer's extent, valid while `kept` is.
    #[inline]
    pub fn map_extent(
        &self,
        extent: &ExtentRecord,
        offset: u64,
        len: usize,
        writes: bool,
        kept: &mut Vec<Arc<PeerFile>>,
    ) -> Option<u64> {
        let fd = Some(extent.fd.load(Relaxed)).filter(|fd| *fd >= 0).or_else(|| {
            tracing::debug!(lid = self.lid, "a peer's region is private to its process");
            None
        })?;
        let id = (extent.device.load(Relaxed), extent.inode.load(Relaxed));
        let start = extent.file_offset.load(Relaxed).checked_add(offset)?;
        let end = start.checked_add(len as u64)?;
        let serves = |file: &PeerFile| {
            let allowed = !writes || file.mapping.prot() & libc::PROT_WRITE != 0;
            file.id == id && end <= file.mapping.size() as u64 && allowed
        };
        let index = kept.iter().position(|file| serves(file)).or_else(|| {
            kept.push(self.find_file(fd, &serves)?);
            Some(kept.len() - 1)
        })?;
        Some(kept[index].mapping.as_ptr().expose_provenance() as u64 + start)
    }

    #[cold]
    fn find_file(&self, fd: i32, serves: &dyn Fn(&PeerFile) -> bool) -> Option<Arc<PeerFile>> {
        let mut files = self.files.lock();
        files.retain(|file| file.strong_count() > 0);
        files.iter().filter_map(Weak::upgrade).find(|file| serves(file)).or_else(|| {
            let mapped = map(&self.descriptors.as_ref()?.join(fd.to_string()));
            let mapped = mapped.inspect_err(|error| tracing::debug!(%error, "a peer's file"));
            let file = Arc::new(mapped.ok().filter(|file| serves(file))?);
            files.push(Arc::downgrade(&file));
            Some(file)
        })
    }
}

fn open(path: &Path, write: bool) -> io::Result<File> {
    File::options().read(true).write(write).custom_flags(libc::O_NONBLOCK).open(path)
}

fn map(path: &Path) -> io::Result<PeerFile> {
    let (file, protection) = open(path, true)
        .map(|file| (file, libc::PROT_READ | libc::PROT_WRITE))
        .or_else(|_| open(path, false).map(|file| (file, libc::PROT_READ)))?;
    let metadata = file.metadata()?;
    let (place, len) = (Some(FileOffset::new(file, 0)), metadata.len() as usize);
    let mapping = MmapRegion::build(place, len, protection, libc::MAP_SHARED | libc::MAP_NORESERVE);
    Ok(PeerFile {
        id: (metadata.dev(), metadata.ino()),
        mapping: mapping.map_err(io::Error::other)?,
    })
}

/// Announces that this adapter is copying to or from a peer's memory on behalf of one of the peer's
/// queue pairs. The word holds the claimant's LID under a count of claims.
pub struct Claim<'a> {
    word: &'a AtomicU64,
    released: u64,
}

impl<'a> Claim<'a> {
    /// Never waits. Keys and states checked afterwards hold until the claim is dropped.
    #[inline]
    pub fn take(word: &'a AtomicU64, lid: u16) -> Option<Self> {
        let old = word.load(Relaxed) & !0xffff;
        let released = old.wrapping_add(1 << 16);
        word.compare_exchange(old, released | u64::from(lid), Acquire, Relaxed).ok()?;
        // Pairs with the owner's fence between revoking a key and `wait_out`.
        fence(SeqCst);
        Some(Self { word, released })
    }

    /// Owner: waits for the present claim, if any, to end or for its maker to die.
    pub fn wait_out(word: &AtomicU64, is_alive: impl Fn(u16) -> bool) {
        // Pairs with the release in `drop`: the copy is over before the memory is reused.
        let seen = word.load(Acquire);
        while seen as u16 != 0 && word.load(Acquire) == seen {
            if is_alive(seen as u16) {
                std::thread::yield_now();
            } else {
                let _ = word.compare_exchange(seen, seen & !0xffff, Relaxed, Relaxed);
            }
        }
    }
}

impl Drop for Claim<'_> {
    #[inline]
    fn drop(&mut self) {
        self.word.store(self.released, Release);
    }
}
