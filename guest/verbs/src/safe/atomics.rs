//! Atomic operations on a word of a peer's memory.

use verbring_abi::verbs::wr_opcode;

use super::{Buffer, Device, Error, QueuePair, Remote};

const WORD: usize = size_of::<u64>();
/// How many result buffers, of one word each, are registered at a time.
const BATCH: usize = 512;

impl Device {
    /// A buffer in which the adapter can leave the old value of a word.
    fn take_word(&self) -> Result<Buffer, Error> {
        let lock = || self.0.pd.host().lock(&self.0.spare_words);
        if let Some(word) = lock().pop() {
            return Ok(word);
        }
        let mut first = self.buffer(BATCH * WORD)?;
        let mut spare = lock();
        for index in (1..BATCH).rev() {
            spare.push(first.split_off(index * WORD)?);
        }
        Ok(first)
    }
}

impl QueuePair {
    /// Adds to the peer's word at `at`, and resolves to its old value. Like any other operation it
    /// is posted by the call.
    pub fn fetch_add(
        &self,
        at: Remote,
        amount: u64,
    ) -> impl Future<Output = Result<u64, Error>> + use<> {
        self.atomic(wr_opcode::ATOMIC_FETCH_AND_ADD, at, [amount, 0])
    }

    /// Stores `new` in the peer's word at `at` if that is `expected`. Either way it resolves to the
    /// old value.
    pub fn compare_swap(
        &self,
        at: Remote,
        expected: u64,
        new: u64,
    ) -> impl Future<Output = Result<u64, Error>> + use<> {
        self.atomic(wr_opcode::ATOMIC_CMP_AND_SWP, at, [expected, new])
    }

    fn atomic(
        &self,
        opcode: u32,
        at: Remote,
        [compare_add, swap]: [u64; 2],
    ) -> impl Future<Output = Result<u64, Error>> + use<> {
        let device = self.device().clone();
        // Refuse a misaligned address here, since the responder would break the connection for it.
        let word =
            if at.address.is_multiple_of(8) { device.take_word() } else { Err(Error::Misaligned) };
        let operands = [at.address, compare_add, swap, at.key.into()];
        let operation = word.map(|word| self.post(opcode, word, .., operands, 0));
        async move {
            let (outcome, word) = operation?.await;
            let old = u64::from_ne_bytes(*word.first_chunk().expect("a whole word"));
            device.0.pd.host().lock(&device.0.spare_words).push(word);
            outcome.map(|_| old)
        }
    }
}
