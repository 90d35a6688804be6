//! Translates keys and IOVAs to *spans* of host memory, and copies between spans. Every payload
//! byte that the host moves is copied here or in `copying`.
//!
//! A span is valid from its lookup until its user releases the queue pair's lock or, for a peer's
//! memory, its `Claim`. Deregistration waits for both. A guest may change the bytes at any time,
//! so spans are raw pointers and never references.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use verbring_abi::verbs::{access, ibv_sge};
use zerocopy::{FromBytes, IntoBytes};

use crate::attributes::MAX_MR;
use crate::copying::{Copier, Fault};
use crate::fabric::segment::RegionRecord;
use crate::fabric::{Claim, Node, PeerFile};

/// Why a lookup failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// The key is invalid, or does not grant this access to the range.
    Denied,
    /// The key grants the access, but to memory of a peer that this process can never map.
    Private,
    /// A peer's memory cannot be mapped just now.
    Shortage,
}

/// The context of a key lookup: the adapter, the protection domain and the queue pair.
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
        // Pairs with the release store of the key in `Region::register` and `change_window`, so a
        // matching key means that the record's other fields are complete.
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
        let iova = record.iova.load(Relaxed);
        let len = record.len.load(Relaxed);
        let host = record.host.load(Relaxed);
        (host != 0).then_some(Contiguous { iova, len, host })
    }
}

/// A memory region that is contiguous in host memory. It stays valid for as long as a span would.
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

    /// Like `Domain::region`, but resolves a memory window to the region that it is bound to. A
    /// window's key is valid only for remote access.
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
    pub start: *mut u8,
    pub len: usize,
}

impl Span {
    #[inline(always)]
    fn at(address: u64, len: usize) -> Self {
        Self { start: ptr::with_exposed_provenance_mut(address as usize), len }
    }

    /// A span over host memory. Use it only as a source, and only while `bytes` stays borrowed.
    #[inline(always)]
    pub const fn of(bytes: &[u8]) -> Self {
        Self { start: bytes.as_ptr().cast_mut(), len: bytes.len() }
    }

    /// Removes a `T` from the front, and returns a copy of it.
    pub fn take<T: FromBytes + IntoBytes>(&mut self) -> Option<T> {
        let mut value = T::new_zeroed();
        let len = size_of::<T>();
        let source = (len <= self.len).then(|| self.split_off_front(len))?;
        Self { start: value.as_mut_bytes().as_mut_ptr(), len }.fill_from(source);
        Some(value)
    }

    /// Writes `bytes` at the start of the span, which must have room, and advances past them.
    pub fn put(&mut self, bytes: &[u8]) {
        self.split_off_front(bytes.len()).fill_from(Self::of(bytes));
    }

    fn split_off_front(&mut self, len: usize) -> Self {
        let front = Self { len, ..*self };
        (self.start, self.len) = (self.start.wrapping_add(len), self.len - len);
        front
    }

    /// Copies as much of `source` as fits. The last byte is stored last, because programs poll it
    /// to see that an RDMA write has arrived.
    #[inline(always)]
    pub fn fill_from(self, source: Self) {
        let len = self.len.min(source.len);
        // SAFETY: both spans are valid for `len` bytes, by the rule in the module's comment. The
        // target is writable: it is a buffer or inbox of the host's, or was looked up with a write
        // right, which only writable mappings are given. The 8-byte store is checked for alignment.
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

/// A buffer made of any number of spans. It is reused, so that a work request allocates nothing.
#[derive(Default)]
pub struct Spans {
    pieces: Vec<Span>,
    may_shrink: bool,
    /// Keeps mapped the peer's files that the current pieces lie in, and those of earlier pieces.
    files: Vec<Arc<PeerFile>>,
}

// SAFETY: the raw pointers point to shared memory that is not tied to any thread.
unsafe impl Send for Spans {}

impl Spans {
    #[inline]
    fn clear(&mut self) {
        self.pieces.clear();
        self.may_shrink = false;
    }

    /// Drops the references to a peer's files, so that they do not stay mapped after it has died.
    #[inline]
    pub fn release(&mut self) {
        self.clear();
        self.files.clear();
    }

    /// Sets the buffer to the SGEs in `list`, cut off after `limit` bytes, and returns its length.
    /// Each lkey must grant `rights`.
    #[inline]
    pub fn set_list(
        &mut self,
        domain: Domain,
        list: &[ibv_sge],
        limit: u64,
        rights: u32,
    ) -> Result<u64, Miss> {
        self.clear();
        list.iter().try_fold(0, |total, sge| {
            let len = (limit - total).min(sge.length.into());
            self.add(domain, sge.lkey, sge.addr, len, rights).map(|()| total + len)
        })
    }

    /// Sets the buffer to one range of a key. An empty range needs no valid key.
    #[inline]
    pub fn set_range(
        &mut self,
        domain: Domain,
        key: u32,
        addr: u64,
        len: u64,
        rights: u32,
    ) -> Result<(), Miss> {
        self.clear();
        self.add(domain, key, addr, len, rights)
    }

    #[inline]
    fn add(
        &mut self,
        domain: Domain,
        key: u32,
        addr: u64,
        len: u64,
        rights: u32,
    ) -> Result<(), Miss> {
        use Miss::Denied;
        if len == 0 {
            return Ok(());
        }
        let (region, mut offset) = domain.true_region(key, addr, len, rights).ok_or(Denied)?;
        let node = domain.node;
        let end = offset + len;
        let first = region.first_extent.load(Relaxed) as usize;
        let count = region.extent_count.load(Relaxed) as usize;
        let extents = node.segment.extents.get(first..first + count).ok_or(Denied)?;
        let mut index = extents.partition_point(|extent| extent.end.load(Relaxed) <= offset);
        let mut start = index.checked_sub(1).map_or(0, |before| extents[before].end.load(Relaxed));
        while offset < end {
            let extent = extents.get(index).ok_or(Denied)?;
            let within = offset.checked_sub(start).ok_or(Denied)?;
            let stop = extent.end.load(Relaxed).min(end);
            let len = stop.checked_sub(offset).ok_or(Denied)? as usize;
            let (address, may_shrink) = if node.is_local() {
                (extent.host.load(Relaxed) + within, extent.may_shrink.load(Relaxed) != 0)
            } else {
                let writes = rights & !access::REMOTE_READ != 0;
                node.map_extent(extent, within, len, writes, &mut self.files)?
            };
            self.pieces.push(Span::at(address, len));
            self.may_shrink |= may_shrink;
            (start, offset, index) = (stop, stop, index + 1);
        }
        Ok(())
    }

    /// Atomically applies `change` to the 8-byte word that the buffer covers, and returns the old
    /// value. Returns `None` if the buffer is not exactly one aligned word.
    pub fn update_word(
        &self,
        claim: Option<&Claim>,
        change: impl Fn(u64) -> Option<u64>,
    ) -> Option<Result<u64, Fault>> {
        let [word @ Span { start, len: 8 }] = self.pieces[..] else { return None };
        let copier = Copier { claim, may_shrink: self.may_shrink };
        start.addr().is_multiple_of(8).then(|| copier.update(word, change))
    }
}

/// The bytes that a request sends.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    /// One span in this process, and not in a file that may shrink, so a plain copy is safe.
    One(Span),
    /// Any number of spans, and their total length.
    Many(&'a Spans, u32),
}

impl Payload<'_> {
    pub const EMPTY: Self = Self::One(Span::of(&[]));

    #[inline(always)]
    pub fn len(self) -> u32 {
        match self {
            Self::One(span) => span.len as u32,
            Self::Many(_, len) => len,
        }
    }

    #[inline(always)]
    fn parts(&self) -> (&[Span], bool) {
        match self {
            Self::One(span) => (std::slice::from_ref(span), false),
            Self::Many(spans, _) => (&spans.pieces, spans.may_shrink),
        }
    }

    /// Copies as much as fits, in order. If either side is a peer's memory, `claim` must cover it.
    #[inline(always)]
    pub fn copy_to(self, target: &Spans, claim: Option<&Claim>) -> Result<(), Fault> {
        let (sources, may_shrink) = self.parts();
        let copier = Copier { claim, may_shrink: may_shrink || target.may_shrink };
        match (&target.pieces[..], sources) {
            ([target], [source]) => copier.copy(*target, *source),
            (targets, _) => fill_piecewise(copier, targets, Span::of(&[]), sources),
        }
    }

    /// Copies `header` and then the payload.
    pub fn copy_behind(self, header: &[u8], target: &Spans) -> Result<(), Fault> {
        let (sources, may_shrink) = self.parts();
        let copier = Copier { claim: None, may_shrink: may_shrink || target.may_shrink };
        fill_piecewise(copier, &target.pieces, Span::of(header), sources)
    }

    #[inline(always)]
    pub fn copy_out(self, bytes: &mut [u8]) -> Result<(), Fault> {
        self.copy_into(Span { start: bytes.as_mut_ptr(), len: bytes.len() })
    }

    #[inline(always)]
    pub fn copy_into(self, target: Span) -> Result<(), Fault> {
        if let Self::One(source) = self {
            target.fill_from(source);
            return Ok(());
        }
        let (sources, may_shrink) = self.parts();
        fill_piecewise(Copier { claim: None, may_shrink }, &[target], Span::of(&[]), sources)
    }
}

fn fill_piecewise(
    copier: Copier,
    targets: &[Span],
    mut source: Span,
    further: &[Span],
) -> Result<(), Fault> {
    let mut sources = further.iter().copied();
    for mut target in targets.iter().copied() {
        while target.len > 0 {
            if source.len == 0 {
                let Some(next) = sources.next() else { return Ok(()) };
                source = next;
            }
            let len = target.len.min(source.len);
            copier.copy(target.split_off_front(len), source.split_off_front(len))?;
        }
    }
    Ok(())
}
