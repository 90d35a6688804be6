//! The caller's lists of work requests. This is the only module that follows their pointers.

use core::marker::PhantomData;
use core::{fmt, ptr, slice};

use verbring_abi::Errno;
use verbring_abi::entry::Head;
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{ibv_recv_wr, ibv_send_wr, ibv_sge};
use zerocopy::{FromBytes, Immutable, IntoBytes};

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

/// A send or receive request.
pub(crate) trait WorkRequest: FromBytes + IntoBytes + Immutable + Copy {
    const IS_SEND: bool;

    /// `next`, `sg_list` and `num_sge`.
    fn links(&self) -> (u64, u64, i32);
    fn head(&self, rules: &Rules, sges: &[ibv_sge]) -> Result<Head, Errno>;
    fn operands(&self) -> [u64; 2];
    /// A copy with another list, and no successor.
    fn relinked(&self, sg_list: u64, num_sge: i32) -> Self;
}

impl WorkRequest for ibv_send_wr {
    const IS_SEND: bool = true;

    #[inline(always)]
    fn links(&self) -> (u64, u64, i32) {
        (self.next, self.sg_list, self.num_sge)
    }

    #[inline(always)]
    fn head(&self, rules: &Rules, sges: &[ibv_sge]) -> Result<Head, Errno> {
        rules.send_head(self, sges)
    }

    #[inline(always)]
    fn operands(&self) -> [u64; 2] {
        self.operands()
    }

    fn relinked(&self, sg_list: u64, num_sge: i32) -> Self {
        // Field by field, since the structures of old programs end after `wr`.
        let Self { wr_id, opcode, send_flags, imm_data, wr, .. } = *self;
        Self { wr_id, sg_list, num_sge, opcode, send_flags, imm_data, wr, ..Self::default() }
    }
}

impl WorkRequest for ibv_recv_wr {
    const IS_SEND: bool = false;

    #[inline(always)]
    fn links(&self) -> (u64, u64, i32) {
        (self.next, self.sg_list, self.num_sge)
    }

    #[inline(always)]
    fn head(&self, rules: &Rules, sges: &[ibv_sge]) -> Result<Head, Errno> {
        rules.receive_head(self.wr_id, sges)
    }

    #[inline(always)]
    fn operands(&self) -> [u64; 2] {
        [0; 2]
    }

    fn relinked(&self, sg_list: u64, num_sge: i32) -> Self {
        Self { wr_id: self.wr_id, sg_list, num_sge, ..Self::default() }
    }
}

/// The rest of a list.
#[derive(Clone, Copy)]
pub(crate) struct List<'a, W>(*const W, PhantomData<&'a W>);

impl<'a, W: WorkRequest> List<'a, W> {
    /// # Safety
    ///
    /// The requests from `first` on, their lists and their inline data must be readable for `'a`.
    #[inline(always)]
    pub unsafe fn new(first: *const W) -> Self {
        Self(first, PhantomData)
    }

    /// Checks the first request, if there is one.
    #[inline(always)]
    pub fn first(self, rules: &Rules) -> Result<Option<Checked<'a, W>>, Refused<W>> {
        // SAFETY: the contract of `new`.
        let Some(request) = (unsafe { self.0.as_ref() }) else { return Ok(None) };
        let (next, list, count) = request.links();
        let sges = match rules.sge_count(count).map_err(|errno| self.refuse(errno))? {
            0 => &[],
            // SAFETY: the contract of `new`.
            count => unsafe { slice::from_raw_parts(pointer(list), count) },
        };
        let head = request.head(rules, sges).map_err(|errno| self.refuse(errno))?;
        Ok(Some(Checked { request, head, sges, rest: Self(pointer(next), PhantomData) }))
    }

    /// Refuses the first request.
    #[inline(always)]
    pub fn refuse(self, errno: Errno) -> Refused<W> {
        Refused { request: self.0, errno }
    }
}

/// A request that its queue's rules allow.
pub(crate) struct Checked<'a, W> {
    pub request: &'a W,
    pub head: Head,
    pub rest: List<'a, W>,
    sges: &'a [ibv_sge],
}

impl<'a, W> Checked<'a, W> {
    #[inline(always)]
    pub fn sges(&self) -> &'a [ibv_sge] {
        self.sges
    }

    /// The pieces of the data, if the request is inline.
    #[inline(always)]
    pub fn inline_data(&self) -> impl Iterator<Item = &'a [u8]> + use<'a, W> {
        let sges = if self.head.is_inline() { self.sges } else { &[] };
        // SAFETY: the contract of `List::new`.
        let bytes = |sge: &ibv_sge| unsafe {
            slice::from_raw_parts(pointer(sge.addr), sge.length as usize)
        };
        sges.iter().filter(|sge| sge.length != 0).map(bytes)
    }
}

#[inline(always)]
fn pointer<T>(address: u64) -> *const T {
    ptr::with_exposed_provenance(address as usize)
}
