//! Reads and checks the caller's lists of work requests. No other module dereferences the pointers
//! in them.

use core::{fmt, ptr, slice};

use verbring_abi::Errno;
use verbring_abi::entry::{Head, Operands};
use verbring_abi::validate::{Reference, Rules};
use verbring_abi::verbs::{ibv_recv_wr, ibv_send_wr, ibv_sge, mw_type, wr_opcode};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Transport;
use crate::raw::{Ah, Mr, Mw};

/// The first request of a list that was not posted. Those before it were.
pub struct Refused<W> {
    /// What C verbs store in `bad_wr`.
    pub request: *const W,
    /// The reason.
    pub errno: Errno,
}

impl<W> fmt::Debug for Refused<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the request at {:p} was refused: {}", self.request, self.errno)
    }
}

/// The byte offsets from the pointers in a send work request to this library's objects. They are
/// zero by default. A C library sets them, because it puts its own structure before each object.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Offsets {
    /// To an [`Ah`].
    pub ah: usize,
    /// To an [`Mw`].
    pub mw: usize,
    /// To an [`Mr`].
    pub mr: usize,
}

/// How to interpret a work request's pointers to objects.
pub(crate) struct Pointers {
    pub offsets: Offsets,
    /// The type of window that may be bound.
    pub windows: u32,
}

impl Pointers {
    pub const NO_OFFSETS: Self = Self::posted(Offsets { ah: 0, mw: 0, mr: 0 });

    pub const fn posted(offsets: Offsets) -> Self {
        Self { offsets, windows: mw_type::TYPE_2 }
    }
}

/// A send or receive request.
pub(crate) trait WorkRequest: FromBytes + IntoBytes + Immutable + Copy {
    const IS_SEND: bool;

    /// `next` and `sg_list`.
    fn links(&self) -> (u64, u64);
    /// The checked head, if the work request has one SGE and no operands, inline data or objects.
    fn plain_head(&self, rules: &Rules) -> Option<Head>;
    /// The checked head, if this is an RC or UC send whose data is inline. `sges` is its SGE list.
    fn inline_head(&self, rules: &Rules, sges: &[ibv_sge]) -> Option<Head>;
    /// Whether the direct path carries requests with its opcode.
    fn is_message(&self) -> bool;
    fn sge_count(&self, rules: &Rules) -> Result<usize, Errno>;
    /// A copy without `next` and `sg_list`, with each pointer to an object passed through
    /// `replace`.
    fn resolve(
        &self,
        rules: &Rules,
        replace: impl FnMut(Reference, u64) -> Result<u64, Errno>,
    ) -> Result<Self, Errno>;
    fn head(&self, rules: &Rules, sges: &[ibv_sge]) -> Result<Head, Errno>;
    fn operands(&self) -> Operands;
    fn with_list(self, sg_list: u64, num_sge: i32) -> Self;
}

impl WorkRequest for ibv_send_wr {
    const IS_SEND: bool = true;

    #[inline(always)]
    fn links(&self) -> (u64, u64) {
        (self.next, self.sg_list)
    }

    #[inline(always)]
    fn plain_head(&self, rules: &Rules) -> Option<Head> {
        rules.plain_head(self)
    }

    #[inline(always)]
    fn inline_head(&self, rules: &Rules, sges: &[ibv_sge]) -> Option<Head> {
        rules.inline_head(self, sges)
    }

    #[inline(always)]
    fn is_message(&self) -> bool {
        matches!(self.opcode, wr_opcode::SEND | wr_opcode::SEND_WITH_IMM)
    }

    #[inline(always)]
    fn sge_count(&self, rules: &Rules) -> Result<usize, Errno> {
        rules.send_sge_count(self)
    }

    fn resolve(
        &self,
        rules: &Rules,
        replace: impl FnMut(Reference, u64) -> Result<u64, Errno>,
    ) -> Result<Self, Errno> {
        rules.resolve(self, replace)
    }

    fn head(&self, rules: &Rules, sges: &[ibv_sge]) -> Result<Head, Errno> {
        rules.send_head(self, sges)
    }

    fn operands(&self) -> Operands {
        self.operands()
    }

    fn with_list(self, sg_list: u64, num_sge: i32) -> Self {
        Self { sg_list, num_sge, ..self }
    }
}

impl WorkRequest for ibv_recv_wr {
    const IS_SEND: bool = false;

    #[inline(always)]
    fn links(&self) -> (u64, u64) {
        (self.next, self.sg_list)
    }

    #[inline(always)]
    fn plain_head(&self, rules: &Rules) -> Option<Head> {
        rules.receive_head(self.wr_id, &[ibv_sge::default()]).ok().filter(|_| self.num_sge == 1)
    }

    fn inline_head(&self, _: &Rules, _: &[ibv_sge]) -> Option<Head> {
        None
    }

    fn is_message(&self) -> bool {
        false
    }

    fn sge_count(&self, rules: &Rules) -> Result<usize, Errno> {
        rules.sge_count(self.num_sge)
    }

    fn resolve(
        &self,
        _: &Rules,
        _: impl FnMut(Reference, u64) -> Result<u64, Errno>,
    ) -> Result<Self, Errno> {
        Ok(Self { wr_id: self.wr_id, ..Self::default() })
    }

    fn head(&self, rules: &Rules, sges: &[ibv_sge]) -> Result<Head, Errno> {
        rules.receive_head(self.wr_id, sges)
    }

    fn operands(&self) -> Operands {
        Operands::default()
    }

    fn with_list(self, sg_list: u64, num_sge: i32) -> Self {
        Self { sg_list, num_sge, ..self }
    }
}

/// A position in the caller's linked list: one work request, and through it all that follow.
#[derive(Clone, Copy)]
pub(crate) struct List<'a, W> {
    request: &'a W,
    pointers: &'a Pointers,
}

impl<'a, W: WorkRequest> List<'a, W> {
    /// The list from `first` on, unless it is empty.
    ///
    /// # Safety
    ///
    /// The work requests, their SGE lists, their inline data and the objects that they point to
    /// must be readable for `'a`.
    #[inline(always)]
    pub unsafe fn new(first: *const W, pointers: &'a Pointers) -> Option<Self> {
        // SAFETY: the caller promises that `first` is null or readable for `'a`.
        unsafe { first.as_ref() }.map(|request| Self { request, pointers })
    }

    #[inline(always)]
    pub fn rest(self) -> Option<Self> {
        // SAFETY: the contract of `new` covers every work request in the list.
        unsafe { Self::new(pointer(self.request.links().0), self.pointers) }
    }

    pub fn iter(self) -> impl Iterator<Item = Self> {
        core::iter::successors(Some(self), |list| list.rest())
    }

    /// The checked head and the SGE of the first work request, if it is of the plain kind.
    #[inline(always)]
    pub fn plain(self, rules: &Rules) -> Option<(Head, ibv_sge)> {
        let head = self.request.plain_head(rules)?;
        // SAFETY: `plain_head` found one SGE, and by the contract of `new` it is readable.
        Some((head, unsafe { *pointer(self.request.links().1) }))
    }

    #[inline(always)]
    pub fn is_message(self) -> bool {
        self.request.is_message()
    }

    /// The checked head and the data of the first work request, if it is an inline send whose data
    /// fits in the WQE's first slot.
    #[inline(always)]
    pub fn short(self, rules: &Rules) -> Option<(Head, [u64; 4])> {
        let count = self.request.sge_count(rules).ok().filter(|count| *count > 0)?;
        // SAFETY: `count` is the checked number of SGEs, which are readable by the contract of
        // `new`.
        let sges = unsafe { slice::from_raw_parts(pointer(self.request.links().1), count) };
        let mut data = [0_u64; 4];
        let head = self.request.inline_head(rules, sges)?;
        let mut rest = data.as_mut_bytes().get_mut(..head.body_len.into())?;
        for sge in sges.iter().filter(|sge| sge.length != 0) {
            // SAFETY: the work request is inline, and by the contract of `new` its data is
            // readable.
            let piece = unsafe { slice::from_raw_parts(pointer(sge.addr), sge.length as usize) };
            copy_short(rest.split_off_mut(..piece.len())?, piece);
        }
        Some((head, data))
    }

    /// Checks the first work request, and replaces its pointers to objects: with handles for the
    /// exit transport, and with numbers or keys for a ring.
    pub fn check(self, rules: &Rules, transport: Transport) -> Result<Checked<'a, W>, Errno> {
        let sges = match self.request.sge_count(rules)? {
            0 => &[],
            // SAFETY: `count` is the checked number of SGEs, which are readable by the contract of
            // `new`.
            count => unsafe { slice::from_raw_parts(pointer(self.request.links().1), count) },
        };
        let request = self.request.resolve(rules, |kind, address| {
            let Pointers { offsets, windows } = self.pointers;
            // SAFETY: by the contract of `new`, the objects that a work request points to are
            // readable. `resolve` has rejected null pointers.
            let (handle, number) = unsafe {
                match kind {
                    Reference::AddressHandle => {
                        (*pointer::<Ah>(address).byte_add(offsets.ah)).names()
                    }
                    Reference::Window => {
                        (*pointer::<Mw>(address).byte_add(offsets.mw)).names(*windows)?
                    }
                    Reference::Region => (*pointer::<Mr>(address).byte_add(offsets.mr)).names(),
                }
            };
            match transport {
                Transport::Exit => Some(handle.get()).filter(|own| *own != 0).ok_or(Errno::EINVAL),
                Transport::Ring => Ok(number.into()),
            }
        })?;
        Ok(Checked { head: request.head(rules, sges)?, request, sges })
    }

    /// Refuses the first request.
    #[inline(always)]
    pub fn refuse(self, errno: Errno) -> Refused<W> {
        Refused { request: self.request, errno }
    }
}

/// A request that its queue's rules allow.
pub(crate) struct Checked<'a, W> {
    pub request: W,
    pub head: Head,
    sges: &'a [ibv_sge],
}

impl<'a, W> Checked<'a, W> {
    pub fn sges(&self) -> &'a [ibv_sge] {
        self.sges
    }

    /// The pieces of the data, if the request is inline.
    pub fn inline_data(&self) -> impl Iterator<Item = &'a [u8]> + use<'a, W> {
        let sges = if self.head.is_inline() { self.sges } else { &[] };
        sges.iter().filter(|sge| sge.length != 0).map(|sge| {
            // SAFETY: the work request is inline, and by the contract of `List::new` its data is
            // readable for `'a`.
            unsafe { slice::from_raw_parts(pointer(sge.addr), sge.length as usize) }
        })
    }
}

/// Copies 1 to 32 bytes between slices of equal length, faster than a call to `memcpy` would.
#[inline(always)]
fn copy_short(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..last + N].copy_from_slice(&from[last..]);
    }
    match from.len() {
        16.. => both_ends::<16>(to, from),
        8.. => both_ends::<8>(to, from),
        4.. => both_ends::<4>(to, from),
        2.. => both_ends::<2>(to, from),
        _ => both_ends::<1>(to, from),
    }
}

#[inline(always)]
fn pointer<T>(address: u64) -> *const T {
    ptr::with_exposed_provenance(address as usize)
}
