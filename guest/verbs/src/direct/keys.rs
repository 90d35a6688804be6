//! Translates SGEs to the guest's own addresses through their local keys, and copies to and from
//! those addresses for the direct path.

use alloc::vec::Vec;
use core::ptr;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Release;

use verbring_abi::direct::{Control, key_index};
use verbring_abi::verbs::{access, ibv_sge};

/// A region, as the guest registered it.
#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub lkey: u32,
    pub access: u32,
    /// The handle of its protection domain.
    pub domain: u64,
    pub iova: u64,
    pub len: u64,
    /// The virtual address of its first byte, with exposed provenance.
    pub start: usize,
}

#[derive(Default)]
pub(crate) struct Keys(Vec<Option<Key>>);

/// Registered bytes, which are valid while the lock in the control block is held.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    start: *mut u8,
    pub len: usize,
}

/// The memory of an SGE list that fits in a WQE's first slot, which is at most two SGEs.
pub(super) struct Buffer([Piece; 2]);

impl Keys {
    pub fn insert(&mut self, key: Key) {
        let index = key_index(key.lkey);
        self.0.resize(self.0.len().max(index + 1), None);
        self.0[index] = Some(key);
    }

    pub fn remove(&mut self, lkey: u32) -> Option<Key> {
        self.0.get_mut(key_index(lkey))?.take_if(|key| key.lkey == lkey)
    }

    /// Resolves the first `limit` bytes of the SGE list in `body`. Returns `None` if there are more
    /// than two SGEs, if one fails the key, domain, access or bounds check, or if the host has not
    /// allowed its key.
    #[inline(always)]
    pub(super) fn resolve(
        &self,
        control: &Control,
        (domain, writes): (u64, bool),
        (body, body_len): (&[u64; 4], u16),
        limit: usize,
    ) -> Option<Buffer> {
        let list: &[ibv_sge; 2] = zerocopy::transmute_ref!(body);
        let list = list.get(..usize::from(body_len) / size_of::<ibv_sge>())?;
        let mut pieces = [Piece { start: ptr::null_mut(), len: 0 }; 2];
        let mut left = limit;
        for (piece, sge) in pieces.iter_mut().zip(list) {
            let len = left.min(sge.length as usize);
            if len == 0 {
                continue;
            }
            let key = self.0.get(key_index(sge.lkey))?.as_ref()?;
            let offset = sge.addr.wrapping_sub(key.iova);
            let granted = key.lkey == sge.lkey
                && key.domain == domain
                && (!writes || key.access & access::LOCAL_WRITE != 0)
                && offset.checked_add(len as u64)? <= key.len
                && control.has_key(sge.lkey);
            let start = ptr::with_exposed_provenance_mut(key.start.wrapping_add(offset as usize));
            *piece = granted.then_some(Piece { start, len })?;
            left -= len;
        }
        Some(Buffer(pieces))
    }
}

impl Buffer {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0[0].len + self.0[1].len
    }

    /// # Safety
    ///
    /// `target` must have room for the buffer.
    #[inline(always)]
    pub unsafe fn copy_to(&self, mut target: *mut u8) {
        for piece in self.0.iter().filter(|piece| piece.len > 0) {
            // SAFETY: the piece is registered memory, and the caller promises room at `target`.
            unsafe { target.copy_from_nonoverlapping(piece.start, piece.len) };
            target = target.wrapping_add(piece.len);
        }
    }

    /// Fills the buffer from `source`. The last byte is stored last, with release ordering, since
    /// programs poll it to detect that a message has arrived.
    ///
    /// # Safety
    ///
    /// `source` must have as many bytes as the buffer, which must be writable.
    #[inline(always)]
    pub unsafe fn fill_from(&self, mut source: *const u8) {
        for piece in &self.0 {
            let Some(before) = piece.len.checked_sub(1) else { continue };
            // SAFETY: the caller promises that the piece is writable and that `source` has as many
            // bytes.
            unsafe {
                piece.start.copy_from_nonoverlapping(source, before);
                let last = source.add(before).read_volatile();
                AtomicU8::from_ptr(piece.start.add(before)).store(last, Release);
            }
            source = source.wrapping_add(piece.len);
        }
    }
}
