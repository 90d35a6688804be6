//! What a completion queue holds. It is a `VecDeque` whose entries are made in place, which that
//! does not offer.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// A completion in the layout of the public form, with the adapter's own notes in two fields that
/// it always reports as zero.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Entry {
    pub solicited: u32,
    /// How many requests of its queue have finished, counting this one.
    pub finished: u32,
    pub wr_id: u64,
    pub status: u32,
    /// Set on errors too, since it tells which queue gets its slots back.
    pub opcode: u32,
    /// The shared queue that it took its receive from, or zero.
    pub srq: u32,
    pub byte_len: u32,
    pub imm_data: u32,
    pub qp: u32,
    pub src_qp: u32,
    pub flags: u32,
    pub pkey_index: u16,
    pub slid: u16,
    /// Its high half is the VLAN tag that was stripped from a frame.
    pub sl: u32,
    pub timestamp: u64,
}

/// Among the flags of an entry whose `imm_data` is a flow tag.
const OF_FRAME: u32 = 1 << 31;

impl Entry {
    /// The entry with the two fields that only a frame has.
    pub fn of_frame(self, vlan_tag: u16, flow_tag: u32) -> Self {
        Self { sl: u32::from(vlan_tag) << 16, imm_data: flow_tag, flags: OF_FRAME, ..self }
    }

    /// Hides the LID, and moves a flow tag to its place, which `finished` has had until the poll.
    pub fn finish_for_ethernet(&mut self) {
        self.slid = 0;
        if self.flags == OF_FRAME {
            self.flags = 0;
            self.finished = std::mem::take(&mut self.imm_data);
        }
    }
}

/// Its memory follows the most that it has held.
#[derive(Default)]
pub struct Entries {
    /// A power of two, or none.
    slots: Box<[Entry]>,
    /// The position of the oldest. Positions wrap.
    first: usize,
    len: usize,
}

impl Entries {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The entry that is `index` places behind the oldest.
    pub fn at(&mut self, index: usize) -> &mut Entry {
        &mut self.slots[self.first.wrapping_add(index) & (self.slots.len() - 1)]
    }

    pub fn iter_from(&self, index: usize) -> impl Iterator<Item = &Entry> {
        (index..self.len)
            .map(|index| &self.slots[self.first.wrapping_add(index) & (self.slots.len() - 1)])
    }

    #[inline(always)]
    pub fn extend(&mut self, count: usize, entry: impl Fn(usize) -> Entry) {
        if self.len + count > self.slots.len() {
            self.grow(self.len + count);
        }
        let (slots, position) = (&mut *self.slots, self.first.wrapping_add(self.len));
        for index in 0..count {
            slots[position.wrapping_add(index) & (slots.len() - 1)] = entry(index);
        }
        self.len += count;
    }

    #[cold]
    fn grow(&mut self, needed: usize) {
        let padded = self.iter_from(0).copied().chain(std::iter::repeat(Entry::default()));
        (self.slots, self.first) = (padded.take(needed.next_power_of_two()).collect(), 0);
    }

    /// Fills `out` with the oldest, which must be there, and removes them.
    #[inline(always)]
    pub fn move_to(&mut self, out: &mut [Entry]) {
        let (wrapped, first) = self.slots.split_at(self.first & self.slots.len().saturating_sub(1));
        let (start, end) = out.split_at_mut(out.len().min(first.len()));
        start.copy_from_slice(&first[..start.len()]);
        if !end.is_empty() {
            end.copy_from_slice(&wrapped[..end.len()]);
        }
        (self.first, self.len) = (self.first.wrapping_add(out.len()), self.len - out.len());
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&mut Entry) -> bool) {
        for index in 0..std::mem::take(&mut self.len) {
            let mut entry = *self.at(index);
            if keep(&mut entry) {
                *self.at(self.len) = entry;
                self.len += 1;
            }
        }
    }
}
