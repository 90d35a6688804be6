//! Legacy verbs that only look something up.

use std::ffi::CStr;

use verbring_abi::Errno;
use verbring_abi::ports::{GetMrLkey, GetQpNum, IsQptSupported};

use super::Handlers;
use super::queue_pairs::QueuePair;
use super::regions::Region;
use crate::memory::LegacyPointer;

impl Handlers {
    /// Writes a constant string to the pool and returns its address, which is the same on every
    /// call.
    pub(super) fn show_text(&self, text: &'static CStr) -> Result<u64, Errno> {
        let mut objects = self.objects.write();
        let bytes = text.to_bytes_with_nul();
        let place = objects.pool.constant(text)?;
        self.memory.write(LegacyPointer(place), bytes).map(|()| place)
    }

    pub(super) fn is_qpt_supported(&self, call: IsQptSupported) -> i32 {
        call.caps.checked_shr(call.qp_type).map_or(0, |bits| bits as i32 & 1)
    }

    pub(super) fn get_mr_lkey(&self, call: GetMrLkey) -> Result<u32, Errno> {
        self.objects.read().get::<Region>(call.mr).map(|region| region.mr.lkey())
    }

    pub(super) fn get_qp_num(&self, call: GetQpNum) -> Result<u32, Errno> {
        self.objects.read().get::<QueuePair>(call.qp).map(|pair| pair.qp.number())
    }
}
