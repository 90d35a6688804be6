//! Memory registration. A key is a place in the published table and a changing low byte, so
//! looking one up is an index and a comparison, for this adapter and its peers alike.

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use rangemap::RangeSet;
use verbring_abi::Errno;
use verbring_abi::verbs::access;
use verbring_host::hca::{Extent, Mr};

use crate::adapter::Adapter;
use crate::attributes::MAX_MR;
use crate::fabric::segment::{ExtentRecord, MAX_EXTENTS};
use crate::numbers::{Number, Numbers};

pub struct KeyTable {
    numbers: Numbers,
    free_extents: RangeSet<u32>,
}

impl KeyTable {
    pub fn new() -> Self {
        let free_extents = std::iter::once(0..MAX_EXTENTS).collect();
        Self { numbers: Numbers::below(MAX_MR), free_extents }
    }

    fn take(&mut self, extents: usize) -> Result<(Number, Range<u32>), Errno> {
        // An empty region takes one too, which keeps the ranges proper.
        let count = extents.max(1);
        let free = self.free_extents.iter().find(|free| free.len() >= count);
        let start = free.ok_or(Errno::ENOMEM)?.start;
        let (number, places) = (self.numbers.take()?, start..start + count as u32);
        self.free_extents.remove(places.clone());
        Ok((number, places))
    }
}

pub struct Region {
    adapter: Arc<Adapter>,
    number: Number,
    places: Range<u32>,
    _extents: Vec<Extent>,
}

/// The rights that `flags` ask for, if they make sense.
fn rights(flags: u32) -> Result<u32, Errno> {
    const REMOTE_WRITES: u32 = access::REMOTE_WRITE | access::REMOTE_ATOMIC;
    const RIGHTS: u32 = access::LOCAL_WRITE | access::REMOTE_READ | REMOTE_WRITES;
    const HINTS: u32 = access::MW_BIND | access::HUGETLB | access::OPTIONAL_RANGE;
    match flags & !(RIGHTS | HINTS) {
        0 if flags & REMOTE_WRITES != 0 && flags & access::LOCAL_WRITE == 0 => Err(Errno::EINVAL),
        0 => Ok(flags & RIGHTS),
        rest if rest & !(access::ZERO_BASED | access::ON_DEMAND) == 0 => Err(Errno::EOPNOTSUPP),
        _ => Err(Errno::EINVAL),
    }
}

fn describe(record: &ExtentRecord, extent: &Extent, end: u64) {
    record.end.store(end, Relaxed);
    record.host.store(extent.as_ptr().expose_provenance() as u64, Relaxed);
    let shared = extent.shared_file();
    let shared = shared.as_ref().and_then(|place| Some((place, place.file().metadata().ok()?)));
    record.fd.store(shared.as_ref().map_or(-1, |(place, _)| place.file().as_raw_fd()), Relaxed);
    if let Some((place, metadata)) = shared {
        record.file_offset.store(place.start(), Relaxed);
        record.device.store(metadata.dev(), Relaxed);
        record.inode.store(metadata.ino(), Relaxed);
    }
}

impl Region {
    pub fn new(
        adapter: &Arc<Adapter>,
        pd: u32,
        iova: u64,
        extents: &[Extent],
        flags: u32,
    ) -> Result<Self, Errno> {
        let rights = rights(flags)?;
        if rights & access::LOCAL_WRITE != 0 && !extents.iter().all(Extent::is_writable) {
            return Err(Errno::EFAULT);
        }
        let extents: Vec<Extent> = extents.iter().filter(|part| part.size() > 0).cloned().collect();
        let end = extents.iter().try_fold(iova, |end, part| end.checked_add(part.size() as u64));
        let len = end.ok_or(Errno::EINVAL)? - iova;
        let (number, places) = adapter.keys.lock().take(extents.len())?;

        let mut end = 0;
        for (place, extent) in places.clone().zip(&extents) {
            end += extent.size() as u64;
            describe(&adapter.node.segment.extents[place as usize], extent, end);
        }
        let record = &adapter.node.segment.regions[number.index as usize];
        record.pd.store(pd, Relaxed);
        record.rights.store(rights, Relaxed);
        record.iova.store(iova, Relaxed);
        record.len.store(len, Relaxed);
        record.first_extent.store(places.start, Relaxed);
        record.extent_count.store(extents.len() as u32, Relaxed);
        let contiguous = if let [only] = &extents[..] { only.as_ptr() as u64 } else { 0 };
        record.host.store(contiguous, Relaxed);

        let region = Self { adapter: adapter.clone(), number, places, _extents: extents };
        // Pairs with the acquire in `Spans::add`, which would otherwise meet a half-written record.
        record.key.store(region.lkey(), Release);
        Ok(region)
    }
}

impl Mr for Region {
    /// Never zero, which marks a free record.
    fn lkey(&self) -> u32 {
        self.number.index << 8 | (self.number.generation % 255 + 1)
    }

    fn rkey(&self) -> u32 {
        self.lkey()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.adapter.node.segment.regions[self.number.index as usize].key.store(0, Relaxed);
        // Pairs with the fence in `Claim::take`: a peer either sees the key gone, or its claim is
        // seen here and waited for.
        fence(SeqCst);
        self.adapter.wait_out_copies();
        let mut keys = self.adapter.keys.lock();
        keys.numbers.give_back(self.number);
        keys.free_extents.insert(self.places.clone());
    }
}
