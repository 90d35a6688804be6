//! An adapter as seen through its segment: this process's own, or a peer's.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

use super::broker::{self, Access};
use super::descriptors::{is_shortage, with_spare};
use super::files::PeerFile;
use super::segment::{ExtentRecord, QpRecord, Segment};
use crate::attributes::MAX_QP;
use crate::spans::{Lookup, Miss};

/// How many of a peer's files stay mapped.
const KEPT_FILES: usize = 16;

pub struct Node {
    pub segment: Segment,
    pub lid: u16,
    pub identity: u64,
    pub dead: AtomicBool,
    waker: File,
    /// For a peer, its `/proc/PID/fd` directory. `None` for this process's own adapter.
    descriptors: Option<PathBuf>,
    /// The peer's files that we keep mapped, newest last.
    files: Mutex<Vec<Arc<PeerFile>>>,
    /// The tick of the coarse clock in which the peer was last seen alive.
    seen_alive: AtomicU64,
    warned: AtomicBool,
}

impl Node {
    pub fn create(name: &str, identity: u64, waker: File) -> io::Result<Self> {
        let segment = Segment::create(name)?;
        // The kernel drops the lock when this process ends, however it ends.
        segment.file.lock()?;
        segment.header.identity.store(identity, Relaxed);
        segment.header.process.store(std::process::id() as i32, Relaxed);
        segment.header.wake_fd.store(waker.as_raw_fd(), Relaxed);
        Ok(Self::new(segment, waker, None))
    }

    pub fn open(path: &Path, descriptors: PathBuf) -> io::Result<Self> {
        let segment = Segment::open(broker::open(path, Access::Write)?)?;
        // Open the pipe for reading too, so that writing after the peer's death raises no SIGPIPE.
        let pipe = descriptors.join(segment.header.wake_fd.load(Relaxed).to_string());
        let waker = broker::open(&pipe, Access::Write)?;
        if !waker.metadata()?.file_type().is_fifo() {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(Self::new(segment, waker, Some(descriptors)))
    }

    fn new(segment: Segment, waker: File, descriptors: Option<PathBuf>) -> Self {
        let identity = segment.header.identity.load(Relaxed);
        Self {
            segment,
            lid: identity as u16,
            identity,
            dead: AtomicBool::new(false),
            waker,
            descriptors,
            files: Mutex::default(),
            seen_alive: AtomicU64::new(0),
            warned: AtomicBool::new(false),
        }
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
        if !self.dead.load(Relaxed) && self.segment.file.try_lock_shared().is_ok() {
            self.dead.store(true, Relaxed);
            // Unmap the dead peer's files, or our mappings would keep its memory allocated.
            self.files.lock().clear();
        }
        !self.dead.load(Relaxed)
    }

    /// Like `Node::is_alive`, but checks at most once per tick of the coarse clock. The answer
    /// may be a few milliseconds out of date.
    #[inline]
    pub fn was_alive_lately(&self) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let tick = (now.tv_sec as u64) << 32 | now.tv_nsec as u64;
        if self.seen_alive.load(Relaxed) != tick && self.is_alive() {
            self.seen_alive.store(tick, Relaxed);
        }
        !self.dead.load(Relaxed)
    }

    /// Wakes the node if it sleeps. Call it after storing whatever the node is to see.
    #[inline]
    pub fn wake(&self) {
        // Pairs with the fence in `announce_sleep`. Each side stores, fences, and then loads what
        // the other stores, so either we see `asleep` or the node sees our work before it sleeps.
        fence(SeqCst);
        self.wake_after_fence();
    }

    /// Wakes the node, and makes it check even the inboxes that it normally leaves to its guest.
    pub fn urge(&self) {
        self.segment.header.urged.store(1, Release);
        self.wake();
    }

    #[inline]
    pub fn is_urged(&self) -> bool {
        self.segment.header.urged.load(Relaxed) != 0
    }

    #[inline]
    pub fn take_urge(&self) -> bool {
        // Pairs with the release in `urge`, so we see whatever the peer stored before it urged us.
        self.is_urged() && self.segment.header.urged.swap(0, Acquire) != 0
    }

    #[inline]
    pub fn wake_after_fence(&self) {
        let asleep = &self.segment.header.asleep;
        if asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0 {
            // Ignore a failure: a full pipe is already readable, so the node wakes anyway.
            let _ = (&self.waker).write(&[0]);
        }
    }

    /// Asks to be woken. The caller must check for work once more before it sleeps.
    pub fn announce_sleep(&self) {
        self.segment.header.asleep.store(1, Relaxed);
        // Pairs with the fence in `wake`: either the waker sees `asleep`, or the caller's last
        // check sees the waker's work.
        fence(SeqCst);
    }

    pub fn announce_waking(&self) {
        self.segment.header.asleep.store(0, Relaxed);
    }

    /// Waits for the copies that are under way in this adapter's memory: those of the peer with
    /// this LID, or with `None` those of all peers. The caller must not hold a claim itself.
    pub fn wait_out_claims(&self, peer: Option<u16>) {
        for (owner, claims) in self.segment.inbox_owners.iter().zip(&self.segment.claims) {
            let owner = owner.load(Relaxed);
            if owner != 0 && peer.is_none_or(|lid| lid == owner as u16) {
                claims.wait_out();
            }
        }
    }

    /// Whether this process keeps some of a peer's memory mapped.
    pub fn has_mapped_files(&self) -> bool {
        !self.files.lock().is_empty()
    }

    /// Maps `len` bytes at `offset` in a peer's extent. Returns their address in this process, and
    /// whether their file may shrink. The address is valid for as long as `kept` holds the file.
    #[inline]
    pub fn map_extent(
        &self,
        extent: &ExtentRecord,
        offset: u64,
        len: usize,
        writes: bool,
        kept: &mut Vec<Arc<PeerFile>>,
    ) -> Lookup<(u64, bool)> {
        let fd = extent.fd.load(Relaxed);
        if fd < 0 {
            if !self.warned.swap(true, Relaxed) {
                tracing::warn!(
                    self.lid,
                    "a peer's memory is private; its VMM must keep the guest's RAM in a shared file"
                );
            }
            return Err(Miss::Private);
        }
        let id = (extent.device.load(Relaxed), extent.inode.load(Relaxed));
        let start = extent.file_offset.load(Relaxed).checked_add(offset).ok_or(Miss::Denied)?;
        let end = start.checked_add(len as u64).ok_or(Miss::Denied)?;
        let serves =
            |file: &PeerFile| file.id == id && end <= file.len && (file.writable || !writes);
        let index = kept.iter().position(|file| serves(file)).unwrap_or(kept.len());
        if index == kept.len() {
            kept.push(self.find_file(fd, &serves)?);
        }
        Ok((kept[index].start + start, kept[index].may_shrink))
    }

    fn find_file(&self, fd: i32, serves: &dyn Fn(&PeerFile) -> bool) -> Lookup<Arc<PeerFile>> {
        let mut files = self.files.lock();
        if let Some(known) = files.iter().find(|file| serves(file)) {
            return Ok(known.clone());
        }
        let path = self.descriptors.as_ref().ok_or(Miss::Denied)?.join(fd.to_string());
        let file = match with_spare(|| PeerFile::map(&path)) {
            Ok(file) if serves(&file) => Arc::new(file),
            Ok(_) => return Err(Miss::Denied),
            Err(error) if is_shortage(&error) => {
                if !self.warned.swap(true, Relaxed) {
                    tracing::warn!(
                        self.lid,
                        "requests wait until a peer's memory can be mapped: {error}"
                    );
                }
                return Err(Miss::Shortage);
            }
            // No warning, since this also happens while a peer's process ends.
            Err(error) => {
                tracing::debug!(%error, "a peer's file");
                let is_shielded = error.kind() == io::ErrorKind::PermissionDenied;
                return Err(if is_shielded { Miss::Private } else { Miss::Denied });
            }
        };
        if files.len() == KEPT_FILES {
            files.remove(0);
        }
        // Checked under the lock, so that no file is cached after `is_alive` has cleared the list.
        if !self.dead.load(Relaxed) {
            files.push(file.clone());
        }
        Ok(file)
    }
}
