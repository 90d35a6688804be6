//! Translates keys and IOVAs to *spans* of host memory, and copies between spans. Every payload
//! byte that the host moves is copied here or in `copying`.
//!
//! A guest may change the bytes at any time, so a span holds a raw pointer and never a reference.
//! It still borrows what it came from: a slice, a table of keys, a `Spans` or a segment.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use verbring_abi::entry::Head;
use verbring_abi::verbs::{access, ibv_sge};
use zerocopy::{FromBytes, IntoBytes};

use crate::adapter::Adapter;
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

/// The result of a lookup that may have to map a peer's memory.
pub type Lookup<T = ()> = Result<T, Miss>;

/// A region or window, and an offset in it.
type Place<'a> = (&'a RegionRecord, u64);

/// The context of a key lookup: the adapter, the protection domain and the queue pair.
#[derive(Clone, Copy)]
pub struct Domain<'a> {
    pub node: &'a Node,
    pub pd: u32,
    pub qp: u32,
}

/// An adapter's table of keys. Other modules get only that of an adapter in this process, whose
/// host addresses mean something here.
#[derive(Clone, Copy)]
pub struct Regions<'a>(&'a [RegionRecord; MAX_MR as usize]);

impl Adapter {
    #[inline(always)]
    pub fn regions(&self) -> Regions<'_> {
        Regions(&self.node.segment.regions)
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
    #[inline(always)]
    pub fn contiguous<const WRITABLE: bool>(
        self,
        pd: u32,
        key: u32,
        rights: u32,
    ) -> Option<Contiguous<'a, WRITABLE>> {
        // Every caller's `rights` is a constant, so this compiles to nothing.
        assert!(!WRITABLE || rights & (access::LOCAL_WRITE | access::REMOTE_WRITE) != 0);
        let record = self.find(pd, key, rights)?;
        let iova = record.iova.load(Relaxed);
        let len = record.len.load(Relaxed);
        let host = record.host.load(Relaxed);
        (host != 0).then_some(Contiguous { iova, len, host, table: PhantomData })
    }
}

/// A memory region that is contiguous in host memory.
#[derive(Clone, Copy)]
pub struct Contiguous<'a, const WRITABLE: bool> {
    iova: u64,
    len: u64,
    host: u64,
    table: PhantomData<Regions<'a>>,
}

impl<'a, const WRITABLE: bool> Contiguous<'a, WRITABLE> {
    #[inline(always)]
    pub fn span(self, addr: u64, len: u32) -> Option<Span<'a, WRITABLE>> {
        let offset = addr.wrapping_sub(self.iova);
        if offset.checked_add(len.into())? > self.len {
            return None;
        }
        let start = ptr::with_exposed_provenance_mut((self.host + offset) as usize);
        // SAFETY: the range lies in a region of this process, which keeps its extents mapped until
        // it is deregistered. Only writable mappings are given a write right.
        //
        // No lifetime can say how long a region stays registered. The rule is that a key is looked
        // up, and its memory used, under one hold of the queue pair's requester or responder lock,
        // after `note_copying`. Deregistration waits for those locks.
        Some(unsafe { Span::from_raw(start, len as usize) })
    }
}

impl<'a> Domain<'a> {
    /// The region or window that grants `rights` to the range, and the range's offset in it.
    #[inline(always)]
    pub fn region(self, key: u32, addr: u64, len: u64, rights: u32) -> Option<Place<'a>> {
        let record = Regions(&self.node.segment.regions).find(self.pd, key, rights)?;
        let offset = addr.wrapping_sub(record.iova.load(Relaxed));
        (offset.checked_add(len)? <= record.len.load(Relaxed)).then_some((record, offset))
    }

    /// Like `Domain::region`, but resolves a memory window to the region that it is bound to. A
    /// window's key is valid only for remote access.
    #[inline]
    fn true_region(self, key: u32, addr: u64, len: u64, rights: u32) -> Option<Place<'a>> {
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
    pub fn contiguous<const WRITABLE: bool>(
        self,
        key: u32,
        addr: u64,
        len: u32,
        rights: u32,
    ) -> Option<Span<'a, WRITABLE>> {
        let region = Regions(&self.node.segment.regions).contiguous(self.pd, key, rights);
        region.filter(|_| self.node.is_local())?.span(addr, len)
    }
}

/// Bytes that may be read for `'a`, and also written if the span is a [`Target`].
#[derive(Clone, Copy)]
pub struct Span<'a, const WRITABLE: bool = false> {
    start: *mut u8,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

/// A span that may be written. None can be made from a shared slice.
pub type Target<'a> = Span<'a, true>;

impl<const WRITABLE: bool> Span<'_, WRITABLE> {
    /// # Safety
    ///
    /// The range must be readable, and for a `Target` writable, whenever the span is used. Others
    /// may change its bytes meanwhile.
    #[inline(always)]
    pub const unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// `len` must be at most the span's own.
    fn split_off_front(&mut self, len: usize) -> Self {
        let front = Self { len, ..*self };
        self.start = self.start.wrapping_add(len);
        self.len -= len;
        front
    }
}

impl<'a> Span<'a> {
    #[inline(always)]
    pub const fn of(bytes: &'a [u8]) -> Self {
        // SAFETY: the slice stays borrowed, and the span is not a `Target`.
        unsafe { Self::from_raw(bytes.as_ptr().cast_mut(), bytes.len()) }
    }

    /// Removes a `T` from the front, and returns a copy of it.
    pub fn take<T: FromBytes + IntoBytes>(&mut self) -> Option<T> {
        if self.len < size_of::<T>() {
            return None;
        }
        let mut value = T::new_zeroed();
        Target::of_mut(value.as_mut_bytes()).fill_from(self.split_off_front(size_of::<T>()));
        Some(value)
    }
}

impl<'a> Target<'a> {
    #[inline(always)]
    pub fn of_mut(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the slice stays borrowed, and exclusively.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Copies as much of `source` as fits. The last byte is stored last, because programs poll it
    /// to see that an RDMA write has arrived.
    #[inline(always)]
    pub fn fill_from(self, source: Span) {
        let len = self.len.min(source.len);
        // SAFETY: both spans are valid for `len` bytes, and a `Target` is writable. The 8-byte
        // store is checked for alignment.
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
    /// Their lifetime is erased, so they leave this module only as borrowed from `self`.
    pieces: Vec<Span<'static>>,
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
    ) -> Lookup<u64> {
        self.clear();
        list.iter().try_fold(0, |total, sge| {
            let len = (limit - total).min(sge.length.into());
            self.add(domain, sge.lkey, sge.addr, len, rights).map(|()| total + len)
        })
    }

    /// Sets the buffer to `len` bytes at the rkey and remote address in `head`. An empty range
    /// needs no valid key.
    #[inline]
    pub fn set_range(&mut self, domain: Domain, head: Head, len: u32, rights: u32) -> Lookup {
        self.clear();
        self.add(domain, head.rkey, head.remote_addr, len.into(), rights)
    }

    #[inline]
    fn add(&mut self, domain: Domain, key: u32, addr: u64, len: u64, rights: u32) -> Lookup {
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
            let first_byte = ptr::with_exposed_provenance_mut(address as usize);
            // SAFETY: `files` keeps a peer's memory mapped until `release`, which drops the pieces
            // too. Our own stays mapped by the rule in `Contiguous::span`.
            self.pieces.push(unsafe { Span::from_raw(first_byte, len) });
            self.may_shrink |= may_shrink;
            start = stop;
            offset = stop;
            index += 1;
        }
        Ok(())
    }

    /// The pieces, for writing. The last lookup must have asked for a write right.
    #[inline(always)]
    fn targets(&self) -> impl Iterator<Item = Target<'_>> {
        // SAFETY: `add` made each piece from registered memory, never from a shared slice. Only
        // writable mappings are given a write right.
        self.pieces.iter().map(|piece| unsafe { Target::from_raw(piece.start, piece.len) })
    }

    /// Atomically applies `change` to the 8-byte word that the buffer covers, and returns the old
    /// value. Returns `None` if the buffer is not exactly one aligned word.
    pub fn update_word(
        &self,
        claim: Option<&Claim>,
        change: impl Fn(u64) -> Option<u64>,
    ) -> Option<Result<u64, Fault>> {
        let word = self.targets().next().filter(|word| self.pieces.len() == 1 && word.len == 8)?;
        let copier = Copier { claim, may_shrink: self.may_shrink };
        // SAFETY: the word is 8 bytes long, and aligned.
        word.start.addr().is_multiple_of(8).then(|| unsafe { copier.update(word, change) })
    }
}

/// The bytes that a request sends.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    /// One span in this process, and not in a file that may shrink, so a plain copy is safe.
    One(Span<'a>),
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
    fn parts(&self) -> (&[Span<'_>], bool) {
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
        match (target.pieces.len(), target.targets().next(), sources) {
            (1, Some(only), [source]) => copier.copy(only, *source),
            _ => fill_piecewise(copier, target.targets(), Span::of(&[]), sources),
        }
    }

    /// Copies `header` and then the payload.
    pub fn copy_behind(self, header: &[u8], target: &Spans) -> Result<(), Fault> {
        let (sources, may_shrink) = self.parts();
        let copier = Copier { claim: None, may_shrink: may_shrink || target.may_shrink };
        fill_piecewise(copier, target.targets(), Span::of(header), sources)
    }

    #[inline(always)]
    pub fn copy_into(self, target: Target) -> Result<(), Fault> {
        if let Self::One(source) = self {
            target.fill_from(source);
            return Ok(());
        }
        let (sources, may_shrink) = self.parts();
        fill_piecewise(Copier { claim: None, may_shrink }, [target], Span::of(&[]), sources)
    }
}

fn fill_piecewise<'a>(
    copier: Copier,
    targets: impl IntoIterator<Item = Target<'a>>,
    mut source: Span<'a>,
    further: &[Span<'a>],
) -> Result<(), Fault> {
    let mut sources = further.iter().copied();
    for mut target in targets {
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
