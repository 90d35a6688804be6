//! From keys to host memory, and the copies between. Every payload byte moves here.
//!
//! A span is valid from its lookup until its user lets go of the queue pair's lock, or of its claim
//! on a peer: deregistration waits for both. Guests may change the bytes at any time, so spans are
//! raw pointers and never references.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64};

use verbring_abi::verbs::{access, ibv_sge};

use crate::attributes::MAX_MR;
use crate::fabric::segment::RegionRecord;
use crate::fabric::{Node, PeerFile};

/// A protection domain of an adapter, as one of its queue pairs uses it.
#[derive(Clone, Copy)]
pub struct Domain<'a> {
    pub node: &'a Node,
    pub pd: u32,
    pub qp: u32,
}

/// An adapter's table of keys.
#[derive(Clone, Copy)]
pub struct Regions<'a>(&'a [RegionRecord; MAX_MR as usize]);

impl Node {
    #[inline(always)]
    pub fn regions(&self) -> Regions<'_> {
        Regions(&self.segment.regions)
    }
}

impl<'a> Regions<'a> {
    #[inline(always)]
    fn find(self, pd: u32, key: u32, rights: u32) -> Option<&'a RegionRecord> {
        let record = &self.0[((key >> 8) % MAX_MR) as usize];
        // Pairs with the release that publishes the key.
        let granted = record.key.load(Acquire) == key
            && key != 0
            && record.pd.load(Relaxed) == pd
            && (rights == 0 || record.rights.load(Relaxed) & rights == rights);
        granted.then_some(record)
    }

    /// The region with this key, if it is contiguous and grants `rights`, which is the common case.
    /// The table must be this process's own.
    #[inline(always)]
    pub fn contiguous(self, pd: u32, key: u32, rights: u32) -> Option<Contiguous> {
        let record = self.find(pd, key, rights)?;
        let (iova, len, host) =
            (record.iova.load(Relaxed), record.len.load(Relaxed), record.host.load(Relaxed));
        (host != 0).then_some(Contiguous { iova, len, host })
    }
}

/// A region in one piece. It is valid for as long as a span is.
#[derive(Clone, Copy)]
pub struct Contiguous {
    iova: u64,
    len: u64,
    host: u64,
}

impl Contiguous {
    #[inline(always)]
    pub fn span(self, addr: u64, len: u32) -> Option<Span> {
        let offset = addr.wrapping_sub(self.iova);
        (offset.checked_add(len.into())? <= self.len)
            .then(|| Span::at(self.host + offset, len as usize))
    }
}

impl<'a> Domain<'a> {
    /// The region or window that grants `rights` to the range, and the range's offset in it.
    #[inline(always)]
    pub fn region(
        self,
        key: u32,
        addr: u64,
        len: u64,
        rights: u32,
    ) -> Option<(&'a RegionRecord, u64)> {
        let record = self.node.regions().find(self.pd, key, rights)?;
        let offset = addr.wrapping_sub(record.iova.load(Relaxed));
        (offset.checked_add(len)? <= record.len.load(Relaxed)).then_some((record, offset))
    }

    /// The same, but for a window the region behind it. Only peers may use a window.
    #[inline]
    fn true_region(
        self,
        key: u32,
        addr: u64,
        len: u64,
        rights: u32,
    ) -> Option<(&'a RegionRecord, u64)> {
        let (record, offset) = self.region(key, addr, len, rights)?;
        let parent = record.parent.load(Relaxed);
        if parent == 0 {
            return Some((record, offset));
        }
        let usable = rights != 0 && [0, self.qp].contains(&record.qp.load(Relaxed));
        let needed = if rights == access::REMOTE_READ { 0 } else { access::LOCAL_WRITE };
        self.region(parent, record.start.load(Relaxed).wrapping_add(offset), len, needed)
            .filter(|_| usable)
    }

    /// The range as one span, if it lies in a contiguous region of this process.
    #[inline(always)]
    pub fn contiguous(self, key: u32, addr: u64, len: u32, rights: u32) -> Option<Span> {
        self.node
            .regions()
            .contiguous(self.pd, key, rights)
            .filter(|_| self.node.is_local())?
            .span(addr, len)
    }
}

#[derive(Clone, Copy)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

impl Span {
    #[inline(always)]
    fn at(address: u64, len: usize) -> Self {
        Self { start: ptr::with_exposed_provenance_mut(address as usize), len }
    }

    /// Bytes of the host's own, to be copied from while they are borrowed.
    #[inline(always)]
    pub fn of(bytes: &[u8]) -> Self {
        Self { start: bytes.as_ptr().cast_mut(), len: bytes.len() }
    }

    fn split_off_front(&mut self, len: usize) -> Self {
        let front = Self { len, ..*self };
        (self.start, self.len) = (self.start.wrapping_add(len), self.len - len);
        front
    }

    /// Copies as much of `source` as fits. The last byte is stored last, since programs watch it.
    #[inline(always)]
    pub fn fill_from(self, source: Self) {
        let len = self.len.min(source.len);
        // SAFETY: both spans are valid (see the module), and a target was looked up with a write
        // right, which only writable mappings are given.
        unsafe {
            if len == 8 && self.start.addr().is_multiple_of(8) {
                let word = source.start.cast::<u64>().read_unaligned();
                AtomicU64::from_ptr(self.start.cast()).store(word, Release);
            } else if let Some(before) = len.checked_sub(1) {
                let last = source.start.add(before).read_volatile();
                ptr::copy(source.start, self.start, before);
                AtomicU8::from_ptr(self.start.add(before)).store(last, Release);
            }
        }
    }
}

/// A buffer in any number of pieces. It is kept for reuse, so that a request allocates nothing.
#[derive(Default)]
pub struct Spans {
    pieces: Vec<Span>,
    /// The files of a peer that the pieces lie in, and some that earlier ones did.
    files: Vec<Arc<PeerFile>>,
}

// SAFETY: the pieces point to shared memory that belongs to no thread.
unsafe impl Send for Spans {}

impl Spans {
    const KEPT_FILES: usize = 8;

    #[inline]
    pub fn clear(&mut self) {
        self.pieces.clear();
        if self.files.len() > Self::KEPT_FILES {
            self.files.clear();
        }
    }

    #[inline]
    pub fn pieces(&self) -> &[Span] {
        &self.pieces
    }

    /// Becomes the first `limit` bytes of a list, and returns how many it has. `None` if a key
    /// does not grant `rights`.
    #[inline]
    pub fn set_list(
        &mut self,
        domain: Domain,
        list: &[ibv_sge],
        limit: u64,
        rights: u32,
    ) -> Option<u64> {
        self.clear();
        list.iter().try_fold(0, |total, sge| {
            let len = (limit - total).min(sge.length.into());
            self.add(domain, sge.lkey, sge.addr, len, rights).map(|()| total + len)
        })
    }

    /// Becomes one range. An empty range needs no valid key.
    #[inline]
    pub fn set_range(
        &mut self,
        domain: Domain,
        key: u32,
        addr: u64,
        len: u64,
        rights: u32,
    ) -> Option<()> {
        self.clear();
        self.add(domain, key, addr, len, rights)
    }

    #[inline]
    fn add(&mut self, domain: Domain, key: u32, addr: u64, len: u64, rights: u32) -> Option<()> {
        if len == 0 {
            return Some(());
        }
        let (region, mut offset) = domain.true_region(key, addr, len, rights)?;
        let (node, end) = (domain.node, offset + len);
        let first = region.first_extent.load(Relaxed) as usize;
        let count = region.extent_count.load(Relaxed) as usize;
        let extents = node.segment.extents.get(first..first + count)?;
        let mut index = extents.partition_point(|extent| extent.end.load(Relaxed) <= offset);
        let mut start = index.checked_sub(1).map_or(0, |before| extents[before].end.load(Relaxed));
        while offset < end {
            let extent = extents.get(index)?;
            let (within, stop) = (offset.checked_sub(start)?, extent.end.load(Relaxed).min(end));
            let len = stop.checked_sub(offset)? as usize;
            let address = if node.is_local() {
                extent.host.load(Relaxed) + within
            } else {
                let writes = rights & !access::REMOTE_READ != 0;
                node.map_extent(extent, within, len, writes, &mut self.files)?
            };
            self.pieces.push(Span::at(address, len));
            (start, offset, index) = (stop, stop, index + 1);
        }
        Some(())
    }

    /// Copies as much of `source` as fits, in order.
    #[inline]
    pub fn fill_from(&self, source: &[Span]) {
        fill(&self.pieces, source);
    }

    /// Replaces the word that this buffer is with what `change` makes of it, atomically, and
    /// returns the old value. `None` if the buffer is not one aligned word.
    pub fn update_word(&self, change: impl FnMut(u64) -> Option<u64>) -> Option<u64> {
        let [Span { start, len: 8 }] = self.pieces[..] else { return None };
        start.addr().is_multiple_of(8).then(|| {
            // SAFETY: the span is valid and writable as in `Span::fill_from`, and aligned.
            let word = unsafe { AtomicU64::from_ptr(start.cast()) };
            word.fetch_update(SeqCst, SeqCst, change).unwrap_or_else(|unchanged| unchanged)
        })
    }
}

/// The bytes that a request sends.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    One(Span),
    /// With their total length.
    Many(&'a Spans, u32),
}

impl Payload<'_> {
    #[inline(always)]
    pub fn len(self) -> u32 {
        match self {
            Self::One(span) => span.len as u32,
            Self::Many(_, len) => len,
        }
    }

    #[inline(always)]
    fn fill(self, targets: &[Span]) {
        match self {
            Self::One(span) => fill(targets, &[span]),
            Self::Many(spans, _) => fill(targets, &spans.pieces),
        }
    }

    #[inline(always)]
    pub fn copy_to(self, target: &Spans) {
        self.fill(&target.pieces);
    }

    /// Copies `header` and then the payload.
    pub fn copy_behind(self, header: &[u8], target: &Spans) {
        let sources = match &self {
            Self::One(span) => std::slice::from_ref(span),
            Self::Many(spans, _) => &spans.pieces[..],
        };
        fill_piecewise(&target.pieces, Span::of(header), sources);
    }

    #[inline(always)]
    pub fn copy_out(self, bytes: &mut [u8]) {
        self.fill(&[Span { start: bytes.as_mut_ptr(), len: bytes.len() }]);
    }
}

#[inline]
fn fill(targets: &[Span], sources: &[Span]) {
    if let ([target], [source]) = (targets, sources) {
        return target.fill_from(*source);
    }
    fill_piecewise(targets, Span::of(&[]), sources);
}

fn fill_piecewise(targets: &[Span], mut source: Span, further: &[Span]) {
    let mut sources = further.iter().copied();
    for mut target in targets.iter().copied() {
        while target.len > 0 {
            if source.len == 0 {
                let Some(next) = sources.next() else { return };
                source = next;
            }
            let len = target.len.min(source.len);
            target.split_off_front(len).fill_from(source.split_off_front(len));
        }
    }
}
