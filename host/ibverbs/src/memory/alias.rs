//! Finds or makes one contiguous range of host addresses for a guest buffer, because `ibv_reg_mr`
//! takes only that. If the buffer is scattered or at an unsuitable address, its pages are mapped a
//! second time, as an *alias*.

use std::ffi::c_void;
use std::fs::File;
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};

use rustix::fs::fstatfs;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use verbring_abi::Errno;
use verbring_host::hca::Extent;

use crate::providers::Placing;

const PAGE: usize = 4 << 10;
/// The largest page size that a driver may choose based on the host address.
const LARGEST_PAGE: usize = 1 << 31;
/// Nothing is mapped below this, so that the host's null pointers still fault.
const LOWEST_ALIAS: usize = 64 << 10;
/// The most mappings in all aliases: half of Linux's usual `vm.max_map_count`. A process that has
/// used up its mappings cannot allocate memory.
const MOST_MAPPINGS: usize = 1 << 15;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// A reserved range of host addresses, which counts as `mappings` towards `MOST_MAPPINGS`.
struct Reservation {
    start: usize,
    len: usize,
    mappings: usize,
}

impl Reservation {
    /// Reserves `len` bytes at `start` if they are free. If `start` is zero, the kernel chooses the
    /// address.
    fn new(start: usize, len: usize, mappings: usize) -> Result<Self, Errno> {
        let more = |used: usize| Some(used + mappings).filter(|total| *total <= MOST_MAPPINGS);
        MAPPINGS.fetch_update(Relaxed, Relaxed, more).map_err(|_| Errno::ENOMEM)?;
        let mut reservation = Self { start: 0, len: 0, mappings };
        let mut flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        flags.set(MapFlags::FIXED_NOREPLACE, start != 0);
        // SAFETY: without `MAP_FIXED`, the call cannot replace an existing mapping.
        let mapped =
            unsafe { mmap_anonymous(start as *mut c_void, len, ProtFlags::empty(), flags) };
        reservation.start = mapped.map_err(|_| Errno::ENOMEM)?.expose_provenance();
        reservation.len = len;
        Ok(reservation)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: this value owns the range. If the reservation failed, `len` is zero and the call
        // unmaps nothing.
        let _ = unsafe { munmap(with_exposed_provenance_mut(self.start), self.len) };
        MAPPINGS.fetch_sub(self.mappings, Relaxed);
    }
}

/// The whole pages of a shared file that an extent lies in.
struct Pages {
    file: Arc<File>,
    offset: u64,
    len: usize,
    /// The bytes before and after the extent.
    lead: usize,
    tail: usize,
    rights: ProtFlags,
}

impl Pages {
    fn around(extent: &Extent) -> Result<Self, Errno> {
        let place = extent.shared_file().ok_or(Errno::EOPNOTSUPP)?;
        let file = place.arc().clone();
        let system = fstatfs(&file).map_err(|error| Errno(error.raw_os_error()))?;
        let page =
            if system.f_type == libc::HUGETLBFS_MAGIC { system.f_bsize as usize } else { PAGE };
        let lead = place.start() as usize % page;
        let len = (lead + extent.size()).next_multiple_of(page);
        let tail = len - lead - extent.size();
        let mut rights = ProtFlags::READ;
        rights.set(ProtFlags::WRITE, extent.is_writable());
        Ok(Self { file, offset: place.start() - lead as u64, len, lead, tail, rights })
    }
}

/// Logs a warning only once, since a guest can cause it at will.
macro_rules! warn_once {
    ($text:literal) => {{
        static SAID: Once = Once::new();
        SAID.call_once(|| tracing::warn!($text));
    }};
}

/// A contiguous host mapping of a buffer, valid while this value and the buffer's extents live. The
/// kernel pins the pages that it registers, so a region needs the mapping only during registration.
pub struct Contiguous {
    start: usize,
    pub len: usize,
    _alias: Option<Reservation>,
}

/// The first extent's address, if each extent begins where the previous one ends. `address` says
/// which of an extent's addresses to use.
fn start_of(extents: &[Extent], address: impl Fn(&Extent) -> Option<usize>) -> Option<usize> {
    let start = address(extents.first()?)?;
    let mut end = start;
    for extent in extents {
        end = address(extent).filter(|address| *address == end)? + extent.size();
    }
    Some(start)
}

fn in_place(extents: &[Extent]) -> Option<usize> {
    start_of(extents, |extent| Some(extent.as_ptr().expose_provenance()))
}

impl Contiguous {
    fn at(start: usize, extents: &[Extent]) -> Self {
        Self { start, len: extents.iter().map(Extent::size).sum(), _alias: None }
    }

    /// The guest's own mapping of the extents, if it lies in this process at `iova`. The guest can
    /// change that mapping at any time, so pass it only to the kernel and never dereference it.
    pub fn guest_view(extents: &[Extent], iova: u64) -> Option<Self> {
        let start = start_of(extents, |extent| extent.guest_view().map(|address| address as usize));
        start.filter(|start| *start as u64 == iova).map(|start| Self::at(start, extents))
    }

    /// Places the extents at the host address `iova` if possible, and otherwise at an address that
    /// equals it modulo [`LARGEST_PAGE`]. If both fail, it uses their existing address, provided
    /// that `placing` allows it.
    pub fn for_iova(extents: &[Extent], iova: u64, placing: Placing) -> Result<Self, Errno> {
        let iova = iova as usize;
        let in_place = in_place(extents);
        if extents.is_empty() || in_place == Some(iova) {
            return Ok(Self::at(iova, extents));
        }
        if extents[0].as_ptr().addr() % PAGE != iova % PAGE {
            return Err(Errno::EINVAL);
        }
        // If the guest runs in this process's address space, the addresses at `iova` belong to the
        // guest, and the host must not map anything there.
        let is_ours = extents.iter().all(|extent| extent.guest_view().is_none());
        let mut alias = Err(Errno::EOPNOTSUPP);
        if is_ours {
            alias = Self::alias(extents, Some(iova), 0);
        }
        if alias.is_err() && placing != Placing::Equal {
            alias = Self::alias(extents, None, iova);
        }
        let fits = |start: &usize| match placing {
            Placing::Anywhere => true,
            Placing::Congruent => (start ^ iova).is_multiple_of(LARGEST_PAGE),
            Placing::Equal => false,
        };
        match (alias, in_place.filter(fits)) {
            (Ok(alias), _) => Ok(alias),
            (Err(_), Some(start)) => Ok(Self::at(start, extents)),
            (Err(_), None) if placing == Placing::Equal => {
                warn_once!(
                    "this adapter needs a region's IOVA as a host address, and it is not free"
                );
                Err(Errno::EOPNOTSUPP)
            }
            (Err(errno), None) => Err(explained(errno)),
        }
    }

    /// The extents at any address that the host itself may use.
    pub fn anywhere(extents: &[Extent]) -> Result<Self, Errno> {
        if let Some(start) = in_place(extents) {
            return Ok(Self::at(start, extents));
        }
        let near = extents.first().map_or(0, |first| first.as_ptr().addr());
        Self::alias(extents, None, near).map_err(explained)
    }

    /// Maps the extents a second time, side by side. The first byte is at `exact` if that is given,
    /// and otherwise at an address that equals `near` modulo `LARGEST_PAGE`.
    fn alias(extents: &[Extent], exact: Option<usize>, near: usize) -> Result<Self, Errno> {
        let pieces: Vec<Pages> = extents.iter().map(Pages::around).collect::<Result<_, _>>()?;
        if !pieces.array_windows().all(|[one, next]| one.tail == 0 && next.lead == 0) {
            return Err(Errno::EINVAL);
        }
        let lead = pieces.first().map_or(0, |first| first.lead);
        let wanted = exact.unwrap_or(near).wrapping_sub(lead);
        let pages = pieces.iter().map(|piece| piece.len).sum();
        let reservation = match exact {
            Some(_) if wanted < LOWEST_ALIAS => return Err(Errno::ENOMEM),
            Some(_) => Reservation::new(wanted, pages, extents.len())?,
            None => Reservation::new(0, pages + LARGEST_PAGE, extents.len())?,
        };
        let first = reservation.start + wanted.wrapping_sub(reservation.start) % LARGEST_PAGE;
        let mut place = first;
        for piece in pieces {
            let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::NORESERVE;
            let address = with_exposed_provenance_mut(place);
            // SAFETY: `MAP_FIXED` replaces only the reservation, which nothing else uses and which
            // has room for every piece. A piece is whole pages of its file, so the kernel does not
            // round it up.
            let mapped =
                unsafe { mmap(address, piece.len, piece.rights, flags, piece.file, piece.offset) };
            mapped.map_err(|error| Errno(error.raw_os_error()))?;
            place += piece.len;
        }
        let len = Self::at(0, extents).len;
        Ok(Self { start: first + lead, len, _alias: Some(reservation) })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        with_exposed_provenance_mut(self.start)
    }
}

/// Logs why [`Contiguous::alias`] has failed, and returns the error unchanged.
fn explained(errno: Errno) -> Errno {
    match errno {
        Errno::EINVAL => {
            warn_once!("a real adapter cannot register a buffer that is split within a page")
        }
        Errno::EOPNOTSUPP => warn_once!(
            "the adapter needs this buffer mapped again, which takes guest memory in a shared file"
        ),
        _ => {}
    }
    errno
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use rustix::fs::{MemfdFlags, memfd_create};
    use vm_memory::{FileOffset, MmapRegion};

    use super::*;

    fn parts(mapping: &Arc<MmapRegion>, parts: &[(usize, usize)]) -> Vec<Extent> {
        parts
            .iter()
            .map(|&(offset, size)| Extent::new(mapping.clone(), offset, size).unwrap())
            .collect()
    }

    fn shared_ram() -> (Arc<File>, Arc<MmapRegion>) {
        let file = Arc::new(File::from(memfd_create("pages", MemfdFlags::CLOEXEC).unwrap()));
        file.set_len(4 * PAGE as u64).unwrap();
        let ram = MmapRegion::from_file(FileOffset::from_arc(file.clone(), 0), 4 * PAGE);
        (file, Arc::new(ram.unwrap()))
    }

    #[test]
    fn scattered_pages_of_a_file_are_joined_without_a_copy() {
        let (file, ram) = shared_ram();
        let join = |list: &[(usize, usize)]| Contiguous::anywhere(&parts(&ram, list));
        let joined = join(&[(4 * PAGE - 2, 2), (0, PAGE), (2 * PAGE, 1)]).unwrap();
        let content = Vec::from_iter((0..4 * PAGE).map(|index| (index % 251) as u8));
        file.write_all_at(&content, 0).unwrap();
        // SAFETY: `joined` keeps these bytes mapped, and nothing writes them any more.
        let found = unsafe { std::slice::from_raw_parts(joined.as_ptr(), joined.len) };
        let parts = [&content[4 * PAGE - 2..], &content[..PAGE], &content[2 * PAGE..][..1]];
        assert_eq!(found, parts.concat());
        assert_eq!(join(&[(0, 100), (PAGE, 1)]).err(), Some(Errno::EINVAL));
        assert_eq!(join(&vec![(0, PAGE); MOST_MAPPINGS + 1]).err(), Some(Errno::ENOMEM));
    }

    #[test]
    fn shared_memory_lies_at_its_iova_or_else_congruent_to_it() {
        let (_, ram) = shared_ram();
        let extents = parts(&ram, &[(PAGE + 5, PAGE)]);
        let place = |iova, placing| Contiguous::for_iova(&extents, iova, placing);
        let free = 0x4000_0000_3005;
        let first = place(free, Placing::Equal).unwrap();
        assert_eq!(first.start as u64, free);
        for taken in [free, 5, 0xffff_8000_0000_0005] {
            let start = place(taken, Placing::Congruent).unwrap().start as u64;
            assert!(start != taken && (start ^ taken).trailing_zeros() >= 31, "{start:#x}");
            assert_eq!(place(taken, Placing::Equal).err(), Some(Errno::EOPNOTSUPP));
        }
        assert_eq!(place(free + 1, Placing::Anywhere).err(), Some(Errno::EINVAL));
    }

    #[test]
    fn a_huge_page_is_mapped_only_where_all_of_it_is_free() {
        const HUGE: usize = 2 << 20;
        let file = memfd_create("huge", MemfdFlags::CLOEXEC | MemfdFlags::HUGETLB).unwrap();
        rustix::fs::ftruncate(&file, HUGE as u64).unwrap();
        let ram = Arc::new(MmapRegion::from_file(FileOffset::new(file.into(), 0), HUGE).unwrap());
        let place = |offset, base: usize| {
            let extents = parts(&ram, &[(offset, PAGE)]);
            Contiguous::for_iova(&extents, (base + offset) as u64, Placing::Equal)
        };
        let base = 0x4100_0000_0000;
        assert_eq!(place(3 * PAGE + 5, base).unwrap().start, base + 3 * PAGE + 5);
        let _hosts_own = Reservation::new(base + HUGE - PAGE, PAGE, 1).unwrap();
        assert_eq!(place(0, base).err(), Some(Errno::EOPNOTSUPP));
    }

    #[test]
    fn private_memory_serves_only_where_it_adjoins_and_the_driver_allows() {
        let ram = Arc::new(MmapRegion::new(4 * PAGE).unwrap());
        let extents = parts(&ram, &[(5, 10), (15, PAGE)]);
        let address = ram.as_ptr() as u64 + 5;
        let place =
            |iova, placing| Contiguous::for_iova(&extents, iova, placing).map(|at| at.start as u64);
        assert_eq!(place(address, Placing::Equal), Ok(address));
        assert_eq!(place(address ^ 1 << 31, Placing::Congruent), Ok(address));
        assert_eq!(place(address ^ 1 << 30, Placing::Anywhere), Ok(address));
        assert!(place(address ^ 1 << 30, Placing::Congruent).is_err());
        assert!(place(address ^ 1 << 31, Placing::Equal).is_err());
        let scattered = parts(&ram, &[(PAGE, PAGE), (0, 1)]);
        assert_eq!(Contiguous::anywhere(&scattered).err(), Some(Errno::EOPNOTSUPP));
    }
}
