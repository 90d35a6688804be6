//! Hands out places in a table.

use std::collections::VecDeque;

use verbring_abi::Errno;

/// Freed places wait behind this many others, so that a stale number stays invalid for long.
const QUARANTINE: usize = 64;

/// The places below a limit, each with a count of its earlier uses.
pub struct Numbers {
    limit: u32,
    fresh: u32,
    freed: VecDeque<Number>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Number {
    pub index: u32,
    pub generation: u32,
}

impl Numbers {
    pub fn below(limit: u32) -> Self {
        Self { limit, fresh: 0, freed: VecDeque::new() }
    }

    pub fn take(&mut self) -> Result<Number, Errno> {
        if self.freed.len() > QUARANTINE || self.fresh == self.limit {
            return self.freed.pop_front().ok_or(Errno::ENOMEM);
        }
        self.fresh += 1;
        Ok(Number { index: self.fresh - 1, generation: 0 })
    }

    pub fn give_back(&mut self, number: Number) {
        self.freed.push_back(Number { generation: number.generation.wrapping_add(1), ..number });
    }
}
