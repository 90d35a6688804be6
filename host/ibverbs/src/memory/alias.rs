//! One contiguous range of host addresses for a buffer, which is all that an adapter registers.

use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{MapFlags, ProtFlags, mmap};
use verbring_abi::Errno;
use verbring_host::hca::Extent;
use vm_memory::MmapRegion;

const PAGE: usize = 4 << 10;
/// Half of what Linux usually allows a process. With none left, the host could not allocate.
const MOST_MAPPINGS: usize = 1 << 15;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// A share of [`MOST_MAPPINGS`].
struct Mappings(usize);

impl Mappings {
    fn take(count: usize) -> Result<Self, Errno> {
        let more = |used: usize| Some(used + count).filter(|total| *total <= MOST_MAPPINGS);
        MAPPINGS
            .fetch_update(Relaxed, Relaxed, more)
            .map(|_| Self(count))
            .map_err(|_| Errno::ENOMEM)
    }
}

impl Drop for Mappings {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(self.0, Relaxed);
    }
}

/// Says something once, since a guest can cause it at will.
macro_rules! warn_once {
    ($text:literal) => {{
        static SAID: Once = Once::new();
        SAID.call_once(|| tracing::warn!($text));
    }};
}

/// Keeps its bytes mapped.
pub struct Contiguous {
    start: usize,
    pub len: usize,
    _extents: Vec<Extent>,
    _alias: Option<(MmapRegion, Mappings)>,
}

impl Contiguous {
    /// The extents where they are if they adjoin, and otherwise mapped once more, side by side.
    pub fn new(extents: &[Extent]) -> Result<Self, Errno> {
        let len = extents.iter().map(Extent::size).sum();
        let first = extents.first().map_or(null_mut(), Extent::as_ptr);
        let end = |extent: &Extent| extent.as_ptr().addr() + extent.size();
        let pairs = || extents.iter().zip(extents.iter().skip(1));
        if pairs().all(|(one, next)| end(one) == next.as_ptr().addr()) {
            let start = first.expose_provenance();
            return Ok(Self { start, len, _extents: extents.to_vec(), _alias: None });
        }
        if !pairs().all(|(one, next)| (end(one) | next.as_ptr().addr()).is_multiple_of(PAGE)) {
            warn_once!("a real adapter cannot register a buffer that is split within a page");
            return Err(Errno::EINVAL);
        }
        let (lead, mappings) = (first.addr() % PAGE, Mappings::take(extents.len())?);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let alias = MmapRegion::build(None, (lead + len).next_multiple_of(PAGE), 0, flags);
        let alias = alias.map_err(|_| Errno::ENOMEM)?;
        let mut place = alias.as_ptr();
        for extent in extents {
            // SAFETY: the extents' pages add up to the alias, which nothing else uses.
            place = unsafe { map_again(extent, place) }?;
        }
        let start = alias.as_ptr().expose_provenance() + lead;
        Ok(Self { start, len, _extents: Vec::new(), _alias: Some((alias, mappings)) })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }
}

/// Maps the pages of `extent` at `place`, and returns where they end.
///
/// # Safety
///
/// Whatever is mapped there must be the caller's to replace.
unsafe fn map_again(extent: &Extent, place: *mut u8) -> Result<*mut u8, Errno> {
    let Some(file) = extent.shared_file() else {
        warn_once!(
            "a real adapter can register a scattered buffer only if guest memory is a shared file"
        );
        return Err(Errno::EOPNOTSUPP);
    };
    let lead = extent.as_ptr().addr() % PAGE;
    let (len, offset) = ((lead + extent.size()).next_multiple_of(PAGE), file.start() - lead as u64);
    let write = if extent.is_writable() { ProtFlags::WRITE } else { ProtFlags::empty() };
    let (rights, flags) = (ProtFlags::READ | write, MapFlags::SHARED | MapFlags::FIXED);
    // SAFETY: the caller's promise.
    let mapped = unsafe { mmap(place.cast(), len, rights, flags, file.file(), offset) };
    mapped.map(|_| place.wrapping_add(len)).map_err(|error| Errno(error.raw_os_error()))
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;
    use std::sync::Arc;

    use rustix::fs::{MemfdFlags, memfd_create};
    use vm_memory::FileOffset;

    use super::*;

    fn join(mapping: &Arc<MmapRegion>, parts: &[(usize, usize)]) -> Result<Contiguous, Errno> {
        let extent = |&(offset, size)| Extent::new(mapping.clone(), offset, size).unwrap();
        Contiguous::new(&Vec::from_iter(parts.iter().map(extent)))
    }

    #[test]
    fn scattered_pages_of_a_file_are_joined_without_a_copy() {
        let file = Arc::new(File::from(memfd_create("pages", MemfdFlags::CLOEXEC).unwrap()));
        file.set_len(4 * PAGE as u64).unwrap();
        let ram = MmapRegion::from_file(FileOffset::from_arc(file.clone(), 0), 4 * PAGE);
        let ram = Arc::new(ram.unwrap());
        let joined = join(&ram, &[(4 * PAGE - 2, 2), (0, PAGE), (2 * PAGE, 1)]).unwrap();
        let content = Vec::from_iter((0..4 * PAGE).map(|index| (index % 251) as u8));
        file.write_all_at(&content, 0).unwrap();
        // SAFETY: `joined` keeps these bytes mapped, and nothing writes them any more.
        let found = unsafe { std::slice::from_raw_parts(joined.as_ptr(), joined.len) };
        let parts = [&content[4 * PAGE - 2..], &content[..PAGE], &content[2 * PAGE..][..1]];
        assert_eq!(found, parts.concat());
        assert_eq!(join(&ram, &[(0, 100), (PAGE, 1)]).err(), Some(Errno::EINVAL));
        assert_eq!(join(&ram, &vec![(0, PAGE); MOST_MAPPINGS + 1]).err(), Some(Errno::ENOMEM));
    }

    #[test]
    fn private_memory_serves_only_where_it_adjoins() {
        let ram = Arc::new(MmapRegion::new(4 * PAGE).unwrap());
        let joined = join(&ram, &[(5, 10), (15, PAGE)]).unwrap();
        assert_eq!((joined.as_ptr(), joined.len), (ram.as_ptr().wrapping_add(5), PAGE + 10));
        assert_eq!(join(&ram, &[(PAGE, PAGE), (0, 1)]).err(), Some(Errno::EOPNOTSUPP));
    }
}
