//! Memory registration. A key is an index into the segment's region table, followed by a low byte
//! that changes when the index is reused. So a lookup takes one array access and a comparison, for
//! this adapter and its peers alike.

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use rangemap::RangeSet;
use verbring_abi::Errno;
use verbring_abi::verbs::access;
use verbring_host::hca::{Extent, Mr, Pd};

use crate::adapter::Adapter;
use crate::attributes::MAX_MR;
use crate::fabric::segment::{ExtentRecord, MAX_EXTENTS};
use crate::numbers::{Number, Numbers, refuse};

pub struct KeyTable {
    pub numbers: Numbers,
    free_extents: RangeSet<u32>,
    warned: bool,
}

impl KeyTable {
    pub fn new() -> Self {
        let free_extents = std::iter::once(0..MAX_EXTENTS).collect();
        let mut numbers = Numbers::below("keys", MAX_MR);
        // Never use index zero. A bind can set a window's low byte to zero, which would give the
        // key zero, and that marks a free record.
        let _ = numbers.take();
        Self { numbers, free_extents, warned: false }
    }

    fn take_extents(&mut self, extents: usize) -> Result<Range<u32>, Errno> {
        // An empty region takes one record too, because a `RangeSet` cannot hold an empty range.
        let count = extents.max(1);
        let free = self.free_extents.iter().find(|free| free.len() >= count);
        let start = free.ok_or_else(|| refuse("extents", MAX_EXTENTS, &mut self.warned))?.start;
        self.free_extents.remove(start..start + count as u32);
        Ok(start..start + count as u32)
    }
}

pub fn key(number: Number) -> u32 {
    number.index << 8 | number.generation & 0xff
}

impl Adapter {
    /// Invalidates the key at `index`. Copies that began with it may still be under way.
    pub fn revoke(&self, index: u32) {
        self.node.segment.regions[index as usize].key.store(0, Relaxed);
        // Pairs with the fence in `Claim::take`: a peer either sees the key gone, or its claim is
        // seen and waited for.
        fence(SeqCst);
    }
}

pub struct Region {
    adapter: Arc<Adapter>,
    number: Number,
    /// Absent only before the first registration.
    backing: Option<(Range<u32>, Vec<Extent>)>,
}

/// The rights that `flags` ask for, if they make sense.
fn rights(flags: u32) -> Result<u32, Errno> {
    const REMOTE_WRITES: u32 = access::REMOTE_WRITE | access::REMOTE_ATOMIC;
    const RIGHTS: u32 = access::LOCAL_WRITE | access::REMOTE_READ | REMOTE_WRITES | access::MW_BIND;
    const HINTS: u32 = access::HUGETLB | access::OPTIONAL_RANGE;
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
    record.may_shrink.store(extent.may_shrink().into(), Relaxed);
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
    /// Reserves a key, which is valid once [`Region::register`] has succeeded.
    pub fn new(adapter: &Arc<Adapter>) -> Result<Self, Errno> {
        let number = adapter.keys.lock().numbers.take()?;
        Ok(Self { adapter: adapter.clone(), number, backing: None })
    }

    /// Revokes the key, and returns once no copy uses the region's memory any more.
    fn withdraw(&mut self) {
        if let Some((places, _extents)) = self.backing.take() {
            self.adapter.revoke(self.number.index);
            self.adapter.wait_out_copies();
            self.adapter.keys.lock().free_extents.insert(places);
        }
    }

    pub fn register(
        &mut self,
        pd: u32,
        iova: u64,
        extents: &[Extent],
        flags: u32,
    ) -> Result<(), Errno> {
        let rights = rights(flags)?;
        if rights & access::LOCAL_WRITE != 0 && !extents.iter().all(Extent::is_writable) {
            return Err(Errno::EFAULT);
        }
        let extents: Vec<Extent> = extents.iter().filter(|part| part.size() > 0).cloned().collect();
        let end = extents.iter().try_fold(iova, |end, part| end.checked_add(part.size() as u64));
        let len = end.ok_or(Errno::EINVAL)? - iova;
        let places = self.adapter.keys.lock().take_extents(extents.len())?;
        self.withdraw();
        let segment = &self.adapter.node.segment;

        let mut end = 0;
        for (place, extent) in places.clone().zip(&extents) {
            end += extent.size() as u64;
            describe(&segment.extents[place as usize], extent, end);
        }
        let record = &segment.regions[self.number.index as usize];
        record.pd.store(pd, Relaxed);
        record.rights.store(rights, Relaxed);
        record.iova.store(iova, Relaxed);
        record.len.store(len, Relaxed);
        record.first_extent.store(places.start, Relaxed);
        record.extent_count.store(extents.len() as u32, Relaxed);
        let contiguous = match &extents[..] {
            [only] if !only.may_shrink() => only.as_ptr() as u64,
            _ => 0,
        };
        record.host.store(contiguous, Relaxed);
        record.parent.store(0, Relaxed);
        // Pairs with the acquire in `Regions::find`, which must not see a half-written record.
        record.key.store(key(self.number), Release);
        self.backing = Some((places, extents));
        Ok(())
    }

    fn check_unbound(&self) -> Result<(), Errno> {
        let bound = self.adapter.windows.lock().are_bound_to(self.lkey());
        if bound { Err(Errno::EBUSY) } else { Ok(()) }
    }
}

impl Mr for Region {
    fn lkey(&self) -> u32 {
        key(self.number)
    }

    fn rkey(&self) -> u32 {
        self.lkey()
    }

    fn release(&mut self) -> Result<(), Errno> {
        self.check_unbound()
    }

    fn reregister(
        &mut self,
        pd: &Arc<dyn Pd>,
        iova: u64,
        extents: &[Extent],
        access: u32,
    ) -> Result<(), Errno> {
        self.check_unbound()?;
        self.register(self.adapter.pd_number(pd)?, iova, extents, access)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.withdraw();
        self.adapter.keys.lock().numbers.give_back(self.number);
    }
}
