//! The CQEs of a completion queue, and the ring buffer that holds them. That is like a `VecDeque`,
//! but can build entries in place.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// A CQE, with the same layout as the `Completion` that the device polls. `finished` and `srq` are
/// the adapter's own: they borrow two of its fields, which a poll clears.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Entry {
    pub solicited: u32,
    /// How many work requests of its send or receive queue have finished, including this one.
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

/// A private flag that marks the CQE of a frame, whose `imm_data` holds the flow tag until the
/// poll.
const OF_FRAME: u32 = 1 << 31;

impl Entry {
    /// Adds the two fields that only a frame's CQE has.
    pub fn of_frame(self, vlan_tag: u16, flow_tag: u32) -> Self {
        Self { sl: u32::from(vlan_tag) << 16, imm_data: flow_tag, flags: OF_FRAME, ..self }
    }

    /// Prepares a polled CQE on an Ethernet port: clears the source LID, and moves a frame's flow
    /// tag to its public field, which `finished` occupied until the poll.
    pub fn finish_for_ethernet(&mut self) {
        self.slid = 0;
        if self.flags == OF_FRAME {
            self.flags = 0;
            self.finished = std::mem::take(&mut self.imm_data);
        }
    }
}

/// A ring buffer of CQEs. It grows on demand and never shrinks.
#[derive(Default)]
pub struct Entries {
    /// The length is a power of two, or zero.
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

    /// The entry at `index`, counted from the oldest.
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
        let slots = &mut *self.slots;
        let position = self.first.wrapping_add(self.len);
        for index in 0..count {
            slots[position.wrapping_add(index) & (slots.len() - 1)] = entry(index);
        }
        self.len += count;
    }

    #[cold]
    fn grow(&mut self, needed: usize) {
        let padded = self.iter_from(0).copied().chain(std::iter::repeat(Entry::default()));
        self.slots = padded.take(needed.next_power_of_two()).collect();
        self.first = 0;
    }

    /// Moves the oldest entries into `out`. There must be enough to fill it.
    #[inline(always)]
    pub fn move_to(&mut self, out: &mut [Entry]) {
        let (wrapped, first) = self.slots.split_at(self.first & self.slots.len().saturating_sub(1));
        let (start, end) = out.split_at_mut(out.len().min(first.len()));
        start.copy_from_slice(&first[..start.len()]);
        if !end.is_empty() {
            end.copy_from_slice(&wrapped[..end.len()]);
        }
        self.first = self.first.wrapping_add(out.len());
        self.len -= out.len();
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
